"""One rank on the Ascend double, whose messages go over gloo or over the double's HCCL."""

import os

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.parallel import ContextParallel, mesh_group

from ..doubles import fake_ascend
from .cases import KV_CACHES, Case, assert_part, check, family_cases, leaf, numbers, random_case, strategies
from .scenarios import awkward_lengths_and_head_counts, ranks_that_disagree_all_raise

TERMS = {"alibi_slopes": np.array([0.5, 0.25, 0.1, 0.05], np.float32), "sink": np.arange(4.0)}
DOCUMENTS = fm.masks.causal_document([40, 9, 17])


def families_and_terms(group, overlap_group):
    options = strategies(group.nranks)
    for n, case in enumerate(family_cases()):
        cp = ContextParallel(group, overlap_group=overlap_group if n % 2 else None, **options[n % len(options)])
        check(cp, case, kv_cache=KV_CACHES[n % 3], backend="ascend")
    for algorithm, dtype in (("adaptive", "bfloat16"), ("ring", "float16"), ("ulysses", "bfloat16")):
        check(ContextParallel(group, algorithm), Case(DOCUMENTS, dtype=dtype, terms=TERMS), backend="ascend")
    for seed, chosen in enumerate(options):  # The operator draws a dropout pattern of its own.
        check(ContextParallel(group, **chosen), random_case(seed, longest=40, with_dropout=False))


def helpers(group):
    cp = ContextParallel(group, "ring")
    plan, values = cp.plan(fm.masks.causal(24)), np.arange(24.0)[None]
    whole = leaf(values)
    back = cp.gather(cp.shard(whole, plan), plan)
    assert back.place.is_custom_place() and np.array_equal(numbers(back), values)
    on_host = paddle.to_tensor(cp.shard(values.astype("float32"), plan), place=paddle.CPUPlace())
    assert np.array_equal(numbers(cp.gather(on_host, plan)), values)
    loss = cp.mean_loss(cp.shard(whole, plan), grad_reduction="sum")
    loss.backward()
    assert float(loss) == 11.5
    np.testing.assert_allclose(numbers(whole.grad), np.isin(values, plan.positions(cp.rank)) / 24, rtol=1e-6)


def autocast(group):
    case, cp = Case(fm.masks.causal(24), dtype="bfloat16"), ContextParallel(group)
    plan = cp.plan(case.mask)
    own, expected = plan.positions(cp.rank), case.expected((0, 0))
    leaves = {name: leaf(case.arrays[name][:, own]) for name in ("query", "key", "value")}
    with paddle.amp.auto_cast(dtype="bfloat16"):
        out = cp.attention(plan=plan, **leaves)
        out.backward(leaf(case.arrays["grad_out"][:, own]).astype(out.dtype))
    assert out.dtype == paddle.bfloat16
    assert_part(numbers(out), expected.out, own, 1, "bfloat16", "the output")
    assert_part(numbers(leaves["key"].grad), expected.grads["key"], own, 1, "bfloat16", "key")


def later_layers_never_wait_for_the_device(group):
    case = Case(DOCUMENTS, dtype="bfloat16")
    for algorithm in ("adaptive", "ring", "allgather", "ulysses"):
        cp = ContextParallel(group, algorithm)
        plan = cp.plan(case.mask)
        leaves, grad_out = case.leaves(plan.positions(cp.rank))
        for _ in range(2):
            with fake_ascend.watch() as seen:
                paddle.grad([cp.attention(plan=plan, **leaves)], list(leaves.values()), [grad_out])
        assert (seen.host_waits, seen.unsound_kernels, seen.compiling_kernels) == (0, [], []), (algorithm, seen)


def host_waits_for_two_of_paddles_messages(group):
    """What the transport avoids. Without this, the test above could pass on a double that didn't model it."""
    tensors = [paddle.empty([4], "float32") for _ in range(2)]
    with fake_ascend.watch() as seen:
        tasks = [dist.stream.all_reduce(tensor, group=group, sync_op=False) for tensor in tensors]
    for task in tasks:
        task.wait()
    return seen.host_waits


if __name__ == "__main__":
    os.environ.update(FLAGS_selected_npus=os.environ["PADDLE_TRAINER_ID"])
    world = dist.init_parallel_env()
    on_hccl = world.backend.lower() != "gloo"
    paddle.set_device(f"npu:{world.rank}")
    families_and_terms(world, mesh_group(world.ranks, 0) if on_hccl else None)
    helpers(world)
    if on_hccl:
        autocast(world)
        later_layers_never_wait_for_the_device(world)
        # Now and then the first transfer is over by itself, so try a few times.
        assert sum(host_waits_for_two_of_paddles_messages(world) for _ in range(5))
        awkward_lengths_and_head_counts(world)
        ranks_that_disagree_all_raise(world)
