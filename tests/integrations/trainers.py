"""The trainer under test, and tiny models, samples and training runs for it.

An environment holds one trainer. Where it holds none the tests skip, unless FLASHMASK_TEST_TRAINER names one.
"""

import os
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import paddle
import pytest

NAME = os.environ.get("FLASHMASK_TEST_TRAINER") or next(filter(find_spec, ("paddlenlp", "paddleformers")), None)
if NAME is None:
    pytest.skip("needs PaddleNLP or PaddleFormers; see tools/test-trainers", allow_module_level=True)

import paddle_flashmask_npu as fm  # noqa: E402

IS_NLP = NAME == "paddlenlp"
RELEASE = version(NAME)
INDICES = "attn_mask_startend_row_indices"
VOCABULARY, WINDOW = 64, 5

hooks = import_module(f"paddle_flashmask_npu.integrations.{NAME}")
library = import_module(f"{NAME}.trainer")
import_module(f"{NAME}.utils.log").logger.set_level("ERROR")

if not IS_NLP and paddle.get_device() == "cpu":
    # When it accumulates gradients, PaddleFormers' Trainer waits for the device, which Paddle can't do for a CPU.
    paddle.device.synchronize = lambda: None

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_TOKEN = VOCABULARY - 1

# For each: its package, its class, its config's class, and what makes it special.
MODELS = (
    {
        "llama": ("llama", "LlamaForCausalLM", "LlamaConfig", {}),
        "llama-alibi": ("llama", "LlamaForCausalLM", "LlamaConfig", {"alibi": True}),
        "llama-fused": ("llama", "LlamaForCausalLM", "LlamaConfig", {"fuse_attention_qkv": True}),
        "qwen2": ("qwen2", "Qwen2ForCausalLM", "Qwen2Config", {}),
    }
    if IS_NLP
    else {
        "llama": ("llama", "LlamaForCausalLM", "LlamaConfig", {}),
        "ernie": ("ernie4_5", "Ernie4_5ForCausalLM", "Ernie4_5Config", {"head_dim": 8}),
        "gemma3": (
            *("gemma3_text", "Gemma3ForCausalLM", "Gemma3TextConfig"),
            {"head_dim": 8, "query_pre_attn_scalar": 3, **_SLIDING},
        ),
        "gpt-oss": (
            *("gpt_oss", "GptOssForCausalLM", "GptOssConfig"),
            {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2, **_SLIDING},
        ),
        "phi3": ("phi3", "Phi3ForCausalLM", "Phi3Config", _SLIDING),
        "ocr": (
            *("paddleocr_vl", "PaddleOCRVLForConditionalGeneration", "PaddleOCRVLConfig"),
            {
                "head_dim": 8,
                "image_token_id": IMAGE_TOKEN,
                "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]},
                "vision_config": {"image_size": 8, "patch_size": 2, **_VISION},
            },
        ),
    }
)

only_paddlenlp = pytest.mark.skipif(not IS_NLP, reason="about PaddleNLP")
only_paddleformers = pytest.mark.skipif(IS_NLP, reason="about PaddleFormers")


def tiny_config(name="llama", **settings):
    package, _, config_class, special = MODELS[name]
    plain = {} if IS_NLP else {"fuse_rms_norm": False, "use_cache": False}
    configuration = import_module(f"{NAME}.transformers.{package}.configuration")
    config = getattr(configuration, config_class)(**SIZES | plain | special | settings)
    config.update(settings)  # ERNIE's constructor forgets some.
    return config


def tiny_model(name="llama", config=None, **settings):
    """Always the same weights, and large enough ones that a leak or a wrong position shows."""
    package, model_class, *_ = MODELS[name]
    with paddle.utils.unique_name.guard():  # A checkpoint knows the optimizer's state by these names.
        modeling = import_module(f"{NAME}.transformers.{package}.modeling")
        model = getattr(modeling, model_class)(config or tiny_config(name, **settings))
    rng = np.random.default_rng(0)
    for key, parameter in model.named_parameters():
        parameter.set_value((rng.normal(size=parameter.shape) * 0.2 + ("norm" in key)).astype("float32"))
    return model


def enabled_model(name="llama", **settings):
    model = tiny_model(name, **settings)
    hooks.enable(model)
    return model


def decoder_of(model):
    return next(layer for layer in model.children() if hasattr(layer, "layers"))


def documents(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [{"input_ids": rng.integers(3, IMAGE_TOKEN, length).tolist()} for length in lengths]


def tensors(batch):
    return {key: paddle.to_tensor(value) for key, value in batch.items()}


def packed(samples, **options):
    return tensors(fm.FlashMaskCollator(NAME, **options)(samples))


def pad(samples):
    """The padded batch that a script without this package would make."""
    ids = np.zeros((len(samples), max(len(sample["input_ids"]) for sample in samples)), np.int64)
    for row, sample in zip(ids, samples, strict=True):
        row[: len(sample["input_ids"])] = sample["input_ids"]
    labels = np.pad(ids[:, 1:], ((0, 0), (0, 1)))
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "labels": np.where(labels, labels, -100)}


def logits(model, batch):
    return model(**{key: value for key, value in batch.items() if key != "labels"}, return_dict=True).logits


def logits_alone(model, samples):
    """Each sample's logits by itself, end to end, from the library's own attention."""
    rows = [logits(model, tensors({"input_ids": [sample["input_ids"]]})) for sample in samples]
    return paddle.concat(rows, axis=1)


def gradients(model):
    return {key: p.grad.numpy().copy() for key, p in model.named_parameters() if p.grad is not None}


def assert_close(actual, expected):
    """Two float32 computations of one thing: tensors, lists, or dictionaries of those."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key])
        return
    expected = np.asarray(expected)
    assert expected.size and np.isfinite(expected).all()
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=2e-5 * max(1, np.abs(expected).max()))


def per_sample_metrics(prediction):
    """A ``compute_metrics`` that needs one row for each sample, in the dataset's order."""
    labels = prediction.label_ids
    scores = np.take_along_axis(prediction.predictions, labels.clip(min=0)[..., None], axis=-1)[..., 0]
    means = np.where(labels >= 0, scores, 0).sum(axis=1) / (labels >= 0).sum(axis=1)
    return {"samples": len(means), "mean_score": float(means.mean()), "last_score": float(means[-1])}


class Recorder(library.TrainerCallback):
    """What a run logged, the batches that it trained on, and its gradients once the ranks have combined them."""

    def __init__(self):
        self.logs, self.batches, self.gradients = [], [], []

    @property
    def losses(self):
        return [log["loss"] for log in self.logs if "loss" in log]

    def on_load_data_end(self, args, state, control, inputs, **_):
        self._batch = inputs["input_ids"].tolist()

    def on_step_end(self, *args, **kwargs):
        self.batches.append(self._batch)

    on_substep_end = on_step_end

    def on_optimizer_begin(self, args, state, control, model, **_):
        self.gradients.append(gradients(model))

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


class Samples(paddle.io.Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, number):
        return self.samples[number]


def training_arguments(folder, **settings):
    defaults = {
        "output_dir": str(folder),
        "device": paddle.get_device().partition(":")[0],
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-3,  # Adam would blow up rounding errors in gradients near zero.
        "per_device_train_batch_size": 3,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "amp_master_grad": False,
    }
    if not IS_NLP:
        defaults |= {"save_checkpoint_format": None, "load_checkpoint_format": None, "save_to_hf": False}
        defaults["max_grad_norm"] = 0  # Its clipping among several ranks needs mixed precision.
    return library.TrainingArguments(**defaults | settings)


def make_trainer(model, args, samples, *, collator=None, callback=None, sampler=None, **options):
    """The library's Trainer, taking the samples in order unless given a sampler. It has a ``recorder``."""
    dataset, recorder = Samples(samples), Recorder()

    class Trainer(library.Trainer):
        def _get_train_sampler(self):
            return sampler or paddle.io.BatchSampler(dataset, batch_size=args.per_device_train_batch_size)

    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=dataset,
        data_collator=collator or fm.FlashMaskCollator(NAME),
        callbacks=[*([callback] if callback else []), recorder],
        **options,
    )
    trainer.recorder = recorder
    return trainer


def train(*arguments, **options):
    trainer = make_trainer(*arguments, **options)
    trainer.train()
    return trainer.recorder
