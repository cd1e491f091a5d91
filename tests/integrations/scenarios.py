"""Training runs that must give the same results on one rank and on two. As a program, it is one of the two ranks."""

import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import paddle
import pytest

from paddle_flashmask_npu.parallel import ContextParallel

from .trainers import (
    IS_NLP,
    Samples,
    documents,
    enabled_model,
    hooks,
    make_trainer,
    pad,
    tiny_model,
    train,
    training_arguments,
)

SAMPLES = documents([30, 4, 7, 3, 25, 9, 12, 12, 2, 17, 5, 21])
# In every batch, the rank that holds the first half of the row has no label.
PROMPTED = [sample | {"prompt_length": 12} for sample in documents([15, 17, 14, 16])]
CONTEXT = {"context_parallel_degree": 2} if IS_NLP else {"sep_parallel_size": 2}
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class Scenario(NamedTuple):
    model: str = "llama"
    settings: dict = {}  # noqa: RUF012
    arguments: dict = {}  # noqa: RUF012
    callback: dict = {}  # noqa: RUF012
    trainer: dict = {}  # noqa: RUF012
    samples: list = SAMPLES


def squared_error(outputs, labels):
    """A loss that no rank could compute from its own tokens."""
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    return (logits.mean(1).sum() - labels.astype("float32").mean()) ** 2 / 100


RECOMPUTED = {
    "settings": FULL_RECOMPUTE | {"num_hidden_layers": 3},
    "arguments": {"gradient_accumulation_steps": 2} | ({"recompute": True} if IS_NLP else FULL_RECOMPUTE),
}
CONTEXT_SCENARIOS = {
    "plain": Scenario(),
    "accumulation, recompute and cache_interval": Scenario(**RECOMPUTED, callback={"cache_interval": 1}),
    "ring with cached keys": Scenario(callback={"algorithm": "ring", "kv_cache": "half"}),
    "a rank without labels": Scenario(
        arguments={"per_device_train_batch_size": 1}, callback={"algorithm": "ulysses"}, samples=PROMPTED
    ),
    "padded batches": Scenario(trainer={"collator": pad}),
    "a criterion of the user's": Scenario(trainer={"criterion": squared_error}),
    "dropout": Scenario("qwen2" if IS_NLP else "llama", {"attention_dropout": 0.3}),
    **{name: Scenario(name) for name in (["llama-alibi"] if IS_NLP else ["ernie", "gemma3", "gpt-oss", "ocr"])},
}
if IS_NLP:
    CONTEXT_SCENARIOS["the degree in the config too"] = Scenario()


def run(name, folder, **parallelism):
    scenario = CONTEXT_SCENARIOS[name]
    settings = scenario.settings | (parallelism if name == "the degree in the config too" else {})
    model, callback = enabled_model(scenario.model, **settings), hooks.FlashMaskCallback(**scenario.callback)
    args = training_arguments(folder, **scenario.arguments, **parallelism)
    trainer = make_trainer(model, args, scenario.samples, callback=callback, **scenario.trainer)
    lengths = []
    model.lm_head.register_forward_pre_hook(lambda layer, inputs: lengths.append(inputs[0].shape[1]))
    paddle.seed(0)
    trainer.train()
    result = {"losses": trainer.recorder.losses, "gradients": trainer.recorder.gradients, "lengths": list(lengths)}
    if name == "plain":
        result["eval_loss"] = trainer.evaluate(Samples(SAMPLES[:8]))["eval_loss"]
    return result


def check_refusals(folder):
    def attempt(model, callback, **settings):
        train(model, training_arguments(folder, **CONTEXT, **settings), SAMPLES, callback=callback)

    with pytest.raises(ValueError, match=r"pass callbacks=\[FlashMaskCallback\(\)\]"):
        attempt(enabled_model(), None, split_inputs_sequence_dim=False)
    with pytest.raises(ValueError, match="output_hidden_states needs the whole sequence"):
        attempt(enabled_model(output_hidden_states=True), hooks.FlashMaskCallback())
    scored = paddle.nn.Sequential(tiny_model(), paddle.nn.Linear(2, 1))
    hooks.enable(scored)
    with pytest.raises(ValueError, match=r"Sequential trains 1\.weight"):
        attempt(scored, hooks.FlashMaskCallback())


def context_parallel(folder):
    calls, attention = [], ContextParallel.attention

    def watched(self, *args, **options):
        calls.append(tuple(options[key] for key in ("layer", "kv_cache", "cache_interval")))
        return attention(self, *args, **options)

    ContextParallel.attention = watched
    results = {}
    for name in CONTEXT_SCENARIOS:
        results[name] = run(name, folder, **CONTEXT) | {"calls": list(calls)}
        calls.clear()
    check_refusals(folder)
    return results


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = context_parallel(folder)
    (folder / f"{paddle.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(results))
