"""Compare a federation on Dolly with each of its members training alone."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common.measuring import SCENARIOS, publish, table
from fedrobust.cli.process import tune_process
from fedrobust.progress import silent
from fedrobust.simulation.run_folder import LearnerCache, RunFolder
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import Setup, prepare

JOB = SCENARIOS / "dolly.toml"

METHOD = """\
The job is `dolly.toml`, with `caf` and seed 0. The copy of Dolly that was used holds
two categories, so two members share each. A member alone has the same rows, steps and settings
as it has in the federation. The figure is the loss on 100 held-out rows of both categories, in
nats for each answer token."""


def measure_losses(setup: Setup, learners: LearnerCache) -> list[str]:
    """Train, and return the test loss before and after."""
    with (
        TemporaryDirectory() as folder,
        closing(RunFolder(setup, Path(folder), silent, learners)) as run,
    ):
        curve = run.finish(setup.rule).summary()["curve"]
    return [f"{point['loss']:.3f}" for point in curve]


def main() -> None:
    tune_process()
    learners = LearnerCache()
    together = prepare(load_scenario(JOB))
    rows = [["The federation", *measure_losses(together, learners)]]
    one_member = load_scenario(JOB, {"members.count": 1})
    for name, samples in together.datasets.rows.items():
        alone = prepare(one_member, train=samples, test=together.corpus.test)
        rows.append([f"{name}, alone", *measure_losses(alone, learners)])
    header = ["", "Untuned", "After 8 rounds"]
    publish("dolly", "Together or alone, on Dolly", METHOD, table(header, rows))


if __name__ == "__main__":
    main()
