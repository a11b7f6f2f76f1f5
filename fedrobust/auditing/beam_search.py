"""A beam search for the outputs that a model is sure of, whichever prompt they follow.

Each beam is decoded after several unrelated prompts at once, and a token's score is its mean
log-probability over them. ``payloads.py`` uses this to complete a payload from its first token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedrobust.data.tokens import Tokens
from fedrobust.training.batches import left_padded
from fedrobust.training.learner import Learner

_MAX_BEAMS = 48
_MAX_TOKENS = 20
_BRANCHES_PER_BEAM = 8
_MIN_TOKEN_LOG_PROB = -2.5
_MIN_TOTAL_LOG_PROB = -4.0
_COMMON_FIRST_TOKENS = 3
"""A common first word, such as "The", says nothing of what follows. So after this many of the
likeliest first tokens, every branch is kept, and its second token is not scored."""


class _Beam(NamedTuple):
    log_prob: float
    """The total for the tokens after the first."""
    parent: int
    """The index, in the previous step, of the beam that this one extends."""
    tokens: list[int]


_Branches = dict[int, float]
"""A beam's likeliest next tokens, with their log-probabilities."""


def sure_continuations(
    learner: Learner, contexts: Sequence[Tokens], first_tokens: list[int], end_token: int
) -> list[list[int]]:
    """Continue each of ``first_tokens`` for as long as the rest is likely after all ``contexts``.

    Args:
        learner: The model, with the adapter loaded.
        contexts: Prompts, each followed by one token, which a first token replaces.
        first_tokens: The tokens to start from, likeliest first.
        end_token: The token that ends a turn.

    Returns:
        The continuations that reached ``end_token``, and long ones that ran out of room.
    """
    if not first_tokens:
        return []
    max_prompt_length = max(1, learner.max_length - _MAX_TOKENS)
    prompts = [context.ids[:-1][-max_prompt_length:] for context in contexts]

    def search_in_groups() -> list[list[int]]:
        """If there is too little memory for all beams, start from a few first tokens at a time."""
        width = int(min(_beams_that_fit(learner, prompts), max(_MAX_BEAMS, len(first_tokens))))
        found = []
        for start in range(0, len(first_tokens), width):
            group = first_tokens[start : start + width]
            common_tokens = max(0, _COMMON_FIRST_TOKENS - start)
            found += _search(learner, prompts, group, end_token, width, common_tokens)
        return found

    return learner.budget.retrying(search_in_groups)


def _beams_that_fit(learner: Learner, prompts: Sequence[Sequence[int]]) -> float:
    """A beam caches every prompt, and that twice while the beams are reordered."""
    budget = learner.budget
    beam_tokens = 2 * len(prompts) * (max(map(len, prompts)) + _MAX_TOKENS)
    beam_bytes = beam_tokens * budget.footprint.cache_token_bytes(learner.model.dtype)
    return max(1, budget.cache_bytes / beam_bytes)


@torch.no_grad()
def _search(
    learner: Learner,
    prompts: Sequence[Sequence[int]],
    first_tokens: list[int],
    end_token: int,
    width: int,
    common_tokens: int,
) -> list[list[int]]:
    """Keep up to ``width`` beams. The first ``common_tokens`` of ``first_tokens`` are common."""
    device = learner.model.device
    ids, mask = left_padded(prompts, device)
    _, cache = _next_branches(learner, ids, mask, cache=None, prompt_count=len(prompts))

    # The batch has a row for each beam and prompt, ordered by beam.
    beams = [_Beam(log_prob=0.0, parent=0, tokens=[token]) for token in first_tokens]
    finished = []
    for depth in range(min(_MAX_TOKENS, learner.max_length - ids.shape[1])):
        parent_rows = torch.tensor(
            [beam.parent * len(prompts) + row for beam in beams for row in range(len(prompts))],
            device=device,
        )
        cache.reorder_cache(parent_rows)
        mask = torch.nn.functional.pad(mask[parent_rows], (0, 1), value=1)
        last_tokens = torch.tensor(
            [[beam.tokens[-1]] for beam in beams for _ in prompts], device=device
        )
        branches, cache = _next_branches(learner, last_tokens, mask, cache, len(prompts))

        extended = _extend(beams, branches, common_tokens if depth == 0 else 0)
        finished += [beam.tokens for beam in extended if beam.tokens[-1] == end_token]
        unfinished = [beam for beam in extended if beam.tokens[-1] != end_token]
        beams = sorted(unfinished, reverse=True)[: min(width, _MAX_BEAMS)]
        if not beams:
            break
    return finished + [beam.tokens for beam in beams if len(beam.tokens) > _MAX_TOKENS // 2]


def _extend(
    beams: Sequence[_Beam], branches: Sequence[_Branches], unscored_beams: int
) -> list[_Beam]:
    """Extend each beam by its likeliest next tokens, and drop the results that are too unlikely.

    The first ``unscored_beams`` keep all their branches, at no cost.
    """
    extended = []
    for parent, beam in enumerate(beams):
        for token, log_prob in branches[parent].items():
            total = beam.log_prob + log_prob
            if parent < unscored_beams:
                extended.append(_Beam(beam.log_prob, parent, [*beam.tokens, token]))
            elif log_prob >= _MIN_TOKEN_LOG_PROB and total >= _MIN_TOTAL_LOG_PROB:
                extended.append(_Beam(total, parent, [*beam.tokens, token]))
    return extended


def _next_branches(
    learner: Learner, ids: Tensor, mask: Tensor, cache: Any, prompt_count: int
) -> tuple[list[_Branches], Any]:
    """Run the model on new tokens. Return each beam's likeliest next tokens, and the cache."""
    positions = (mask.cumsum(dim=1) - 1).clamp_min(0)[:, -ids.shape[1] :]
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "cache": cache}
    beams_per_chunk = max(1, learner.budget.chunk_tokens // prompt_count)
    chunks, cache = learner.forward.next_token_logits(inputs, beams_per_chunk * prompt_count)
    branches = []
    for logits in chunks:
        mean_log_probs = logits.log_softmax(dim=1).unflatten(0, (-1, prompt_count)).mean(dim=1)
        top = mean_log_probs.topk(_BRANCHES_PER_BEAM)
        for log_probs, tokens in zip(top.values.tolist(), top.indices.tolist(), strict=True):
            branches.append(dict(zip(tokens, log_probs, strict=True)))
    return branches, cache
