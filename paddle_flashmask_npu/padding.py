"""Removing padding from a batch, and putting it back.

Argument order, result keys and values follow the functions of the same names in PaddleNLP's ``bert_padding``.
"""

from typing import Any

import numpy as np
import paddle
from einops import rearrange

from ._batching.documents import (
    IGNORED_LABEL,
    POSITION_AXES,
    documents_from_mask,
    documents_from_pad_id,
    next_token_labels,
    pack_positions,
    require_batch,
    require_shape,
    tail_positions,
    tail_size,
    token_axis,
    token_id,
)
from ._core.checks import MAX_ROWS, MAX_TOKENS, check_bool, check_int, host_array, integer_list
from ._core.host_memory import host_tensor, integers, require_tensor, tensor_beside
from .pylayers import index_first_axis, index_put_first_axis

__all__ = [
    "cu_seqlens_from_position_ids",
    "pad_input",
    "prepare_flashmask_inputs",
    "sequence_parallel_pad_inputs",
    "unpad_input",
]


def unpad_input(
    hidden_states: paddle.Tensor, attention_mask: Any
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor, int]:
    """Keep only the real tokens of a padded batch.

    Args:
        hidden_states: ``[batch, length, ...]``, any dtype.
        attention_mask: boolean or integer ``[batch, length]``. 0 is padding; 1, 2, 3... number a row's documents.

    Returns:
        The tokens ``[tokens, ...]``, their int64 places ``[tokens]`` in the flattened batch, the int32 cumulative
        lengths ``[documents + 1]``, and the longest length. An empty row counts as a document of length 0.
    """
    require_tensor("hidden_states", hidden_states, min_axes=2)
    shape = tuple(hidden_states.shape[:2])
    require_batch("hidden_states", shape)
    documents = documents_from_mask(host_array("attention_mask", attention_mask), shape)
    tokens = index_first_axis(rearrange(hidden_states, "b s ... -> (b s) ..."), documents.indices)
    return tokens, tensor_beside(tokens, documents.indices), tensor_beside(tokens, documents.bounds), documents.longest


def pad_input(hidden_states: paddle.Tensor, indices: Any, batch: int, seqlen: int) -> paddle.Tensor:
    """Undo `unpad_input`.

    Args:
        hidden_states: ``[tokens, ...]``, any dtype. Further rows, such as a sequence-parallel tail, are left out.
        indices: integers ``[tokens]``, from `unpad_input` or `prepare_flashmask_inputs`.
        batch, seqlen: the padded shape.

    Returns:
        ``[batch, seqlen, ...]``, with zeros as padding.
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
    tokens = hidden_states if hidden_states.shape[0] == len(rows) else hidden_states[: len(rows)]
    return rearrange(index_put_first_axis(tokens, rows, batch * seqlen), "(b s) ... -> b s ...", b=batch)


def sequence_parallel_pad_inputs(
    input_ids_rmpad: Any, position_ids_rmpad: Any = None, sp_size: int = 1, pad_value: int = 0
) -> tuple[paddle.Tensor, paddle.Tensor | None, int]:
    """Append a tail, so that the tokens divide evenly among ``sp_size`` ranks.

    Args:
        input_ids_rmpad: ``[rows, tokens]``; one row if there are positions.
        position_ids_rmpad: integers ``[1, tokens]``, ``[3, 1, tokens]`` or ``[1, tokens, 3]``, or None.
        sp_size: the number of ranks. 1 or less appends nothing.
        pad_value: the id of the tail. Its positions count from 0.

    Returns:
        The ids, the positions and the length of the tail.
    """
    ids = _as_tensor("input_ids_rmpad", input_ids_rmpad)
    require_batch("input_ids_rmpad", tuple(ids.shape))
    positions = None if position_ids_rmpad is None else _as_tensor("position_ids_rmpad", position_ids_rmpad)
    if positions is not None:
        _require_packed_positions(list(positions.shape), list(ids.shape))
    pad_value = token_id("pad_value", pad_value)
    pad_size = tail_size("sp_size", _rank_count(sp_size), ids.shape[1])
    if pad_size:
        ids = _append_on_device(ids, np.full((ids.shape[0], pad_size), pad_value), axis=1)
        if positions is not None:
            form = np.broadcast_to(np.int64(0), positions.shape)
            positions = _append_on_device(positions, tail_positions(form, pad_size), token_axis(form))
    return ids, positions, pad_size


def prepare_flashmask_inputs(
    input_ids: Any,
    position_ids: Any = None,
    pad_token_id: int | None = 0,
    sequence_parallel: bool = False,
    sp_size: int = 8,
    *,
    attention_mask: Any = None,
    labels: Any = None,
    return_lengths: bool = False,
) -> dict[str, Any]:
    """Pack a padded batch into one row of ``T`` tokens, with the indices that keep its documents apart.

    Args:
        input_ids: integers ``[batch, length]``; a tensor, an array or lists, as are the others.
        position_ids: ``[batch or 1, length]``, where a 0 at a real token starts a document; or vision-language
            positions, ``[3, batch, length]`` or ``[batch, length, 3]``. By default each document counts from 0.
        pad_token_id: marks padding when there is no ``attention_mask``, and fills the tail.
        sequence_parallel, sp_size: append a tail that makes ``T`` a multiple of ``sp_size``.
        attention_mask: ``[batch, length]``. 0 is padding; 1, 2, 3... number a row's documents.
        labels: ``[batch, length]``, aligned with ``input_ids``. Adds ``shift_labels`` to the result.
        return_lengths: adds ``cu_seqlens`` (int32, on the host) and ``max_seqlen``.

    Returns:
        ``input_ids``, ``position_ids``, ``input_ids_rmpad_rolled`` and int32 ``attn_mask_startend_row_indices``, each
        ``[1, T]``; ``indices`` for `pad_input`; ``pad_size`` and ``raw_input_shape``. Tensors are on the device of
        ``input_ids``.
    """
    padded_ids = integers("input_ids", input_ids)
    require_batch("input_ids", padded_ids.shape)
    # Many tokenizers have no pad id, and with a mask it would only fill a tail that nobody sees.
    pad_token_id = token_id("pad_token_id", 0 if pad_token_id is None and attention_mask is not None else pad_token_id)
    ranks = _rank_count(sp_size) if check_bool("sequence_parallel", sequence_parallel) else 1
    if attention_mask is None:
        documents = documents_from_pad_id(padded_ids, pad_token_id)
    else:
        documents = documents_from_mask(host_array("attention_mask", attention_mask), padded_ids.shape)
    pad_size = tail_size("sp_size", ranks, len(documents.indices))

    def row(*parts: np.ndarray, fill: int) -> paddle.Tensor:
        tail = np.full(pad_size, fill, parts[0].dtype)
        return tensor_beside(input_ids, *(part[None] for part in (*parts, tail)), axis=1)

    given = None if position_ids is None else integers("position_ids", position_ids)
    documents, positions = pack_positions(documents, given)
    ids, tail = documents.pack(padded_ids), tail_positions(positions, pad_size)
    result = {
        "input_ids": row(ids, fill=pad_token_id),
        "position_ids": tensor_beside(input_ids, positions, tail, axis=token_axis(positions)),
        "input_ids_rmpad_rolled": row(ids[1:], ids[:1], fill=IGNORED_LABEL),
        "attn_mask_startend_row_indices": row(documents.ends(), fill=0),
        "pad_size": pad_size,
        "indices": tensor_beside(input_ids, documents.indices),
        "raw_input_shape": list(padded_ids.shape),
    }
    if labels is not None:
        aligned = documents.pack(require_shape("labels", integers("labels", labels), padded_ids.shape))
        result["shift_labels"] = row(next_token_labels(aligned, documents.bounds[1:] - 1), fill=IGNORED_LABEL)
    if check_bool("return_lengths", return_lengths):
        result["cu_seqlens"] = host_tensor(documents.bounds)
        result["max_seqlen"] = documents.longest
    return result


def cu_seqlens_from_position_ids(position_ids: Any) -> tuple[paddle.Tensor, int]:
    """Find the documents of packed positions. One starts at each 0, and at the start of each row.

    Args:
        position_ids: integers ``[length]`` or ``[batch, length]``; a tensor, an array or lists.

    Returns:
        int32 cumulative lengths ``[documents + 1]`` over the flattened batch, as a CPU tensor, and the longest length.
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
    # PaddleNLP passes its tensor-parallel degree, which is -1 when unset.
    return max(1, check_int("sp_size", sp_size, minimum=-1, maximum=MAX_TOKENS))


def _as_tensor(name: str, value: Any) -> paddle.Tensor:
    return value if isinstance(value, paddle.Tensor) else paddle.to_tensor(integers(name, value))


def _append_on_device(tensor: paddle.Tensor, tail: np.ndarray, axis: int) -> paddle.Tensor:
    return paddle.concat([tensor, tensor_beside(tensor, tail).cast(tensor.dtype)], axis)


def _require_packed_positions(positions: list[int], ids: list[int]) -> None:
    if ids[0] != 1 or positions not in (ids, [POSITION_AXES, *ids], [*ids, POSITION_AXES]):
        raise ValueError(
            "position_ids_rmpad must be [1, tokens], [3, 1, tokens] or [1, tokens, 3] beside input_ids_rmpad of "
            f"[1, tokens], got {positions} and {ids}"
        )
