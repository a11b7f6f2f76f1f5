"""Roll a policy out in environments, and learn from what is verified.

Start at ``episode.py``, which runs one task, and then read ``worker.py``, which plugs into a
member.
"""
