"""One member's work, from its rows to ``personal/``. Simulations, nodes and peers all use it.

Start at ``session.py``, which has the rounds, and then read ``home.py``, which has what follows.
"""
