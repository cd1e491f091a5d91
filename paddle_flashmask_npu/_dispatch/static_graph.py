"""``flashmask_attention`` while a static graph is being built, where it becomes one of Paddle's own operators."""

from typing import Any

import paddle

from .._core.checks import MAX_TOKENS, check_bool, check_float, host_array
from .._core.paddle_compat import declare_float32, operator_named
from ..masks import FlashMask
from .arguments import check_single_rank, checked_scale
from .mask_cache import given_mask
from .operators import register_kernels

_UNUSED = ("name", "alibi_mode")
_BEYOND_THE_OPERATOR = ("alibi_slopes", "bias", "softcap", "sink", "backend", "lse_gradient")


def attention_operator(
    query: Any,
    key: Any,
    value: Any,
    startend_row_indices: Any = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: Any = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    softmax_scale: float | None = None,
    block_mask: Any = None,
    group: Any = None,
    **others: Any,
) -> Any:
    """Add the operator for a call of ``flashmask_attention`` to the graph. Its kernel checks the tensors later."""
    for name, given in others.items():
        if name not in _UNUSED + _BEYOND_THE_OPERATOR:
            raise TypeError(f"flashmask_attention() got an unexpected keyword argument {name!r}")
        if name in _BEYOND_THE_OPERATOR and given is not None and given is not False:
            raise _does_not_fit(f"takes no {name}")
    check_single_rank(group)
    dropout = check_float("dropout", dropout) if check_bool("training", training) else 0.0
    indices, causal = _indices(startend_row_indices, check_bool("causal", causal), window_size, query, key)
    register_kernels()

    seed_offset = None
    if softmax_scale is None and block_mask is None:
        fixed = None if fixed_seed_offset is None else _in_graph("fixed_seed_offset", fixed_seed_offset, "int64")
        other_inputs = (fixed, None) if indices is None else (indices, fixed)
        operator = operator_named("flash_attn" if indices is None else "flashmask_attention")
        out, _, lse, seed_offset = operator(query, key, value, *other_inputs, dropout, causal, False, False, rng_name)
    elif dropout or return_seed_offset:
        raise _does_not_fit("takes softmax_scale and block_mask only without dropout and return_seed_offset")
    else:
        out, lse = _version_3(query, key, value, indices, block_mask, softmax_scale, causal)

    results = [out]
    if check_bool("return_softmax_lse", return_softmax_lse):
        results.append(_usable_lse(lse, query))
    if check_bool("return_seed_offset", return_seed_offset):
        results.append(seed_offset)
    return results if len(results) > 1 else out


def _usable_lse(lse: Any, query: Any) -> Any:
    """Return the operator's LSE as float32 ``[batch, heads, queries]``, so that the graph can compute with it.

    Paddle declares it in the query's dtype, whatever the kernel gives. Paddle 3.0 also declares it padded to a multiple
    of 128 rows.
    """
    lse.stop_gradient = True
    declare_float32(lse)
    queries = query.shape[1]
    if queries < 0:  # On the CPU, Paddle 3.0 can't read the shape of a bfloat16 tensor.
        queries = paddle.shape(query[:, :, :1, :1].astype("float32"))[1]
    return paddle.slice(lse, axes=[2], starts=[0], ends=[queries])


def _version_3(
    query: Any, key: Any, value: Any, indices: Any, block_mask: Any, softmax_scale: float | None, causal: bool
) -> tuple[Any, Any]:
    """Return the output and the LSE from the operators of Paddle's kernel version 3, which take a scale."""
    operator = operator_named("flash_attn_v3" if indices is None else "flashmask_attention_v2")
    if operator is None:
        raise _does_not_fit(f"takes no softmax_scale or block_mask in Paddle {paddle.__version__}")
    if softmax_scale is None and query.shape[3] < 0:
        raise _does_not_fit("needs a fixed head dim or a softmax_scale")
    scale = checked_scale(softmax_scale, query.shape[3])
    if indices is not None:
        blocks = None if block_mask is None else _in_graph("block_mask", block_mask, "int32")
        return operator(query, key, value, indices, blocks, scale, causal)
    if block_mask is not None:
        raise _does_not_fit("takes a block_mask only with startend_row_indices")
    no_float8_inputs = (None, None, None, None)
    no_window_or_softcap = (-1, -1, 0.0)
    default_tuning = (1, False, False, 0)
    return operator(query, key, value, *no_float8_inputs, scale, causal, *no_window_or_softcap, *default_tuning)


def _indices(given: Any, causal: bool, window_size: Any, query: Any, key: Any) -> tuple[Any, bool]:
    """Return the operator's indices, which may be None, and its ``causal``."""
    if window_size is None and not isinstance(given, FlashMask):
        return (None if given is None else _as_indices(given)), causal
    if isinstance(given, paddle.pir.Value):
        raise _does_not_fit("takes window_size only without a tensor of indices")
    if query.shape[1] < 0 or key.shape[1] < 0:
        raise _does_not_fit("needs fixed lengths for a FlashMask or a window_size")
    mask = given_mask(given, causal, window_size, query.shape[1], key.shape[1])
    try:
        indices = mask.startend_row_indices
    except ValueError:
        # The mask's own error says to pass the mask itself, which the caller has already done.
        raise _does_not_fit("takes only masks that hide at most two runs of rows in a column") from None
    return _as_indices(indices), mask.causal


def _as_indices(given: Any) -> Any:
    """Return indices of 2 to 4 axes as the int32 ``[batch, heads, keys, n]`` that the operator takes."""
    indices = _in_graph("startend_row_indices", given, "int32")
    if indices.ndim == 2:
        indices = indices.unsqueeze(1)
    return indices.unsqueeze(3) if indices.ndim == 3 else indices


def _in_graph(name: str, given: Any, dtype: str) -> Any:
    """Return integers as a tensor of the graph. Host values become a constant."""
    tensor = given if isinstance(given, paddle.pir.Value) else paddle.assign(host_array(name, given).copy())
    if tensor.dtype.name.lower() == dtype:
        return tensor
    if "INT" not in tensor.dtype.name and tensor.dtype.name != "BOOL":
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
    # An index past the last row means the row count, and must not wrap round.
    return (tensor.clip(-1, MAX_TOKENS) if tensor.dtype.name == "INT64" else tensor).astype(dtype)


def _does_not_fit(limit: str) -> ValueError:
    return ValueError(
        f"in a static graph flashmask_attention becomes Paddle's operator, which {limit}; "
        "change the call, or use to_static without full_graph=True"
    )
