"""install(), which serves every model in the process, and the probe that decides how."""

import random
from importlib import import_module

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.integrations import batches, library_hooks
from paddle_flashmask_npu.integrations.decoders import DecoderHook, WrapperHook
from paddle_flashmask_npu.integrations.patches import hooks_of

from . import catalog
from .trainers import (
    INDICES,
    IS_NLP,
    NAME,
    RELEASE,
    assert_close,
    decoder_of,
    documents,
    hooks,
    logits,
    only_paddleformers,
    packed,
    pad,
    tensors,
)

SAMPLES = documents([9, 1, 14, 6])
IS_OLD = RELEASE.startswith("0.")
MODEL = ("qwen2", "Qwen2ForCausalLM") if IS_NLP or IS_OLD else ("gemma3_text", "Gemma3ForCausalLM")
FLASH = {"use_flash_attention": True} if IS_NLP else {"_attn_implementation": "flashmask"}


def stock_model(which=MODEL, **settings):
    model = catalog.build(*which, **settings)
    hooks.disable(model)  # So install() leaves it alone.
    return model


def alone(model, samples=SAMPLES):
    batches_of_one = (tensors({key: pad([each])[key] for key in ("input_ids", "attention_mask")}) for each in samples)
    return paddle.concat([logits(model, batch) for batch in batches_of_one], axis=1)


def left_padded_logits(model):
    batch = pad(SAMPLES)
    lengths = batch["attention_mask"].sum(axis=1)
    batch = {key: np.stack(list(map(np.roll, value, 14 - lengths))) for key, value in batch.items()}
    return logits(model, tensors(batch))[paddle.to_tensor(batch["attention_mask"] == 1)].unsqueeze(0)


@pytest.mark.parametrize("install", [hooks.install, fm.install])
def test_the_stock_setting_keeps_the_scale_the_window_and_the_padding(install):
    built_before = catalog.build(*MODEL, **FLASH)
    install()
    expected = alone(stock_model())
    for model in (built_before, catalog.build(*MODEL, **FLASH)):
        assert_close(logits(model, packed(SAMPLES)), expected)
        assert_close(left_padded_logits(model), expected)
        assert_close(alone(model), expected)


def test_the_stock_setting_keeps_dropout():
    hooks.install()
    model = catalog.build(*MODEL, **FLASH, attention_dropout=0.5)
    expected = alone(stock_model())
    assert (logits(model, packed(SAMPLES)) - expected).abs().max() > 0.1
    model.eval()
    assert_close(logits(model, packed(SAMPLES)), expected)


@only_paddleformers
def test_the_flashmask_setting_is_right_in_a_model_that_is_not_enabled():
    hooks.install()
    model, expected = stock_model(**FLASH), alone(stock_model())
    assert_close(logits(model, packed(SAMPLES)), expected)
    assert_close(left_padded_logits(model), expected)


def test_a_lora_model_that_was_built_first():
    peft = import_module(f"{NAME}.peft")
    model = peft.LoRAModel(catalog.build(*MODEL, **FLASH), peft.LoRAConfig(target_modules=[".*o_proj.*"], r=2))
    hooks.install()
    assert_close(logits(model, packed(SAMPLES)), alone(stock_model()))


def test_a_gpu_keeps_its_own_attention(monkeypatch):
    hooks.install()
    model = catalog.build(*MODEL)
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    alone(model, SAMPLES[:1])
    assert not any("forward" in vars(layer) for layer in model.sublayers(include_self=True))


def test_a_setting_that_enable_refuses_still_takes_padded_batches():
    hooks.install()
    which = ("llama", "LlamaForCausalLM") if IS_NLP else ("ernie4_5", "Ernie4_5ForCausalLM")
    setting = "use_long_sequence_strategies" if IS_NLP else "apply_rope_fusion"
    model = catalog.build(*which)
    attention = decoder_of(model).layers[0].self_attn
    setattr(attention.config, setting, True)
    with pytest.raises(ValueError, match=f"takes no packed batch.*{setting}"):
        model(**packed(SAMPLES))
    setattr(attention.config, setting, False)
    assert_close(alone(model), alone(stock_model(which)))


def test_the_indices_are_read_once_for_all_layers(monkeypatch):
    hooks.install()
    model, reads, read = catalog.build(*MODEL, **FLASH), [], batches.integer_array
    logits(model, packed(SAMPLES))
    monkeypatch.setattr(batches, "integer_array", lambda name, value: reads.append(name) or read(name, value))
    logits(model, packed(SAMPLES)).sum().backward()
    assert reads == [INDICES]


def variant(change):
    """A decoder of a class that nobody has seen, whose constructor ends with ``change(decoder)``."""
    stock = decoder_of(catalog.build(*MODEL))

    class NewModel(type(stock)):
        def __init__(self, config):
            super().__init__(config)
            change(self)

    return NewModel(stock.config)


def run_packed(decoder):
    return decoder(**{key: value for key, value in packed(SAMPLES).items() if key != "labels"})[0]


def test_the_probe_leaves_the_generators_the_names_and_the_dtype_alone():
    copies = []
    decoder = variant(lambda decoder: copies.append((decoder.config.hidden_size, random.random(), np.random.rand())))

    def draws(between):
        paddle.seed(0), random.seed(0), np.random.seed(0)
        with paddle.utils.unique_name.guard():
            between()
            return float(paddle.rand([])), random.random(), np.random.rand(), paddle.nn.Linear(1, 1).weight.name

    def enable_in_half_precision():
        paddle.set_default_dtype("bfloat16")
        try:
            hooks.enable(decoder)
            assert paddle.get_default_dtype() == "bfloat16"
        finally:
            paddle.set_default_dtype("float32")

    assert draws(enable_in_half_precision) == draws(lambda: None)
    hooks.enable(decoder)
    assert [size for size, *_ in copies] == [32, 16]  # One copy was tried, once.
    assert run_packed(decoder).shape == [1, 30, 32]


class RunningSum(paddle.nn.Layer):
    def forward(self, states):
        return states.cumsum(axis=1)


def test_the_probe_names_a_layer_that_leaks():
    def add_leak(decoder):
        decoder.layers[1].post_attention_layernorm = RunningSum()

    decoder = variant(add_leak)
    batch = tensors({key: pad(SAMPLES)[key] for key in ("input_ids", "attention_mask")})
    expected = decoder(**batch)[0]
    hooks.enable(decoder)
    assert_close(decoder(**batch)[0], expected)
    with pytest.raises(ValueError, match=r"RunningSum \(layers.1.post_attention_layernorm\) would mix the documents"):
        run_packed(decoder)


def test_the_probe_finds_positions_that_are_discarded():
    def add_column_numbers(decoder):
        decoder.norm.register_forward_post_hook(
            lambda layer, inputs, out: out + paddle.arange(0.0, out.shape[1])[:, None]
        )

    decoder = variant(add_column_numbers)
    hooks.enable(decoder)
    with pytest.raises(ValueError, match="other results later in a row"):
        run_packed(decoder)


def test_a_model_with_no_small_copy_warns_once_and_is_served(recwarn):
    def need_full_size(decoder):
        assert decoder.config.hidden_size == 32

    decoder = variant(need_full_size)
    hooks.enable(decoder)
    hooks.enable(decoder)
    assert sum("No small copy" in str(warning.message) for warning in recwarn) == 1
    assert run_packed(decoder).shape == [1, 30, 32]


@pytest.mark.filterwarnings("ignore:.*calls flashmask_attention itself")
def test_a_model_that_calls_paddles_operator_must_do_so_in_every_layer():
    class OwnModel(import_module(f"{NAME}.transformers.model_utils").PretrainedModel):
        config_class = type(catalog.build(*MODEL).config)
        masked_layers = 2

        def __init__(self, config):
            super().__init__(config)

        def forward(self, input_ids, attn_mask_startend_row_indices):
            states = input_ids.astype("float32")[:, :, None, None]
            for number in range(self.config.num_hidden_layers):
                indices = attn_mask_startend_row_indices if number < self.masked_layers else None
                states = paddle.nn.functional.flashmask_attention(states * 0, states, states, indices, causal=True)
            return states.flatten()

    hooks.install()
    model = OwnModel(catalog.build(*MODEL).config)
    batch = tensors({"input_ids": [[4, 8, 12]], INDICES: fm.masks.causal_document([2, 1]).startend_row_indices})
    assert_close(model(**batch), [4, 5, 12])
    model.masked_layers = 1
    with pytest.raises(ValueError, match="only 1 of the 2 layers of OwnModel used the indices"):
        model(**batch)


@pytest.mark.skipif(not IS_NLP and not IS_OLD, reason="PaddleFormers 1.2.0 needs PaddleFleet for DeepSeek")
def test_multi_token_prediction_takes_no_packed_batch():
    model = catalog.build("deepseek_v3", "DeepseekV3ForCausalLM", num_nextn_predict_layers=1)
    hooks.enable(model)
    with pytest.raises(ValueError, match="num_nextn_predict_layers=0"):
        model(**packed(SAMPLES))


def test_a_model_with_no_layers_for_multi_token_prediction_ignores_the_setting():
    model = catalog.build(*MODEL, num_nextn_predict_layers=1)
    hooks.enable(model)
    assert_close(logits(model, packed(SAMPLES)), alone(stock_model()))


@pytest.mark.skipif(not IS_NLP and not IS_OLD, reason="PaddleFormers 1.2.0 has no DeepSeek-V2")
def test_deepseek_v2_returns_a_tuple_or_a_dictionary():
    model = catalog.build("deepseek_v2", "DeepseekV2ForCausalLM")
    hooks.enable(model)
    as_dictionary = model(**packed(SAMPLES), return_dict=True)
    loss, scores, *others = model(**packed(SAMPLES), return_dict=False)
    assert_close({"loss": loss, "logits": scores}, {"loss": as_dictionary.loss, "logits": as_dictionary.logits})
    assert as_dictionary.hidden_states is None
    assert not any(isinstance(other, paddle.Tensor) for other in others)


@only_paddleformers
@pytest.mark.skipif(IS_OLD, reason="the stock loss of PaddleFormers 0.4.1 fails with any labels")
@pytest.mark.parametrize("labels", [[-100] * 4, [5, -100, -100, -100], [5, 6, 7, 8]])
def test_the_multi_token_loss_is_finite_without_labels(labels):
    model = catalog.build(*MODEL)
    model.config.num_nextn_predict_layers = 1
    model.criterion = type(model.criterion)(model.config)
    model.config.num_nextn_predict_layers = 0
    hooks.enable(model)
    model.config.num_nextn_predict_layers = 1
    scores = paddle.to_tensor(np.random.default_rng(0).normal(size=(1, 3, 64)), "float32", stop_gradient=False)
    loss, _ = model.criterion(scores, paddle.to_tensor([labels]), mtp_logits=[scores * 2])
    loss.backward()
    token_losses = -paddle.nn.functional.log_softmax(scores)[0].numpy()
    counted = [token_losses[column, label] for column, label in enumerate(labels[:3]) if label >= 0]
    assert_close(loss, np.mean(counted) if counted else 0)
    assert np.isfinite(scores.grad.numpy()).all()


@only_paddleformers
def test_a_window_over_many_answers():
    prompt, *answers = (sample["input_ids"] for sample in documents([3, 9, 8, 9, 7, 9]))
    model = catalog.build(*MODEL)
    hooks.enable(model)
    each = [alone(stock_model(), [{"input_ids": prompt + answer}]) for answer in answers]
    expected = paddle.concat([each[0][:, :-1]] + [one[:, len(prompt) - 1 : -1] for one in each[1:]], axis=1)
    assert_close(logits(model, packed([{"prompt_ids": prompt, "answer_ids": answers}])), expected)


@only_paddleformers
@pytest.mark.parametrize("keeps_every_key", [True, False])
def test_cached_answers_under_a_window_count_their_own_tokens(keeps_every_key):
    prompt, first, second = (sample["input_ids"] for sample in documents([4, 6, 2]))
    model = catalog.build(*MODEL)
    hooks.enable(model)
    model.eval()
    cache = None
    if not IS_OLD:
        config = None if keeps_every_key else model.config
        cache = import_module(f"{NAME}.transformers.cache_utils").DynamicCache(config=config)
    output = model(paddle.to_tensor([prompt + first]), past_key_values=cache, use_cache=True, return_dict=True)
    visible = np.tril(np.ones((12, 12), bool))[10:]
    visible[:, 4:10] = False
    step = tensors({"input_ids": [second], "position_ids": [[4, 5]], "attention_mask": visible[None, None]})
    step |= {"past_key_values": output.past_key_values, "use_cache": True}
    if keeps_every_key or IS_OLD:
        assert_close(logits(model, step), alone(stock_model(), [{"input_ids": prompt + second}])[:, 4:])
    else:
        with pytest.raises(ValueError, match="a cache that keeps every key"):
            logits(model, step)


def test_an_additive_mask_of_any_contents():
    llama = ("llama", "LlamaForCausalLM")
    model, ids = catalog.build(*llama), [SAMPLES[2]["input_ids"]]
    hooks.enable(model)
    visible = (np.tril(np.random.default_rng(0).random((14, 14)) < 0.5) | np.eye(14, dtype=bool))[None, None]
    expected = logits(stock_model(llama), tensors({"input_ids": ids, "attention_mask": visible}))
    for mask in (visible, np.where(visible, 0, -1e9).astype("float32")):
        assert_close(logits(model, tensors({"input_ids": ids, "attention_mask": mask})), expected)


def test_the_first_call_may_be_generate():
    hooks.install()
    model, stock = catalog.build(*MODEL), stock_model()
    model.eval()
    ids = list(SAMPLES[0]["input_ids"])
    options = {"decode_strategy": "greedy_search", "use_cache": True, "pad_token_id": 0}
    tokens = model.generate(paddle.to_tensor([ids]), max_new_tokens=3, **options)[0]
    for _ in range(3):
        ids.append(int(alone(stock, [{"input_ids": ids}])[0, -1].argmax()))
    assert tokens.tolist() == [ids[-3:]]


def with_lora(model):
    peft = import_module(f"{NAME}.peft")
    return peft.LoRAModel(model, peft.LoRAConfig(target_modules=[".*o_proj.*"], r=2))


def test_a_lora_model_in_a_loop_of_ones_own_is_enabled_as_a_whole():
    hooks.install()
    model = with_lora(catalog.build(*MODEL))
    assert float(model(**packed(documents([1, 1])), return_dict=True).loss) == 0
    assert any(hooks_of(model, WrapperHook))


def test_a_disabled_model_stays_so_inside_a_wrapper():
    hooks.install()
    model = with_lora(stock_model())
    library_hooks._enable_if_installed(hooks._LIBRARY, model)  # A Trainer does this as it starts.
    alone(model, SAMPLES[:1])
    assert not any(hooks_of(model, DecoderHook))


def test_numbered_documents_pass_through_a_model_with_no_argument_for_indices():
    class Policy(paddle.nn.Layer):
        def __init__(self, model):
            super().__init__()
            self.decoder = decoder_of(model)
            self.lm_head = model.lm_head

        def forward(self, input_ids, attention_mask):
            return self.lm_head(self.decoder(input_ids, attention_mask=attention_mask)[0])

    policy = Policy(catalog.build(*MODEL))
    hooks.enable(policy)
    numbers = paddle.to_tensor([np.repeat([1, 2, 3, 4], [9, 1, 14, 6])])
    assert_close(policy(packed(SAMPLES)["input_ids"], numbers), alone(stock_model()))


@only_paddleformers
def test_a_padded_batch_has_the_router_loss_of_a_packed_one():
    model = catalog.build("gpt_oss", "GptOssForCausalLM", output_router_logits=True, router_aux_loss_coef=2.0)
    hooks.enable(model)
    expected = model(**packed(SAMPLES), return_dict=True)
    actual = model(**tensors(pad(SAMPLES)), return_dict=True)
    assert_close([actual.loss, actual.aux_loss], [expected.loss, expected.aux_loss])


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_wrapper_of_a_refused_model_can_be_made_static(full_graph):
    model_class = import_module(f"{NAME}.transformers.model_utils").PretrainedModel

    class Encoder(model_class):
        config_class = type(catalog.build(*MODEL).config)

        def __init__(self, config):
            super().__init__(config)
            self.embedding = paddle.nn.Embedding(8, 4)

        def forward(self, input_ids):
            return self.embedding(input_ids)

    class Classifier(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.encoder = Encoder(catalog.build(*MODEL).config)

        def forward(self, input_ids, attn_mask_startend_row_indices=None):
            return self.encoder(input_ids).sum(axis=1)

    model, ids = Classifier(), paddle.to_tensor([[3, 4]])
    hooks.install()
    hooks.enable(model)
    expected = model(ids)
    with pytest.raises(ValueError, match="takes no packed batch"):
        model(ids, **{INDICES: paddle.to_tensor([[[1, 2]]], "int32")})
    spec = [paddle.static.InputSpec([None, None], "int64")]
    assert_close(paddle.jit.to_static(model, input_spec=spec, full_graph=full_graph)(ids), expected)
