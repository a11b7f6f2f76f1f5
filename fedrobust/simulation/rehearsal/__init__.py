"""A rehearsal: a scenario run as a real deployment, with a process for each party, on loopback.

It is read and planned as a simulation is. The real server, nodes or peers then do the rest. Start
at ``cluster.py``, which runs the processes. ``folders.py`` writes each party's files.
"""
