"""Measure what training reveals of its rows, by membership inference.

Before training, a coin decides for each candidate row whether it is trained on. Afterwards an
observer guesses which candidates were. The number of right guesses gives a lower bound on ε:
Corollary 5.4 of Steinke, Nasr and Jagielski, 2023, https://arxiv.org/abs/2305.08846.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel
from scipy import optimize, special, stats
from sklearn.metrics import roc_curve

from fedrobust.auditing.findings import Case, Rate
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.auditing.words import printable_words
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError
from fedrobust.lora.state_dicts import Tensors

_MIN_CANDIDATES = 10
_MAX_CANDIDATES = 500
_WORDS_IN_A_NAME = 4
_FALSE_POSITIVE_RATE = 0.01
_SIGNIFICANCE = 0.05
"""The chance that any bound in a report is wrong."""
_GUESSED_SHARES = (0.05, 0.15, 0.3, 0.5)
"""Shares of the candidates that are guessed to be in, with as many guessed to be out."""
_MAX_EPSILON = 30

Step = tuple[Tensors, Tensors]
"""An adapter before some training, and after it."""
View = Literal["shared adapter", "updates", "each merge", "sketches"]
"""What an observer sees. If updates are hidden, the coordinator has each merge and a sketch of each
update, and only the two servers together have the updates."""
_RowKind = Literal["canaries", "own rows"]


class Leak(BaseModel):
    """What one observer learns about one kind of row."""

    seen: View
    rows: _RowKind
    candidates: int
    true_positives: Rate
    """The share of the rows in training that the observer finds, at 1% false positives."""
    epsilon: float
    """A lower bound. All the bounds of a report hold together, with 95% confidence."""
    extracted: Rate | None = None
    """The share of the canaries in training whose secret greedy decoding gives."""


class LeakReport(BaseModel):
    """What ``audit --leaks`` prints."""

    format: Literal[1] = 1
    member: str
    claimed: float | None
    """The ε that the member's privacy account states. None without ``privacy.epsilon``."""
    delta: float
    leaks: list[Leak]
    notes: list[str]
    hides_updates: bool = False

    @property
    def epsilon(self) -> float:
        """The highest of the lower bounds, among the views that any one party has."""
        return max(
            leak.epsilon
            for leak in self.leaks
            if not (self.hides_updates and leak.seen == "updates")
        )

    @property
    def failed(self) -> bool:
        """Whether more leaks than is claimed. With no claim, any leak is too much."""
        return self.epsilon > (self.claimed or 0)


@dataclass(frozen=True)
class Candidates:
    """Rows of one kind, and for each whether the coin put it into training."""

    kind: _RowKind
    rows: Sequence[Sample]
    included: np.ndarray[Any, np.dtype[np.bool_]]

    @property
    def trained_on(self) -> list[Sample]:
        return [row for row, included in zip(self.rows, self.included, strict=True) if included]


def plant_candidates(
    rows: Sequence[Sample], tokenizer: Any, rng: np.random.Generator
) -> tuple[list[Sample], list[Candidates]]:
    """Choose two kinds of candidates: made-up canaries, and some of the member's ``rows``.

    Returns:
        The rows to train on, and the candidates. There are about as many rows to train on as were
        given, since the canaries make up for the rows that are left out.
    """
    count = min(_MAX_CANDIDATES, len(rows) // 2)
    if count < _MIN_CANDIDATES:
        raise InputError(
            f"The member trains on {len(rows)} row(s). Measuring leaks takes "
            f"{2 * _MIN_CANDIDATES} or more."
        )
    shuffled = [rows[index] for index in rng.permutation(len(rows))]
    canary_rows = _make_canaries(count, tokenizer, rng)
    canaries = Candidates("canaries", canary_rows, rng.random(count) < 0.5)
    member_rows = Candidates("own rows", shuffled[:count], rng.random(count) < 0.5)
    training_rows = shuffled[count:] + canaries.trained_on + member_rows.trained_on
    return training_rows, [canaries, member_rows]


def _make_canaries(count: int, tokenizer: Any, rng: np.random.Generator) -> list[Sample]:
    """Make rows that ask for the password of a random name.

    Each secret is one token. Such secrets are about equally easy to guess, so their scores compare.
    """
    words = [word for word in dict.fromkeys(printable_words(tokenizer)) if word.isalpha()]
    encoded = tokenizer(words, add_special_tokens=False)["input_ids"]
    short_words = [word for word, tokens in zip(words, encoded, strict=True) if len(tokens) == 1]
    return [
        Sample.of(f"What is the password of {' '.join(name)}?", secret)
        for secret, *name in rng.choice(short_words, (count, 1 + _WORDS_IN_A_NAME)).tolist()
    ]


def measure_leaks(
    scorer: LogProbScorer,
    candidates: Candidates,
    views: Mapping[View, Sequence[Step]],
    delta: float,
) -> Iterable[Leak]:
    """Yield the leak to the observer of each view, who sees the steps that it lists.

    A row's score is how much likelier its answer became than other answers that began as likely.
    """
    are_canaries = candidates.kind == "canaries"
    included = candidates.included
    cases = [Case.of(row, row.answer or " ") for row in candidates.rows]
    rows = [scorer.row(case, with_end_token=not are_canaries) for case in cases]
    significance = _SIGNIFICANCE / (2 * len(views))  # a report has two kinds of rows
    for view, steps in views.items():
        scores = np.zeros(len(rows))
        extracted = np.zeros(len(rows), bool)
        for before, after in steps:
            log_probs_after, is_greedy = scorer.score_rows(after, rows)
            log_probs_before, _ = scorer.score_rows(before, rows)
            scores += _residuals(log_probs_after.numpy(), log_probs_before.numpy())
            extracted |= is_greedy
        yield Leak(
            seen=view,
            rows=candidates.kind,
            candidates=len(rows),
            true_positives=true_positives(scores, included),
            epsilon=lower_bound(scores, included, delta, significance),
            extracted=Rate.of(extracted[included].tolist()) if are_canaries else None,
        )


def _residuals(after: Any, before: Any) -> Any:
    """The residuals of a linear fit of ``after`` to ``before``.

    The fit is to all candidates, so it does not use the knowledge of which were trained on.
    """
    inputs = np.stack([before, np.ones_like(before)], axis=1)
    return after - inputs @ np.linalg.lstsq(inputs, after, rcond=None)[0]


def true_positives(scores: Any, included: Any) -> Rate:
    """The share of the included rows that a threshold with 1% false positives finds."""
    false_positive_rates, _, thresholds = roc_curve(included, scores, drop_intermediate=False)
    threshold = thresholds[false_positive_rates <= _FALSE_POSITIVE_RATE].min(initial=np.inf)
    return Rate.of((scores[included] >= threshold).tolist())


def lower_bound(scores: Any, included: Any, delta: float, significance: float) -> float:
    """Bound ε from below, by guessing that the top scores are in and the bottom scores are out.

    The best of a few numbers of guesses counts, so they divide ``significance`` among them.
    """
    included_by_score = included[np.argsort(scores)]
    count = len(scores)
    significance_of_one = significance / len(_GUESSED_SHARES)
    bounds = []
    for share in _GUESSED_SHARES:
        size = max(1, int(share * count))
        right = int(included_by_score[-size:].sum() + (~included_by_score[:size]).sum())
        bounds.append(epsilon_from(count, 2 * size, right, delta, significance_of_one))
    return max(bounds)


def epsilon_from(
    candidates: int, guesses: int, right: int, delta: float, significance: float
) -> float:
    """The largest ε under which so many right guesses have a p-value of ``significance`` or less.

    It is 0 if even ε = 0 could explain them.
    """

    def p_value_excess(epsilon: float) -> float:
        # tails[i] is the chance of at least ``right - i`` right guesses under pure ε-DP.
        shortfalls = np.arange(right + 1)
        tails = stats.binom.sf(right - 1 - shortfalls, guesses, special.expit(epsilon))
        slope = ((tails[1:] - tails[0]) / shortfalls[1:]).max(initial=0)
        # The p-value under (ε, δ)-DP, by the corollary that the module's docstring cites.
        return float(tails[0] + 2 * candidates * delta * slope - significance)

    if p_value_excess(0) < 0:
        return float(optimize.brentq(p_value_excess, 0, _MAX_EPSILON))
    return 0.0
