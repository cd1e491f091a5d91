"""A collator that packs samples into one row, in the form that a trainer's models take."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._batching.documents import IGNORED_LABEL, check_token_id, tail_size
from ._batching.fields import INDICES, Fields, as_fields, flatten_rows, naming_sample
from ._batching.interventions import join_interventions
from ._batching.joining import join_media, join_positions, join_tokens
from ._batching.padded import split_padded_batch
from ._batching.samples import dropped_token_fields, read_sample
from ._batching.segment import Segment
from ._batching.values import check_fills, join_values
from ._core.checks import MAX_TOKENS, check_bool, check_choice, check_int

__all__ = ["FlashMaskCollator"]

_TRAINERS = ("paddlenlp", "paddleformers", None)


class FlashMaskCollator:
    """Pack a list of samples, or one padded batch, into a single row whose documents can't see each other.

    Call the collator with a list of samples. A sample is a list of ids, or a dictionary with one of these:

    - ``input_ids``, of shape ``[length]``. It may also have ``labels``, ``attention_mask``, ``position_ids``,
      ``prompt_length`` (that many leading tokens are not trained on), loss masks such as ``loss_mask`` and
      ``completion_mask``, and marks of the documents inside it, such as ``seq_lengths`` and ``cu_seqlens``.
    - ``prompt_ids``, of shape ``[length]``, and ``answer_ids``, a list of answers that share one copy of the prompt.
      An entry of ``answer_ids`` may itself be a dictionary of ``prompt_ids`` and ``answer_ids``.

    The list may also hold rows, each a list of samples, as `pack_stream` and PaddleFormers' datasets give them. They
    are all joined into the one row.

    A padded batch is one dictionary of ``[batch, length]`` fields. Image fields are joined along their first axis. Any
    field that is not named here, or in the options, is dropped, with one warning if it has a value for each token.

    The call returns a dictionary of NumPy arrays, which a DataLoader turns into tensors. For a row of ``T`` tokens it
    holds int64 ``input_ids``, ``position_ids`` and next-token ``labels``, each ``[1, T]``, and int32
    ``attn_mask_startend_row_indices``.

    Args:
        trainer: ``"paddlenlp"`` gives indices of shape ``[1, 1, T]``. ``"paddleformers"``, or None for a loop of your
            own, gives ``[1, 1, T, 1]``.
        pad_token_id: The id that fills the tail. It also marks padding in a padded batch with no ``attention_mask``.
        pad_to_multiple_of: A tail of padding makes ``T`` a multiple of this.
        shift_labels: True if the samples' labels are aligned with their ids, and False if they are already shifted.
        prefix_lm: Whether each prompt sees itself both ways. The indices are then ``[1, 1, T, 4]``, for
            ``causal=False``.
        preference: Whether to add ``response_indexs``, and name the labels as the trainer's DPO loss expects.
        token_fields: Fields that follow the ids, such as ``{"token_type_ids": 0}``. Each name maps to the value that
            fills the tail, whose type chooses bool, int64 or float32. Every sample gives ``[length, ...]``, or beside
            ``answer_ids`` a list for each answer, and the row holds ``[1, T, ...]``.
        label_fields: Fields that follow the labels and are shifted with them, such as ``{"advantages": 0.0}``. They
            are given like ``token_fields``, and the value stands wherever there is no label.

    Raises:
        ValueError: If ``prefix_lm`` is combined with ``"paddlenlp"``. A call raises it if the batch has no real token,
            or if a sample's fields disagree. The message names the sample and the field.

    Example:
        >>> collate = fm.FlashMaskCollator("paddlenlp")
        >>> batch = collate([{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, [4, 5]])
        >>> batch["input_ids"].tolist()
        [[1, 2, 3, 4, 5]]
        >>> batch["labels"].tolist()
        [[-100, 3, -100, 5, -100]]
        >>> batch["attn_mask_startend_row_indices"].tolist()
        [[[3, 3, 3, 5, 5]]]
        >>> collate = fm.FlashMaskCollator(label_fields={"advantages": 0.0})
        >>> group = {"prompt_ids": [1, 2], "answer_ids": [[3, 4], [5]], "advantages": [[0.5, 0.5], [-0.5]]}
        >>> batch = collate([group])
        >>> batch["labels"].tolist(), batch["advantages"].tolist()
        ([[-100, 3, 4, 5]], [[0.0, 0.5, 0.5, -0.5]])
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
        token_fields: Mapping[str, float] | None = None,
        label_fields: Mapping[str, float] | None = None,
    ) -> None:
        # Pickles store these attributes by name, so the names must stay.
        self._trainer = check_choice("trainer", trainer, _TRAINERS)
        self._pad_token_id = check_token_id("pad_token_id", pad_token_id)
        self._multiple = check_int("pad_to_multiple_of", pad_to_multiple_of, minimum=1, maximum=MAX_TOKENS)
        self._shift_labels = check_bool("shift_labels", shift_labels)
        self._prefix_lm = check_bool("prefix_lm", prefix_lm)
        self._preference = check_bool("preference", preference)
        self._token_fields = check_fills("token_fields", token_fields)
        self._label_fields = check_fills("label_fields", label_fields)
        self._warned_fields: set[str] = set()
        if in_both := self._token_fields.keys() & self._label_fields.keys():
            raise ValueError(f"{min(in_both)!r} is in both token_fields and label_fields; a field follows one of them")
        if prefix_lm and trainer == "paddlenlp":
            raise ValueError(
                "prefix_lm=True needs four indices a token, and PaddleNLP's models carry one and are always causal; "
                "use trainer='paddleformers'"
            )

    def __call__(self, samples: Sequence[object] | Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the fields of the packed row, given a list of samples or a padded batch's dictionary."""
        if isinstance(samples, Mapping):
            batch = as_fields(samples)
            sample_fields = split_padded_batch(batch, self._pad_token_id, self._fills)
            media_sources = [batch]
        elif isinstance(samples, Sequence | np.ndarray) and np.iterable(samples):
            sample_fields = []
            for number, sample in enumerate(flatten_rows(samples)):
                with naming_sample(number, "batch"):
                    sample_fields.append(as_fields(sample))
            media_sources = sample_fields
        else:
            raise TypeError(f"samples must be a list of samples or a padded batch's dictionary, got {type(samples)}")

        segments = {}
        for number, fields in enumerate(sample_fields):
            with naming_sample(number, "batch"):
                if segment := self._read_sample(fields):
                    segments[number] = segment
        if not segments:
            raise ValueError(f"The batch of {len(sample_fields)} samples has no real token. It needs at least one.")
        for number, segment in segments.items():
            self._warn_of_dropped_fields(sample_fields[number], segment)
        interventions = join_interventions(
            {number: sample_fields[number] for number in segments}, [len(each.ids) for each in segments.values()]
        )
        return self._join_segments(segments) | join_media(media_sources) | interventions

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_warned_fields"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FlashMaskCollator.__init__(self)  # An option that is newer than the pickle takes its default.
        vars(self).update(state)

    @property
    def _fills(self) -> dict[str, float]:
        return self._token_fields | self._label_fields

    def _read_sample(self, fields: Fields) -> Segment | None:
        """Return the tokens that a sample adds to the row, or None if it is all padding."""
        segment = read_sample(fields, self._shift_labels, self._token_fields, self._label_fields)
        if segment and self._prefix_lm and segment.prompt_length is None:
            raise ValueError("prefix_lm=True needs prompt_length, or prompt_ids with a single answer")
        if segment and self._preference and not segment.answer_bounds:
            raise ValueError(
                "preference=True needs prompt_ids and answer_ids, with no further prompt among the answers"
            )
        return segment

    def _warn_of_dropped_fields(self, fields: Fields, segment: Segment) -> None:
        """Name each per-token field of a sample that the packed row leaves out, once in this collator's life."""
        for name in dropped_token_fields(fields, segment.labels, self._fills):
            if name not in self._warned_fields:
                warnings.warn(
                    f"FlashMaskCollator drops the field {name!r}, which has a value for each token. If it chooses "
                    "the tokens to train on, name it loss_mask. If it numbers documents, name it seq_idx. "
                    "To keep it, list it in token_fields or label_fields. Otherwise remove it from the samples.",
                    stacklevel=3,
                )
                self._warned_fields.add(name)

    def _join_segments(self, numbered_segments: dict[int, Segment]) -> dict[str, np.ndarray]:
        """Lay the samples end to end, append the tail of padding, and return the row's per-token fields."""
        segments = list(numbered_segments.values())
        bounds = np.cumsum([0, *(len(segment.ids) for segment in segments)])
        starts = bounds[:-1]
        real_tokens = int(bounds[-1])
        tail_length = tail_size("pad_to_multiple_of", self._multiple, real_tokens)
        row = {
            "input_ids": join_tokens([segment.ids for segment in segments], tail_length, self._pad_token_id),
            "position_ids": join_positions([segment.positions for segment in segments], tail_length),
            INDICES: self._mask_indices(segments, starts, real_tokens + tail_length),
        }
        for name, fill in self._fills.items():
            parts = {number: segment.values[name] for number, segment in numbered_segments.items()}
            row[name] = join_values(name, parts, tail_length, fill)
        labels = join_tokens([segment.labels for segment in segments], tail_length, IGNORED_LABEL)
        if self._preference:
            return row | self._preference_fields(labels, segments, starts)
        return row | {"labels": labels}

    def _mask_indices(self, segments: list[Segment], starts: np.ndarray, length: int) -> np.ndarray:
        """Return the FlashMask indices of a row of ``length`` tokens, in which the samples begin at ``starts``."""
        columns = np.arange(length, dtype=np.int32)
        # No row sees the tail. PaddleFormers' own collator says so with each column's number, and PaddleNLP's with 0.
        ends = columns.copy() if self._trainer == "paddleformers" else np.zeros_like(columns)
        for segment, start in zip(segments, starts, strict=True):
            ends[start : start + len(segment.ends)] = start + segment.ends
        if self._trainer == "paddlenlp":
            return ends.reshape(1, 1, length)
        if not self._prefix_lm:
            return ends.reshape(1, 1, length, 1)

        # A token is first seen by its own row, and a token of a prompt by the first row of that prompt.
        first_rows = columns.copy()
        for segment, start in zip(segments, starts, strict=True):
            first_rows[start : start + (segment.prompt_length or 0)] = start
        # Each column is hidden from the rows [end, length) and [0, first row).
        hidden_runs = [ends, np.full_like(ends, length), np.zeros_like(ends), first_rows]
        return np.stack(hidden_runs, axis=-1).reshape(1, 1, length, 4)

    def _preference_fields(
        self, labels: np.ndarray, segments: list[Segment], starts: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the ``[1, T]`` labels and the answers' bounds, under the names that the trainer's DPO loss reads."""
        answer_counts = sorted({len(segment.answer_bounds) - 1 for segment in segments})
        if self._trainer and answer_counts != [2]:
            raise ValueError(
                f"{self._trainer}'s DPO loss takes two answers a sample, chosen and rejected; got {answer_counts}"
            )
        if len(answer_counts) > 1:
            raise ValueError(f"preference=True needs as many answers in every sample, got {answer_counts}")

        bounds = np.array([segment.answer_bounds for segment in segments]) + starts[:, None]  # [samples, answers + 1]
        response_indexs = np.insert(bounds, 0, 0, axis=1)  # The first column is the row of the batch, always 0.
        if self._trainer is None:
            return {"labels": labels, "response_indexs": response_indexs}
        if self._trainer == "paddleformers":
            return {"response_labels": labels, "response_indexs": response_indexs}

        # PaddleNLP adds the two arrays, so each holds 0 outside its own answers.
        chosen = np.zeros_like(labels)
        rejected = np.zeros_like(labels)
        for chosen_start, rejected_start, end in bounds:
            chosen[0, chosen_start:rejected_start] = labels[0, chosen_start:rejected_start]
            rejected[0, rejected_start:end] = labels[0, rejected_start:end]
        return {"chosen_labels": chosen, "rejected_labels": rejected, "response_indexs": response_indexs}
