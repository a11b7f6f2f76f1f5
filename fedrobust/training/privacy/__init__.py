"""Differential privacy at a member: for each record by DP-SGD, or for its whole data set.

Start at ``dp_sgd.py``, and then read ``budget.py``.
"""
