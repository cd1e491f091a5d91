"""Every Python example in the README and the docs runs, and every link between them leads somewhere."""

import re

import pytest

from .pages import PAGES, ROOT, python_blocks

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.slow
@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for runner, code in python_blocks(page):
        if runner:
            assert page.name in (ROOT / runner).read_text(encoding="utf-8"), f"{runner} doesn't run {page.name}"
        else:
            exec(compile(code, str(page), "exec"), namespace)


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S))
    assert [target for target in targets if not (page.parent / target).exists()] == []
