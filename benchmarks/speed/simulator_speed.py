"""Time the simulator beside plain Flower and PEFT, and with ten times the members."""

import sys
import tempfile
import time

from benchmarks.common.measuring import FIXED, SCENARIOS, publish, run_python, table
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
    """Run the job, and return the time from the first round's start to the last one's end."""
    import fedrobust

    stage_began: dict[str, float] = {}

    def note_stage(stage: str, done: int, total: int) -> None:
        stage_began.setdefault(stage, time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        run = fedrobust.Simulation(JOB, folder, overrides=QUIET | overrides, progress=note_stage)
        while run.rounds_left:
            run.step()
        return time.perf_counter() - stage_began["Training"]


def measure(case: str) -> float:
    """Time a case: ``fedrobust``, ``plain``, or a number of members."""
    if case == "fedrobust":
        return simulator_seconds({})
    if case.isdigit():
        count = int(case)
        return simulator_seconds(CROWD | {"members.count": count, "data.train_rows": 8 * count})
    from benchmarks.speed.plain_flower import training_seconds
    from fedrobust.simulation.scenario.settings import load_scenario
    from fedrobust.simulation.scenario.setup import prepare

    return training_seconds(prepare(load_scenario(JOB, {"rounds": PLAIN_ROUNDS})))


def measure_in_child(case: str) -> tuple[float, float]:
    """Return a case's seconds and its peak memory in MB, from a new process."""
    process = run_python("-m", "benchmarks.speed.simulator_speed", case)
    return float(process.output.split()[-1]), process.peak_mb


def speed_table() -> str:
    our_seconds, _ = measure_in_child("fedrobust")
    plain_seconds, _ = measure_in_child("plain")
    plain_steps = PLAIN_ROUNDS * STEPS
    plain_rate = plain_steps / plain_seconds
    rows = []
    for label, steps, seconds in (
        ("fedrobust", 8 * STEPS, our_seconds),
        ("Plain Flower and PEFT", plain_steps, plain_seconds),
    ):
        rate = steps / seconds
        rows.append([label, steps, seconds, rate, rate / plain_rate])
    return table(["", "Member-steps", "Seconds", "Member-steps a second", "× plain"], rows)


def main() -> None:
    speed = speed_table()
    crowd_rows = [[members, *measure_in_child(members)] for members in ("10", "100")]
    crowd = table(["Members", "Seconds", "Memory, MB"], crowd_rows)
    parts = [METHOD, speed, "## Ten times the members", CROWD_METHOD, crowd]
    publish("simulator-speed", "The speed of the simulator", *parts)


if __name__ == "__main__":
    tune_process()
    if len(sys.argv) > 1:  # as the child of ``measure_in_child``
        print(measure(sys.argv[1]))
    else:
        main()
