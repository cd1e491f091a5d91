"""The fields of a sample: their names in common datasets, and their conversion to one standard spelling."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._core.checks import MAX_ROWS, host_array, integer_array, integer_list
from .documents import MAX_ID, require_shape

Fields = Mapping[str, Any]

INDICES = "attn_mask_startend_row_indices"
DOCUMENT_NUMBERS = "seq_idx"
INTERVENTIONS = "intervention_locations"
IGNORE_LAST_LABEL = "ignore_last_label"
"""Set on a piece of a cut sample if the token that follows the piece is not to be trained on."""
UNCUT_FIELDS = "uncut_fields"
"""Set on a piece of a cut sample: the names of the fields that have a value for each of its tokens only by chance."""

LABELS = ("shift_labels", "labels")
"""The first that a sample has is used. As in transformers, ``shift_labels`` holds the next tokens."""
PREFERENCE_LABELS = ("chosen_labels", "rejected_labels", "response_labels", "response_0_labels", "response_1_labels")
"""The labels that the trainers' DPO losses read."""
LABEL_MASKS = ("loss_mask", "loss_masks", "label_mask")
"""Loss masks with one value for each label. They are shifted if the labels are."""
RESPONSE_MASKS = ("response_mask", "action_mask", "tool_mask")
"""Loss masks that may cover only the sample's last tokens, its response."""
TOKEN_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", *RESPONSE_MASKS)
"""Loss masks that mark the tokens to predict. They are never shifted."""
LOSS_MASKS = (*LABEL_MASKS, *TOKEN_MASKS)

INDEX_MARKS = (INDICES, "attn_mask_start_row_indices", "startend_row_indices")
NUMBER_MARKS = (DOCUMENT_NUMBERS, "document_ids", "doc_ids")
LENGTH_MARKS = ("seq_lengths", "seq_lens", "doc_lens")
CUMULATIVE_MARKS = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seq_lens_q", "cu_seq_lens_k")
DOCUMENT_MARKS = (*INDEX_MARKS, *NUMBER_MARKS, *LENGTH_MARKS, *CUMULATIVE_MARKS)

MEDIA_FIELDS = (
    "pixel_values",
    "image_grid_thw",
    "pixel_values_videos",
    "video_grid_thw",
    "second_per_grid_ts",
    "images",
    "grid_thw",
)
LAYOUT_FIELDS = (*LABELS, "position_ids", "attention_mask", "prompt_length", *DOCUMENT_MARKS)
"""The fields that say how a sample's ``input_ids`` are laid out and labelled."""
KNOWN_FIELDS = frozenset(
    ("input_ids", "prompt_ids", "answer_ids", INTERVENTIONS, *LAYOUT_FIELDS, *LOSS_MASKS, *MEDIA_FIELDS)
)


def as_fields(sample: object) -> Fields:
    """Return a sample as named fields. Tables fill a missing field with None, so None counts as absent."""
    if isinstance(sample, Mapping):
        return {name: value for name, value in sample.items() if value is not None}
    if hasattr(sample, "token_ids"):
        return _paddleformers_fields(vars(sample))
    return {"input_ids": sample}


def flatten_rows(items: Iterable[object]) -> list[object]:
    """Return the samples among ``items``, each of which is a sample or a packer's list of the samples of one row."""
    samples: list[object] = []
    for number, item in enumerate(items):
        if isinstance(item, list | tuple) and item and _is_sample(item[0]):
            # A TensorDataset gives a sample's fields so. Read as a row, its labels would become a document.
            if isinstance(item, tuple) and not all(_names_its_fields(sample) for sample in item):
                raise TypeError(
                    f"Item {number} of the batch is a tuple that holds arrays, which could be one sample's fields; "
                    "give a sample as a dictionary, such as {'input_ids': ..., 'labels': ...}, and a row as a list"
                )
            samples += item
        else:
            samples.append(item)
    return samples


@contextmanager
def naming_sample(number: int, source: str) -> Iterator[None]:
    """Begin the message of an error about bad input with the sample's number in its ``source``, a batch or a stream."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"Sample {number} of the {source}: {error}") from None


def require_ids(fields: Fields) -> None:
    """Raise a ValueError unless the sample gives its tokens in exactly one of the two ways."""
    if ("input_ids" in fields) == ("prompt_ids" in fields):
        raise ValueError(f"a sample needs either input_ids, or prompt_ids and answer_ids; it has {list(fields)}")


def nested_shape(value: object) -> tuple[int, ...]:
    """Return the shape of an array or of nested lists, judged by their first items. Anything else has shape ``()``."""
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return ()
    if not value:
        return (0,)
    if isinstance(value[0], Mapping):  # Such as a chat's messages.
        return ()
    return (len(value), *nested_shape(value[0]))


def is_per_token(value: object, length: int) -> bool:
    """Return whether ``value`` has an entry for each token: a shape of ``[length, ...]`` or ``[1, length, ...]``."""
    shape = nested_shape(value)
    return shape[:1] == (length,) or shape[:2] == (1, length)


def read_loss_mask(name: str, value: object, shape: tuple[int, ...]) -> np.ndarray:
    """Return the loss mask ``name`` as booleans of ``shape``, which is that of the ids."""
    mask = host_array(name, value)
    weights = mask[(mask != 0) & (mask != 1)]
    if weights.size:
        raise ValueError(
            f"{name} must hold 1 for a token to train on and 0 elsewhere, got {weights[0]}; "
            "give weights another name, and list it in the collator's label_fields"
        )
    if name in RESPONSE_MASKS and mask.ndim == len(shape) and mask.shape[-1] < shape[-1]:
        prompt = np.zeros((*mask.shape[:-1], shape[-1] - mask.shape[-1]), mask.dtype)
        mask = np.concatenate([prompt, mask], axis=-1)
    return require_shape(name, mask, shape).astype(bool)


def standard_fields(fields: Fields) -> dict[str, Any]:
    """Check a sample that has ``input_ids``, and return it with one spelling for each meaning.

    In the result these fields, where present, are arrays of ``[length]``: the ids, the labels, the loss masks, the
    ``attention_mask``, the FlashMask indices under `INDICES`, and document numbers under `DOCUMENT_NUMBERS`. The last
    two stand in for all of `DOCUMENT_MARKS`. Other fields are passed on as they are.
    """
    ids = integer_list("input_ids", fields["input_ids"], minimum=-MAX_ID, maximum=MAX_ID)
    standard = {"input_ids": ids}
    given_ends = []
    for name, value in fields.items():
        if name in LABELS:
            standard[name] = require_shape(name, integer_array(name, value), ids.shape)
        elif name in LOSS_MASKS:
            standard[name] = read_loss_mask(name, value, ids.shape)
        elif name in INDEX_MARKS:
            flat = require_shape(name, integer_array(name, value).reshape(-1), ids.shape)
            given_ends.append(integer_list(name, flat))
        elif name == "attention_mask":
            mask = host_array(name, value)
            if mask.shape[-2:] == (len(ids), len(ids)) and mask.size == len(ids) ** 2:
                mask, ends = _read_dense_mask(mask.reshape(len(ids), len(ids)))
                given_ends.append(ends)
            standard[name] = require_shape(name, mask, ids.shape)
        elif name != "input_ids" and name not in DOCUMENT_MARKS:
            standard[name] = value
    if given_ends:
        standard[INDICES] = np.minimum.reduce(given_ends)

    if not fields.keys().isdisjoint(DOCUMENT_MARKS):
        real = standard.get("attention_mask", np.ones(len(ids))) != 0
        if (numbers := document_numbers(fields, real)) is not None:
            standard[DOCUMENT_NUMBERS] = numbers
    return standard


def document_numbers(fields: Fields, real: np.ndarray) -> np.ndarray | None:
    """Number each token's document, from the lengths, cumulative lengths or numbers among ``fields``.

    ``real`` is boolean ``[length]``, and False at padding. The result is ``[length]``, or None if no field marks
    documents. ``seq_lengths=[3, 2]``, ``cu_seqlens=[0, 3, 5]`` and ``doc_ids=[7, 7, 7, 4, 4]`` all give 1 1 1 2 2.
    """
    starts = []
    for name, value in fields.items():
        if name in LENGTH_MARKS or name in CUMULATIVE_MARKS:
            starts.append(_starts_from_lengths(name, value, real))
        elif name in NUMBER_MARKS and is_per_token(value, len(real)):  # Otherwise it names the sample's sources.
            starts.append(_starts_from_numbers(name, value, real))
    if not starts:
        return None
    is_start = np.zeros(len(real), bool)
    is_start[np.concatenate(starts)] = True
    return is_start.cumsum()


def _is_sample(value: object) -> bool:
    """Return whether ``value`` has the form of a sample, and not of one token id."""
    return _names_its_fields(value) or nested_shape(value) != ()


def _names_its_fields(sample: object) -> bool:
    return isinstance(sample, Mapping) or hasattr(sample, "token_ids")


def _paddleformers_fields(record: Fields) -> Fields:
    """Return the fields of a ``Sequence``, the record that PaddleFormers' datasets pack. Its labels are shifted."""
    if "labels" not in record or any(record.get(name) for name in ("images", "videos", "audios")):
        raise ValueError(
            "of PaddleFormers' records, only those of text with labels can be read; give images as input_ids, "
            "position_ids and pixel_values, and preference pairs as prompt_ids and answer_ids"
        )
    positions = record["position_ids"]
    if len(nested_shape(positions)) == 2:  # Pretraining gives a list for each document.
        positions = [position for document in positions for position in document]
    return {"input_ids": record["token_ids"], "shift_labels": record["labels"], "position_ids": positions}


def _starts_from_lengths(name: str, value: object, real: np.ndarray) -> np.ndarray:
    """Return the column at which each document starts. The lengths count either all columns, or the real ones."""
    given = integer_array(name, value).reshape(-1)
    given = given[given > 0]  # A batch pads these lists with 0 or with a negative number.
    given = integer_list(name, given, maximum=MAX_ROWS)
    lengths = np.diff(given, prepend=0) if name in CUMULATIVE_MARKS else given
    if (lengths < 0).any():
        raise ValueError(f"{name} must hold cumulative lengths, which never fall; got {given.tolist()!r:.60}")
    lengths = lengths[lengths > 0]
    starts = lengths.cumsum() - lengths
    if lengths.sum() == len(real):
        return starts
    if lengths.sum() == real.sum():
        return np.flatnonzero(real)[starts]
    raise ValueError(
        f"{name} must cover all {real.sum()} real tokens, but its documents hold {lengths.sum()}; "
        "correct it, or mark the padding with attention_mask"
    )


def _starts_from_numbers(name: str, value: object, real: np.ndarray) -> np.ndarray:
    """Return the columns at which a real token has another document number than the real token before it."""
    numbers = require_shape(name, integer_array(name, value).reshape(-1), real.shape)[real]
    is_start = np.ones(len(numbers), bool)
    is_start[1:] = numbers[1:] != numbers[:-1]
    distinct, counts = np.unique(numbers[is_start], return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"{name} numbers two separate groups of tokens as document {distinct[counts.argmax()]}; "
            "a document's tokens must lie together"
        )
    return np.flatnonzero(real)[is_start]


def _read_dense_mask(dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn a causal ``[length, length]`` mask into which tokens are real, and the first row that no longer sees each.

    A token that does not see itself is padding::

        1 0 0 0
        1 1 0 0    real  1 1 1 0
        0 0 1 0    ends  2 2 3 0
        0 0 0 0
    """
    real = dense.diagonal() != 0
    columns = np.flatnonzero(real)
    visible = dense[np.ix_(columns, columns)] != 0
    tokens = np.arange(len(columns))
    last_rows = tokens + visible.sum(axis=0) - 1
    expected = (tokens[:, None] >= tokens) & (tokens[:, None] <= last_rows)
    if (dense < 0).any() or (visible != expected).any():
        raise ValueError(
            "a [length, length] attention_mask must be causal, with 1 for visible and 0 for hidden, and the rows that "
            "see a token must follow it without a gap; for prompts that see both ways, use prefix_lm=True"
        )
    ends = np.zeros(len(dense), np.int64)
    ends[columns] = columns[last_rows] + 1
    return real, ends
