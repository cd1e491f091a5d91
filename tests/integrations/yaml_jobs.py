"""Runs the example YAML files through PaddleFormers' own entry point, several in one process.

    python tests/integrations/yaml_jobs.py [--stock] FOLDER JOB...

This file knows nothing of our package, so that `flashmask run` is all that brings it in. With --stock it trains with
PaddleFormers' `eager` attention, and makes by hand the few changes without which that fails on a CPU.
"""

import json
import sys
from importlib import import_module, metadata
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
HAS_QWEN3 = metadata.version("paddleformers").startswith("0.")
CONTEXT_PARALLEL_SETTING = "sep_parallel_degree" if HAS_QWEN3 else "sep_parallel_size"
STEPS = 3
JOB_MARK = "Starting the job "

# For each job, its example file and what it overrides.
JOBS = {
    "sft": ("sft", {}),
    "lora": ("sft", {"fine_tuning": "LoRA"}),
    "dpo": ("dpo", {}),
    "dpo-lora": ("dpo", {"fine_tuning": "LoRA"}),
}


def overrides(folder, stage, output):
    """What makes an example small and local. The learning rate is high enough that a wrong gradient shows."""
    return {
        "model_name_or_path": str(folder / "model"),
        "output_dir": str(folder / output),
        "train_dataset_path": str(EXAMPLES / "data" / f"{stage}-train.jsonl"),
        "eval_dataset_path": str(EXAMPLES / "data" / f"{stage}-eval.jsonl"),
        "max_seq_len": 256,
        "max_steps": STEPS,
        "eval_steps": STEPS,
        "learning_rate": 0.01,
        "adam_epsilon": 0.001,  # Adam would blow up rounding errors in gradients near zero.
        "num_samples_each_epoch": 64,
    }


def write_model(folder):
    """A tiny checkpoint as the hub would hold it, with one token for each byte, and weights that make a leak show."""
    import numpy as np
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder.mkdir()
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = (
        "{% for m in messages %}{{ m.role[0] + ':' + m.content + '</s>' }}{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))

    family = "Qwen3" if HAS_QWEN3 else "Llama"
    config = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), "vocab_size": len(tokens)}
    config |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "tie_word_embeddings": True}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
    config |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))

    layer = {"input_layernorm": [32], "post_attention_layernorm": [32]}
    layer |= {f"self_attn.{name}_proj": [16 if name in "kv" else 32, 32] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [48, 32], "mlp.up_proj": [48, 32], "mlp.down_proj": [32, 48]}
    if HAS_QWEN3:
        layer |= {"self_attn.q_norm": [8], "self_attn.k_norm": [8]}
    shapes = {"embed_tokens": [len(tokens), 32], "norm": [32]}
    shapes |= {f"layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": rng.normal(size=shape) * 0.2 + ("norm" in name) for name, shape in shapes.items()
    }
    weights = {name: values.astype("float32") for name, values in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def stock_settings():
    """Make stock PaddleFormers able to train on a CPU, and return the settings that it needs besides."""
    import paddle
    from paddleformers.transformers.configuration_utils import PretrainedConfig

    paddle.device.synchronize = lambda: None
    paddle.distributed.fleet.distributed_model = lambda model: model
    import_module("paddleformers.trainer.trainer").GPTModel = type(None)
    PretrainedConfig.fuse_rms_norm = False
    settings = {"device": "cpu", "fp16_opt_level": "O1", "amp_master_grad": False}
    if HAS_QWEN3:
        # Its eager attention reads only a dense mask. It has no float32 setting, but O1 changes nothing on a CPU.
        return settings | {"attn_impl": "eager", "use_attn_mask_startend_row_indices": False}
    return settings | {"_attn_implementation": "eager", "compute_type": "float32"}


def main(arguments):
    import yaml

    if arguments[0] == "--stock":
        import paddle

        vars(paddle.nn.functional).setdefault("swiglu", paddle.incubate.nn.functional.swiglu)  # For Paddle 3.2.
    from paddleformers.cli.train.tuner import run_tuner

    is_stock = arguments[0] == "--stock"
    folder, *jobs = arguments[is_stock:]
    for job in jobs:
        stage, own = JOBS[job]
        settings = yaml.safe_load((EXAMPLES / f"{stage}.yaml").read_text())
        settings |= overrides(Path(folder), stage, f"stock-{job}" if is_stock else job) | own
        print(f"{JOB_MARK}{job}", file=sys.stderr, flush=True)
        run_tuner(settings | (stock_settings() if is_stock else {}))
    assert ("paddle_flashmask_npu" in sys.modules) != is_stock


if __name__ == "__main__":
    main(sys.argv[1:])
