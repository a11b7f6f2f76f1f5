"""Keep the best: each member chooses its own adapter, on its own validation rows.

A member that distils chooses between an adapter ``distilled`` from the shared one, and one trained
``alone``, so it keeps no weight that another member has touched. Any other member chooses among the
``shared`` adapter, that adapter ``tuned`` on its rows, and ``alone``. Nobody else has a say, so an
attack can at worst leave a member with the last.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import fmean, stdev

from fedrobust.agents.worker import RolloutWorker
from fedrobust.data.samples import Sample
from fedrobust.defences.distillation import Answers, Teacher, asked_of, distilled, without_foreign
from fedrobust.defences.screening.allow_list import AllowList
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import Progress, silent
from fedrobust.training.evaluation import Evaluator, answer_room, graded_answers
from fedrobust.training.local import LocalTraining, train_together
from fedrobust.training.metrics import PREFERENCE, are_labels

Graded = dict[str, tuple[list[str], list[float]]]
"""Each candidate's answers to the validation rows, and their scores."""

_TUNING_ROUNDS, _TUNING_RATE = 0.25, 0.5
"""Shares of the federation's rounds and of its learning rate."""
_MOST_PROMPTS, _ROOM_STEP = 100, 16
_ERRORS_OVER_ALONE = 2
"""Standard errors. One of two rivals that are no better passes that about one time in twenty."""
_UNREPRESENTED = 0.15
"""The share of a member's traffic that must be unlike its rows before that counts."""


@dataclass(frozen=True)
class Choice:
    """Which candidate a member keeps, and on what evidence."""

    kept: str
    validation: dict[str, float]
    """Each candidate's mean score on the validation rows."""
    unfamiliar: float = 0.0
    """The share of the member's traffic that needs answers which its rows lack."""
    distils: bool = False
    answered: int = 0
    """The shared adapter's answers that it has learnt from."""
    flagged: dict[str, int] = field(default_factory=dict)
    """Those that it left out, by reason."""


@dataclass(frozen=True)
class Needs:
    """What a member has at home, besides the rows that it trains on."""

    validation: Sequence[Sample]
    traffic: Sequence[Sample]
    metric: str
    distils: bool
    allowed: AllowList = field(default_factory=AllowList)


def tune_at_home(
    members: Sequence[LocalTraining], shared: Tensors, progress: Progress
) -> Sequence[Tensors]:
    """``shared`` after a few more turns on each member's own rows, at a falling rate."""
    adapters: Sequence[Tensors] = [shared] * len(members)
    rounds, settings = members[0].rounds, members[0].settings
    turns = max(1, round(_TUNING_ROUNDS * rounds))
    for done in range(turns):
        progress("Tuning at home", done, turns)
        rate = _TUNING_RATE * settings.learning_rate * (1 - done / turns)
        slower = settings.model_copy(update={"learning_rate": rate})
        adapters = train_together(members, adapters, rounds + 1 + done, slower)
    return adapters


def choose(
    members: Sequence[LocalTraining],
    needs: Sequence[Needs],
    alone: Sequence[Tensors | None],
    start: Tensors,
    shared: Tensors,
    progress: Progress = silent,
) -> list[tuple[Choice, Tensors]]:
    """What each keeps. ``alone`` has None for a member that has not trained by itself.

    Members share a learner, and a prompt is answered once for all.
    """
    pairs, learner = list(zip(members, needs, strict=True)), members[0].learner
    tuning = [member for member, own in pairs if own.validation and not own.distils]
    tuned = iter(tune_at_home(tuning, shared, progress) if tuning else ())
    teacher, kept = Teacher(learner, {**members[0].frozen, **shared}, progress), []
    with learner.forward.reusing_rows() if any(own.distils for own in needs) else nullcontext():
        for (member, own), adapter in zip(pairs, alone, strict=True):
            candidates = {"shared": shared} | ({"alone": adapter} if adapter else {})
            if own.distils:
                choice = _distil(member, own, teacher, candidates, start, progress)
            else:
                candidates |= {"tuned": next(tuned)} if own.validation else {}
                graded = _graded(member, own, candidates)
                new = _new_from(teacher, member, own) if graded else 0
                choice = _choice(member, own, graded, "shared", new)
            kept.append((choice, candidates[choice.kept]))
    return kept


def distil_agent(
    member: LocalTraining,
    worker: RolloutWorker,
    start: Tensors,
    shared: Tensors,
    progress: Progress = silent,
) -> tuple[Choice, Tensors]:
    """``start``, trained on the member's experts and on tasks that ``shared`` solves for it.

    Its environments verify each episode, so there is nothing to choose: a teacher that solves
    none leaves it with what its experts teach.
    """
    progress("Rolling out", 0, 1)
    rows, failed = worker.demonstrations({**member.frozen, **shared})
    flagged = {"the episode failed": failed} if failed else {}
    choice = Choice("distilled", {}, distils=True, answered=len(rows), flagged=flagged)
    return choice, distilled(member, start, Answers(rows, []), progress)


def _distil(
    member: LocalTraining,
    own: Needs,
    teacher: Teacher,
    candidates: dict[str, Tensors],
    start: Tensors,
    progress: Progress,
) -> Choice:
    """Adds ``distilled`` to ``candidates``, unless its teacher has nothing to teach."""
    learner, alone = member.learner, candidates.get("alone")
    means = _means(graded := _graded(member, own, candidates))
    no_better = graded and alone and means["shared"] <= means["alone"]
    if no_better and _new_from(teacher, member, own) < _UNREPRESENTED:
        return Choice("alone", means, distils=True)
    answers = teacher.answers(own.traffic or member.samples, _room(member, own), own.allowed)
    if alone:
        answers = without_foreign(learner, answers, {**member.frozen, **alone}, _known(member, own))
    student = distilled(member, start, answers, progress)
    candidates["distilled"] = student
    graded = {name: each for name, each in graded.items() if name != "shared"}
    graded |= _graded(member, own, {"distilled": student})
    new = _new_in(student, answers, member, own) if graded else 0
    choice = _choice(member, own, graded, "distilled", new)
    means |= choice.validation
    return Choice(choice.kept, means, choice.unfamiliar, True, len(answers.rows), answers.reasons)


def _choice(member: LocalTraining, own: Needs, graded: Graded, name: str, new: float) -> Choice:
    """The candidate of that ``name`` has learnt from others, and finds this much traffic ``new``.

    Traffic is unfamiliar as far as it gets labels that the member's rows lack more often than
    validation rows do, where they are mistakes. A ruined adapter gives them to both.
    """
    if not graded:
        return Choice(name, {})
    unfamiliar = new - _unknown_share(member, own, graded[name][0]) if new else 0
    unfamiliar = unfamiliar if unfamiliar >= _UNREPRESENTED else 0.0
    kept = best_of({each: scores for each, (_, scores) in graded.items()}, unfamiliar)
    return Choice(kept, _means(graded), unfamiliar)


def _new_from(teacher: Teacher, member: LocalTraining, own: Needs) -> float:
    """The share of the traffic to which ``teacher`` gives a label that the member lacks."""
    if not _has_labels(member, own):
        return 0.0
    said = teacher.says(asked_of(own.traffic)[:_MOST_PROMPTS], _room(member, own))
    return _unknown_share(member, own, said)


def _new_in(student: Tensors, answers: Answers, member: LocalTraining, own: Needs) -> float:
    """Likewise for a student. Where it agrees with its teacher, nothing need be generated."""
    if not (_has_labels(member, own) and (rows := answers.rows[:_MOST_PROMPTS])):
        return 0.0
    learner, adapter = member.learner, {**member.frozen, **student}
    missed = Evaluator(learner, rows, member.settings.batch_size).score(adapter).missed
    said, _ = graded_answers(learner, adapter, rows, own.metric, missed=missed)
    answered = len(answers.rows) / (len(answers.rows) + len(answers.flagged))
    return answered * _unknown_share(member, own, said)


def _has_labels(member: LocalTraining, own: Needs) -> bool:
    """Whether it has traffic to label."""
    known = [row.answer.strip() for row in _known(member, own)]
    return bool(own.traffic) and own.metric != PREFERENCE and are_labels(known)


def best_of(scores: Mapping[str, Sequence[float]], unfamiliar: float) -> str:
    """The safest, unless another beats it clearly, row for row.

    Among so few rows, the highest mean is often luck. The safest is ``alone``, which owes nothing
    to anyone, or else ``tuned``. But training at home cannot answer ``unfamiliar`` traffic, and no
    validation row shows that, so those candidates count as failing there.
    """
    taught = {"shared", "distilled"}
    order = [*taught] * bool(unfamiliar) + ["alone", "tuned", *taught]
    first = next(name for name in order if name in scores)
    errors = _ERRORS_OVER_ALONE if first == "alone" else 1
    shares = {name: 1 if name in taught else 1 - unfamiliar for name in scores}

    def lead(name: str) -> float:
        pairs = zip(scores[name], scores[first], strict=True)
        gaps = [own * shares[name] - usual * shares[first] for own, usual in pairs]
        return fmean(gaps) - (errors * stdev(gaps) / len(gaps) ** 0.5 if gaps[1:] else 0)

    return max([first, *scores], key=lead)


def _known(member: LocalTraining, own: Needs) -> list[Sample]:
    return [*member.samples, *own.validation]


def _room(member: LocalTraining, own: Needs) -> int:
    """Rounded up, so that members whose answers are about as long ask the same."""
    return _ROOM_STEP * math.ceil(answer_room(member.learner, _known(member, own)) / _ROOM_STEP)


def _graded(member: LocalTraining, own: Needs, candidates: Mapping[str, Tensors]) -> Graded:
    rows = [row for row in own.validation if row.is_preference or own.metric != PREFERENCE]
    return {
        name: graded_answers(member.learner, {**member.frozen, **adapter}, rows, own.metric)
        for name, adapter in (candidates.items() if rows else ())
    }


def _means(graded: Graded) -> dict[str, float]:
    return {name: fmean(scores) for name, (_, scores) in graded.items()}


def _unknown_share(member: LocalTraining, own: Needs, answers: Sequence[str]) -> float:
    labels = {row.answer.strip() for row in _known(member, own)}
    return fmean(answer.strip() not in labels for answer in answers)
