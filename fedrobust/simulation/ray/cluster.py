"""Ray, started so that it reaches nothing outside this machine."""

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

_CONNECT_SECONDS = 10


@contextmanager
def private_ray() -> Iterator[None]:
    """Ray probes cloud metadata addresses as it starts, unless its home holds a bootstrap file."""
    if not find_spec("ray"):
        raise InputError("Ray is not installed: pip install 'fedrobust[ray]'")
    with tempfile.TemporaryDirectory(prefix="fedrobust-ray-") as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        wanted = {
            "HOME": home,
            "HF_HOME": HF_HOME,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # with this off, Ray binds to loopback
        }
        before = {name: os.environ.get(name) for name in wanted}
        os.environ.update(wanted)
        try:
            yield
        finally:
            for name, value in before.items():
                del os.environ[name]
                os.environ.update({} if value is None else {name: value})


@contextmanager
def cluster() -> Iterator[Any]:
    """The ``ray`` module, connected to ``RAY_ADDRESS`` or else to a cluster on this machine."""
    with private_ray():
        import ray

        warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
        ray.init(_address(), include_dashboard=False, logging_level=40)
        try:
            yield ray
        finally:
            ray.shutdown()


def _address() -> str:
    """Ray itself would wait for many minutes on a head that is not there."""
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
