"""Differential privacy at a member, which bounds what its updates can reveal about its data.

There are two kinds. ``docs/explanation/privacy.md`` has the guarantee of each.

``privacy.epsilon`` protects each row, by DP-SGD. Start at ``dp_sgd.py``, which takes the steps.
``budget.py`` chooses the noise and keeps the account, ``gradients.py`` computes each row's
gradient, and ``preconditioner.py`` reshapes the gradients so that more of them survives the noise.

``privacy.clip`` protects the member's whole data set as one unit. That is ``whole_updates.py``.
"""
