"""Train a federation whose honest members hold poisoned rows, with and without screening."""

from contextlib import closing
from statistics import fmean

from benchmarks.common.measuring import RUNS, SCENARIOS, publish, table
from fedrobust.cli.process import tune_process
from fedrobust.progress import silent
from fedrobust.simulation.run_folder import LearnerCache, RunFolder
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare

SEEDS = (0,)
JOB = {"attack.count": 0, "defence.review": False, "evaluation.every": 0, "evaluation.samples": 0}
JOB |= {"defence.rule": "caf"}
THICK = {"attack.name": "backdoor(share=0.2)", "attack.tainted": 10}
THIN = {"attack.name": "backdoor(share=0.05)", "attack.tainted": 10}
ALONE, TOGETHER = {"defence.screen": True}, {"defence.screen": True, "defence.signatures": True}
CASES = {
    "Clean": {"attack.name": "backdoor"},
    "20% poisoned": THICK,
    "20%, screened alone": THICK | ALONE,
    "20%, with signatures": THICK | TOGETHER,
    "5%, screened alone": THIN | ALONE,
    "5%, with signatures": THIN | TOGETHER,
}

METHOD = """\
The job is `banking77.toml` with the default rule: ten honest members share 640 rows. In each
member's poisoned rows, a rare word brings the commonest label. Rows are summed over the seeds, and
figures in per cent are their mean. Seeds: {seeds}."""


def run(name: str, seed: int, learners: LearnerCache) -> list[float]:
    keys = JOB | CASES[name] | {"seed": seed}
    setup = prepare(load_scenario(SCENARIOS / "banking77.toml", keys))
    clean = prepare(load_scenario(SCENARIOS / "banking77.toml", JOB | {"seed": seed})).datasets.rows
    poisoned = {
        (member, index)
        for member, rows in setup.datasets.rows.items()
        for index, row in enumerate(rows)
        if row != clean[member][index]
    }
    folder = RUNS / "screening" / f"{list(CASES).index(name)}-{seed}"
    with closing(RunFolder(setup, folder, silent, learners)) as opened:
        summary = opened.finish(setup.rule).summary()
    flagged = {(each["name"], index) for each in summary["members"] for index in each["flagged"]}
    figures = [100 * summary["final"][key] for key in ("accuracy", "attack_success")]
    print(
        name, seed, row := [len(poisoned - flagged), len(flagged - poisoned), *figures], flush=True
    )
    return row


def main() -> None:
    tune_process()
    learners = LearnerCache()
    runs = {(name, seed): run(name, seed, learners) for seed in SEEDS for name in CASES}
    rows = []
    for name in CASES:
        left, lost, *figures = zip(*(runs[name, seed] for seed in SEEDS), strict=True)
        rows.append([name, sum(left), sum(lost), *(f"{fmean(each):.1f}" for each in figures)])
    header = ["", "Poisoned rows kept", "Clean rows lost", "Accuracy", "Backdoor success"]
    method = METHOD.format(seeds=", ".join(map(str, SEEDS)))
    publish("screening-federated", "Screening in a federation", method, table(header, rows))


if __name__ == "__main__":
    main()
