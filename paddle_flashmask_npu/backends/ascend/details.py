"""What ``flashmask doctor`` says about this machine's NPUs."""

import ctypes
from collections.abc import Callable


def details() -> dict[str, Callable[[], str]]:
    """Return the label of each line, with the function that gives its text."""
    return {"chip": _chip_name}


def _chip_name() -> str:
    """Return CANN's name for the chip, such as ``"Ascend910B3"``."""
    get_name = ctypes.CDLL("libascendcl.so").aclrtGetSocName
    get_name.restype = ctypes.c_char_p
    return (get_name() or b"unknown").decode()
