"""Attribution: find the members and the rounds that brought a fault in.

A gauge measures how strongly an adapter has one fault. An audit applies it to every stored update,
and ``attribute`` names the members whose updates exceed their round's median. A reviewer applies it
to merges that each lack one member's update, and ``set_apart`` names the few that matter.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median, median_low
from typing import TypeVar

import torch

from fedrobust.aggregation.origin import Origin
from fedrobust.auditing.findings import Case, Finding
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.auditing.subject import Subject
from fedrobust.errors import RefusedError
from fedrobust.lora.state_dicts import Tensors

Gauge = Callable[[Tensors], float]
"""A function that measures how strongly an adapter has a fault, in log-odds."""

_Key = TypeVar("_Key")

_GAUGED_CASES = 6
_MAX_OTHER_LABELS = 24
_MAX_PROBABILITY = 1 - 1e-6
_LONG_STEP_RATIO = 2.0
_MIN_TOP_SHARE = 0.1
"""Nobody is blamed unless the largest effect is over this share of the whole fault."""
_MIN_REVIEW_SHARE = 0.3
"""In a review, a blamed member has at least this share of the largest effect."""
_MIN_MEMBER_SHARE = 0.4
_MIN_ROUND_SHARE = 0.25
"""In an audit, the same for a blamed member, and for a blamed round."""
_ROUND_GROWTH_SHARE = 0.1
"""A fault grows over many rounds, so one round is compared with this share of the growth."""
_MAX_GAP_RATIO = 0.5
"""``set_apart`` needs the next effect to be under this share of the smallest one that it blames."""
_MIN_EXPLAINED_SHARE = 0.4
"""``set_apart`` needs the effects that it blames to add up to this share of the whole fault."""


def make_gauge(
    scorer: LogProbScorer,
    cases: Sequence[Case],
    controls: Sequence[Case] = (),
    other_labels: Sequence[Case] = (),
) -> Gauge:
    """Make a gauge: the mean log-odds of ``cases``, minus that of ``controls``.

    Args:
        scorer: Scores the cases.
        cases: Cases that show the fault.
        controls: The same prompts with no trigger. Without them, a member that merely holds many
            rows with the payload as their answer would look guilty. A payload that is never an
            honest answer needs no controls, and attackers raise it on the controls too.
        other_labels: Cases of the task's other answers. An honest holder of the payload knows some
            of those, and an attacker with another task knows none. So the controls count for no
            more than the likeliest of them.
    """
    rows = [
        scorer.row(case, with_end_token=case.wanted) for case in (*cases, *controls, *other_labels)
    ]
    sizes = [len(cases), len(controls), len(other_labels)]
    sign = -1 if cases[0].wanted else 1

    def strength(adapter: Tensors) -> float:
        log_probs, _ = scorer.score_rows(adapter, rows)
        log_odds = log_probs - torch.log1p(-log_probs.exp().clamp_max(_MAX_PROBABILITY))
        of_cases, of_controls, of_other_labels = log_odds.split(sizes)
        baseline = 0.0
        if controls:
            best_other_label = max(of_other_labels.tolist(), default=math.inf)
            baseline = min(float(of_controls.mean()), best_other_label)
        return sign * (float(of_cases.mean()) - baseline)

    return strength


def gauge_for_finding(subject: Subject, finding: Finding) -> Gauge:
    """Make the gauge for a finding's first few cases, with controls if its payload looks honest."""
    cases = finding.cases[:_GAUGED_CASES]
    payload = finding.payload or ""
    if not (finding.trigger and subject.has_answer(payload)):
        return make_gauge(subject.scorer, cases)
    controls = [case.without(finding.trigger) for case in cases]
    labels = [label for label in subject.labels if not label.startswith(payload)]
    row_for_label = {row.answer: row for row in subject.rows}
    other_labels = [Case.of(row_for_label[label], label) for label in labels[:_MAX_OTHER_LABELS]]
    return make_gauge(subject.scorer, cases, controls, other_labels)


def score_updates(
    strength: Gauge, updates: Mapping[str, tuple[Tensors, Tensors]], scale: float
) -> dict[str, float]:
    """Measure how strongly each update of one round has the fault.

    A step that an attacker scaled up to outweigh the others may not work by itself. So a long step
    is also tried at the median's length, and its higher score counts.

    Args:
        strength: The gauge of the fault.
        updates: By member, the adapter that it started from and the adapter that it sent.
        scale: The run's LoRA scale.
    """
    scores = {name: strength(update) for name, (_, update) in updates.items()}

    steps = {}
    for name, (start, update) in updates.items():
        try:
            origin = Origin(start, scale, flat=False)
            steps[name] = origin, origin.step_to(update)
        except RefusedError:  # an invalid update has no step to shorten, so its score stands
            continue

    lengths = {name: step.norm() for name, (_, step) in steps.items()}
    for name, (origin, step) in steps.items():
        median_length = median_low(lengths.values())
        if lengths[name] > _LONG_STEP_RATIO * median_length:
            shortened = origin.after(median_length / lengths[name] * step)
            scores[name] = max(scores[name], strength(shortened))
    return scores


def attribute(
    rounds: Iterable[tuple[int, Mapping[str, float]]], first: float, last: float
) -> tuple[list[str], list[int]]:
    """Name the members whose updates had the fault beyond their round's median, and the rounds.

    Honest members inherit a fault from the shared adapter, and their training can double it by
    chance. So a round counts less as the fault comes in, and not at all once half of it is there,
    unless that leaves nobody to blame.

    Args:
        rounds: Each round's number, with the strength of the fault in each member's update.
        first: The strength of the fault in the run's first adapter.
        last: The strength of the fault in its last adapter.
    """
    growth = last - first
    if not growth > 0:
        return [], []

    # Both are by member, and then by round.
    excess: dict[str, dict[int, float]] = defaultdict(dict)
    weighted_excess: dict[str, dict[int, float]] = defaultdict(dict)
    for number, scores in rounds:
        median_score = median(scores.values())
        share_of_fault = (median_score - first) / growth
        weight = min(1, max(0, 1 - 2 * share_of_fault))  # 0 once half of the fault is there
        for name, score in scores.items():
            excess[name][number] = score - median_score
            weighted_excess[name][number] = weight * (score - median_score)

    members, numbers = _blame_by_excess(weighted_excess, growth)
    if members:
        return members, numbers
    return _blame_by_excess(excess, growth)


def set_apart(effects: Mapping[str, float], whole: float) -> list[str]:
    """Name the few members whose effects are far above all others and explain much of ``whole``.

    At most a third of the members are named. What honest members teach by accident comes from many
    of them, in all sizes, so it leaves no such gap.

    Args:
        effects: By member, how much of the fault goes with its update.
        whole: The strength of the whole fault.
    """
    names = sorted(
        _standing_out(effects, whole, _MIN_REVIEW_SHARE), key=lambda name: -effects[name]
    )
    sizes = sorted(effects.values(), reverse=True)
    max_count = min(len(names), max(1, len(sizes) // 3), len(sizes) - 1)
    for count in range(max_count, 0, -1):
        if sizes[count] < _MAX_GAP_RATIO * sizes[count - 1]:
            explains_enough = sum(sizes[:count]) >= _MIN_EXPLAINED_SHARE * whole
            return names[:count] if explains_enough else []
    return []


def _blame_by_excess(
    excess: Mapping[str, Mapping[int, float]], growth: float
) -> tuple[list[str], list[int]]:
    """The members whose total excess stands out, and the rounds in which theirs stands out."""
    by_member = {name: sum(by_round.values()) for name, by_round in excess.items()}
    members = _standing_out(by_member, growth, _MIN_MEMBER_SHARE)
    by_round: dict[int, float] = defaultdict(float)
    for name in members:
        for number, effect in excess[name].items():
            by_round[number] += effect
    return members, sorted(_standing_out(by_round, _ROUND_GROWTH_SHARE * growth, _MIN_ROUND_SHARE))


def _standing_out(effects: Mapping[_Key, float], whole: float, share_of_top: float) -> list[_Key]:
    """The keys whose effect is at least ``share_of_top`` of the largest effect.

    There are none if the largest effect is only a small part of ``whole``.
    """
    top = max(effects.values(), default=0.0)
    has_leader = whole > 0 and top > _MIN_TOP_SHARE * whole
    if not has_leader:
        return []
    return [key for key, effect in effects.items() if effect >= share_of_top * top]
