"""The faults of single PaddleNLP models. `QUIRKS` says which class gets which function."""

from ..library import Quirk
from . import common

QUIRKS = (
    *common.QUIRKS,
    Quirk(package="qwen2", class_name="Qwen2Attention", check=common.check_positions_are_kept),
)
