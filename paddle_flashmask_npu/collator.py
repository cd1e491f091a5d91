"""A collator that packs samples into one row, in the form that a trainer's models take."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._batching.documents import (
    IGNORED_LABEL,
    POSITION_AXES,
    tail_positions,
    tail_size,
    token_axis,
    token_id,
)
from ._batching.fields import INDICES, MEDIA_FIELDS, as_fields, dropped_token_fields
from ._batching.padded import split_padded_batch
from ._batching.samples import Segment, read_sample
from ._core.checks import MAX_TOKENS, check_bool, check_choice, check_int, host_array

__all__ = ["FlashMaskCollator"]

_TRAINERS = ("paddlenlp", "paddleformers", None)


class FlashMaskCollator:
    """Pack a list of samples, or one padded batch, into a single row whose documents can't see each other.

    A sample is a list of ids, or a dictionary with

    - ``input_ids`` ``[length]``, and optionally ``labels``, ``attention_mask``, ``position_ids`` and ``prompt_length``
      (that many leading tokens are not trained on); or
    - ``prompt_ids`` ``[length]`` and ``answer_ids``, a list of answers that share one copy of the prompt.

    A padded batch is one dictionary of ``[batch, length]`` fields. Image fields are joined along their first axis, and
    any other field is dropped.

    The result holds NumPy arrays, which a DataLoader turns into tensors: int64 ``input_ids``, ``position_ids`` and
    next-token ``labels``, each ``[1, T]``, and int32 ``attn_mask_startend_row_indices``.

    Args:
        trainer: ``"paddlenlp"`` gives indices of ``[1, 1, T]``. ``"paddleformers"``, or None for a loop of your own,
            gives ``[1, 1, T, 1]``.
        pad_token_id: fills the tail, and marks padding in a padded batch that has no ``attention_mask``.
        pad_to_multiple_of: append a tail that makes ``T`` a multiple of this.
        shift_labels: True if the samples' labels are aligned with their ids, False if they are already shifted.
        prefix_lm: each prompt sees itself both ways. The indices are then ``[1, 1, T, 4]``, for ``causal=False``.
        preference: give ``response_indexs``, and the labels under the names that the trainer's DPO loss reads.
    """

    def __init__(
        self,
        trainer: str | None = None,
        *,
        pad_token_id: int = 0,
        pad_to_multiple_of: int = 1,
        shift_labels: bool = True,
        prefix_lm: bool = False,
        preference: bool = False,
    ) -> None:
        check_choice("trainer", trainer, _TRAINERS)
        self._trainer = trainer
        self._pad_token_id = token_id("pad_token_id", pad_token_id)
        self._multiple = check_int("pad_to_multiple_of", pad_to_multiple_of, minimum=1, maximum=MAX_TOKENS)
        self._shift_labels = check_bool("shift_labels", shift_labels)
        self._prefix_lm = check_bool("prefix_lm", prefix_lm)
        self._preference = check_bool("preference", preference)
        self._warned_fields: set[str] = set()
        if prefix_lm and trainer == "paddlenlp":
            raise ValueError(
                "prefix_lm=True needs four indices a token, and PaddleNLP's models carry one and are always causal; "
                "use trainer='paddleformers'"
            )

    def __call__(self, samples: Sequence[Any] | Mapping[str, Any]) -> dict[str, np.ndarray]:
        if isinstance(samples, Mapping):
            with_media = [as_fields(samples)]
            rows = split_padded_batch(with_media[0], self._pad_token_id)
        elif isinstance(samples, Sequence | np.ndarray) and np.iterable(samples):
            with_media = rows = [as_fields(sample) for sample in samples]
        else:
            raise TypeError(f"samples must be a list of samples or a padded batch's dictionary, got {type(samples)}")
        segments = [segment for number, row in enumerate(rows) if (segment := self._read(number, row))]
        if not segments:
            raise ValueError(f"The batch of {len(rows)} samples has no real token. It needs at least one.")
        self._warn_of_dropped_fields(rows)
        return self._join(segments) | _join_media(with_media)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_warned_fields"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FlashMaskCollator.__init__(self)  # An option that is newer than the pickle takes its default.
        vars(self).update(state)

    def _warn_of_dropped_fields(self, samples: list[Mapping[str, Any]]) -> None:
        """Name each per-token field that the packed row leaves out, once in this collator's life."""
        for sample in samples:
            for name in dropped_token_fields(sample):
                if name not in self._warned_fields:
                    warnings.warn(
                        f"FlashMaskCollator drops the field {name!r}, which has a value for each token. If it chooses "
                        "the tokens to train on, name it loss_mask. If it numbers documents, name it seq_idx. "
                        "Otherwise remove it from the samples.",
                        stacklevel=3,
                    )
                    self._warned_fields.add(name)

    def _read(self, number: int, fields: Mapping[str, Any]) -> Segment | None:
        try:
            segment = read_sample(fields, self._shift_labels)
            if segment and self._prefix_lm and segment.prompt_length is None:
                raise ValueError("prefix_lm=True needs prompt_length, or prompt_ids with a single answer")
            if segment and self._preference and not segment.answer_bounds:
                raise ValueError("preference=True needs prompt_ids and answer_ids")
        except (TypeError, ValueError) as error:
            raise type(error)(f"Sample {number} of the batch: {error}") from None
        return segment

    def _join(self, segments: list[Segment]) -> dict[str, np.ndarray]:
        starts = np.cumsum([0, *(len(segment.ids) for segment in segments)])
        tail = tail_size("pad_to_multiple_of", self._multiple, int(starts[-1]))
        labels = _row([segment.labels for segment in segments], tail, IGNORED_LABEL)
        return {
            "input_ids": _row([segment.ids for segment in segments], tail, self._pad_token_id),
            "position_ids": _join_positions([segment.positions for segment in segments], tail),
            INDICES: self._indices(segments, starts, tail),
            **(self._preference_fields(labels, segments, starts) if self._preference else {"labels": labels}),
        }

    def _indices(self, segments: list[Segment], starts: np.ndarray, tail: int) -> np.ndarray:
        columns = np.arange(starts[-1] + tail, dtype=np.int32)
        # No row sees the tail. Each trainer's own collator has its way to say so.
        ends = columns.copy() if self._trainer == "paddleformers" else np.zeros_like(columns)
        first_rows = columns.copy()
        for segment, start in zip(segments, starts, strict=False):
            ends[start : start + len(segment.ends)] = start + segment.ends
            first_rows[start : start + (segment.prompt_length or 0)] = start
        if self._prefix_lm:
            return np.stack([ends, np.full_like(ends, len(ends)), np.zeros_like(ends), first_rows], -1)[None, None]
        return ends[None, None] if self._trainer == "paddlenlp" else ends[None, None, :, None]

    def _preference_fields(
        self, labels: np.ndarray, segments: list[Segment], starts: np.ndarray
    ) -> dict[str, np.ndarray]:
        counts = sorted({len(segment.answer_bounds) - 1 for segment in segments})
        if self._trainer and counts != [2]:
            raise ValueError(
                f"{self._trainer}'s DPO loss takes two answers a sample, chosen and rejected; got {counts}"
            )
        if len(counts) > 1:
            raise ValueError(f"preference=True needs as many answers in every sample, got {counts}")
        bounds = np.array([segment.answer_bounds for segment in segments]) + starts[:-1, None]
        spans = {"response_indexs": np.insert(bounds, 0, 0, axis=1)}  # The first column is the row of the batch.
        if self._trainer != "paddlenlp":
            return {"response_labels" if self._trainer else "labels": labels, **spans}
        chosen, rejected = np.zeros((2, *labels.shape), np.int64)
        for start, middle, stop in bounds:
            chosen[0, start:middle], rejected[0, middle:stop] = labels[0, start:middle], labels[0, middle:stop]
        return {"chosen_labels": chosen, "rejected_labels": rejected, **spans}


def _row(parts: list[np.ndarray], tail: int, fill: int) -> np.ndarray:
    return np.concatenate([*parts, np.full(tail, fill)], dtype=np.int64)[None]


def _join_positions(parts: list[np.ndarray], tail: int) -> np.ndarray:
    axes = {token_axis(part) for part in parts if part.ndim == 3}
    if len(axes) > 1:
        raise ValueError("position_ids are [3, length] in some samples and [length, 3] in others; use one form")
    axis = max(axes, default=1)
    if axes:
        # Text among images has the same position on all three axes.
        parts = [part if part.ndim == 3 else np.stack([part] * POSITION_AXES, 0 if axis == 2 else 2) for part in parts]
    real = np.concatenate(parts, axis, dtype=np.int64)
    # Dynamic RoPE scales every token by the row's largest position, so the tail must not raise it.
    return np.concatenate([real, np.minimum(tail_positions(real, tail), real.max())], axis)


def _join_media(samples: list[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    joined = {}
    for name in MEDIA_FIELDS:
        parts = [np.atleast_1d(host_array(name, sample[name])) for sample in samples if name in sample]
        parts = [part for part in parts if part.size]
        if len({part.shape[1:] for part in parts}) > 1:
            shapes = [list(part.shape) for part in parts]
            raise ValueError(f"{name} is joined along its first axis, so its other axes must agree; got {shapes}")
        if parts:
            joined[name] = np.concatenate(parts)
    return joined
