"""Pipeline, tensor and sharding-stage-2 training under install(), on two ranks of the Ascend double against one CPU.

Paddle itself refuses the last two on a CPU.
"""

import pytest

from . import layouts
from .scenarios import own_part
from .test_parallel import ON_THE_DOUBLE, results_of
from .trainers import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of("in_layouts", 2, tmp_path_factory.mktemp("layouts"), **ON_THE_DOUBLE)


@pytest.mark.parametrize("case", layouts.PIPELINE_CASES)
def test_a_pipeline_follows_one_rank(case, ranks, tmp_path):
    first, second = (rank[case] for rank in ranks)
    expected = layouts.run_pipeline(case, tmp_path)
    assert len(expected["losses"]) == 2
    assert first.keys() & second.keys() == {"losses"}
    assert_close(first | second, expected)


def test_tensor_parallel_ranks_follow_one_rank(ranks, tmp_path):
    expected = layouts.run_tensor(tmp_path)
    losses = expected.pop("losses")
    for number, rank in enumerate(ranks):
        result = rank["tensor"]
        parts = {key: own_part(key, weight, result[key].shape, number) for key, weight in expected.items()}
        assert any(parts[key].shape != weight.shape for key, weight in expected.items())
        assert_close(result, parts | {"losses": losses})


def test_sharding_stage_2_follows_one_rank(ranks, tmp_path):
    expected = layouts.run_stage_2(tmp_path)
    assert len(expected["losses"]) == 2
    for rank in ranks:
        assert_close(rank["stage 2"], expected)
