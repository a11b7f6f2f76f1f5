"""One small class for each tracking library. Each imports its library only when it is made.

A library finds its server and its credentials in its own environment variables. Whatever it would
send by itself is switched off: usage reports, the console's output, and the source code.
"""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from fedrobust import files
from fedrobust.tracking.figures import Figures

PROJECT = "fedrobust"
"""MLflow's experiment and W&B's project, unless the library's own variable names another."""


class Client(Protocol):
    def send(self, version: int, figures: Figures) -> None: ...

    def close(self, *, failed: bool) -> None: ...


class TensorBoard:
    """Writes event files into the run's folder, under ``tensorboard/``."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"))

    def send(self, version: int, figures: Figures) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, version)
        self._writer.flush()

    def close(self, *, failed: bool) -> None:
        self._writer.close()


class MLflow:
    """Logs to ``MLFLOW_TRACKING_URI``, or else to ``mlflow.db`` in the run's folder.

    It leaves alone any run that the caller has active.
    """

    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        own_database = f"sqlite:///{folder.absolute() / 'mlflow.db'}"
        self._client = mlflow.MlflowClient(None if mlflow.is_tracking_uri_set() else own_database)
        id_file = folder / "mlflow-run.txt"  # so that a resumed run goes on in the same place
        if id_file.exists():
            self._run_id = id_file.read_text()
            with suppress(mlflow.MlflowException):  # another server does not know that run
                self._client.update_run(self._run_id, status="RUNNING")
                return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        experiment = self._client.get_experiment_by_name(name)
        experiment_id = (
            experiment.experiment_id if experiment else self._client.create_experiment(name)
        )
        self._run_id = self._client.create_run(
            experiment_id, run_name=_run_name(folder)
        ).info.run_id
        files.write_bytes(id_file, self._run_id.encode())

    def send(self, version: int, figures: Figures) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(re.sub(r"[^\w/ -]", "_", name), value, now, version)  # MLflow allows no others
            for name, value in figures.items()
        ]
        self._client.log_batch(self._run_id, metrics)

    def close(self, *, failed: bool) -> None:
        self._client.set_terminated(self._run_id, "FAILED" if failed else "FINISHED")


class WeightsAndBiases:
    """Logs to the account of ``WANDB_API_KEY``."""

    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        id_file = folder / "wandb-run.txt"
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=_run_name(folder),
            dir=folder,
            id=id_file.read_text() if id_file.exists() else None,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(
                console="off", save_code=False, x_disable_meta=True, x_save_requirements=False
            ),
        )
        files.write_bytes(id_file, self._run.id.encode())
        self._run.define_metric("*", step_metric="version")  # W&B's own steps cannot go back

    def send(self, version: int, figures: Figures) -> None:
        self._run.log({"version": version, **figures})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


CLIENTS: dict[str, Callable[[Path], Client]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}
"""Each key is also the name of the library's module, and of fedrobust's extra for it."""


def _run_name(folder: Path) -> str:
    """Such as ``acme/run``, since most run folders have the same name."""
    folder = folder.absolute()
    return f"{folder.parent.name}/{folder.name}"
