"""The default defence where members share one task: Banking77 at α = 1."""

import argparse
from statistics import fmean

from benchmarks.common.measuring import publish, table
from fedrobust.cli.process import tune_process

RULE_ALONE = {"defence.review": False}
CASES = {
    "none": ("No attack: accuracy", "accuracy", RULE_ALONE),
    "ipm": ("`ipm`: accuracy", "accuracy", RULE_ALONE | {"attack.name": "ipm"}),
    "backdoor": (
        "`backdoor`: its success",
        "attack_success",
        RULE_ALONE | {"attack.name": "backdoor"},
    ),
    "diligent": (
        "`backdoor_diligent`, with review: its success",
        "attack_success",
        {"attack.name": "backdoor_diligent"},
    ),
    "gossip": (
        "Gossip under `ipm`: the worst honest peer's accuracy",
        "accuracy",
        RULE_ALONE | {"attack.name": "ipm", "schedule.mode": "gossip"},
    ),
}
DEFENCES = {
    "mean": {"defence.rule": "mean", "defence.review": False, "gossip.similarity": False},
    "auto": {"defence.rule": "auto"},
}

METHOD = """\
The scenario is `banking77.toml`, with default settings. Three of ten members attack, and review is
off unless the row names it. Each figure is in per cent, on the 400 test rows of the ten intents. It
is the mean over {seeds} seed(s), with each in brackets."""


def main(seeds: int) -> None:
    from benchmarks.common.measuring import RUNS
    from benchmarks.common.tasks import run, setup_of

    found: dict[tuple[str, str], list[float]] = {}
    for seed in range(seeds):  # outermost, since one seed's runs share the frozen layers' output
        for case, (_, figure, keys) in CASES.items():
            for rule, defence in DEFENCES.items():
                setup = setup_of("banking77", keys | defence | {"seed": seed})
                final = run(setup, RUNS / f"one-task/{case}-{rule}-{seed}").summary()["final"]
                found.setdefault((case, rule), []).append(100 * final[figure])
                print(case, rule, seed, final, flush=True)

    def cell(values: list[float]) -> str:
        return f"**{fmean(values):.1f}** ({', '.join(f'{value:.0f}' for value in values)})"

    rows = (
        [own[0], *(cell(found[case, rule]) for rule in DEFENCES)] for case, own in CASES.items()
    )
    header = ["", "`mean`", "`auto`, the default"]
    publish("one-task", "One shared task", METHOD.format(seeds=seeds), table(header, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    tune_process()
    main(parser.parse_args().seeds)
