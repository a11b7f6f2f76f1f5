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
    def __init__(self, cluster: LocalCluster) -> None:
        self._cluster, self.running = cluster, dict[str, subprocess.Popen[bytes]]()

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.running.values():
            process.kill()
            process.wait()

    def start(self, name: str) -> None:
        with (self._cluster.folder / name / "log.txt").open("ab") as log:
            self.running[name] = subprocess.Popen(
                [*self._cluster.command(name), "--json-log"],
                stdout=subprocess.DEVNULL,
                stderr=log,
                env=self._cluster.environment(1) | {"OMP_NUM_THREADS": "1"},
            )

    def kill_and_restart(self, name: str) -> None:
        if name == SUPERLINK:
            os.kill(self.events(COORDINATOR, "serving")[-1]["superlink"], signal.SIGKILL)
        else:
            self.running[name].kill()
            self.running[name].wait()
            self.start(name)

    def events(self, name: str, event: str) -> list[dict[str, Any]]:
        found = []
        for line in (self._cluster.folder / name / "log.txt").read_text().splitlines():
            with suppress(ValueError):
                found.append(json.loads(line))
        return [entry for entry in found if entry["event"] == event]

    def await_next(self, name: str, event: str) -> None:
        self.await_count(name, event, len(self.events(name, event)) + 1)

    def await_count(
        self, name: str, event: str, count: int, seconds: float = PATIENCE_SECONDS
    ) -> None:
        began = time.monotonic()
        while len(self.events(name, event)) < count:
            if self.running[name].poll() is not None or time.monotonic() - began > seconds:
                raise RuntimeError((self._cluster.folder / name / "log.txt").read_text())
            time.sleep(0.02)


def torment(cluster: LocalCluster, victims: Sequence[str], rng: random.Random) -> dict[str, int]:
    """The run's figures. It must have enough rounds to outlast the kills."""
    with Processes(cluster) as processes:
        for name in (COORDINATOR, *cluster.members):
            processes.start(name)
        processes.await_next(COORDINATOR, "merged")
        for victim in victims:
            time.sleep(rng.uniform(0, 0.3))
            processes.kill_and_restart(victim)
            time.sleep(0.5)
            processes.await_next(COORDINATOR, "merged")
        codes = [process.wait(PATIENCE_SECONDS) for process in processes.running.values()]
        told = {
            (n, e["round"]) for n in cluster.members for e in processes.events(n, "acknowledged")
        }
    history = History.read(cluster.run)
    merged = Counter((n, sent.sequence) for r in history.rounds for n, sent in r.updates.items())
    found = [*problems(history, pruned=False), *replay_problems(history)]
    found += [
        p for n in cluster.members for p in head_problems(history, cluster.folder / n / "state")
    ]
    return {
        "Kills": len(victims),
        "Updates acknowledged": len(told),
        "Lost": len(told - merged.keys()),
        "Counted twice": merged.total() - len(merged),
        "Processes that did not finish": sum(map(bool, codes)),
        "Problems found by `verify`": len(found),
    }


def main(folder: Path) -> None:
    keys = JOB | {"model.name": tiny_model(folder / "model"), "rounds": 90}
    cluster, rng = LocalCluster(load_scenario(keys), folder / "stage"), random.Random(0)
    victims = [rng.choice([COORDINATOR, SUPERLINK, rng.choice(cluster.members)]) for _ in range(20)]
    kinds = Counter("member" if name in cluster.members else name for name in victims)
    rows = [
        *torment(cluster, victims, rng).items(),
        *((f"Kills of a {k}", n) for k, n in kinds.items()),
    ]
    publish("kills", "Twenty kills", METHOD, table(["", "Count"], rows))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
