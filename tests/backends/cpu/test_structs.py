"""Python and the kernel must agree on every field of every struct."""

import ctypes
from ctypes import c_double, c_int64
from types import SimpleNamespace

import numpy as np
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import cpu
from paddle_flashmask_npu.backends.cpu import library, structs

from ...harness import random_inputs

STARTS, ENDS, BATCH, *REST = structs.MaskArgs._fields_


@pytest.fixture
def nothing_loaded():
    caches = (library.load, library.instruction_sets)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.usefixtures("nothing_loaded")
@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ([ENDS, STARTS, BATCH, *REST], "ends is 8 bytes of address at offset 0 in Python, but .* at offset 8 in C"),
        ([STARTS, ENDS, ("batch", c_double), *REST], "batch is 8 bytes of float .* but 8 bytes of integer"),
        ([STARTS, ENDS, ("rows", c_int64), *REST], "rows is .* in Python, but absent in C"),
        ([STARTS, ENDS, BATCH, *REST, ("extra", c_int64)], "extra is .* in Python, but absent in C"),
        ([STARTS, ENDS, BATCH, *REST[:-1]], "MaskArgs is 40 bytes .* but 48 bytes"),
    ],
    ids=["swapped", "retyped", "renamed", "added", "dropped"],
)
def test_a_mismatch_is_caught_at_load_and_the_kernel_never_runs(fields, complaint, monkeypatch):
    changed = type("MaskArgs", (ctypes.Structure,), {"_fields_": fields})
    monkeypatch.setattr(structs, "STRUCTS", [changed if old is structs.MaskArgs else old for old in structs.STRUCTS])
    with pytest.raises(ValueError, match=f"{complaint}.*reinstall"):
        fm.flashmask_attention(*random_inputs(np.random.default_rng(0), 3), backend="cpu")


def test_every_build_matches():
    assert {structs.find_mismatch(library.load(name)) for name in cpu.instruction_sets()} == {None}


def test_a_build_without_the_table_is_a_mismatch():
    assert "no table" in structs.find_mismatch(SimpleNamespace())


@pytest.mark.parametrize("struct", structs.STRUCTS)
def test_the_fast_packer_writes_the_same_layout(struct):
    def flat_values(record):
        for name, _ in record._fields_:
            value = getattr(record, name)
            yield from flat_values(value) if isinstance(value, ctypes.Structure) else [value]

    packer = structs.packer_of(struct)
    numbers = list(range(1, len(packer.format) + 1))
    assert list(flat_values(struct.from_buffer_copy(packer.pack(*numbers)))) == numbers
