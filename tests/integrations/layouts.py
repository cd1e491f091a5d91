"""Pipeline, tensor and sharding-stage-2 training through the Trainer, which must each follow one rank."""

from importlib import import_module

import numpy as np
import paddle

import paddle_flashmask_npu as fm

from .scenarios import FULL_RECOMPUTE, own_part
from .trainers import IS_NLP, MODELS, NAME, documents, hooks, pad, tiny_config, tiny_model, train, training_arguments

SAMPLES = documents([9, 4, 7, 3, 11, 9, 6, 12])
ROW = 24
PIPELINE = {"pipeline_parallel_degree" if IS_NLP else "pipeline_model_parallel_size": 2}
TENSOR = {"tensor_parallel_degree" if IS_NLP else "tensor_model_parallel_size": 2}
STAGE_2 = {"sharding": "stage2", "sharding_parallel_degree" if IS_NLP else "sharding_parallel_size": 2}


def left_padded(samples):
    batch = pad(samples)
    width = ((0, 0), (ROW - batch["input_ids"].shape[1], 0))
    return {key: np.pad(value, width, constant_values=-100 * (key == "labels")) for key, value in batch.items()}


# For each: the model, its settings, and the collator. A pipeline needs rows of one length.
PACKED = fm.FlashMaskCollator(NAME, pad_to_multiple_of=ROW)
PIPELINE_CASES = {
    "packed": ("llama", {}, PACKED),
    "left-padded": ("llama", {}, left_padded),
    **(
        {"ALiBi": ("llama-alibi", {}, PACKED), "Qwen2": ("qwen2", {}, PACKED)}
        if IS_NLP
        else {"a window, recomputed": ("phi3", FULL_RECOMPUTE, PACKED)}
    ),
}


def results(model, args, collator):
    recorder = train(model, args, SAMPLES, collator=collator)
    return {"losses": recorder.losses} | {key: value.numpy() for key, value in model.state_dict().items()}


def arguments(folder, **settings):
    return training_arguments(folder, per_device_train_batch_size=2, **{"gradient_accumulation_steps": 2} | settings)


def run_pipeline(case, folder, **parallelism):
    name, settings, collator = PIPELINE_CASES[case]
    settings = settings | {"tie_word_embeddings": False}
    args = arguments(folder, **parallelism)
    model = tiny_model(name, **settings)
    if parallelism:
        package, model_class, *_ = MODELS[name]
        module = import_module(f"{NAME}.transformers.{package}.modeling{'_pp' if IS_NLP else ''}")
        weights = model.state_dict()
        model = getattr(module, f"{model_class}Pipe")(tiny_config(name, **settings))
        for key, parameter in model.state_dict().items():
            parameter.set_value(weights[key])
    hooks.install()
    return results(model, args, collator)


def run_tensor(folder, **parallelism):
    name = "llama-alibi" if IS_NLP else "llama"
    args = arguments(folder, **parallelism)
    model = tiny_model(name, tie_word_embeddings=False)
    if parallelism:
        rank = paddle.distributed.get_rank()
        split = {"tensor_parallel_rank": rank, "tensor_parallel_output": False, "tie_word_embeddings": False}
        weights = model.state_dict()
        model = tiny_model(name, **parallelism, **split)
        for key, parameter in model.state_dict().items():
            parameter.set_value(own_part(key, weights[key].numpy(), parameter.shape, rank))
    hooks.install()
    return results(model, args, PACKED)


def update_in_place():
    """Make AdamW, ``scale_`` and ``zero_`` write into a tensor's own memory, as a real NPU's kernels do.

    The double runs them on the CPU, which gives the tensor new memory. Stage 2 keeps its weights and its gradients as
    views of buffers. So it would go on sending the old weights, and never average or clear its gradients.
    """
    update = paddle.optimizer.AdamW._append_optimize_op

    def update_and_copy_back(optimizer, block, parameter_and_gradient):
        parameter = parameter_and_gradient[0]
        memory = parameter._slice(0, parameter.shape[0])
        update(optimizer, block, parameter_and_gradient)
        memory.copy_(parameter.detach(), True)
        memory._share_buffer_to(parameter)

    def overwrite(tensor, values):
        tensor.copy_(values, True)
        return tensor

    paddle.optimizer.AdamW._append_optimize_op = update_and_copy_back
    paddle.Tensor.scale_ = lambda tensor, scale: overwrite(tensor, tensor.scale(scale))
    paddle.Tensor.zero_ = lambda tensor: overwrite(tensor, paddle.zeros_like(tensor))


def run_stage_2(folder, **parallelism):
    """Two ranks with a batch each, or one rank that accumulates both."""
    # Clipping would hide a gradient of the wrong size.
    args = arguments(folder, gradient_accumulation_steps=1 if parallelism else 2, max_grad_norm=0, **parallelism)
    lengths = [len(sample["input_ids"]) for sample in SAMPLES]
    sampler = fm.PackedBatchSampler(lengths, 18, num_replicas=args.dataset_world_size, rank=args.dataset_rank)
    model = tiny_model()
    hooks.install()
    losses = train(model, args, SAMPLES, sampler=sampler).losses
    return {"losses": losses} | {key: value.numpy() for key, value in model.state_dict().items()}
