"""Kill a real federation's processes at random moments, and check its ledger afterwards."""

import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common.measuring import publish, table
from fedrobust.federation.replay import replay_problems
from fedrobust.ledger.history import History
from fedrobust.ledger.verification import problems
from fedrobust.runtimes.node.store import head_problems
from fedrobust.simulation.rehearsal.cluster import LocalCluster
from fedrobust.simulation.rehearsal.folders import COORDINATOR
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.testing import tiny_model

SUPERLINK = "superlink"
JOB = {"members.count": 3, "train.steps": 1, "data.test_rows": 12, "defence.review": False}
PATIENCE_SECONDS = 300

METHOD = """\
Three members train the tiny model over TLS. Each `kill -9` comes up to 0.3 s after a merge, on a
process drawn at random, and the same command is then run again. The SuperLink is restarted by
`serve`. An update is lost if a member logged it as acknowledged and the ledger does not hold it."""


class Processes:
    """Starts a cluster's processes, reads their logs, and kills them all on leaving ``with``."""

    def __init__(self, cluster: LocalCluster) -> None:
        self._cluster = cluster
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.running.values():
            process.kill()
            process.wait()

    def start(self, name: str) -> None:
        with self._log_path(name).open("ab") as log:
            self.running[name] = subprocess.Popen(
                [*self._cluster.command(name), "--json-log"],
                stdout=subprocess.DEVNULL,
                stderr=log,
                env=self._cluster.environment(1) | {"OMP_NUM_THREADS": "1"},
            )

    def kill_and_restart(self, name: str) -> None:
        if name == SUPERLINK:  # the coordinator restarts it
            os.kill(self.events(COORDINATOR, "serving")[-1]["superlink"], signal.SIGKILL)
        else:
            self.running[name].kill()
            self.running[name].wait()
            self.start(name)

    def events(self, name: str, event: str) -> list[dict[str, Any]]:
        """Read the entries of one kind in a process's log, over all of its restarts."""
        entries = []
        for line in self._log_path(name).read_text().splitlines():
            with suppress(ValueError):  # not every line is JSON
                entries.append(json.loads(line))
        return [entry for entry in entries if entry["event"] == event]

    def await_next(self, name: str, event: str) -> None:
        self.await_count(name, event, len(self.events(name, event)) + 1)

    def await_count(
        self, name: str, event: str, count: int, seconds: float = PATIENCE_SECONDS
    ) -> None:
        """Wait for ``count`` such events. Raises with the log if the process ends or is late."""
        began = time.monotonic()
        while len(self.events(name, event)) < count:
            if self.running[name].poll() is not None or time.monotonic() - began > seconds:
                raise RuntimeError(self._log_path(name).read_text())
            time.sleep(0.02)

    def count_failures(self, seconds: float = PATIENCE_SECONDS) -> int:
        """Wait up to ``seconds`` for each process to end, and count those that end in an error."""
        codes = [process.wait(seconds) for process in self.running.values()]
        return sum(code != 0 for code in codes)

    def _log_path(self, name: str) -> Path:
        return self._cluster.folder / name / "log.txt"


def torment(cluster: LocalCluster, victims: Sequence[str], rng: random.Random) -> dict[str, int]:
    """Run the cluster, kill each of ``victims`` in turn, and return the table's figures.

    The run must have enough rounds to outlast the kills.
    """
    with Processes(cluster) as processes:
        for name in (COORDINATOR, *cluster.members):
            processes.start(name)
        processes.await_next(COORDINATOR, "merged")
        for victim in victims:
            time.sleep(rng.uniform(0, 0.3))
            processes.kill_and_restart(victim)
            time.sleep(0.5)
            processes.await_next(COORDINATOR, "merged")
        failures = processes.count_failures()
        acknowledged = set()
        for name in cluster.members:
            for entry in processes.events(name, "acknowledged"):
                acknowledged.add((name, entry["round"]))

    history = History.read(cluster.run)
    merged = Counter[tuple[str, int]]()
    for record in history.rounds:
        for name, envelope in record.updates.items():
            merged[name, envelope.sequence] += 1
    all_problems = [*problems(history, pruned=False), *replay_problems(history)]
    for name in cluster.members:
        all_problems += head_problems(history, cluster.folder / name / "state")
    return {
        "Kills": len(victims),
        "Updates acknowledged": len(acknowledged),
        "Lost": len(acknowledged - merged.keys()),
        "Counted twice": merged.total() - len(merged),
        "Processes that did not finish": failures,
        "Problems found by `verify`": len(all_problems),
    }


def main(folder: Path) -> None:
    keys = JOB | {"model.name": tiny_model(folder / "model"), "rounds": 90}
    cluster = LocalCluster(load_scenario(keys), folder / "stage")
    rng = random.Random(0)
    victims = []
    for _ in range(20):
        member = rng.choice(cluster.members)
        victims.append(rng.choice([COORDINATOR, SUPERLINK, member]))

    rows = list(torment(cluster, victims, rng).items())
    kinds = Counter("member" if name in cluster.members else name for name in victims)
    rows += [(f"Kills of a {kind}", count) for kind, count in kinds.items()]
    publish("kills", "Twenty kills", METHOD, table(["", "Count"], rows))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
