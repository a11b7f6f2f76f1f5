"""Work on Ray: a simulation's honest members, and rollouts.

Start at ``runtime.py``, which trains members on Flower's Ray runtime. ``cluster.py`` starts Ray,
and ``rollouts.py`` spreads episodes over it.
"""
