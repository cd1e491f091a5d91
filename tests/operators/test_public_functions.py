"""Every public function under the default to_static."""

import ast
import doctest
import inspect

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from ..docstrings import names_with_examples, public_objects

# A picture's example writes a file, and doesn't belong in a model.
NAMES = [name for name in names_with_examples() if not name.endswith(".plot")]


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
