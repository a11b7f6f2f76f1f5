"""From members' updates to one merged model: admit them, then run a chain of steps in a space.

Start at ``steps.py``, which is what a rule sees, and then read ``rules/caf.py`` and ``engine.py``.
"""
