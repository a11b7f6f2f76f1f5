"""What the commands and the public functions do, with no terminal.

Start at ``simulations.py`` or ``merges.py``.
"""
