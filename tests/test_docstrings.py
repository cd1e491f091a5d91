"""Every example in a public docstring runs. Those of the integrations run from tests/integrations."""

import pytest

from .docstrings import names_with_examples, run_examples


@pytest.mark.parametrize("name", names_with_examples())
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(name)
