"""Training jobs on packed rows, and what the stock model gives for them on each sample alone."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.integrations.models import repair_model

from . import catalog
from .scenarios import CONTEXT, FULL_RECOMPUTE
from .test_vision import pictured_samples
from .trainers import (
    INDICES,
    IS_NLP,
    NAME,
    RELEASE,
    Samples,
    decoder_of,
    documents,
    gradients,
    hooks,
    make_trainer,
    tensors,
    tiny_config,
    tiny_model,
    training_arguments,
)

IS_OLD = RELEASE.startswith("0.")  # PaddleFormers 0.4.1.
PIPELINE = {"pipeline_parallel_degree" if IS_NLP else "pipeline_model_parallel_size": 2}
# In pairs, these have 2, 24, 0, 41, 9 and 30 labels.
UNEVEN = documents([2, 2, 12, 14, 1, 1, 30, 13, 4, 7, 25, 7])


def randomize(parameters):
    rng = np.random.default_rng(1)
    for parameter in parameters:
        parameter.set_value((rng.normal(size=parameter.shape) * 0.2).astype("float32"))


def alone(sample):
    """The batch of one sample, made without the collator."""
    batch = {key: value for key, value in sample.items() if key != "position_ids"}
    batch["labels"] = [*sample["input_ids"][1:], -100]
    if "returns" in sample:
        batch["returns"] = [*sample["returns"][1:], 0.0]
    by_token = ("input_ids", "labels", "returns", "token_type_ids", "intervention_locations")
    return tensors({key: [value] if key in by_token else value for key, value in batch.items()})


def loss_of(output):
    return output["loss"] if isinstance(output, dict) else output[0]


def token_mean(model, samples):
    labelled = [sample for sample in samples if len(sample["input_ids"]) > 1]
    counts = [len(sample["input_ids"]) - 1 for sample in labelled]
    losses = [loss_of(model(**alone(sample))) for sample in labelled]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


class Critic(nn.Layer):
    """Token types go in before the language model, and a value head comes after. The output weights serve twice."""

    def __init__(self, through_language_model):
        super().__init__()
        self.language_model, self.through_language_model = tiny_model(), through_language_model
        with paddle.utils.unique_name.guard("critic"):  # The optimizer tells parameters apart by their names.
            self.types, self.value_head = nn.Embedding(2, 32), nn.Linear(32, 1)
        randomize([*self.types.parameters(), *self.value_head.parameters()])

    def forward(
        self, input_ids, labels, returns, token_type_ids, position_ids=None, attn_mask_startend_row_indices=None
    ):
        decoder = decoder_of(self.language_model)
        inputs = {"position_ids": position_ids, INDICES: attn_mask_startend_row_indices, "return_dict": True}
        inputs["input_ids"] = None
        inputs["inputs_embeds"] = decoder.embed_tokens(input_ids) + self.types(token_type_ids)
        if self.through_language_model:
            output = self.language_model(**inputs, labels=labels, output_hidden_states=True)
            loss, states = output.loss, output.hidden_states[-1] + output.hidden_states[1]
        else:
            loss, states = 0, decoder(**inputs)[0]
        values = self.value_head(states).squeeze(-1) + self.language_model.lm_head(states)[..., 3]
        counted = (labels != -100).astype("float32")
        return (loss + ((values - returns.astype("float32")) ** 2 * counted).sum() / counted.sum(), values)


class Policy(nn.Layer):
    """A policy-gradient loss, from the logits and a value for each label."""

    def __init__(self):
        super().__init__()
        self.language_model = tiny_model()

    def forward(
        self, input_ids, labels, returns, token_type_ids, position_ids=None, attn_mask_startend_row_indices=None
    ):
        inputs = {"position_ids": position_ids, INDICES: attn_mask_startend_row_indices, "return_dict": True}
        logits = self.language_model(input_ids=input_ids, **inputs).logits
        losses = nn.functional.cross_entropy(logits, labels, reduction="none").reshape(labels.shape)
        return ((losses * returns.astype("float32")).sum() / (labels != -100).astype("float32").sum(), logits)


def valued_samples():
    rng = np.random.default_rng(2)
    return [
        sample | {"returns": rng.normal(size=length).tolist(), "token_type_ids": rng.integers(0, 2, length).tolist()}
        for sample, length in zip(documents([9, 3, 14, 6]), [9, 3, 14, 6], strict=True)
    ]


def positioned(samples, model):
    for sample in samples:
        batch = alone(sample)
        owner = model if hasattr(model, "get_rope_index") else model.model
        sample["position_ids"] = owner.get_rope_index(batch["input_ids"], batch["image_grid_thw"])[0][:, 0].numpy()
    return samples


def with_router_loss(model, samples):
    """The cross-entropy, and Switch Transformer's balance loss over the scores that each sample gets alone."""
    scores = []
    routers = [layer.mlp for layer in decoder_of(model).layers]
    handles = [each.register_forward_post_hook(lambda _, __, output: scores.append(output[1])) for each in routers]
    model.config.output_router_logits = False
    loss = token_mean(model, samples)
    for handle in handles:
        handle.remove()
    shares = nn.functional.softmax(paddle.concat(scores))
    experts = shares.shape[1]
    chosen = np.bincount(np.argsort(-shares.numpy())[:, :2].ravel(), minlength=experts) / len(shares)
    return (
        loss + ROUTER["router_aux_loss_coef"] * experts * (shares.mean(0) * paddle.to_tensor(chosen, "float32")).sum()
    )


class Job(NamedTuple):
    model: Callable = tiny_model
    samples: Callable = lambda: UNEVEN
    steps: tuple = (range(4),)
    """The samples of each optimizer step, of which each batch has two."""
    arguments: dict = {}  # noqa: RUF012
    collator: dict = {}  # noqa: RUF012
    algorithm: str = "adaptive"
    reference: Callable = token_mean


VALUES = {
    "samples": valued_samples,
    "collator": {"token_fields": {"token_type_ids": 0}, "label_fields": {"returns": 0.0}, "pad_to_multiple_of": 8},
}
ROUTER = {"output_router_logits": True, "router_aux_loss_coef": 2.0, "num_experts_per_tok": 2}
ROUTER["num_experts" if IS_NLP else "num_local_experts"] = 5
JOBS = {
    "accumulation": Job(steps=(range(4), range(4, 8), range(8, 12))),
    "recompute": Job(
        lambda: tiny_model(**FULL_RECOMPUTE), arguments={"recompute": True} if IS_NLP or IS_OLD else FULL_RECOMPUTE
    ),
    "a row shorter than the ranks": Job(samples=lambda: [*documents([1]), {"input_ids": []}, *UNEVEN[2:4]]),
    "a value head beside the language model's loss": Job(lambda: Critic(True), **VALUES),
    "a value head on the decoder": Job(lambda: Critic(False), **VALUES),
    "a policy gradient": Job(Policy, **VALUES),
}
if not IS_NLP and not IS_OLD:
    # The halves of the row meet at column 11, inside the first sample's image.
    JOBS["images"] = Job(
        lambda: tiny_model("ocr"),
        lambda: positioned(pictured_samples(6)[::-1], tiny_model("ocr")),
        steps=(range(2),),
        algorithm="ulysses",
    )
    JOBS["a router loss"] = Job(
        lambda: tiny_model("gpt-oss", **ROUTER),
        lambda: UNEVEN[2:4],
        steps=(range(2),),
        collator={"pad_to_multiple_of": 16},
        reference=with_router_loss,
    )


def qwen3_vl():
    return catalog.build("qwen3_vl", "Qwen3VLForConditionalGenerationDeprecated")


def pictures(*sizes):
    model = qwen3_vl()
    return [
        catalog.with_image(model, sample, 4, width)
        for sample, width in zip(documents(sizes[::2]), sizes[1::2], strict=True)
    ]


def deepseek():
    model = catalog.build("deepseek_v2", "DeepseekV2ForCausalLM", aux_loss_alpha=2.0, seq_aux=False)
    repair_model(model, hooks._LIBRARY)
    return model


def one_sample(length):
    return lambda: [*documents([length]), {"input_ids": []}]


if not IS_NLP and not IS_OLD:
    JOBS["an image that a shard's edge cuts"] = Job(
        qwen3_vl, lambda: pictures(6, 2, 12, 6), steps=(range(2),), algorithm="ulysses"
    )
    JOBS["a rank without an image"] = Job(
        qwen3_vl, lambda: pictures(5, 2, 20, 2), steps=(range(2),), algorithm="ulysses"
    )
if IS_NLP:
    JOBS["a balance loss inside the layers"] = Job(deepseek, one_sample(13), steps=(range(2),))
    JOBS["experts that a rank misses"] = Job(deepseek, one_sample(2), steps=(range(2),))


def tuned(method, **settings):
    """A model under one of the library's parameter-efficient methods, with trained weights that all matter."""
    peft, model = import_module(f"{NAME}.peft"), tiny_model()
    targets = {"target_modules": [".*o_proj.*", ".*down_proj.*"], "dtype": "float32"}
    paddle.seed(0)
    with paddle.utils.unique_name.guard("tuned"), TemporaryDirectory() as folder:
        if method == "LoKr":  # It loads the config again.
            model.config.save_pretrained(folder)
            settings["base_model_name_or_path"] = folder
        if method == "Prefix":
            sizes = {"num_attention_heads": 4, "multi_query_group_num": 2, "num_hidden_layers": 2, "hidden_size": 32}
            config = peft.PrefixConfig(num_prefix_tokens=3, **sizes, **settings)
            layout = import_module(f"{NAME}.peft.prefix").llama_postprocess_past_key_value
            model = peft.PrefixModelForCausalLM(model, config, postprocess_past_key_value=layout)
        elif method == "ReFT":
            reft = import_module(f"{NAME}.peft.reft")
            sizes = {"embed_dim": 32, "low_rank_dimension": 2, "dtype": "float32"}
            layers = [{"layer": number, "intervention": reft.LoreftIntervention(**sizes)} for number in range(2)]
            model = reft.ReFTModel(reft.ReFTConfig(layers), model)
        else:
            model = getattr(peft, f"{method}Model")(model, getattr(peft, f"{method}Config")(**targets, **settings))
            getattr(model, f"mark_only_{method.lower()}_as_trainable")()
    randomize(weight for name, weight in model.named_parameters() if "vera" in name or not weight.stop_gradient)
    return model


def located_samples():
    samples = documents([9, 3, 14, 6])
    return [sample | {"intervention_locations": [[0, len(sample["input_ids"]) - 2], [2, 1]]} for sample in samples]


JOBS["LoRA"] = Job(partial(tuned, "LoRA", r=2))
TUNING = {
    "rsLoRA": Job(partial(tuned, "LoRA", r=2, rslora=True)),
    "LoRA+": Job(partial(tuned, "LoRA", r=2, lora_plus_scale=4.0)),
}
if find_spec(f"{NAME}.peft.prefix"):  # PaddleFormers 1.2.0 has only LoRA.
    TUNING |= {
        "PiSSA": Job(partial(tuned, "LoRA", r=2, pissa=True)),
        "MoRA": Job(partial(tuned, "LoRA", r=2, use_mora=True)),
        "MoSLoRA": Job(partial(tuned, "LoRA", r=2, lora_use_mixer=True)),
        "quick LoRA": Job(partial(tuned, "LoRA", r=2, use_quick_lora=True)),
        "VeRA": Job(partial(tuned, "VeRA", r=2)),
        "LoKr": Job(partial(tuned, "LoKr", lokr_dim=2)),
        "prefix tuning": Job(partial(tuned, "Prefix"), collator={"pad_to_multiple_of": 8}),
        "prefix tuning with a projection": Job(
            partial(tuned, "Prefix", prefix_projection=True, prefix_projection_hidden_size=8)
        ),
        "ReFT": Job(partial(tuned, "ReFT"), located_samples),
    }


def run(job, folder, **parallelism):
    """Return each step's logged loss and gradients. The weights stay as they are."""
    model, samples = job.model(), job.samples()
    hooks.enable(model)
    lengths = []
    first_layer = next(layer for layer in model.sublayers() if hasattr(layer, "input_layernorm"))
    first_layer.input_layernorm.register_forward_pre_hook(lambda layer, inputs: lengths.append(inputs[0].shape[1]))
    settings = {"per_device_train_batch_size": 2, "learning_rate": 0.0, "max_steps": len(job.steps)}
    args = training_arguments(folder, **settings | job.arguments | parallelism)
    args.gradient_accumulation_steps = len(job.steps[0]) // 2 // args.dataset_world_size
    args.num_train_epochs = 2
    batches = [[first, first + 1] for first in range(0, len(samples), 2)]
    trainer = make_trainer(
        model,
        args,
        samples,
        collator=fm.FlashMaskCollator(NAME, **job.collator),
        callback=hooks.FlashMaskCallback(token_mean=True, algorithm=job.algorithm),
        sampler=Batches(batches[args.dataset_rank :: args.dataset_world_size]),
    )
    trainer.train()
    return {"losses": trainer.recorder.losses, "gradients": trainer.recorder.gradients, "lengths": lengths}


class Batches(paddle.io.BatchSampler):
    def __init__(self, batches):
        self.batches, self.batch_size = batches, 2

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def expected(job):
    model, samples, results = job.model(), job.samples(), {"losses": [], "gradients": []}
    for step in job.steps:
        loss = job.reference(model, [samples[number] for number in step])
        loss.backward()
        results["losses"].append(float(loss))
        results["gradients"].append(gradients(model))
        for parameter in model.parameters():
            parameter.clear_grad()
    return results


EVALUATED = UNEVEN[2:4] + UNEVEN[6:11]


def evaluate(folder, **parallelism):
    """Return the results of a Trainer that has not trained, and how many tokens its head saw in each batch."""
    model, lengths = tiny_model(), []
    hooks.enable(model)
    model.lm_head.register_forward_pre_hook(lambda layer, inputs: lengths.append(inputs[0].shape[1]))
    args = training_arguments(folder, per_device_eval_batch_size=1, **parallelism)
    trainer = make_trainer(model, args, EVALUATED, callback=hooks.FlashMaskCallback())
    results = {"loss alone": trainer.evaluate(Samples(EVALUATED))["eval_loss"]}
    args.per_device_eval_batch_size = 3
    trainer.compute_metrics = lambda prediction: {"samples": len(prediction.predictions)}
    predicted = trainer.predict(Samples(EVALUATED))
    return results | {"logits": predicted.predictions, "samples": predicted.metrics["test_samples"], "lengths": lengths}


def pipeline_stage():
    """This rank's stage of `tiny_model`, with its weights."""
    whole = tiny_model()
    stage = import_module(f"{NAME}.transformers").LlamaForCausalLMPipe(tiny_config(**PIPELINE))
    for name, weight in stage.state_dict().items():
        weight.set_value(whole.state_dict()[name])
    return stage


def in_a_pipeline(folder):
    args = training_arguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=0.0, **PIPELINE
    )
    args.per_device_eval_batch_size = 4
    model = pipeline_stage()
    hooks.enable(model)
    collator = fm.FlashMaskCollator(NAME, pad_to_multiple_of=48)  # Stages send tensors of one shape.
    trainer = make_trainer(model, args, UNEVEN, collator=collator, callback=hooks.FlashMaskCallback(token_mean=True))
    trainer.train()
    names = {id(weight): name for name, weight in model.state_dict().items()}
    stock_names = {name: names[id(weight)] for name, weight in model.named_parameters()}
    steps = [{stock_names[name]: gradient for name, gradient in step.items()} for step in trainer.recorder.gradients]
    evaluated = trainer.evaluate(Samples(UNEVEN[:4] * 2))
    return {"losses": trainer.recorder.losses, "gradients": steps, "eval_loss": evaluated["eval_loss"]}


def on_two_ranks(folder, regroup):
    results = {name: run(job, folder, **CONTEXT) for name, job in JOBS.items()}
    results["evaluation"] = evaluate(folder, **CONTEXT)
    regroup(dp_degree=2)
    results["replicas"] = run(JOBS["accumulation"], folder, sharding="")
    results["accumulating replicas"] = run(Job(steps=(range(12),)), folder, sharding="")
    return results
