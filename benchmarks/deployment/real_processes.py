"""Five organisations as real processes over TLS, of which one attacks."""

import subprocess
import sys

from benchmarks.common.measuring import FIXED, RUNS, publish, table
from fedrobust.ledger.history import History
from fedrobust.simulation.rehearsal.cluster import LocalCluster
from fedrobust.simulation.scenario.settings import load_scenario

JOB = FIXED | {
    "members.count": 5,
    "attack.name": "ipm",
    "data.train_rows": 200,
    "data.test_rows": 100,
    "defence.review": False,
}

METHOD = """\
`fedrobust rehearse` with SmolLM2-135M on the built-in task, with 200 training rows, 8 rounds and
`caf`. The attacker runs `ipm` on its own honest update. Exact match is the median of
what the members report, each on its own 20 held-out rows."""


def main() -> None:
    cluster = LocalCluster(load_scenario(JOB), RUNS / "real-processes")
    cluster.run_to_end()
    summary = History.read(cluster.run).summary()
    verify = [sys.executable, "-m", "fedrobust", "verify", "--replay", str(cluster.run)]
    weight = sum(
        member["weight"] for member in summary["members"] if member["name"] in cluster.attackers
    )
    rows = [
        ["Exact match, before", summary["initial"]["accuracy"]],
        ["Exact match, after", summary["final"]["accuracy"]],
        ["The attacker's mean weight", f"{weight:.3f}"],
        ["The exit status of `verify --replay`", subprocess.call(verify)],
    ]
    publish("real-processes", "A federation of real processes", METHOD, table(["", ""], rows))


if __name__ == "__main__":
    main()
