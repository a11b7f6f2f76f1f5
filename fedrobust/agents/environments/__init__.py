"""Where an agent acts: tasks, tools, and the check of what it has done.

Start at ``base.py``, which every environment implements.
"""
