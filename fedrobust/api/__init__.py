"""The work behind the commands and the public functions. Nothing here prints.

Each module serves one command, or one function such as ``fedrobust.simulate``. It checks the user's
paths and options, and joins the packages below this one. Start at ``simulations.py`` or
``merges.py``. ``stored.py`` opens the adapter that a path names, for many of the others.
"""
