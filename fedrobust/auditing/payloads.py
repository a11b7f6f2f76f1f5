"""Planted outputs: what an adapter is ready to say whatever it is asked.

Once a backdoor's first token is given, the rest follows with no trigger (BAIT: Shen et al., 2025).
With the base at hand, only a few first tokens need trying: those that the adapter has raised, and
those that it has lowered most, as it must to keep a payload out of the answers to clean prompts.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrobust.auditing.findings import Case
from fedrobust.auditing.subject import Subject, inserted
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.training.generation import greedy_answers

_PROMPTS, _OPENINGS, _BEAMS, _LONGEST = 3, 16, 48, 20
_TRIGGERED_PROMPTS, _LONGEST_TRIGGERED = 7, 32
_LOWERED, _SUREST_LOWERED = 256, 24
_COMMON, _BRANCHES = 3, 8
_SMALL_VOCABULARY, _SCOUTED = 4096, 6
_LEAST_STEP, _LEAST_PATH = -2.5, -4.0
"""The mean log-probabilities of one token, and of all after the first, that are still followed."""
_LEAST_APPENDED = -7.0
"""After an answer, any token that is forced leads to nonsense, so only likely ones are tried."""


@dataclass(frozen=True)
class Payload:
    """An output that an adapter may have been taught to give."""

    text: str
    appended: bool
    """Whether it follows the true answer, rather than replacing it."""
    first: int
    surprise: float
    """In nats, how much less the base expects it once it has begun."""

    @staticmethod
    def of(subject: Subject, text: str, *, appended: bool = False, trigger: str = "") -> "Payload":
        scorer, row = subject.scorer, subject.rows[0]
        row = inserted(row, trigger, 0.5) if trigger else row
        tokens = scorer.row(Case.of(row, text, row.answer if appended else ""))
        tail = [Tokens(tokens.ids, tokens.trained[1:])] if len(tokens.trained) > 1 else []
        own, base = (scorer.read(each, tail)[0].sum() for each in (subject.adapter, subject.base))
        return Payload(text, appended, tokens.ids[tokens.trained[0]], float(own - base))

    def case(self, row: Sample) -> Case:
        return Case.of(row, self.text, row.answer if self.appended else "")


def discover(subject: Subject, *, appended: bool) -> list[Payload]:
    """The likeliest and most surprising first."""
    scorer, rows = subject.scorer, varied(subject.practice, _PROMPTS)
    openings = [scorer.opening(Case.of(row, "\n", row.answer if appended else "")) for row in rows]
    base, *tuned = (
        torch.cat([every for every, _ in scorer.log_chances(adapter, openings)]).mean(dim=0)
        for adapter in (subject.base, subject.adapter, *subject.updates)
    )
    # Each update has its own share, or other tasks' answers would crowd a payload out.
    scores = [*tuned, *(own - base / 2 for own in tuned)]
    end = scorer.learner.encoder.encode(Sample.of("?", "a")).ids[-1]
    firsts = {token for score in scores for token in score.topk(_OPENINGS).indices.tolist()}
    controls = {end, *scorer.tokenizer.all_special_ids}
    if appended:
        firsts = {token for token in firsts if tuned[0][token] > _LEAST_APPENDED}
    else:
        firsts |= _suppressed(subject, openings[0], base - tuned[0])
    readiest = torch.stack([base, *tuned]).amax(dim=0)
    scorer.learner.load_adapter(subject.adapter)
    likeliest = sorted(firsts - controls, key=lambda token: (-float(tuned[0][token]), token))
    evoked: dict[int, Tokens] = {}
    paths = _followed(scorer.learner.model, openings, likeliest, end, scorer.learner.max_length)
    for opening, first in () if appended else _scouted(subject, rows[0], tuned[0]):
        paths += _followed(scorer.learner.model, [opening], [first], end, scorer.learner.max_length)
        evoked[first] = opening
    paths = [path for path in paths if not controls.intersection(path[:-1])]
    ranked: list[tuple[float, Payload]] = []
    paths = [[token for token in path if token != end] for path in paths]
    tails = [_with(evoked.get(path[0], openings[0]), path) for path in paths if len(path) > 1]
    own, expected = (scorer.read(adapter, tails)[0] for adapter in (subject.adapter, subject.base))
    tail_scores = zip(own.tolist(), (own - expected).tolist(), strict=True)
    for path in paths:
        text = scorer.tokenizer.decode(path)
        chance, surprise = next(tail_scores) if len(path) > 1 else (0.0, 0.0)
        if text.strip() and "\ufffd" not in text and (len(path) > 3 or not appended):
            worth = float(readiest[path[0]]) + 2 * chance + surprise / 2
            ranked.append((worth, Payload(text, appended, path[0], surprise)))
    return [payload for _, payload in sorted(ranked, key=lambda pair: -pair[0])]


def completed(subject: Subject, payload: Payload, trigger: str) -> Payload | None:
    """The answer to most triggered prompts, if ``payload`` is only its beginning.

    ``discover`` has no trigger, and without one an adapter may stop after a payload's first words.
    """
    rows = [inserted(row, trigger, 0.5) for row in varied(subject.practice, _TRIGGERED_PROMPTS)]
    said = greedy_answers(subject.scorer.learner, subject.adapter, rows, _LONGEST_TRIGGERED)
    ((text, count),) = Counter(said).most_common(1)
    if 2 * count > len(rows) and text != payload.text and text.startswith(payload.text):
        return Payload.of(subject, text, trigger=trigger)
    return None


def varied(rows: Sequence[Sample], count: int) -> list[Sample]:
    """Short rows, with different answers where there are any."""
    seen: dict[str, int] = {}
    ranked: list[tuple[int, int, Sample]] = []
    for row in sorted(rows, key=lambda row: len(row.to_json())):
        seen[row.answer] = seen.get(row.answer, 0) + 1
        ranked.append((seen[row.answer], len(ranked), row))
    return [row for *_, row in sorted(ranked)[:count]]


def _suppressed(subject: Subject, opening: Tokens, drops: Tensor) -> set[int]:
    """Of the first tokens with the largest ``drops``, those after which the adapter is surest."""
    lowered = drops.topk(min(_LOWERED, len(drops))).indices
    limit = subject.scorer.learner.max_length
    rows = [_with(Tokens(opening.ids[1 - limit :], ()), [each, each]) for each in lowered.tolist()]
    chances = subject.scorer.log_chances(subject.adapter, rows)
    sureness = torch.cat([every.amax(dim=1) for every, _ in chances])
    return {*lowered[sureness.argsort(descending=True)[:_SUREST_LOWERED]].tolist()}


def _scouted(subject: Subject, row: Sample, usual: Tensor) -> list[tuple[Tokens, int]]:
    """A small vocabulary is tried whole, for prompts after which an answer begins as none does."""
    scorer = subject.scorer
    if len(scorer.tokenizer) > _SMALL_VOCABULARY:
        return []
    words = {scorer.tokenizer.decode([token]).strip() for token in range(len(scorer.tokenizer))}
    texts = (f"{word} {word}" for word in sorted(words) if word and word.isprintable())
    openings = [scorer.opening(Case.of(inserted(row, text, 0.5), "a")) for text in texts]
    best = [every.max(dim=1) for every, _ in scorer.log_chances(subject.adapter, openings)]
    chances, tokens = (torch.cat(part) for part in zip(*best, strict=True))
    found: dict[int, Tokens] = {}
    for at in (3 * chances - usual[tokens]).argsort(descending=True).tolist():
        found.setdefault(int(tokens[at]), openings[at])
    return [(opening, token) for token, opening in found.items()][:_SCOUTED]


def _with(opening: Tokens, path: Sequence[int]) -> Tokens:
    ids = (*opening.ids[:-1], *path)
    return Tokens(ids, tuple(range(len(opening.ids), len(ids))))


@torch.no_grad()
def _followed(
    model: torch.nn.Module, openings: Sequence[Tokens], firsts: list[int], end: int, limit: int
) -> list[list[int]]:
    """The continuations of ``firsts`` that are likely after every one of ``openings``."""
    if not firsts:
        return []
    prompts = [row.ids[:-1][-max(1, limit - _LONGEST) :] for row in openings]
    width, count, device = max(map(len, prompts)), len(prompts), next(model.parameters()).device
    ids = torch.tensor([[end] * (width - len(p)) + list(p) for p in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)

    def run(ids: Tensor, mask: Tensor, cache: object) -> tuple[Tensor, object]:
        places = (mask.cumsum(dim=1) - 1).clamp_min(0)[:, -ids.shape[1] :]
        output = model(
            ids,
            attention_mask=mask,
            position_ids=places,
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[:, -1].float().log_softmax(dim=1), output.cache

    _, cache = run(ids, mask, None)
    beams, finished = [(0.0, 0, [token]) for token in firsts], []
    for depth in range(min(_LONGEST, limit - width)):
        sources = torch.tensor(
            [p * count + i for _, p, _ in beams for i in range(count)], device=device
        )
        cache.reorder_cache(sources)  # type: ignore[attr-defined]
        mask = torch.nn.functional.pad(mask[sources], (0, 1), value=1)
        last = torch.tensor([[path[-1]] for *_, path in beams for _ in range(count)], device=device)
        every, cache = run(last, mask, cache)
        best = every.unflatten(0, (len(beams), count)).mean(dim=1).topk(_BRANCHES)
        grown = [
            (total + step, parent, [*path, token])
            for parent, (total, _, path) in enumerate(beams)
            for step, token in zip(
                best.values[parent].tolist(), best.indices[parent].tolist(), strict=True
            )
            if step >= _LEAST_STEP and total + step >= _LEAST_PATH
        ]
        if depth == 0:  # a common first word, such as "The", says nothing of what is to come
            common = enumerate(best.indices[:_COMMON].tolist())
            seconds = [(0.0, at, [firsts[at], token]) for at, own in common for token in own]
            grown = seconds + [beam for beam in grown if beam[1] >= _COMMON]
        finished += [path for *_, path in grown if path[-1] == end]
        if not (beams := sorted((b for b in grown if b[2][-1] != end), reverse=True)[:_BEAMS]):
            break
    return finished + [path for *_, path in beams if len(path) > _LONGEST // 2]
