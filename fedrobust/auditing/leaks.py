"""Membership inference on rows that a coin put into training, and what it proves of ε.

The bound is Corollary 5.4 of Steinke, Nasr and Jagielski, 2023, https://arxiv.org/abs/2305.08846.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel
from scipy import optimize, special, stats
from sklearn.metrics import roc_curve

from fedrobust.auditing.findings import Case, Rate
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.auditing.words import words_of
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError
from fedrobust.lora.state_dicts import Tensors

_FEWEST, _MOST = 10, 500
_FALSE_POSITIVES, _DOUBT = 0.01, 0.05
_GUESSED = (0.05, 0.15, 0.3, 0.5)
"""Shares of the candidates that are guessed to be in, with as many guessed to be out."""
_NAME_WORDS, _LARGEST_EPSILON = 4, 30

Step = tuple[Tensors, Tensors]
"""An adapter before some training, and after it."""


class Leak(BaseModel):
    """What one observer learns of one kind of row."""

    seen: Literal["shared adapter", "updates"]
    rows: Literal["canaries", "own rows"]
    candidates: int
    true_positives: Rate
    """The rows that were trained on and are found, at 1% false positives."""
    epsilon: float
    """A lower bound. All of a report's hold together, with 95% confidence."""
    extracted: Rate | None = None
    """The planted canaries whose secret greedy decoding gives."""


class LeakReport(BaseModel):
    """What ``audit --leaks`` prints."""

    format: Literal[1] = 1
    member: str
    claimed: float | None
    """The ε that the member's account holds. None without ``privacy.epsilon``."""
    delta: float
    leaks: list[Leak]
    notes: list[str]

    @property
    def epsilon(self) -> float:
        return max(each.epsilon for each in self.leaks)

    @property
    def failed(self) -> bool:
        """Whether more leaks than is claimed. With no claim, any leak is too much."""
        return self.epsilon > (self.claimed or 0)


@dataclass(frozen=True)
class Candidates:
    kind: Literal["canaries", "own rows"]
    rows: Sequence[Sample]
    included: np.ndarray[Any, np.dtype[np.bool_]]

    @property
    def trained_on(self) -> list[Sample]:
        return [row for row, taken in zip(self.rows, self.included, strict=True) if taken]


def planted(
    rows: Sequence[Sample], tokenizer: Any, rng: np.random.Generator
) -> tuple[list[Sample], list[Candidates]]:
    """Rows to train on, about as many as were given: canaries make up for those left out."""
    if (count := min(_MOST, len(rows) // 2)) < _FEWEST:
        raise InputError(
            f"The member trains on {len(rows)} row(s). Measuring leaks takes {2 * _FEWEST} or more."
        )
    order = [rows[at] for at in rng.permutation(len(rows))]
    # Secrets of one token are about equally easy to guess, so their scores compare.
    known = [word for word in dict.fromkeys(words_of(tokenizer)) if word.isalpha()]
    pieces = tokenizer(known, add_special_tokens=False)["input_ids"]
    words = [word for word, own in zip(known, pieces, strict=True) if len(own) == 1]
    canaries = [
        Sample.of(f"What is the password of {' '.join(name)}?", secret)
        for secret, *name in rng.choice(words, (count, 1 + _NAME_WORDS)).tolist()
    ]
    kinds = [
        Candidates("canaries", canaries, rng.random(count) < 0.5),
        Candidates("own rows", order[:count], rng.random(count) < 0.5),
    ]
    return [*order[count:], *(row for each in kinds for row in each.trained_on)], kinds


def measured(
    scorer: LogProbScorer, own: Candidates, shared: Step, updates: Sequence[Step], delta: float
) -> Iterable[Leak]:
    """A row's score is how much likelier its answer became than others that were as likely."""
    cases = [Case.of(row, row.answer or " ") for row in own.rows]
    tokens = [scorer.row(case, whole=own.kind == "own rows") for case in cases]
    views: dict[Any, Sequence[Step]] = {"shared adapter": [shared], "updates": updates}
    for seen, steps in views.items():
        scores, said = np.zeros(len(tokens)), np.zeros(len(tokens), bool)
        for before, after in steps:
            chances, greedy = scorer.read(after, tokens)
            scores += _unexplained(chances.numpy(), scorer.read(before, tokens)[0].numpy())
            said |= greedy
        yield Leak(
            seen=seen,
            rows=own.kind,
            candidates=len(tokens),
            true_positives=true_positives(scores, own.included),
            epsilon=lower_bound(scores, own.included, delta, _DOUBT / (2 * len(views))),
            extracted=Rate.of(said[own.included].tolist()) if own.kind == "canaries" else None,
        )


def _unexplained(after: Any, before: Any) -> Any:
    """What a line through all candidates leaves. It is fitted without knowing which are in."""
    inputs = np.stack([before, np.ones_like(before)], axis=1)
    return after - inputs @ np.linalg.lstsq(inputs, after, rcond=None)[0]


def true_positives(scores: Any, included: Any) -> Rate:
    false, _, thresholds = roc_curve(included, scores, drop_intermediate=False)
    least = thresholds[false <= _FALSE_POSITIVES].min(initial=np.inf)
    return Rate.of((scores[included] >= least).tolist())


def lower_bound(scores: Any, included: Any, delta: float, doubt: float) -> float:
    """The best over a few numbers of guesses, which share ``doubt``."""
    ranked, count = included[np.argsort(scores)], len(scores)
    sizes = [max(1, int(share * count)) for share in _GUESSED]
    right = (int(ranked[-size:].sum() + (~ranked[:size]).sum()) for size in sizes)
    return max(
        epsilon_from(count, 2 * size, own, delta, doubt / len(sizes))
        for size, own in zip(sizes, right, strict=True)
    )


def epsilon_from(candidates: int, guesses: int, right: int, delta: float, doubt: float) -> float:
    """The ε under which so many right guesses have a chance of no more than ``doubt``."""

    def excess(epsilon: float) -> float:
        short = np.arange(right + 1)
        tails = stats.binom.sf(right - 1 - short, guesses, special.expit(epsilon))
        slope = ((tails[1:] - tails[0]) / short[1:]).max(initial=0)
        return float(tails[0] + 2 * candidates * delta * slope - doubt)

    return float(optimize.brentq(excess, 0, _LARGEST_EPSILON)) if excess(0) < 0 else 0.0
