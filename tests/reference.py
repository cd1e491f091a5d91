"""Attention in float64, with dense masks. It is the specification, and shares no code with the package."""

import hashlib
from dataclasses import dataclass

import numpy as np


def dense_from_indices(indices, causal, num_queries):
    """Boolean [batch, heads, queries, keys] from [batch, heads, keys, n] indices."""
    i = np.arange(num_queries)[:, None]
    a, *rest = np.moveaxis(np.asarray(indices)[:, :, None], -1, 0)
    if causal:
        hidden = (a <= i) & (i < rest[0]) if rest else i >= a
        return ~hidden & window(num_queries, a.shape[-1], None, 0)
    if len(rest) == 1:
        return ~((i >= a) | (i < rest[0]))
    b, c, d = rest
    return ~(((a <= i) & (i < b)) | ((c <= i) & (i < d)))


def offsets(num_queries, num_keys):
    """[queries, keys]: how far each key lies to the right of its row's bottom-right diagonal."""
    return np.arange(num_keys) - (np.arange(num_queries)[:, None] + num_keys - num_queries)


def window(num_queries, num_keys, left, right):
    ahead = offsets(num_queries, num_keys)
    return (ahead >= (-np.inf if left is None else -left)) & (ahead <= (np.inf if right is None else right))


def dense_from_blocks(block_mask, num_queries, num_keys):
    return np.asarray(block_mask).repeat(128, 2).repeat(128, 3)[:, :, :num_queries, :num_keys] == 1


def dropout_factors(probability, seed, offset, batch, heads, rows, columns):
    """[batch, heads, rows, columns]: 0 or 1 / (1 - p). Each axis is a count or a list of global positions."""

    def mix(x):
        x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
        x = (x ^ (x >> 15)) * np.uint32(0x735A2D97)
        return x ^ (x >> 15)

    digest = hashlib.blake2s(np.array([seed, offset], "<i8").tobytes(), digest_size=8).digest()
    row_key, column_key = np.frombuffer(digest, "<u4")
    axes = np.ix_(*(np.arange(n) if np.isscalar(n) else n for n in (batch, heads, rows, columns)))
    b, h, i, j = (axis.astype(np.uint32) for axis in axes)
    draws = mix(mix(mix(mix(b + row_key) + h) + i) + mix(j + column_key)) >> 8
    return (draws >= round(probability * 2**24)) / (1 - probability)


@dataclass
class Expected:
    out: np.ndarray
    lse: np.ndarray
    grads: dict
    """By name: query, key, value, and bias and sink where they were given."""


def attention(
    query,
    key,
    value,
    visible,
    grad_out=None,
    *,
    scale=None,
    softcap=None,
    bias=None,
    slopes=None,
    alibi_mode="linear",
    distance=None,
    sink=None,
    factors=1.0,
    grad_lse=None,
):
    """Inputs are [batch, length, heads, dim], and ``visible`` is [queries, keys] or [batch or 1, n, queries, keys].

    ``distance`` replaces ALiBi's usual [queries, keys] distances, and ``factors`` come from `dropout_factors`.
    """
    batch, num_queries, heads, dim = query.shape
    num_keys, kv_heads = key.shape[1:3]
    q, k, v = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (query, key, value))
    k, v = k.repeat(heads // kv_heads, 1), v.repeat(heads // kv_heads, 1)
    if visible.ndim == 4:
        visible = visible.repeat(heads // visible.shape[1], 1)
    scale = dim**-0.5 if scale is None else scale

    capped = scale * q @ k.swapaxes(2, 3)
    if softcap is not None:
        capped = softcap * np.tanh(capped / softcap)
    scores = capped if bias is None else capped + bias
    if slopes is not None:
        distance = np.abs(offsets(num_queries, num_keys)) if distance is None else distance
        scores = scores - np.reshape(slopes, (-1, heads, 1, 1)) * distance ** (0.5 if alibi_mode == "sqrt" else 1)
    sink_column = np.zeros((batch, heads, num_queries, 1)) + (-np.inf if sink is None else sink[:, None, None])
    scores = np.concatenate([np.where(visible, scores, -np.inf), sink_column], axis=-1)

    top = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isneginf(top), 0, top))
    total = np.maximum(weights.sum(axis=-1, keepdims=True), 1)
    weights, sink_weight = weights[..., :-1] / total, weights[..., -1:] / total
    expected = Expected(((weights * factors) @ v).swapaxes(1, 2), (top + np.log(total))[..., 0], {})
    if grad_out is None:
        return expected

    d_out = np.asarray(grad_out, np.float64).swapaxes(1, 2)
    d_weights = d_out @ v.swapaxes(2, 3) * factors
    mean = (weights * d_weights).sum(axis=-1, keepdims=True)
    if grad_lse is not None:
        mean = mean - np.asarray(grad_lse, np.float64)[..., None]
    d_scores = weights * (d_weights - mean)
    d_products = d_scores * scale * (1 if softcap is None else 1 - (capped / softcap) ** 2)

    def sum_groups(x):
        return x.reshape(batch, kv_heads, heads // kv_heads, *x.shape[2:]).sum(axis=2).swapaxes(1, 2)

    expected.grads["query"] = (d_products @ k).swapaxes(1, 2)
    expected.grads["key"] = sum_groups(d_products.swapaxes(2, 3) @ q)
    expected.grads["value"] = sum_groups((weights * factors).swapaxes(2, 3) @ d_out)
    if bias is not None:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        expected.grads["bias"] = d_scores.sum(tuple(n for n in range(4) if shape[n] == 1)).reshape(bias.shape)
    if sink is not None:
        expected.grads["sink"] = -(sink_weight * mean).sum(axis=(0, 2, 3))
    return expected


TOLERANCES = {"float32": 2e-5, "bfloat16": 4 * 2.0**-7, "float16": 4 * 2.0**-10}


def assert_close(actual, expected, dtype, what="result"):
    """The promised accuracy: the largest error is at most max(1, max|expected|) times the dtype's tolerance."""
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}"
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=what)
    error = np.abs(actual[finite] - expected[finite]).max(initial=0)
    bound = TOLERANCES[dtype] * np.abs(expected[finite]).max(initial=1)
    assert error <= bound, f"{what} is off by {error:.3g}, and may be off by {bound:.3g}"
