"""Environments give an agent a goal and tools, and check what it has done.

Start at ``base.py``, which has the class that every environment extends, and then read
``tools.py``. The built-in environments are in ``coding/``, ``research/``, ``questions.py`` and
``outside.py``, and ``named.py`` registers them. The manual shows how to write another.

Goals, tools' docstrings and tools' results are what a model reads and is trained on. Changing their
wording changes results, and stored trajectories then no longer verify.
"""
