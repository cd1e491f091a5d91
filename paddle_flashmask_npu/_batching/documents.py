"""Finding the real tokens and the documents of a padded batch, and packing them into one row."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from .._core.checks import MAX_ROWS, MAX_TOKENS, check_int

IGNORED_LABEL = -100
MAX_ID = 2**31 - 1
POSITION_AXES = 3  # time, height and width, in vision-language models


@dataclass(frozen=True)
class Documents:
    """Where the real tokens of a ``[batch, length]`` array lie, and how they group into documents.

    The batch ``[[1, 2, 3, pad], [4, 5, pad, pad]]`` has ``indices`` 0 1 2 4 5 and ``bounds`` 0 3 5.
    """

    shape: tuple[int, ...]  # [batch, length]
    indices: np.ndarray  # int64 [tokens]: the real tokens' indices in the flattened batch, ascending
    bounds: np.ndarray  # int32 [documents + 1]: cumulative lengths. An empty row is an empty document.

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each document, as ``[documents]``."""
        return self.bounds[1:] - self.bounds[:-1]

    @property
    def max_length(self) -> int:
        return int(self.lengths.max())

    def pack(self, padded: np.ndarray) -> np.ndarray:
        """Return a copy of the real tokens' values: ``[tokens]`` from ``[batch, length]``."""
        return padded.reshape(-1).take(self.indices)

    def ends(self) -> np.ndarray:
        """Return int32 ``[tokens]``: where each token's document ends. Bounds 0 3 5 give 3 3 3 5 5."""
        return np.repeat(self.bounds[1:], self.lengths)

    def default_positions(self) -> np.ndarray:
        """Return int64 ``[tokens]``: positions that count from 0 in each document. Bounds 0 3 5 give 0 1 2 0 1."""
        positions = np.arange(len(self.indices), dtype=np.int64)
        positions -= np.repeat(self.bounds[:-1], self.lengths)
        return positions

    def split_at(self, starts: np.ndarray) -> "Documents":
        """Return the same tokens, with a document also starting at each of the packed tokens ``starts``."""
        new_starts = np.setdiff1d(starts, self.bounds)
        bounds = np.sort(np.concatenate([self.bounds, new_starts]))
        return replace(self, bounds=bounds.astype(np.int32))

    def split_at_changes(self, numbers: np.ndarray) -> "Documents":
        """Return the same tokens, with a document also starting wherever ``numbers`` (``[tokens]``) changes."""
        return self.split_at(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1)


def documents_from_mask(attention_mask: np.ndarray, shape: tuple[int, ...]) -> Documents:
    """Read a mask of ``shape``, ``[batch, length]``, in which 0 is padding and 1, 2, 3... number a row's documents."""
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
    """Make a document of each row of ``[batch, length]`` ids, and take every ``pad_token_id`` as padding.

    Tokens where ``known_real`` is True are kept whatever their id. Padding between real tokens gets a warning.
    """
    real = input_ids != pad_token_id
    if known_real is not None:
        real |= known_real
    rows = _rows_as_documents(real, f"input_ids holds only pad_token_id ({pad_token_id})")

    # A row has a gap if its first and last real tokens lie further apart in the batch than they do when packed.
    nonempty_rows = np.flatnonzero(rows.lengths)
    first_tokens = rows.bounds[nonempty_rows]
    last_tokens = rows.bounds[nonempty_rows + 1] - 1
    has_gap = rows.indices[last_tokens] - rows.indices[first_tokens] > last_tokens - first_tokens
    if has_gap.any():
        warnings.warn(
            f"Row {nonempty_rows[has_gap][0]} of input_ids has pad_token_id ({pad_token_id}) between real tokens, and "
            "it is dropped as padding. If it is a real token there, such as an end-of-turn mark, pass attention_mask.",
            stacklevel=4,
        )
    return rows


def pack_positions(documents: Documents, position_ids: np.ndarray | None) -> tuple[Documents, np.ndarray]:
    """Take the padding out of a batch's ``position_ids``, or make default ones if that is None.

    Returns the documents and the packed positions. Text positions become ``[1, tokens]``, and each 0 among them starts
    a new document. Vision-language positions become ``[3, 1, tokens]`` or ``[1, tokens, 3]``, and start none.
    """
    if position_ids is None:
        return documents, documents.default_positions()[None]
    by_row = positions_by_row(position_ids, documents.shape)
    if by_row.ndim == 2:
        positions = documents.pack(by_row)
        return documents.split_at(np.flatnonzero(positions == 0)), positions[None]
    if position_ids.shape == (POSITION_AXES, *documents.shape):
        return documents, position_ids.reshape(POSITION_AXES, 1, -1).take(documents.indices, axis=2)
    return documents, position_ids.reshape(1, -1, POSITION_AXES).take(documents.indices, axis=1)


def positions_by_row(position_ids: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Check the positions of a batch of ``shape``, ``[batch, length]``, and return a view with the batch axis first.

    Each row of the view is ``[length]``, ``[3, 1, length]`` or ``[1, length, 3]``.
    """
    length = shape[1]
    axes_first = (POSITION_AXES, *shape)
    axes_last = (*shape, POSITION_AXES)
    if position_ids.shape in (shape, (1, length), (length,)):
        return np.broadcast_to(position_ids, shape)
    if position_ids.shape == axes_first == axes_last:
        raise ValueError("position_ids of [3, 3, 3] could be [3, batch, length] or [batch, length, 3]; pad by a token")
    if position_ids.shape == axes_first:
        return position_ids.swapaxes(0, 1)[:, :, None]
    if position_ids.shape == axes_last:
        return position_ids[:, None]
    raise ValueError(
        f"position_ids must have shape {list(shape)}, {[1, length]}, {list(axes_first)} or {list(axes_last)} "
        f"to match input_ids, got {list(position_ids.shape)}"
    )


def token_axis(positions: np.ndarray) -> int:
    """Return the axis of the tokens in packed positions: ``[1, tokens]``, ``[3, 1, tokens]`` or ``[1, tokens, 3]``."""
    return 2 if positions.ndim == 3 and positions.shape[0] == POSITION_AXES else 1


def tail_positions(positions: np.ndarray, count: int) -> np.ndarray:
    """Return positions 0, 1, 2... for ``count`` tokens of padding, in the layout and dtype of packed ``positions``."""
    axis = token_axis(positions)
    shape = list(positions.shape)
    shape[axis] = count
    return np.indices(shape, positions.dtype)[axis]


def next_token_labels(labels: np.ndarray, last_tokens: np.ndarray) -> np.ndarray:
    """Shift packed ``[tokens]`` labels left by one. The ``last_tokens`` of the documents get no label.

    Labels 1 2 3 4 5 with the last tokens 2 and 4 give 2 3 -100 5 -100.
    """
    shifted = np.concatenate([labels[1:], labels[:1]])  # On a short sample, np.roll takes several times as long.
    shifted[last_tokens] = IGNORED_LABEL
    return shifted


def tail_size(name: str, multiple: int, tokens: int) -> int:
    """Return how much padding makes ``tokens`` a multiple of ``multiple``, which is the caller's argument ``name``."""
    size = -tokens % multiple
    if tokens + size > MAX_TOKENS:
        raise ValueError(
            f"{tokens} tokens, padded for {name}={multiple}, exceed the limit of {MAX_TOKENS} in one row; use fewer"
        )
    return size


def require_batch(name: str, shape: tuple[int, ...]) -> None:
    """Raise a ValueError unless ``shape`` is ``[batch, length]`` and within the size limits."""
    if len(shape) != 2:
        raise ValueError(f"{name} must have shape [batch, length], got {list(shape)}")
    batch, length = shape
    if length > MAX_TOKENS:
        raise ValueError(f"{name} has rows of {length} tokens, and the limit is {MAX_TOKENS}")
    if batch * length > MAX_ROWS:
        raise ValueError(f"{name} has shape {list(shape)}, and a padded batch holds at most {MAX_ROWS} tokens")


def require_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return ``values`` if it has ``shape``, which is that of the ids. Otherwise raise a ValueError."""
    if values.shape != shape:
        raise ValueError(f"{name} must have one value for each token, shape {list(shape)}, got {list(values.shape)}")
    return values


def check_token_id(name: str, value: object) -> int:
    """Return ``value`` if it is an integer that fits in int32. Otherwise raise an error that names it."""
    return check_int(name, value, minimum=-MAX_ID, maximum=MAX_ID)


def _rows_as_documents(real: np.ndarray, why_empty: str) -> Documents:
    """Make a document of the real tokens in each row of boolean ``[batch, length]``.

    ``why_empty`` is the cause that the error gives if no token is real.
    """
    tokens = np.count_nonzero(real)
    if not tokens:
        cause = why_empty if real.size else f"its shape is {list(real.shape)}"
        raise ValueError(f"The batch has no real token: {cause}. It needs at least one.")
    if tokens > MAX_TOKENS:
        raise ValueError(f"The batch has {tokens} real tokens, and the limit for one packed row is {MAX_TOKENS}")
    batch, length = real.shape
    indices = np.flatnonzero(real)
    row_starts = np.arange(batch + 1) * length
    return Documents(shape=real.shape, indices=indices, bounds=indices.searchsorted(row_starts).astype(np.int32))


def _refuse_interleaved(documents: Documents, numbers: np.ndarray) -> None:
    """Raise a ValueError if two documents of one row have the same number, as in 1 2 1. ``numbers`` is ``[tokens]``."""
    first_tokens = documents.bounds[:-1][documents.lengths > 0]
    rows = documents.indices[first_tokens] // documents.shape[1]
    rows_and_numbers = np.stack([rows, numbers[first_tokens].astype(np.int64)], axis=1)
    distinct, counts = np.unique(rows_and_numbers, axis=0, return_counts=True)
    if counts.max() > 1:
        row, number = distinct[counts.argmax()]
        raise ValueError(
            f"attention_mask numbers two separate runs of row {row} as document {number}; "
            "a document's tokens must lie together"
        )
