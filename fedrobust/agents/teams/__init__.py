"""Teams: several policies take one episode's turns together, as planner, executor and reviewer.

They vote on each step, so that one faulty member of three cannot get a call past two that agree.
Start at ``team.py``, and then read ``protocol.py``, which is one step. ``docs/reference/teams.md``
has the rules in full.
"""
