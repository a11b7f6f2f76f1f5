"""fedrobust on Flower. Importing this switches off Flower's telemetry and update check.

Start at ``strategy.py``.
"""

import os

# Flower reads these once, as it is imported. A value that the user set stands.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION", "1")

from fedrobust.flower.strategy import RobustStrategy

__all__ = ["RobustStrategy"]
