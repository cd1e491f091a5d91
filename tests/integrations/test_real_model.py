"""SmolLM2's real weights, which are downloaded, and the example that fine-tunes them."""

import json
import runpy

import numpy as np
import paddle
import pytest

from ..pages import ROOT
from .trainers import NAME, documents, hooks, logits, packed

pytestmark = pytest.mark.slow
example = runpy.run_path(str(ROOT / "examples" / "finetune.py"))
RECORDS = [
    {"prompt": "Name a colour.", "response": "Flashmask green."},
    {
        "messages": [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "Packed greetings."},
            {"role": "user", "content": "再见"},
            {"role": "assistant", "content": "再见!"},
        ]
    },
    {"text": "Rows are packed end to end."},
]


@pytest.fixture(scope="module")
def folder():
    return example["model_folder"](example["DEFAULT_MODEL"])


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    return path


def test_a_known_logit_from_inside_a_pack_and_fine_tuning(folder, data, tmp_path, monkeypatch):
    model = example["load_model"](NAME, folder)
    hooks.enable(model)
    before, after = documents([11, 4])
    batch = packed(example["JsonLines"](data, folder).samples)
    with paddle.no_grad():
        # "The capital of France is", and then " Paris".
        scores = logits(model, packed([before, {"input_ids": [504, 3575, 282, 4649, 314]}, after]))[0, 15].numpy()
        first_loss = float(model(**batch, return_dict=True).loss)
    assert scores.argmax() == 7042
    assert scores.max() == pytest.approx(15.965, abs=1e-3)

    monkeypatch.setitem(example["main"].__globals__, "load_model", lambda *_: model)  # Loading it once is enough.
    options = ["--model", str(folder), "--trainer", NAME, "--output", str(tmp_path / "out"), "--epochs", "2"]
    example["main"]([str(data), *options])
    with paddle.no_grad():
        assert float(model(**batch, return_dict=True).loss) < 0.8 * first_loss
    assert (tmp_path / "out" / "config.json").exists()


def test_the_example_trains_only_on_replies(folder, data):
    dataset = example["JsonLines"](data, folder)
    labels = packed(dataset.samples)["labels"].numpy()[0]
    text = dataset.tokenizer.decode(labels[np.flatnonzero(labels >= 0)], skip_special_tokens=False)
    assert text.split("<|im_end|>\n") == [
        "Flashmask green.",
        "Packed greetings.",
        "再见!",
        "ows are packed end to end.<|im_end|>",
    ]
    data.write_text('{"text": "Fine."}\n{"question": "What?"}\n')
    with pytest.raises(SystemExit, match=r"data\.jsonl:2 needs text"):
        example["JsonLines"](data, folder)


def test_the_example_downloads_every_shard_by_name(tmp_path, monkeypatch):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}})
    hub = dict.fromkeys(
        ["config.json", "tokenizer.json", "tokenizer_config.json", "1.safetensors", "2.safetensors"], ""
    )
    hub["model.safetensors.index.json"] = index

    def download(model, name):
        if name not in hub:
            raise example["EntryNotFoundError"](name)
        (tmp_path / name).write_text(hub[name])
        return tmp_path / name

    monkeypatch.setitem(example["model_folder"].__globals__, "hf_hub_download", download)
    assert {path.name for path in example["model_folder"]("some/model").iterdir()} == hub.keys()
