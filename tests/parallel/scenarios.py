"""What every rank of a group does and checks. Each runs on the in-process double, and on real gloo ranks."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.parallel import ContextParallel, split_sizes

from .. import reference
from .cases import KV_CACHES, PLACEMENTS, Case, assert_part, check, leaf, numbers, strategies


def awkward_lengths_and_head_counts(group):
    cases = [Case(fm.masks.causal(tokens)) for tokens in (1, 2, 7)]
    shapes = [(7, 7), (8, 2), (9, 3), (1, 1)]
    cases += [Case(fm.masks.causal(9), heads=heads, kv_heads=kv_heads) for heads, kv_heads in shapes]
    for n, options in enumerate(strategies(group.nranks)):
        for m, case in enumerate(cases):
            if m < 3 or "ulysses" in str(options):
                check(ContextParallel(group, **options), case, kv_cache=KV_CACHES[(n + m) % 3])


def all_score_terms_together(group):
    rng, mask = np.random.default_rng(0), fm.masks.causal_document([150, 110])
    terms = {
        "alibi_slopes": rng.uniform(0, 0.2, (2, 6)).astype(np.float32),
        "alibi_mode": "sqrt",
        "softcap": 4.0,
        "bias": rng.standard_normal((6, 260, 260)),
        "sink": rng.standard_normal(6),
        "block_mask": (rng.random((2, 3, 3, 3)) < 0.7).astype(np.int32),
        "dropout": 0.3,
        "fixed_seed_offset": [5, 6],
        "first_head": 6,
    }
    case = Case(mask, batch=2, heads=6, kv_heads=3, terms=terms)
    for options in strategies(group.nranks)[:4] + strategies(group.nranks)[-1:]:
        check(ContextParallel(group, **options), case)


def layers_with_different_masks_share_a_placement(group):
    cp, mask = ContextParallel(group), fm.masks.causal_document([40, 7, 21])
    plan = cp.plan(mask)
    windowed = cp.plan(mask.with_window(3), like=plan)
    assert np.array_equal(windowed.positions(cp.rank), plan.positions(cp.rank))
    check(cp, Case(windowed.mask, mask.to_dense() & reference.window(68, 68, 3, 3)), windowed)


def packed_sequences_with_their_own_diagonals(group):
    query_bounds, key_bounds, tokens = [0, 9, 9, 30, 37], [0, 14, 16, 28, 39], 41
    visible, distance = np.zeros((tokens, tokens), bool), np.zeros((tokens, tokens))
    for n in range(4):
        cell = slice(*query_bounds[n : n + 2]), slice(*key_bounds[n : n + 2])
        visible[cell] = reference.window(*visible[cell].shape, 8, 0)
        distance[cell] = np.abs(reference.offsets(*visible[cell].shape))
    arrays, slopes = Case(fm.masks.full(tokens)).arrays, np.array([0.5, 0.25, 0.1, 0.05], np.float32)
    expected = reference.attention(**arrays, visible=visible, slopes=slopes, distance=distance)
    for algorithm in ("adaptive", "ring", "ulysses"):
        cp = ContextParallel(group, algorithm)
        plan = cp.plan_varlen(query_bounds, key_bounds, causal=True, window_size=8, num_tokens=tokens)
        whole, own = {name: leaf(array[0]) for name, array in arrays.items()}, plan.positions(cp.rank)
        grad_out = whole.pop("grad_out")
        shards = [cp.shard(tensor, plan, axis=0) for tensor in whole.values()]
        out, lse = cp.attention(*shards, plan, alibi_slopes=slopes, return_softmax_lse=True)
        out = cp.gather(out, plan, axis=0)
        out.backward(grad_out)
        reference.assert_close(numbers(out), expected.out[0], "float32")
        assert_part(numbers(lse), expected.lse[0].T, own, 0, "float32", "the LSE")
        for name, tensor in whole.items():
            assert_part(numbers(tensor.grad)[own], expected.grads[name][0], own, 0, "float32", name)


def only_some_inputs_need_gradients(group):
    case = Case(fm.masks.causal(21), terms={"sink": np.arange(4.0)})
    expected = case.expected((0, 0))
    for algorithm in ("adaptive", "ulysses"):
        cp = ContextParallel(group, algorithm)
        plan = cp.plan(case.mask)
        own = plan.positions(cp.rank)
        leaves, grad_out = case.leaves(own)
        with paddle.no_grad():
            out = cp.attention(plan=plan, **leaves)
        assert out.stop_gradient
        assert_part(numbers(out), expected.out, own, 1, "float32", "the output")
        for name, tensor in leaves.items():
            tensor.stop_gradient = name != "value"
        cp.attention(plan=plan, kv_cache="half", **leaves).backward(grad_out)
        assert [name for name, tensor in leaves.items() if tensor.grad is not None] == ["value"]
        assert_part(numbers(leaves["value"].grad), expected.grads["value"], own, 1, "float32", "value")


def shard_and_gather_undo_each_other(group):
    for placement, tokens in zip(PLACEMENTS * 2, (11, 11, 11, 11, 1, 2, 3, 2), strict=True):
        cp = ContextParallel(group, placement=placement)
        plan = cp.plan(fm.masks.causal_document([tokens // 2, tokens - tokens // 2]))
        own, values = plan.positions(cp.rank), np.arange(6.0 * tokens).reshape(2, 3, tokens)
        assert np.array_equal(cp.shard(values, plan, axis=2), values[..., own])
        for dtype in ("int64", "bool"):
            whole = paddle.to_tensor(values.astype(dtype))
            assert np.array_equal(cp.gather(cp.shard(whole, plan, -1), plan, -1).numpy(), values.astype(dtype))
        for dtype in ("float32", "bfloat16", "float16"):
            whole, part = leaf(values, dtype), leaf(values[..., own], dtype)
            back = cp.gather(cp.shard(whole, plan, axis=2), plan, axis=2)
            back.backward(leaf(values + 1, dtype))
            assert np.array_equal(numbers(back), values)
            assert np.array_equal(numbers(whole.grad), (values + 1) * np.isin(np.arange(tokens), own))
            cp.gather(part, plan, axis=2).backward(leaf(values + 1, dtype))
            assert not len(own) or np.array_equal(numbers(part.grad), values[..., own] + 1)


def contiguous_splits_need_no_plan(group):
    cp, values = ContextParallel(group), np.arange(20.0).reshape(2, 10)
    for sizes in (None, [0] * (group.nranks - 2) + [3, 7]):
        ends = np.cumsum([0, *(sizes or split_sizes(10, group.nranks))])
        own = slice(*ends[cp.rank : cp.rank + 2])
        whole = leaf(values)
        part = cp.split_forward_gather_backward(whole, sizes=sizes)
        part.backward(leaf(values[:, own] + 1))
        assert np.array_equal(numbers(part), values[:, own])
        assert np.array_equal(numbers(whole.grad), values + 1)

        part = leaf(values[:, own])
        whole = cp.gather_forward_split_backward(part, sizes=sizes)
        whole.backward(leaf(values + 1))
        assert np.array_equal(numbers(whole), values)
        assert own.start == own.stop or np.array_equal(numbers(part.grad), values[:, own] + 1)


def the_loss_is_the_mean_over_all_tokens(group):
    """Ranks after the second have no label: the third has a NaN that doesn't count, and the rest no token at all."""
    cp = ContextParallel(group)
    own = [[1, 1, 1], [5], [np.nan], []][min(cp.rank, 3)]
    valid = paddle.to_tensor(np.isfinite(own))
    for grad_reduction, gradient in (("sum", 1 / 4), ("mean", group.nranks / 4)):
        losses = leaf(np.array(own))
        loss = cp.mean_loss(losses, valid, grad_reduction=grad_reduction)
        loss.backward()
        assert (float(loss), loss.ndim) == (2, 0)
        assert not own or losses.grad.tolist() == [gradient * (cp.rank < 2)] * len(own)
    assert float(cp.mean_loss(leaf(np.ones(2) * cp.rank, "bfloat16"))) == (group.nranks - 1) / 2
    assert float(cp.mean_loss(paddle.ones([2]), paddle.zeros([2], "bool"))) == 0


def ranks_that_disagree_all_raise(group):
    odd = group.rank == 1

    def attend(lengths=(12, 12), algorithm="ring", dtype="float32", heads=2, extra=0, grad=False, **options):
        cp = ContextParallel(group, algorithm)
        plan = cp.plan(fm.masks.causal_document(lengths))
        tensor = leaf(np.ones((1, len(plan.positions(cp.rank)) + extra, heads, 4)), dtype, grad=grad)
        cp.attention(tensor, tensor, tensor, plan, **options)

    for difference, message in (
        ({"lengths": (11, 13)}, r"the mask \(.*visible_pairs=156.* on rank 0.*visible_pairs=157.* on rank 1\)"),
        ({"algorithm": "allgather"}, r"algorithm \(ring on rank 0.*; allgather on rank 1\)"),
        ({"dtype": "bfloat16"}, r"the dtype \(.*float32 on rank 0.*bfloat16 on rank 1\)"),
        ({"heads": 4}, r"the query's heads and dim \(\[2, 4\] on rank 0.*; \[4, 4\] on rank 1\)"),
        ({"kv_cache": "full"}, "kv_cache"),
        ({"dropout": 0.5}, "dropout"),
        ({"grad": True}, "needing gradients"),
        ({"extra": 1}, "query and key must be rank 1's"),
    ):
        with pytest.raises(ValueError, match=message):
            attend(**(difference if odd else {}))
    cp = ContextParallel(group)
    plan = cp.plan(fm.masks.causal(group.nranks))
    with pytest.raises(ValueError, match=r"the shape \(\[2, tokens\] on rank 0.*; \[3, tokens\] on rank 1\)"):
        cp.gather(paddle.ones([2 + odd, 1]), plan)
    with pytest.raises(ValueError, match=r"the call \(gather on rank 0.*; mean_loss on rank 1\)$"):
        cp.mean_loss(paddle.ones([1])) if odd else cp.gather(paddle.ones([1, 1]), plan)
    attend()


def two_attention_calls(group, *, swap, algorithm="ring", two_objects=False, reentrant=None):
    """Two independent calls and one backward(). With ``swap``, one more operation changes the order of the passes."""
    first = ContextParallel(group, algorithm)
    plan = first.plan(fm.masks.causal(12))
    outputs = []
    for cp in (first, ContextParallel(group, algorithm) if two_objects else first):
        tokens = leaf(np.ones((1, len(plan.positions(cp.rank)), 4, 4)))

        def attend(tokens, cp=cp):
            return cp.attention(tokens, tokens, tokens, plan)

        outputs.append(attend(tokens) if reentrant is None else recompute(attend, tokens, use_reentrant=reentrant))
    _one_backward(*outputs, swap)


def two_splits(group, *, swap):
    cp = ContextParallel(group)
    _one_backward(*(cp.split_forward_gather_backward(leaf(np.ones((1, 12)))) for _ in range(2)), swap)


def _one_backward(first, second, swap):
    if swap:
        first = first * paddle.ones_like(first)
    (first + second).sum().backward()


SWAPPED_BACKWARD_PASSES = {
    **{name: partial(two_attention_calls, algorithm=name) for name in ("adaptive", "ring", "allgather", "ulysses")},
    "two objects": partial(two_attention_calls, two_objects=True),
    "reentrant recompute": partial(two_attention_calls, reentrant=True),
    "recompute by hooks": partial(two_attention_calls, reentrant=False),
    "splits": two_splits,
}

SCENARIOS = [
    awkward_lengths_and_head_counts,
    all_score_terms_together,
    layers_with_different_masks_share_a_placement,
    packed_sequences_with_their_own_diagonals,
    only_some_inputs_need_gradients,
    shard_and_gather_undo_each_other,
    contiguous_splits_need_no_plan,
    the_loss_is_the_mean_over_all_tokens,
    ranks_that_disagree_all_raise,
]
