"""The portable backend is always there, and takes every call. Its passes are in `passes`."""

from paddle import Tensor

from ..contract import AttentionParams


def unavailable() -> None:
    return None


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> None:
    return None
