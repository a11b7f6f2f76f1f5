"""Whole federations on one machine: scenarios, the simulator, and matrices of runs.

Start at ``scenario/setup.py``, and then read ``run_folder.py`` and ``server.py``.
"""
