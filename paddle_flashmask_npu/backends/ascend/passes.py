"""Running a plan's calls, forward and backward, and putting their results together."""

import hashlib
import struct
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.slices import narrow, pad
from ..._core.tensors import masked_fill, without_autocast
from ..contract import AttentionParams, Gradients
from ..dropout import Dropout
from ..merge import LOWEST, merge
from . import aclnn, operator
from .accumulators import Accumulator, Chunking, Chunkings, TouchedChunks
from .dense import DenseLaunch
from .folding import Folding
from .indices import spread_and_sum
from .operator import HUGE_LSE, OperatorArguments
from .packed import PackedLaunch
from .planning import CallPlan, PackedCall, PlanOptions, plan_for

_MINUS_INFINITY = float("-inf")


class _CallOutput(NamedTuple):
    """One call's ``[rows, heads, dim]`` output and ``[rows, heads]`` LSE, and where they go."""

    out: Tensor
    lse: Tensor
    target: TouchedChunks


class _CallGradient(NamedTuple):
    """One call's ``[tokens, heads, dim]`` share of a gradient, and where it goes."""

    grad: Tensor
    target: TouchedChunks


def plan_of(query: Tensor, params: AttentionParams) -> CallPlan:
    """Return the operator calls that compute this attention."""
    has_alibi = params.alibi_slopes is not None
    has_bias = params.bias is not None
    # One argument of the operator holds either the slopes or a bias.
    own_alibi = has_alibi and not has_bias and aclnn.has(*operator.PACKED_WITH_ALIBI)
    options = PlanOptions(
        batch=query.shape[0],
        heads=query.shape[2],
        alibi=own_alibi,
        bias=has_bias or (has_alibi and not own_alibi),
        dropout=params.dropout is not None,
    )
    return plan_for(params.mask, params.positions, options, params.block_mask)


@without_autocast
def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output, ``[batch, queries, heads, value dim]``, and the float32 LSE, ``[batch, heads, queries]``."""
    runner = _CallRunner(query, key, value, params)
    calls = runner.plan.calls
    if len(calls) == 1 and isinstance(calls[0], PackedCall) and calls[0].rows_are_consecutive:
        out, lse = _forward_single_call(runner, first_row=int(calls[0].pieces.top[0]))
    else:
        out, lse = _forward_and_merge(runner)
    out = out.astype("float32" if float32_out else query.dtype)
    return runner.folding.unfold_rows(out, value.shape[3]), runner.folding.unfold_lse(lse)


def _forward_single_call(runner: "_CallRunner", first_row: int) -> tuple[Tensor, Tensor]:
    """Launch a plan's only call, whose rows are consecutive. If they are all the rows, nothing is copied."""
    tokens = runner.query.shape[0]
    output = runner.forward(0)
    out = pad(output.out, axis=0, size=tokens, before=first_row)
    lse = pad(output.lse, axis=0, size=tokens, before=first_row, value=_MINUS_INFINITY)
    return out, lse


def _forward_and_merge(runner: "_CallRunner") -> tuple[Tensor, Tensor]:
    """Launch every call, and merge the results by their LSEs into a float32 output and one LSE."""
    _, heads, dim = runner.query.shape
    place = runner.query.place
    total_out = Accumulator(runner.chunkings.rows, [heads, dim], initial=0, place=place)
    total_lse = Accumulator(runner.chunkings.rows, [heads], initial=_MINUS_INFINITY, place=place)
    for call_number in range(len(runner.plan.calls)):
        out, lse, (chunks, index) = runner.forward(call_number)
        out = out.astype("float32")
        earlier_out = total_out.read(chunks)
        earlier_lse = total_lse.read(chunks)
        if call_number > 0:
            out, lse = _merge_tokens(index.take(earlier_out), index.take(earlier_lse), out, lse)
        total_out.write(chunks, index.overwrite(earlier_out, out))
        total_lse.write(chunks, index.overwrite(earlier_lse, lse))
    return total_out.result(), total_lse.result()


def _merge_tokens(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merge two ``[tokens, heads, dim]`` outputs by their ``[tokens, heads]`` LSEs."""
    # With each token as a batch row of its own, nothing needs transposing.
    out, lse = merge(out_a.unsqueeze(1), lse_a.unsqueeze(2), out_b.unsqueeze(1), lse_b.unsqueeze(2))
    return out.squeeze(1), lse.squeeze(2)


@without_autocast
def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    params: AttentionParams,
    *,
    float32_out: bool = False,
) -> Gradients:
    """Return the gradients of query, key and value. ``out`` and ``lse`` may come from a larger attention."""
    runner = _CallRunner(query, key, value, params)
    folding = runner.folding
    out = folding.fold_rows(out.astype(query.dtype))  # The operator takes one dtype.
    grad_out = folding.fold_rows(grad_out)
    # A huge LSE gives a row no gradient. Rows that see nothing get one, and so does a spare row for padding to read.
    lse = folding.fold_lse(lse)
    lse = masked_fill(lse, lse < LOWEST, HUGE_LSE)
    lse = pad(lse, axis=0, size=lse.shape[0] + 1, value=HUGE_LSE)

    launch_all = _backward_single_call if len(runner.plan.calls) == 1 else _backward_and_sum
    grad_query, grad_key, grad_value = launch_all(runner, out, lse, grad_out)
    dtype = "float32" if float32_out else query.dtype
    return Gradients(
        query=folding.unfold_rows(grad_query, query.shape[3]).astype(dtype),
        key=folding.unfold_columns(grad_key, key.shape[3]).astype(dtype),
        value=folding.unfold_columns(grad_value, value.shape[3]).astype(dtype),
    )


def _backward_single_call(runner: "_CallRunner", out: Tensor, lse: Tensor, grad_out: Tensor) -> list[Tensor]:
    """Return the three folded gradients of a plan's only call. If it reads each token once, nothing is copied."""
    inputs = (runner.query, runner.key, runner.value)
    grads = []
    for tensor, (grad, target) in zip(inputs, runner.backward(0, out, lse, grad_out), strict=True):
        # With one call there is one chunk, so the target's index covers all the tokens, and perhaps the spare one.
        with_spare = spread_and_sum(grad, target.tokens)
        grads.append(narrow(with_spare, axis=0, rows=slice(0, tensor.shape[0])))
    return grads


def _backward_and_sum(runner: "_CallRunner", out: Tensor, lse: Tensor, grad_out: Tensor) -> list[Tensor]:
    """Return the three folded gradients in float32, summed over all the calls."""
    place = runner.query.place
    totals = [
        Accumulator(runner.chunkings.rows, runner.query.shape[1:], initial=0, place=place),
        Accumulator(runner.chunkings.columns, runner.key.shape[1:], initial=0, place=place),
        Accumulator(runner.chunkings.columns, runner.value.shape[1:], initial=0, place=place),
    ]
    for call_number in range(len(runner.plan.calls)):
        for total, (grad, target) in zip(totals, runner.backward(call_number, out, lse, grad_out), strict=True):
            total.add(target, grad.astype("float32"))
    return [total.result() for total in totals]


class _CallRunner:
    """Launches the calls of one pass. Each call's scratch is freed when the method that launches it returns.

    Its ``query``, ``key`` and ``value`` are folded, as ``[tokens of all planes, heads of one plane, dim]``.
    """

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> None:
        self._params = params
        self.plan = plan_of(query, params)
        self.folding = Folding(self.plan, query, key, value)
        self.query = self.folding.fold_rows(query)
        self.key = self.folding.fold_columns(key)
        self.value = self.folding.fold_columns(value)
        self._slopes = None if params.alibi_slopes is None else self.folding.fold_slopes(params.alibi_slopes)
        self._key_poison = None
        if params.bias is not None:
            self.key, self.value, self._key_poison = _finite_keys(self.key, self.value)
        self.chunkings = Chunkings(
            rows=Chunking.for_calls(self.query.shape[0], len(self.plan.calls)),
            columns=Chunking.for_calls(self.key.shape[0], len(self.plan.calls)),
        )

    def forward(self, call_number: int) -> _CallOutput:
        """Launch one call of the plan."""
        launch = self._prepare(call_number)
        arguments = self._with_scale_and_dropout(launch.arguments, call_number)
        query, key, value = self._inputs(launch)
        out, lse = operator.forward(query, key, value, arguments)
        out, lse = launch.read_results(out, lse)
        return _CallOutput(out=out, lse=lse, target=launch.row_target)

    def backward(self, call_number: int, out: Tensor, lse: Tensor, grad_out: Tensor) -> list[_CallGradient]:
        """Launch one call's gradient. Return its shares of the query's, the key's and the value's gradients."""
        launch = self._prepare(call_number)
        arguments = self._with_scale_and_dropout(launch.arguments, call_number)
        query, key, value = self._inputs(launch)
        out = launch.to_operator_layout(launch.rows.take(out))
        grad_out = launch.to_operator_layout(launch.rows.take(grad_out))
        lse = launch.lse_for_backward(launch.lse_rows.take(lse))
        grads = operator.backward(query, key, value, out, lse, grad_out, arguments)
        targets = (launch.row_target, launch.column_target, launch.column_target)
        return [
            _CallGradient(grad=grad.reshape([-1, *grad.shape[-2:]]), target=target)
            for grad, target in zip(grads, targets, strict=True)
        ]

    def _prepare(self, call_number: int) -> PackedLaunch | DenseLaunch:
        """Return a call's token indices, mask and bias on the device."""
        call = self.plan.calls[call_number]
        if isinstance(call, PackedCall):
            return PackedLaunch(call, self._params, self.query, self._slopes, self.chunkings)
        return DenseLaunch(call, self.plan, self._params, self.query, self._slopes, self.chunkings, self._key_poison)

    def _inputs(self, launch: PackedLaunch | DenseLaunch) -> tuple[Tensor, Tensor, Tensor]:
        """Gather the query, key and value that a call reads."""
        query = launch.to_operator_layout(launch.rows.take(self.query))
        key = launch.to_operator_layout(launch.columns.take(self.key))
        value = launch.to_operator_layout(launch.columns.take(self.value))
        return query, key, value

    def _with_scale_and_dropout(self, arguments: OperatorArguments, call_number: int) -> OperatorArguments:
        """Complete a call's arguments. Backward draws the same dropout mask again, so that none needs keeping."""
        arguments = arguments._replace(scale=self._params.scale)
        dropout = self._params.dropout
        if dropout is None:
            return arguments
        num_scores = self.plan.calls[call_number].area * self.query.shape[1]
        seed, offset = _dropout_seed(dropout, self._params, call_number)
        bits = operator.dropout_mask(num_scores, dropout.probability, seed, offset, self.query.place)
        return arguments._replace(keep_probability=1 - dropout.probability, dropout_mask=bits)


def _finite_keys(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the keys and values with zeros for each token that holds an inf or a NaN, and those tokens' poison.

    The operator multiplies a hidden key and its value by 0, which would spread a NaN to rows that can't see it. The
    poison, float32 ``[tokens, kv heads]``, is NaN for such a token and 0 for any other. Added to the bias, it brings
    the NaN back to just the rows that see the token.
    """
    dtype = key.dtype
    key = key.astype("float32")  # An NPU has no `isfinite` for bfloat16.
    value = value.astype("float32")
    is_broken = ~(key.isfinite().all(axis=-1) & value.isfinite().all(axis=-1))
    poison = masked_fill(full(is_broken.shape, 0, paddle.float32, key.place), is_broken, float("nan"))
    is_broken = is_broken.unsqueeze(-1)
    key = masked_fill(key, is_broken, 0)
    value = masked_fill(value, is_broken, 0)
    return key.astype(dtype), value.astype(dtype), poison


def _dropout_seed(dropout: Dropout, params: AttentionParams, call_number: int) -> tuple[int, int]:
    """Return the seed and the offset of one call's dropout. No other call, rank or group of heads has the same."""
    positions = params.positions
    positions_digest = positions.derived(
        "digest", lambda: hashlib.blake2s(positions.rows.tobytes() + b"by" + positions.columns.tobytes()).digest()
    )
    call_identity = struct.pack("<IIqq", *dropout.keys, params.first_head, call_number)
    seed, offset = struct.unpack("<II", hashlib.blake2s(positions_digest + call_identity, digest_size=8).digest())
    # Some releases read the seed as an int32. The generator counts its offset in fours.
    return seed >> 1, (offset >> 3) * 4
