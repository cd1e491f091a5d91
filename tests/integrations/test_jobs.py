"""Real Trainers on packed rows, on one rank and on two, against the stock model on each sample alone."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from . import jobs
from .jobs import JOBS, UNEVEN, Job
from .test_parallel import ON_THE_DOUBLE, results_of
from .trainers import (
    NAME,
    assert_close,
    enabled_model,
    gradients,
    hooks,
    library,
    logits_alone,
    make_trainer,
    only_paddlenlp,
    packed,
    tiny_model,
    training_arguments,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of("on_two_ranks", 2, tmp_path_factory.mktemp("jobs"))


def assert_same_steps(actual, expected):
    assert any(gradient.any() for gradient in expected["gradients"][0].values())
    assert_close(actual["losses"], expected["losses"])
    for step, wanted in zip(actual["gradients"], expected["gradients"], strict=True):
        assert_close(step, {name: np.zeros_like(gradient) for name, gradient in step.items()} | wanted)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_on_one_rank(name, tmp_path):
    job = JOBS[name]
    assert_same_steps(jobs.run(job, tmp_path), jobs.expected(job))


@only_paddlenlp
def test_prefix_tuning_refuses_alibi_on_packed_rows():
    prefix = [(paddle.ones([1, 3, 2, 8]),) * 2] * 2
    with pytest.raises(ValueError, match="distance to the prefix"):
        enabled_model("llama-alibi")(**packed(UNEVEN[:3]), past_key_values=prefix)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_under_context_parallelism(name, ranks):
    job, expected = JOBS[name], jobs.expected(JOBS[name])
    for rank in ranks:
        assert_same_steps(rank[name], expected)
    last_batch = [job.samples()[number] for number in job.steps[-1][-2:]]
    row = fm.FlashMaskCollator(NAME, **job.collator)(last_batch)["input_ids"]
    assert sum(rank[name]["lengths"][-1] for rank in ranks) == row.shape[1]


def test_the_token_mean_covers_data_parallel_ranks(ranks):
    for rank in ranks:
        assert_same_steps(rank["replicas"], jobs.expected(JOBS["accumulation"]))
        assert_same_steps(rank["accumulating replicas"], jobs.expected(Job(steps=(range(12),))))


def test_the_token_mean_and_evaluation_in_a_pipeline(tmp_path):
    first, second = results_of("in_a_pipeline", 2, tmp_path, **ON_THE_DOUBLE)  # Paddle has no pipeline on a CPU.
    expected = jobs.expected(JOBS["accumulation"])
    both_stages = [early | late for early, late in zip(first["gradients"], second["gradients"], strict=True)]
    # A tied weight has two names in a pipeline, and one in the stock model.
    steps = [{name: step[name] for name in expected["gradients"][0]} for step in both_stages]
    for stage in (first, second):
        assert_same_steps({"losses": stage["losses"], "gradients": steps}, expected)
        assert_close(stage["eval_loss"], float(jobs.token_mean(tiny_model(), UNEVEN[:4])))


def test_batches_left_over_at_an_epochs_end_join_the_next_step(tmp_path):
    job = Job(steps=(range(8), [*range(8, 12), *range(8)]))
    assert_same_steps(jobs.run(job, tmp_path), jobs.expected(job))


def test_a_label_whose_loss_rounds_to_zero_counts(tmp_path):
    def confident():
        model = tiny_model()
        model.lm_head.weight.set_value(model.lm_head.weight * 300)
        return model

    samples = [dict(sample) for sample in UNEVEN[:4]]
    best_guess = int(logits_alone(confident(), samples[2:3])[0, -1].argmax())
    samples[2]["input_ids"] = [*samples[2]["input_ids"], best_guess]

    def reference(model, chosen):
        labels = paddle.concat([jobs.alone(sample)["labels"] for sample in chosen], axis=1)
        losses = paddle.nn.functional.cross_entropy(logits_alone(model, chosen), labels, reduction="none")
        counted = losses.flatten()[labels.flatten() != -100]
        assert (counted == 0).any()
        return counted.mean()

    job = Job(confident, lambda: samples, reference=reference)
    assert_close(jobs.run(job, tmp_path)["losses"], jobs.expected(job)["losses"])


def token_mean_trainer(folder, **options):
    args = training_arguments(folder, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    model = options.pop("model", None) or enabled_model()
    return make_trainer(model, args, UNEVEN[:4], callback=hooks.FlashMaskCallback(token_mean=True), **options)


def test_loss_scaling_and_clipping_see_the_token_mean(tmp_path, monkeypatch):
    model, stock = enabled_model(), tiny_model()
    rate = paddle.optimizer.lr.LambdaDecay(1.0, lambda step: 1.0)
    optimizer = paddle.optimizer.SGD(rate, model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(0.5))
    trainer = token_mean_trainer(tmp_path, model=model, optimizers=(optimizer, rate))
    with monkeypatch.context() as patch:  # Paddle turns its scaler off on a CPU.
        gpu = SimpleNamespace(_expected_place=SimpleNamespace(is_gpu_place=lambda: True))
        patch.setattr(paddle.amp.grad_scaler, "_dygraph_tracer", lambda: gpu)
        trainer.scaler, trainer.do_grad_scaling = paddle.amp.GradScaler(init_loss_scaling=64.0), True
    trainer.amp_dtype = "float16"
    trainer.train()
    jobs.token_mean(stock, UNEVEN[:4]).backward()
    wanted = gradients(stock)
    assert_close({name: scaled / 64 for name, scaled in trainer.recorder.gradients[0].items()}, wanted)
    norm = np.sqrt(sum((gradient**2).sum() for gradient in wanted.values()))
    assert norm > 1
    stepped = {name: weight.numpy() - wanted[name] * 0.5 / norm for name, weight in stock.named_parameters()}
    assert_close({name: weight.numpy() for name, weight in model.named_parameters()}, stepped)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: {"input_ids": batch["input_ids"]}, r"has only \['input_ids'\]"),
        (lambda batch: batch | {"loss_mask": np.ones_like(batch["labels"])}, "loss_mask marks other tokens"),
    ],
)
def test_the_token_mean_refuses_batches_that_it_cannot_count(change, message, tmp_path):
    trainer = token_mean_trainer(tmp_path, collator=lambda samples: change(fm.FlashMaskCollator(NAME)(samples)))
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.training_step.__func__ is library.Trainer.training_step


def test_the_token_mean_refuses_a_step_that_it_cannot_weigh(tmp_path):
    trainer = token_mean_trainer(tmp_path)
    trainer.training_step = lambda model, inputs: jobs.loss_of(model(**inputs))
    with pytest.raises(ValueError, match="training_step did not call"):
        trainer.train()


def test_evaluation_is_shared_out(ranks):
    stock, samples = tiny_model(), jobs.EVALUATED
    losses = [float(jobs.token_mean(stock, [sample])) for sample in samples]
    lengths = [len(sample["input_ids"]) for sample in samples]
    for result in (rank["evaluation"] for rank in ranks):
        assert_close(result["loss alone"], np.mean(losses))
        assert result["samples"] == len(samples)
        for row, sample, length in zip(result["logits"], samples, lengths, strict=True):
            assert_close(row[:length], logits_alone(stock, [sample])[0])
    first, second = (np.array(rank["evaluation"]["lengths"]) for rank in ranks)
    assert (first + second).tolist() == [*lengths, sum(lengths[:3]), sum(lengths[3:6]), lengths[6]]
