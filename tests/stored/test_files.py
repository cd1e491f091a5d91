"""What version 0.1.0 stored opens whole, and what is stored today names nothing private."""

import io
import json
import pickle
import subprocess
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

from ..doubles.process_group import FakeProcessGroup
from ..test_surface import MODULES
from . import samples

RELEASED = Path(__file__).with_name("0.1.0")
BEHAVIOURS = json.loads((RELEASED / "behaviours.json").read_text())
PACKAGE = "paddle_flashmask_npu"


@pytest.fixture(autouse=True)
def _on_the_cpu_only(device):
    if device != "cpu":
        pytest.skip("stored files are the same for every device")


def run_ranks(world_size, function):
    return FakeProcessGroup(world_size).run(function)


def released(stem):
    return pickle.loads((RELEASED / f"{stem}.pickle").read_bytes())


@cache
def made_today(kind):
    make, _ = samples.KINDS[kind]
    return make(run_ranks)


def check_behaviour(stem, thing):
    kind, name = stem.split("-")
    _, behaviour = samples.KINDS[kind]
    assert behaviour(thing) == BEHAVIOURS[stem]
    if kind == "plan":
        with np.load(RELEASED / "outputs.npz") as outputs:
            assert_allclose(samples.plan_output(name, thing, run_ranks), outputs[stem], rtol=0, atol=2e-6)


def private_names(stored):
    """The names in a pickle that are ours and are not in a public module's ``__all__``."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(stored)).load()
    public_modules = [PACKAGE + suffix for suffix in (*MODULES, ".packing", ".collator")]
    return sorted(
        f"{module}.{name}"
        for module, name in names
        if module.startswith(PACKAGE) and not (module in public_modules and name in import_module(module).__all__)
    )


@pytest.mark.parametrize("stem", BEHAVIOURS)
def test_a_released_pickle_behaves_as_it_did(stem):
    check_behaviour(stem, released(stem))


@pytest.mark.parametrize("stem", BEHAVIOURS)
def test_a_released_pickle_survives_being_stored_again(stem):
    check_behaviour(stem, pickle.loads(pickle.dumps(released(stem))))


@pytest.mark.parametrize(
    "kind",
    [
        "mask",
        "plan",
        "sampler",
        "collator",
    ],
)
def test_new_pickles_name_only_public_things(kind):
    for name, thing in made_today(kind).items():
        for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
            assert private_names(pickle.dumps(thing, protocol)) == []
            assert private_names(pickle.dumps(released(f"{kind}-{name}"), protocol)) == []


def test_private_names_are_noticed():
    assert private_names((RELEASED / "mask-used.pickle").read_bytes()) == [f"{PACKAGE}.masks.value.from_runs"]


def test_a_released_mask_equals_the_same_mask_made_today():
    for name, mask in made_today("mask").items():
        assert len({mask, released(f"mask-{name}")}) == 1


@pytest.mark.parametrize("stem", ["mask-used", "plan-used"])
def test_a_released_pickle_opens_before_the_package_is_imported_and_without_paddle(stem):
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__, 'paddle' in sys.modules)"
    stored = (RELEASED / f"{stem}.pickle").read_bytes()
    printed = subprocess.run([sys.executable, "-c", code], input=stored, stdout=subprocess.PIPE, check=True).stdout
    assert printed.decode().split() == [type(released(stem)).__name__, "False"]


def test_released_nsa_weights_give_the_output_that_they_gave():
    layer = samples.nsa_layer()
    missing, unexpected = layer.set_state_dict(paddle.load(str(RELEASED / "nsa.pdparams")))
    assert (missing, unexpected) == ([], [])
    with np.load(RELEASED / "outputs.npz") as outputs:
        expected = outputs["nsa"]
    assert_allclose(samples.nsa_output(layer), expected, rtol=0, atol=2e-5 * np.abs(expected).max())
