"""The compiled kernel, through ctypes. `launch` queues it on Paddle's current stream."""

import ctypes
import re
from ctypes import byref, c_char_p, c_int64, c_uint32, c_void_p
from functools import lru_cache

from ..._core.paddle_compat import DType, Place
from ..._core.tensors import FLOAT_DTYPES
from ..ascend import aclnn
from . import compiler
from .structs import LaunchArgs

# The first 910 also had a model named "Ascend910B", with no digit after it. Its cores are of another kind.
_CHIPS = re.compile(r"Ascend910(B\d|_93)")


@lru_cache
def missing() -> str | None:
    """Return why the kernel can't be built on this machine, or None if it can."""
    try:
        compiler.find_toolkit()
    except FileNotFoundError as error:
        return str(error)
    return aclnn.missing()


def count_groups(dtype: DType, place: Place) -> int:
    """Return how many groups of one cube core and two vector cores the device has."""
    return _count_groups(FLOAT_DTYPES[dtype], place.custom_device_id())


def launch(args: LaunchArgs, dtype: DType, place: Place) -> None:
    """Queue the kernel. The caller holds every tensor until this returns, and from then on the stream's order does."""
    library = _load(FLOAT_DTYPES[dtype])
    stream = aclnn.current_stream(place)
    with aclnn.device_context(place.custom_device_id()):
        _check("rtGetC2cCtrlAddr", library.flashmask_launch(byref(args), c_void_p(stream)))


@lru_cache
def _count_groups(dtype: str, device: int) -> int:
    groups = c_int64()
    _check("aclGetDeviceCapability", _load(dtype).flashmask_count_groups(c_uint32(device), byref(groups)))
    return groups.value


@lru_cache
def _load(dtype: str) -> ctypes.CDLL:
    """Build and load the kernel for a dtype's name. Raise if this machine's chip could not run it."""
    library = ctypes.CDLL(str(compiler.build(compiler.find_toolkit(), dtype)))
    library.flashmask_chip_name.restype = c_char_p
    chip = (library.flashmask_chip_name() or b"unknown").decode()
    if not _CHIPS.match(chip):
        raise RuntimeError(f"the pto backend runs on Atlas A2 and A3 chips, but this one is {chip}; use 'ascend'")
    return library


def _check(function: str, status: int) -> None:
    if status:
        raise RuntimeError(f"{function} failed with status {status}")
