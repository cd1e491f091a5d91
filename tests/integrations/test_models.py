"""An enabled model against the same model with its library's own attention, which sees one document at a time."""

import copy
import inspect
from importlib import import_module

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.integrations import passes

from .trainers import (
    INDICES,
    IS_NLP,
    MODELS,
    NAME,
    assert_close,
    decoder_of,
    documents,
    enabled_model,
    gradients,
    hooks,
    logits,
    logits_alone,
    only_paddleformers,
    packed,
    pad,
    tensors,
    tiny_config,
    tiny_model,
)

SAMPLES = documents([9, 1, 14, 6])
TOKENS = 30
every_model = pytest.mark.parametrize("name", MODELS)
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def backward(model, output):
    (output * paddle.to_tensor(np.random.default_rng(1).normal(size=output.shape), "float32")).sum().backward()
    return gradients(model)


@pytest.fixture
def masks_used(monkeypatch):
    used, attend = [], passes.attend

    def watched(operands, params, backend, **options):
        if backend != "portable":  # The probe runs on that one.
            used.append(params.mask)
        return attend(operands, params, backend, **options)

    monkeypatch.setattr(passes, "attend", watched)
    return used


@every_model
def test_packed_documents_get_their_own_logits_and_gradients(name):
    model, stock = enabled_model(name), tiny_model(name)
    actual = logits(model, packed(SAMPLES, pad_to_multiple_of=16))[:, :TOKENS]
    expected = logits_alone(stock, SAMPLES)
    assert_close(actual, expected)
    assert_close(backward(model, actual), backward(stock, expected))


@every_model
def test_documents_stay_apart_in_evaluation(name):
    model = enabled_model(name)
    model.eval()
    with paddle.no_grad():
        assert_close(logits(model, packed(SAMPLES)), logits_alone(tiny_model(name), SAMPLES))


@every_model
def test_plain_and_padded_batches_are_unchanged(name):
    model, stock = enabled_model(name), tiny_model(name)
    assert_close(logits_alone(model, SAMPLES), logits_alone(stock, SAMPLES))
    batch = tensors(pad(SAMPLES))
    real = batch["attention_mask"] == 1
    assert_close(logits(model, batch)[real], logits(stock, batch)[real])


@every_model
def test_left_padded_cached_generation(name):
    model, stock = enabled_model(name), tiny_model(name)
    model.eval()
    prompts = [sample["input_ids"] for sample in documents([8, 3])]
    real = np.array([[1] * 8, [0] * 5 + [1] * 3])
    batch = {"input_ids": [prompts[0], [0] * 5 + prompts[1]], "attention_mask": real}
    batch["position_ids"] = np.maximum(real.cumsum(1) - 1, 0)
    if name == "ocr":
        del batch["position_ids"]  # It makes its own.
    steps = []
    model.lm_head.register_forward_post_hook(lambda layer, inputs, output: steps.append(output[:, -1]))
    new_ids, _ = model.generate(
        **tensors(batch), max_new_tokens=7, decode_strategy="greedy_search", use_cache=True, eos_token_id=1000
    )
    assert new_ids.shape == [2, 7]
    for row, prompt in enumerate(prompts):
        expected = logits_alone(stock, [{"input_ids": prompt + new_ids[row, :-1].tolist()}])[0, -7:]
        assert_close(paddle.stack(steps)[:, row], expected)


@every_model
def test_other_models_are_untouched_and_disable_undoes_everything(name, masks_used):
    config = tiny_config(name)
    model, other = tiny_model(name, config), tiny_model(name, config)
    settings, fields = repr(config.to_dict()), [dict(vars(layer)) for layer in model.sublayers(include_self=True)]
    hooks.enable(model)
    hooks.enable(model)
    assert repr(config.to_dict()) == settings
    assert inspect.signature(model.forward) == inspect.signature(other.forward)
    hooks.disable(model)
    for layer, before in zip(model.sublayers(include_self=True), fields, strict=True):
        assert vars(layer).keys() == before.keys()
        assert all(vars(layer)[key] is value for key, value in before.items())
    hooks.enable(model)
    logits_alone(other, SAMPLES[:1])
    assert not masks_used


def test_a_deep_copy_is_enabled_and_independent():
    model = enabled_model()
    twin = copy.deepcopy(model)
    hooks.disable(model)
    for parameter in model.parameters():
        parameter.set_value(paddle.zeros_like(parameter))
    assert_close(logits(twin, packed(SAMPLES)), logits_alone(tiny_model(), SAMPLES))


def test_a_saved_model_loads_without_this_package(tmp_path):
    model = enabled_model()
    model.config.save_pretrained(str(tmp_path))
    assert "flashmask_npu" not in (tmp_path / "config.json").read_text()
    assert model.state_dict().keys() == tiny_model().state_dict().keys()


@pytest.mark.parametrize("name", ["llama", "qwen2" if IS_NLP else "gemma3"])
def test_layers_share_one_mask_for_each_window(name, masks_used):
    kinds = {} if IS_NLP or name == "llama" else {"layer_types": ["sliding_attention", "full_attention"] * 2}
    logits(enabled_model(name, num_hidden_layers=4, **kinds), packed(SAMPLES))
    assert len(masks_used) == 4
    assert len({id(mask) for mask in masks_used}) == (2 if kinds else 1)


RECOMPUTED = (
    [
        (name, {"recompute_granularity": part, "recompute_use_reentrant": reentrant})
        for name in ("llama", "qwen2")
        for part in ("full", "full_attn", "core_attn")
        for reentrant in (True, False)
    ]
    if IS_NLP
    else [(name, FULL_RECOMPUTE) for name in ("llama", "ernie", "gemma3", "gpt-oss", "phi3", "ocr")]
)


@pytest.mark.parametrize(("name", "settings"), RECOMPUTED, ids=str)
def test_recompute_gives_each_of_two_passes_its_own_mask(name, settings, masks_used):
    model, stock, others = enabled_model(name, **settings), tiny_model(name), documents([20, 10], seed=1)
    for layer in model.sublayers():
        if hasattr(layer, "enable_recompute"):
            layer.enable_recompute = True  # As the Trainer does.
    actual = backward(model, logits(model, packed(SAMPLES)) + logits(model, packed(others)))
    assert len(masks_used) == 8
    assert_close(actual, backward(stock, logits_alone(stock, SAMPLES) + logits_alone(stock, others)))


def test_dropout_is_the_models_own():
    name = "qwen2" if IS_NLP else "llama"
    model, batch = enabled_model(name, attention_dropout=0.5), packed(SAMPLES)
    expected = logits_alone(tiny_model(name), SAMPLES)
    paddle.seed(3)
    dropped = logits(model, batch)
    assert (dropped - expected).abs().max() > 0.1
    paddle.seed(3)
    assert (logits(model, batch) == dropped).all()
    model.eval()
    assert_close(logits(model, batch), expected)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("name", ["llama"] if IS_NLP else ["llama", "gemma3", "gpt-oss", "phi3"])
def test_answers_that_share_a_prompt(name, dense):
    prompt, *answers = (sample["input_ids"] for sample in documents([6, 4, 5]))
    batch = packed([{"prompt_ids": prompt, "answer_ids": answers}])
    if dense:
        batch["attention_mask"] = paddle.to_tensor(fm.FlashMask(batch.pop(INDICES), causal=True).to_dense())
    actual = logits(enabled_model(name), batch)
    first, second = (logits_alone(tiny_model(name), [{"input_ids": prompt + answer}]) for answer in answers)
    # Each answer is preceded by the prompt's last token, and its own last token is only a label.
    assert_close(actual, paddle.concat([first[:, :-1], second[:, len(prompt) - 1 : -1]], axis=1))


@pytest.mark.parametrize("tail", [0, 3])
def test_two_way_indices(tail):
    samples = documents([8, 8])
    batch = packed(samples, pad_to_multiple_of=16 + tail)
    indices = np.pad(fm.masks.document([8, 8]).startend_row_indices, [(0, 0), (0, 0), (0, tail), (0, 0)])
    everything = np.ones((1, 1, 8, 8), bool)
    alone = [tensors({"input_ids": [sample["input_ids"]], "attention_mask": everything}) for sample in samples]
    # PaddleNLP's stock models make every mask causal.
    reference = enabled_model() if IS_NLP else tiny_model()
    expected = paddle.concat([logits(reference, each) for each in alone], axis=1)
    assert_close(logits(enabled_model(), batch | tensors({INDICES: indices}))[:, :16], expected)


def test_a_dense_mask_and_a_flashmask_are_accepted():
    model, batch, expected = enabled_model(), packed(SAMPLES), logits_alone(tiny_model(), SAMPLES)
    mask = fm.masks.causal_document([9, 1, 14, 6])
    assert_close(logits(model, batch | {INDICES: mask}), expected)
    del batch[INDICES]
    assert_close(logits(model, batch | {"attention_mask": paddle.to_tensor(mask.to_dense())}), expected)


@every_model
def test_an_attention_mask_that_numbers_documents(name):
    model, batch, expected = enabled_model(name), packed(SAMPLES), logits_alone(tiny_model(name), SAMPLES)
    del batch[INDICES]
    batch["attention_mask"] = paddle.to_tensor(np.repeat([1, 2, 3, 4], [9, 1, 14, 6])[None])
    assert_close(logits(model, batch), expected)
    del batch["position_ids"]
    assert_close(logits(model, batch), expected)


def test_prepare_flashmask_inputs_feeds_the_model():
    inputs = fm.prepare_flashmask_inputs(pad(SAMPLES)["input_ids"], sequence_parallel=True, sp_size=8)
    actual = logits(enabled_model(), {key: inputs[key] for key in ("input_ids", "position_ids", INDICES)})
    assert_close(actual[:, :TOKENS], logits_alone(tiny_model(), SAMPLES))


@only_paddleformers
def test_prefix_lm():
    samples = [sample | {"prompt_length": 4} for sample in documents([9, 6])]
    expected = []
    for sample in samples:
        i, j = np.indices([len(sample["input_ids"])] * 2)
        batch = {"input_ids": [sample["input_ids"]], "attention_mask": ((j <= i) | (j < 4))[None, None]}
        expected.append(logits(tiny_model(), tensors(batch)))
    assert_close(logits(enabled_model(), packed(samples, prefix_lm=True)), paddle.concat(expected, axis=1))


@only_paddleformers
def test_a_softcap_that_a_model_passes_is_applied():
    attention = decoder_of(enabled_model()).layers[0].self_attn
    registry = import_module("paddleformers.nn.attention.interface").ALL_ATTENTION_FUNCTIONS
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 1, 6, 8)).astype("float32")
    out, _ = registry[attention.config._attn_implementation](
        attention, *map(paddle.to_tensor, (q, k, v)), scaling=0.7, softcap=1.5, is_causal=False
    )
    weights = np.exp(1.5 * np.tanh(0.7 * q[0, 0].astype("float64") @ k[0, 0].T / 1.5))
    assert_close(out[0], weights / weights.sum(1, keepdims=True) @ v[0, 0])


@pytest.mark.parametrize("multiple", [1, 128])
def test_dynamic_rope_scaling_goes_by_the_documents_and_not_the_row(multiple):
    settings = {"max_position_embeddings": 16} | (
        {"rope_scaling_type": "dynamic_ntk", "rope_scaling_factor": 4.0}
        if IS_NLP
        else {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}}
    )
    actual = logits(enabled_model(**settings), packed(SAMPLES, pad_to_multiple_of=multiple))
    assert_close(actual[:, :TOKENS], logits_alone(tiny_model(**settings), SAMPLES))


class ValueModel(paddle.nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.backbone = decoder_of(model)

    def forward(self, input_ids, **kwargs):
        return self.backbone(input_ids, **kwargs)[0].sum(-1)


def test_a_value_model_that_wraps_the_decoder():
    model, stock, batch = ValueModel(tiny_model()), ValueModel(tiny_model()), packed(SAMPLES)
    hooks.enable(model)
    del batch["labels"]
    expected = [stock(paddle.to_tensor([sample["input_ids"]])) for sample in SAMPLES]
    assert_close(model(**batch), paddle.concat(expected, axis=1))


@pytest.mark.parametrize("enable_first", [True, False])
def test_lora(enable_first, masks_used):
    peft = import_module(f"{NAME}.peft")
    inner = enabled_model() if enable_first else tiny_model()
    model = peft.LoRAModel(inner, peft.LoRAConfig(target_modules=[".*q_proj.*", ".*v_proj.*"], r=2))
    if not enable_first:
        hooks.enable(model)
    expected = logits_alone(tiny_model(), SAMPLES)  # A new adapter adds nothing.
    assert_close(logits(model, packed(SAMPLES)), expected)
    hooks.disable(model)
    masks_used.clear()
    assert_close(logits_alone(model, SAMPLES), expected)
    assert not masks_used
