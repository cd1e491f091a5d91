"""Imports point one way, and importing the package has no side effects."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest

from .pages import ROOT

PACKAGE = "paddle_flashmask_npu"
LAYERS = [
    {"_core"},
    {"masks", "_batching"},
    {"backends", "pylayers", "alibi", "packing"},
    {"_dispatch", "padding", "collator"},
    {"attention"},
    {"parallel", "nsa"},
    {"integrations"},
    {"installation"},
    {"cli"},
]
"""A part may import only from the layers before its own."""


def imported_parts(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{origin}.{name}" for name in names]
        yield from (name.split(".")[1] for name in names if name.startswith(PACKAGE + "."))


def test_imports_point_one_way():
    layer_of = {"__version__": -1} | {part: number for number, layer in enumerate(LAYERS) for part in layer}
    wrong = []
    for path in (ROOT / PACKAGE).rglob("*.py"):
        own = path.relative_to(ROOT / PACKAGE).parts[0].removesuffix(".py")
        if own != "__init__":
            others = set(imported_parts(path)) - {own}
            wrong += [f"{path.name} in {own} imports {part}" for part in others if layer_of[part] >= layer_of[own]]
    assert wrong == []


def loaded_after(code, modules):
    script = f"import sys, paddle_flashmask_npu as fm\n{code}\nprint(*sorted({modules} & set(sys.modules)))"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_masks_and_plans_need_no_paddle():
    code = "from paddle_flashmask_npu.parallel import make_plan; m = fm.masks.causal(9); fm.explain(m), make_plan(m, 2)"
    assert loaded_after(code, {"paddle", "matplotlib"}) == []


@pytest.mark.slow
def test_no_public_name_loads_an_optional_dependency():
    code = "from paddle_flashmask_npu import *; import paddle_flashmask_npu.integrations"
    assert loaded_after(code, {"paddle", "matplotlib", "paddlenlp", "paddleformers", "triton", "torch"}) == ["paddle"]


PRIVATE_PADDLE = re.compile(
    r"paddle\.(base|_[^_]\w*|framework\.(_|core))\b|from paddle\S* import .*\b_\w|collective\._|\b_hcg\b"
    r"|\._(equals|copy_to|share_\w+|is_shared_\w+|register_\w+)\("
)


def test_private_paddle_calls_live_in_one_file():
    sources = (ROOT / PACKAGE).rglob("*.py")
    users = [path.name for path in sources if PRIVATE_PADDLE.search(path.read_text(encoding="utf-8"))]
    assert users == ["paddle_compat.py"]
