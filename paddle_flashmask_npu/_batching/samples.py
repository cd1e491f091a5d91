"""Reading one training sample, in any of the forms that the collator takes."""

from collections.abc import Container

import numpy as np

from .._core.checks import check_int, integer_array
from .answers import answer_nodes, read_answers, read_tree
from .documents import (
    IGNORED_LABEL,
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
    KNOWN_FIELDS,
    LABEL_MASKS,
    LABELS,
    PREFERENCE_LABELS,
    TOKEN_MASKS,
    Fields,
    is_per_token,
    nested_shape,
    require_ids,
    standard_fields,
)
from .segment import Segment
from .values import Fills, fill_unlabelled, read_values, require_field


def read_sample(fields: Fields, shift_labels: bool, token_fields: Fills, label_fields: Fills) -> Segment | None:
    """Return the sample's segment, or None if it has no real token.

    ``shift_labels`` is True if the sample's ``labels`` are aligned with its ids, and False if they are the next tokens.
    """
    require_ids(fields)
    if "prompt_ids" in fields:
        return read_answers(fields, token_fields, label_fields)
    if fields.keys().isdisjoint(LABELS) and (names := [name for name in PREFERENCE_LABELS if name in fields]):
        raise ValueError(
            f"a sample with {names[0]} is laid out for a trainer's own DPO collator; give prompt_ids and answer_ids"
        )
    return _read_tokens(standard_fields(fields), shift_labels, token_fields, label_fields)


def dropped_token_fields(fields: Fields, labels: np.ndarray, kept: Container[str]) -> list[str]:
    """Return the names of a valid sample's per-token fields that the collator neither knows nor has among ``kept``.

    ``labels`` are the sample's next-token labels, which show where its response lies.
    """
    unknown = [name for name in fields if name not in KNOWN_FIELDS and name not in kept]
    stray_answers = ["answer_ids"] if "input_ids" in fields and "answer_ids" in fields else []
    if not unknown:
        return stray_answers

    if "input_ids" in fields:
        # A field may follow the ids, all predictions, the labels that count, or the response from its first label on.
        length = len(fields["input_ids"])
        labelled = np.flatnonzero(labels != IGNORED_LABEL)
        response_length = len(labels) - 1 - int(labelled[0]) if labelled.size else 0
        lengths = {length} | {count for count in (length - 1, len(labelled), response_length) if count > 1}
        dropped = [name for name in unknown if any(is_per_token(fields[name], count) for count in lengths)]
        return dropped + stray_answers

    # Beside a prompt and its answers, a field may follow the prompt, an answer or both, or hold a list for each answer.
    answers = answer_nodes(read_tree(fields))
    lengths = {length for answer in answers for length in (answer.start + 1, len(answer.ids), answer.stop + 1)}
    shapes = {(length,) for length in lengths} | {(len(answers), length) for length in lengths}
    return [name for name in unknown if nested_shape(fields[name])[:2] in shapes]


def _read_tokens(fields: Fields, shift_labels: bool, token_fields: Fills, label_fields: Fills) -> Segment | None:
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

    values = {}
    for name, fill in {**token_fields, **label_fields}.items():
        values[name] = read_values(name, require_field(fields, name), fill, (length,))[documents.indices]
    for name, fill in label_fields.items():
        if name in TOKEN_MASKS or not _are_shifted(fields, shift_labels):
            values[name] = np.roll(values[name], -1, axis=0)
        fill_unlabelled(values[name], labels, fill)
    return Segment(ids=ids, labels=labels, positions=positions, ends=ends, values=values, prompt_length=prompt_length)


def _are_shifted(fields: Fields, shift_labels: bool) -> bool:
    """Return whether the sample comes with next-token labels. Without labels, its ids stand in and are not shifted."""
    return "shift_labels" in fields or ("labels" in fields and not shift_labels)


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

    if _are_shifted(fields, shift_labels):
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
