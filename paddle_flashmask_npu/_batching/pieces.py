"""Cutting documents that are longer than a row into pieces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from .._core.arrays import concat_ranges
from .._core.checks import MAX_TOKENS, check_choice, check_int, integer_array, integer_list
from .documents import IGNORED_LABEL, require_shape
from .fields import (
    IGNORE_LAST_LABEL,
    INDICES,
    INTERVENTIONS,
    LABELS,
    MEDIA_FIELDS,
    TOKEN_MASKS,
    UNCUT_FIELDS,
    Fields,
    as_fields,
    is_per_token,
    nested_shape,
    standard_fields,
)

TOO_LONG = ("error", "split", "truncate")
_MAX_ADDED_PIECES = 2**24


@dataclass
class Pieces:
    """Documents, cut to fit a row. Piece ``i`` is the head of document ``i``, and any further pieces follow those.

    Documents of 9 and 2 tokens, split at a capacity of 4, give::

        documents  0  1  0  0
        starts     0  0  4  8
        lengths    4  2  4  1
    """

    capacity: int
    whole_lengths: np.ndarray  # [documents]: the lengths before cutting
    documents: np.ndarray  # [pieces]: the document that each piece comes from
    starts: np.ndarray  # [pieces]: each piece's first token in its document
    lengths: np.ndarray  # [pieces]


def plan_pieces(lengths: object, capacity: int, too_long: str) -> Pieces:
    """Decide where documents of these lengths are cut. ``too_long`` is "error", "split" or "truncate"."""
    capacity = check_int("capacity", capacity, minimum=1, maximum=MAX_TOKENS)
    whole_lengths = integer_list("lengths", lengths, maximum=2**40)
    check_choice("too_long", too_long, TOO_LONG)
    long_documents = np.flatnonzero(whole_lengths > capacity)
    if long_documents.size and too_long == "error":
        first = long_documents[0]
        raise ValueError(
            f"lengths has {long_documents.size} over the capacity of {capacity}, first document {first} with "
            f"{whole_lengths[first]} tokens; raise capacity, or pass too_long='split' or too_long='truncate'"
        )

    split_documents = long_documents if too_long == "split" else long_documents[:0]
    added_pieces = (whole_lengths[split_documents] - 1) // capacity
    if added_pieces.sum(dtype=float) > _MAX_ADDED_PIECES:
        raise ValueError(f"capacity={capacity} would cut more than {_MAX_ADDED_PIECES} extra pieces; raise it")
    documents = np.append(np.arange(len(whole_lengths)), np.repeat(split_documents, added_pieces))
    starts = np.append(np.zeros_like(whole_lengths), concat_ranges(1, added_pieces) * capacity)
    return Pieces(
        capacity=capacity,
        whole_lengths=whole_lengths,
        documents=documents,
        starts=starts,
        lengths=np.minimum(whole_lengths[documents] - starts, capacity),
    )


def cut_sample(sample: object, length: int, bounds: Sequence[int]) -> Iterator[dict[str, Any] | np.ndarray]:
    """Yield the tokens between each two ``bounds`` of a text sample of ``length`` tokens, as a sample of their own.

    A list of ids gives arrays. Any other sample gives dictionaries, in which every per-token field is cut alike.
    """
    given = as_fields(sample)
    for name in ("prompt_ids", *MEDIA_FIELDS):
        if name in given:
            raise ValueError(f"A sample with {name} can't be cut. Leave it out, or raise capacity to {length}.")
    if "input_ids" not in given:
        raise ValueError(f"A sample needs input_ids to be cut, and this one has {list(given)}")
    fields = standard_fields(given)
    require_shape("input_ids", fields["input_ids"], (length,))
    if "position_ids" in fields:
        positions = integer_array("position_ids", fields["position_ids"])
        fields["position_ids"] = require_shape("position_ids", positions, (length,))
    is_list_of_ids = not isinstance(sample, Mapping) and len(fields) == 1
    for start, stop in pairwise(bounds):
        yield fields["input_ids"][start:stop] if is_list_of_ids else _cut_fields(fields, start, stop)


def _cut_fields(fields: Fields, start: int, stop: int) -> dict[str, Any]:
    """Return tokens ``start`` to ``stop`` of a sample whose fields have their standard spelling."""
    if start and INTERVENTIONS in fields:
        raise ValueError(f"a sample with {INTERVENTIONS} can't be split, as they count from its start; truncate it")
    length = len(fields["input_ids"])
    piece = {name: _cut_field(value, length, start, stop) for name, value in fields.items()}
    # A field of the wrong length is kept whole. The collator must not take it for the piece's own values.
    uncut = [name for name in fields if not is_per_token(fields[name], length)]
    if lookalikes := frozenset(name for name in uncut if is_per_token(fields[name], stop - start)):
        piece[UNCUT_FIELDS] = lookalikes
    if "position_ids" in fields:
        piece["position_ids"] = _restart_positions(fields["position_ids"][start:stop])
    if INDICES in fields:
        piece[INDICES] = _cut_indices(fields[INDICES], start, stop)
    if "prompt_length" in fields:
        piece |= _cut_prompt(fields, start, stop)
    # With shifted labels, the piece's last label is the token at `stop`, whose mask value goes to the next piece.
    has_labels = not fields.keys().isdisjoint(LABELS)
    if has_labels and stop < length and any(not fields[name][stop] for name in TOKEN_MASKS if name in fields):
        piece[IGNORE_LAST_LABEL] = True
    return piece


def _cut_field(value: Any, length: int, start: int, stop: int) -> object:
    """Return tokens ``start`` to ``stop`` of a ``[length, ...]`` or ``[1, length, ...]`` field, and any other whole."""
    shape = nested_shape(value)
    if shape[:1] == (length,):
        return value[start:stop]
    if shape[:2] == (1, length):
        return [value[0][start:stop]]
    return value


def _restart_positions(positions: np.ndarray) -> np.ndarray:
    """Count a piece's first document from 0, so that positions stay below the capacity: 6 7 0 1 gives 0 1 0 1."""
    in_first_document = np.cumsum(positions == 0) == 0
    return positions - positions[0] * in_first_document


def _cut_indices(ends: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return the causal FlashMask indices of tokens ``start`` to ``stop``, given those of the whole sample."""
    real_ends = ends[ends > np.arange(len(ends))]
    if (np.diff(real_ends) < 0).any():
        raise ValueError(
            f"A sample whose {INDICES} give several answers one prompt can't be cut. "
            f"Leave it out, or raise capacity to {len(ends)}."
        )
    return np.clip(ends[start:stop], start, stop) - start


def _cut_prompt(fields: Fields, start: int, stop: int) -> dict[str, Any]:
    """Return the ``prompt_length`` of tokens ``start`` to ``stop``, and their labels if the prompt outlasts them."""
    real = fields.get("attention_mask", np.ones(len(fields["input_ids"]))) != 0
    prompt_length = check_int("prompt_length", fields["prompt_length"], maximum=int(real.sum()))
    prompt_left = max(prompt_length - int(real[:start].sum()), 0)
    piece_tokens = int(real[start:stop].sum())
    if prompt_left <= piece_tokens:
        return {"prompt_length": prompt_left}
    no_labels = {name: np.full(stop - start, IGNORED_LABEL) for name in LABELS if name in fields}
    return {"prompt_length": piece_tokens, **no_labels}
