"""NSA in float64, row by row. It shares no code with the package."""

import itertools

import numpy as np

from .. import reference


def dense_from_lists(lists, cu_q, cu_k, keys, block_size, causal=True, align="bottom_right"):
    """Boolean [1, kv heads, queries, keys]."""
    queries, kv_heads, _ = lists.shape
    visible = np.zeros((1, kv_heads, queries, keys), bool)
    for (q0, q1), (k0, k1) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        j = np.arange(k1 - k0)
        for i, head in itertools.product(range(q1 - q0), range(kv_heads)):
            diagonal = i if align == "top_left" else i + (k1 - k0) - (q1 - q0)
            listed = (j[:, None] // block_size == lists[q0 + i, head]).any(axis=1)
            visible[0, head, q0 + i, k0:k1] = listed & (j <= diagonal) if causal else listed
    return visible


class Layer:
    """`NativeSparseAttention` on one document. ``weights`` is its state dict, and ``options`` are all its sizes."""

    def __init__(self, weights, **options):
        self.weights = weights
        self.__dict__.update(options)

    def output(self, x, lists):
        """[tokens, hidden], given the chosen blocks."""
        tokens = len(x)
        query, keys, values = self._projections(x)
        i, j = np.arange(tokens)[:, None], np.arange(tokens)
        gates = 1 / (1 + np.exp(-x @ self.weights["gate_proj.weight"] - self.weights["gate_proj.bias"]))
        gates = gates.reshape(tokens, 3, self.num_heads, 1)
        selected = dense_from_lists(lists, [0, tokens], [0, tokens], tokens, self.block_size)
        sliding = (j <= i) & (i - j < self.sliding_window)
        out = gates[:, 1] * _attend(query, self._rotated(keys[1], j), values[1], selected)
        out += gates[:, 2] * _attend(query, self._rotated(keys[2], j), values[2], sliding)
        if tokens >= self.compress_size:
            key, ends = self._summary_keys(keys[0])
            out += gates[:, 0] * _attend(query, key, self._summaries("v", values[0])[0], ends <= i)
        return out.reshape(tokens, -1) @ self.weights["o_proj.weight"]

    def importance(self, x):
        """[tokens, kv heads, blocks]: inf for a block that is always chosen, and -inf for a later one."""
        tokens, size = len(x), self.block_size
        blocks = np.arange(-(-tokens // size))
        importance = np.zeros((tokens, self.num_kv_heads, len(blocks)))
        if tokens >= self.compress_size:
            query, keys, _ = self._projections(x)
            key, ends = self._summary_keys(keys[0])
            # With one-hot values, the output is the weights.
            one_hot = np.eye(len(ends))[:, None].repeat(self.num_kv_heads, 1)
            weights = _attend(query, key, one_hot, ends <= np.arange(tokens)[:, None])
            members = ends[:, None] - np.arange(self.compress_size)
            shared = (members[:, :, None] // size == blocks).sum(axis=1) / self.compress_stride
            importance = weights.reshape(tokens, self.num_kv_heads, -1, len(ends)).sum(axis=2) @ shared
        behind = (np.arange(tokens) // size)[:, None, None] - blocks
        always = (blocks < self.initial_blocks) | (behind < self.local_blocks)
        return np.where(behind < 0, -np.inf, np.where(always, np.inf, importance))

    def _projections(self, x):
        query = (x @ self.weights["q_proj.weight"]).reshape(len(x), self.num_heads, -1)
        keys, values = (
            (x @ self.weights[f"{name}_proj.weight"]).reshape(len(x), 3, self.num_kv_heads, -1).swapaxes(0, 1)
            for name in "kv"
        )
        return self._rotated(query, np.arange(len(x))), keys, values

    def _summary_keys(self, tokens):
        summaries, ends = self._summaries("k", tokens)
        return self._rotated(summaries, ends), ends

    def _summaries(self, name, tokens):
        ends = np.arange(self.compress_size - 1, len(tokens), self.compress_stride)
        positions, up, down = (
            self.weights[f"{name}_compressor.{part}"] for part in ("positions", "up_proj.weight", "down_proj.weight")
        )
        runs = np.array([tokens[end + 1 - self.compress_size : end + 1].swapaxes(0, 1) for end in ends])
        hidden = (runs + positions).reshape(len(ends), self.num_kv_heads, -1) @ up
        return runs.mean(axis=2) + hidden / (1 + np.exp(-hidden)) @ down, ends

    def _rotated(self, x, positions):
        if self.rope_theta is None:
            return x
        half = x.shape[2] // 2
        angles = positions[:, None, None] / self.rope_theta ** (np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)


def _attend(query, key, value, visible):
    return reference.attention(query[None], key[None], value[None], visible).out[0]
