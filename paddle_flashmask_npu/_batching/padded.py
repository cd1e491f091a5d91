"""Taking a padded batch apart into samples."""

from collections.abc import Container
from typing import Any

import numpy as np

from .._core.checks import host_array, integer_array
from .documents import IGNORED_LABEL, documents_from_pad_id, positions_by_row, require_batch, require_shape
from .fields import (
    CUMULATIVE_MARKS,
    DOCUMENT_MARKS,
    DOCUMENT_NUMBERS,
    KNOWN_FIELDS,
    LABELS,
    LENGTH_MARKS,
    LOSS_MASKS,
    MEDIA_FIELDS,
    NUMBER_MARKS,
    Fields,
    document_numbers,
    nested_shape,
    read_loss_mask,
)


def split_padded_batch(batch: Fields, pad_token_id: int, value_names: Container[str]) -> list[Fields]:
    """Return the rows of a batch of ``[batch, length]`` fields as samples, each with an ``attention_mask``.

    The samples leave out the image fields, which belong to the batch as a whole. ``value_names`` are the user's own
    per-token fields, which must have a row for each sample.
    """
    if "input_ids" not in batch:
        raise ValueError(f"A padded batch needs input_ids, got {list(batch)}. Put a single sample in a list.")
    ids = integer_array("input_ids", batch["input_ids"])
    require_batch("input_ids", ids.shape)

    by_row: dict[str, Any] = {}
    flat_marks = {}
    for name, value in batch.items():
        shape = nested_shape(value)
        if name in LENGTH_MARKS or name in CUMULATIVE_MARKS:
            # One flat list runs through all the rows. Otherwise each row has a list, of its own length.
            if len(shape) < 2:
                flat_marks[name] = value
            else:
                by_row[name] = value
        elif name == "position_ids":
            by_row[name] = positions_by_row(integer_array(name, value), ids.shape)
        elif name in NUMBER_MARKS or (name not in KNOWN_FIELDS and name not in value_names):
            if shape[:1] == ids.shape[:1] and len(shape) > 1:
                by_row[name] = value
        elif name not in (*MEDIA_FIELDS, "prompt_ids", "answer_ids"):
            by_row[name] = host_array(name, value)
    for name, value in by_row.items():
        if nested_shape(value)[:1] != ids.shape[:1]:
            raise ValueError(
                f"{name} must have the {len(ids)} rows of input_ids, got shape {list(nested_shape(value))}"
            )

    if "attention_mask" not in by_row:
        marks_documents = bool(flat_marks) or not by_row.keys().isdisjoint(DOCUMENT_MARKS)
        documents = documents_from_pad_id(ids, pad_token_id, _known_real(by_row, pad_token_id, marks_documents))
        by_row["attention_mask"] = np.zeros(ids.shape, bool)
        by_row["attention_mask"].flat[documents.indices] = True
    if flat_marks:
        by_row[DOCUMENT_NUMBERS] = _numbers_by_row(flat_marks, by_row)
    return [{name: value[row] for name, value in by_row.items()} for row in range(len(ids))]


def _known_real(batch: Fields, pad_token_id: int, marks_documents: bool) -> np.ndarray:
    """Return boolean ``[batch, length]``: the tokens that other fields show to be real, even if they are the pad id.

    Many models end a turn with their pad id. It is real where the loss masks train on it, where labels that
    choose among the tokens keep it, and where the positions count it. A batch that marks its own documents has no
    padding between a row's tokens, and none that has a label.
    """
    ids = batch["input_ids"]
    not_pad = ids != pad_token_id
    masks = [read_loss_mask(name, batch[name], ids.shape) for name in LOSS_MASKS if name in batch]
    labelled = [require_shape(name, batch[name], ids.shape) != IGNORED_LABEL for name in LABELS if name in batch]
    trained = np.logical_and.reduce([np.ones(ids.shape, bool), *masks, *labelled])

    real = not_pad | trained if masks or (labelled and marks_documents) else not_pad
    if "labels" in batch and "position_ids" not in batch and not trained.all():
        real = real | _labelled_pad_ids(batch["labels"], ids, not_pad, trained)
    if marks_documents:
        real = _from_first(real) & _up_to_last(real)
    if "position_ids" in batch and batch["position_ids"].ndim == 2:
        real = real | _counted_tokens(batch["position_ids"], not_pad, trained)
    return real


def _labelled_pad_ids(labels: np.ndarray, ids: np.ndarray, not_pad: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return the pad ids that are their own labels and that end a turn. Every array is ``[batch, length]``.

    Such a token follows an id that is not the pad id. With a pad id of 2::

        input_ids     7  2  8  2     2
        labels     -100  2  8  2  -100
        result        0  1  0  1     0
    """
    follows_token = np.zeros_like(not_pad)
    follows_token[:, 1:] = not_pad[:, :-1]
    return ~not_pad & follows_token & trained & (labels == ids)


def _counted_tokens(positions: np.ndarray, not_pad: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return the tokens that the positions count as part of a document. Every array is ``[batch, length]``.

    A token belongs to a document if its position counts on, by ones, to or from an id that is not the pad id. With a
    pad id of 2::

        input_ids  7  2  8  2  9  2  2  2
        positions  0  1  2  3  0  1  0  0
        result     1  1  1  1  1  1  0  0

    Positions often count on through the padding too, so the two ends of a row need more evidence.
    """
    starts_count = np.ones(positions.shape, bool)
    starts_count[:, 1:] = (np.diff(positions) != 1) | (positions[:, 1:] == 0)
    count_numbers = starts_count.cumsum().reshape(positions.shape)
    counted = np.isin(count_numbers, count_numbers[not_pad])
    only_number_columns = not starts_count[:, 1:].any()
    if only_number_columns:
        counted &= _from_first(not_pad)

    may_end_row = not_pad.copy()
    if not trained.all():  # Labels that are a plain copy of the ids say nothing of padding.
        may_end_row |= trained & counted
    elif not only_number_columns:  # One pad id may close the last document.
        may_end_row[:, 1:] |= not_pad[:, :-1]
    return counted & _up_to_last(may_end_row)


def _from_first(marked: np.ndarray) -> np.ndarray:
    """Return boolean ``[batch, length]``, which is True from each row's first marked token on."""
    return np.logical_or.accumulate(marked, axis=1)


def _up_to_last(marked: np.ndarray) -> np.ndarray:
    """Return boolean ``[batch, length]``, which is True up to each row's last marked token."""
    return _from_first(marked[:, ::-1])[:, ::-1]


def _numbers_by_row(flat_marks: Fields, batch: Fields) -> np.ndarray:
    """Return ``[batch, length]`` document numbers, from lists of lengths that run through the flattened batch."""
    shape = batch["input_ids"].shape
    mask = batch["attention_mask"]
    if mask.ndim > 2:  # In a dense mask, a real token sees itself.
        mask = mask.diagonal(axis1=-2, axis2=-1).reshape(len(mask), -1)
    real = require_shape("attention_mask", mask, shape).reshape(-1) != 0
    numbers = document_numbers(flat_marks, real)
    assert numbers is not None
    return numbers.reshape(shape)
