"""The library's real Trainer, on one rank."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from ..pages import python_blocks
from .trainers import (
    IS_NLP,
    NAME,
    Samples,
    assert_close,
    documents,
    enabled_model,
    hooks,
    make_trainer,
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


def test_the_callback_logs_what_packing_gains(tmp_path):
    args = training_arguments(tmp_path, per_device_train_batch_size=2, logging_steps=2)
    collator = fm.FlashMaskCollator(pad_to_multiple_of=4)
    samples = documents([3, 8, 10, 2, 4, 4, 4, 4])
    first, second, _ = train(enabled_model(), args, samples, collator=collator, callback=hooks.FlashMaskCallback()).logs
    assert first["padding_avoided"] == round(1 - (12 + 12) / (16 + 20), 4)
    assert first["mask_sparsity"] == round(1 - (6 + 36 + 55 + 3) / (2 * 12**2), 4)
    assert (second["padding_avoided"], second["mask_sparsity"]) == (0, round(1 - 20 / 64, 4))
    # The Trainer times the same two steps, and a little more.
    assert second["real_tokens_per_second"] >= 0.9 * 8 * second["interval_steps_per_second"]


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


def test_the_examples_in_the_docs(tmp_path):
    def setting():
        return {"model": tiny_model(), "args": training_arguments(tmp_path), "dataset": Samples(SAMPLES)}

    three_lines, sampler = (code.replace("paddlenlp", NAME) for _, code in python_blocks("docs/trainers.md"))
    names = setting()
    exec(three_lines, names)
    assert names["trainer"].state.global_step == 8
    exec(sampler, names)
    names |= setting()
    exec(three_lines.replace("= Trainer(", "= PackedTrainer("), names)
    assert names["trainer"].state.global_step == 1
