"""Loading a model, tuning its adapter, and measuring it.

Start at ``learner.py``, which holds the model, and then read ``forward.py`` and ``generation.py``.
"""

import os

# The hub's client reads this once, as it is imported. A value that the user set stands.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
