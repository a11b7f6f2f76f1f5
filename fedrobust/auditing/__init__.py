"""Find what an adapter should not do, prove it, name who brought it in, and take it out.

It is not called ``audit``, which would hide the public function ``fedrobust.audit``.

Start at ``subject.py``, which runs the probes, and then read ``probes/backdoor.py``.
"""
