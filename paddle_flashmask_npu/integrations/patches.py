"""Changes to single layers that can be undone.

Everything is kept on the layer itself, never on its class or its config, which other models may share. So a deep copy
of a model has changes of its own.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from paddle import nn

Hook = TypeVar("Hook")

# On a changed object, this attribute maps each replaced name to [its first value], or to [] if it had none.
_REPLACED = "_flashmask_replaced"


def layers(model: nn.Layer) -> list[nn.Layer]:
    """Return the model itself and every layer inside it."""
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    return model.sublayers(include_self=True)


def replace(owner: object, name: str, value: object) -> None:
    """Set an attribute of a layer or a module until `restore`."""
    # This goes past __setattr__, where Paddle and the trainers rewrite what is assigned.
    fields = vars(owner)
    first_values = fields.setdefault(_REPLACED, {})
    first_values.setdefault(name, [fields[name]] if name in fields else [])
    fields[name] = value


def restore(owner: object) -> None:
    """Undo every `replace` on this layer or module."""
    fields = vars(owner)
    for name, first_value in fields.pop(_REPLACED, {}).items():
        current = fields.pop(name, None)
        while isinstance(current, WrappedForward) and current not in first_value:
            current.hook = None  # A LoRA model may hold on to this wrapper, so it must do nothing from here on.
            current = current.__wrapped__
        if first_value:
            fields[name] = first_value[0]


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of one object for the length of a ``with`` block."""
    fields = vars(owner)
    before = {name: fields[name]} if name in fields else {}
    fields[name] = value
    try:
        yield
    finally:
        del fields[name]
        fields.update(before)


class HookedCall:
    """A call that a hook has caught. The hook can read and change its ``arguments`` by name, and then `run` it."""

    def __init__(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        self._function = function
        self._bound = bound
        self.arguments = bound.arguments

    def run(self) -> Any:
        """Call the function with the arguments as they stand, and return its result."""
        return self._function(*self._bound.args, **self._bound.kwargs)

    def takes(self, name: str) -> bool:
        """Return whether the function has a parameter of this name. `run` drops any other entry of ``arguments``."""
        return name in self._bound.signature.parameters

    def given(self) -> list[str]:
        """Return the names of the arguments that are not None, including those that a ``**kwargs`` takes."""
        named = {name: value for name, value in self.arguments.items() if value is not None} | self._bound.kwargs
        return [name for name, value in named.items() if value is not None]


class WrappedForward:
    """Stands in for a layer's ``forward``, and hands each call to a hook.

    It keeps the signature, by which the trainers choose a dataset's columns.
    """

    def __init__(self, forward: Callable[..., Any], hook: Callable[[HookedCall], Any], owner: str) -> None:
        self.__wrapped__ = forward
        self.__signature__ = inspect.signature(forward)
        self.__name__ = "forward"
        self.hook: Callable[[HookedCall], Any] | None = hook
        self.owner = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            call = HookedCall(self.__wrapped__, self.__signature__.bind(*args, **kwargs))
        except TypeError as error:
            takes = ", ".join(self.__signature__.parameters)
            raise TypeError(f"{self.owner}.forward can't take this batch ({error}); it takes {takes}") from None
        return call.run() if self.hook is None else self.hook(call)


def wrap_forward(layer: nn.Layer, hook: Callable[[HookedCall], Any]) -> None:
    """Send each call of the layer through ``hook``, until `restore`. The hook that was added last runs first."""
    replace(layer, "forward", WrappedForward(layer.forward, hook, type(layer).__name__))


def wrap_everywhere(model: nn.Layer, owner: nn.Layer, hook: Callable[[HookedCall], Any]) -> None:
    """Wrap ``owner.forward``, also where a LoRA model in ``model`` has taken that method for its own."""
    for layer in layers(model):
        method_owner = getattr(inspect.unwrap(layer.forward), "__self__", None)
        if layer is owner or method_owner is owner:
            wrap_forward(layer, hook)


def is_wrapped(layer: nn.Layer) -> bool:
    """Return whether the layer's own ``forward`` has a hook."""
    return isinstance(vars(layer).get("forward"), WrappedForward)


def hooks_of(model: nn.Layer, kind: type[Hook]) -> Iterator[Hook]:
    """Yield the hooks of one class on the model's layers. A hook that layers share comes up more than once."""
    for layer in layers(model):
        forward = vars(layer).get("forward")
        while isinstance(forward, WrappedForward):
            if isinstance(forward.hook, kind):
                yield forward.hook
            forward = forward.__wrapped__


class ConfigView:
    """A model's config as one layer should see it: a few settings differ, and all others follow the config."""

    def __init__(self, config: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _viewed=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_viewed":  # A copy asks for these before it has a config.
            raise AttributeError(name)
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)
