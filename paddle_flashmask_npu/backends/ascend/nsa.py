"""The backend's functions for NSA's selected attention: what CANN's NSA operator refuses, and its two passes."""

import numpy as np
import paddle
from paddle import Tensor

from .. import selfcheck as driver
from ..contract import Gradients
from ..nsa_contract import Selection
from . import aclnn, selfcheck
from .nsa_call import DIM, NSA, VALUE_DIM, NsaCall
from .planning import SparseMode


def refusal(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> str | None:
    """Return why the NSA operator can't run this call, forward and backward, or None if it can."""
    if not aclnn.has(*NSA):
        return aclnn.missing(*NSA)
    call = NsaCall(selection, query.place)
    heads = query.shape[2]
    heads_in_group = heads // key.shape[2]
    longest_sequence = np.append(call.query_lengths, call.padded_key_lengths).max(initial=0)
    tokens = max(call.num_rows, call.padded_key_lengths.sum())
    needs = {
        "bfloat16 or float16": query.dtype != paddle.float32,
        f"dims of at most {DIM} and {VALUE_DIM}": key.shape[3] <= DIM and value.shape[3] <= VALUE_DIM,
        "at most 128 heads, and 32 in a group": heads <= 128 and heads_in_group <= 32,
        "a block_size of 16, 32, 48 and so on to 128": call.block_size in range(16, 129, 16),
        "at most 32 blocks a query": call.block_count <= 32,
        "1 to 1024 sequences": 1 <= len(call.query_lengths) <= 1024,
        "sequences of at most 128K tokens": longest_sequence <= 2**17,
        "at most 2M tokens, with their padding": tokens <= 2**21,
        "a diagonal from the top left that stays within the keys, or else whole blocks of keys": call.mode is not None,
        "lists with no slot to spare while a visible block is left out, and validate=True to see it": (
            selection.all_slots_used
        ),
    }
    for need, is_met in needs.items():
        if not is_met:
            return f"Ascend's NSA operator needs {need}"
    return None


def forward(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE, after checking this kind of call if the device hasn't yet made one."""
    call = NsaCall(selection, query.place)
    kind = selfcheck.NsaKind(
        causal=call.mode is SparseMode.TOP_LEFT_CAUSAL,
        block_count=call.block_count,
        block_size=call.block_size,
        dtype=query.dtype,
    )
    check = selfcheck.nsa_check(kind, query.place)
    driver.require(check.name, query.place, check.mismatch)
    return call.forward(query, key, value)


def backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, selection: Selection
) -> Gradients:
    """Return the gradients of query, key and value. The check in `forward` covered this pass too."""
    return NsaCall(selection, query.place).backward(query, key, value, out, lse, grad_out)
