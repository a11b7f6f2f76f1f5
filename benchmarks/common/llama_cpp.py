"""Run llama.cpp's server on a GGUF file, for the tests and benchmarks of `export --format gguf`."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.common.measuring import ROOT

HOW_TO_GET = "llama.cpp is not installed: run .ci/get-llama-cpp"


def find_server() -> str | None:
    """The system's ``llama-server``, or the one that `.ci/get-llama-cpp` installs."""
    installed = ROOT / ".venv/llama.cpp/bin"
    return shutil.which("llama-server") or shutil.which("llama-server", path=installed)


@contextmanager
def serving(gguf_file: Path, *options: str) -> Iterator[httpx.Client]:
    """Serve the file on a Unix socket, and give a client for it once the model has loaded."""
    program = find_server()
    if program is None:
        raise SystemExit(HOW_TO_GET)
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "llama.sock")
        log = Path(folder, "log")
        threads = len(os.sched_getaffinity(0))
        command = [program, "--model", gguf_file, "--host", socket, "--threads", str(threads)]
        command += ["--offline", "--no-webui", *options]
        transport = httpx.HTTPTransport(uds=str(socket))
        with (
            log.open("w") as log_file,
            subprocess.Popen(command, stdout=log_file, stderr=log_file) as server,
            httpx.Client(transport=transport, base_url="http://localhost", timeout=600) as client,
        ):
            try:
                while not _is_ready(client):
                    if server.poll() is not None:
                        raise RuntimeError(f"llama.cpp did not load the file:\n{log.read_text()}")
                    time.sleep(0.05)
                yield client
            finally:
                server.kill()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
