"""The faults of single PaddleNLP models. `QUIRKS` says which class gets which function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from ..library import Quirk
from ..patches import replace
from . import common


def _mend_expert_slots(gate: nn.Layer, model: nn.Layer) -> None:
    """Let a MoE gate run on Paddle 3.3, where its own code multiplies int32 by int64 and fails."""
    replace(gate, "_priority", partial(_expert_slots, gate))
    replace(gate, "topkgating", partial(_gate_without_mask_gradient, gate.topkgating))


def _gate_without_mask_gradient(gating: Callable[[Tensor], tuple[Any, ...]], scores: Tensor) -> tuple[Any, ...]:
    """Detach the gate's boolean dispatch mask. Paddle sends a gradient of 1 back through it, whatever the loss is."""
    capacity, weights, dispatch_mask, *rest = gating(scores)
    return (capacity, weights, dispatch_mask.detach(), *rest)


def _expert_slots(gate: nn.Layer, chosen_experts: Tensor, capacity: int) -> Tensor:
    """Return ``[tokens, experts, capacity]``, with a 1 at the slot that a token gets in each expert that it chose.

    ``chosen_experts`` is ``[tokens, top_k]``. Slots go to all first choices in turn, then to the second ones.
    """
    choices = (chosen_experts.t().unsqueeze(-1) == paddle.arange(gate.num_experts)).astype("int64")
    turns = choices.flatten(0, 1).cumsum(axis=0).reshape(choices.shape)
    slots = (turns * choices).sum(axis=0)  # They count from 1, and 0 is an expert that the token did not choose.
    return (slots.unsqueeze(-1) == paddle.arange(1, capacity + 1)).astype("int32")


def _keep_padding_in_generation(language_model: nn.Layer, model: nn.Layer) -> None:
    """Make DeepSeek-V3's ``generate`` pass on the ``attention_mask``. It passes only the ids, so padding is seen."""
    replace(language_model, "prepare_inputs_for_generation", _ids_and_mask)


def _ids_and_mask(input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any) -> dict[str, Any]:
    return {"input_ids": input_ids, "attention_mask": attention_mask}


QUIRKS = (
    *common.QUIRKS,
    Quirk(package="deepseek_v3", class_name="DeepseekV3ForCausalLM", repair=_keep_padding_in_generation),
    Quirk(package="deepseek_v2", class_name="MoEGate", repair=_mend_expert_slots),
    Quirk(package="qwen2_moe", class_name="Qwen2MoeGate", repair=_mend_expert_slots),
    Quirk(package="qwen2", class_name="Qwen2Attention", check=common.check_positions_are_kept),
)
