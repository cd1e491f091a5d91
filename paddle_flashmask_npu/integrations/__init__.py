"""Hooks for the trainers. Each module imports without its trainer, and changes nothing until it is called."""

from . import paddleformers, paddlenlp

__all__ = ["paddleformers", "paddlenlp"]
