"""Reading one training sample, in any of the forms that the collator takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._core.checks import check_int, integer_array, integer_list
from .documents import (
    IGNORED_LABEL,
    MAX_ID,
    POSITION_AXES,
    Documents,
    documents_from_mask,
    next_token_labels,
    pack_positions,
)
from .fields import (
    DOCUMENT_NUMBERS,
    IGNORE_LAST_LABEL,
    INDICES,
    LABEL_MASKS,
    LABELS,
    LAYOUT_FIELDS,
    LOSS_MASKS,
    NUMBER_MARKS,
    TOKEN_MASKS,
    Fields,
    nested_shape,
    read_loss_mask,
    standard_fields,
)

_PREFERENCE_LABELS = ("chosen_labels", "rejected_labels", "response_labels", "response_0_labels", "response_1_labels")


@dataclass(frozen=True)
class Segment:
    """The part of a packed row that one sample fills. Rows and bounds count from the sample's own first token."""

    ids: np.ndarray  # [tokens]
    labels: np.ndarray  # [tokens]: what each token should predict
    positions: np.ndarray  # [1, tokens], [3, 1, tokens] or [1, tokens, 3]
    ends: np.ndarray  # [tokens]: the first row that no longer sees each token
    prompt_length: int | None = None
    answer_bounds: tuple[int, ...] = ()  # [answers + 1]


def read_sample(fields: Fields, shift_labels: bool) -> Segment | None:
    """Return the sample's segment, or None if it has no real token.

    ``shift_labels`` is True if the sample's ``labels`` are aligned with its ids, and False if they are the next tokens.
    """
    if ("input_ids" in fields) == ("prompt_ids" in fields):
        raise ValueError(f"a sample needs either input_ids, or prompt_ids and answer_ids; it has {list(fields)}")
    if "prompt_ids" in fields:
        return _read_answers(fields)
    if fields.keys().isdisjoint(LABELS) and (names := [name for name in _PREFERENCE_LABELS if name in fields]):
        raise ValueError(
            f"a sample with {names[0]} is laid out for a trainer's own DPO collator; give prompt_ids and answer_ids"
        )
    return _read_tokens(standard_fields(fields), shift_labels)


def _read_tokens(fields: Fields, shift_labels: bool) -> Segment | None:
    """Read a sample that has ``input_ids``, and whose fields have their standard spelling."""
    length = len(fields["input_ids"])
    mask = fields.get("attention_mask", np.ones(length, bool))
    if not mask.any():
        return None

    documents = documents_from_mask(mask[None], (1, length))
    if DOCUMENT_NUMBERS in fields:
        documents = documents.split_at_changes(documents.pack(fields[DOCUMENT_NUMBERS]))
    documents, positions = pack_positions(documents, _given_positions(fields))
    ends = documents.ends()
    if INDICES in fields:
        # The given indices count padding too. Count only the real tokens before each.
        given_ends = documents.indices.searchsorted(documents.pack(fields[INDICES]))
        ends = np.minimum(ends, given_ends)

    ids = documents.pack(fields["input_ids"])
    labels = _read_labels(fields, documents, ends, shift_labels)
    prompt_length = None
    if "prompt_length" in fields:
        prompt_length = check_int("prompt_length", fields["prompt_length"], maximum=len(ids))
        if ends.min() < len(ids):
            raise ValueError("prompt_length needs a sample of one document, and this one has several; use -100 labels")
        # The prompt's last token keeps its label, which is the first token of the answer.
        labels[: max(prompt_length - 1, 0)] = IGNORED_LABEL
    return Segment(ids=ids, labels=labels, positions=positions, ends=ends, prompt_length=prompt_length)


def _given_positions(fields: Fields) -> np.ndarray | None:
    """Return the sample's ``position_ids`` with a batch axis of 1 where they need one, or None if it has none."""
    if "position_ids" not in fields:
        return None
    positions = integer_array("position_ids", fields["position_ids"])
    if positions.shape == (POSITION_AXES, POSITION_AXES):
        raise ValueError("position_ids of shape [3, 3] could be read either way; give [3, 1, length] or [1, length, 3]")
    if positions.ndim != 2 or positions.shape[0] == 1:
        return positions
    if positions.shape[0] == POSITION_AXES:
        return positions[:, None]
    if positions.shape[1] == POSITION_AXES:
        return positions[None]
    return positions


def _read_labels(fields: Fields, documents: Documents, ends: np.ndarray, shift_labels: bool) -> np.ndarray:
    """Return ``[tokens]``: what each real token should predict, or -100. Every loss mask of the sample applies.

    ``ends`` is ``[tokens]``: the first row that no longer sees each token. These two samples mean the same::

        input_ids  21   22   23   24   25        input_ids  21   22   23   24   25
        loss_mask   0    0    1    0    1        labels     22   23   24   25   -100    (shift_labels=False)
                                                 loss_mask   0    1    0    1    0
        result   -100   23 -100   25 -100
    """
    ids = documents.pack(fields["input_ids"])
    # A token that the next one does not see is the last of its document.
    is_last = ends <= np.arange(1, len(ids) + 1)

    # A label mask lies beside the labels as they were given, so it applies before any shift.
    source = next((name for name in LABELS if name in fields), "input_ids")
    labels = documents.pack(fields[source]).astype(np.int64)
    for name in LABEL_MASKS:
        if name in fields:
            labels[~documents.pack(fields[name])] = IGNORED_LABEL
    if source == "labels":
        _check_alignment(ids, labels, is_last, shift_labels)

    already_shifted = source == "shift_labels" or (source == "labels" and not shift_labels)
    if already_shifted:
        # Labels that were shifted over a whole sample of several documents point across their ends.
        crosses_end = is_last[:-1] & (labels[:-1] == ids[1:])
        labels[:-1][crosses_end] = IGNORED_LABEL
    else:
        labels = next_token_labels(labels, np.flatnonzero(is_last))

    # A token mask marks the token to predict, whose label stands one column earlier. The label at a document's end
    # predicts no token of the sample, so no mask speaks of it.
    for name in TOKEN_MASKS:
        if name in fields:
            next_is_masked = ~documents.pack(fields[name])[1:] & ~is_last[:-1]
            labels[:-1][next_is_masked] = IGNORED_LABEL
    if fields.get(IGNORE_LAST_LABEL):
        labels[-1] = IGNORED_LABEL
    return labels


def _check_alignment(ids: np.ndarray, labels: np.ndarray, is_last: np.ndarray, shift_labels: bool) -> None:
    """Refuse labels that plainly contradict ``shift_labels``. Shifting twice, or never, would train without an error.

    All three arrays are ``[tokens]``. ``is_last`` marks each document's last token, whose next token is unknown.
    """
    labelled = labels != IGNORED_LABEL
    inner = np.flatnonzero(labelled & ~is_last)
    are_own_tokens = (labels == ids)[labelled].all()
    are_next_tokens = (labels[inner] == ids[inner + 1]).all()
    if not inner.size or are_own_tokens == are_next_tokens:
        return
    if are_next_tokens and shift_labels:
        raise ValueError("its labels are already the next tokens of input_ids; pass shift_labels=False")
    if are_own_tokens and not shift_labels:
        raise ValueError("its labels equal input_ids, and neither trainer's models shift them; pass shift_labels=True")


def _read_answers(fields: Fields) -> Segment:
    """Lay out one copy of the prompt, and then each answer, which sees the prompt and itself.

    The prompt's last token predicts the first token of every answer, so it is repeated at the head of each. An
    answer's last token is only ever a label. The prompt 1 2 3 with the answers 4 5 and 6 gives::

        ids           1    2    3    4    3
        labels     -100 -100    4    5    6
        positions     0    1    2    3    2
        ends          5    5    4    4    5
    """
    if clashes := [name for name in LAYOUT_FIELDS if name in fields and name not in NUMBER_MARKS]:
        raise ValueError(f"a sample with prompt_ids can't also have {clashes[0]}, as the collator lays it out")
    given = fields.get("answer_ids")
    if not (isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0) or not len(fields["answer_ids"]):
        raise ValueError(f"answer_ids must be a list of one or more lists of ids, got {given!r:.60}")
    prompt = _nonempty_ids("prompt_ids", fields["prompt_ids"])
    answers = [_nonempty_ids(f"answer_ids[{i}]", answer) for i, answer in enumerate(fields["answer_ids"])]

    shared_length = len(prompt) - 1
    answer_lengths = [len(answer) for answer in answers]
    bounds = np.cumsum([shared_length, *answer_lengths])
    answer_inputs = [np.append(prompt[-1], answer[:-1]) for answer in answers]
    answer_positions = [shared_length + np.arange(length) for length in answer_lengths]
    return Segment(
        ids=np.concatenate([prompt[:-1], *answer_inputs]),
        labels=np.concatenate([np.full(shared_length, IGNORED_LABEL), _answer_labels(fields, answers)]),
        positions=np.concatenate([np.arange(shared_length), *answer_positions])[None],
        ends=np.repeat([bounds[-1], *bounds[1:]], [shared_length, *answer_lengths]),
        prompt_length=len(prompt) if len(answers) == 1 else None,
        answer_bounds=tuple(bounds.tolist()),
    )


def _answer_labels(fields: Fields, answers: list[np.ndarray]) -> np.ndarray:
    """Return the answers' tokens end to end, with -100 where a loss mask, which has a list for each answer, holds 0."""
    labels = np.concatenate(answers)
    for name in LOSS_MASKS:
        if name not in fields:
            continue
        shape = nested_shape(fields[name])
        if len(shape) != 2 or shape[0] != len(answers):
            raise ValueError(
                f"beside answer_ids, {name} must hold one list for each of the {len(answers)} answers, "
                f"got {fields[name]!r:.60}"
            )
        masks = [read_loss_mask(f"{name}[{i}]", fields[name][i], answer.shape) for i, answer in enumerate(answers)]
        labels[~np.concatenate(masks)] = IGNORED_LABEL
    return labels


def _nonempty_ids(name: str, value: object) -> np.ndarray:
    ids = integer_list(name, value, maximum=MAX_ID)
    if not ids.size:
        raise ValueError(f"{name} is empty; it needs at least one token")
    return ids
