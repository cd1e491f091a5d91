"""Time our attention on an Ascend device beside paddle-custom-npu's operator, which takes a dense mask.

    python tools/benchmarks/ascend.py [--tokens 8192] [--heads 32] [--kv-heads 32] [--dim 128] [--rounds 9]

Each line is forward plus backward in bfloat16, with the two taking turns. The dense mask is uploaded beforehand, and
our plan is made beforehand. The last column shows that the two computed the same thing.
"""

import argparse
import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import paddle
from ascend_plans import document_lengths
from paddle import Tensor
from timing import in_turn, median_ratio

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends.selfcheck import random_tensors, to_host
from paddle_flashmask_npu.cli.timing import forward_and_backward
from paddle_flashmask_npu.masks.flashmask import hides_later_keys
from paddle_flashmask_npu.masks.gallery import FAMILIES, MANY_RUNS, example

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def plugins_attention(mask: fm.FlashMask) -> Attention:
    """Return the plugin's `flash_attention_npu` under this mask, called as PaddleNLP calls it."""
    hidden = paddle.to_tensor(~mask.to_dense())
    is_lower_triangular = hides_later_keys(mask)  # This lets the operator skip the tiles above the diagonal.

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # After the mask: no cumulative lengths, no dropout, not causal, no softmax, training, the hint, not packed.
        rest = (None, None, 0.0, False, False, False, is_lower_triangular, False)
        return paddle.base.core.eager._run_custom_op("flash_attention_npu", query, key, value, None, hidden, *rest)[0]

    return attend


def portable_attention(mask: fm.FlashMask) -> Attention:
    return lambda query, key, value: fm.flashmask_attention(query, key, value, mask, backend="portable")


PEERS = {"plugin": plugins_attention, "portable": portable_attention}


def compare(name: str, mask: fm.FlashMask, peer: Attention, tensors: list[Tensor], rounds: int) -> None:
    """Print one mask's line of the table."""

    def step(attend: Attention) -> Tensor:
        out = forward_and_backward(attend, tensors)[0]
        paddle.device.synchronize()
        return out

    ours = partial(fm.flashmask_attention, startend_row_indices=mask, backend="ascend")
    seconds = in_turn({"ours": partial(step, ours), "peer": partial(step, peer)}, rounds, pause=0)
    # The plugin's output is undefined for a row that sees nothing.
    sees_a_key = mask.to_dense()[0, 0].any(axis=1)
    difference = np.abs(to_host(step(ours)) - to_host(step(peer)))[:, sees_a_key].max()

    _, _, heads, dim = tensors[0].shape
    our_seconds = statistics.median(seconds["ours"])
    teraflops = 14 * dim * heads * mask.visible_pairs / our_seconds / 1e12
    peer_seconds = statistics.median(seconds["peer"])
    speedup = median_ratio(seconds["peer"], seconds["ours"])
    times = f"{1000 * our_seconds:.2f} | {teraflops:.1f} | {1000 * peer_seconds:.2f}"
    print(f"| {name} | {times} | {speedup:.2f} | {difference:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--kv-heads", type=int, help="by default, as many as --heads")
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--masks", nargs="+", choices=FAMILIES + MANY_RUNS, default=FAMILIES + MANY_RUNS)
    parser.add_argument("--peer", choices=PEERS, default="plugin", help="the test double has no plugin operator")
    options = parser.parse_args()
    if "npu" not in paddle.device.get_all_custom_device_type():
        parser.error("Paddle sees no npu device; `flashmask doctor` says why")
    paddle.set_device("npu")
    if options.peer == "plugin":
        for library in Path(os.environ["CUSTOM_DEVICE_ROOT"]).glob("*.so"):
            paddle.utils.cpp_extension.extension_utils.load_op_meta_info_and_register_op(str(library))

    rows = (1, options.tokens, options.heads, options.dim)
    columns = (1, options.tokens, options.kv_heads or options.heads, options.dim)
    tensors = random_tensors([rows, columns, columns, rows], paddle.bfloat16, paddle.empty([1]).place)
    print(f"| Mask | Ours, ms | Ours, TFLOP/s | {options.peer}, ms | Times as fast | Largest difference of outputs |")
    print("|---|---|---|---|---|---|")
    for name in options.masks:
        mask = example(name, document_lengths(options.tokens))
        compare(name, mask, PEERS[options.peer](mask), tensors, options.rounds)


if __name__ == "__main__":
    main()
