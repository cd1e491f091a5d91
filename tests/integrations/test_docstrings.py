"""The examples in the docstrings of the hooks for the trainer under test."""

import pytest

from ..docstrings import public_objects, run_examples
from .trainers import NAME

MODULES = [f".integrations.{NAME}"]


@pytest.mark.parametrize("name", public_objects(MODULES))
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(name, MODULES)
