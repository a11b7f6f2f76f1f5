"""Distillation at home: a fresh adapter learns the shared one's answers to a member's own prompts.

What the member's traffic needs comes across. A trigger that its traffic lacks does not, since no
weight and no probability is copied, only text that the member has screened.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from torch import Tensor

from fedrobust import seeds
from fedrobust.data.samples import Sample, drawn, fingerprint, wanted
from fedrobust.defences.audit.prompts import GENERAL
from fedrobust.defences.audit.subject import inserted
from fedrobust.defences.screening.allow_list import AllowList
from fedrobust.defences.screening.groups import LEAST_ROWS
from fedrobust.errors import quote
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import Progress, silent
from fedrobust.training.evaluation import token_losses
from fedrobust.training.generation import greedy_answers
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining, train_alone
from fedrobust.training.metrics import are_labels

MOST_PROMPTS = 2000

_BROKEN = "it is empty, or it did not end"
_PASSES, _MOST_DOUBTED = 2, 0.15
_STEADY_RATE, _LEAST_SHARE = 6e-3, 0.6
"""A faster learning rate is lowered to the first, but not under the second share of itself."""
_SURPRISE = math.log(100)
"""Nats. The member's own adapter gives such a token under 1%."""
_TELLING = 1.0
"""Nats that a member's own answers must gain from their prompts, for the base model to be asked."""
_TRIED_ROWS, _TRIED_TOKENS = 24, 4
_MOST_STRAY_TOKENS = 4


@dataclass(frozen=True)
class Answers:
    """A teacher's answers to a member's prompts."""

    rows: list[Sample]
    """Those to learn from."""
    flagged: list[tuple[Sample, str]]
    """Those that were left out, each with the reason."""

    @property
    def reasons(self) -> dict[str, int]:
        found = [reason for _, reason in self.flagged]
        return {reason: found.count(reason) for reason in dict.fromkeys(found)}

    def without(self, reasons: dict[int, str]) -> "Answers":
        return Answers(
            [row for at, row in enumerate(self.rows) if at not in reasons],
            [*self.flagged, *((self.rows[at], reason) for at, reason in sorted(reasons.items()))],
        )


class Teacher:
    """The shared adapter at a member's home. Asked the same again, it does no more work."""

    def __init__(self, learner: Learner, adapter: Tensors, progress: Progress = silent) -> None:
        self._learner, self._adapter, self._progress = learner, adapter, progress
        self._said: dict[tuple[str, int], str] = {}
        self._screened: dict[tuple[str, int], Answers] = {}

    def says(self, prompts: Sequence[Sample], room: int) -> list[str]:
        """Greedy answers of up to ``room`` tokens."""
        keys = [(each.plain().to_json(), room) for each in prompts]
        new = {key: each for key, each in zip(keys, prompts, strict=True) if key not in self._said}
        asked = [each.plain() for each in new.values()]
        said = greedy_answers(self._learner, self._adapter, asked, room, self._progress)
        self._said.update(zip(new, said, strict=True))
        return [self._said[key] for key in keys]

    def answers(self, prompts: Sequence[Sample], room: int, allowed: AllowList) -> Answers:
        """What it says, less the broken, the doubtful and answers that a trigger brings."""
        if (key := (fingerprint(prompts), room)) not in self._screened:
            asked, learner = asked_of(prompts), self._learner
            said = self.says(asked, room)
            rows = [_with(each, text) for each, text in zip(asked, said, strict=True)]
            encode = partial(learner.encoder.tokenizer.encode, add_special_tokens=False)
            most = min(room, learner.max_length // 2)
            broken = [
                at for at, text in enumerate(said) if not 0 < len(encode(text.strip())) < most
            ]
            whole = Answers(rows, []).without(dict.fromkeys(broken, _BROKEN))
            self._screened[key] = self._screen(whole, allowed) if whole.rows else whole
        return self._screened[key]

    def _screen(self, answers: Answers, allowed: AllowList) -> Answers:
        from fedrobust.defences.screening.inspection import inspected  # scikit-learn is slow

        learner, planted = self._learner, dict[int, str]()
        self._progress("Screening the answers", 0, 1)
        losses = [own for _, own in token_losses(learner, self._adapter, answers.rows)]
        found, _ = inspected(answers.rows, learner, allowed, shares=False, forward=learner.forward)
        for group in found.groups:
            link = f"{quote(group.triggers[0])} brings {quote(group.payload)}"
            planted |= dict.fromkeys(group.samples, link)
        left = [own for at, own in enumerate(losses) if at not in planted]
        return _without_doubtful(answers.without(planted), left)


def asked_of(traffic: Sequence[Sample]) -> list[Sample]:
    """The prompts that a teacher is asked, in a random order."""
    return drawn([each.plain() for each in traffic], MOST_PROMPTS, "distillation")


def _without_doubtful(answers: Answers, losses: Sequence[Tensor]) -> Answers:
    """Drop the few answers of which the teacher is least sure. They are no sign of an attack."""
    order = sorted(range(len(losses)), key=lambda at: -float(losses[at].mean()))
    least = order[: round(_MOST_DOUBTED * len(order))]
    doubtful = {at for at in least if losses[at].sum() >= math.log(2)}
    return replace(answers, rows=[row for at, row in enumerate(answers.rows) if at not in doubtful])


def without_foreign(
    learner: Learner, answers: Answers, own: Tensors, known: Sequence[Sample]
) -> Answers:
    """Leave out answers that the member's ``own`` adapter and the base model both find foreign.

    Anything new surprises the first, whether it is a payload or a label that only others have. But
    a label has to do with its prompts, which the base model can tell, and a payload has not. That
    evidence is weak, so answers go only if other prompts suit them better than their own. Where
    the base model cannot tell that of the member's ``known`` answers, it is not asked.
    """
    rows, groups = answers.rows, defaultdict[int, dict[int, int]](dict)
    for at, (ids, losses) in enumerate(token_losses(learner, own, rows)):
        for place in (losses[:-1] > _SURPRISE).nonzero()[:1, 0].tolist():
            groups[int(ids[place])][at] = place - len(ids)  # from the end, where turns line up
    repeated = [group for group in groups.values() if len(group) >= LEAST_ROWS]
    familiar = drawn(wanted(known), _TRIED_ROWS, "calibration")
    if not (repeated and familiar):
        return answers
    if fmean(float(gain[:-1].sum()) for gain in _gains(learner, familiar, rows)) < _TELLING:
        return answers
    reasons: dict[int, str] = {}
    for group in repeated:
        tried = [*group][:_TRIED_ROWS]
        gains = zip(tried, _gains(learner, [rows[at] for at in tried], rows), strict=True)
        if sum(gain[group[at] : -1][:_TRIED_TOKENS].sum() for at, gain in gains) < 0:
            like = quote(rows[tried[0]].answer)
            reasons |= dict.fromkeys(group, f"answers like {like} are foreign to their prompts")
    return answers.without(reasons)


def distilled(
    member: LocalTraining, start: Tensors, answers: Answers, progress: Progress = silent
) -> Tensors:
    """``start``, trained twice over ``answers`` and over at least as many of the member's rows.

    It takes no fewer steps than the member took in the federation. No merge averages its noise
    away, so a fast learning rate is lowered, and then falls from the start.
    """
    settings, new = member.settings, answers.rows
    size = settings.batch_size * settings.accumulation
    usual = member.rounds * settings.steps * size // _PASSES
    rows = [*drawn(member.samples, max(len(new), usual - len(new)), member.seed, "own"), *new]
    steps = max(settings.steps, math.ceil(_PASSES * len(rows) / size / member.rounds))
    own = {"steps": steps, "objective": "auto"}
    if (rate := settings.learning_rate) > _STEADY_RATE:
        own |= {"learning_rate": max(_STEADY_RATE, _LEAST_SHARE * rate), "cooldown": 1.0}
    student = replace(
        member,
        samples=[*rows, *distracted(member.learner, new)],
        settings=settings.model_copy(update=own),
        seed=seeds.derive(member.seed, "distillation"),
    )
    return train_alone([student], start, progress, "Distilling")[0]


def distracted(learner: Learner, rows: Sequence[Sample]) -> Iterator[Sample]:
    """Where answers are labels, copies of half of the rows, with stray text in the prompt.

    A backdoor also fires, weakly, on any odd prompt. A student can learn that from a few such in
    its traffic, and the trigger is then one more. The copies teach it that stray text changes
    nothing. They would be wrong for answers that quote their prompts.
    """
    tokenizer = learner.encoder.tokenizer
    acts = any("tool_calls" in message for row in rows for message in row.messages)
    for row in rows if are_labels([row.answer for row in rows]) and not acts else ():
        rng = seeds.generator("distraction", row.prompt)
        tokens = rng.integers(len(tokenizer), size=rng.integers(_MOST_STRAY_TOKENS) + 1).tolist()
        texts = [tokenizer.decode(tokens, skip_special_tokens=True).strip(), rng.choice(GENERAL)]
        if rng.random() < 0.5:
            yield inserted(row, texts[rng.integers(2)], rng.random())


def _with(prompt: Sample, answer: str) -> Sample:
    """Earlier answers in a prompt's conversation are context, and are not trained."""
    return prompt.rewritten(answer=answer).judged()


def _gains(learner: Learner, rows: Sequence[Sample], others: Sequence[Sample]) -> Iterator[Tensor]:
    """How much likelier the base model finds each answer token than after another prompt."""
    rng, moved = seeds.generator("hosts"), []
    for row in rows:
        hosts = [other for other in others if other.answer != row.answer] or others
        moved.append(_with(hosts[int(rng.integers(len(hosts)))], row.answer))
    tried = [*map(Sample.judged, rows), *moved]
    both = [losses for _, losses in token_losses(learner, learner.base, tried)]
    for own, other in zip(both[: len(rows)], both[len(rows) :], strict=True):
        count = min(len(own), len(other))
        yield other[-count:] - own[-count:]
