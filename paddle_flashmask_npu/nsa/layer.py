"""The NSA layer: three branches of attention over one query, joined by learned gates."""

import math
from typing import Any

import numpy as np
import paddle
from einops import rearrange
from numpy.typing import ArrayLike
from paddle import Tensor, nn

from .. import backends
from .._core.checks import MAX_HEAD_DIM, MAX_TOKENS, check_bool, check_float, check_int
from .._core.paddle_compat import DType, autocast_dtype, same_place
from .._core.rows import gather_rows
from .._core.slices import pad
from .._core.tensors import FLOAT_DTYPES, on_device, with_batch_axis, without_autocast
from .._core.untraced import untraced
from ..attention import flashmask_attention, varlen_attention
from ..backends.nsa_contract import Selection, key_ranges
from ..masks.varlen import checked_cu_seqlens
from .choice import choose_blocks
from .layout import BlockSizes, DocumentLayout, checked_sizes, document_layout
from .op import attend_selected
from .projections import Compressor, Projection, project
from .rotary import apply_rotary

# The key, value and gate projections hold the branches side by side, in this order.
_COMPRESSED = 0
_SELECTED = 1
_SLIDING = 2
_NUM_BRANCHES = 3


class NativeSparseAttention(nn.Layer):
    """This layer is causal self-attention over packed documents, after "Native Sparse Attention" (Yuan et al., 2025).

    Each query attends in three branches: to compressed tokens that summarise its document so far, to the blocks whose
    compressed tokens it weighed most, and to a sliding window. Each branch has its own keys and values, and a learned
    gate for each head. The default sizes are the paper's.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads. The query heads of one group share their choice of blocks.
        head_dim: The width of a query or key head. By default it is ``hidden_size // num_heads``.
        value_dim: The width of a value head. By default it is ``head_dim``.
        compress_size: How many tokens one compressed token stands for. It is at most ``block_size``.
        compress_stride: The distance between compressed tokens. It divides ``compress_size`` and ``block_size``.
        block_size: The number of tokens in a block that can be selected.
        block_count: How many blocks a query selects, including the initial and the local ones.
        initial_blocks: How many of a document's first blocks are always selected.
        local_blocks: How many blocks are always selected, counting back from the query's own.
        sliding_window: How many keys the sliding branch sees, the query's own included.
        rope_theta: The base of the rotary embedding, or None for none. Positions restart in each document.
        backend: The backend of all three branches, as in `nsa_selected_attention`.

    Raises:
        ValueError: If the sizes don't fit together.

    Example:
        >>> layer = fm.NativeSparseAttention(hidden_size=32, num_heads=4)
        >>> hidden_states = paddle.randn([100, 32])
        >>> list(layer(hidden_states, cu_seqlens=[0, 70, 100]).shape)
        [100, 32]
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
        self.hidden_size = check_int("hidden_size", hidden_size, minimum=1)
        self.num_heads, self.num_kv_heads = _checked_heads(num_heads, num_kv_heads)
        self.head_dim, self.value_dim = _checked_dims(self.hidden_size, self.num_heads, head_dim, value_dim)
        sizes = BlockSizes(
            compress_size=compress_size,
            compress_stride=compress_stride,
            block_size=block_size,
            block_count=block_count,
            initial_blocks=initial_blocks,
            local_blocks=local_blocks,
        )
        self._sizes = checked_sizes(sizes)
        self._window = check_int("sliding_window", sliding_window, minimum=1)
        self._theta = _checked_theta(rope_theta, self.head_dim)
        backends.check_name(backend)
        self._backend = backend

        kv_heads_of_all_branches = _NUM_BRANCHES * self.num_kv_heads
        self.q_proj = Projection(self.hidden_size, self.num_heads * self.head_dim, bias_attr=False)
        self.k_proj = Projection(self.hidden_size, kv_heads_of_all_branches * self.head_dim, bias_attr=False)
        self.v_proj = Projection(self.hidden_size, kv_heads_of_all_branches * self.value_dim, bias_attr=False)
        self.gate_proj = Projection(self.hidden_size, _NUM_BRANCHES * self.num_heads)
        self.o_proj = Projection(self.num_heads * self.value_dim, self.hidden_size, bias_attr=False)
        self.k_compressor = Compressor(self._sizes.compress_size, self.head_dim)
        self.v_compressor = Compressor(self._sizes.compress_size, self.value_dim)

    # No parameter is keyword-only, because Paddle's recompute refuses those.
    @untraced
    def forward(
        self, hidden_states: Tensor, cu_seqlens: Tensor | ArrayLike | None = None, return_topk_indices: bool = False
    ) -> Tensor | list[Tensor]:
        """Attend within each document.

        Args:
            hidden_states: ``[tokens, hidden_size]`` or ``[batch, length, hidden_size]``, in float32, bfloat16 or
                float16. The attention runs in that dtype, or in the one of ``paddle.amp.auto_cast``.
            cu_seqlens: ``[documents + 1]`` cumulative lengths from 0, counted through all rows of a batch. Tokens
                past the last of them get output 0, whatever they hold. By default each row is one document.
            return_topk_indices: Also return the chosen blocks, int32 ``[tokens, num_kv_heads, block_count]``. They
                are counted from the start of each document, and -1 is an unused slot.

        Returns:
            The output, in the shape of ``hidden_states``, or a list of it and the chosen blocks.

        Raises:
            ValueError: If ``hidden_states`` has the wrong shape or device, or ``cu_seqlens`` doesn't fit it.

        Example:
            Each token may choose two blocks of two tokens. Here those are always the first block and its own.

            >>> layer = fm.NativeSparseAttention(
            ...     8, 2, compress_size=2, compress_stride=2, block_size=2, block_count=2, local_blocks=1
            ... )
            >>> out, blocks = layer(paddle.randn([6, 8]), return_topk_indices=True)
            >>> np.sort(blocks.numpy()[:, 0]).tolist()
            [[-1, 0], [-1, 0], [0, 1], [0, 1], [0, 2], [0, 2]]
        """
        self._check_input(hidden_states)
        check_bool("return_topk_indices", return_topk_indices)
        tokens = math.prod(hidden_states.shape[:-1])
        if cu_seqlens is None:
            cu_seqlens = np.arange(0, tokens + 1, hidden_states.shape[-2])
        layout = document_layout(checked_cu_seqlens("cu_seqlens", cu_seqlens, tokens), tokens, self._sizes)
        out, block_indices = self._attend(hidden_states, layout, autocast_dtype() or hidden_states.dtype)
        # The backward pass reads the indices, so the caller gets a copy.
        return [out, block_indices.clone()] if return_topk_indices else out

    @without_autocast
    def _attend(self, hidden_states: Tensor, layout: DocumentLayout, dtype: DType) -> tuple[Tensor, Tensor]:
        """Return the layer's output and the chosen blocks. Products run in ``dtype``, and the rest in float32.

        Each branch takes a float32 query, key and value of ``[tokens, heads, dim]``. Only the query comes rotated.
        """
        states = hidden_states.astype("float32").reshape([-1, self.hidden_size])
        states = _zero_past_documents(states, layout)
        query = project(self.q_proj, states, dtype).reshape([-1, self.num_heads, self.head_dim])
        query = apply_rotary(query, layout.positions, self._theta)
        keys = _split_branches(project(self.k_proj, states, dtype), self.num_kv_heads)
        values = _split_branches(project(self.v_proj, states, dtype), self.num_kv_heads)
        gates = _split_branches(nn.functional.sigmoid(project(self.gate_proj, states, dtype)), self.num_heads)

        compressed, blocks = self._compressed_branch(query, keys[_COMPRESSED], values[_COMPRESSED], layout, dtype)
        selected = self._selected_branch(query, keys[_SELECTED], values[_SELECTED], blocks, layout, dtype)
        sliding = self._sliding_branch(query, keys[_SLIDING], values[_SLIDING], layout, dtype)

        gated = [gate * out.astype("float32") for gate, out in zip(gates, (compressed, selected, sliding), strict=True)]
        out = project(self.o_proj, paddle.add_n(gated).flatten(1), dtype)
        out = _zero_past_documents(out, layout)
        return out.reshape(hidden_states.shape).astype(dtype), blocks

    def _compressed_branch(
        self, query: Tensor, key: Tensor, value: Tensor, layout: DocumentLayout, dtype: DType
    ) -> tuple[Tensor, Tensor]:
        """Attend to the compressed tokens. Return the output, and the blocks that its attention weights choose."""
        sources = layout.compressed_sources
        compressed_key = self.k_compressor(key, sources, self._sizes.compress_stride, dtype)
        compressed_value = self.v_compressor(value, sources, self._sizes.compress_stride, dtype)
        # Rotating first would mix many angles in one compressed key. It takes the position of its last source.
        compressed_key = apply_rotary(compressed_key, layout.positions[sources[:, -1]], self._theta)

        q, k, v = _as_one_batch_row(query, compressed_key, compressed_value, dtype)
        out = flashmask_attention(q, k, v, layout.compressed_mask, backend=self._backend)
        block_indices = choose_blocks(q.detach()[0], k.detach()[0], layout, scale=self.head_dim**-0.5)
        return paddle.squeeze(out, 0), block_indices

    def _selected_branch(
        self, query: Tensor, key: Tensor, value: Tensor, block_indices: Tensor, layout: DocumentLayout, dtype: DType
    ) -> Tensor:
        """Attend causally to the tokens of each query's chosen blocks."""
        first_key, key_limit = key_ranges(layout.bounds, layout.bounds, query.shape[0], causal=True, align="top_left")
        selection = Selection(
            block_indices=block_indices,
            block_size=self._sizes.block_size,
            first_key=first_key,
            key_limit=key_limit,
            scale=self.head_dim**-0.5,
            query_bounds=layout.bounds,
            key_bounds=layout.bounds,
            all_slots_used=True,
        )
        q, k, v = _as_one_batch_row(query, apply_rotary(key, layout.positions, self._theta), value, dtype)
        out, _ = attend_selected(q, k, v, selection, self._backend)
        return out.squeeze(0)

    def _sliding_branch(
        self, query: Tensor, key: Tensor, value: Tensor, layout: DocumentLayout, dtype: DType
    ) -> Tensor:
        """Attend to the latest ``sliding_window`` tokens of each query's document."""
        return varlen_attention(
            query.astype(dtype),
            apply_rotary(key, layout.positions, self._theta).astype(dtype),
            value.astype(dtype),
            cu_seqlens_q=layout.bounds,
            cu_seqlens_k=layout.bounds,
            causal=True,
            window_size=self._window - 1,  # This counts the keys before the query's own.
            backend=self._backend,
        )

    def _check_input(self, states: Any) -> None:
        """Raise unless ``states`` is a float tensor on the layer's device, with the layer's width."""
        if not isinstance(states, Tensor) or states.dtype not in FLOAT_DTYPES:
            received = f"{type(states).__name__} of {getattr(states, 'dtype', 'no dtype')}"
            raise TypeError(f"hidden_states must be a paddle.Tensor of float32, bfloat16 or float16, got {received}")
        shape = list(states.shape)
        if len(shape) not in (2, 3) or shape[-1] != self.hidden_size or not 0 < math.prod(shape[:-1]) <= MAX_TOKENS:
            raise ValueError(
                f"hidden_states must be [tokens, {self.hidden_size}] or [batch, length, {self.hidden_size}], "
                f"with 1..{MAX_TOKENS} tokens in all, got {shape}"
            )
        place = self.q_proj.weight.place
        if not same_place(states.place, place):
            raise ValueError(f"hidden_states must be on the layer's device, {place}, got {states.place}")


def _zero_past_documents(states: Tensor, layout: DocumentLayout) -> Tensor:
    """Zero the rows of ``[tokens, n]`` that lie past the last document, and their gradients, even if they are NaN."""
    tokens = states.shape[0]
    in_documents = int(layout.bounds[-1])
    if in_documents == tokens:
        return states
    # Those rows are gathered from appended zeros. On Paddle 3.0, the gradient of `where` would let a NaN through.
    with_zeros = pad(states, 0, 2 * tokens - in_documents)
    rows = np.concatenate([np.arange(in_documents), np.arange(tokens, with_zeros.shape[0])])
    return gather_rows(with_zeros, on_device(rows, states.place))


def _split_branches(projected: Tensor, heads: int) -> list[Tensor]:
    """Split ``[tokens, 3 * heads * dim]`` into one ``[tokens, heads, dim]`` for each branch."""
    parts = projected.chunk(_NUM_BRANCHES, axis=1)
    return [rearrange(part, "tokens (heads dim) -> tokens heads dim", heads=heads) for part in parts]


def _as_one_batch_row(query: Tensor, key: Tensor, value: Tensor, dtype: DType) -> list[Tensor]:
    """Return each ``[tokens, heads, dim]`` as ``[1, tokens, heads, dim]`` in ``dtype``."""
    return [with_batch_axis(tensor).astype(dtype) for tensor in (query, key, value)]


def _checked_heads(num_heads: Any, num_kv_heads: Any) -> tuple[int, int]:
    """Return the numbers of query heads and of key heads, or raise unless the second divides the first."""
    heads = check_int("num_heads", num_heads, minimum=1)
    kv_heads = check_int("num_kv_heads", num_kv_heads, minimum=1)
    if heads % kv_heads:
        raise ValueError(f"num_heads must be a multiple of num_kv_heads, got {heads} and {kv_heads}")
    return heads, kv_heads


def _checked_dims(hidden_size: int, heads: int, head_dim: Any, value_dim: Any) -> tuple[int, int]:
    """Return the widths of a key head and of a value head, with their defaults filled in."""
    if head_dim is None:
        if hidden_size % heads:
            raise ValueError(
                f"hidden_size {hidden_size} is no multiple of num_heads {heads}, so head_dim must be given"
            )
        head_dim = hidden_size // heads
    head_dim = check_int("head_dim", head_dim, minimum=1, maximum=MAX_HEAD_DIM)
    if value_dim is None:
        return head_dim, head_dim
    return head_dim, check_int("value_dim", value_dim, minimum=1, maximum=MAX_HEAD_DIM)


def _checked_theta(rope_theta: Any, head_dim: int) -> float | None:
    """Return the rotary embedding's base, or None for no such embedding."""
    if rope_theta is None:
        return None
    if check_float("rope_theta", rope_theta) < 1:
        raise ValueError(f"rope_theta must be at least 1, or None for no rotary embedding, got {rope_theta}")
    if head_dim % 2:
        raise ValueError(f"head_dim must be even for the rotary embedding, got {head_dim}; or pass rope_theta=None")
    return float(rope_theta)
