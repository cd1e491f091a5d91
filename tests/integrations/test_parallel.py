"""The library's real Trainer on two gloo ranks, against the same run on one."""

import pickle

import numpy as np
import pytest

from ..parallel.launch import launch
from . import scenarios
from .trainers import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(2, ["-m", scenarios.__name__, folder], timeout=400)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("name", scenarios.CONTEXT_SCENARIOS)
def test_context_parallel_training_follows_one_rank(name, ranks, tmp_path):
    expected, results = scenarios.run(name, tmp_path), [rank[name] for rank in ranks]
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
