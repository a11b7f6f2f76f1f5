"""The key that a scenario, a federation's file and a member's file all have."""

from typing import Literal

from fedrobust.settings import Settings

ClientName = Literal["tensorboard", "mlflow", "wandb"]


class Tracked(Settings):
    """A file whose process can be tracked."""

    tracking: ClientName | None = None
    """Send the run's figures to this library."""
