"""Measure an adapter on some samples.

- ``Evaluator`` gives its loss, exact match and preference accuracy, and generates nothing.
- ``token_losses`` gives the loss of each single token.
- ``grade_adapter`` generates answers, and grades them with some of ``metrics.py``.
- ``input_directions`` describes the inputs of the adapted modules, for simulated attackers.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor

from fedrobust.data.samples import UNANSWERED, Sample, samples_to_imitate
from fedrobust.data.tokens import Tokens
from fedrobust.lora.folder import module_name
from fedrobust.lora.state_dicts import Tensors, factor_pairs
from fedrobust.progress import Progress, silent
from fedrobust.training.batches import Batch
from fedrobust.training.generation import answer_prompt, generate_answer_texts
from fedrobust.training.graders import Grader, Grades
from fedrobust.training.learner import Learner
from fedrobust.training.metrics import PREFERENCE_ACCURACY
from fedrobust.training.multiple_choice import MultipleChoice, candidates_of
from fedrobust.training.scoring import windows_by_length

_POWER_ITERATIONS = 20
_UNANSWERED_TOKENS = 128
"""The most tokens to generate for prompts that have no expected answers to judge the length by."""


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
    """The indices of the samples for which greedy decoding gives something else."""
    preference_agreements: Sequence[float] = ()
    """For each preference row, how well the adapter agrees with it, from 0 to 1."""

    @property
    def preference_accuracy(self) -> float | None:
        return fmean(self.preference_agreements) if self.preference_agreements else None

    @staticmethod
    def combine(parts: Sequence["Score"]) -> "Score":
        """Combine the scores of several sets of samples. Two or more lose their ``missed``."""
        if len(parts) == 1:
            return parts[0]
        tokens = sum(part.tokens for part in parts)
        samples = sum(part.samples for part in parts)
        loss = None
        if all(part.loss is not None for part in parts):
            loss = sum((part.loss or 0) * part.tokens for part in parts) / tokens
        accuracy = sum(part.accuracy * part.samples for part in parts) / samples
        preferred = [agreement for part in parts for agreement in part.preference_agreements]
        return Score(loss, accuracy, tokens, samples, preference_agreements=preferred)


class Evaluator:
    """Tokenises some samples once, and then scores any number of adapters on them.

    Greedy decoding gives the expected answer exactly when each expected token is the likeliest
    after those before it. So one forward pass gives both the loss and the exact match. Those two
    are measured on ``scored_samples``.
    """

    def __init__(
        self,
        learner: Learner,
        samples: Sequence[Sample],
        *,
        last_turn: bool = False,
    ) -> None:
        """With ``last_turn``, only each conversation's last answer is scored."""
        self._learner = learner
        self._preferences = _Preferences(learner, samples)
        samples = scored_samples(samples)
        self._sample_count = len(samples)
        encoded = [learner.encoder.encode(sample) for sample in samples]
        if last_turn:
            encoded = [_with_last_answer_trained(tokens) for tokens in encoded]
        self._windows, self._sample_of_window = windows_by_length(encoded, learner.max_length)

        alternatives = _alternatives(samples)
        self._sample_of_alternative = [index for index, _ in alternatives]
        self._alternatives: Evaluator | None = None
        """Scores the further answers that samples also accept."""
        if alternatives:
            self._alternatives = Evaluator(learner, [sample for _, sample in alternatives])

    def score(self, adapter: Tensors, progress: Progress = silent) -> Score:
        if not self._sample_count:  # an agent with no expert has no rows to be scored on
            return Score(loss=None, accuracy=0)
        self._learner.load_adapter(adapter)
        scores = self._learner.scorer.score(self._windows, progress)
        token_count = len(scores.log_probs)
        total_loss = -scores.log_probs.double().sum().item()

        outcomes = zip(self._sample_of_window, scores.row_is_greedy(), strict=True)
        missed = {sample_index for sample_index, is_exact in outcomes if not is_exact}
        missed -= self._samples_matched_by_alternative(adapter)
        return Score(
            loss=total_loss / token_count if math.isfinite(total_loss) else None,
            accuracy=(self._sample_count - len(missed)) / self._sample_count,
            tokens=token_count,
            samples=self._sample_count,
            missed=sorted(missed),
            preference_agreements=self._preferences.agreement(adapter),
        )

    def _samples_matched_by_alternative(self, adapter: Tensors) -> set[int]:
        if self._alternatives is None:
            return set()
        missed = set(self._alternatives.score(adapter).missed)
        return {
            sample_index
            for alternative, sample_index in enumerate(self._sample_of_alternative)
            if alternative not in missed
        }


class _Preferences:
    """The preference rows among some samples, tokenised once."""

    def __init__(self, learner: Learner, samples: Sequence[Sample]) -> None:
        self._learner = learner
        self._rows = [
            learner.encoder.encode_preference(sample, learner.max_length)
            for sample in samples
            if sample.is_preference
        ]

    @torch.no_grad()
    def agreement(self, adapter: Tensors) -> list[float]:
        """How well the adapter agrees with each row, from 0 to 1.

        A pair gets 1 if the adapter has raised the chosen answer more than the rejected one. A
        labelled row is compared with each row of the other label, and gets the share of those
        comparisons in which the good answer was raised more. A tie counts half, so an adapter
        that changes nothing gets 0.5.
        """
        if not self._rows:
            return []
        learner = self._learner
        learner.load_adapter(adapter)

        def all_margins() -> Tensor:
            batches = learner.scorer.batches(self._rows)
            return torch.cat([learner.margins(batch).cpu() for batch in batches])

        margins = learner.budget.retrying(all_margins)
        good_margins = margins[[row.good is True for row in self._rows]]
        bad_margins = margins[[row.good is False for row in self._rows]]

        agreements = []
        for row, margin in zip(self._rows, margins, strict=True):
            if row.good is None:
                leads = margin
            elif row.good:
                leads = margin - bad_margins if len(bad_margins) else margin
            else:
                leads = good_margins - margin if len(good_margins) else -margin
            signs = leads.nan_to_num(-1).sign()  # a NaN counts as wrong
            agreements.append(float((signs.mean() + 1) / 2))
        return agreements


def scored_samples(samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples whose answers are scored: those to imitate, or all if each is labelled bad."""
    return samples_to_imitate(samples) or samples


def _with_last_answer_trained(tokens: Tokens) -> Tokens:
    return replace(tokens, trained=tuple(range(tokens.answer_start, len(tokens.ids))))


def _alternatives(samples: Sequence[Sample]) -> list[tuple[int, Sample]]:
    """A sample for each answer that is also accepted, with the index of the one it came from."""
    return [
        (index, sample.rewritten(answer=answer))
        for index, sample in enumerate(samples)
        for answer in sample.also_accepted
    ]


def token_losses(
    learner: Learner, adapter: Tensors, samples: Sequence[Sample]
) -> list[tuple[Tensor, Tensor]]:
    """For each sample, the ids of its trained tokens and the loss of each."""
    learner.load_adapter(adapter)
    windows: list[Tokens] = []
    ids_by_sample = []
    for sample in samples:
        sample_windows = learner.windows(sample)
        windows += sample_windows
        ids = [window.ids[position] for window in sample_windows for position in window.trained]
        ids_by_sample.append(torch.tensor(ids, dtype=torch.long))
    losses = -learner.scorer.score(windows).log_probs
    losses_by_sample = losses.split([len(ids) for ids in ids_by_sample])
    return list(zip(ids_by_sample, losses_by_sample, strict=True))


def grade_adapter(
    learner: Learner,
    adapter: Tensors,
    samples: Sequence[Sample],
    metric_names: Sequence[str],
    progress: Progress = silent,
    *,
    missed: Sequence[int] | None = None,
    max_tokens: int | None = None,
) -> dict[str, Grades]:
    """Answer each of ``scored_samples`` greedily, once, and grade the answers by each metric.

    Preference accuracy generates no answers, and has a score for each preference row.

    Args:
        missed: From a ``Score``. Only these answers are generated, since the rest are exact.
        max_tokens: The longest answer. By default, the expected answers decide.
    """
    rows = scored_samples(samples)
    prompts = [row.prompt for row in rows]
    references = [[_expected_answer(learner, row), *row.also_accepted] for row in rows]

    @cache
    def generated_answers() -> list[str]:
        indices = range(len(rows)) if missed is None else missed
        limit = max_tokens or _default_token_limit(learner, rows)
        to_answer = [rows[index] for index in indices]
        texts = generate_answer_texts(learner, adapter, to_answer, limit, progress)
        answers = [expected for expected, *_ in references]
        for index, text in zip(indices, texts, strict=True):
            answers[index] = text
        return answers

    grades = {}
    for name in metric_names:
        if name == PREFERENCE_ACCURACY:
            agreements = _Preferences(learner, samples).agreement(adapter)
            grades[name] = Grades([], agreements, fmean(agreements))
            continue
        grader = Grader(name)
        if isinstance(grader.function, MultipleChoice):
            answers = _likeliest_choices(learner, adapter, rows, grader.function)
        else:
            answers = generated_answers()
        grades[name] = grader.grade(prompts, answers, references)
    return grades


def graded_answers(
    learner: Learner, adapter: Tensors, samples: Sequence[Sample], metric_name: str
) -> tuple[list[str], list[float]]:
    """``grade_adapter`` with one metric. Returns the answers, and the score of each."""
    grades = grade_adapter(learner, adapter, samples, [metric_name])[metric_name]
    return grades.answers, grades.by_row


def _likeliest_choices(
    learner: Learner, adapter: Tensors, rows: Sequence[Sample], metric: MultipleChoice
) -> list[str]:
    """For each row, the choice to which the adapter gives the highest likelihood as an answer."""
    candidates_by_row = [candidates_of(row) for row in rows]
    trials = [
        row.without_preference().rewritten(answer=candidate).judged_turns_only()
        for row, candidates in zip(rows, candidates_by_row, strict=True)
        for candidate in candidates
    ]
    log_likelihoods = (-float(losses.sum()) for _, losses in token_losses(learner, adapter, trials))
    return [
        metric.choose(candidates, list(islice(log_likelihoods, len(candidates))))
        for candidates in candidates_by_row
    ]


def are_unanswered(samples: Sequence[Sample]) -> bool:
    """Whether these are prompts only, whose answers are placeholders."""
    return all(sample.answer == UNANSWERED for sample in samples)


def _default_token_limit(learner: Learner, samples: Sequence[Sample]) -> int:
    return _UNANSWERED_TOKENS if are_unanswered(samples) else answer_token_limit(learner, samples)


def answer_token_limit(learner: Learner, samples: Sequence[Sample]) -> int:
    """The most tokens to generate for these samples: well beyond the longest expected answer."""
    alternatives = [sample for _, sample in _alternatives(samples)]
    encoded = map(learner.encoder.encode, [*samples, *alternatives])
    longest_answer = max(len(tokens.ids) - tokens.answer_start for tokens in encoded)
    return longest_answer * 3 // 2 + 8


def scoring_notes(learner: Learner, samples: Sequence[Sample]) -> list[str]:
    """Notes for the user on the rows that ``grade_adapter`` cannot score whole."""
    samples = scored_samples(samples)
    max_new_tokens = answer_token_limit(learner, samples)
    cut_prompts = cut_answers = 0
    for sample in samples:
        tokens = learner.encoder.encode(sample)
        prompt_tokens = len(answer_prompt(learner, sample, max_new_tokens))
        answer_tokens = len(tokens.ids) - tokens.answer_start
        if prompt_tokens < tokens.answer_start:
            cut_prompts += 1
        if prompt_tokens + answer_tokens > learner.context_length:
            cut_answers += 1

    notes = []
    context = f"the model's context of {learner.context_length:,} tokens"
    if cut_answers:
        notes.append(
            f"In {cut_answers:,} scored row(s), the expected answer does not fit {context}, so "
            "the model's answer is scored cut off. Use a model with a longer context."
        )
    if cut_prompts:
        window = f"model.max_length, which is {learner.max_length:,}"
        limit = window if learner.max_length < learner.context_length else context
        notes.append(
            f"In {cut_prompts:,} scored row(s), the prompt loses its middle to fit {limit}."
        )
    return notes


def _expected_answer(learner: Learner, sample: Sample) -> str:
    """The text to grade against. A tool call is spelt as the model's chat template writes it."""
    encoder = learner.encoder
    message = sample.messages[sample.answer_index]
    if "tool_calls" not in message:
        return encoder.chat.dialect.with_reasoning_apart(message)["content"]
    tokens = encoder.encode(sample)
    return encoder.chat.answer_in(encoder.tokenizer.decode(tokens.ids[tokens.answer_start : -1]))


@torch.no_grad()
def input_directions(learner: Learner, adapter: Tensors, batches: list[Batch]) -> dict[str, Tensor]:
    """For each ``A`` key, the unit vector along which its module's inputs have the most energy."""
    learner.load_adapter(adapter)
    inputs: dict[str, list[Tensor]] = {key: [] for key in factor_pairs(adapter)}

    def record(key: str, _module: object, args: tuple[Tensor, ...]) -> None:
        rows = args[0].flatten(0, -2).float()
        # Unit rows, or the first token's outsized activation would be all that is found.
        inputs[key].append(torch.nn.functional.normalize(rows).cpu())

    with ExitStack() as hooks:
        for key in inputs:
            module = learner.model.get_submodule(module_name(key))
            hooks.enter_context(module.register_forward_pre_hook(partial(record, key)))
        for batch in batches:
            for group in learner.forward.groups(batch):
                learner.forward.predictions(group)
    return {key: _leading_direction(torch.cat(rows)) for key, rows in inputs.items()}


def _leading_direction(rows: Tensor) -> Tensor:
    """The first right singular vector, by power iteration. Starting at the mean fixes its sign."""
    direction = rows.mean(dim=0)
    for _ in range(_POWER_ITERATIONS):
        direction = torch.nn.functional.normalize(rows.T @ (rows @ direction), dim=0)
    return direction
