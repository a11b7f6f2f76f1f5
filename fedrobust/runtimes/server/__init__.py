"""The coordinator's process, behind ``fedrobust serve``.

Start at ``run.py``, which has the run's phases, and then read ``process.py``.
"""
