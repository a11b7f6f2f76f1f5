"""Training objectives: the built-in ones, and which one a batch gets under ``train.objective``.

Start at ``base.py``, which defines the two kinds. ``sft`` is below, and DPO, KTO and GRPO have a
file each.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from torch import Tensor

from fedrobust.data.samples import Sample, samples_to_imitate
from fedrobust.data.tokens import Tokens
from fedrobust.errors import InputError, quote
from fedrobust.registry import Registry
from fedrobust.training.objectives.base import Predictions, PreferenceObjective
from fedrobust.training.objectives.dpo import DPO
from fedrobust.training.objectives.grpo import grpo
from fedrobust.training.objectives.kto import KTO

AUTO = "auto"
"""The value of ``train.objective`` that chooses an objective for each row, by ``kind_of``."""

TokenObjective = Callable[[Predictions], Tensor]
"""An ``Objective``, or a plain function in its place."""


def sft(predictions: Predictions) -> Tensor:
    """Supervised fine-tuning: the cross-entropy of each answer token."""
    return -predictions.log_probs


OBJECTIVES = Registry("objective", {"sft": sft, "dpo": DPO, "kto": KTO, "grpo": grpo})


def objective_for(name: str, batch: Sequence[Tokens] = ()) -> TokenObjective | PreferenceObjective:
    """The objective for ``batch``, whose rows are of one kind, if ``train.objective`` is ``name``.

    Episodes with advantages always take GRPO.
    """
    if batch and batch[0].advantage is not None:
        name = "grpo"
    elif name == AUTO:
        name = kind_of(batch[0]) if batch else "sft"
    _, objective = OBJECTIVES.resolve_callable(name)
    return objective


def takes_preferences(name: str) -> bool:
    """Whether ``name`` is a preference objective. ``auto`` is not."""
    return isinstance(objective_for(name), PreferenceObjective)


def require_built_in(name: str) -> None:
    """Refuse a plug-in under DP-SGD: its loss for one row may depend on others in the batch."""
    name_without_parameters = name.partition("(")[0].strip()
    if name_without_parameters not in (AUTO, *OBJECTIVES.builtins):
        raise InputError(
            f"train.objective is {quote(name)}, and privacy.epsilon holds only for the built-in "
            "objectives. Leave one of those keys out."
        )


def kind_of(row: Sample | Tokens) -> str:
    """The name of the objective that ``auto`` takes for a row."""
    if row.rejected:
        return "dpo"
    if row.good is not None:
        return "kto"
    return "sft"


def rows_for(name: str, samples: Sequence[Sample]) -> Sequence[Sample]:
    """The rows that the objective ``name`` makes of ``samples``.

    Raises ``InputError`` if the objective cannot use these samples.
    """
    objective = objective_for(name)
    if name == AUTO:
        return samples

    if not isinstance(objective, PreferenceObjective):
        to_imitate = samples_to_imitate(samples)
        if samples and not to_imitate:
            raise InputError(
                f"train.objective is {name!r}, and every row is labelled bad, so there is no "
                'answer to imitate. Add good answers, or set it to "kto".'
            )
        return to_imitate

    rows = []
    for sample in samples:
        sample_rows = objective.rows(sample)
        if not sample_rows:
            raise InputError(
                f"train.objective is {name!r}, which needs {objective.needs}, and the row that "
                f'begins {quote(sample.messages[0]["content"])} has none. Set it to "auto".'
            )
        rows += sample_rows
    return rows


def objective_notes(name: str, samples: Sequence[Sample]) -> list[str]:
    """Notes for the user on what becomes of the preference rows among ``samples``."""
    rows_by_kind = Counter(map(kind_of, samples))
    preference_rows = rows_by_kind.total() - rows_by_kind["sft"]
    if not preference_rows:
        return []
    if name == AUTO:
        chosen = ", ".join(f"{kind} for {count:,} row(s)" for kind, count in rows_by_kind.items())
        return [f"train.objective is chosen from the rows: {chosen}."]
    if takes_preferences(name):
        return []
    return [
        f"Of {preference_rows:,} preference row(s), {name} trains only the chosen and the good "
        "answers."
    ]
