"""Every causal model of the installed trainer, against its own eager attention on each sample alone and uncached."""

import re
import warnings
from functools import cache
from importlib import import_module

import numpy as np
import paddle
import pytest

from paddle_flashmask_npu.integrations.models import repair_model
from paddle_flashmask_npu.integrations.probe import probe
from paddle_flashmask_npu.integrations.structure import is_decoder

from ..pages import ROOT
from . import catalog
from .jobs import loss_of
from .scenarios import FULL_RECOMPUTE
from .test_models import backward
from .trainers import INDICES, NAME, RELEASE, VOCABULARY, assert_close, documents, hooks, logits, packed, tensors

pytestmark = pytest.mark.slow

SAMPLES = documents([9, 1, 14, 6])
FOUND = catalog.causal_models()


@cache
def documented():
    """For each package in the docs' table, its cell in this release's column: "Works", "Refused" or "Can't run"."""
    page = (ROOT / "docs" / "trainers.md").read_text(encoding="utf-8")
    table = page[page.index("| Model | Package |") :].partition("\n\n")[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    column = next(number for number, cell in enumerate(header) if cell.endswith(RELEASE))
    return {package: row[column] for row in rows if row[column] for package in re.findall("`(.+?)`", row[2])}


def run_alone(model, sample):
    length = len(sample["input_ids"])
    positions = np.expand_dims(sample.get("position_ids", np.arange(length)), -2)
    if catalog.has_images(model):
        positions = np.broadcast_to(positions, (3, 1, length)).copy()
    batch = {"input_ids": [sample["input_ids"]], "attention_mask": [[1] * length], "position_ids": positions}
    return logits(model, tensors(sample | batch))


def reference(package, name):
    """The stock model, with its own faults mended."""
    stock = catalog.build(package, name)
    repair_model(stock, hooks._LIBRARY)
    return stock


@cache
def stock_failure(package, name):
    """Why the library itself can't build and run this model here, if it can't."""
    try:
        run_alone(reference(package, name), SAMPLES[0])
    except Exception as error:
        return repr(error)[:300]
    return None


@pytest.fixture(params=FOUND, ids=[name for _, name in FOUND])
def models(request):
    if failure := stock_failure(*request.param):
        pytest.skip(failure)
    model = catalog.build(*request.param)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "No small copy")
        hooks.enable(model)
    return model, reference(*request.param)


def test_the_docs_table_says_which_models_run():
    running = {package for package, name in FOUND if stock_failure(package, name) is None}
    found = {package.split(".")[0]: "Works" if package in running else "Can't run" for package, _ in FOUND}
    assert found == {package: cell for package, cell in documented().items() if cell != "Refused"}
    assert len(running) >= 5


def test_packed_logits_and_gradients(models):
    model, stock = models
    samples = SAMPLES
    if catalog.has_images(model):
        samples = [catalog.with_image(stock, SAMPLES[0], 4, 2), catalog.with_image(stock, SAMPLES[2], 4, 6)]
    expected = paddle.concat([run_alone(stock, sample) for sample in samples], axis=1)
    actual = logits(model, packed(samples, pad_to_multiple_of=16))[:, : expected.shape[1]]
    assert_close(actual, expected)
    assert_same_gradients(backward(model, actual), backward(stock, expected))


def assert_same_gradients(actual, expected):
    # An expert that only the padding chose has a gradient of zeros in place of none.
    assert_close(actual, {key: np.zeros_like(value) for key, value in actual.items()} | expected)


def left_padded(model, prompts):
    length = max(map(len, prompts))
    real = np.array([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    ids = np.zeros_like(real)
    ids[real == 1] = np.concatenate(prompts)
    return {"input_ids": ids, "attention_mask": real, "position_ids": np.maximum(real.cumsum(1) - 1, 0)}


def test_left_padded_logits_and_gradients(models):
    model, stock = models
    batch = left_padded(model, [sample["input_ids"] for sample in SAMPLES])
    actual = logits(model, tensors(batch))[paddle.to_tensor(batch["attention_mask"] == 1)].unsqueeze(0)
    expected = paddle.concat([run_alone(stock, sample) for sample in SAMPLES], axis=1)
    assert_close(actual, expected)
    assert_same_gradients(backward(model, actual), backward(stock, expected))


def test_left_padded_cached_steps(models):
    model, stock = models
    model.eval()
    stock.eval()
    samples = documents([13, 8])
    batch = left_padded(model, [sample["input_ids"] for sample in samples])
    cache = None
    if NAME == "paddleformers" and not RELEASE.startswith("0."):  # Its Llama doesn't return the cache that it makes.
        cache = import_module(f"{NAME}.transformers.cache_utils").DynamicCache(config=model.config)
    steps = []
    with paddle.no_grad():
        for start, end in [(0, 8), (8, 11), (11, 12), (12, 13)]:
            step = {key: value[:, 0 if key == "attention_mask" else start : end] for key, value in batch.items()}
            output = model(**tensors(step), past_key_values=cache, use_cache=True, return_dict=True)
            cache = cache if output.past_key_values is None else output.past_key_values
            steps.append(output.logits)
        for row, sample in enumerate(samples):
            assert_close(paddle.concat(steps, axis=1)[row, -len(sample["input_ids"]) :], run_alone(stock, sample)[0])


def test_the_probe_tries_out_a_config_of_full_size(models):
    model, _ = models
    decoder = next(filter(is_decoder, model.sublayers()))
    config = type(decoder.config)(dtype="bfloat16", _attn_implementation="flashmask", use_flash_attention=True)
    config.update({"tensor_parallel_degree": 2, "tensor_model_parallel_size": 2, "sequence_parallel": True})
    if catalog.has_images(model):  # Only a checkpoint's config has these.
        rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 10000.0}
        config.update({"rope_scaling": rope, "rope_parameters": rope})
    elif hasattr(config, "v_head_dim"):
        config.update({"rope_scaling": decoder.config.rope_scaling})
    copies = []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "No small copy")
        fault = probe(
            type(decoder),
            config,
            repair=lambda copy: copies.append(copy) or repair_model(copy, hooks._LIBRARY),
            enable=hooks.enable,
        )
    assert fault is None
    assert sum(int(parameter.size) for parameter in copies[0].parameters()) < 2_000_000


def test_the_loss_is_one_number_and_zero_without_labels(models):
    model, stock = models
    batch = packed(SAMPLES)
    scores = paddle.concat([run_alone(stock, sample) for sample in SAMPLES], axis=1)
    counted = batch["labels"] != -100
    expected = paddle.nn.functional.cross_entropy(scores[counted], batch["labels"][counted])
    assert_close(loss_of(model(**batch)), expected)
    assert_close(model(**batch, return_dict=True).loss, expected)
    assert float(loss_of(model(**packed(documents([1, 1]))))) == 0


def test_documents_stay_apart_without_positions(models):
    model, _ = models
    batch = packed(SAMPLES)
    expected = logits(model, batch)
    numbers = paddle.to_tensor([np.repeat([1, 2, 3, 4], [9, 1, 14, 6])])
    assert_close(logits(model, {"input_ids": batch["input_ids"], INDICES: batch[INDICES]}), expected)
    assert_close(logits(model, {"input_ids": batch["input_ids"], "attention_mask": numbers}), expected)


def greedy_tokens(stock, sample, count):
    ids = list(sample["input_ids"])
    for _ in range(count):
        scores = run_alone(stock, {"input_ids": ids})[0, -1]
        ids.append(int(scores.argmax()))
    return ids[-count:]


@pytest.mark.parametrize("lengths", [[9], [9, 6]])
def test_generate_finds_the_padding_by_itself(models, lengths):
    model, stock = models
    model.eval()
    stock.eval()
    samples = documents(lengths)
    ids = left_padded(model, [sample["input_ids"] for sample in samples])["input_ids"]
    never = VOCABULARY  # No token ends an answer early.
    options = {"decode_strategy": "greedy_search", "use_cache": True, "pad_token_id": 0, "eos_token_id": never}
    tokens = model.generate(paddle.to_tensor(ids), max_new_tokens=4, **options)[0]
    assert tokens.tolist() == [greedy_tokens(stock, sample, 4) for sample in samples]


def test_recompute_changes_no_gradient(models, request):
    model, _ = models
    recomputed = catalog.build(*request.node.callspec.params["models"], **FULL_RECOMPUTE)
    for layer in recomputed.sublayers():
        if hasattr(layer, "enable_recompute"):  # As the older Trainers do.
            layer.enable_recompute = True
    hooks.enable(recomputed)
    batch = packed(SAMPLES)
    assert_close(backward(recomputed, logits(recomputed, batch)), backward(model, logits(model, batch)))
