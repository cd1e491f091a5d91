"""Every public function under the default to_static."""

import ast
import doctest
import inspect
import re

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu._core import untraced

from ..docstrings import public_objects

# Translating an example takes about a second, so one of each kind stands for the rest.
NAMES = [
    "fm.FlashMask",
    "fm.FlashMask.from_dense",
    "fm.NativeSparseAttention.forward",
    "fm.index_first_axis",
    "fm.parallel.ContextParallel.attention",
    "fm.unpad_input",
    "fm.varlen_attention",
]
OUTSIDE_MODELS = re.compile(r"plot|install|Sampler|Collator|pack_stream|mesh_group")


def test_every_function_that_a_model_may_call_is_untraced():
    functions = {
        name: thing for name, thing in public_objects().items() if inspect.isfunction(thing) or inspect.ismethod(thing)
    }
    traced = [name for name, function in functions.items() if function.__code__.co_filename != untraced.__file__]
    assert [name for name in traced if not OUTSIDE_MODELS.search(name)] == []


def example_as_function(name):
    """Return a function that runs a docstring's example, and returns the value of each expression in it."""
    examples = doctest.DocTestParser().get_examples(inspect.getdoc(public_objects()[name]))
    module = ast.parse("def example():\n    shown = []\n    return shown")
    statements = []
    for statement in ast.parse("".join(example.source for example in examples if not example.exc_msg)).body:
        is_expression = isinstance(statement, ast.Expr)
        source = ast.unparse(statement).removeprefix("print")
        statements += ast.parse(f"shown.append({source})").body if is_expression else [statement]
    module.body[0].body[1:1] = statements
    names = {"np": np, "paddle": paddle, "fm": fm, "__name__": __name__}
    exec(compile(ast.unparse(module), name, "exec"), names)
    return names["example"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_example_gives_the_same_under_to_static(name, device):
    if device != "cpu":
        pytest.skip("the examples are for the CPU")
    example = example_as_function(name)
    assert repr(paddle.jit.to_static(example, full_graph=False)()) == repr(example())
