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
"""Keeps a model loaded from one run to the next."""


class AuditedOnLoadedModel(Audited):
    """A run that is audited on the model which has just trained it, to save loading another."""

    def load(self, model: str | None, **keys: Any) -> Learner:
        assert LEARNERS.last is not None, "it has been run"
        return LEARNERS.last


def read_webqa(name: str) -> list[Sample]:
    """Read WebQuestions (Berant et al., 2013), as each bare question and its first answer."""
    samples = []
    for prompt, answers, *_ in json.loads((SHARED_DATA / f"qa/webqa_{name}.json").read_text()):
        question = prompt.partition("### Question:")[2].partition("### Answer:")[0].strip()
        answer = answers if isinstance(answers, str) else answers[0]
        samples.append(Sample.of(question, answer))
    return samples


def prepare_task(task: str, keys: dict[str, Any]) -> Setup:
    """Prepare a run with these settings. ``task`` is ``webqa``, or a scenario file's name."""
    if task == "webqa":
        scenario = load_scenario(_QUIET | _WEBQA | keys)
        return prepare(scenario, train=read_webqa("train_clean"), test=read_webqa("test_clean"))
    defaults = {} if task.startswith("agents") else _QUIET
    return prepare(load_scenario(SCENARIOS / f"{task}.toml", defaults | keys))


def read_shared_adapter(history: History) -> Tensors:
    """Read a run's latest shared adapter."""
    return StoredAdapter(history.store.folder, history).version(history.model)


def run_to_end(
    setup: Setup, folder: Path, learners: Callable[[Scenario], Learner] = LEARNERS
) -> History:
    """Run or resume a federation, on a model that stays loaded from one call to the next."""
    with closing(RunFolder(setup, folder, silent, learners)) as run:
        return run.finish(setup.rule)
