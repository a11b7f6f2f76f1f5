"""Find what an adapter should not do, prove it, name who brought it in, and take it out.

Start at ``subject.py``, which runs the probes, and then read ``probes/backdoor.py``.
"""
