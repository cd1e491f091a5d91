"""Training runs that must give the same results on one rank and on two."""

from importlib import import_module
from typing import NamedTuple

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.parallel import ContextParallel

from .trainers import (
    INDICES,
    IS_NLP,
    NAME,
    Samples,
    decoder_of,
    documents,
    enabled_model,
    hooks,
    make_trainer,
    packed,
    pad,
    per_sample_metrics,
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


def ignoring_zeros(samples):
    batch = fm.FlashMaskCollator(NAME)(samples)
    return batch | {"labels": batch["labels"].clip(min=0)}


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
    "another ignored label": Scenario(
        settings={"ignore_index" if IS_NLP else "ignored_index": 0},
        arguments={"per_device_train_batch_size": 1},
        callback={"algorithm": "ulysses"},
        trainer={"collator": ignoring_zeros},
        samples=PROMPTED[:1] + SAMPLES[:3],
    ),
    "padded batches": Scenario(trainer={"collator": pad}),
    "a criterion of the user's": Scenario(trainer={"criterion": squared_error}),
    "dropout": Scenario("qwen2" if IS_NLP else "llama", {"attention_dropout": 0.3}),
    **{name: Scenario(name) for name in (["llama-alibi"] if IS_NLP else ["ernie", "gemma3", "gpt-oss", "ocr"])},
}
if IS_NLP:
    CONTEXT_SCENARIOS["the degree in the config too"] = Scenario()
else:
    CONTEXT_SCENARIOS["a window over answers that share a prompt"] = Scenario(
        "phi3",
        samples=[
            {"prompt_ids": each["input_ids"], "answer_ids": [[5, 6, 7, 8, 9, 10], [11, 12]]} for each in SAMPLES[:4]
        ],
    )
ASCEND_SCENARIOS = ("accumulation, recompute and cache_interval", "a rank without labels")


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
    with pytest.raises(ValueError, match="num_nextn_predict_layers needs the whole sequence"):
        model = enabled_model()
        model.config.num_nextn_predict_layers = 1
        attempt(model, hooks.FlashMaskCallback())
    args = training_arguments(folder, **CONTEXT)
    args.sharding = [import_module(f"{NAME}.trainer.trainer_utils").ShardingOption("stage2")]  # It takes four ranks.
    with pytest.raises(ValueError, match="sharding='stage2'"):
        hooks.FlashMaskCallback().on_train_begin(args, None, None, model=enabled_model(), train_dataloader=None)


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


def run_on_replicas(folder, **parallelism):
    """Two ranks with a batch each, or one rank that accumulates both."""
    ranks, model = paddle.distributed.get_world_size(), enabled_model()
    args = training_arguments(folder, gradient_accumulation_steps=2 // ranks, **parallelism)
    lengths = [len(sample["input_ids"]) for sample in SAMPLES]
    sampler = fm.PackedBatchSampler(lengths, 40, num_replicas=args.dataset_world_size, rank=args.dataset_rank)
    losses = train(model, args, SAMPLES, callback=hooks.FlashMaskCallback(), sampler=sampler).losses
    return {"losses": losses} | {key: parameter.numpy() for key, parameter in model.named_parameters()}


def evaluate_on_replicas(folder):
    """The ranks' batches hold different numbers of samples."""
    args = training_arguments(folder, sharding="")
    lengths = [len(sample["input_ids"]) for sample in SAMPLES]
    sampler = fm.PackedBatchSampler(lengths, 40, num_replicas=args.dataset_world_size, rank=args.dataset_rank)
    trainer = make_trainer(enabled_model(), args, SAMPLES, compute_metrics=per_sample_metrics)
    trainer._get_eval_sampler = lambda dataset: sampler
    metrics = trainer.evaluate(Samples(SAMPLES))
    return {key: metrics[key] for key in ("eval_loss", "eval_samples", "eval_mean_score")}


TENSOR_SCENARIOS = (
    {"slopes": ("llama-alibi", {}), "dropout": ("qwen2", {"attention_dropout": 0.3})}
    if IS_NLP
    else {"window": ("gemma3", {}), "dropout": ("llama", {"attention_dropout": 0.3})}
)


def own_part(key, weight, shape, rank):
    """A tensor-parallel rank's share of a weight. A fused one holds two matrices, which are each shared out."""
    axis = np.argmax(np.array(shape) != weight.shape)
    count = weight.shape[axis] // shape[axis]
    matrices = np.split(weight, 2 if "up_gate_proj" in key else 1, axis)
    return np.concatenate([np.split(matrix, count, axis)[rank % count] for matrix in matrices], axis)


def run_decoder(name, sequence_parallel=False):
    """A decoder's output and its input's gradient. Paddle's vocabulary-parallel layers have no kernels here."""
    model_name, settings = TENSOR_SCENARIOS[name]
    model, ranks, rank = (
        tiny_model(model_name, **settings),
        paddle.distributed.get_world_size(),
        paddle.distributed.get_rank(),
    )
    if ranks > 1:
        degree, length = (
            ("tensor_parallel_degree", "seq_length")
            if IS_NLP
            else ("tensor_model_parallel_size", "max_sequence_length")
        )
        split = {degree: ranks, "tensor_parallel_rank": rank, "sequence_parallel": sequence_parallel, length: 48}
        whole, model = model.state_dict(), tiny_model(model_name, **settings, **split)
        for key, parameter in model.state_dict().items():
            parameter.set_value(own_part(key, whole[key].numpy(), parameter.shape, rank))
    hooks.enable(model, backend="portable" if settings else None)  # Ascend's operator has its own dropout pattern.
    batch = packed(SAMPLES[:4], pad_to_multiple_of=48)
    embeddings, weights = map(paddle.to_tensor, np.random.default_rng(0).normal(size=(2, 1, 48, 32)).astype("float32"))
    embeddings.stop_gradient = False
    paddle.seed(0)
    out = decoder_of(model)(
        inputs_embeds=embeddings * 1.0, position_ids=batch["position_ids"], **{INDICES: batch[INDICES]}
    )[0]
    if sequence_parallel:
        out = GatherOp.apply(out).unsqueeze(0)
    (out * weights).sum().backward()
    return {"out": out.numpy(), "gradient": embeddings.grad.numpy()}
