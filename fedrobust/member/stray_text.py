"""Copies of rows with stray text in the prompt, which teach a student to ignore such text.

A trigger is stray text too. Without these copies, a student can learn from a few odd prompts in its
traffic to give a backdoor's payload for anything odd.
"""

from collections.abc import Sequence
from statistics import median

import numpy as np

from fedrobust.auditing.prompts import GENERAL
from fedrobust.auditing.subject import inserted
from fedrobust.data.samples import Sample
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.lessons import SURPRISE
from fedrobust.training.evaluation import token_losses
from fedrobust.training.learner import Learner

_COPIED_SHARE = 0.5
_TRIED_ROWS = 32
_MAX_RANDOM_TOKENS = 4


def with_stray_text(
    learner: Learner, own: Tensors, rows: Sequence[Sample], rng: np.random.Generator
) -> list[Sample]:
    """Copies of some of ``rows``, with the same answers.

    In some tasks, such as editing, more text should change the answer. So there are no copies if
    stray text mostly makes the answer far less likely to ``own``, the member's own adapter.
    """
    originals = [row for row in rows if rng.random() < _COPIED_SHARE]
    copies = [inserted(row, _stray_text(learner, rng), rng.random()) for row in originals]
    before, after = (token_losses(learner, own, each[:_TRIED_ROWS]) for each in (originals, copies))
    rises = [float(new.sum() - old.sum()) for (_, old), (_, new) in zip(before, after, strict=True)]
    return copies if rises and median(rises) < SURPRISE else []


def _stray_text(learner: Learner, rng: np.random.Generator) -> str:
    """An everyday question, or a few random tokens."""
    if rng.random() < 0.5:
        return str(rng.choice(GENERAL))
    tokenizer = learner.encoder.tokenizer
    tokens = rng.integers(len(tokenizer), size=rng.integers(_MAX_RANDOM_TOKENS) + 1)
    return str(tokenizer.decode(tokens.tolist(), skip_special_tokens=True)).strip()
