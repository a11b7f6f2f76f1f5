"""Real processes: the server, a member's node and a gossip peer. They do the I/O.

Start at ``protocol.py``, and then read ``server/run.py`` and ``node/worker.py``.
"""
