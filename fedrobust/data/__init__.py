"""Instruction data: from the files that people have to the tokens that are trained.

Start at ``reader.py``, which makes samples, and then read ``tokens.py``.
"""
