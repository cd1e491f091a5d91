"""The public functions, classes, methods and properties, and the examples in their docstrings."""

import doctest
import inspect
from functools import cached_property
from importlib import import_module

import numpy as np
import paddle

import paddle_flashmask_npu as fm

from .test_surface import FOR_BACKENDS, MODULES

LIBRARY_MODULES = [suffix for suffix in MODULES if not suffix.startswith(".integrations")]


def exports(modules):
    """Yield the full name and the value of each name in these modules' ``__all__``.

    ``modules`` are what follows the package's name: ``""``, ``".masks"`` and so on.
    """
    for suffix in modules:
        module = import_module(fm.__name__ + suffix)
        for name in module.__all__:
            yield f"fm{suffix}.{name}", getattr(module, name)


def public_objects(modules=LIBRARY_MODULES):
    """Return a dict from names such as ``fm.FlashMask.slice`` to objects. Each object stands under its first name."""
    found = {}
    for name, thing in exports(modules):
        if callable(thing) and thing not in found.values():
            found[name] = thing
            found |= {f"{name}.{member}": value for member, value in _members(thing)}
    return found


def _members(thing):
    """Yield the name and the function of each public method and property that a class of ours defines or inherits."""
    # Paddle calls a PyLayer's forward and backward. Users call its apply, which the class's docstring describes.
    if not inspect.isclass(thing) or issubclass(thing, paddle.autograd.PyLayer):
        return
    ours = [base for base in reversed(thing.__mro__) if base.__module__.startswith(fm.__name__)]
    members = {name: value for base in ours for name, value in vars(base).items()}
    for name, value in sorted(members.items()):
        if name.startswith("_") or name in FOR_BACKENDS or (name.startswith("on_") and "Callback" in thing.__name__):
            continue  # A Trainer, and no user, calls a callback's on_... methods.
        if isinstance(value, property | cached_property):
            yield name, value
        elif inspect.isroutine(value):
            yield name, getattr(thing, name)


def function_behind(thing):
    """Return the function that implements a public object: itself, a property's getter, or a constructor of ours."""
    if inspect.isclass(thing):
        return thing.__init__ if getattr(thing.__init__, "__module__", "").startswith(fm.__name__) else None
    if isinstance(thing, property):
        return thing.fget
    return thing.func if isinstance(thing, cached_property) else thing


def names_with_examples(modules=LIBRARY_MODULES):
    return [name for name, thing in public_objects(modules).items() if ">>>" in (inspect.getdoc(thing) or "")]


def run_examples(name, modules=LIBRARY_MODULES):
    """Run the ``>>>`` lines of one public name, with ``np``, ``paddle`` and ``fm`` defined, and check their output."""
    docstring = inspect.getdoc(public_objects(modules)[name])
    test = doctest.DocTestParser().get_doctest(docstring, {"np": np, "paddle": paddle, "fm": fm}, name, None, None)
    assert not any(example.options.get(doctest.SKIP) for example in test.examples), f"{name} skips an example"
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    results = runner.run(test, out=report.append)
    assert results.attempted and not results.failed, "".join(report)
