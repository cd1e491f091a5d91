"""The recipes of docs/trainers.md, run as they stand there, against the stock model on each sample alone."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import paddle_flashmask_npu as fm

from ..pages import python_blocks
from .jobs import pictures, qwen3_vl
from .test_data import alone
from .trainers import (
    NAME,
    assert_close,
    documents,
    gradients,
    hooks,
    logits,
    logits_alone,
    only_paddleformers,
    tensors,
    tiny_model,
    training_arguments,
)

pytestmark = pytest.mark.slow
SAMPLES = documents([5, 9, 3, 7])
PRETRAINING, SFT, DPO, GRPO, VISION = (
    code.replace("paddlenlp", NAME) for runner, code in python_blocks("docs/trainers.md") if runner
)


def run(recipe, **names):
    fm.install()
    exec(recipe, names)
    return names


def first_loss(recipe, folder, batch_size, **names):
    args = training_arguments(folder, max_steps=1, per_device_train_batch_size=batch_size, logging_steps=2)
    names = run(recipe.replace("trainer.train()", "result = trainer.train()"), args=args, **names)
    return names["result"].training_loss


def test_pretraining(tmp_path):
    expected = alone(SAMPLES)["loss"]
    assert_close(first_loss(PRETRAINING, tmp_path, 1, model=tiny_model(), stream=SAMPLES), expected)


def test_supervised_fine_tuning(tmp_path):
    dataset = [sample | {"prompt_length": 2} for sample in SAMPLES]
    expected = alone([sample | {"weights": np.arange(len(sample["input_ids"])) >= 2} for sample in SAMPLES])["loss"]
    assert_close(first_loss(SFT, tmp_path, 1, model=tiny_model(), dataset=dataset), expected)


def answer_log_probs(model, prompt, answer):
    scores = logits_alone(model, [{"input_ids": prompt + answer}])[0, len(prompt) - 1 : -1]
    return -paddle.nn.functional.cross_entropy(scores, paddle.to_tensor(answer), reduction="none").reshape([-1])


@only_paddleformers
def test_dpo(tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "distributed_model", lambda model: model)
    prompt, *answers = (sample["input_ids"] for sample in SAMPLES[:3])
    model = tiny_model()
    reference = tiny_model()
    reference.lm_head.weight.set_value(reference.lm_head.weight / 2)
    chosen, rejected = (
        float((answer_log_probs(model, prompt, answer) - answer_log_probs(reference, prompt, answer)).sum())
        for answer in answers
    )
    pairs = [{"prompt_ids": prompt, "answer_ids": answers}]
    loss = first_loss(DPO, tmp_path, 1, model=model, reference=reference, pairs=pairs)
    assert_close(loss, np.logaddexp(0, -0.1 * (chosen - rejected)))


def test_grpo():
    prompt, *answers = (sample["input_ids"] for sample in SAMPLES)
    advantages = [[value] * len(answer) for value, answer in zip([1.0, -0.25, -0.75], answers, strict=True)]
    stock = tiny_model()
    log_probs = [answer_log_probs(stock, prompt, answer) for answer in answers]
    # While the policy is the old one, the gradient is that of the log-probabilities, weighed by their advantages.
    (-paddle.concat(log_probs) * paddle.to_tensor(np.concatenate(advantages), "float32")).mean().backward()
    old_log_probs = [each.tolist() for each in log_probs]
    group = {"prompt_ids": prompt, "answer_ids": answers, "advantages": advantages, "old_log_probs": old_log_probs}
    names = run(GRPO, model=tiny_model(), groups=[group])
    assert_close(gradients(names["model"]), gradients(stock))


@only_paddleformers
def test_vision_language(tmp_path):
    samples = pictures(6, 2, 12, 6)
    stock = qwen3_vl()
    hooks.disable(stock)
    losses = []
    for sample in samples:
        ids = sample["input_ids"]
        row = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": sample["position_ids"][:, None]}
        scores = logits(stock, tensors(sample | row))[0, :-1]
        losses += paddle.nn.functional.cross_entropy(scores, paddle.to_tensor(ids[1:]), reduction="none").tolist()
        del sample["position_ids"]
    assert_close(first_loss(VISION, tmp_path, 2, model=qwen3_vl(), dataset=samples), np.mean(losses))
