"""Training with no server. Only ``network`` and ``link`` use a socket or a clock.

Start at ``peer.py``, and then read ``node.py``, which joins it to a worker.
"""
