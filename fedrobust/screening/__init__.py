"""Find poisoned samples before training on them.

Start at ``inspection.py``, which screens one member's rows, and then read ``detector.py``.
"""
