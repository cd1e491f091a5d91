"""The pto backend's kernel without a device. tools/check-pto sets up what this needs.

There are two builds of the shipped source, and both record each instruction and flag (recording.h) for a replay that
finds races and adds up cycles (replay.h):

- simulator.h computes, on Huawei's CPU simulator. The stand-in for bisheng builds it, and it runs on the Ascend double.
- cost_model.h computes nothing. It uses the 910B's own headers, with Huawei's estimate of each instruction's cycles.

Neither shows that bisheng accepts the source, or how the chip rounds.
"""

import ctypes
import dataclasses
import functools
import json
import os
from unittest import mock

import paddle
import pytest

from paddle_flashmask_npu.backends.contract import AttentionParams
from paddle_flashmask_npu.backends.pto import library, passes
from paddle_flashmask_npu.masks.positions import whole_positions

from . import build

needed = pytest.mark.skipif(build.GCC is None, reason="runs under tools/check-pto")


@functools.cache
def cann_environment():
    """The variables that make the backend find the stand-in for CANN, and keep its builds under build/."""
    return {"ASCEND_HOME_PATH": str(build.cann_folder()), "XDG_CACHE_HOME": str(build.CACHE)}


@dataclasses.dataclass
class Timeline:
    """The replay of one group's part in one launch."""

    cycles: int
    busy: dict[str, int]  # The cycles of each pipe, such as "cube FIX".
    problem: str  # The first race, deadlock or wrong address, or "".
    races_without: dict[str, bool]  # For each wait and barrier, whether dropping it is found to cause a race.


class _Request(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int32) for name in ("group", "checks_races", "drops_each_wait")),
        ("report", ctypes.c_char_p),
    ]


@functools.cache
def _cost_model():
    return ctypes.CDLL(str(build.cost_model_library()), mode=os.RTLD_LAZY)


def timelines(
    mask,
    *,
    heads=1,
    kv_heads=None,
    dim=128,
    value_dim=None,
    groups=1,
    replayed=(0,),
    checks_races=False,
    drops_each_wait=False,
    **terms,
):
    """Run both passes on the cost model. Return the forward, the deltas' and the backward launch's timelines.

    Each of the three is a list, with one timeline for each group in ``replayed``.
    """
    launches = []

    def launch(args, dtype, place):
        launches.append([])
        for group in replayed:
            request = _Request(group, checks_races or drops_each_wait, drops_each_wait)
            assert _cost_model().flashmask_launch(ctypes.byref(args), ctypes.byref(request)) == 0
            launches[-1].append(Timeline(**json.loads(request.report)))

    def unfilled(length, heads, dim):
        return passes.empty([batch, length, heads, dim], paddle.float16, paddle.CPUPlace())

    batch, _, queries, keys = mask.shape
    query = unfilled(queries, heads, dim)
    key = unfilled(keys, kv_heads or heads, dim)
    value = unfilled(keys, kv_heads or heads, value_dim or dim)
    params = AttentionParams(mask=mask, positions=whole_positions(mask), scale=0.1, **terms)
    with mock.patch.object(library, "launch", launch):
        out, lse = passes.forward(query, key, value, params, groups=groups)
        passes.backward(query, key, value, out, lse, out, params, groups=groups)
    return launches
