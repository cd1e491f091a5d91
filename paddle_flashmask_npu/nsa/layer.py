"""`NativeSparseAttention`."""

import math
from typing import Any

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor, nn

from .. import backends
from .._core.checks import MAX_HEAD_DIM, MAX_TOKENS, check_bool, check_float, check_int
from .._core.paddle_compat import autocast_dtype
from .._core.tensors import FLOAT_DTYPES, masked_fill, on_device, without_autocast
from ..attention import flashmask_attention, varlen_attention
from ..backends.nsa_contract import Selection, key_ranges
from ..masks.varlen import checked_cu_seqlens
from .autograd import attend_selected
from .choice import choose_blocks
from .layout import BlockSizes, Layout, checked_sizes, layout_of
from .parts import Compressor, Projection, project, rotate

_BRANCHES = 3  # Compressed, selected and sliding, in this order along each projection's output.


class NativeSparseAttention(nn.Layer):
    """Causal self-attention after "Native Sparse Attention" (Yuan et al., 2025), over packed documents.

    Each query attends to summaries of its document so far, to the blocks whose summaries it weighed most, and to
    a sliding window. Each branch has its own keys and values, and a learned gate for each head. The default sizes
    are the paper's.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: Query heads.
        num_kv_heads: Key and value heads. The query heads of one group share their choice of blocks.
        head_dim: Of queries and keys. By default ``hidden_size // num_heads``.
        value_dim: Of values. By default ``head_dim``.
        compress_size: The tokens in one summary, at most ``block_size``.
        compress_stride: The distance between summaries. It divides ``compress_size`` and ``block_size``.
        block_size: The tokens in a block that can be selected.
        block_count: The blocks that a query selects, including the next two kinds.
        initial_blocks: How many of a document's first blocks are always selected.
        local_blocks: How many blocks are always selected counting back from the query's own.
        sliding_window: The keys that the sliding branch sees, the query's own included.
        rope_theta: The base of the rotary embedding, or None for none. Positions restart in each document.
        backend: As in `nsa_selected_attention`, for all three branches.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_kv_heads: int = 1,
        head_dim: int | None = None,
        value_dim: int | None = None,
        compress_size: int = 32,
        compress_stride: int = 16,
        block_size: int = 64,
        block_count: int = 16,
        initial_blocks: int = 1,
        local_blocks: int = 2,
        sliding_window: int = 512,
        rope_theta: float | None = 10000.0,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden = check_int("hidden_size", hidden_size, minimum=1)
        self.num_heads, self.num_kv_heads = heads, kv_heads = _checked_heads(num_heads, num_kv_heads)
        self.head_dim, self.value_dim = dim, value_dim = _checked_dims(hidden, heads, head_dim, value_dim)
        self._sizes = checked_sizes(
            BlockSizes(compress_size, compress_stride, block_size, block_count, initial_blocks, local_blocks)
        )
        self._window = check_int("sliding_window", sliding_window, minimum=1)
        self._theta = _checked_theta(rope_theta, dim)
        backends.check_name(backend)
        self._backend = backend

        self.q_proj = Projection(hidden, heads * dim, bias_attr=False)
        self.k_proj = Projection(hidden, _BRANCHES * kv_heads * dim, bias_attr=False)
        self.v_proj = Projection(hidden, _BRANCHES * kv_heads * value_dim, bias_attr=False)
        self.gate_proj = Projection(hidden, _BRANCHES * heads)
        self.o_proj = Projection(heads * value_dim, hidden, bias_attr=False)
        self.k_compressor = Compressor(self._sizes.compress_size, dim)
        self.v_compressor = Compressor(self._sizes.compress_size, value_dim)

    # Paddle's recompute refuses a keyword-only parameter.
    def forward(self, hidden_states: Tensor, cu_seqlens: Any = None, return_topk_indices: bool = False) -> Any:
        """Attend within each document.

        Args:
            hidden_states: ``[tokens, hidden_size]`` or ``[batch, length, hidden_size]``, in float32, bfloat16 or
                float16. The attention runs in that dtype, or in the one of ``paddle.amp.auto_cast``.
            cu_seqlens: ``[documents + 1]`` cumulative lengths from 0, counted through all rows of a batch. Tokens
                past the last of them get output 0. By default each row is one document.
            return_topk_indices: Also return the chosen blocks, int32 ``[tokens, num_kv_heads, block_count]``.

        Returns:
            The output, in the shape of ``hidden_states``, or a list of it and the blocks.
        """
        self._check_input(hidden_states)
        tokens, length = math.prod(hidden_states.shape[:-1]), hidden_states.shape[-2]
        if cu_seqlens is None:
            cu_seqlens = np.arange(0, tokens + 1, length)
        layout = layout_of(checked_cu_seqlens("cu_seqlens", cu_seqlens, tokens), tokens, self._sizes)
        out, blocks = self._attend(hidden_states, layout, autocast_dtype() or hidden_states.dtype)
        return [out, blocks.clone()] if check_bool("return_topk_indices", return_topk_indices) else out

    @without_autocast
    def _attend(self, hidden_states: Tensor, layout: Layout, dtype: Any) -> tuple[Tensor, Tensor]:
        x = hidden_states.astype("float32").reshape([-1, self.hidden_size])
        x = _zero_past_documents(x, layout)
        query = project(self.q_proj, x, dtype).reshape([-1, self.num_heads, self.head_dim])
        query = rotate(query, layout.positions, self._theta)
        keys, values = (_by_branch(project(each, x, dtype), self.num_kv_heads) for each in (self.k_proj, self.v_proj))
        gates = _by_branch(nn.functional.sigmoid(project(self.gate_proj, x, dtype)), self.num_heads)

        compressed, blocks = self._compressed(query, keys[0], values[0], layout, dtype)
        selected = self._selected(query, keys[1], values[1], blocks, layout, dtype)
        sliding = self._sliding(query, keys[2], values[2], layout, dtype)
        branches = zip(gates, (compressed, selected, sliding), strict=True)
        joined = paddle.add_n([gate * out.astype("float32") for gate, out in branches])
        out = _zero_past_documents(project(self.o_proj, joined.flatten(1), dtype), layout)
        return out.reshape(hidden_states.shape).astype(dtype), blocks

    def _compressed(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, dtype: Any
    ) -> tuple[Tensor, Tensor]:
        """The branch's output, and the blocks that its weights choose."""
        members, stride = layout.summary_tokens, self._sizes.compress_stride
        # Rotating first would mix many angles in one summary. It takes the position of its last token.
        key = rotate(self.k_compressor(key, members, stride, dtype), layout.positions[members[:, -1]], self._theta)
        q, k, v = _batched(dtype, query, key, self.v_compressor(value, members, stride, dtype))
        out = flashmask_attention(q, k, v, layout.summary_mask, backend=self._backend)
        return paddle.squeeze(out, 0), choose_blocks(q.detach()[0], k.detach()[0], layout, self.head_dim**-0.5)

    def _selected(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: Tensor, layout: Layout, dtype: Any
    ) -> Tensor:
        bounds = layout.bounds, layout.bounds
        ranges = key_ranges(*bounds, query.shape[0], causal=True, align="top_left")
        selection = Selection(
            blocks, self._sizes.block_size, *ranges, self.head_dim**-0.5, *bounds, all_slots_used=True
        )
        inputs = _batched(dtype, query, rotate(key, layout.positions, self._theta), value)
        return attend_selected(*inputs, selection, self._backend)[0].squeeze(0)

    def _sliding(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, dtype: Any) -> Tensor:
        q, k, v = (x.astype(dtype) for x in (query, rotate(key, layout.positions, self._theta), value))
        return varlen_attention(
            q, k, v, layout.bounds, layout.bounds, causal=True, window_size=self._window - 1, backend=self._backend
        )

    def _check_input(self, states: Any) -> None:
        if not isinstance(states, Tensor) or states.dtype not in FLOAT_DTYPES:
            received = f"{type(states).__name__} of {getattr(states, 'dtype', 'no dtype')}"
            raise TypeError(f"hidden_states must be a paddle.Tensor of float32, bfloat16 or float16, got {received}")
        shape, hidden, place = list(states.shape), self.hidden_size, self.q_proj.weight.place
        if len(shape) not in (2, 3) or shape[-1] != hidden or not 0 < math.prod(shape[:-1]) <= MAX_TOKENS:
            raise ValueError(
                f"hidden_states must be [tokens, {hidden}] or [batch, length, {hidden}], "
                f"with 1..{MAX_TOKENS} tokens in all, got {shape}"
            )
        if not states.place._equals(place):
            raise ValueError(f"hidden_states must be on the layer's device, {place}, got {states.place}")


def _zero_past_documents(states: Tensor, layout: Layout) -> Tensor:
    """Zero the rows of ``[tokens, n]`` that lie past the last document, and their gradients, even if they are NaN."""
    if layout.bounds[-1] == states.shape[0]:
        return states
    return masked_fill(states, on_device(layout.positions[:, None] < 0, states.place), 0)


def _by_branch(projected: Tensor, heads: int) -> list[Tensor]:
    parts = projected.chunk(_BRANCHES, axis=1)
    return [rearrange(part, "tokens (heads dim) -> tokens heads dim", heads=heads) for part in parts]


def _batched(dtype: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query.unsqueeze(0).astype(dtype), key.unsqueeze(0).astype(dtype), value.unsqueeze(0).astype(dtype)


def _checked_heads(num_heads: Any, num_kv_heads: Any) -> tuple[int, int]:
    heads, kv_heads = check_int("num_heads", num_heads, minimum=1), check_int("num_kv_heads", num_kv_heads, minimum=1)
    if heads % kv_heads:
        raise ValueError(f"num_heads must be a multiple of num_kv_heads, got {heads} and {kv_heads}")
    return heads, kv_heads


def _checked_dims(hidden: int, heads: int, head_dim: Any, value_dim: Any) -> tuple[int, int]:
    if head_dim is None and hidden % heads:
        raise ValueError(f"hidden_size {hidden} is no multiple of num_heads {heads}, so head_dim must be given")
    dim = check_int("head_dim", hidden // heads if head_dim is None else head_dim, minimum=1, maximum=MAX_HEAD_DIM)
    return dim, dim if value_dim is None else check_int("value_dim", value_dim, minimum=1, maximum=MAX_HEAD_DIM)


def _checked_theta(rope_theta: Any, dim: int) -> float | None:
    if rope_theta is None:
        return None
    if check_float("rope_theta", rope_theta) < 1:
        raise ValueError(f"rope_theta must be at least 1, or None for no rotary embedding, got {rope_theta}")
    if dim % 2:
        raise ValueError(f"head_dim must be even for the rotary embedding, got {dim}; or pass rope_theta=None")
    return float(rope_theta)
