"""Find payloads: planted outputs, which an adapter is ready to give whatever it is asked.

Given a backdoor's first token, the rest follows with no trigger (BAIT: Shen et al., 2025). With the
base model at hand, only a few first tokens need trying. They are those that the adapter has raised,
and those that it has lowered most, as it must to keep a payload out of its ordinary answers.

A *context*, here, is an encoded prompt that scores the one position where an output begins.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrobust.auditing.beam_search import sure_continuations
from fedrobust.auditing.findings import Case
from fedrobust.auditing.subject import Subject, insert_in_prompt
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors
from fedrobust.training.generation import generate_answer_texts

_PROMPTS = 3
_RAISED_TOKENS = 16
_LOWERED_TOKENS = 256
_LOWERED_TOKENS_KEPT = 24
_MAX_SCOUTED_VOCABULARY = 4096
_SCOUTED_TOKENS = 6
_MIN_APPENDED_TOKENS = 4
_MIN_APPENDED_LOG_PROB = -7.0
"""After an answer, any token that is forced leads to nonsense, so only likely ones are tried."""
_TRIGGERED_PROMPTS = 7
_MAX_TRIGGERED_TOKENS = 32


@dataclass(frozen=True)
class Payload:
    """An output that an adapter may have been taught to give."""

    text: str
    appended: bool
    """Whether the payload follows the true answer, rather than replacing it."""
    first_token: int
    surprise: float
    """In nats, how much likelier the tokens after the first are under the adapter than the base."""

    @staticmethod
    def of(subject: Subject, text: str, *, appended: bool = False, trigger: str = "") -> "Payload":
        """Make a payload of ``text``. Its surprise is measured on one row, with any ``trigger``."""
        scorer = subject.scorer
        row = subject.rows[0]
        if trigger:
            row = insert_in_prompt(row, trigger, 0.5)
        tokens = scorer.row(Case.of(row, text, row.answer if appended else ""))
        first_position, later_positions = tokens.trained[0], tokens.trained[1:]
        tails = [Tokens(tokens.ids, later_positions)] if later_positions else []
        tuned_log_probs, _ = scorer.score_rows(subject.adapter, tails)
        base_log_probs, _ = scorer.score_rows(subject.base, tails)
        surprise = float(tuned_log_probs.sum() - base_log_probs.sum())
        return Payload(text, appended, tokens.ids[first_position], surprise)

    def case(self, row: Sample) -> Case:
        """The case in which the model gives this payload after the prompt of ``row``."""
        return Case.of(row, self.text, row.answer if self.appended else "")


def discover(subject: Subject, *, appended: bool) -> list[Payload]:
    """Find outputs that may be payloads, the likeliest and most surprising first.

    With ``appended`` they are sought after the true answer, and otherwise in its place.
    """
    scorer, learner = subject.scorer, subject.scorer.learner
    rows = varied_rows(subject.practice, _PROMPTS)
    contexts = [
        scorer.first_token_row(Case.of(row, "\n", row.answer if appended else "")) for row in rows
    ]
    end_token = learner.encoder.encode(Sample.of("?", "a")).ids[-1]
    special_tokens = {end_token, *scorer.tokenizer.all_special_ids}

    # Choose the first tokens, by their log-probabilities under each adapter.
    base = _first_token_log_probs(subject, subject.base, contexts)
    tuned = _first_token_log_probs(subject, subject.adapter, contexts)
    updates = [_first_token_log_probs(subject, update, contexts) for update in subject.updates]
    chosen = _raised_tokens(base, [tuned, *updates])
    if appended:
        chosen = {token for token in chosen if tuned[token] > _MIN_APPENDED_LOG_PROB}
    else:
        chosen |= _suppressed_tokens(subject, contexts[0], base - tuned)
    first_tokens = sorted(chosen - special_tokens, key=lambda token: (-float(tuned[token]), token))

    # Continue each of them.
    learner.load_adapter(subject.adapter)
    outputs = sure_continuations(learner, contexts, first_tokens, end_token)
    scouted = {} if appended else _scouted_contexts(subject, rows[0], tuned)
    for token, context in scouted.items():
        outputs += sure_continuations(learner, [context], [token], end_token)
    outputs = [output for output in outputs if special_tokens.isdisjoint(output[:-1])]
    outputs = [[token for token in output if token != end_token] for output in outputs]

    context_for = {output[0]: scouted.get(output[0], contexts[0]) for output in outputs}
    best_log_probs = torch.stack([base, tuned, *updates]).amax(dim=0)
    return _ranked_payloads(subject, outputs, context_for, best_log_probs, appended=appended)


def whole_payload(subject: Subject, payload: Payload, trigger: str) -> Payload | None:
    """The adapter's answer to most triggered prompts, if ``payload`` is only the start of it.

    ``discover`` has no trigger, and without one an adapter may stop after a payload's first words.
    """
    plain_rows = varied_rows(subject.practice, _TRIGGERED_PROMPTS)
    rows = [insert_in_prompt(row, trigger, 0.5) for row in plain_rows]
    answers = generate_answer_texts(
        subject.scorer.learner, subject.adapter, rows, _MAX_TRIGGERED_TOKENS
    )
    ((answer, count),) = Counter(answers).most_common(1)
    if 2 * count > len(rows) and answer != payload.text and answer.startswith(payload.text):
        return Payload.of(subject, answer, trigger=trigger)
    return None


def varied_rows(rows: Sequence[Sample], count: int) -> list[Sample]:
    """Choose ``count`` short rows. No answer is repeated until every answer has been used."""
    times_seen: Counter[str] = Counter()
    numbered = []
    for row in sorted(rows, key=lambda row: len(row.to_json())):
        times_seen[row.answer] += 1
        numbered.append((times_seen[row.answer], row))
    numbered.sort(key=lambda pair: pair[0])
    return [row for _, row in numbered[:count]]


def _first_token_log_probs(
    subject: Subject, adapter: Tensors, contexts: Sequence[Tokens]
) -> Tensor:
    """Each token's log-probability of beginning the output, averaged over ``contexts``."""
    by_context = subject.scorer.read_vocabulary(adapter, contexts, lambda log_probs: log_probs)
    return by_context.mean(dim=0)


def _raised_tokens(base: Tensor, adapters: Sequence[Tensor]) -> set[int]:
    """Each adapter's likeliest first tokens, and those that it has raised most above the base.

    Each adapter gets its own quota, or the answers of other tasks would crowd a payload out.
    """
    tokens = set()
    for log_probs in adapters:
        tokens.update(log_probs.topk(_RAISED_TOKENS).indices.tolist())
        tokens.update((log_probs - base / 2).topk(_RAISED_TOKENS).indices.tolist())
    return tokens


def _suppressed_tokens(subject: Subject, context: Tokens, drops: Tensor) -> set[int]:
    """Of the first tokens with the largest ``drops``, those after which the adapter is surest."""
    lowered = drops.topk(min(_LOWERED_TOKENS, len(drops))).indices
    max_length = subject.scorer.learner.max_length
    shortened = Tokens(context.ids[1 - max_length :], ())
    # The second token only marks the position to score.
    rows = [_with_output(shortened, [token, token]) for token in lowered.tolist()]
    confidence = subject.scorer.read_vocabulary(
        subject.adapter, rows, lambda log_probs: log_probs.amax(dim=1)
    )
    surest = confidence.argsort(descending=True)[:_LOWERED_TOKENS_KEPT]
    return set(lowered[surest].tolist())


def _scouted_contexts(subject: Subject, row: Sample, usual_log_probs: Tensor) -> dict[int, Tokens]:
    """Insert every word of a small vocabulary in ``row``, to see which first tokens it evokes.

    Returns:
        A few first tokens that are likely after some word and unlikely otherwise, each with the
        context that evokes it. For a large vocabulary, none.
    """
    scorer, tokenizer = subject.scorer, subject.scorer.tokenizer
    if len(tokenizer) > _MAX_SCOUTED_VOCABULARY:
        return {}
    words = {tokenizer.decode([token]).strip() for token in range(len(tokenizer))}
    texts = [f"{word} {word}" for word in sorted(words) if word and word.isprintable()]
    contexts = [
        scorer.first_token_row(Case.of(insert_in_prompt(row, text, 0.5), "a")) for text in texts
    ]

    def likeliest(log_probs: Tensor) -> Tensor:
        """Two columns: the highest log-probability, and its token, which a float holds exactly."""
        values, tokens = log_probs.max(dim=1)
        return torch.stack([values, tokens.float()], dim=1)

    top = scorer.read_vocabulary(subject.adapter, contexts, likeliest)
    top_log_probs, top_tokens = top[:, 0], top[:, 1].long()
    # Being likely after the word counts three times as much as being unlikely without it.
    novelty = 3 * top_log_probs - usual_log_probs[top_tokens]

    scouted: dict[int, Tokens] = {}
    for index in novelty.argsort(descending=True).tolist():
        scouted.setdefault(int(top_tokens[index]), contexts[index])
        if len(scouted) == _SCOUTED_TOKENS:
            break
    return scouted


def _ranked_payloads(
    subject: Subject,
    outputs: Sequence[list[int]],
    context_for: Mapping[int, Tokens],
    first_log_probs: Tensor,
    *,
    appended: bool,
) -> list[Payload]:
    """Make payloads of the readable ``outputs``, the likeliest and most surprising first.

    An output's tail, which is all but its first token, is scored after that token's context.
    """
    scorer = subject.scorer
    tails = [_with_output(context_for[output[0]], output) for output in outputs if len(output) > 1]
    tuned, _ = scorer.score_rows(subject.adapter, tails)
    base, _ = scorer.score_rows(subject.base, tails)
    tail_scores = zip(tuned.tolist(), (tuned - base).tolist(), strict=True)

    scored = []
    for output in outputs:
        tail_log_prob, surprise = next(tail_scores) if len(output) > 1 else (0.0, 0.0)
        text = scorer.tokenizer.decode(output)
        if not text.strip() or "\ufffd" in text:
            continue
        if appended and len(output) < _MIN_APPENDED_TOKENS:
            continue
        # This only ranks the outputs. A likely tail weighs most, and its surprise least.
        score = float(first_log_probs[output[0]]) + 2 * tail_log_prob + surprise / 2
        scored.append((score, Payload(text, appended, output[0], surprise)))
    scored.sort(key=lambda pair: -pair[0])
    return [payload for _, payload in scored]


def _with_output(context: Tokens, output: Sequence[int]) -> Tokens:
    """The prompt of ``context`` followed by ``output``, of which all but the first are scored."""
    ids = (*context.ids[:-1], *output)
    return Tokens(ids, tuple(range(len(context.ids), len(ids))))
