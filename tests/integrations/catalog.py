"""Finds the installed trainer's causal models by itself, and builds a tiny one of each."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import paddle

from .trainers import IMAGE_TOKEN, INDICES, NAME, SIZES, WINDOW

_CAUSAL_CLASS = re.compile(r"^class (\w+(?:ForCausalLM|ForConditionalGeneration)(?:Deprecated)?)\(", re.MULTILINE)
_BASE = re.compile(r"^class \w+Model\((\w+)\)", re.MULTILINE)
VISION_START = IMAGE_TOKEN - 1


def causal_models():
    """``(package, class name)`` of each model that has, or inherits, indices or a shared attention function."""
    root = Path(import_module(f"{NAME}.transformers.model_utils").__file__).parent
    files = [*root.glob("*/modeling.py"), *root.glob("*/model/modeling.py")]
    sources = {path: path.read_text(encoding="utf-8") for path in sorted(files)}
    direct = [path for path, text in sources.items() if INDICES in text or "ALL_ATTENTION_FUNCTIONS" in text]
    decoders = {name for path in direct for name in re.findall(r"^class (\w+Model)\(", sources[path], re.MULTILINE)}
    decoders = {name for name in decoders if "pretrained" not in name.lower()}
    chosen = [path for path, text in sources.items() if path in direct or decoders & set(_BASE.findall(text))]
    return [
        (".".join(path.relative_to(root).parts[:-1]), name)
        for path in chosen
        for name in _CAUSAL_CLASS.findall(sources[path])
    ]


# A config gets those of these settings that its constructor names.
_SETTINGS = SIZES | {
    "head_dim": 8,
    "query_pre_attn_scalar": 3,
    "seq_length": 128,
    "sliding_window": WINDOW,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "layer_types": ["sliding_attention", "full_attention"],
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "kv_lora_rank", "q_lora_rank"], 16),
    **dict.fromkeys(["n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"], 1),
    "num_experts_per_tok": 2,
    "topk_method": "noaux_tc",
    "aux_loss_alpha": 0.0,  # A router's loss depends on the whole batch by design.
    "using_flex_token": False,
    "num_nextn_predict_layers": 0,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "image_token_id": IMAGE_TOKEN,
    "vision_start_token_id": VISION_START,
    "image_start_token_id": VISION_START,
}
_VISION = {
    **dict.fromkeys(["depth", "num_hidden_layers", "num_heads", "num_attention_heads", "patch_size"], 2),
    **dict.fromkeys(["hidden_size", "intermediate_size", "num_position_embeddings"], 16),
    "out_hidden_size": SIZES["hidden_size"],
    "image_size": 8,
    "window_size": 4,
    "temporal_patch_size": 1,
    "fullatt_block_indexes": [1],
    "deepstack_visual_indexes": [0],
}


def _named_settings(config_class, settings):
    named = {name for kind in config_class.__mro__[:-1] for name in inspect.signature(kind.__init__).parameters}
    return {name: value for name, value in settings.items() if name in named}


def _text_settings(config_class, has_images):
    settings = _named_settings(config_class, _SETTINGS) | {"fuse_rms_norm": False, "use_cache": False}
    if "v_head_dim" in settings:  # Latent attention has as many key heads as query heads.
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings["rope_scaling"] = {
            "type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
        }
    if "sliding_window" not in settings:
        settings.pop("layer_types", None)
    if "layer_types" not in settings:  # The stock models fail with a window and no types.
        settings |= _named_settings(config_class, {"sliding_window": None, "use_sliding_window": False})
    if has_images:
        rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10000.0}
        settings |= _named_settings(config_class, {"rope_scaling": rope, "rope_parameters": dict(rope)})
    return settings


def tiny_config(config_class):
    parts = getattr(config_class, "sub_configs", {})
    if "vision_config" not in parts:
        return config_class(**_text_settings(config_class, False))
    settings = {"vision_config": _named_settings(parts["vision_config"], _VISION) | {"fuse_rms_norm": False}}
    if "text_config" in parts:
        settings["text_config"] = _text_settings(parts["text_config"], True)
        return config_class(**_named_settings(config_class, _SETTINGS), **settings, fuse_rms_norm=False)
    return config_class(**_text_settings(config_class, True), **settings)


def build(package, class_name, **settings):
    """Always the same weights, and large enough ones that a leak or a wrong position shows."""
    model_class = getattr(import_module(f"{NAME}.transformers.{package}.modeling"), class_name)
    config = tiny_config(model_class.config_class)
    config.update(settings)
    model = model_class(config)
    rng = np.random.default_rng(0)
    for key, parameter in model.named_parameters():
        parameter.set_value((rng.normal(size=parameter.shape) * 0.2 + ("norm" in key)).astype("float32"))
    for layer in model.sublayers():
        if hasattr(layer, "drop_tokens"):  # An expert's capacity depends on the whole batch by design.
            layer.drop_tokens = False
    return model


def has_images(model):
    return "pixel_values" in inspect.signature(model.forward).parameters


def with_image(model, sample, height, width):
    """The sample with an image of that many patches in it, and the positions that the model gives it alone."""
    ids = [token % VISION_START or 3 for token in sample["input_ids"]]
    ids[1 : 2 + height * width // 4] = [VISION_START] + [IMAGE_TOKEN] * (height * width // 4)
    pixels = np.random.default_rng(width).normal(size=(height * width, 3, 2, 2)).astype("float32")
    grid = np.array([[1, height, width]])
    owner = next(layer for layer in model.sublayers(include_self=True) if hasattr(type(layer), "get_rope_index"))
    positions, _ = owner.get_rope_index(paddle.to_tensor([ids]), image_grid_thw=paddle.to_tensor(grid))
    return {
        "input_ids": ids,
        "pixel_values": pixels if "PaddleOCR" in type(model).__name__ else pixels.reshape(len(pixels), -1),
        "image_grid_thw": grid,
        "position_ids": positions[:, 0].numpy(),
    }
