"""The asynchronous transport, and all that lies above it, on the strict in-process double."""

import gc
import pickle
from collections import Counter
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.base import core

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu._core import paddle_compat
from paddle_flashmask_npu.backends import portable
from paddle_flashmask_npu.parallel import ContextParallel, agreement, make_plan
from paddle_flashmask_npu.parallel.execution.kv_exchange import KVGradReducer
from paddle_flashmask_npu.parallel.transport.base import message_turn

from .. import reference
from ..doubles.process_group import CommunicationError, FakeProcessGroup
from .cases import KV_CACHES, Case, check, family_cases, leaf, numbers, random_case, strategies
from .launch import ROOT
from .scenarios import SCENARIOS, SWAPPED_BACKWARD_PASSES, the_loss_is_the_mean_over_all_tokens

slow = pytest.mark.slow


@pytest.mark.parametrize("size", [2, pytest.param(5, marks=slow)])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenarios(scenario, size):
    FakeProcessGroup(size).run(scenario)


def test_a_rank_with_no_label_or_no_token_gives_no_nan():
    FakeProcessGroup(4).run(the_loss_is_the_mean_over_all_tokens)


def test_a_pinned_tensor_goes_to_the_device():
    """A CPU build has no pinned memory, so this is a stand-in."""
    pinned = mock.Mock(shape=[2], place=mock.Mock(is_cpu_place=lambda: False, is_cuda_pinned_place=lambda: True))
    with mock.patch.object(paddle_compat, "copy_to") as copy_to:
        assert paddle_compat.off_the_host(pinned) is copy_to.return_value
    assert paddle_compat.same_place(copy_to.call_args.args[1], paddle_compat.current_place())


def run_case(size, case, options, *, overlap=False, **call_options):
    double = FakeProcessGroup(size)

    def rank(group):
        second = double.group(group.rank, 1) if overlap else None
        check(ContextParallel(group, overlap_group=second, **options), case, **call_options)

    double.run(rank)
    return double


@pytest.mark.parametrize("seed", range(22))
def test_random_masks_and_terms(seed):
    size = 4 - seed // 11
    options = strategies(size)[seed % len(strategies(size))]
    backend = "portable" if seed % 5 == 0 else None
    run_case(size, random_case(seed), options, kv_cache=KV_CACHES[seed // 3 % 3], backend=backend)


@slow
@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.parametrize("n", range(len(strategies(8))))
def test_many_ranks(size, n):
    cases = [family_cases()[n + 1]] if size == 16 else [family_cases()[n - 1], random_case(800 + n)]
    for m, case in enumerate(cases):
        run_case(size, case, strategies(size)[n], overlap=(n + m) % 2, kv_cache=KV_CACHES[(n + m) % 3])


@pytest.mark.parametrize("size", range(2, 18))
def test_no_rank_has_two_messages_in_one_turn(size):
    pairs = [(source, target) for source in range(size) for target in range(size) if source != target]
    assert max(Counter((message_turn(*pair, size), rank) for pair in pairs for rank in pair).values()) == 1


def passes(mask, size, *, kv_heads=2, call_options=None, **options):
    """The double after a forward pass, and after both passes, of float32 attention with 4 heads of 8."""

    def rank(group, backward):
        cp = ContextParallel(group, **options)
        plan = cp.plan(mask)
        inputs = [leaf(np.ones((1, len(plan.positions(cp.rank)), heads, 8))) for heads in (4, kv_heads, kv_heads)]
        out = cp.attention(*inputs, plan, **(call_options or {}))
        if backward:
            out.sum().backward()

    doubles = FakeProcessGroup(size), FakeProcessGroup(size)
    for backward, double in enumerate(doubles):
        double.run(lambda group, backward=backward: rank(group, backward))
    return doubles


@pytest.mark.parametrize("algorithm", ["ring", "adaptive"])
@pytest.mark.parametrize(
    ("call_options", "fetched_again"),
    [
        ({}, 1),
        ({"kv_cache": "half"}, 0.5),
        ({"kv_cache": "full"}, 0),
        *[({"kv_cache": "full", "cache_interval": 2, "layer": n}, again) for n, again in enumerate([0, 1, 1, 0])],
    ],
)
def test_traffic_is_the_plans_and_the_cache_saves_it(algorithm, call_options, fetched_again):
    mask = fm.masks.causal_document([30, 6, 12])
    forward, both = (
        double.sent_bytes.total() for double in passes(mask, 3, algorithm=algorithm, call_options=call_options)
    )
    assert forward == make_plan(mask, 3, algorithm).kv_tokens_sent * 2 * 2 * 8 * 4 > 0
    assert both == forward * (2 + fetched_again)


@pytest.mark.parametrize("options", [{"algorithm": "allgather"}, {"algorithm": "ulysses", "gather_kv": True}])
@pytest.mark.parametrize(("kv_cache", "again"), [(None, 2), ("half", 1), ("full", 0)])
def test_the_cache_saves_all_gathers(options, kv_cache, again):
    forward, both = passes(fm.masks.causal(12), 2, call_options={"kv_cache": kv_cache}, **options)
    assert both.log[0].count("all_gather") - forward.log[0].count("all_gather") == again
    assert both.log[0].count("reduce_scatter") == (2 if options["algorithm"] == "allgather" else 0)


def test_a_ring_computes_while_its_next_step_travels(monkeypatch):
    double, choose, in_flight = FakeProcessGroup(4), backends.choose, []

    def watch(*arguments):
        in_flight.append((double.running, sum(task.rank == double.running for task in double.unwaited)))
        return choose(*arguments)

    def rank(group):
        cp, tensor = ContextParallel(group, "ring"), leaf(np.ones((1, 4, 1, 4)))
        cp.attention(tensor, tensor, tensor, cp.plan(fm.masks.full(16))).sum().backward()

    monkeypatch.setattr(backends, "choose", watch)
    double.run(rank)
    # A send and a receive each for keys and values, and in backward as many again for their gradients.
    assert [count for rank, count in in_flight if rank == 2] == [4, 4, 4, 0, 4, 4, 8, 4]


def test_hidden_steps_are_skipped(monkeypatch):
    choose, blocks = backends.choose, []
    monkeypatch.setattr(backends, "choose", lambda *arguments: blocks.append(arguments[-1].mask) or choose(*arguments))
    options = {"algorithm": "ring", "placement": "contiguous"}
    assert not run_case(4, Case(fm.masks.causal_document([4] * 4)), options).sent_bytes
    blocks.clear()
    run_case(4, Case(fm.masks.causal(16)), options)
    assert len(blocks) == 2 * (1 + 2 + 3 + 4) and all(mask.visible_pairs for mask in blocks)


def test_a_two_level_ring_leaves_each_node_once():
    forward, _ = passes(fm.masks.full(16), 8, algorithm="ring", inner_ring_size=4)
    hops = {pair: size // (2 * 2 * 2 * 8 * 4) for pair, size in forward.sent_bytes.items()}
    within = {(rank, rank // 4 * 4 + (rank + 1) % 4): 6 for rank in range(8)}
    assert hops == within | {(rank, (rank + 4) % 8): 1 for rank in range(8)}


def test_an_overlap_group_parts_a_ranks_sends_from_its_receives():
    calls = run_case(4, Case(fm.masks.full(16)), {"algorithm": "ring"}, overlap=True).calls
    for rank in range(4):
        sends, receives = ({n for n in (0, 1) if calls[rank, kind, n]} for kind in ("send", "recv"))
        assert len(sends) == len(receives) == 1 and sends != receives


def test_ranks_compare_a_plan_once_and_then_never_wait_for_the_device():
    def rank(group):
        cp, tensor, counts = ContextParallel(group), paddle.ones([1, 4, 1, 4]), []
        for plan in [cp.plan(fm.masks.full(8))] * 3 + [cp.plan(fm.masks.full(8))]:
            cp.attention(tensor, tensor, tensor, plan)
            counts.append(double.log[cp.rank].count("all_gather"))
        return np.diff(counts).tolist()

    double = FakeProcessGroup(2)
    assert double.run(rank) == [[0, 0, 1]] * 2


# Paddle's hooks belong to the process, so ranks that are threads can't use them. That case runs on gloo.
@pytest.mark.parametrize("name", [name for name in SWAPPED_BACKWARD_PASSES if name != "recompute by hooks"])
def test_backward_passes_in_another_order_raise_on_every_rank_by_the_next_plan(name):
    two_passes = SWAPPED_BACKWARD_PASSES[name]

    def rank(group):
        # Paddle turns an error inside a backward pass into an OSError.
        with pytest.raises(
            (ValueError, OSError), match=r"\(.*backward pass.* on rank 0; .*backward pass.* on rank 1\)"
        ):
            two_passes(group, swap=group.rank == 1)
            check(ContextParallel(group), Case(fm.masks.causal(4)))
        two_passes(group, swap=False)
        check(ContextParallel(group), Case(fm.masks.causal(4)))

    FakeProcessGroup(2).run(rank)


def skip_a_backward_pass(group, mask, later_calls, *, new_plan):
    """Rank 1 skips a backward pass, and then both ranks go on."""
    cp = ContextParallel(group, placement="contiguous")
    plan = cp.plan(mask)
    tokens = leaf(np.ones((1, 4, 1, 4)))
    loss = cp.attention(tokens, tokens, tokens, plan).sum()
    if cp.rank == 0:
        loss.backward()
    for _ in range(later_calls):
        cp.attention(tokens, tokens, tokens, cp.plan(mask) if new_plan else plan)


def test_a_skipped_backward_pass_that_sends_nothing_raises_on_every_rank_by_the_next_plan():
    def rank(group):
        with pytest.raises(ValueError, match="backward pass of attention #1 on rank 0; no further pass on rank 1"):
            skip_a_backward_pass(group, fm.masks.causal_document([4, 4]), 1, new_plan=True)

    FakeProcessGroup(2).run(rank)


@pytest.mark.parametrize("new_plan", [False, True])
def test_a_skipped_backward_pass_that_sends_keys_ends_in_the_librarys_timeout(new_plan):
    with pytest.raises(CommunicationError, match="deadlock"):
        FakeProcessGroup(2).run(lambda group: skip_a_backward_pass(group, fm.masks.causal(8), 1, new_plan=new_plan))


def test_passes_are_compared_even_if_the_plan_is_never_renewed(monkeypatch):
    monkeypatch.setattr(agreement, "MAX_UNCOMPARED_CALLS", 4)

    def rank(group):
        with pytest.raises(ValueError, match="ranks ran different passes"):
            skip_a_backward_pass(group, fm.masks.causal_document([4, 4]), 4, new_plan=False)

    FakeProcessGroup(2).run(rank)


@pytest.mark.parametrize("options", [{"algorithm": "ring"}, {"algorithm": "ulysses"}])
def test_key_gradients_are_summed_in_float32(options):
    """Every query sees only key 0. The ranks' gradients for its value are 256, 1, 1 and -256; bfloat16 loses the 1s."""
    mask = fm.FlashMask.from_dense(np.tile(np.arange(4) == 0, (4, 1)))

    def rank(group):
        cp = ContextParallel(group, placement="contiguous", **options)
        query, key, value = (leaf(np.ones((1, 1, heads, 1)), "bfloat16") for heads in (4, 1, 1))
        grad_out = np.diag([256, 1, 1, -256])[cp.rank].reshape(1, 1, 4, 1)
        cp.attention(query, key, value, cp.plan(mask)).backward(leaf(grad_out, "bfloat16"))
        return numbers(value.grad).item()

    assert FakeProcessGroup(4).run(rank) == [2, 0, 0, 0]


def test_labels_are_shifted_before_they_are_sharded():
    ids = [list(range(1, 9))]
    labels = fm.prepare_flashmask_inputs(ids, labels=ids)["shift_labels"]

    def rank(group):
        cp = ContextParallel(group, placement="contiguous")
        return cp.shard(labels, cp.plan(fm.masks.causal(8))).tolist()

    assert FakeProcessGroup(2).run(rank) == [[[2, 3, 4, 5]], [[6, 7, 8, -100]]]


class MeteredProcessGroup(FakeProcessGroup):
    """Charges each rank with what Paddle allocates while it runs, sampled whenever it waits."""

    def __init__(self, size):
        super().__init__(size)
        self.held, self.peak, self._last = [0] * size, [0] * size, self._allocated()

    def _hand_over(self):
        before, self._last = self._last, self._allocated()
        self.held[self.running] += self._last - before
        self.peak[self.running] = max(self.peak[self.running], self.held[self.running])
        super()._hand_over()

    @staticmethod
    def _allocated():
        return core.host_memory_stat_current_value("Allocated", 0)


@slow
@pytest.mark.parametrize("algorithm", ["ring", "adaptive"])
def test_memory_falls_with_the_rank_count_on_one_long_document(algorithm):
    mask = fm.masks.causal(2048)

    def peak(size):
        def rank(group):
            cp = ContextParallel(group, algorithm)
            inputs = [leaf(np.ones((1, 2048 // size, 2, 64))) for _ in range(3)]
            cp.attention(*inputs, cp.plan(mask)).sum().backward()

        double = MeteredProcessGroup(size)
        double.run(rank)
        return max(double.peak)

    # Counted in a rank's own share of one tensor, the peak stops growing once the pipeline of steps is full.
    shares = {size: peak(size) / (2048 // size * 2 * 64 * 4) for size in (4, 8, 16, 32)}
    assert all(4 < count < 25 for count in shares.values()), shares
    assert shares[32] == pytest.approx(shares[16], rel=0.01)


@pytest.mark.parametrize("algorithm", ["ring", "adaptive", "allgather"])
def test_a_backward_pass_leaves_nothing_for_the_cycle_collector(algorithm):
    def rank(group):
        cp, inputs = ContextParallel(group, algorithm), [leaf(np.ones((1, 8, 2, 4))) for _ in range(3)]
        cp.attention(*inputs, cp.plan(fm.masks.causal(16))).sum().backward()

    gc.collect()
    gc.disable()
    try:
        FakeProcessGroup(2).run(rank)
        assert not [thing for thing in gc.get_objects() if type(thing) is KVGradReducer]
    finally:
        gc.enable()


@pytest.mark.parametrize("algorithm", ["ring", "ulysses"])
@pytest.mark.parametrize(("terms", "dtype"), [({"sink": np.ones(4)}, "float32"), ({}, "bfloat16")])
def test_backward_reads_the_float32_output_when_there_is_a_sink(monkeypatch, terms, dtype, algorithm):
    backward, dtypes = portable.backward, set()

    def watched(query, key, value, out, *others, **options):
        dtypes.add(out.dtype)
        return backward(query, key, value, out, *others, **options)

    monkeypatch.setattr(portable, "backward", watched)
    run_case(2, Case(fm.masks.causal(12), dtype="bfloat16", terms=terms), {"algorithm": algorithm}, backend="portable")
    assert dtypes == {getattr(paddle, dtype)}


@pytest.mark.parametrize("algorithm", ["ring", "ulysses"])
@pytest.mark.parametrize(
    "terms",
    [{"dropout": 0.1}, {"bias": np.ones((4, 1, 1))}, {"bias": np.ones((400, 1)), "sink": np.ones(4)}],
    ids="+".join,
)
def test_half_precision_gradients_do_not_sum_the_rounding_of_the_output(terms, algorithm):
    first_keys = 1 if "dropout" in terms else 5
    mask = fm.FlashMask(np.where(np.arange(400) < first_keys, 400, 0)[None], causal=True)
    case = Case(mask, value_dim=64, dtype="bfloat16", terms=terms | {"fixed_seed_offset": (1, 2)})
    run_case(2, case, {"algorithm": algorithm})


@slow
@pytest.mark.parametrize(("algorithm", "bias_keys"), [("ring", 4), ("ulysses", 4), ("ring", 1)])
def test_a_broadcast_bias_keeps_its_accuracy_over_a_million_rows(algorithm, bias_keys):
    """Every row sees only the first four keys, so the reference needs no others."""
    tokens = 16384
    rng = np.random.default_rng(0)
    query, key, value, grad_out = rng.standard_normal((4, 4, tokens, 16, 2), np.float32)
    bias = rng.standard_normal((1, 1, 1, tokens if bias_keys > 1 else 1), np.float32)
    sink = rng.standard_normal(16, np.float32)
    mask = fm.FlashMask(np.where(np.arange(tokens) < 4, tokens, 0)[None], causal=True)
    visible = np.tri(tokens, 4, dtype=bool)
    expected = reference.attention(
        query, key[:, :4], value[:, :4], grad_out=grad_out, visible=visible, bias=bias[..., :4], sink=sink
    )

    def rank(group):
        cp = ContextParallel(group, algorithm)
        plan = cp.plan(mask)
        shards = [leaf(cp.shard(array, plan)) for array in (query, key, value)]
        learned = {"bias": leaf(bias), "sink": leaf(sink)}
        cp.attention(*shards, plan, **learned).backward(leaf(cp.shard(grad_out, plan), grad=False))
        return {name: numbers(tensor.grad) for name, tensor in learned.items()}

    first, second = FakeProcessGroup(2).run(rank)
    reference.assert_close((first["bias"] + second["bias"])[..., :4], expected.grads["bias"], "float32", "bias")
    reference.assert_close(first["sink"] + second["sink"], expected.grads["sink"], "float32", "sink")


def test_a_used_plan_that_version_0_1_0_stored_keeps_the_placement_of_its_like():
    """The file holds ``make_plan(mask.with_window(2), 3, "ring", like=make_plan(mask, 3))``, pickled after a pass."""
    mask = fm.masks.causal_document([14, 3, 7])
    stored = pickle.loads((ROOT / "tests" / "stored" / "0.1.0" / "like-plan.pickle").read_bytes())
    made_today = make_plan(mask.with_window(2), 3, "ring", like=make_plan(mask, 3))
    case = Case(made_today.mask)

    # Ranks compare their plans, so this also shows that all three are the same.
    plans = [stored, pickle.loads(pickle.dumps(stored)), made_today]
    FakeProcessGroup(3).run(lambda group: check(ContextParallel(group, "ring"), case, plans[group.rank]))
