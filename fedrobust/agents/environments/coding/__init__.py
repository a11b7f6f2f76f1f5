"""The ``coding`` environment: mend the functions of a repository, so that hidden tests pass.

Start at ``environment.py``, which has the tools, and then read ``challenge.py``. A task comes from
``generated.py``, from a user's repository (``repository.py``) or from ``humaneval.py``.
"""
