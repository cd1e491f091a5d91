"""Checks of arguments that live on the host. NumPy only.

Each takes the argument's ``name``, for its error message, and returns the value in a standard form.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_TOKENS = 2**24
MAX_ROWS = 2**31 - 1
MAX_HEAD_DIM = 1024
MAX_DENSE_CELLS = 2**30
FLOAT32_MAX = 3.4e38
_REAL_TYPES = (float, int, np.integer, np.floating)


def host_array(name: str, value: Any) -> NDArray[Any]:
    """Return a tensor, an array or nested lists of numbers as a NumPy array, which may share its memory."""
    if not isinstance(value, np.ndarray) and str(getattr(value, "dtype", "")).lower().endswith("bfloat16"):
        value = value.astype("float32")  # Paddle would hand over the bits, as uint16.
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a tensor, an array or lists of equal lengths ({error})") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a tensor, an array or a list of numbers, got {_describe(value)}")
    return array


def integer_array(name: str, value: Any) -> NDArray[Any]:
    """Return a tensor, an array or nested lists of integers as an int32 or int64 array."""
    array = host_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers (int32 or int64), got {getattr(value, 'dtype', array.dtype)}")
    if array.dtype == np.uint64:
        array = np.minimum(array, np.uint64(2**63 - 1))
    return array if array.dtype == np.int32 else array.astype(np.int64, copy=False)


def integer_list(
    name: str, value: Any, *, minimum: int = 0, maximum: int = MAX_TOKENS, longest: int = MAX_ROWS
) -> NDArray[np.int64]:
    """Return a flat list of at most ``longest`` integers within the given bounds, as a new int64 array."""
    array = integer_array(name, value)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a flat list of integers, got shape {list(array.shape)}")
    if len(array) > longest:
        raise ValueError(f"{name} must have at most {longest} entries, got {len(array)}")
    wrong = np.flatnonzero((array < minimum) | (array > maximum))
    if wrong.size:
        raise ValueError(f"{name} must lie in {minimum}..{maximum}, got {array[wrong[0]]} at position {wrong[0]}")
    return array.astype(np.int64)


def check_int(name: str, value: Any, *, minimum: float = 0, maximum: int | None = None) -> int:
    """Return one integer within the given bounds, as a Python int. A bool is not taken for one."""
    if isinstance(value, (bool, np.bool_)) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {_describe(value)}")
    if not isinstance(value, int):
        array = integer_array(name, value)
        if array.size != 1:
            raise TypeError(f"{name} must be one integer, got shape {list(array.shape)}")
        value = array.item()
    if value < minimum or (maximum is not None and value > maximum):
        allowed = f"at least {minimum}" if maximum is None else f"in {minimum}..{maximum}"
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return value


def check_float(name: str, value: Any) -> float:
    """Return a number that is finite in float32, as a Python float."""
    if isinstance(value, bool) or not isinstance(value, _REAL_TYPES):
        raise TypeError(f"{name} must be a number, got {_describe(value)}")
    # NumPy would compare in the scalar's own dtype, and in float16 the limit is inf.
    number = value.item() if isinstance(value, np.generic) else value
    if not -FLOAT32_MAX <= number <= FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(value)


def check_bool(name: str, value: Any) -> bool:
    """Return True or False. Other values are refused, since a misplaced argument would count as true."""
    if value is True or value is False:
        return value
    if not isinstance(value, np.bool_):
        raise TypeError(f"{name} must be True or False, got {_describe(value)}")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str | None]) -> Any:
    """Return ``value``, which must be one of the ``choices``."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r:.60}")
    return value


def check_iterable(name: str, value: Any, items: str) -> list[Any]:
    """Return the items of any iterable as a list. ``items`` says what they should be."""
    if not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0:
        raise TypeError(f"{name} must be a list of {items}, got {_describe(value)}")
    return list(value)


def _describe(value: Any) -> str:
    return f"{type(value).__name__} {value!r:.60}"
