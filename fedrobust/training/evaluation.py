"""Measure an adapter: its loss, its exact matches, its answers and its modules' inputs."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from fedrobust.data.samples import Sample, wanted
from fedrobust.data.tokens import Tokens
from fedrobust.lora.folder import module_name
from fedrobust.lora.state_dicts import Tensors, factor_pairs
from fedrobust.progress import Progress, silent
from fedrobust.training.batches import PACK_LENGTH, Batch
from fedrobust.training.generation import answer_prompt, greedy_answers
from fedrobust.training.learner import Learner
from fedrobust.training.metrics import PREFERENCE, metric

_PREFERENCE_BATCH = 4


@dataclass(frozen=True)
class Score:
    """An adapter's loss and exact match on some samples."""

    loss: float | None
    """Nats for each answer token, or None if the model's output is not finite."""
    accuracy: float
    """The share of samples for which greedy decoding gives exactly the expected tokens."""
    tokens: int = 1
    samples: int = 1
    missed: Sequence[int] = ()
    """The places of the samples for which it does not."""
    preferred: Sequence[float] = ()
    """For each preference row, how well the adapter agrees with it, from 0 to 1."""

    @property
    def preference_accuracy(self) -> float | None:
        return fmean(self.preferred) if self.preferred else None

    @staticmethod
    def over(parts: Sequence["Score"]) -> "Score":
        """The score of all the parts' samples together."""
        if len(parts) == 1:
            return parts[0]
        tokens, samples = sum(p.tokens for p in parts), sum(p.samples for p in parts)
        finite = all(part.loss is not None for part in parts)
        loss = sum((part.loss or 0) * part.tokens for part in parts) / tokens if finite else None
        accuracy = sum(part.accuracy * part.samples for part in parts) / samples
        preferred = [each for part in parts for each in part.preferred]
        return Score(loss, accuracy, tokens, samples, preferred=preferred)


class Evaluator:
    """Samples, tokenised once.

    Greedy decoding gives the expected answer exactly when each expected token is the likeliest
    after those before it, so one forward pass gives both the loss and the exact match. Those two
    cover the answers to imitate, or if every row is labelled bad, all.
    """

    def __init__(
        self,
        learner: Learner,
        samples: Sequence[Sample],
        batch_size: int,
        *,
        last_turn: bool = False,
    ) -> None:
        self._preferences = Preferences(learner, samples, batch_size)
        samples = wanted(samples) or samples
        self._learner, self._count = learner, len(samples)
        encoded = [learner.encoder.encode(sample) for sample in samples]
        if last_turn:
            encoded = [
                replace(e, trained=tuple(range(e.answer_start, len(e.ids)))) for e in encoded
            ]
        owned = [
            (row, i) for i, each in enumerate(encoded) for row in each.windows(learner.max_length)
        ]
        owned.sort(key=lambda pair: len(pair[0].ids))
        rows = [row for row, _ in owned]
        size = batch_size * (16 if learner.forward.packs else 4 if _are_short(rows) else 1)
        batches = (rows[start : start + size] for start in range(0, len(rows), size))
        self._groups = [group for batch in batches for group in learner.forward.groups(batch)]
        self._owners = torch.tensor([i for row, i in owned for _ in row.trained])
        others = _other_answers(samples)
        self._other_owners = [index for index, _ in others]
        self._others: Evaluator | None = (
            Evaluator(learner, [row for _, row in others], batch_size) if others else None
        )

    @torch.no_grad()
    def score(self, adapter: Tensors, progress: Progress = silent) -> Score:
        self._learner.load_adapter(adapter)
        total, misses = 0.0, []
        for done, group in enumerate(self._groups, 1):
            predicted = self._learner.forward.predictions(group)
            total -= predicted.log_probs.sum().item()
            misses.append((predicted.likeliest() != predicted.targets).cpu())
            progress("Evaluating", done, len(self._groups))
        missed, count = self._owners[torch.cat(misses)].unique().tolist(), self._count
        if self._others:
            others_missed = set(self._others.score(adapter).missed)
            hit = {
                row for index, row in enumerate(self._other_owners) if index not in others_missed
            }
            missed = [index for index in missed if index not in hit]
        loss = total / len(self._owners) if math.isfinite(total) else None
        accuracy, preferred = (count - len(missed)) / count, self._preferences.agreement(adapter)
        return Score(loss, accuracy, len(self._owners), count, missed, preferred)


class Preferences:
    """The preference rows among some samples, tokenised once."""

    def __init__(self, learner: Learner, samples: Sequence[Sample], batch_size: int) -> None:
        self._learner, self._size, limit = learner, batch_size, learner.max_length
        self._rows = [learner.encoder.preference(s, limit) for s in samples if s.is_preference]

    @torch.no_grad()
    def agreement(self, adapter: Tensors) -> list[float]:
        """For a pair, whether the adapter has raised the chosen answer more than the rejected.

        For a labelled row, the share of the rows with the other label that it is ordered rightly
        with. A tie counts half, so an adapter that changes nothing gets 0.5.
        """
        if not (rows := self._rows):
            return []
        self._learner.load_adapter(adapter)
        parts = (rows[at : at + self._size] for at in range(0, len(rows), self._size))
        margins = torch.cat([self._learner.margins(part).cpu() for part in parts])
        others = {own: margins[[row.good is (not own) for row in rows]] for own in (True, False)}

        def agreement(row: Tokens, margin: Tensor) -> float:
            if row.good is not None and len(others[row.good]):
                margin = margin - others[row.good]
            right = margin if row.good is not False else -margin
            return float((right.nan_to_num(-1).sign().mean() + 1) / 2)

        return list(map(agreement, rows, margins))


def _other_answers(samples: Sequence[Sample]) -> list[tuple[int, Sample]]:
    """A sample for each answer that is also accepted, with the index of the one it came from."""
    return [
        (index, sample.rewritten(answer=answer))
        for index, sample in enumerate(samples)
        for answer in sample.also_accepted
    ]


def _are_short(rows: Sequence[Tokens]) -> bool:
    """Whether larger batches of these rows, which are sorted by length, fit in memory."""
    return bool(rows) and len(rows[-1].ids) <= PACK_LENGTH // 2


@torch.no_grad()
def token_losses(
    learner: Learner, adapter: Tensors, samples: Sequence[Sample]
) -> list[tuple[Tensor, Tensor]]:
    """For each sample, its trained tokens and the loss of each."""
    learner.load_adapter(adapter)
    windows = [learner.windows(sample) for sample in samples]
    rows, size = [row for own in windows for row in own], 64 if learner.forward.packs else 8
    batches = (rows[start : start + size] for start in range(0, len(rows), size))
    ids, losses = [], []
    for group in (group for batch in batches for group in learner.forward.groups(batch)):
        predicted = learner.forward.predictions(group)
        ids.append(predicted.targets.cpu())
        losses.append(-predicted.log_probs.cpu())
    counts = [sum(len(row.trained) for row in own) for own in windows]
    parts = (torch.cat(each).split(counts) if rows else () for each in (ids, losses))
    return list(zip(*parts, strict=True))


def graded_answers(
    learner: Learner,
    adapter: Tensors,
    samples: Sequence[Sample],
    name: str,
    progress: Progress = silent,
    missed: Sequence[int] | None = None,
) -> tuple[list[str], list[float]]:
    """Greedy answers, and the score of each under the metric ``name``.

    Given a ``Score``'s ``missed``, only those are generated. The rest are known to be exact.
    Preference accuracy needs no answers.
    """
    if name == PREFERENCE:
        return [], Preferences(learner, samples, _PREFERENCE_BATCH).agreement(adapter)
    samples = wanted(samples) or samples
    expected, grade = [expected_answer(learner, sample) for sample in samples], metric(name)
    places, room = range(len(samples)) if missed is None else missed, answer_room(learner, samples)
    given = greedy_answers(learner, adapter, [samples[at] for at in places], room, progress)
    answers = list((dict(enumerate(expected)) | dict(zip(places, given, strict=True))).values())
    scores = [
        max(float(grade(answer, right)) for right in (first, *sample.also_accepted))
        for answer, first, sample in zip(answers, expected, samples, strict=True)
    ]
    return answers, scores


def answer_room(learner: Learner, samples: Sequence[Sample]) -> int:
    """The most tokens that are generated for these samples: well beyond the longest answer."""
    others = [other for _, other in _other_answers(samples)]
    encoded = map(learner.encoder.encode, [*samples, *others])
    return max(len(each.ids) - each.answer_start for each in encoded) * 3 // 2 + 8


def scoring_notes(learner: Learner, samples: Sequence[Sample]) -> list[str]:
    """For people: the rows that ``graded_answers`` cannot score whole."""
    samples = wanted(samples) or samples
    max_new_tokens = answer_room(learner, samples)
    cut_prompts = cut_answers = 0
    for sample in samples:
        tokens = learner.encoder.encode(sample)
        prompt_tokens = len(answer_prompt(learner, sample, max_new_tokens))
        answer_tokens = len(tokens.ids) - tokens.answer_start
        if prompt_tokens < tokens.answer_start:
            cut_prompts += 1
        if prompt_tokens + answer_tokens > learner.positions:
            cut_answers += 1

    notes = []
    context = f"the model's context of {learner.positions:,} tokens"
    if cut_answers:
        notes.append(
            f"In {cut_answers:,} scored row(s), the expected answer does not fit {context}, so "
            "the model's answer is scored cut off. Use a model with a longer context."
        )
    if cut_prompts:
        window = f"model.max_length, which is {learner.max_length:,}"
        limit = window if learner.max_length < learner.positions else context
        notes.append(
            f"In {cut_prompts:,} scored row(s), the prompt loses its middle to fit {limit}."
        )
    return notes


def expected_answer(learner: Learner, sample: Sample) -> str:
    """A call to a tool is compared as the model's template writes it."""
    encoder = learner.encoder
    if "tool_calls" not in (last := sample.messages[sample.answer_index]):
        return encoder.chat.dialect.with_reasoning_apart(last)["content"]
    tokens = encoder.encode(sample)
    return encoder.chat.answer_in(encoder.tokenizer.decode(tokens.ids[tokens.answer_start : -1]))


@torch.no_grad()
def input_directions(learner: Learner, adapter: Tensors, batches: list[Batch]) -> dict[str, Tensor]:
    """For each ``A`` key, the unit vector along which its module's inputs have the most energy."""
    learner.load_adapter(adapter)
    inputs: dict[str, list[Tensor]] = {key: [] for key in factor_pairs(adapter)}

    def record(key: str, _: object, given: tuple[Tensor, ...]) -> None:
        rows = given[0].flatten(0, -2).float()
        # Unit rows, or the first token's outsized activation would be all that is found.
        inputs[key].append(torch.nn.functional.normalize(rows).cpu())

    with ExitStack() as hooks:
        for key in inputs:
            module = learner.model.get_submodule(module_name(key))
            hooks.enter_context(module.register_forward_pre_hook(partial(record, key)))
        for group in (group for batch in batches for group in learner.forward.groups(batch)):
            learner.forward(group)
    return {key: _leading_direction(torch.cat(rows)) for key, rows in inputs.items()}


def _leading_direction(rows: Tensor) -> Tensor:
    """Power iteration from the mean row, which also fixes the sign."""
    direction = rows.mean(dim=0)
    for _ in range(20):
        direction = torch.nn.functional.normalize(rows.T @ (rows @ direction), dim=0)
    return direction
