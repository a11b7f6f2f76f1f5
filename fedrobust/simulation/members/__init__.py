"""Simulated members: their training, their reviews and their attacks.

Start at ``simulated.py``. ``reviewers.py`` gives their verdicts, and ``adversary.py`` runs an
attack for one round.
"""
