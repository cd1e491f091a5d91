"""Removing padding from a batch, and putting it back.

Argument order, result keys and values follow the functions of the same names in PaddleNLP's ``bert_padding``.
"""

import numpy as np
import paddle
from einops import rearrange
from numpy.typing import ArrayLike

from ._batching.documents import (
    IGNORED_LABEL,
    POSITION_AXES,
    check_token_id,
    documents_from_mask,
    documents_from_pad_id,
    next_token_labels,
    pack_positions,
    require_batch,
    require_shape,
    tail_positions,
    tail_size,
    token_axis,
)
from ._core.checks import MAX_ROWS, MAX_TOKENS, check_bool, check_int, host_array, integer_list
from ._core.host_memory import host_tensor, integers, require_tensor, tensor_beside
from ._core.untraced import untraced
from .pylayers import index_first_axis, index_put_first_axis

__all__ = [
    "cu_seqlens_from_position_ids",
    "pad_input",
    "prepare_flashmask_inputs",
    "sequence_parallel_pad_inputs",
    "unpad_input",
]


@untraced
def unpad_input(
    hidden_states: paddle.Tensor, attention_mask: ArrayLike
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor, int]:
    """Keep only the real tokens of a padded batch. Gradients flow through them.

    Args:
        hidden_states: A tensor of shape ``[batch, length, ...]``, in any dtype.
        attention_mask: Booleans or integers ``[batch, length]``. 0 is padding, and 1, 2, 3... number a row's documents.

    Returns:
        Four values: the real tokens ``[tokens, ...]``, their int64 indices ``[tokens]`` in the flattened batch, the
        int32 cumulative lengths ``[documents + 1]``, and the longest length. An empty row is a document of length 0.

    Raises:
        ValueError: If the shapes disagree, no token is real, or a document's tokens don't lie together.

    Example:
        >>> states = paddle.to_tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        >>> tokens, indices, cu_seqlens, max_seqlen = fm.unpad_input(states, [[1, 1, 0], [1, 0, 0]])
        >>> tokens.tolist(), indices.tolist(), cu_seqlens.tolist(), max_seqlen
        ([1.0, 2.0, 4.0], [0, 1, 3], [0, 2, 3], 2)
    """
    require_tensor("hidden_states", hidden_states, min_axes=2)
    shape = tuple(hidden_states.shape[:2])
    require_batch("hidden_states", shape)
    documents = documents_from_mask(host_array("attention_mask", attention_mask), shape)
    tokens = index_first_axis(rearrange(hidden_states, "b s ... -> (b s) ..."), documents.indices)
    indices = tensor_beside(tokens, documents.indices)
    cu_seqlens = tensor_beside(tokens, documents.bounds)
    return tokens, indices, cu_seqlens, documents.max_length


@untraced
def pad_input(hidden_states: paddle.Tensor, indices: ArrayLike, batch: int, seqlen: int) -> paddle.Tensor:
    """Put packed tokens back into a padded batch. This undoes `unpad_input`.

    Args:
        hidden_states: A tensor of shape ``[tokens, ...]``, in any dtype. Further rows, such as a sequence-parallel
            tail, are left out.
        indices: Integers ``[tokens]``, from `unpad_input` or `prepare_flashmask_inputs`.
        batch: The number of rows in the padded batch.
        seqlen: The length of each row.

    Returns:
        A tensor of shape ``[batch, seqlen, ...]``, with zeros as padding.

    Raises:
        ValueError: If an index is repeated or lies outside the batch, or if there are fewer tokens than indices.

    Example:
        >>> fm.pad_input(paddle.to_tensor([1.0, 2.0, 4.0]), [0, 1, 3], batch=2, seqlen=3).tolist()
        [[1.0, 2.0, 0.0], [4.0, 0.0, 0.0]]
    """
    require_tensor("hidden_states", hidden_states, min_axes=1)
    seqlen = check_int("seqlen", seqlen, minimum=1, maximum=MAX_TOKENS)
    batch = check_int("batch", batch, minimum=1, maximum=MAX_ROWS // seqlen)
    rows = integer_list("indices", indices, maximum=batch * seqlen - 1)
    if hidden_states.shape[0] < len(rows):
        raise ValueError(
            f"hidden_states must be [tokens, ...] with a row for each of the {len(rows)} indices, got shape "
            f"{list(hidden_states.shape)}; squeeze a leading batch axis of 1"
        )
    if hidden_states.shape[0] > len(rows):
        hidden_states = hidden_states[: len(rows)]
    flat_batch = index_put_first_axis(hidden_states, rows, batch * seqlen)
    return rearrange(flat_batch, "(b s) ... -> b s ...", b=batch)


@untraced
def sequence_parallel_pad_inputs(
    input_ids_rmpad: ArrayLike, position_ids_rmpad: ArrayLike | None = None, sp_size: int = 1, pad_value: int = 0
) -> tuple[paddle.Tensor, paddle.Tensor | None, int]:
    """Append a tail of padding, so that the tokens divide evenly among ``sp_size`` ranks.

    Args:
        input_ids_rmpad: The packed ids, ``[rows, tokens]``. There must be one row if positions are given.
        position_ids_rmpad: Integers ``[1, tokens]``, ``[3, 1, tokens]`` or ``[1, tokens, 3]``, or None.
        sp_size: The number of ranks. With 1 or less, nothing is appended.
        pad_value: The id that fills the tail. The tail's positions count from 0.

    Returns:
        Three values: the ids with their tail, the positions with theirs (or None), and the length of the tail.

    Raises:
        ValueError: If the shapes of the ids and the positions disagree.

    Example:
        >>> ids, positions, pad_size = fm.sequence_parallel_pad_inputs([[7, 8]], [[0, 1]], sp_size=4)
        >>> ids.tolist(), positions.tolist(), pad_size
        ([[7, 8, 0, 0]], [[0, 1, 0, 1]], 2)
    """
    ids = _as_tensor("input_ids_rmpad", input_ids_rmpad)
    require_batch("input_ids_rmpad", tuple(ids.shape))
    rows, tokens = ids.shape
    positions = None
    if position_ids_rmpad is not None:
        positions = _as_tensor("position_ids_rmpad", position_ids_rmpad)
        _require_packed_positions(list(positions.shape), list(ids.shape))
    pad_value = check_token_id("pad_value", pad_value)
    pad_size = tail_size("sp_size", _rank_count(sp_size), tokens)
    if not pad_size:
        return ids, positions, pad_size

    ids = _append_on_device(ids, np.full((rows, pad_size), pad_value), axis=1)
    if positions is not None:
        # An array with the positions' shape and no memory, so that the positions stay on their device.
        layout = np.broadcast_to(np.int64(0), positions.shape)
        positions = _append_on_device(positions, tail_positions(layout, pad_size), axis=token_axis(layout))
    return ids, positions, pad_size


@untraced
def prepare_flashmask_inputs(
    input_ids: ArrayLike,
    position_ids: ArrayLike | None = None,
    pad_token_id: int | None = 0,
    sequence_parallel: bool = False,
    sp_size: int = 8,
    *,
    attention_mask: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    return_lengths: bool = False,
) -> dict[str, paddle.Tensor | int | list[int]]:
    """Pack a padded batch into one row of ``T`` tokens, with the indices that keep its documents apart.

    Args:
        input_ids: Integers ``[batch, length]``. This and the other arrays may be tensors, NumPy arrays or lists.
        position_ids: Integers ``[batch or 1, length]``, where a 0 at a real token starts a document. Vision-language
            positions are ``[3, batch, length]`` or ``[batch, length, 3]``. By default each document counts from 0.
        pad_token_id: The id that marks padding when there is no ``attention_mask``. It also fills the tail.
        sequence_parallel: Whether to append a tail of padding that makes ``T`` a multiple of ``sp_size``.
        sp_size: The number of sequence-parallel ranks.
        attention_mask: Booleans or integers ``[batch, length]``. 0 is padding, and 1, 2, 3... number a row's documents.
        labels: Integers ``[batch, length]``, aligned with ``input_ids``.
        return_lengths: Whether to add the documents' lengths to the result.

    Returns:
        A dictionary, whose tensors are on the device of ``input_ids``. ``input_ids``, ``position_ids``,
        ``input_ids_rmpad_rolled`` and int32 ``attn_mask_startend_row_indices`` are each ``[1, T]``. ``indices`` and
        ``raw_input_shape`` are for `pad_input`, and ``pad_size`` is the length of the tail. With ``labels``, it also
        has ``shift_labels``, the ``[1, T]`` next-token labels. With ``return_lengths``, it also has ``cu_seqlens``
        (int32, on the CPU) and ``max_seqlen``.

    Raises:
        ValueError: If the shapes disagree, or no token is real.

    Example:
        >>> batch = fm.prepare_flashmask_inputs([[1, 2, 3, 0], [4, 5, 0, 0]])
        >>> batch["input_ids"].tolist(), batch["position_ids"].tolist()
        ([[1, 2, 3, 4, 5]], [[0, 1, 2, 0, 1]])
        >>> batch["attn_mask_startend_row_indices"].tolist()
        [[3, 3, 3, 5, 5]]
    """
    padded_ids = integers("input_ids", input_ids)
    require_batch("input_ids", padded_ids.shape)
    if pad_token_id is None and attention_mask is not None:
        pad_token_id = 0  # Many tokenizers have no pad id, and with a mask it only fills a tail that nobody sees.
    pad_token_id = check_token_id("pad_token_id", pad_token_id)
    ranks = _rank_count(sp_size) if check_bool("sequence_parallel", sequence_parallel) else 1

    if attention_mask is None:
        documents = documents_from_pad_id(padded_ids, pad_token_id)
    else:
        documents = documents_from_mask(host_array("attention_mask", attention_mask), padded_ids.shape)
    pad_size = tail_size("sp_size", ranks, len(documents.indices))
    padded_positions = None if position_ids is None else integers("position_ids", position_ids)
    documents, positions = pack_positions(documents, padded_positions)
    ids = documents.pack(padded_ids)

    def row_with_tail(*parts: np.ndarray, fill: int) -> paddle.Tensor:
        """Join flat arrays, and a tail that holds ``fill``, into a ``[1, T]`` tensor on the device of the ids."""
        tail = np.full(pad_size, fill, parts[0].dtype)
        rows = [part[None] for part in [*parts, tail]]
        return tensor_beside(input_ids, *rows, axis=1)

    positions_of_tail = tail_positions(positions, pad_size)
    result = {
        "input_ids": row_with_tail(ids, fill=pad_token_id),
        "position_ids": tensor_beside(input_ids, positions, positions_of_tail, axis=token_axis(positions)),
        "input_ids_rmpad_rolled": row_with_tail(ids[1:], ids[:1], fill=IGNORED_LABEL),
        "attn_mask_startend_row_indices": row_with_tail(documents.ends(), fill=0),
        "pad_size": pad_size,
        "indices": tensor_beside(input_ids, documents.indices),
        "raw_input_shape": list(padded_ids.shape),
    }
    if labels is not None:
        padded_labels = require_shape("labels", integers("labels", labels), padded_ids.shape)
        shifted = next_token_labels(documents.pack(padded_labels), last_tokens=documents.bounds[1:] - 1)
        result["shift_labels"] = row_with_tail(shifted, fill=IGNORED_LABEL)
    if check_bool("return_lengths", return_lengths):
        result["cu_seqlens"] = host_tensor(documents.bounds)
        result["max_seqlen"] = documents.max_length
    return result


@untraced
def cu_seqlens_from_position_ids(position_ids: ArrayLike) -> tuple[paddle.Tensor, int]:
    """Find the documents in packed positions. A document starts at each 0, and at the start of each row.

    Args:
        position_ids: Integers ``[length]`` or ``[batch, length]``, as a tensor, an array or lists.

    Returns:
        Two values: the int32 cumulative lengths ``[documents + 1]`` over the flattened batch, as a CPU tensor, and the
        longest length.

    Raises:
        ValueError: If the positions are empty, or have three axes as vision-language positions do.

    Example:
        >>> cu_seqlens, max_seqlen = fm.cu_seqlens_from_position_ids([5, 6, 0, 1, 2])
        >>> cu_seqlens.tolist(), max_seqlen
        ([0, 2, 5], 3)
    """
    positions = integers("position_ids", position_ids)
    if positions.ndim not in (1, 2) or not 1 <= positions.size <= MAX_TOKENS:
        raise ValueError(
            f"position_ids must be [length] or [batch, length], with 1 to {MAX_TOKENS} tokens, got shape "
            f"{list(positions.shape)}; vision-language positions do not mark documents"
        )
    is_start = positions == 0
    is_start[..., 0] = True
    bounds = np.append(np.flatnonzero(is_start), positions.size).astype(np.int32)
    return host_tensor(bounds), int(np.diff(bounds).max())


def _rank_count(sp_size: int) -> int:
    """Return ``sp_size`` as a count of at least 1. PaddleNLP passes its tensor-parallel degree, -1 when unset."""
    return max(1, check_int("sp_size", sp_size, minimum=-1, maximum=MAX_TOKENS))


def _as_tensor(name: str, value: ArrayLike) -> paddle.Tensor:
    """Return a tensor as it is, and turn an array or lists of integers into one."""
    return value if isinstance(value, paddle.Tensor) else paddle.to_tensor(integers(name, value))


def _append_on_device(tensor: paddle.Tensor, tail: np.ndarray, axis: int) -> paddle.Tensor:
    """Return ``tensor`` followed by the host array ``tail``, in the tensor's dtype and on its device."""
    return paddle.concat([tensor, tensor_beside(tensor, tail).cast(tensor.dtype)], axis)


def _require_packed_positions(positions_shape: list[int], ids_shape: list[int]) -> None:
    """Raise a ValueError unless the ids are one row, and the positions have one of the three layouts for that row."""
    layouts = (ids_shape, [POSITION_AXES, *ids_shape], [*ids_shape, POSITION_AXES])
    if ids_shape[0] != 1 or positions_shape not in layouts:
        raise ValueError(
            "position_ids_rmpad must be [1, tokens], [3, 1, tokens] or [1, tokens, 3] beside input_ids_rmpad of "
            f"[1, tokens], got {positions_shape} and {ids_shape}"
        )
