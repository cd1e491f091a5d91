"""ReFT's ``intervention_locations``, which name a sample's tokens by their columns."""

import numpy as np

from .._core.checks import integer_array
from .fields import INTERVENTIONS, Fields, naming_sample


def join_interventions(samples: dict[int, Fields], lengths: list[int]) -> dict[str, np.ndarray]:
    """Return the samples' ``[interventions, n]`` locations as columns of the packed row, ``[1, interventions, all n]``.

    ``samples`` has the row's samples by their numbers in the batch, and ``lengths`` their real tokens. Two samples of
    3 and 2 tokens with the locations ``[[0, 2]]`` and ``[[0, 1]]`` give ``[[[0, 2, 3, 4]]]``.
    """
    if all(INTERVENTIONS not in fields for fields in samples.values()):
        return {}
    parts: list[np.ndarray] = []
    start = 0
    for (number, fields), length in zip(samples.items(), lengths, strict=True):
        with naming_sample(number, "batch"):
            parts.append(start + _among_real_tokens(fields))
            if len(parts[-1]) != len(parts[0]):
                raise ValueError(f"{INTERVENTIONS} must have {len(parts[0])} rows like the first, got {len(parts[-1])}")
        start += length
    return {INTERVENTIONS: np.concatenate(parts, axis=1)[None]}


def _among_real_tokens(fields: Fields) -> np.ndarray:
    """Return a sample's locations counted without its padding. Those that point at padding change nothing, and go."""
    if INTERVENTIONS not in fields or "input_ids" not in fields:
        raise ValueError(f"every sample needs {INTERVENTIONS} and input_ids once one has the former")
    locations = integer_array(INTERVENTIONS, fields[INTERVENTIONS])
    length = len(fields["input_ids"])
    if locations.ndim != 2 or not ((locations >= 0) & (locations < length)).all():
        raise ValueError(
            f"{INTERVENTIONS} must be [interventions, n] with values in 0..{length - 1}, got {locations.tolist()!r:.80}"
        )
    is_real = integer_array("attention_mask", fields.get("attention_mask", np.ones(length, np.int64))) != 0
    kept = is_real[locations]
    if len(np.unique(kept.sum(axis=1))) > 1:
        raise ValueError(f"each row of {INTERVENTIONS} must name as many real tokens, got {kept.sum(axis=1).tolist()}")
    return (is_real.cumsum() - 1)[locations[kept]].reshape(len(locations), -1)
