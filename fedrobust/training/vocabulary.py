"""Find the tokens that end a model's answers, which its tokenizer alone cannot tell.

A chat template may end answers with a token that the model was never trained on. Such a token has
*twins*: others with nearly the same row in the output layer. Unless LoRA adapts that layer, it
cannot make the model choose one twin over another, so answers would never stop.
"""

import logging
from typing import Any

import torch

from fedrobust.data.tokens import Encoder
from fedrobust.errors import quote

_LOG = logging.getLogger("fedrobust")
_TWIN_DISTANCE = 0.03
"""Two rows of the output layer are twins if they are this close, as a share of a usual row's
length. Training moves the rows of tokens that it never meets all in the same way."""
_ROWS_AT_ONCE = 8192


def encoder_for(tokenizer: Any, model: Any, *, head_is_tuned: bool = False) -> Encoder:
    """Make an encoder that knows the model's end tokens, and ends answers with one it can learn."""
    encoder = Encoder(tokenizer, embeddings=len(model.get_input_embeddings().weight))
    configured_ends = _configured_end_tokens(tokenizer, model)
    encoder.stop_tokens |= set(configured_ends)
    template_end = encoder.answer_end
    if head_is_tuned or not _has_twin(model, template_end):
        return encoder
    for candidate in (tokenizer.eos_token_id, *configured_ends):
        if not _has_twin(model, candidate):
            encoder.end_answers_with(candidate)
            return encoder
    _LOG.warning(
        "The model was never trained on its end token %s, so its answers may not stop. Use its "
        "instruction-tuned version.",
        quote(tokenizer.decode(template_end)),
    )
    return encoder


def _configured_end_tokens(tokenizer: Any, model: Any) -> list[int]:
    """The end tokens in the model's generation settings.

    A lone id may be only its architecture's default, so it counts only if it is an added token.
    """
    configured = model.generation_config.eos_token_id
    if isinstance(configured, list):
        return configured
    return [configured] if configured in tokenizer.added_tokens_decoder else []


@torch.no_grad()
def _has_twin(model: Any, token: int) -> bool:
    """Whether another token has nearly the same row in the output layer."""
    rows = model.get_output_embeddings().weight
    if not rows.is_floating_point() or token >= len(rows):
        return False
    row = rows[token].float()
    usual_length = rows[:_ROWS_AT_ONCE].float().norm(dim=1).median()
    distances = torch.cat([(part - row).norm(dim=1) for part in rows.split(_ROWS_AT_ONCE)])
    close_rows = int((distances <= _TWIN_DISTANCE * usual_length).sum())
    return close_rows > 1  # one is the token's own
