"""Matrices: every attack run against every defence, for every seed. Each such run is a cell.

Start at ``matrix.py``, which reads a matrix file and lists its cells. ``comparison.py`` runs them,
and ``results.py`` sums them up.
"""
