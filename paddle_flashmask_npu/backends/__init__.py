"""The implementations of attention. `contract` says what each must provide, and `registry` lists them."""

from .registry import DEVICE_OF_BACKEND, FALLBACK, ON_REQUEST_ONLY, check_name, choose, choose_nsa, load, names_for

__all__ = [
    "DEVICE_OF_BACKEND",
    "FALLBACK",
    "ON_REQUEST_ONLY",
    "check_name",
    "choose",
    "choose_nsa",
    "load",
    "names_for",
]
