"""Time the simulator beside plain Flower and PEFT, and with ten times the members."""

import sys
import tempfile
import time

from benchmarks.common.measuring import (
    FIXED,
    SCENARIOS,
    child,
    publish,
    table,
)
from fedrobust.cli.process import tune_process

JOB = SCENARIOS / "banking77.toml"
QUIET = FIXED | {
    "defence.review": False,
    "evaluation.every": 0,
    "evaluation.samples": 0,
    "data.test_rows": 1,
}
PLAIN_ROUNDS = 2
STEPS = 10 * 3  # in a round
CROWD = {"rounds": 2, "train.steps": 1, "members.partition": "iid", "data.labels": {}}

METHOD = """\
The job is `banking77.toml`: SmolLM2-135M, 10 members, 8 rounds of 3 steps. The clock runs from
the first round's start to the last one's end, so loading the model and starting Ray are left
out. fedrobust starts with an empty cache, and its time includes signing, the default rule and
the ledger. The baseline is `plain_flower.py`. Its rounds all cost the same, so two are timed."""

CROWD_METHOD = """\
Two rounds of one step on all 77 intents, with 8 rows for each member. The memory is the whole
process's peak."""


def simulator_seconds(overrides: dict[str, object]) -> float:
    import fedrobust

    began: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        run = fedrobust.Simulation(
            JOB,
            folder,
            overrides=QUIET | overrides,
            progress=lambda stage, *_: began.setdefault(stage, time.perf_counter()),
        )
        while run.rounds_left:
            run.step()
        return time.perf_counter() - began["Training"]


def measure(case: str) -> float:
    if case == "fedrobust":
        return simulator_seconds({})
    if case.isdigit():
        count = int(case)
        return simulator_seconds(CROWD | {"members.count": count, "data.train_rows": 8 * count})
    from benchmarks.speed.plain_flower import training_seconds
    from fedrobust.simulation.scenario.settings import load_scenario
    from fedrobust.simulation.scenario.setup import prepare

    return training_seconds(prepare(load_scenario(JOB, {"rounds": PLAIN_ROUNDS})))


def run(case: str) -> tuple[float, float]:
    ran = child("-m", "benchmarks.speed.simulator_speed", case)
    return float(ran.output.split()[-1]), ran.peak_mb


def main() -> None:
    times = {
        "fedrobust": (8 * STEPS, run("fedrobust")[0]),
        "Plain Flower and PEFT": (PLAIN_ROUNDS * STEPS, run("plain")[0]),
    }
    plain = times["Plain Flower and PEFT"][0] / times["Plain Flower and PEFT"][1]
    speed = table(
        ["", "Member-steps", "Seconds", "Member-steps a second", "× plain"],
        ([name, n, own, n / own, n / own / plain] for name, (n, own) in times.items()),
    )
    crowd = table(["Members", "Seconds", "Memory, MB"], ([n, *run(n)] for n in ("10", "100")))
    parts = [METHOD, speed, "## Ten times the members", CROWD_METHOD, crowd]
    publish("simulator-speed", "The speed of the simulator", *parts)


if __name__ == "__main__":
    tune_process()
    print(measure(sys.argv[1])) if sys.argv[1:] else main()
