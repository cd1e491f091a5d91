import os
import subprocess
import sys

import numpy as np
import pytest

from paddle_flashmask_npu.masks.gallery import FAMILIES, MANY_RUNS, example


def test_a_small_mask_is_drawn_cell_for_cell(flashmask):
    status, out, _ = flashmask("show", "causal-document", "--lengths", 2, 1)
    assert status == 0
    assert out.splitlines()[:4] == ["causal_document: 3 tokens, 4 visible pairs (44.4%)", "██· ·", "████·", "· · ██"]


@pytest.mark.parametrize("family", FAMILIES + MANY_RUNS)
def test_every_family(flashmask, monkeypatch, family):
    monkeypatch.setenv("COLUMNS", "80")
    drawn = [[glyph == "█" for glyph in line[::2]] for line in flashmask("show", family)[1].splitlines()[1:-1]]
    np.testing.assert_array_equal(drawn, example(family, [10, 4, 12, 6]).to_dense()[0, 0])


def test_a_long_mask_is_shaded_to_fit_the_terminal(flashmask, monkeypatch):
    monkeypatch.setenv("COLUMNS", "6")
    assert flashmask("show", "causal", "--lengths", 3000)[1].splitlines()[1:4] == ["▒▒· ·", "██▒▒·", "████▒▒"]


@pytest.mark.slow
def test_an_image_file(flashmask, tmp_path):
    pytest.importorskip("matplotlib")
    assert flashmask("show", "eviction", "-o", tmp_path / "mask.png")[0] == 0
    assert (tmp_path / "mask.png").read_bytes().startswith(b"\x89PNG")
    status, _, errors = flashmask("show", "eviction", "-o", tmp_path / "absent" / "mask.png")
    assert status == 2 and "absent" in errors


def test_an_image_without_matplotlib(flashmask, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, errors = flashmask("show", "full", "-o", tmp_path / "mask.png")
    assert status == 2 and "pip install matplotlib" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["diagonal"], "causal_document"),
        (["full", "--lengths", "0"], "from 1 to"),
        (["full", "--lengths", 2**24, 1], "16777216"),
    ],
)
def test_bad_arguments(flashmask, arguments, message):
    status, _, errors = flashmask("show", *arguments)
    assert status == 2 and message in errors


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "expected"), [([], "doctor"), (["--help"], "demo"), (["show", "full"], "####")])
def test_help_and_show_need_neither_paddle_nor_unicode(arguments, expected):
    command = [sys.executable, "-X", "importtime", "-m", "paddle_flashmask_npu.cli", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and expected in done.stdout
    assert "numpy" in imported and "paddle" not in imported
