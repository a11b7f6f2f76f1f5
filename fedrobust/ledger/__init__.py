"""A run folder: signed, hash-chained records, and the tensors that they name.

Start at ``records.py``, and then read ``history.py``.
"""
