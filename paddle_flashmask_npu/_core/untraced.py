"""Keeping ``paddle.jit.to_static`` out of our functions, which read tensors on the host and call native code."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def untraced(function: Callable[P, T], in_static_graph: Callable[..., Any] | None = None) -> Callable[P, T]:
    """Decorate a public function, so that the default ``to_static`` runs it as it is, between two graphs.

    While a full graph is being built, ``in_static_graph`` takes the call. Without one, the function runs at once if
    it is given no symbolic tensor, and raises otherwise.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if sys.modules.get("paddle") is None:  # Masks and plans work without it.
            return function(*args, **kwargs)
        compat = _paddle_compat()
        translator = compat.set_frame_translator(None)
        try:
            if compat.in_dynamic_mode():
                return function(*args, **kwargs)
            if in_static_graph is not None:
                return in_static_graph(*args, **kwargs)
            _refuse_symbolic_tensors(function.__qualname__, [args, kwargs])
            with compat.dynamic_mode():
                return function(*args, **kwargs)
        finally:
            compat.set_frame_translator(translator)

    if sys.modules.get("paddle") is not None:
        sys.modules["paddle"].jit.not_to_static(wrapper)  # Or full_graph=True would rewrite its source.
    return wrapper


def untraced_value_class(value_class: type[T]) -> type[T]:
    """Decorate a public class that hashes by its contents, so that ``to_static`` can meet its constructor."""
    target: Any = value_class
    hash_contents = target.__hash__

    def hash_if_built(self: T) -> int:
        # to_static asks whether a new object is hashable before it calls __init__.
        if not vars(self):
            raise TypeError(f"a {value_class.__name__} has no hash until it is built")
        return hash_contents(self)

    target.__hash__ = hash_if_built
    target.__init__ = untraced(target.__init__)
    return value_class


@cache
def _paddle_compat() -> ModuleType:
    return import_module(".paddle_compat", __package__)


def _refuse_symbolic_tensors(name: str, arguments: list[Any]) -> None:
    paddle = sys.modules["paddle"]
    if any(isinstance(argument, paddle.pir.Value) for argument in paddle.utils.flatten(arguments)):
        raise TypeError(
            f"{name} can't be part of a static graph, because no Paddle operator does its work; call it outside the "
            "graph, or use to_static without full_graph=True. Only flashmask_attention becomes an operator"
        )
