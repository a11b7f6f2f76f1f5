"""A federation's commands as real processes on loopback, from `init` on, as its users type them.

Each process is forked from one that has imported the libraries, which spares it several seconds.
"""

import json
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

from fedrobust.cli import main
from fedrobust.data.samples import Sample
from fedrobust.flower.superlink import free_port

HOST = "hub"

Program = Callable[[list[str]], None]

_PRELOADED = [
    "fedrobust.runtimes.node.worker",
    "fedrobust.runtimes.server.process",
    "fedrobust.screening.inspection",
    "networkx",
    "transformers.models.llama.modeling_llama",
]
_POLL_SECONDS = 0.2


class Parties(ExitStack):
    """The host's and the members' folders, in ``folder``. Closing it stops their processes."""

    def __init__(self, folder: Path, model: str) -> None:
        super().__init__()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder = folder
        self.model = model
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)

    def __enter__(self) -> Self:
        return self

    def start(self, party: str, *arguments: object, program: Program = main) -> BaseProcess:
        """Start ``fedrobust ARGUMENTS``, or another ``program``. It logs to ``PARTY.log``."""
        words = [str(argument) for argument in arguments]
        process = self._context.Process(
            target=_run_command, args=(self.folder, party, words, program), name=party
        )
        process.start()
        self.callback(process.join)
        self.callback(process.terminate)
        return process

    def wait(self, processes: Iterable[BaseProcess]) -> None:
        """Wait for all of these to end, and raise as soon as one fails."""
        running = list(processes)
        while running:
            time.sleep(_POLL_SECONDS)
            for process in running:
                if process.exitcode:
                    raise RuntimeError(f"See {self.folder / process.name}.log, which failed.")
            running = [process for process in running if process.exitcode != 0]

    def run(self, party: str, *arguments: object) -> str:
        """Run a command to its end, and return what it has printed."""
        self.wait([self.start(party, *arguments)])
        return (self.folder / f"{party}.out").read_text()

    def found(self, *options: str) -> None:
        address = f"127.0.0.1:{free_port()}"
        self.run(HOST, "init", HOST, "--address", address, "--model", self.model, *options)

    def invite(self, *names: str) -> dict[str, str]:
        answer = self.run("invite", "invite", *names, "--federation", HOST, "--json")
        invitations: dict[str, str] = json.loads(answer)["invitations"]
        return invitations

    def serve(self, *options: str) -> BaseProcess:
        """Start the host, and wait until it listens."""
        log = self.folder / f"{HOST}.log"
        log.unlink(missing_ok=True)
        process = self.start(HOST, "serve", HOST, "--json-log", *options)
        while not self.events(HOST, "enrolling", "serving"):
            if process.exitcode is not None:
                raise RuntimeError(f"The host has ended. See {log}.")
            time.sleep(_POLL_SECONDS)
        return process

    def events(self, party: str, *kinds: str) -> list[dict[str, Any]]:
        """The events of these kinds that a party has logged under ``--json-log``."""
        log = self.folder / f"{party}.log"
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        events = [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]
        return [event for event in events if event["event"] in kinds]

    def write_rows(self, name: str, rows: Sequence[Sample]) -> Path:
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(f"{row.to_json()}\n" for row in rows))
        return path


def _run_command(folder: Path, party: str, arguments: list[str], program: Program) -> None:
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    with Path(f"{party}.out").open("w") as output, Path(f"{party}.log").open("a") as log:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    program(arguments)
