"""Bad input, and a rank on its own."""

from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.parallel import ContextParallel, make_plan, mesh_group, split_sizes
from paddle_flashmask_npu.parallel.transport.groups import mesh_rank_lists

from ..doubles.process_group import FakeProcessGroup
from .cases import check, leaf, random_case

MASK = fm.masks.causal(8)
PLAN = make_plan(MASK, 1)


def ones(tokens=8):
    return paddle.ones([1, tokens, 2, 4])


def attend(plan=PLAN, keys=8, **options):
    return ContextParallel().attention(ones(), ones(keys), ones(keys), plan, **options)


@pytest.mark.parametrize("algorithm", ["adaptive", "ring", "allgather", "ulysses"])
def test_one_rank_needs_no_process_group(algorithm):
    check(ContextParallel(algorithm=algorithm), random_case(len(algorithm)))


def test_a_shard_has_memory_of_its_own():
    whole = paddle.zeros([1, 8])
    ContextParallel().shard(whole, PLAN).fill_(1.0)
    assert not whole.numpy().any()


def test_an_input_changed_before_backward_is_an_error():
    key = leaf(np.ones((1, 8, 2, 4))) * 1
    out = ContextParallel().attention(ones(), key, ones(), PLAN)
    key.scale_(2.0)
    with pytest.raises(Exception, match="changed in place"):
        out.sum().backward()


def test_several_axes_of_a_mesh_make_one_group():
    ranks = np.arange(8).reshape(2, 2, 2)
    mesh = dist.ProcessMesh(ranks, ["cp", "x", "y"])
    assert mesh_rank_lists(mesh, ["y", "cp"]).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert mesh_rank_lists(ranks, -2).tolist() == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert ContextParallel(mesh_group([0], 0)).world_size == 1


def test_fleets_cp_degree_is_not_taken_for_one_rank(monkeypatch):
    monkeypatch.setattr(fleet.fleet, "_hcg", SimpleNamespace(get_sep_parallel_world_size=lambda: 1), raising=False)
    assert ContextParallel("sep").world_size == 1
    monkeypatch.setattr(fleet.fleet, "cp_degree", 2, raising=False)
    with pytest.raises(ValueError, match="got sep_degree=1 and cp_degree=2; set sep_degree=2"):
        ContextParallel("sep")


def test_the_default_gradient_of_the_loss_is_for_ranks_that_average():
    def rank(group):
        losses = leaf(np.ones(2))
        ContextParallel(group).mean_loss(losses).backward()
        return losses.grad.tolist()

    assert FakeProcessGroup(2).run(rank) == [[0.5, 0.5]] * 2


def test_ranks_without_a_group_are_told_to_make_one(monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    with pytest.raises(ValueError, match="init_parallel_env"):
        ContextParallel()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make_plan(np.ones((1, 1, 8, 1)), 2), TypeError, "mask must be a FlashMask"),
        (lambda: make_plan(fm.masks.causal(8, num_queries=4), 2), ValueError, "square.*4 queries and 8 keys"),
        (lambda: make_plan(MASK, 0), ValueError, "world_size must be in 1"),
        (lambda: make_plan(MASK, 2, "star"), ValueError, "algorithm must be one of 'adaptive'.*got 'star'"),
        (lambda: make_plan(MASK, 2, placement=[0]), ValueError, "placement must be one of"),
        (lambda: make_plan(MASK, 4, ulysses_degree=3), ValueError, "must divide the number of ranks, 4, got 3"),
        (lambda: make_plan(MASK, 4, "allgather", ulysses_degree=2), ValueError, "goes with algorithm 'ring' or"),
        (lambda: make_plan(MASK, 4, "ring", inner_ring_size=3), ValueError, "inner_ring_size must divide"),
        (lambda: make_plan(MASK, 4, inner_ring_size=2), ValueError, "inner_ring_size goes with algorithm 'ring'"),
        (lambda: make_plan(MASK, 4, gather_kv=True), ValueError, "gather_kv=True goes with"),
        (lambda: make_plan(fm.masks.causal(9), 1, like=PLAN), ValueError, "like must be a plan of 9 tokens"),
        (lambda: make_plan(MASK, 1, like=MASK), TypeError, "like must be a Plan"),
        (lambda: PLAN.positions(1), ValueError, r"rank must be in 0\.\.0"),
        (lambda: split_sizes(-1, 2), ValueError, "length must be at least 0"),
        (lambda: split_sizes(4, 0), ValueError, "parts must be in 1"),
        (lambda: ContextParallel("ring"), TypeError, "group must be a paddle.distributed group"),
        (lambda: ContextParallel("sep"), ValueError, "needs fleet.init"),
        (lambda: ContextParallel(FakeProcessGroup(2).group(-1)), ValueError, "group must include this rank"),
        (
            lambda: ContextParallel(FakeProcessGroup(2).group(0), overlap_group=FakeProcessGroup(3).group(0)),
            ValueError,
            "second group",
        ),
        (lambda: mesh_group([[0, 1]], "cp"), ValueError, "axes must be numbers below 2"),
        (lambda: mesh_group([[0, 1]], [1, -1]), ValueError, "different axes"),
        (lambda: mesh_group([0, 0], 0), ValueError, "distinct ranks"),
        (lambda: mesh_group([0, 1], 0), ValueError, "below the world size, 1"),
        (lambda: ContextParallel().plan_varlen([0, 4], [0, 5]), ValueError, "same length, got 4 and 5"),
        (lambda: ContextParallel().plan_varlen([0, 9], num_tokens=8), ValueError, "cu_seqlens_q must lie in 0..8"),
        (lambda: attend(MASK), TypeError, "plan must be a Plan"),
        (lambda: attend(make_plan(MASK, 2)), ValueError, "this group's 1 ranks, got one for 2"),
        (lambda: attend(keys=7), ValueError, "rank 0's 8 of the plan's 8 tokens.*got 8 and 7"),
        (lambda: attend(kv_cache="all"), ValueError, "kv_cache must be one of None, 'half', 'full'"),
        (lambda: attend(cache_interval=-1), ValueError, "cache_interval must be at least 0"),
        (lambda: attend(first_head=0.5), TypeError, "first_head must be an integer"),
        (lambda: attend(bias=paddle.ones([4, 8])), ValueError, "bias must broadcast"),
        (lambda: attend(backend="cuda"), ValueError, "backend must be one of 'cpu'"),
        (lambda: ContextParallel().shard([1], PLAN), TypeError, "tensor must be a paddle.Tensor or a NumPy array"),
        (lambda: ContextParallel().shard(ones(7), PLAN), ValueError, "the plan's 8 tokens along axis 1"),
        (lambda: ContextParallel().shard(ones(), PLAN, 4), ValueError, r"axis.*must be in -4\.\.3"),
        (lambda: ContextParallel().gather(ones().astype("int16"), PLAN), TypeError, "dtypes .*got int16"),
        (lambda: ContextParallel().split_forward_gather_backward(ones(), sizes=[7]), ValueError, "sizes' 7 tokens"),
        (lambda: ContextParallel().gather_forward_split_backward(ones(), sizes=[4, 4]), ValueError, "each of the 1"),
        (lambda: ContextParallel().mean_loss([1.0]), TypeError, "token_losses must be a paddle.Tensor"),
        (lambda: ContextParallel().mean_loss(ones(), ones()), TypeError, "valid must be a boolean"),
        (lambda: ContextParallel().mean_loss(ones(), ones(7) > 0), ValueError, "valid must have the shape"),
        (lambda: ContextParallel().mean_loss(ones(), grad_reduction="avg"), ValueError, "grad_reduction must be"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
