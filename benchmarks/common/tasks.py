"""The tasks on which gossip, review and the audit are measured, and one way to run them."""

import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.common.measuring import FIXED, SCENARIOS, SHARED_DATA
from fedrobust.api.audits import Audited
from fedrobust.api.stored import StoredAdapter
from fedrobust.data.samples import Sample
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import silent
from fedrobust.simulation.run_folder import LearnerCache, RunFolder
from fedrobust.simulation.scenario.settings import Scenario, load_scenario
from fedrobust.simulation.scenario.setup import Setup, prepare
from fedrobust.training.learner import Learner

_QUIET = {"evaluation.every": 0, "evaluation.samples": 0, "defence.rule": "caf"}
_WEBQA = FIXED | {
    "train.batch_size": 4,
    "train.learning_rate": 5e-3,
    "data.train_rows": 320,
    "data.test_rows": 100,
}
LEARNERS = LearnerCache()


class Loaded(Audited):
    """A run that is audited on the model which has just trained it."""

    def load(self, model: str | None, **keys: Any) -> Learner:
        assert LEARNERS.last is not None, "it has been run"
        return LEARNERS.last


def webqa(name: str) -> list[Sample]:
    """WebQuestions (Berant et al., 2013), as each bare question and its first answer."""
    rows = json.loads((SHARED_DATA / f"qa/webqa_{name}.json").read_text())
    return [
        Sample.of(
            prompt.partition("### Question:")[2].partition("### Answer:")[0].strip(),
            answers if isinstance(answers, str) else answers[0],
        )
        for prompt, answers, *_ in rows
    ]


def setup_of(task: str, keys: dict[str, Any]) -> Setup:
    """``task`` is ``webqa``, or a scenario file's name."""
    if task == "webqa":
        scenario = load_scenario(_QUIET | _WEBQA | keys)
        return prepare(scenario, train=webqa("train_clean"), test=webqa("test_clean"))
    usual = {} if task.startswith("agents") else _QUIET
    return prepare(load_scenario(SCENARIOS / f"{task}.toml", usual | keys))


def shared_adapter(history: History) -> Tensors:
    return StoredAdapter(history.store.folder, history).version(history.model)


def run(setup: Setup, folder: Path, learners: Callable[[Scenario], Learner] = LEARNERS) -> History:
    """Run or resume it, on a model that stays loaded from one call to the next."""
    with closing(RunFolder(setup, folder, silent, learners)) as running:
        return running.finish(setup.rule)
