import re
from functools import partial

import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.cli.demo import experiment


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "a.txt").write_text("".join("the cat sat. " * (1 + line % 7) + "\n" for line in range(60)))
    return tmp_path / "a.txt"


@pytest.mark.slow
def test_the_demo_trains_and_reports(flashmask, text_file):
    status, out, progress = flashmask("demo", text_file, "--seconds", 1, "--tokens", 64)
    assert status == 0 and "100%" in progress
    assert "Read 60 documents" in out and "shortest 12, median 51, longest 90" in out
    before, after = map(float, re.search(r"Loss +(\S+) -> (\S+)", out).groups())
    assert after < before
    masked, unmasked = map(float, re.findall(r"largest difference (\S+)\)", out))
    assert masked < 1e-4 < 0.01 < unmasked
    assert out.count("times the speed") == 2


def test_a_leak_between_documents_fails_the_demo(flashmask, text_file, monkeypatch):
    monkeypatch.setattr(experiment, "packed_attention", lambda batch: partial(fm.flashmask_attention, causal=True))
    monkeypatch.setattr(experiment, "_report_speed", lambda model, batch: None)
    status, out, _ = flashmask("demo", text_file, "--seconds", 0, "--tokens", 16)
    assert status == 1 and "FAILED" in out


def test_the_speed_comparison_computes_the_same_attention():
    batch, tensors = fm.FlashMaskCollator()([[1] * 5, [1] * 3]), paddle.randn([3, 1, 8, 2, 64]).unbind()
    difference = experiment.dense_attention(batch)(*tensors) - experiment.packed_attention(batch)(*tensors)
    assert float(difference.abs().max()) < 2e-5


def test_padding_is_counted_on_the_pieces_that_are_trained(capsys):
    experiment._report_padding([1, 1, 14], rows=2, tokens=10)
    out = capsys.readouterr().out
    assert "16 tokens in 2 rows of up to 10, 80.0% full" in out and "40 tokens: 60% padding" in out


def test_a_field_that_the_demo_picks_is_named(flashmask, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "train_and_report", lambda *arguments: True)
    (tmp_path / "a.jsonl").write_text('{"id": 1, "body": "text"}\n' * 4)
    status, out, _ = flashmask("demo", tmp_path / "a.jsonl")
    assert status == 0 and "Read 4 documents from the field 'body' of" in out


def test_the_help_promises_only_the_encodings_that_need_no_flag(flashmask):
    assert re.findall(r"UTF-\s*(\d+)", flashmask("demo", "--help")[1]) == ["8", "16"]


def test_bad_files(flashmask, tmp_path):
    (tmp_path / "short.txt").write_text("one\ntwo\n")
    for name, message in [("short.txt", "found 2"), ("absent.txt", "No such file"), (".", "directory")]:
        status, _, errors = flashmask("demo", tmp_path / name)
        assert status == 2 and errors.startswith("flashmask demo: error:") and message in errors
