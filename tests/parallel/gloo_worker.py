"""One real gloo rank. Its arguments name the functions below that it runs; each prints a line when it has passed."""

import itertools
import os
import sys
import time
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu.parallel import ContextParallel, mesh_group

from .cases import KV_CACHES, Case, assert_part, check, family_cases, leaf, numbers, random_case, strategies
from .scenarios import SCENARIOS, SWAPPED_BACKWARD_PASSES

CAUSAL = Case(fm.masks.causal(24))


def families(group):
    cases = family_cases()
    for n, options in enumerate(strategies(group.nranks)):
        for m, case in enumerate(cases):
            check(ContextParallel(group, **options), case, kv_cache=KV_CACHES[(n + m) % 3])


def random_masks(group):
    for n, options in enumerate(strategies(group.nranks) * 3):
        case = random_case(100 * group.nranks + n)
        check(ContextParallel(group, **options), case, kv_cache=KV_CACHES[n // 3 % 3])


def masks_of_many_runs(group):
    cases = [random_case(500 + n, many_runs=True) for n in range(4 * len(strategies(group.nranks)))]
    assert sum(case.mask.max_runs > 3 for case in cases) > len(cases) / 2
    for n, (case, options) in enumerate(zip(cases, itertools.cycle(strategies(group.nranks)))):
        cp = ContextParallel(group, **options)
        check(cp, case, cp.plan(case.mask, block_mask=case.terms.get("block_mask")), kv_cache=KV_CACHES[n % 3])


def scenarios(group):
    for scenario in SCENARIOS:
        scenario(group)


def dropout_and_recompute(group):
    """The ranks' generators differ. The pattern is the one that a single device draws from the first rank's."""
    case = Case(fm.masks.causal_document([20, 11]), terms={"dropout": 0.4})
    paddle.seed(7)
    whole = [leaf(case.arrays[name]) for name in ("query", "key", "value")]
    seeds = [fm.flashmask_attention(*whole, dropout=0.4, return_seed_offset=True)[1].tolist() for _ in range(2)]
    expected = case.expected(tuple(seeds[0]))
    for algorithm in ("adaptive", "ulysses"):
        cp = ContextParallel(group, algorithm)
        plan = cp.plan(case.mask)
        own = plan.positions(cp.rank)
        paddle.seed(7 + cp.rank)
        assert [check(cp, case, plan) for _ in range(2)] == seeds

        def attend(query, key, value, cp=cp, plan=plan):
            return cp.attention(query, key, value, plan, dropout=0.4, kv_cache="half")

        for reentrant in (True, False):
            paddle.seed(7 + cp.rank)
            leaves, grad_out = case.leaves(own)
            out = recompute(attend, *leaves.values(), use_reentrant=reentrant)
            out.backward(grad_out)
            assert_part(numbers(out), expected.out, own, 1, "float32", "the output")
            for name, tensor in leaves.items():
                assert_part(numbers(tensor.grad), expected.grads[name], own, 1, "float32", name)


def meshes(group):
    """Four ranks. The two groups along an axis do different amounts of work, and the world stays usable."""
    mesh, rank = dist.ProcessMesh([[[0, 1], [2, 3]]], ["dp", "cp", "y"]), group.rank
    rows, both = mesh_group(mesh, "cp"), mesh_group(mesh, ["cp", "y"])
    assert (rows.ranks, both.ranks) == ([rank % 2, rank % 2 + 2], [0, 1, 2, 3])
    for seed in range(1 + 2 * (rank % 2)):
        check(ContextParallel(rows, "ring"), random_case(seed + rank % 2))
    check(ContextParallel(both, "ring"), CAUSAL)
    check(ContextParallel(group, "ring", overlap_group=both), CAUSAL)
    check(ContextParallel(mesh_group(mesh, "dp")), CAUSAL)


def fleets_sep_group(group):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, "sep_degree": group.nranks}
    # Fleet makes several groups in a row, which races on gloo.
    with mock.patch.object(dist, "new_group", lambda ranks, **_: _group_without_a_race(ranks)):
        fleet.init(is_collective=True, strategy=strategy)
    cp = ContextParallel("sep")
    assert (cp.rank, cp.world_size) == (group.rank, group.nranks)
    check(cp, CAUSAL)

    # The loss is the mean of weight * x over x = 1, 2, 3, 4, so one step of size 1 lowers the weight by 2.5.
    for same_ranks in ("sep", fleet.get_hybrid_communicate_group().get_sep_parallel_group(), None):
        cp = ContextParallel(same_ranks)
        weight = paddle.create_parameter([1], "float32", default_initializer=paddle.nn.initializer.Constant(0))
        optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, parameters=[weight]))
        tokens = cp.shard(paddle.to_tensor([[1.0, 2, 3, 4]]), cp.plan(fm.masks.causal(4)))
        cp.mean_loss(weight * tokens).backward()
        optimizer.step()
        assert weight.tolist() == [-2.5]


def backward_passes_in_another_order(group):
    for name, two_passes in SWAPPED_BACKWARD_PASSES.items():
        with pytest.raises(Exception, match=r"disagree on the call \(.*backward pass.* on rank 0.*pass.* on rank 1\)"):
            two_passes(group, swap=group.rank == 1)
            pytest.fail(f"no error under {name}")
        two_passes(group, swap=False)


def a_rank_that_skips_backward(group):
    cp = ContextParallel(group)
    plan = cp.plan(CAUSAL.mask)
    leaves, _ = CAUSAL.leaves(plan.positions(cp.rank))
    calls = [lambda: cp.attention(plan=plan, **leaves), lambda: cp.split_forward_gather_backward(leaf(np.ones((1, 8))))]
    next_calls = [*calls, lambda: cp.mean_loss(paddle.ones([1])), lambda: cp.gather(leaves["key"], plan)]
    for call, next_call in itertools.product(calls, next_calls):
        loss = call().sum()
        with pytest.raises(Exception, match=r"disagree on the call \(the backward pass of \w+ #\d+ on rank 0"):
            next_call() if cp.rank == 1 else loss.backward()
    check(cp, CAUSAL, plan)


def _group_without_a_race(ranks):
    return mesh_group(ranks, 0) if len(ranks) > 1 else dist.collective.new_group(ranks)


def _rank_1_in_its_first_block(group, action):
    """Attention in which rank 1 does ``action`` once, when it is about to compute."""
    choose, pending = backends.choose, [action] * (group.rank == 1)

    def choose_later(*arguments):
        while pending:
            pending.pop()()
        return choose(*arguments)

    with mock.patch.object(backends, "choose", choose_later):
        check(ContextParallel(group, "ring"), CAUSAL)


def a_step_longer_than_gloos_timeout(group):
    _rank_1_in_its_first_block(group, lambda: time.sleep(32))


def a_later_call_that_differs(group):
    cp = ContextParallel(group)
    plan = cp.plan(CAUSAL.mask)
    check(cp, CAUSAL, plan)
    with pytest.raises(ValueError, match="the query's heads and dim"):
        check(cp, Case(CAUSAL.mask, dim=4) if group.rank == 1 else CAUSAL, plan)


def a_rank_that_raises(group):
    with pytest.raises(ZeroDivisionError) if group.rank == 1 else pytest.raises(RuntimeError, match="rank 1 raised"):
        _rank_1_in_its_first_block(group, lambda: 1 / 0)
    check(ContextParallel(group), CAUSAL)


def a_rank_that_dies(group):
    def die():
        print("passed a_rank_that_dies", flush=True)
        os._exit(0)

    with pytest.raises(RuntimeError, match=r"gloo/transport") as caught:
        _rank_1_in_its_first_block(group, die)
    assert "Timed out" not in str(caught.value)


if __name__ == "__main__":
    world = dist.init_parallel_env()
    for name in sys.argv[1:]:
        globals()[name](world)
        print(f"passed {name}", flush=True)
