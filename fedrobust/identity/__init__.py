"""Who may speak, and proof of who spoke.

Start at ``roster.py``, which says who the members are, and then read ``signing.py``.
"""
