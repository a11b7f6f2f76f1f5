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


def main() -> None:
    tune_process()
    learners, together = LearnerCache(), prepare(load_scenario(JOB))

    def losses(setup: Setup) -> list[str]:
        with (
            TemporaryDirectory() as folder,
            closing(RunFolder(setup, Path(folder), silent, learners)) as run,
        ):
            return [f"{point['loss']:.3f}" for point in run.finish(setup.rule).summary()["curve"]]

    rows = [["The federation", *losses(together)]]
    single = load_scenario(JOB, {"members.count": 1})
    for name, own in together.datasets.rows.items():
        alone = prepare(single, train=own, test=together.corpus.test)
        rows.append([f"{name}, alone", *losses(alone)])
    header = ["", "Untuned", "After 8 rounds"]
    publish("dolly", "Together or alone, on Dolly", METHOD, table(header, rows))


if __name__ == "__main__":
    main()
