"""Writes docs/api.md from the public docstrings. After changing one, run ``python -m tests.api_page``."""

import ast
import inspect
import re
import textwrap

import docstring_parser
from docstring_parser import google

from .docstrings import exports, function_behind, public_objects
from .pages import ROOT
from .test_surface import MADE_BY_FUNCTIONS, MODULES

PAGE = ROOT / "docs" / "api.md"

_INTRODUCTION = """\
# API reference

This page describes every public function and class. It is generated from their docstrings by
`python -m tests.api_page`, and the tests run each example. The examples assume these imports:

```pycon
>>> import numpy as np
>>> import paddle
>>> import paddle_flashmask_npu as fm
```"""
_LINE_LENGTH = 100
_NOTES = google.Section("Note", "note", google.SectionType.SINGULAR)
# The parser would read a type into whatever precedes a colon in these sections. Our types stand in the signatures.
_PROSE = [google.Section(title, title.lower(), google.SectionType.SINGULAR) for title in ("Returns", "Yields")]
_PARSER = google.GoogleParser([*google.DEFAULT_SECTIONS, *_PROSE, _NOTES])


def parse_docstring(thing):
    """Return the sections of a Google-style docstring."""
    return _PARSER.parse(inspect.getdoc(thing) or "")


def definition(thing):
    """Return the syntax tree of a function, property or constructor, or None for a class that users don't construct.

    The source spells annotations as they were written. Their ``repr`` differs between versions of Python and NumPy.
    """
    function = function_behind(thing)
    if function is None or getattr(thing, "__name__", None) in MADE_BY_FUNCTIONS:
        return None
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def render():
    """Return the whole page: an index, then the entries of each module."""
    objects = public_objects(MODULES)
    index = ["| Name | Summary |", "|---|---|"]
    entries = []
    module_in_progress = None
    for name, thing in objects.items():
        owner = name.rpartition(".")[0]
        is_member = owner in objects
        if not is_member:
            anchor = name.lower().replace(".", "")
            index.append(f"| [`{name}`](#{anchor}) | {_table_cell(parse_docstring(thing).short_description or '')} |")
            if owner != module_in_progress:
                module_in_progress = owner
                entries.append(f"## Module `{owner}`")
        entries += [f"{'####' if is_member else '###'} `{name}`", *_entry(name, thing)]
    return "\n\n".join([_INTRODUCTION, "\n".join(index), *entries]) + "\n"


def _entry(name, thing):
    """Yield the Markdown blocks that describe one public name."""
    docstring = parse_docstring(thing)
    if signature := _signature(name.rpartition(".")[2], thing):
        yield f"```text\n{signature}\n```"
    if docstring.description:
        yield _markdown(docstring.description)
    if aliases := [f"`{alias}`" for alias, exported in exports(MODULES) if exported is thing and alias != name]:
        yield f"It is also named {' and '.join(aliases)}."
    for kind, heading in (("param", "Argument"), ("attribute", "Attribute")):
        rows = [
            f"| `{row.arg_name}` | {_table_cell(row.description)} |" for row in docstring.params if row.args[0] == kind
        ]
        if rows:
            yield "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])
    for section in docstring.meta:
        if isinstance(section, docstring_parser.DocstringRaises):
            yield f"**Raises** `{section.type_name}`: {_markdown(section.description)}"
        elif section.args[0] == "examples":
            yield f"**Example:**\n\n{_markdown(section.description)}"
        elif not isinstance(section, docstring_parser.DocstringParam):
            yield f"**{section.args[0].capitalize()}:** {_markdown(section.description)}"


def _signature(name, thing):
    """Return ``name(arguments) -> type``, without ``self``, or ``name: type`` for a property."""
    node = definition(thing)
    if node is None:
        return None
    if not callable(thing):
        return f"{name}: {_annotation(node.returns)}"
    returns = "" if inspect.isclass(thing) else f" -> {_annotation(node.returns)}"
    arguments = list(_arguments(node.args))
    one_line = f"{name}({', '.join(arguments)}){returns}"
    if len(one_line) <= _LINE_LENGTH:
        return one_line
    return "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), f"){returns}"])


def _arguments(node):
    """Yield each argument of an `ast.arguments` as it is declared, and the star before the keyword-only ones."""

    def declared(argument, default=None):
        text = f"{argument.arg}: {_annotation(argument.annotation)}"
        return text if default is None else f"{text} = {ast.unparse(default)}"

    defaults = [None] * (len(node.args) - len(node.defaults)) + node.defaults
    for argument, default in zip(node.args, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            yield declared(argument, default)
    if node.vararg or node.kwonlyargs:
        yield "*" + (declared(node.vararg) if node.vararg else "")
    yield from map(declared, node.kwonlyargs, node.kw_defaults)
    if node.kwarg:
        yield "**" + declared(node.kwarg)


def _annotation(node):
    """Return an annotation's text, without the quotes of a forward reference."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)


def _markdown(text):
    """Convert a docstring's text: fence the examples, and give code and literal blocks Markdown's marks."""
    paragraphs = []
    for paragraph in re.split(r"\n\n+", text.strip("\n")):
        prose, prompt, example = paragraph.partition(">>> ")
        if prose.strip():
            paragraphs.append(re.sub(r"::$", ":", prose.rstrip().replace("``", "`")))
        if prompt:
            paragraphs.append(f"```pycon\n{prompt}{example.rstrip()}\n```")
    return "\n\n".join(paragraphs)


def _table_cell(text):
    return " ".join(_markdown(text).split()).replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
