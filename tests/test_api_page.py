"""Every public name has a complete docstring, and docs/api.md holds the current ones."""

import ast
import inspect
import re

import pytest

from . import api_page
from .docstrings import function_behind, public_objects
from .test_surface import MODULES

PUBLIC = public_objects(MODULES)


def faults(thing):
    """Yield what a public function's, class's, method's or property's documentation lacks."""
    docstring = api_page.parse_docstring(thing)
    sections = {section.args[0]: section.description for section in docstring.meta}
    if not docstring.short_description:
        yield "a summary"
    if ">>> " not in sections.get("examples", ""):
        yield "an example"

    definition = api_page.definition(thing)
    if definition is None:
        return
    arguments = [name for name in inspect.signature(function_behind(thing)).parameters if name not in ("self", "cls")]
    described = [row.arg_name.lstrip("*") for row in docstring.params if row.args[0] == "param" and row.description]
    if sorted(described) != sorted(arguments):
        yield f"matching Args for {sorted(set(arguments) ^ set(described))}"

    return_type = "Any" if definition.returns is None else ast.unparse(definition.returns).strip("'")
    if any(re.fullmatch(r"(typing\.)?Any|object", option) for option in return_type.split(" | ")):
        yield "a return type"
    if callable(thing) and return_type != "None" and not (sections.get("returns") or sections.get("yields")):
        yield "Returns"


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_is_complete(name):
    assert list(faults(PUBLIC[name])) == []


def test_an_incomplete_docstring_is_found():
    def function(first, *, second) -> "int | Any":  # noqa: F821
        """Do something.

        Args:
            first: It is described.
            third: It doesn't exist.
        """

    assert list(faults(function)) == ["an example", "matching Args for ['second', 'third']", "a return type", "Returns"]


def test_the_page_loses_no_word_of_a_docstring():
    """The parser skips a section that it doesn't know, and text that follows a section without its indent."""
    page = " ".join(re.findall(r"\w+", api_page.render()))
    lines = [line for thing in PUBLIC.values() for line in inspect.getdoc(thing).splitlines() if " " in line.strip()]
    assert [line for line in lines if " ".join(re.findall(r"\w+", line)) not in page] == []


def test_the_page_is_current():
    assert api_page.PAGE.read_text(encoding="utf-8") == api_page.render(), "run python -m tests.api_page"
