"""Makes a model that is small enough to try out in a moment, from the config of one of any size."""

import copy
import re
from typing import Any

import numpy as np
from paddle import nn

VOCABULARY = 32
_HEADS = 2
# Each of these settings is cut down to its value here, in a config that has a larger one.
_LIMITS = {
    "sliding_window": 3,
    "first_k_dense_replace": 1,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "pad_token_id": 0,
    "tensor_parallel_rank": 0,
}
_WIDTHS = re.compile(r".*intermediate_size")
_DEGREES = re.compile(r".*parallel_(degree|size)")
# These need a device's own kernels or other ranks, or change what the decoder returns.
_SWITCHES = re.compile(r"(fuse|use_fused|use_fast|use_flash|use_last|output)_.*|recompute|use_cache|sequence_parallel")


def shrunken_config(config: Any) -> Any:
    """Return a copy of a decoder's config with two heads, few layers, eager attention in float32 and no parallelism.

    The size of a head stays, because the settings of RoPE depend on it.
    """
    small = copy.copy(config)
    for name, value in vars(config).items():
        limit = 16 if _WIDTHS.fullmatch(name) else 1 if _DEGREES.fullmatch(name) else _LIMITS.get(name)
        if value is True and _SWITCHES.fullmatch(name):
            setattr(small, name, False)
        elif isinstance(value, int) and limit is not None:
            setattr(small, name, min(value, limit))
        elif isinstance(value, dict):  # Models write into their RoPE settings.
            setattr(small, name, dict(value))

    heads = config.num_attention_heads
    small.vocab_size = VOCABULARY
    small.hidden_size = config.hidden_size // heads * _HEADS
    small.num_attention_heads = _HEADS
    small.num_key_value_heads = 1 if (getattr(config, "num_key_value_heads", None) or heads) < heads else _HEADS
    small.num_hidden_layers = 2
    if layer_types := getattr(config, "layer_types", None):
        kinds = list(dict.fromkeys(layer_types))
        small.layer_types = kinds if len(kinds) > 1 else kinds * 2
        small.num_hidden_layers = len(small.layer_types)
    small.max_position_embeddings = 64
    small.dtype = "float32"
    small.fuse_rms_norm = False  # PaddleFormers takes it for True in a config that lacks it.
    small._attn_implementation = "eager"
    return small


def randomize(model: nn.Layer) -> None:
    """Give a model the same weights every time, and large enough ones that a leak or a wrong position shows."""
    rng = np.random.default_rng(0)
    for parameter in model.parameters():
        noise = rng.standard_normal(parameter.shape, np.float32)
        weights = 1 + noise / 10 if noise.ndim == 1 else noise / np.float32(max(noise.shape)) ** 0.5
        parameter.set_value(weights.astype(np.float32))
