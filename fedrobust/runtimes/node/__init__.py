"""A member's process, behind ``fedrobust join``. A gossip peer uses its worker too.

Start at ``process.py``, which talks to the coordinator, and then read ``worker.py``.
"""
