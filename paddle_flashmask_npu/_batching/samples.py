"""Reading one training sample, in any of the forms that the collator takes. NumPy only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._core.checks import check_int, host_array, integer_array, integer_list
from .documents import (
    IGNORED_LABEL,
    MAX_ID,
    POSITION_AXES,
    Documents,
    aligned_with_ids,
    documents_from_mask,
    next_token_labels,
    pack_positions,
)

INDICES = "attn_mask_startend_row_indices"
MEDIA_FIELDS = (
    "pixel_values",
    "image_grid_thw",
    "pixel_values_videos",
    "video_grid_thw",
    "second_per_grid_ts",
    "images",
    "grid_thw",
)


@dataclass(frozen=True)
class Segment:
    """A sample's stretch of the packed row. Places count from its own first token."""

    ids: np.ndarray  # [tokens]
    labels: np.ndarray  # [tokens]: what each token should predict
    positions: np.ndarray  # [1, tokens], [3, 1, tokens] or [1, tokens, 3]
    ends: np.ndarray  # [tokens]: the first row that no longer sees each token
    prompt_length: int | None = None
    answer_bounds: tuple[int, ...] = ()  # [answers + 1]


def as_fields(sample: Any) -> Mapping[str, Any]:
    """A sample as named fields. Tables fill a missing field with None, so that counts as absent."""
    if isinstance(sample, Mapping):
        return {name: value for name, value in sample.items() if value is not None}
    return {"input_ids": sample}


def read_sample(fields: Mapping[str, Any], shift_labels: bool) -> Segment | None:
    """The sample's segment, or None if it has no real token."""
    if ("input_ids" in fields) == ("prompt_ids" in fields):
        raise ValueError(f"a sample needs either input_ids, or prompt_ids and answer_ids; it has {list(fields)}")
    return _read_answers(fields) if "prompt_ids" in fields else _read_tokens(fields, shift_labels)


def cut_sample(sample: Any, length: int, start: int, stop: int) -> Any:
    """Tokens ``start`` to ``stop`` of an unpadded text sample of ``length`` tokens."""
    fields = dict(as_fields(sample))
    if whole := [name for name in ("prompt_ids", INDICES, *MEDIA_FIELDS) if name in fields]:
        raise ValueError(f"A sample with {whole[0]} can't be cut. Leave it out, or raise capacity to {length}.")
    for name in ("input_ids", "labels", "attention_mask", "position_ids"):
        if name in fields:
            fields[name] = aligned_with_ids(name, host_array(name, fields[name]), (length,))[start:stop]
    if "position_ids" in fields:
        positions = fields["position_ids"]
        # The document that the cut falls in counts from 0 again, so that positions stay below the capacity.
        fields["position_ids"] = positions - positions[0] * (np.cumsum(positions == 0) == 0)
    if "prompt_length" in fields:
        prompt_length = check_int("prompt_length", fields["prompt_length"], maximum=length)
        fields["prompt_length"] = min(max(prompt_length, start), stop) - start
        if prompt_length > stop and "labels" in fields:
            fields["labels"] = np.full(stop - start, IGNORED_LABEL)
    return fields if isinstance(sample, Mapping) else fields["input_ids"]


def _read_tokens(fields: Mapping[str, Any], shift_labels: bool) -> Segment | None:
    padded_ids = integer_list("input_ids", fields["input_ids"], minimum=-MAX_ID, maximum=MAX_ID)
    mask = host_array("attention_mask", fields.get("attention_mask", np.ones(len(padded_ids), bool)))
    if not aligned_with_ids("attention_mask", mask, padded_ids.shape).any():
        return None
    documents, positions = pack_positions(documents_from_mask(mask[None], (1, len(mask))), _given_positions(fields))
    ids, ends = documents.pack(padded_ids), _ends(fields, documents)
    labels = ids
    if "labels" in fields:
        labels = documents.pack(aligned_with_ids("labels", integer_array("labels", fields["labels"]), mask.shape))
        _check_alignment(ids, labels, shift_labels)
    # A token that the next one does not see is the last of its document.
    last_tokens = np.flatnonzero(ends <= np.arange(1, len(ids) + 1))
    if shift_labels or "labels" not in fields:
        labels = next_token_labels(labels, last_tokens)
    else:
        # Labels shifted over a whole sample of several documents point across their ends.
        inner = last_tokens[:-1]
        labels[inner[labels[inner] == ids[inner + 1]]] = IGNORED_LABEL
    segment = Segment(ids, labels, positions, ends)
    return _with_prompt(segment, fields["prompt_length"]) if "prompt_length" in fields else segment


def _given_positions(fields: Mapping[str, Any]) -> np.ndarray | None:
    """The sample's positions, with a batch axis of 1."""
    if "position_ids" not in fields:
        return None
    positions = integer_array("position_ids", fields["position_ids"])
    if positions.shape == (POSITION_AXES, POSITION_AXES):
        raise ValueError("position_ids of shape [3, 3] could be read either way; give [3, 1, length] or [1, length, 3]")
    if positions.ndim == 2 and POSITION_AXES in positions.shape and positions.shape[0] != 1:
        return positions[:, None] if positions.shape[0] == POSITION_AXES else positions[None]
    return positions


def _ends(fields: Mapping[str, Any], documents: Documents) -> np.ndarray:
    """Where each token stops being seen. Indices that the sample brings are honoured: ignoring them would leak."""
    if INDICES not in fields:
        return documents.ends()
    given = aligned_with_ids(INDICES, integer_array(INDICES, fields[INDICES]).reshape(-1), documents.shape[1:])
    return np.minimum(documents.ends(), documents.indices.searchsorted(documents.pack(integer_list(INDICES, given))))


def _check_alignment(ids: np.ndarray, labels: np.ndarray, shift_labels: bool) -> None:
    """Shifting twice, or never, trains on happily and learns nonsense. Refuse labels plainly of the other form."""
    used = labels != IGNORED_LABEL
    aligned, shifted = (labels == ids)[used].all(), (labels[:-1] == ids[1:])[used[:-1]].all()
    if not used[:-1].any() or aligned == shifted:
        return
    if shift_labels and shifted:
        raise ValueError("its labels are already the next tokens of input_ids; pass shift_labels=False")
    if aligned and not shift_labels:
        raise ValueError("its labels equal input_ids, and neither trainer's models shift them; pass shift_labels=True")


def _with_prompt(segment: Segment, given: Any) -> Segment:
    prompt_length = check_int("prompt_length", given, maximum=len(segment.ids))
    if segment.ends.min() < len(segment.ids):
        raise ValueError("prompt_length needs a sample of one document, and this one has several; use -100 labels")
    # The prompt's last token keeps its label, which is the first token of the answer.
    labels = np.where(np.arange(len(segment.ids)) < prompt_length - 1, IGNORED_LABEL, segment.labels)
    return replace(segment, labels=labels, prompt_length=prompt_length)


def _read_answers(fields: Mapping[str, Any]) -> Segment:
    """One copy of the prompt, then each answer, seeing the prompt and itself.

    The prompt's last token predicts the first token of every answer, so it is repeated at the head of each. An
    answer's last token is only ever a label.
    """
    if clashes := [name for name in ("labels", "position_ids", "attention_mask", "prompt_length") if name in fields]:
        raise ValueError(f"a sample with prompt_ids can't also have {clashes[0]}, as the collator lays it out")
    given: Any = fields.get("answer_ids")
    if not (isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0) or not len(given):
        raise ValueError(f"answer_ids must be a list of one or more lists of ids, got {given!r:.60}")
    prompt = _filled_ids("prompt_ids", fields["prompt_ids"])
    answers = [_filled_ids(f"answer_ids[{number}]", answer) for number, answer in enumerate(given)]
    shared, lengths = len(prompt) - 1, [len(answer) for answer in answers]
    bounds = np.cumsum([shared, *lengths])
    return Segment(
        ids=np.concatenate([prompt[:-1], *(np.append(prompt[-1], answer[:-1]) for answer in answers)]),
        labels=np.concatenate([np.full(shared, IGNORED_LABEL), *answers]),
        positions=np.concatenate([np.arange(shared), *(shared + np.arange(length) for length in lengths)])[None],
        ends=np.repeat([bounds[-1], *bounds[1:]], [shared, *lengths]),
        prompt_length=len(prompt) if len(answers) == 1 else None,
        answer_bounds=tuple(bounds.tolist()),
    )


def _filled_ids(name: str, value: Any) -> np.ndarray:
    ids = integer_list(name, value, maximum=MAX_ID)
    if not ids.size:
        raise ValueError(f"{name} is empty; it needs at least one token")
    return ids
