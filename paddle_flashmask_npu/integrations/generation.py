"""Gives an enabled model's ``generate`` a right ``attention_mask``, where the caller passes none."""

from typing import Any

import paddle
from paddle import Tensor, nn

from .patches import replace

_METHOD = "prepare_attention_mask_for_generation"


def mend_default_mask(model: nn.Layer) -> None:
    """Make the model start generating from a ``[batch, length]`` mask of 0 and 1, as a tokenizer gives.

    PaddleNLP starts from a mask to add to the scores, and most of its models then append a 1 for each new token. Such
    a mask shows only the new tokens. PaddleFormers 0.4.1 marks tokens with -1 and padding with -2.
    """
    if hasattr(type(model), _METHOD):
        replace(model, _METHOD, _real_tokens)


def _real_tokens(input_ids: Tensor, pad_token_id: int | None, eos_token_id: Any) -> Tensor:
    """Return 1 for each token and 0 for padding. As in the libraries, an id that also ends a text is no padding."""
    if pad_token_id is None or pad_token_id == eos_token_id:
        return paddle.ones(input_ids.shape, "int64")
    return (input_ids != pad_token_id).astype("int64")
