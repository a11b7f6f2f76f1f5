"""Start Ray so that it reaches nothing outside this machine, or join the user's own cluster."""

import logging
import os
import socket
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

from fedrobust.errors import InputError, first_line, quote
from fedrobust.training import devices

_CONNECT_SECONDS = 10


@contextmanager
def private_ray(device: str = "auto") -> Iterator[None]:
    """Set the environment in which Ray is to be imported and started, and restore it afterwards.

    As it starts, Ray probes cloud metadata addresses, unless its home folder holds a bootstrap
    file. So it gets a temporary home with such a file. Models stay where they are.

    Ray shares out only the GPUs that ``device`` names, which is a ``model.device``.
    """
    if not find_spec("ray"):
        raise InputError("Ray is not installed: pip install 'fedrobust[ray]'")
    with tempfile.TemporaryDirectory(prefix="fedrobust-ray-") as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "HF_HOME": HF_HOME,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # with this off, Ray binds to loopback
        }
        gpus = devices.cuda_visible_devices(device)
        if gpus is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpus
        old_values = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name, value in old_values.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


@contextmanager
def cluster(device: str = "auto") -> Iterator[Any]:
    """Yield the ``ray`` module, connected to ``RAY_ADDRESS`` or else to a new local cluster."""
    with private_ray(device):
        import ray

        warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
        ray.init(_checked_address(), include_dashboard=False, logging_level=logging.ERROR)
        try:
            yield ray
        finally:
            ray.shutdown()


def _checked_address() -> str:
    """``RAY_ADDRESS``, once its head node has answered. Ray itself would wait for many minutes."""
    address = os.environ.get("RAY_ADDRESS", "local")
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if host and port.isdecimal():
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except OSError as error:
            raise InputError(
                f"No Ray cluster answers at {quote(address)}: {first_line(error)}. "
                "Start it, or unset RAY_ADDRESS to use this machine."
            ) from None
    return address
