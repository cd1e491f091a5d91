"""The library's real Trainer on two ranks, against the same run on one."""

import pickle
import sys
from itertools import product

import numpy as np
import pytest

from ..parallel.launch import ROOT, launch
from . import scenarios
from .trainers import assert_close

pytestmark = pytest.mark.slow


ON_THE_DOUBLE = {"prefix": [sys.executable, ROOT / "tools" / "fake-ascend"], "env": {"PADDLE_DISTRI_BACKEND": "xccl"}}


def results_of(job, count, folder, **options):
    launch(count, ["-m", f"{__package__}.rank", job, folder], timeout=900, **options)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(count)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of("on_gloo", 2, tmp_path_factory.mktemp("gloo"))


@pytest.fixture(scope="module")
def ascend_ranks(tmp_path_factory):
    """Gloo lacks the collectives of tensor and sequence parallelism, and the double has them."""
    return results_of("on_two_ascends", 2, tmp_path_factory.mktemp("ascend"), **ON_THE_DOUBLE)


@pytest.mark.parametrize(
    ("name", "job"),
    [*product(scenarios.CONTEXT_SCENARIOS, ["ranks"]), *product(scenarios.ASCEND_SCENARIOS, ["ascend_ranks"])],
)
def test_context_parallel_training_follows_one_rank(name, job, request, tmp_path):
    expected, results = scenarios.run(name, tmp_path), [rank[name] for rank in request.getfixturevalue(job)]
    assert len(expected["losses"]) >= 2
    for result in results:
        assert_close(result["losses"], expected["losses"])
        for step, gradients in enumerate(expected["gradients"]):
            assert_close(result["gradients"][step], gradients)
        assert_close(result.get("eval_loss", 0), expected.get("eval_loss", 0))
    first, second = (np.array(result["lengths"]) for result in results)
    assert (first + second).tolist() == expected["lengths"]
    assert abs(first - second).max() <= 2


def test_the_cache_options_reach_each_layer(ranks):
    calls = ranks[0]["accumulation, recompute and cache_interval"]["calls"]
    assert calls == [(layer, "full", 1) for layer in (0, 1, 2, 2, 1, 0)] * 4


@pytest.mark.parametrize("kind", ["data", "sharding"])
def test_replicas_follow_one_rank(kind, ranks, tmp_path):
    expected = scenarios.run_on_replicas(tmp_path)
    assert len(expected["losses"]) == 2
    for rank in ranks:
        assert_close(rank[kind], expected)


def test_evaluation_on_replicas_follows_one_rank(ranks, tmp_path):
    expected = scenarios.evaluate_on_replicas(tmp_path)
    assert expected["eval_samples"] == len(scenarios.SAMPLES)
    for rank in ranks:
        assert_close(rank["evaluation"], expected)


def test_training_on_the_ascend_double_follows_the_cpu(tmp_path):
    (result,), expected = results_of("on_ascend", 1, tmp_path, **ON_THE_DOUBLE), scenarios.run("plain", tmp_path)
    assert any("Grad" in operator for operator in result["operators"])
    assert_close(result["losses"], expected["losses"])
    assert_close(result["gradients"][-1], expected["gradients"][-1])
    assert_close(result["eval_loss"], expected["eval_loss"])


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("name", scenarios.TENSOR_SCENARIOS)
def test_tensor_parallel_ranks_take_their_own_heads(name, sequence_parallel, ascend_ranks):
    expected = scenarios.run_decoder(name)
    for rank in ascend_ranks:
        assert_close(rank[name, sequence_parallel], expected)
