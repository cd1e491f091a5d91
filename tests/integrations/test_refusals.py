"""Whatever would leak between documents, or give a wrong loss, is an error that names its cause."""

import sys
import types
from importlib import import_module

import paddle
import pytest

import paddle_flashmask_npu as fm

from . import catalog
from .trainers import (
    INDICES,
    IS_NLP,
    MODELS,
    NAME,
    assert_close,
    decoder_of,
    documents,
    enabled_model,
    hooks,
    logits,
    logits_alone,
    only_paddlenlp,
    packed,
    pad,
    tensors,
    tiny_config,
    tiny_model,
    train,
    training_arguments,
)

SAMPLES = documents([5, 7])


class Wrapper(paddle.nn.Layer):
    """It drops what it doesn't know."""

    def __init__(self, *parts):
        super().__init__()
        self.parts = paddle.nn.LayerList(parts)

    def forward(self, input_ids, **kwargs):
        return self.parts[0](input_ids)


def test_bad_arguments():
    with pytest.raises(ValueError, match=f"Linear holds no model of {NAME}"):
        hooks.enable(paddle.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"model must be a paddle\.nn\.Layer, got str"):
        hooks.enable("llama")
    with pytest.raises(ValueError, match="backend must be"):
        hooks.enable(tiny_model(), backend="fast")


@only_paddlenlp
def test_attention_that_cannot_be_reached_takes_only_padded_batches():
    model, stock = (catalog.build("mistral", "MistralForCausalLM") for _ in range(2))
    wrapper = Wrapper(model, tiny_model())
    hooks.enable(wrapper)
    assert_close(logits(model, tensors(pad(SAMPLES))), logits(stock, tensors(pad(SAMPLES))))
    with pytest.raises(ValueError, match=r"MistralAttention \(mistral.layers.0.self_attn\) takes no FlashMask"):
        model(**packed(SAMPLES))
    with pytest.raises(ValueError, match="MistralAttention"):
        model(paddle.to_tensor([[3, 4, 5]]), attention_mask=paddle.to_tensor([[1, 2, 2]]))
    assert_close(logits(wrapper.parts[1], packed(SAMPLES)), logits_alone(tiny_model(), SAMPLES))


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_is_refused(full_graph):
    with pytest.raises(ValueError, match="to_static"):
        hooks.enable(paddle.jit.to_static(tiny_model(), full_graph=full_graph))
    with pytest.raises(ValueError, match="to_static is not supported"):
        paddle.jit.to_static(enabled_model(), full_graph=full_graph)


def test_indices_that_a_wrapper_swallows():
    model = Wrapper(tiny_model())
    hooks.enable(model)
    with pytest.raises(ValueError, match=f"Wrapper was given {INDICES} and did not pass it on"):
        model(**packed(SAMPLES))


def test_a_wrapper_that_takes_no_indices():
    model = paddle.nn.Sequential(tiny_model())
    hooks.enable(model)
    batch = packed(SAMPLES)
    with pytest.raises(TypeError, match=f"Sequential.forward can't take this batch.*{INDICES}"):
        model(batch["input_ids"], **{INDICES: batch[INDICES]})


@pytest.mark.parametrize(
    "head",
    ["Qwen2ForSequenceClassification", "Qwen2ForTokenClassification", "Qwen2SentenceEmbedding"]
    if IS_NLP
    else ["Gemma3TextForSequenceClassification"],
)
def test_heads_that_take_a_row_for_one_document(head):
    name = "qwen2" if IS_NLP else "gemma3"
    kind = getattr(import_module(f"{NAME}.transformers.{MODELS[name][0]}.modeling"), head)
    model = kind(tiny_config(name, embedding_negatives_cross_device=False))
    hooks.enable(model)
    with pytest.raises(ValueError, match=f"{head} takes each row for one document"):
        model(**packed(SAMPLES))


@pytest.mark.parametrize("name", MODELS)
def test_packed_positions_without_indices(name):
    model = enabled_model(name)
    for lengths in ([5, 7], [3, 1, 3], [1, 4]):
        batch = packed(documents(lengths))
        del batch[INDICES]
        with pytest.raises(ValueError, match="position_ids start again"):
            model(**batch)


@pytest.mark.parametrize(
    "mixer",
    [lambda: paddle.nn.GRU(4, 4), lambda: paddle.nn.Conv1D(4, 4, 3), lambda: paddle.nn.MultiHeadAttention(4, 2)],
)
def test_a_layer_that_mixes_tokens_takes_no_packed_batch(mixer):
    inner, mixer = tiny_model(), mixer()
    hooks.enable(Wrapper(inner, mixer))
    assert_close(logits_alone(inner, SAMPLES), logits_alone(tiny_model(), SAMPLES))
    with pytest.raises(ValueError, match=rf"{type(mixer).__name__} \(parts.1\) would mix the documents"):
        inner(**packed(SAMPLES))
    with pytest.raises(ValueError, match=rf"{type(mixer).__name__} \(parts.1\) would mix the documents"):
        inner(paddle.to_tensor([[3, 4, 5]]), attention_mask=paddle.to_tensor([[1, 2, 2]]))


def test_an_attention_that_ignores_its_mask():
    class Blind(paddle.nn.Layer):
        def forward(self, hidden_states, *args, **kwargs):
            return hidden_states.cumsum(1), None

    model = enabled_model()
    decoder_of(model).layers[1].self_attn = Blind()
    with pytest.raises(RuntimeError, match=r"layers \[1\] of LlamaModel ran without their mask"):
        model(**packed(SAMPLES))
    hooks.enable(model)
    with pytest.raises(ValueError, match=r"Blind \(layers.1.self_attn\) takes no FlashMask"):
        model(**packed(SAMPLES))


def test_masks_that_do_not_fit():
    model, batch = enabled_model(), packed(SAMPLES)
    with pytest.raises(ValueError, match=f"{INDICES} must describe 1 rows of 12 new"):
        logits(model, batch | {INDICES: batch[INDICES][:, :, :5]})
    with pytest.raises(ValueError, match="takes no other bias"):
        decoder_of(model)(batch["input_ids"], attention_mask=paddle.full([1, 1, 12, 12], -1.5).triu(1))


@only_paddlenlp
@pytest.mark.parametrize("dense", [False, True])
def test_alibi_with_a_shared_prompt(dense):
    batch = packed([{"prompt_ids": [3, 4, 5], "answer_ids": [[6, 7], [8]]}])
    if dense:
        batch["attention_mask"] = paddle.to_tensor(fm.FlashMask(batch.pop(INDICES), causal=True).to_dense())
    with pytest.raises(ValueError, match="ALiBi counts distance in columns"):
        enabled_model("llama-alibi")(**batch)


def test_a_model_that_nobody_enabled_refuses_indices_that_it_would_ignore():
    enabled_model()
    stock = tiny_model() if IS_NLP else tiny_model(_attn_implementation="sdpa")
    for model in (stock, decoder_of(stock)):
        with pytest.raises(ValueError, match=f"{type(model).__name__} is not enabled and would ignore"):
            model(**{key: value for key, value in packed(SAMPLES).items() if key != "labels"})
    one_document = packed(SAMPLES[:1], pad_to_multiple_of=8)
    assert_close(logits(stock, one_document)[:, :5], logits_alone(stock, SAMPLES[:1]))
    if not IS_NLP:  # Its eager attention reads indices.
        assert_close(logits(tiny_model(), packed(SAMPLES)), logits_alone(stock, SAMPLES))


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("llama", "sep_parallel_degree", 2), ("llama", "use_long_sequence_strategies", True)]
    if IS_NLP
    else [("ernie", "apply_rope_fusion", True)],
)
def test_settings_that_discard_positions(name, setting, value):
    model = tiny_model(name)
    setattr(model.config, setting, value)
    with pytest.raises(ValueError, match=setting):
        hooks.enable(model)


@pytest.mark.parametrize(
    "setting",
    ["to_static"] if IS_NLP else ["to_static", "context_parallel_size"],
)
def test_the_callback_refuses_training_arguments(setting, tmp_path):
    args = training_arguments(tmp_path)
    setattr(args, setting, 2)
    with pytest.raises(ValueError, match=setting):
        hooks.FlashMaskCallback().on_train_begin(args, None, None, model=enabled_model(), train_dataloader=None)


def test_the_callback_needs_an_enabled_model_and_a_sampler_of_its_rank(tmp_path):
    with pytest.raises(ValueError, match=r"call enable\(model\) first"):
        train(tiny_model(), training_arguments(tmp_path), SAMPLES, callback=hooks.FlashMaskCallback())
    sampler = fm.PackedBatchSampler([5, 7], 8, num_replicas=2, rank=1)
    with pytest.raises(ValueError, match=r"args\.dataset_world_size=1"):
        train(
            enabled_model(), training_arguments(tmp_path), SAMPLES, callback=hooks.FlashMaskCallback(), sampler=sampler
        )


@pytest.mark.parametrize("options", [{"kv_cache": "all"}, {"cache_interval": -1}, {"ulysses_degree": 0}])
def test_the_callback_checks_its_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        hooks.FlashMaskCallback(**options)


@only_paddlenlp
def test_the_bert_padding_switch(monkeypatch):
    with pytest.raises(ValueError, match="development branch"):
        hooks.replace_bert_padding()
    # No release of PaddleNLP has the module, so an empty one stands in for it.
    module = types.ModuleType("paddlenlp.rl.utils.bert_padding")
    module.pad_input = module.prepare_flashmask_inputs = theirs = object()
    before = dict(vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    hooks.replace_bert_padding()
    hooks.replace_bert_padding()
    from paddlenlp.rl.utils.bert_padding import prepare_flashmask_inputs  # As its callers do, inside a function.

    assert prepare_flashmask_inputs is fm.prepare_flashmask_inputs
    for name in (
        "index_first_axis",
        "index_put_first_axis",
        "unpad_input",
        "pad_input",
        "sequence_parallel_pad_inputs",
    ):
        assert getattr(module, name) is getattr(fm, name)
    hooks.restore_bert_padding()
    assert vars(module) == before
    assert module.pad_input is theirs
