"""Environments give an agent a goal and tools, and check what it has done.

Start at ``base.py``, which has the class that every environment extends, and then read
``tools.py``. The built-in environments are in ``coding/`` and ``research/``, and ``named.py``
registers them. ``docs/how-to/write-an-environment.md`` shows how to add one.

Goals, tools' docstrings and tools' results are what a model reads and is trained on. Changing their
wording changes results, and stored trajectories then no longer verify.
"""
