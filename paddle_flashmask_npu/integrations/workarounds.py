"""What ``flashmask run`` changes so that a trainer works off a GPU: one function for each fault.

None of these faults concerns attention, and each one exists with or without this package. A script can step round them
by hand, but a YAML file can't. Each workaround acts only where the trainer would otherwise fail or be wrong.
"""

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import paddle
from paddle import Tensor
from paddle.distributed import fleet

from .._core.paddle_compat import DType, fleet_topology, has_kernel, operator_functions
from .._core.tensors import FLOAT_DTYPES
from .imports import when_imported

FORMERS_PACKAGES = ("paddleformers", "paddlefleet")
TRAINER_PACKAGES = ("paddlenlp", *FORMERS_PACKAGES)


def install() -> None:
    """Put each workaround in place as the module with its fault is imported."""
    _allow_synchronize_on_cpu()
    _export_swiglu()
    if "npu" in (paddle.device.get_all_custom_device_type() or []):
        _draw_bfloat16_weights_in_float32()
        _flatten_bfloat16_by_reshape()
    _replace_fused_rms_norm(paddle.incubate.nn.functional)
    for package in TRAINER_PACKAGES:
        when_imported(f"{package}.trainer.training_args", _fit_arguments_to_device)
        for module in ("trl.dpo_trainer", "trl.kto_trainer", "cli.train.dpo.dpo_trainer"):
            when_imported(f"{package}.{module}", _wrap_reference_without_fleet)
    for package in FORMERS_PACKAGES:
        when_imported(package, _supply_npu_fusion_ops)
        when_imported(f"{package}.nn.norm", _replace_fused_rms_norm)
        when_imported(f"{package}.trainer.trainer", _evaluate_lora_without_paddlefleet)
        when_imported(f"{package}.trainer.trainer", _clip_without_master_gradients)
        when_imported(f"{package}.transformers.llama.modeling", _embed_end_of_turn)


def _around(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Send the calls of ``owner.name`` to ``around(original, ...)``. A release that lacks the name is left alone."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _allow_synchronize_on_cpu() -> None:
    """Make waiting for a CPU do nothing. The Trainers wait when they accumulate gradients, and Paddle refuses."""

    def synchronize(original: Callable[..., None], device: Any = None) -> None:
        if device is not None or paddle.get_device() != "cpu":
            original(device)

    _around(paddle.device, "synchronize", synchronize)


def _export_swiglu() -> None:
    """Give ``swiglu`` the name under which PaddleFormers imports it, which Paddle has only from 3.3."""
    if not hasattr(paddle.nn.functional, "swiglu"):
        paddle.nn.functional.swiglu = paddle.incubate.nn.functional.swiglu


def _draw_bfloat16_weights_in_float32() -> None:
    """Draw a new layer's weights on an NPU. It has ``uniform`` in float32 only, so one CPU core would draw them all."""
    if has_kernel("uniform", "npu", "bfloat16"):
        return

    def uniform(original: Callable[..., Tensor], shape: Any, dtype: DType, *args: Any, **kwargs: Any) -> Tensor:
        if dtype == paddle.bfloat16:
            return original(shape, paddle.float32, *args, **kwargs).astype(dtype)
        return original(shape, dtype, *args, **kwargs)

    _around(operator_functions(), "uniform", uniform)


def _flatten_bfloat16_by_reshape() -> None:
    """Flatten on an NPU with ``reshape``. Its ``flatten`` lacks bfloat16, and would run on the host."""

    def flatten(original: Callable[..., Tensor], x: Tensor, first_axis: int, last_axis: int) -> Tensor:
        if x.dtype != paddle.bfloat16 or not paddle.in_dynamic_mode() or x.ndim == 0 or 0 in x.shape:
            return original(x, first_axis, last_axis)
        return x.reshape([*x.shape[: first_axis % x.ndim], -1, *x.shape[last_axis % x.ndim + 1 :]])

    _around(operator_functions(), "flatten", flatten)


def _supply_npu_fusion_ops(package: ModuleType) -> None:
    """Stand in for a file that PaddleFormers imports on an NPU and does not ship. Its Auto classes fail without it.

    The file's one function is an MoE router's loss. The stand-in holds Paddle's, which every other device gets.
    """
    if not Path(package.__path__[0], "nn", "moe", "npu_fusion_ops.py").exists():
        stand_in = ModuleType(f"{package.__name__}.nn.moe.npu_fusion_ops")
        vars(stand_in)["npu_cal_aux_loss_func"] = getattr(paddle.incubate.nn.functional, "cal_aux_loss", None)
        sys.modules.setdefault(stand_in.__name__, stand_in)


def _replace_fused_rms_norm(module: ModuleType) -> None:
    """Compute the module's ``fused_rms_norm_ext`` from plain operators on a device that has no kernel for it."""
    if paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu():
        return

    def rms_norm(
        original: Callable[..., Any], x: Tensor, scale: Tensor, epsilon: float = 1e-5, name: str | None = None
    ) -> tuple[Tensor, Tensor]:
        device = paddle.get_device().partition(":")[0]
        if has_kernel("fused_rms_norm_ext", "CPU" if device == "cpu" else device, FLOAT_DTYPES.get(x.dtype, "float32")):
            return original(x, scale, epsilon, name)
        with paddle.amp.auto_cast(False):
            values = x.astype("float32")
            inverse_rms = paddle.rsqrt((values * values).mean(-1, keepdim=True) + epsilon)
            normalized = values * inverse_rms * scale.astype("float32")
            return normalized.astype(scale.dtype), inverse_rms.squeeze(-1)

    _around(module, "fused_rms_norm_ext", rms_norm)


def _fit_arguments_to_device(module: ModuleType) -> None:
    """Change the ``TrainingArguments`` that this machine can't follow, before the trainer checks them."""

    def post_init(original: Callable[[Any], None], arguments: Any) -> None:
        for name, value in _needed_settings(arguments).items():
            if getattr(arguments, name, value) != value:
                setattr(arguments, name, value)
                print(f"flashmask run: set {name}={value!r} for this machine", file=sys.stderr)
        original(arguments)

    _around(module.TrainingArguments, "__post_init__", post_init)


def _needed_settings(arguments: Any) -> dict[str, Any]:
    """Return the values that the arguments must have on this machine, by name."""
    settings: dict[str, Any] = {}
    device = arguments.device
    if device == "gpu" and not paddle.is_compiled_with_cuda():  # It is the default.
        device = paddle.get_device().partition(":")[0]
        settings["device"] = device
    if device != "cpu":
        return settings
    # Paddle has almost no half-precision kernels for a CPU.
    settings |= {"bf16": False, "fp16": False, "fp16_opt_level": "O1", "amp_master_grad": False}
    settings |= {"bf16_full_eval": False, "fp16_full_eval": False}
    if getattr(arguments, "compute_type", None) in ("bf16", "fp16"):
        settings["compute_type"] = "float32"
    if paddle.distributed.get_world_size() > 1:
        for name in ("save_checkpoint_format", "load_checkpoint_format"):
            if getattr(arguments, name, None) == "flex_checkpoint":  # It does not work over gloo.
                settings[name] = None
    return settings


def _wrap_reference_without_fleet(module: ModuleType) -> None:
    """Keep a preference Trainer from handing its models to fleet, which it starts only for hybrid parallelism."""

    def wrap_reference(original: Callable[[Any, Any], Any], trainer: Any, model: Any) -> Any:
        if fleet_topology() is not None:
            return original(trainer, model)
        with patch.object(fleet, "distributed_model", lambda model: model):
            return original(trainer, model)

    for name in ("DPOTrainer", "KTOTrainer"):
        _around(getattr(module, name, None), "_wrap_ref_model", wrap_reference)


def _evaluate_lora_without_paddlefleet(module: ModuleType) -> None:
    """Define the class that evaluation compares a LoRA model with. The Trainer imports it only with PaddleFleet."""
    vars(module).setdefault("GPTModel", type("GPTModel", (), {}))


def _clip_without_master_gradients(module: ModuleType) -> None:
    """Let several ranks clip gradients without ``amp_master_grad``.

    The Trainer looks for the clipping in ``trainer.optimizer._inner_opt``, which only that setting's wrapper has.
    """

    def wrap_optimizer(original: Callable[[Any, Any], Any], trainer: Any, optimizer: Any) -> Any:
        if hasattr(trainer.optimizer, "_inner_opt"):
            return original(trainer, optimizer)
        with patch.object(trainer, "optimizer", SimpleNamespace(_inner_opt=trainer.optimizer)):
            return original(trainer, optimizer)

    _around(module.Trainer, "_wrap_distributed_optimizer", wrap_optimizer)


def _embed_end_of_turn(module: ModuleType) -> None:
    """Keep Llama from embedding its pad token as zeros where that token also ends a turn, as in SmolLM2."""

    def construct(original: Callable[..., None], decoder: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        end_ids = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        pad_id = None if config.pad_token_id in end_ids else config.pad_token_id
        with patch.object(config, "pad_token_id", pad_id):
            original(decoder, config, *args, **kwargs)

    _around(getattr(module, "LlamaModel", None), "__init__", construct)
