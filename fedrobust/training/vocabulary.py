"""What a model's weights and settings say about its tokens, which its tokenizer does not know."""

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
    """An encoder that stops where ``model`` does, and ends answers with a token that it can say."""
    encoder = Encoder(tokenizer, embeddings=len(model.get_input_embeddings().weight))
    listed = _listed_ends(tokenizer, model)
    encoder.stops |= set(listed)
    end = encoder.answer_end
    if head_is_tuned or not _has_twin(model, end):
        return encoder
    for other in (tokenizer.eos_token_id, *listed):
        if not _has_twin(model, other):
            encoder.end_answers_with(other)
            return encoder
    _LOG.warning(
        "The model was never trained on its end token %s, so its answers may not stop. Use its "
        "instruction-tuned version.",
        quote(tokenizer.decode(end)),
    )
    return encoder


def _listed_ends(tokenizer: Any, model: Any) -> list[int]:
    """The end tokens in its generation settings. A lone one may be an architecture's default."""
    listed = model.generation_config.eos_token_id
    if isinstance(listed, list):
        return listed
    return [listed] if listed in tokenizer.added_tokens_decoder else []


@torch.no_grad()
def _has_twin(model: Any, token: int) -> bool:
    """Whether another token has nearly the same row in the output layer.

    LoRA leaves that layer alone, so it cannot make the model choose one twin over the other.
    """
    rows = model.get_output_embeddings().weight
    if not rows.is_floating_point() or token >= len(rows):
        return False
    row = rows[token].float()
    usual_length = rows[:_ROWS_AT_ONCE].float().norm(dim=1).median()
    distances = torch.cat([(part - row).norm(dim=1) for part in rows.split(_ROWS_AT_ONCE)])
    return int((distances <= _TWIN_DISTANCE * usual_length).sum()) > 1
