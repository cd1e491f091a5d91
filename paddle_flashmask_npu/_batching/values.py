"""The user's own values for each token: the collator's ``token_fields`` and ``label_fields``."""

from collections.abc import Mapping

import numpy as np

from .._core.checks import check_float, check_int, host_array
from .documents import IGNORED_LABEL
from .fields import KNOWN_FIELDS, LOSS_MASKS, PREFERENCE_LABELS, UNCUT_FIELDS, Fields

Fills = Mapping[str, float]
"""For each field's name, the value that stands where there is no token, or no label."""

_RESERVED_NAMES = KNOWN_FIELDS.difference(LOSS_MASKS).union(PREFERENCE_LABELS, ["response_indexs"])


def check_fills(argument: str, fills: Fills | None) -> dict[str, float]:
    """Return the collator's ``argument`` as a new dictionary of Python bools, ints and floats."""
    if fills is None:
        return {}
    if not isinstance(fills, Mapping) or not all(isinstance(name, str) for name in fills):
        raise TypeError(f"{argument} must map names to fill values, such as {{'weights': 0.0}}; got {fills!r:.60}")
    checked: dict[str, float] = {}
    for name, fill in fills.items():
        if name in _RESERVED_NAMES:
            raise ValueError(f"{argument} can't list {name!r}, which the collator lays out itself; use another name")
        if isinstance(fill, bool | np.bool_):
            checked[name] = bool(fill)
        elif isinstance(fill, int | np.integer):
            checked[name] = check_int(f"{argument}[{name!r}]", fill, minimum=-(2**63), maximum=2**63 - 1)
        else:
            checked[name] = check_float(f"{argument}[{name!r}]", fill)
    return checked


def require_field(fields: Fields, name: str) -> object:
    """Return the sample's field ``name``. A missing one is an error, because a default could train on in silence."""
    if name not in fields:
        raise ValueError(f"{name} is missing; every sample needs each of the collator's token_fields and label_fields")
    if name in fields.get(UNCUT_FIELDS, ()):
        raise ValueError(
            f"{name} must have one value for each token of the whole sample that this piece was cut from, "
            f"got {len(fields[name])}"
        )
    return fields[name]


def read_values(name: str, value: object, fill: float, lengths: tuple[int, ...]) -> np.ndarray:
    """Return the field ``name`` as a new ``[length, ...]`` array, whose length is one of ``lengths``.

    The type of ``fill`` chooses bool, int64 or float32, so that every batch has the same dtype.
    """
    given = host_array(name, value)
    if not given.ndim or len(given) not in lengths:
        shapes = " or ".join(f"[{length}]" for length in lengths)
        raise ValueError(f"{name} must have one value for each token, shape {shapes}, got {list(given.shape)}")
    if isinstance(fill, float):
        return given.astype(np.float32)
    with np.errstate(invalid="ignore"):
        values = given.astype(bool if isinstance(fill, bool) else np.int64)
    changed = given[values != given]
    if changed.size:
        raise TypeError(
            f"{name} holds {changed[0]}, but its fill value {fill} makes it {values.dtype}; "
            f"give the collator {float(fill)} for this field"
        )
    return values


def fill_unlabelled(values: np.ndarray, labels: np.ndarray, fill: float) -> None:
    """Write ``fill`` into ``[tokens, ...]`` values wherever the ``[tokens]`` labels hold -100."""
    values[labels == IGNORED_LABEL] = fill


def join_values(name: str, parts: dict[int, np.ndarray], tail_length: int, fill: float) -> np.ndarray:
    """Return ``[1, T, ...]``: the ``[tokens, ...]`` values of the numbered samples, and a tail that holds ``fill``."""
    first = next(iter(parts.values()))
    for number, part in parts.items():
        if part.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"Sample {number} of the batch: {name} has values of shape {list(part.shape[1:])} for each token, "
                f"and the samples before it have {list(first.shape[1:])}; they must agree"
            )
    tail = np.full((tail_length, *first.shape[1:]), fill, first.dtype)
    return np.concatenate([*parts.values(), tail])[None]
