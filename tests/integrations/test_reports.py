"""Everything that a Trainer reports for packed batches, against the stock model on the same batches, padded."""

import re
from importlib import import_module

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import paddle_flashmask_npu as fm

from .trainers import (
    IS_NLP,
    NAME,
    Recorder,
    Samples,
    assert_close,
    documents,
    enabled_model,
    hooks,
    make_trainer,
    only_paddleformers,
    packed,
    pad,
    per_sample_metrics,
    tensors,
    tiny_model,
    train,
    training_arguments,
)

pytestmark = pytest.mark.slow
# Batches of 3 leave a last one of 2, and batches of 5 one of 1.
SAMPLES = documents([9, 4, 14, 6, 2, 17, 3, 3, 11, 8, 19])
ABOUT_SPEED_OR_MEMORY = re.compile("runtime|per_second|memory|_mem_")


def assert_same_reports(actual, expected):
    assert len(actual) == len(expected)
    for reports in zip(actual, expected, strict=True):
        assert_close(*({k: v for k, v in each.items() if not ABOUT_SPEED_OR_MEMORY.search(k)} for each in reports))


@pytest.mark.parametrize(
    "settings", [{}, {"gradient_accumulation_steps": 2, "eval_accumulation_steps": 2, "max_evaluate_steps": 2}], ids=str
)
def test_training_evaluation_and_prediction(settings, tmp_path):
    def run(model, collator):
        args = training_arguments(
            tmp_path, per_device_eval_batch_size=5, evaluation_strategy="steps", eval_steps=2, **settings
        )
        options = {"eval_dataset": Samples(SAMPLES), "compute_metrics": per_sample_metrics}
        trainer = make_trainer(model, args, SAMPLES, collator=collator, **options)
        trained = trainer.train().metrics
        predicted = trainer.predict(Samples(SAMPLES))
        return [*trainer.recorder.logs, trained, predicted.metrics], predicted

    actual_logs, actual = run(enabled_model(), fm.FlashMaskCollator(NAME, pad_to_multiple_of=8))
    expected_logs, expected = run(tiny_model(), pad)
    assert any("eval_mean_score" in log for log in expected_logs)
    assert_same_reports(actual_logs, expected_logs)
    np.testing.assert_array_equal(actual.label_ids, expected.label_ids)
    assert actual.predictions.shape == expected.predictions.shape
    real = pad(SAMPLES[: len(expected.label_ids)])["attention_mask"] == 1
    assert_close(actual.predictions[real], expected.predictions[real])


def test_a_sample_is_one_row_however_many_documents_it_holds(tmp_path):
    joined = {"input_ids": [3, 4, 5, 6, 7], "position_ids": [0, 1, 2, 0, 1]}
    samples = [joined, {"input_ids": []}, {"input_ids": [8, 9]}, {"input_ids": [10, 11, 12]}]
    model = enabled_model()
    args = training_arguments(tmp_path, per_device_eval_batch_size=3)
    predicted = make_trainer(model, args, samples, compute_metrics=lambda _: {}).predict(Samples(samples))
    rows = [[4, 5, -100, 7, -100], [-100] * 5, [9] + [-100] * 4, [11, 12] + [-100] * 3]
    assert predicted.label_ids.tolist() == rows
    first, second = (float(model(**packed(part), return_dict=True).loss) for part in (samples[:3], samples[3:]))
    assert_close(predicted.metrics["test_loss"], (3 * first + second) / 4)


@pytest.mark.parametrize("steps", [-1, 2])
def test_evaluation_with_a_packed_sampler(steps, tmp_path):
    sampler = fm.PackedBatchSampler([len(sample["input_ids"]) for sample in SAMPLES], 32)
    trainer = make_trainer(enabled_model(), training_arguments(tmp_path, max_evaluate_steps=steps), SAMPLES)
    trainer._get_eval_sampler = lambda dataset: sampler
    batches = [[SAMPLES[number] for number in batch] for batch in sampler][: steps if steps > 0 else None]
    losses = [float(tiny_model()(**tensors(pad(batch)), return_dict=True).loss) for batch in batches]
    assert_close(trainer.evaluate(Samples(SAMPLES))["eval_loss"], np.average(losses, weights=list(map(len, batches))))


@pytest.mark.parametrize("name", ["llama"] if IS_NLP else ["llama", "ocr"])
@pytest.mark.parametrize("too_long", ["split", "truncate"])
def test_a_row_with_no_label_has_no_loss_and_no_gradient(name, too_long, tmp_path):
    samples = documents([33, 32])
    if too_long == "truncate":
        samples[0]["prompt_length"] = 32
    sampler = fm.PackedBatchSampler([33, 32], 32, too_long=too_long)
    trainer = make_trainer(enabled_model(name), training_arguments(tmp_path), samples, sampler=sampler)
    trainer.train_dataset = sampler.cut(Samples(samples))
    trainer.train()
    losses = trainer.recorder.losses
    assert np.isfinite(losses).all()
    assert losses.count(0) == 1
    assert not any(gradient.any() for gradient in trainer.recorder.gradients[losses.index(0)].values())


@only_paddleformers
@pytest.mark.parametrize(
    ("name", "settings", "field"),
    [("phi3", {}, "loss_mask"), ("ernie", {}, "labels"), ("llama", {"use_filtered_label_loss": True}, "labels")],
)
def test_other_ways_to_have_no_label(name, settings, field):
    batch = packed(SAMPLES[:2])
    batch[field] = paddle.full_like(batch["labels"], -100 if field == "labels" else 0)
    assert float(enabled_model(name, **settings)(**batch, return_dict=True).loss) == 0


@only_paddleformers
def test_a_criterion_given_to_the_trainer_takes_a_row_with_no_label(tmp_path):
    criterion = tiny_model().criterion
    criterion.return_tuple = False
    assert train(enabled_model(), training_arguments(tmp_path), documents([1]), criterion=criterion).losses == [0]


def preference_samples():
    ids = [sample["input_ids"] for sample in documents([4, 7, 3, 6, 2, 8, 3, 6, 6, 9, 4, 2, 5, 3, 7])]
    return [{"prompt_ids": ids[i], "answer_ids": ids[i + 1 : i + 3]} for i in range(0, len(ids), 3)]


class EachAnswerAlone(paddle.nn.Layer):
    """Runs a stock model on each answer after its own copy of the prompt, and joins a sample's logits in one row."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.config = model.config
        self.get_hardware_flops = model.get_hardware_flops

    def forward(self, input_ids, position_ids):
        rows = []
        for ids, (start, middle, stop) in zip(input_ids, position_ids.tolist(), strict=True):
            chosen = self.model(ids[None, :middle], return_dict=True).logits[0]
            rejected = self.model(paddle.concat([ids[:start], ids[middle:stop]])[None], return_dict=True).logits[0]
            rows.append(paddle.concat([chosen, rejected[start:], paddle.zeros([len(ids) - stop, chosen.shape[1]])]))
        return paddle.stack(rows)


def pad_preferences(samples):
    """One row a sample, for EachAnswerAlone, which finds the answers' bounds in position_ids."""
    ids, chosen, rejected = np.zeros((3, len(samples), 32), np.int64)
    bounds = []
    for row, sample in enumerate(samples):
        prompt, (first, second) = sample["prompt_ids"], sample["answer_ids"]
        start, middle, stop = np.cumsum([len(prompt) - 1, len(first), len(second)])
        ids[row, :stop] = prompt + first[:-1] + prompt[-1:] + second[:-1]
        chosen[row, start:middle] = first
        rejected[row, middle:stop] = second
        bounds.append([row, start, middle, stop])
    labels = {"chosen_labels": chosen, "rejected_labels": rejected, "response_labels": chosen + rejected}
    return {"input_ids": ids, "position_ids": np.array(bounds)[:, 1:], "response_indexs": np.array(bounds), **labels}


@pytest.fixture
def dpo_trainer(monkeypatch, tmp_path):
    # Both stock DPOTrainers call this on one rank too, where it fails.
    monkeypatch.setattr(fleet, "distributed_model", lambda model: model)
    kind = import_module("paddlenlp.trl" if IS_NLP else "paddleformers.cli.train.dpo.dpo_trainer").DPOTrainer

    class Config(dict):
        __getattr__ = dict.get
        __deepcopy__ = None

    config = Config(beta=0.1, loss_type="sigmoid", label_smoothing=0, pref_loss_ratio=1, sft_loss_ratio=0.5)
    config.update(ref_model_update_steps=-1, offset_alpha=0)

    def make(model, reference, collator):
        model.config.dpo_config = config
        dataset, recorder = Samples(preference_samples()), Recorder()
        args = training_arguments(tmp_path, per_device_eval_batch_size=4, num_train_epochs=2)
        trainer = kind(
            model,
            collator,
            ref_model=reference,
            dpo_config=config,
            args=args,
            train_dataset=dataset,
            callbacks=[recorder],
        )
        trainer._get_train_sampler = lambda: paddle.io.BatchSampler(dataset, batch_size=3)
        trainer.recorder = recorder
        return trainer

    return make


@pytest.mark.parametrize(("name", "attention"), [("llama", None)] if IS_NLP else [("llama", "sdpa"), ("phi3", "eager")])
def test_dpo_with_a_reference_model_that_nobody_enabled(name, attention, dpo_trainer):
    def run(*parts):
        trainer = dpo_trainer(*parts)
        trainer.train()
        trainer.evaluate(trainer.train_dataset)
        # At the first step the two rewards tie, and rounding picks the winner.
        del trainer.recorder.logs[0]["rewards/accuracies"]
        return trainer.recorder.logs

    reference = tiny_model(name, **({"_attn_implementation": attention} if attention else {}))
    actual = run(enabled_model(name), reference, fm.FlashMaskCollator(NAME, preference=True))
    assert_close(actual[0]["sigmoid_loss"], np.log(2))
    assert "eval_rewards/margins" in actual[-1]
    assert_same_reports(
        actual, run(EachAnswerAlone(tiny_model(name)), EachAnswerAlone(tiny_model(name)), pad_preferences)
    )


@pytest.mark.parametrize(
    "setting", ["use_sparse_head_and_loss_fn", "ignore_eos_token"] if IS_NLP else ["use_filtered_label_loss"]
)
def test_dpo_settings_that_expect_another_layout(setting, dpo_trainer):
    model = tiny_model()
    hooks.enable(model)
    trainer = dpo_trainer(model, tiny_model(), fm.FlashMaskCollator(NAME, preference=True))
    setattr(trainer.dpo_criterion if setting == "ignore_eos_token" else model.config, setting, True)
    with pytest.raises(ValueError, match=f"{setting}=True"):
        trainer.train()
