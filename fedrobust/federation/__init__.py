"""The decisions of a round, which every runtime shares. Nothing here reads a clock or a socket.

Start at ``pipeline.py``, which makes one merge, and then read ``coordinator.py``.
"""
