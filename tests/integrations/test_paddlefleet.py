"""PaddleFormers under its new name, on a stand-in. It is imported only after install(), in a process of its own."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from ..doubles import fake_paddlefleet
from ..pages import ROOT


@pytest.mark.slow
@pytest.mark.skipif(find_spec("paddleformers") is None, reason="the stand-in is made from PaddleFormers")
def test_the_stand_in(tmp_path):
    fake_paddlefleet.write(Path(find_spec("paddleformers").origin).parent, tmp_path)
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    subprocess.run([sys.executable, "-m", __name__], env=os.environ | {"PYTHONPATH": path}, check=True, timeout=600)


def check_llama():
    from paddlefleet.transformers.llama.modeling import LlamaConfig, LlamaForCausalLM

    from paddle_flashmask_npu.integrations.paddleformers import disable

    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "fuse_rms_norm": False, "initializer_range": 0.3}
    model = LlamaForCausalLM(LlamaConfig(**sizes, _attn_implementation="sdpa"))
    eager = LlamaForCausalLM(LlamaConfig(**sizes))
    eager.set_state_dict(model.state_dict())
    disable(eager)
    batch = fm.FlashMaskCollator("paddleformers")([[3, 4, 5], [6, 7]])
    packed = model(**{name: paddle.to_tensor(array) for name, array in batch.items()}, return_dict=True)
    alone = eager(paddle.to_tensor([[6, 7]]), return_dict=True)
    np.testing.assert_allclose(packed.logits[:, 3:].numpy(), alone.logits.numpy(), atol=2e-5)


def check_gpt_attention():
    from paddlefleet.transformer.dot_product_attention import AttnMaskType, DotProductAttention

    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 9, 1, 8))
    i, j = np.indices([9, 9])
    visible = (j <= i) & (i - j < 3) & ((i < 5) == (j < 5))
    weights = np.exp(0.7 * q[0, :, 0] @ k[0, :, 0].T) * visible
    expected = weights / (weights.sum(axis=1, keepdims=True) + np.exp(0.5)) @ v[0, :, 0]

    layer = DotProductAttention(0.7, (3, 0), paddle.to_tensor([0.5]), attention_dropout=0.5)
    layer.eval()
    states = [paddle.to_tensor(each, "float32") for each in (q, k, v)]
    indices = paddle.to_tensor(fm.masks.causal_document([5, 4]).startend_row_indices)
    np.testing.assert_allclose(layer(*states, None, indices, AttnMaskType.causal)[0].numpy(), expected, atol=2e-5)
    layer.context_parallel_size = 2
    with pytest.raises(ValueError, match="needs half precision, the usual scale and no sink"):
        layer(*states, None, indices, AttnMaskType.causal)


if __name__ == "__main__":
    fm.install()
    assert "paddlefleet" not in sys.modules
    check_llama()
    check_gpt_attention()
    assert "paddleformers" not in sys.modules
