"""Changes to single layers that can be undone.

Everything is kept on the layer itself, never on its class or its config, which other models may share. So a deep copy
of a model has changes of its own.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_REPLACED = "_flashmask_replaced"


def replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a layer or a module until `restore`."""
    # Past __setattr__, where Paddle and the trainers rewrite what is assigned.
    fields = vars(owner)
    fields.setdefault(_REPLACED, {}).setdefault(name, [fields[name]] if name in fields else [])
    fields[name] = value


def restore(owner: Any) -> None:
    fields = vars(owner)
    for name, before in fields.pop(_REPLACED, {}).items():
        current = fields.pop(name, None)
        while isinstance(current, WrappedForward) and current not in before:
            current.around = None  # A LoRA model may hold on to it.
            current = current.__wrapped__
        if before:
            fields[name] = before[0]


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for the length of a ``with`` block."""
    fields = vars(owner)
    before = {name: fields[name]} if name in fields else {}
    fields[name] = value
    try:
        yield
    finally:
        del fields[name]
        fields.update(before)


class ForwardCall:
    """One call of a layer's ``forward``, whose ``arguments`` can be read and changed by name before it runs."""

    def __init__(self, forward: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        self._forward, self._bound = forward, bound
        self.arguments = bound.arguments

    def run(self) -> Any:
        return self._forward(*self._bound.args, **self._bound.kwargs)

    def given(self) -> list[str]:
        """The names of the arguments that are not None, those that a ``**kwargs`` takes included."""
        named = {name: value for name, value in self.arguments.items() if value is not None} | self._bound.kwargs
        return [name for name, value in named.items() if value is not None]


class WrappedForward:
    """Hands each call to ``around``. It keeps the signature, by which the trainers choose a dataset's columns."""

    def __init__(self, forward: Callable[..., Any], around: Callable[[ForwardCall], Any], owner: str) -> None:
        self.owner = owner
        self.__wrapped__, self.__signature__, self.__name__ = forward, inspect.signature(forward), "forward"
        self.around: Callable[[ForwardCall], Any] | None = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            call = ForwardCall(self.__wrapped__, self.__signature__.bind(*args, **kwargs))
        except TypeError as error:
            takes = ", ".join(self.__signature__.parameters)
            raise TypeError(f"{self.owner}.forward can't take this batch ({error}); it takes {takes}") from None
        return call.run() if self.around is None else self.around(call)


def wrap_forward(layer: Any, around: Callable[[ForwardCall], Any]) -> None:
    replace(layer, "forward", WrappedForward(layer.forward, around, type(layer).__name__))


class ConfigView:
    """A model's config as one layer should see it: live, but for a few settings."""

    def __init__(self, config: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _viewed=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_viewed":  # Asked for while copying.
            raise AttributeError(name)
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)
