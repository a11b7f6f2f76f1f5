"""Founding a federation and joining one, by invitation.

Start at ``joining.py``, which is the newcomer's side, and then read ``register.py``.
"""
