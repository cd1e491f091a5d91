"""The kernel on the 910B's headers: its dialect, its addresses, its flags and its cycles."""

import re
from collections import defaultdict

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from ...doubles import pto
from .estimates import estimate

pytestmark = [pytest.mark.slow, pto.needed]


def uneven_mask():
    """Strips of 0 to 15 tiles in both directions, with whole and partial ones, and a short last tile."""
    return fm.FlashMask.from_function(lambda b, h, i, j: (j < i - 128) & (i < 2100), 2400, 2050)


def terms():
    return {"softcap": 2.0, "alibi_slopes": paddle.to_tensor([[0.1, 0.2]], place="cpu"), "alibi_sqrt": True}


@pytest.mark.parametrize("core", pto.build.CORE_MACROS)
def test_each_core_compiles_alone_as_cpp17(core):
    pto.build.check_syntax_for(core)


def test_every_instruction_is_recorded():
    source = "".join(path.read_text() for path in pto.build.KERNEL.iterdir())
    recorded = re.findall(r"#define (T[A-Z_]+)", (pto.build.HERE / "recording.h").read_text())
    assert set(re.findall(r"\b(T[A-Z_]+)[(<]", source)) == set(recorded)


@pytest.mark.parametrize(("dim", "value_dim", "has_terms"), [(128, 128, False), (40, 256, True), (192, 72, False)])
def test_long_pipelines_have_no_race_and_no_wrong_address(dim, value_dim, has_terms):
    sizes = {"heads": 2, "kv_heads": 1, "dim": dim, "value_dim": value_dim, "groups": 2, "replayed": (0, 1)}
    launches = pto.timelines(uneven_mask(), checks_races=True, **sizes, **(terms() if has_terms else {}))
    assert [timeline.problem for launch in launches for timeline in launch] == [""] * 6


def test_the_race_checker_catches_each_dropped_wait():
    caught = defaultdict(bool)
    long_strips = fm.FlashMask.from_function(lambda b, h, i, j: j < 4 * i + 100, 500, 1900)
    short_strips = fm.masks.causal_document([128] * 3)
    for mask in (long_strips, short_strips):
        for (timeline,) in pto.timelines(mask, heads=2, kv_heads=1, dim=72, drops_each_wait=True, **terms()):
            assert timeline.problem == ""
            for name, races in timeline.races_without.items():
                caught[name] |= races
    # The barriers that end the kernel have nothing after them.
    assert {name for name in caught if not caught[name]} == {"cube barrier ALL", "vector barrier ALL"}
    assert len(caught) == 43


def test_the_cycle_estimate_meets_its_targets():
    whole = estimate(fm.masks.full(4096))
    assert whole.forward < 2200
    assert whole.backward < 2.5 * whole.forward

    def partly_hidden(period):
        return estimate(fm.FlashMask.from_dense(np.tile(np.arange(4096)[:, None] % period < period // 2, 4096)))

    few_runs = partly_hidden(128)
    assert few_runs.forward < 1.6 * whole.forward
    assert partly_hidden(16) == few_runs
