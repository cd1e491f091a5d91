"""The library's real Trainer, on one rank."""

import runpy
import warnings
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.integrations import callback

from ..pages import ROOT
from .trainers import (
    IS_NLP,
    NAME,
    Samples,
    assert_close,
    documents,
    enabled_model,
    gradients,
    hooks,
    library,
    logits_alone,
    make_trainer,
    packed,
    pad,
    tiny_model,
    train,
    training_arguments,
)

pytestmark = pytest.mark.slow
LENGTHS = np.random.default_rng(0).integers(2, 20, 24).tolist()
SAMPLES = documents(LENGTHS)


@pytest.mark.parametrize("name", ["llama", "llama-alibi", "qwen2"] if IS_NLP else ["llama", "ernie", "gemma3", "ocr"])
def test_packed_training_follows_padded_training(name, tmp_path):
    def run(model, **options):
        args = training_arguments(tmp_path, gradient_accumulation_steps=2, per_device_eval_batch_size=4)
        trainer = make_trainer(model, args, SAMPLES, **options)
        trainer.train()
        return trainer.recorder, trainer.evaluate(Samples(SAMPLES[:8]))["eval_loss"]

    (actual, actual_eval), (expected, expected_eval) = run(enabled_model(name)), run(tiny_model(name), collator=pad)
    assert len(expected.losses) == 4
    assert_close(actual.losses, expected.losses)
    assert_close(actual.gradients[-1], expected.gradients[-1])
    assert_close(actual_eval, expected_eval)


def test_the_callback_logs_what_packing_gains(tmp_path, monkeypatch):
    model = enabled_model()
    passes = []  # On the callback's clock, each forward pass takes a second.
    model.register_forward_pre_hook(lambda layer, inputs: passes.append(layer))
    monkeypatch.setattr(callback, "time", SimpleNamespace(perf_counter=lambda: len(passes)))
    args = training_arguments(tmp_path, per_device_train_batch_size=2, logging_steps=2)
    collator = fm.FlashMaskCollator(pad_to_multiple_of=4)
    samples = documents([3, 8, 10, 2, 4, 4, 4, 4])
    first, second, _ = train(model, args, samples, collator=collator, callback=hooks.FlashMaskCallback()).logs
    assert first["padding_avoided"] == round(1 - (12 + 12) / (16 + 20), 4)
    assert first["mask_sparsity"] == round(1 - (6 + 36 + 55 + 3) / (2 * 12**2), 4)
    assert (second["padding_avoided"], second["mask_sparsity"]) == (0, round(1 - 20 / 64, 4))
    assert (first["real_tokens_per_second"], second["real_tokens_per_second"]) == (23 / 2, 16 / 2)


def test_a_resumed_run_sees_the_same_batches(tmp_path):
    def run(checkpoint=None):
        args = training_arguments(
            tmp_path, num_train_epochs=3, gradient_accumulation_steps=2, save_strategy="steps", save_steps=4
        )
        sampler = fm.PackedBatchSampler(LENGTHS, 48, seed=1)
        assert len(sampler) == 6
        trainer = make_trainer(enabled_model(), args, SAMPLES, callback=hooks.FlashMaskCallback(), sampler=sampler)
        with paddle.utils.unique_name.guard():  # The optimizer's state gets the names of a new process.
            trainer.train(checkpoint)
        return trainer.recorder

    whole, resumed = run(), run(str(tmp_path / "checkpoint-4"))
    assert len(whole.batches) == 18
    assert whole.batches[:6] != whole.batches[6:12] != whole.batches[12:]
    assert resumed.batches == whole.batches[8:]
    assert_close(resumed.losses, whole.losses[4:])
    sparsities = [[log["mask_sparsity"] for log in each.logs if "loss" in log] for each in (resumed, whole)]
    assert sparsities[0] == sparsities[1][4:]


@pytest.fixture
def begin_sharing(monkeypatch, tmp_path):
    """Starts a callback's context parallelism, on a group of this rank alone."""
    monkeypatch.setattr(callback, "context_parallel_size", lambda: 2)
    groups = SimpleNamespace(get_sep_parallel_group=lambda: None)
    monkeypatch.setattr(callback, "fleet", SimpleNamespace(get_hybrid_communicate_group=lambda: groups))

    def begin(model):
        started = hooks.FlashMaskCallback()
        started.on_train_begin(training_arguments(tmp_path), None, None, model=model, train_dataloader=None)
        return started

    return begin


def test_context_parallelism_with_master_gradients(begin_sharing):
    model, plain = (enabled_model(tie_word_embeddings=True) for _ in range(2))
    begin_sharing(MixPrecisionLayer(model, "bfloat16"))
    for each in (model, plain):
        each(**packed(SAMPLES[:3]), return_dict=True).loss.backward()
    assert all(parameter.main_grad.is_contiguous() for parameter in model.parameters())
    assert_close({key: parameter.main_grad for key, parameter in model.named_parameters()}, gradients(plain))


def test_sharing_ends_with_training(begin_sharing):
    model = enabled_model()
    whole = model.forward
    started = begin_sharing(model)
    assert model.forward is not whole
    started.on_train_end(None, None, None)
    assert model.forward is whole


@pytest.mark.parametrize(("table", "remove"), [(True, True), (True, False), (False, True)])
def test_a_warning_where_prompt_length_is_dropped(table, remove, tmp_path):
    from datasets import Dataset

    samples = [{"input_ids": [3, 4, 5, 6], "prompt_length": 3}]
    trainer = library.Trainer(
        model=enabled_model(),
        args=training_arguments(tmp_path, remove_unused_columns=remove, per_device_train_batch_size=1),
        train_dataset=Dataset.from_list(samples) if table else Samples(samples),
        data_collator=fm.FlashMaskCollator(NAME),
        callbacks=[hooks.FlashMaskCallback()],
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    warned = any("remove_unused_columns=False" in str(warning.message) for warning in caught)
    trains_on_prompt = next(iter(trainer.get_train_dataloader()))["labels"].tolist() == [[4, 5, 6, -100]]
    assert warned == trains_on_prompt == (table and remove)


def test_the_examples_output_can_be_its_model(tmp_path, monkeypatch):
    from tokenizers import Tokenizer
    from tokenizers.models import BPE

    example = runpy.run_path(str(ROOT / "examples" / "finetune.py"))
    source, output, data = tmp_path / "source", tmp_path / "output", tmp_path / "data.jsonl"
    source.mkdir()
    Tokenizer(BPE({"a": 3, "b": 4}, [])).save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text("{}")
    data.write_text('{"text": "abba"}')
    model, options = tiny_model(tie_word_embeddings=True), [str(data), "--trainer", NAME, "--output", str(output)]
    with monkeypatch.context() as patch:
        patch.setitem(example["main"].__globals__, "load_model", lambda *_: model)
        example["main"]([*options, "--model", str(source)])
    assert_close(logits_alone(example["load_model"](NAME, output), SAMPLES[:2]), logits_alone(model, SAMPLES[:2]))
    example["main"]([*options, "--model", str(output)])
    assert (output / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
