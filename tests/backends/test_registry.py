"""The choice among a device's backends, with two stand-ins ahead of the real ones."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import portable, registry

from ..harness import random_inputs


@pytest.fixture
def calls(device, monkeypatch):
    """The backends that ran. "picky" comes first and refuses a softcap; "fussy" refuses only dropout."""
    ran = []

    def add(name, refusal):
        def forward(*arguments, **options):
            ran.append(name)
            return portable.forward(*arguments, **options)

        module = ModuleType(f"paddle_flashmask_npu.backends.{name}")
        functions = {"unavailable": lambda: None, "refusal": refusal, "forward": forward}
        vars(module).update(functions, __all__=list(functions), __spec__=ModuleSpec(module.__name__, None))
        monkeypatch.setitem(sys.modules, module.__name__, module)

    add("picky", lambda query, key, value, params: "no softcap" if params.softcap else None)
    add("fussy", lambda query, key, value, params: "no dropout" if params.dropout else None)
    monkeypatch.setattr(registry, "DEVICE_OF_BACKEND", {"picky": device, "fussy": device, "portable": None})
    yield ran
    registry.load.cache_clear()
    registry.warn_of_fallback.cache_clear()


def attend(**options):
    return fm.flashmask_attention(*random_inputs(np.random.default_rng(0), 4), **options)


def test_the_first_backend_that_takes_a_call_runs_it(calls):
    attend()
    attend(softcap=1.0)
    attend(backend="fussy")
    assert calls == ["picky", "fussy", "fussy"]


def test_a_named_backend_runs_or_raises(calls):
    with pytest.raises(ValueError, match="backend='picky' can't run this call: no softcap"):
        attend(softcap=1.0, backend="picky")
    assert calls == []


def test_a_fallback_gives_every_reason_and_fails_a_test_that_does_not_expect_it(calls):
    with pytest.raises(registry.FallbackWarning, match=r"picky backend.*no softcap, and the fussy.*no dropout"):
        attend(softcap=1.0, dropout=0.5)


def test_the_environment_names_a_backend_to_try_first(calls, monkeypatch):
    monkeypatch.setenv("FLASHMASK_BACKEND", "fussy")
    attend()
    attend(dropout=0.5)
    attend(backend="picky")
    monkeypatch.setenv("FLASHMASK_BACKEND", "portable")
    attend()  # It gives no warning.
    monkeypatch.setitem(registry.DEVICE_OF_BACKEND, "fussy", "another device")
    monkeypatch.setenv("FLASHMASK_BACKEND", "fussy")
    attend()
    assert calls == ["fussy", "picky", "picky", "picky"]
    monkeypatch.setenv("FLASHMASK_BACKEND", "fastest")
    with pytest.raises(ValueError, match="FLASHMASK_BACKEND must be one of"):
        attend()
