"""Stand-ins for Paddle's FlashMask operators on a GPU, with the rules and the quirks that their source has.

They take CPU tensors. Where the real kernel raises, or would read outside its arrays, they fail an assertion. Where it
gives a wrong result without a word, so do they.
"""

import numpy as np
import paddle

from ..harness import to_numpy

BLOCK = 128


class PaddleKernels:
    """The four operators, under Paddle's names, on a pretended GPU and release of Paddle."""

    def __init__(self):
        self.capability = 90
        self.flags = {"FLAGS_flash_attn_version": 2, "FLAGS_cudnn_deterministic": False}
        self.has_version_3 = True
        self.rounds_lse = True
        self.built = True
        self.calls = []
        """Each operator's name, with the indices that it was given."""

    def flashmask_attention(self, q, k, v, indices, seed, dropout, causal, return_softmax, is_test, rng_name):
        visible = self._version_2("flashmask_attention", q, k, v, indices, dropout, causal)
        out, lse = _forward(q, k, v, visible, q.shape[3] ** -0.5)
        lse[np.isinf(lse)] = np.inf
        batch, heads, queries = lse.shape
        length = -(-queries // 128) * 128 if self.rounds_lse else queries
        # Whatever shape Paddle gives the LSE, the kernel writes its rows end to end.
        stored = np.full(batch * heads * length, np.nan, np.float32)
        stored[: lse.size] = lse.ravel()
        return out, None, paddle.to_tensor(stored.reshape(batch, heads, length)), paddle.zeros([2], "int64")

    def flashmask_attention_grad(self, q, k, v, indices, out, lse, seed, grad_out, dropout, causal):
        visible = self._version_2("flashmask_attention_grad", q, k, v, indices, dropout, causal)
        assert (seed.dtype, seed.shape) == (paddle.int64, [2])
        assert q.shape[3] <= 192 or self.capability == 80 or self.capability >= 90
        _assert_in_order(indices)
        return _backward(q, k, v, out, lse, grad_out, visible, q.shape[3] ** -0.5, sums_in_half=True)

    def flashmask_attention_v2(self, q, k, v, indices, block_mask, scale, causal):
        visible = self._version_3("flashmask_attention_v2", q, k, v, indices, block_mask, scale, causal)
        out, lse = _forward(q, k, v, visible, scale)
        return out, paddle.to_tensor(lse.astype(np.float32))

    def flashmask_attention_v2_grad(self, q, k, v, out, lse, indices, block_mask, grad_out, scale, causal):
        visible = self._version_3("flashmask_attention_v2_grad", q, k, v, indices, block_mask, scale, causal)
        assert not self.flags["FLAGS_cudnn_deterministic"] or (q.shape[3] <= 128 and block_mask is None)
        _assert_in_order(indices)
        return _backward(q, k, v, out, lse, grad_out, visible, scale, sums_in_half=False)

    def _version_2(self, name, q, k, v, indices, dropout, causal):
        self._start(name, q, k, v, indices)
        assert self.capability >= 80
        assert dropout == 0
        if self.flags["FLAGS_flash_attn_version"] == 3 and q.shape[3] in (64, 128, 256):
            assert self.has_version_3, "this operator would pick FlashAttention 3, which takes no indices"
            assert self.flags["FLAGS_cudnn_deterministic"]
        return _visible(indices, q, diagonal=0 if causal else None)

    def _version_3(self, name, q, k, v, indices, block_mask, scale, causal):
        self._start(name, q, k, v, indices)
        assert self.has_version_3
        assert self.capability == 90
        assert scale > 0
        queries, keys = q.shape[1], k.shape[1]
        visible = _visible(indices, q, diagonal=keys - queries if causal else None)
        if block_mask is None:
            return visible
        assert (block_mask.dtype, q.shape[3]) == (paddle.int32, 128)
        assert block_mask.shape == [*indices.shape[:2], -(-queries // BLOCK), -(-keys // BLOCK)]
        kept = block_mask.numpy().repeat(BLOCK, 2).repeat(BLOCK, 3)[:, :, :queries, :keys] != 0
        return visible & kept.repeat(q.shape[2] // kept.shape[1], 1)

    def _start(self, name, q, k, v, indices):
        if not self.built:
            raise NotImplementedError("(Unimplemented) This Paddle was built without FlashAttention.\n  [Hint: ...]")
        self.calls.append((name, indices))
        batch, _, heads, dim = q.shape
        assert not paddle.is_grad_enabled() or all(x.stop_gradient for x in (q, k, v))
        assert q.dtype in (paddle.bfloat16, paddle.float16)
        assert q.dtype == k.dtype == v.dtype
        assert all(x.data_ptr() % 16 == 0 or not x.is_contiguous() for x in (q, k, v))
        assert k.shape == v.shape
        assert (k.shape[0], k.shape[3], heads % k.shape[2], dim % 8) == (batch, dim, 0, 0)
        assert dim <= 256
        assert (indices.dtype, indices.ndim) == (paddle.int32, 4)
        assert (indices.shape[0], heads % indices.shape[1], indices.shape[2]) == (batch, 0, k.shape[1])


def _visible(indices, q, diagonal):
    """Booleans [batch, heads, queries, keys]. Row i of a causal call sees no key after i + diagonal."""
    bounds = np.moveaxis(indices.numpy().astype(np.uint32)[:, :, None], -1, 0)
    i = np.arange(q.shape[1])[:, None]
    j = np.arange(indices.shape[2])
    assert len(bounds) in ((2, 4) if diagonal is None else (1, 2))
    if diagonal is not None:
        hidden = (j > i + diagonal) | ((i >= bounds[0]) & (len(bounds) == 1 or i < bounds[1]))
    elif len(bounds) == 2:
        hidden = (i >= bounds[0]) | (i < bounds[1])
    else:
        hidden = ((i >= bounds[0]) & (i < bounds[1])) | ((i >= bounds[2]) & (i < bounds[3]))
    return ~hidden.repeat(q.shape[2] // indices.shape[1], 1)


def _assert_in_order(indices):
    if indices.shape[3] == 4:
        steps = np.diff(indices.numpy()[..., [2, 3, 0, 1]])
        assert (steps >= 0).all(), "the backward pass walks past the upper run and then past the lower one"


def _by_head(tensor, heads):
    """float64 [batch, heads, tokens, dim]."""
    return to_numpy(tensor).repeat(heads // tensor.shape[2], 2).swapaxes(1, 2)


def _rounded(array, dtype):
    return paddle.to_tensor(np.ascontiguousarray(array, np.float32)).astype(dtype)


def _forward(query, key, value, visible, scale):
    q, k, v = (_by_head(x, query.shape[2]) for x in (query, key, value))
    scores = np.where(visible, scale * q @ k.swapaxes(2, 3), -np.inf)
    largest = np.nan_to_num(scores.max(axis=3, keepdims=True), neginf=0)
    weights = np.exp(scores - largest)
    total = weights.sum(axis=3, keepdims=True)
    out = to_numpy(_rounded(weights, query.dtype)) @ v / np.where(total == 0, 1, total)
    with np.errstate(divide="ignore"):
        return _rounded(out.swapaxes(1, 2), query.dtype), (largest + np.log(total))[..., 0]


def _backward(query, key, value, out, lse, grad_out, visible, scale, sums_in_half):
    """The gradients from the given output and LSE, which the kernel doesn't compute again."""
    batch, queries, heads, _ = query.shape
    dtype = query.dtype
    assert (out.dtype, out.shape, grad_out.dtype, grad_out.shape) == (dtype, query.shape, dtype, query.shape)
    assert lse.dtype == paddle.float32
    q, k, v, out, grad_out = (_by_head(x, heads) for x in (query, key, value, out, grad_out))
    lse = lse.numpy().ravel()[: batch * heads * queries].reshape(batch, heads, queries, 1)
    weights = np.exp(np.where(visible, scale * q @ k.swapaxes(2, 3), -np.inf) - np.where(lse == -np.inf, 0, lse))
    grad_scores = weights * (grad_out @ v.swapaxes(2, 3) - (grad_out * out).sum(axis=3, keepdims=True))
    weights, grad_scores = (to_numpy(_rounded(x, dtype)) for x in (weights, grad_scores))

    def over_group(grad):
        grad = to_numpy(_rounded(grad, dtype)) if sums_in_half else grad
        return grad.reshape(batch, key.shape[2], -1, *grad.shape[2:]).sum(axis=2)

    grads = (
        scale * grad_scores @ k,
        over_group(scale * grad_scores.swapaxes(2, 3) @ q),
        over_group(weights.swapaxes(2, 3) @ grad_out),
    )
    return tuple(_rounded(grad.swapaxes(1, 2), dtype) for grad in grads)
