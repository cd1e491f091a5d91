"""The workarounds of `flashmask run` that training from YAML doesn't show. They last, so they get a process."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from ..parallel.launch import ROOT


def check_paddlenlp(folder):
    import paddle
    from paddlenlp.trainer import TrainingArguments
    from paddlenlp.trl import DPOTrainer, KTOTrainer

    arguments = TrainingArguments(folder, bf16=True, fp16_opt_level="O2", report_to="none")
    assert (arguments.device, arguments.bf16, arguments.fp16_opt_level) == ("cpu", False, "O1")
    reference = paddle.nn.Linear(2, 2)
    for kind in (DPOTrainer, KTOTrainer):
        assert kind._wrap_ref_model(SimpleNamespace(args=arguments), reference) is reference


def check_paddleformers(folder):
    import numpy as np
    import paddle

    import_module("paddleformers.cli.cli")
    assert os.environ["PYTHONPATH"].split(os.pathsep)[0].endswith("startup")

    llama = import_module("paddleformers.transformers.llama.modeling")
    sizes = {"vocab_size": 4, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = llama.LlamaConfig(**sizes, intermediate_size=8, pad_token_id=2, eos_token_id=2)
    decoder = llama.LlamaModel(config)
    decoder.embed_tokens.weight.set_value(np.ones((4, 8), "float32"))
    assert decoder.embed_tokens(paddle.to_tensor([2])).tolist() == [[1] * 8] and config.pad_token_id == 2

    values = np.random.default_rng(0).normal(size=(3, 8))
    scale = np.arange(8.0)
    inverse_rms = 1 / np.sqrt((values**2).mean(-1) + 0.1)
    tensors = [paddle.to_tensor(array, "float32") for array in (values, scale)]
    actual = paddle.incubate.nn.functional.fused_rms_norm_ext(*tensors, 0.1)
    np.testing.assert_allclose(actual[0].numpy(), values * inverse_rms[:, None] * scale, rtol=1e-5)
    np.testing.assert_allclose(actual[1].numpy(), inverse_rms, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["paddlenlp", "paddleformers"])
def test_workarounds(trainer, tmp_path):
    if not find_spec(trainer):
        pytest.skip(f"needs {trainer}; see tools/test-trainers")
    program = f"from {__name__} import check_{trainer} as check; check({str(tmp_path)!r})"
    command = [sys.executable, "-m", "paddle_flashmask_npu.cli", "run", sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
