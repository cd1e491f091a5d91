"""Attention from ordinary Paddle operations, tile by tile. It runs on any device, in memory linear in the length."""

from paddle import Tensor

from ..contract import AttentionParams
from .passes import backward, forward

__all__ = ["backward", "forward", "refusal", "unavailable"]


def unavailable() -> None:
    return None


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> None:
    return None
