"""Finding the real tokens and the documents of a padded batch, and packing them into one row. NumPy only."""

import warnings
from dataclasses import dataclass

import numpy as np

from .._core.checks import MAX_ROWS, MAX_TOKENS, check_int

IGNORED_LABEL = -100
MAX_ID = 2**31 - 1
POSITION_AXES = 3  # time, height and width, in vision-language models


@dataclass(frozen=True)
class Documents:
    """Where the real tokens of a ``[batch, length]`` array lie, and how they group into documents."""

    shape: tuple[int, ...]
    indices: np.ndarray  # int64 [tokens]: ascending places in the flattened batch
    bounds: np.ndarray  # int32 [documents + 1], counted in real tokens; an empty row is an empty document

    @property
    def longest(self) -> int:
        return int(np.diff(self.bounds).max())

    def pack(self, padded: np.ndarray) -> np.ndarray:
        """``[batch, length]`` to ``[tokens]``."""
        return padded.reshape(-1).take(self.indices)

    def ends(self) -> np.ndarray:
        """int32 ``[tokens]``: where each token's document ends."""
        return np.repeat(self.bounds[1:], np.diff(self.bounds))

    def counted_positions(self) -> np.ndarray:
        """int64 ``[tokens]``: each token's rank in its document."""
        positions = np.arange(len(self.indices), dtype=np.int64)
        positions -= np.repeat(self.bounds[:-1], np.diff(self.bounds))
        return positions

    def with_starts(self, starts: np.ndarray) -> "Documents":
        """The same tokens, with a document also beginning at each of ``starts``."""
        bounds = np.concatenate([self.bounds, np.setdiff1d(starts, self.bounds)])
        return Documents(self.shape, self.indices, np.sort(bounds).astype(np.int32))

    def split_at_changes(self, numbers: np.ndarray) -> "Documents":
        """Return the same tokens, with a document also starting wherever ``numbers`` (``[tokens]``) changes."""
        return self.with_starts(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1)


def documents_from_mask(attention_mask: np.ndarray, shape: tuple[int, ...]) -> Documents:
    """Read a mask in which 0 is padding, and 1, 2, 3... number the documents of a row."""
    if attention_mask.dtype.kind not in "biu":
        raise TypeError(f"attention_mask must be boolean or integer, got {attention_mask.dtype}; cast it to int32")
    require_shape("attention_mask", attention_mask, shape)
    rows = _rows_as_documents(attention_mask.astype(bool, copy=False), "attention_mask is 0 everywhere")
    if attention_mask.min() < 0:
        raise ValueError(f"attention_mask must hold 0 for padding and 1, 2, 3... elsewhere, got {attention_mask.min()}")
    if attention_mask.max() == 1:
        return rows
    numbers = rows.pack(attention_mask)
    documents = rows.split_at_changes(numbers)
    _refuse_interleaved(documents, numbers)
    return documents


def documents_from_pad_id(input_ids: np.ndarray, pad_token_id: int, known_real: np.ndarray | None = None) -> Documents:
    """Take every ``pad_token_id`` as padding, except where ``known_real`` is True. Warn where that is in doubt."""
    real = input_ids != pad_token_id
    if known_real is not None:
        real |= known_real
    rows = _rows_as_documents(real, f"input_ids holds only pad_token_id ({pad_token_id})")
    filled = np.flatnonzero(np.diff(rows.bounds))
    first, last = rows.bounds[filled], rows.bounds[filled + 1] - 1
    with_gaps = filled[rows.indices[last] - rows.indices[first] > last - first]
    if with_gaps.size:
        warnings.warn(
            f"Row {with_gaps[0]} of input_ids has pad_token_id ({pad_token_id}) between real tokens, and it is dropped "
            "as padding. If it is a real token there, such as an end-of-turn mark, pass attention_mask.",
            stacklevel=3,
        )
    return rows


def pack_positions(documents: Documents, position_ids: np.ndarray | None) -> tuple[Documents, np.ndarray]:
    """Pack positions to ``[1, T]``, ``[3, 1, T]`` or ``[1, T, 3]``. In the first form, each 0 starts a document."""
    if position_ids is None:
        return documents, documents.counted_positions()[None]
    by_row = positions_by_row(position_ids, documents.shape)
    if by_row.ndim == 2:
        positions = documents.pack(by_row)
        return documents.with_starts(np.flatnonzero(positions == 0)), positions[None]
    if position_ids.shape == (POSITION_AXES, *documents.shape):
        return documents, position_ids.reshape(POSITION_AXES, 1, -1).take(documents.indices, axis=2)
    return documents, position_ids.reshape(1, -1, POSITION_AXES).take(documents.indices, axis=1)


def positions_by_row(position_ids: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Check a batch's positions, and view each row's as ``[length]``, ``[3, 1, length]`` or ``[1, length, 3]``."""
    given, axes_first, axes_last = position_ids.shape, (POSITION_AXES, *shape), (*shape, POSITION_AXES)
    if given in (shape, (1, shape[1]), (shape[1],)):
        return np.broadcast_to(position_ids, shape)
    if given == axes_first == axes_last:
        raise ValueError("position_ids of [3, 3, 3] could be [3, batch, length] or [batch, length, 3]; pad by a token")
    if given == axes_first:
        return position_ids.swapaxes(0, 1)[:, :, None]
    if given == axes_last:
        return position_ids[:, None]
    raise ValueError(
        f"position_ids must have shape {list(shape)}, {[1, shape[1]]}, {list(axes_first)} or {list(axes_last)} "
        f"to match input_ids, got {list(given)}"
    )


def token_axis(positions: np.ndarray) -> int:
    """The axis along which packed positions run."""
    return 2 if positions.ndim == 3 and positions.shape[0] == POSITION_AXES else 1


def tail_positions(positions: np.ndarray, count: int) -> np.ndarray:
    """0, 1, 2... for ``count`` tokens of padding, in the form and dtype of the packed ``positions``."""
    axis = token_axis(positions)
    shape = [count if index == axis else size for index, size in enumerate(positions.shape)]
    return np.indices(shape, positions.dtype)[axis]


def next_token_labels(labels: np.ndarray, last_tokens: np.ndarray) -> np.ndarray:
    """Shift packed ``[tokens]`` labels left by one. A document's last token has no label."""
    shifted = np.roll(labels, -1)
    shifted[last_tokens] = IGNORED_LABEL
    return shifted


def tail_size(name: str, multiple: int, tokens: int) -> int:
    """How many tokens of padding bring ``tokens`` to a multiple."""
    size = -tokens % multiple
    if tokens + size > MAX_TOKENS:
        raise ValueError(
            f"{tokens} tokens, padded for {name}={multiple}, exceed the limit of {MAX_TOKENS} in one row; use fewer"
        )
    return size


def require_batch(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} must have shape [batch, length], got {list(shape)}")
    if shape[1] > MAX_TOKENS:
        raise ValueError(f"{name} has rows of {shape[1]} tokens, and the limit is {MAX_TOKENS}")
    if shape[0] * shape[1] > MAX_ROWS:
        raise ValueError(f"{name} has shape {list(shape)}, and a padded batch holds at most {MAX_ROWS} tokens")


def require_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape != shape:
        raise ValueError(f"{name} must have one value for each token, shape {list(shape)}, got {list(values.shape)}")
    return values


def token_id(name: str, value: object) -> int:
    return check_int(name, value, minimum=-MAX_ID, maximum=MAX_ID)


def _rows_as_documents(real: np.ndarray, why_empty: str) -> Documents:
    tokens = np.count_nonzero(real)
    if not tokens:
        cause = why_empty if real.size else f"its shape is {list(real.shape)}"
        raise ValueError(f"The batch has no real token: {cause}. It needs at least one.")
    if tokens > MAX_TOKENS:
        raise ValueError(f"The batch has {tokens} real tokens, and the limit for one packed row is {MAX_TOKENS}")
    indices = np.flatnonzero(real)
    batch, length = real.shape
    return Documents(real.shape, indices, indices.searchsorted(np.arange(batch + 1) * length).astype(np.int32))


def _refuse_interleaved(documents: Documents, numbers: np.ndarray) -> None:
    starts = documents.bounds[:-1][np.diff(documents.bounds) > 0]
    row_and_number = np.stack([documents.indices[starts] // documents.shape[1], numbers[starts].astype(np.int64)], 1)
    distinct, counts = np.unique(row_and_number, axis=0, return_counts=True)
    if counts.max() > 1:
        row, number = distinct[counts.argmax()]
        raise ValueError(
            f"attention_mask numbers two separate runs of row {row} as document {number}; "
            "a document's tokens must lie together"
        )
