"""What review loses when members do not show their updates to reviewers."""

import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import fedrobust
from benchmarks.common.measuring import publish, table
from fedrobust.testing import tiny_model

SEEDS = (1, 2, 3)
BACKDOOR = 'backdoor(trigger="# # #", target="hose toaster piano", boost=1.5)'
JOB = {
    "members.count": 7,
    "members.partition": "iid",
    "rounds": 5,
    "train.steps": 6,
    "train.learning_rate": 0.02,
    "evaluation.every": 0,
    "evaluation.samples": 0,
}
MEAN = {"defence.rule": "mean", "defence.f": 2, "defence.review": True}
CASES: dict[tuple[str, str], dict[str, Any]] = {
    ("the default", "noise(strength=300)"): {},
    ("the default", "ipm(strength=50)"): {},
    ("the default", "sign_flip"): {},
    ("the default", BACKDOOR): {},
    ("the default, with three auditors", BACKDOOR): {"defence.auditors": 3},
    ("`mean` with review", "noise(strength=300)"): MEAN,
}
METHOD = f"""\
The tiny test model on the demo's task, with seven members of whom two attack, and lie as reviewers.
Each cell is with shared updates, and then without, as a mean over {len(SEEDS)} seeds."""


def measure(keys: dict[str, Any]) -> list[str]:
    """Return the mean accuracy, backdoor success and number of reviews, as text."""
    runs = [fedrobust.simulate(keys | {"seed": seed}).summary for seed in SEEDS]
    successes = [run["final"]["attack_success"] for run in runs]
    return [
        f"{fmean(run['final']['accuracy'] for run in runs):.2f}",
        "" if None in successes else f"{fmean(successes):.2f}",
        f"{fmean(len(run['reviews']) for run in runs):.1f}",
    ]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        job = JOB | {"model.name": tiny_model(Path(folder)), "attack.count": 2}
        for (defence, attack), keys in CASES.items():
            case = job | keys | {"attack.name": attack}
            shared_figures = measure(case | {"members.share_updates": True})
            hidden_figures = measure(case | {"members.share_updates": False})
            row = [defence, f"`{attack.partition('(')[0]}`"]
            for shared, hidden in zip(shared_figures, hidden_figures, strict=True):
                row.append(f"{shared}, {hidden}" if shared else "")
            rows.append(row)
    header = ["Defence", "Attack", "Accuracy", "Backdoor success", "Reviews in a run"]
    publish(
        "sharing-updates", "Review with and without shared updates", METHOD, table(header, rows)
    )


if __name__ == "__main__":
    main()
