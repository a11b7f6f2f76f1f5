"""A scenario's settings, data and plan: stages 1 and 2 of a run. Nothing here loads weights.

Start at ``inputs.py``, which reads a scenario and its rows, and then read ``setup.py``, which
plans the run. ``settings.py`` declares the keys of a scenario file.
"""
