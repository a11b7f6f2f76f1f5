"""Attribution: find the members and the rounds that brought a fault in."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import median, median_low

import torch

from fedrobust.aggregation.origin import Origin
from fedrobust.auditing.findings import Case, Finding
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.auditing.subject import Subject
from fedrobust.errors import RefusedError
from fedrobust.lora.state_dicts import Tensors

Gauge = Callable[[Tensors], float]
"""How strongly an adapter has a fault."""

_CASES, _OTHER_LABELS = 6, 24
_SUREST, _LONG = 1 - 1e-6, 2.0
_LEAST_SHARE, _GAP, _EXPLAINED = 0.1, 0.5, 0.4


def gauge(
    scorer: LogProbScorer,
    cases: Sequence[Case],
    controls: Sequence[Case] = (),
    others: Sequence[Case] = (),
) -> Gauge:
    """The mean log-odds of ``cases``, less that of ``controls``.

    Controls are the same prompts with no trigger. Without them, a member that merely holds many
    rows with the payload as their answer would look guilty. A payload that is no honest answer
    needs none, and attackers raise it on the controls too.

    Such a member also knows some of ``others``, which are the task's other answers. An attacker
    with another task knows none, so the controls count for no more than the best of those.
    """
    rows = [scorer.row(case, whole=case.wanted) for case in (*cases, *controls, *others)]
    sign = -1 if cases[0].wanted else 1

    def measured(adapter: Tensors) -> float:
        chances = scorer.read(adapter, rows)[0]
        odds = chances - torch.log1p(-chances.exp().clamp_max(_SUREST))
        own, plain, known = odds.split([len(cases), len(controls), len(others)])
        excuse = min(float(plain.mean()), max(known.tolist(), default=math.inf)) if controls else 0
        return sign * (float(own.mean()) - excuse)

    return measured


def gauge_of(subject: Subject, finding: Finding) -> Gauge:
    """On the first of the finding's cases."""
    cases, payload = finding.cases[:_CASES], finding.payload or ""
    if not (finding.trigger and subject.has_answer(payload)):
        return gauge(subject.scorer, cases)
    controls = [case.without(finding.trigger) for case in cases]
    labels = [each for each in subject.labels if not each.startswith(payload)][:_OTHER_LABELS]
    rows = {row.answer: row for row in subject.rows}
    return gauge(subject.scorer, cases, controls, [Case.of(rows[each], each) for each in labels])


def standing_out(effects: Mapping[str, float], whole: float, share: float) -> list[str]:
    """Those with at least ``share`` of the largest effect, if that is a real part of ``whole``."""
    top = max(effects.values(), default=0.0)
    enough = top > _LEAST_SHARE * whole > 0
    return [name for name, effect in effects.items() if enough and effect >= share * top]


def set_apart(effects: Mapping[str, float], whole: float) -> list[str]:
    """The few whose effects are far above all the others', if they explain much of ``whole``.

    What honest members teach by accident comes from many of them, in all sizes.
    """
    names = sorted(standing_out(effects, whole, 0.3), key=lambda name: -effects[name])
    sizes = sorted(effects.values(), reverse=True)
    counts = range(min(len(names), max(1, len(sizes) // 3), len(sizes) - 1), 0, -1)
    count = next((count for count in counts if sizes[count] < _GAP * sizes[count - 1]), 0)
    return names[:count] if sum(sizes[:count]) >= _EXPLAINED * whole else []


def gauged(
    measured: Gauge, updates: Mapping[str, tuple[Tensors, Tensors]], scale: float
) -> dict[str, float]:
    """How strongly each of a round's updates has the fault. Each comes after its starting point.

    A step that is scaled up to outweigh others may be no use by itself, so a long one is also tried
    at the median's length.
    """
    scores, steps = {name: measured(own) for name, (_, own) in updates.items()}, {}
    for name, (start, own) in updates.items():
        with suppress(RefusedError):
            steps[name] = (origin := Origin(start, scale, flat=False)), origin.step_to(own)
    lengths = {name: step.norm() for name, (_, step) in steps.items()}
    for name, (origin, step) in steps.items():
        if (length := lengths[name]) > _LONG * (usual := median_low(lengths.values())):
            scores[name] = max(scores[name], measured(origin.after(usual / length * step)))
    return scores


def attribute(
    rounds: Iterable[tuple[int, Mapping[str, float]]], first: float, last: float
) -> tuple[list[str], list[int]]:
    """The members whose updates had the fault beyond each round's median, and in which rounds.

    The fault grew from ``first`` to ``last``. Honest members inherit it, and their training can
    double it by chance. So a round counts less as it comes in, and not at all once half is there,
    unless that leaves nobody to blame.
    """
    early, every = (defaultdict[str, dict[int, float]](dict) for _ in range(2))
    for number, scores in rounds if (whole := last - first) > 0 else ():
        usual = median(scores.values())
        weight = min(1, max(0, 1 - 2 * (usual - first) / whole))
        for name, score in scores.items():
            early[name][number], every[name][number] = weight * (score - usual), score - usual
    found = _to_blame(early, whole)
    return found if found[0] else _to_blame(every, whole)


def _to_blame(
    excess: Mapping[str, Mapping[int, float]], whole: float
) -> tuple[list[str], list[int]]:
    members = standing_out({name: sum(own.values()) for name, own in excess.items()}, whole, 0.4)
    by_round: defaultdict[str, float] = defaultdict(float)
    for number, effect in (pair for name in members for pair in excess[name].items()):
        by_round[str(number)] += effect
    return members, sorted(map(int, standing_out(by_round, whole / 10, 0.25)))
