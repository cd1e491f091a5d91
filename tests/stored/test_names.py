"""Every public name of version 0.1.0 exists, and takes every call that it took."""

import ast
import inspect
from importlib import import_module
from pathlib import Path

import pytest

from ..test_surface import MODULES

RELEASED = (Path(__file__).with_name("0.1.0") / "public_surface.txt").read_text().splitlines()

CORRECTED_DEFAULTS = {
    # "mean" made fleet's optimizer step too far. None chooses by the group, and is "mean" wherever that was right.
    "fm.parallel.ContextParallel.mean_loss": {"grad_reduction"},
}


def find(full_name):
    """The public thing of this name. An attribute that only instances have gives None."""
    suffix = max((suffix for suffix in MODULES if full_name.startswith(f"fm{suffix}.")), key=len)
    module = import_module("paddle_flashmask_npu" + suffix)
    name, _, member = full_name.removeprefix(f"fm{suffix}.").partition(".")
    assert name in module.__all__
    thing = getattr(module, name)
    if not member:
        return thing
    annotated = any(member in inspect.get_annotations(base) for base in thing.__mro__)
    assert annotated or hasattr(thing, member)
    return getattr(thing, member, None)


def broken_calls(old_parameters, function, corrected=()):
    """The ways in which ``function`` fails a caller who knows it as ``old_parameters``, such as ``"(a, *, b=1)"``."""
    old = ast.parse(f"def old{old_parameters}: ...").body[0].args
    positional = [argument.arg for argument in old.args]
    names = positional + [argument.arg for argument in old.kwonlyargs]
    defaults = [None] * (len(positional) - len(old.defaults)) + old.defaults + old.kw_defaults
    new = inspect.signature(function).parameters

    faults = []
    if [name for name in new if new[name].kind is new[name].POSITIONAL_OR_KEYWORD][: len(positional)] != positional:
        faults.append("positional arguments moved")
    for name, default in zip(names, defaults, strict=True):
        if name not in new:
            faults.append(f"{name} is gone")
        elif default is not None and name not in corrected and new[name].default != ast.literal_eval(default):
            faults.append(f"the default of {name} changed")
    for name, parameter in new.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in names and parameter.default is parameter.empty and not variadic:
            faults.append(f"{name} is new and required")
    return faults


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_name_takes_the_calls_that_it_took(line):
    name, bracket, parameters = line.partition("(")
    thing = find(name)
    if bracket:
        function = thing.__init__ if inspect.isclass(thing) else thing
        assert broken_calls(bracket + parameters, function, CORRECTED_DEFAULTS.get(name, ())) == []


@pytest.mark.parametrize(
    ("function", "faults"),
    [
        (lambda a, b=1, c=2, *, d=3: None, []),
        (lambda a, *, b=1, c=2: None, ["positional arguments moved"]),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, b, *, c=2: None, ["the default of b changed"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and required"]),
    ],
)
def test_a_broken_call_is_noticed(function, faults):
    assert broken_calls("(a, b=1, *, c=2)", function) == faults
