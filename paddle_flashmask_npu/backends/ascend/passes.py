"""Running a plan, forward and backward."""

import hashlib
import struct

import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.tensors import without_autocast
from ..contract import AttentionParams, Gradients
from ..dropout import Dropout
from ..merge import LOWEST, merge
from . import aclnn, operator
from .dense import UNREACHABLE, DenseStep
from .packed import PackedStep
from .planning import PackedCall, Plan, Terms, plan_for
from .tokens import Folding, spread, take, where
from .totals import Banding, Bandings, Reach, Total, alone

_NOTHING = float("-inf")

Step = PackedStep | DenseStep


def plan_of(query: Tensor, params: AttentionParams) -> Plan:
    has_alibi = params.alibi_slopes is not None
    own_alibi = has_alibi and params.bias is None and aclnn.has(*operator.PACKED_WITH_ALIBI)
    bias = params.bias is not None or (has_alibi and not own_alibi)
    terms = Terms(query.shape[0], query.shape[2], own_alibi, bias, params.dropout is not None)
    return plan_for(params.mask, params.positions, terms, params.block_mask)


@without_autocast
def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    run = _Run(query, key, value, params)
    shape, calls = run.query.shape, run.plan.calls
    if len(calls) == 1 and isinstance(calls[0], PackedCall) and calls[0].rows_are_consecutive:
        rows, out, lse = run.forward(0)
        out, lse = alone(out, rows, shape[0]), alone(lse, rows, shape[0], _NOTHING)
    else:
        out, lse = _merged_calls(run)
    out = run.folding.unfolded_rows(out.astype("float32" if float32_out else query.dtype), value.shape[3])
    return out, run.folding.unfolded_lse(lse)


def _merged_calls(run: "_Run") -> tuple[Tensor, Tensor]:
    """The float32 output and the LSE."""
    (_, heads, dim), place = run.query.shape, run.query.place
    outs, lses = Total(run.bandings.rows, [heads, dim], 0, place), Total(run.bandings.rows, [heads], _NOTHING, place)
    for number in range(len(run.plan.calls)):
        reach, part, part_lse = run.forward(number)
        part, out, lse = part.astype("float32"), outs.reached(reach), lses.reached(reach)
        if number:
            part, part_lse = _merged(take(out, reach.at), take(lse, reach.at), part, part_lse)
        outs.put(reach, out, part)
        lses.put(reach, lse, part_lse)
    return outs.whole(), lses.whole()


def _merged(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """With each token as a batch row of its own, nothing needs transposing."""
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
    run = _Run(query, key, value, params)
    folding = run.folding
    lse = folding.lse(lse)
    lse = spread(where(lse < LOWEST, UNREACHABLE, lse), slice(0, lse.shape[0]), lse.shape[0] + 1, UNREACHABLE)
    out, grad_out = folding.rows(out.astype(query.dtype)), folding.rows(grad_out)  # The operator takes one dtype.
    if len(run.plan.calls) == 1:
        grads = zip(run.backward(0, out, lse, grad_out), (run.query, run.key, run.value), strict=True)
        totals = [alone(grad, reach, x.shape[0]) for (reach, grad), x in grads]
    else:
        totals = _summed_gradients(run, out, lse, grad_out)
    dtype = "float32" if float32_out else query.dtype
    return Gradients(
        folding.unfolded_rows(totals[0], query.shape[3]).astype(dtype),
        folding.unfolded_columns(totals[1], key.shape[3]).astype(dtype),
        folding.unfolded_columns(totals[2], value.shape[3]).astype(dtype),
    )


def _summed_gradients(run: "_Run", out: Tensor, lse: Tensor, grad_out: Tensor) -> list[Tensor]:
    (rows, columns), place = run.bandings, run.query.place
    inputs = (rows, run.query), (columns, run.key), (columns, run.value)
    totals = [Total(banding, x.shape[1:], 0, place) for banding, x in inputs]
    for number in range(len(run.plan.calls)):
        for total, (reach, grad) in zip(totals, run.backward(number, out, lse, grad_out), strict=True):
            total.add(reach, grad.astype("float32"))
    return [total.whole() for total in totals]


class _Run:
    """One pass's folded inputs. Each call's scratch is freed when the method that launches it returns."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> None:
        self.plan, self._params = plan_of(query, params), params
        self.folding = folding = Folding(self.plan, query, key, value)
        self.query, self.key, self.value = folding.rows(query), folding.columns(key), folding.columns(value)
        self._key_poison = None
        if params.bias is not None:
            self.key, self.value, self._key_poison = _finite_keys(self.key, self.value)
        self.bandings = Bandings(*(Banding.for_calls(x.shape[0], len(self.plan.calls)) for x in (self.query, self.key)))
        self._slopes = slopes = params.alibi_slopes
        if slopes is not None and slopes.shape[0] == self.plan.groups == 1:
            self._slopes = slopes.reshape([-1])
        elif slopes is not None:
            self._slopes = slopes.expand([query.shape[0], query.shape[2]]).reshape([-1, self.query.shape[1]])

    def forward(self, number: int) -> tuple[Reach, Tensor, Tensor]:
        """Where a call's rows go, their output and their LSE."""
        step, inputs, arguments = self._prepared(number)
        return step.row_reach, *step.results(*operator.forward(*inputs, arguments))

    def backward(self, number: int, out: Tensor, lse: Tensor, grad_out: Tensor) -> list[tuple[Reach, Tensor]]:
        """A call's three gradients, each with where it goes. A padding row's is 0."""
        step, inputs, arguments = self._prepared(number)
        out, grad_out = (step.shaped(take(x, step.rows)) for x in (out, grad_out))
        grads = operator.backward(*inputs, out, step.operator_lse(take(lse, step.targets)), grad_out, arguments)
        reaches = step.row_reach, step.column_reach, step.column_reach
        return [(reach, grad.reshape([-1, *grad.shape[-2:]])) for reach, grad in zip(reaches, grads, strict=True)]

    def _prepared(self, number: int) -> tuple[Step, tuple[Tensor, Tensor, Tensor], operator.Arguments]:
        call, params = self.plan.calls[number], self._params
        step: Step
        if isinstance(call, PackedCall):
            step = PackedStep(call, params, self._slopes, self.query, self.bandings)
        else:
            step = DenseStep(call, self.plan, params, self._slopes, self.query, self.bandings, self._key_poison)
        arguments = step.arguments._replace(scale=params.scale)
        if params.dropout is not None:
            probability, cells = params.dropout.probability, call.cells * self.query.shape[1]
            stream = _stream_of(params.dropout, params, number)
            kept = operator.dropout_mask(cells, probability, *stream, self.query.place)
            arguments = arguments._replace(keep=1 - probability, kept=kept)
        key, value = (step.shaped(take(x, step.columns)) for x in (self.key, self.value))
        return step, (step.shaped(take(self.query, step.rows)), key, value), arguments


def _finite_keys(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the keys and values with zeros for each token that holds an inf or a NaN, and those tokens' poison.

    The operator multiplies a hidden key and its value by 0, which would spread a NaN to rows that can't see it. The
    poison, float32 ``[tokens, kv heads]``, is NaN for such a token and 0 for any other. Added to the bias, it brings
    the NaN back to just the rows that see the token.
    """
    dtype = key.dtype
    key = key.astype("float32")  # An NPU has no `isfinite` for bfloat16.
    value = value.astype("float32")
    broken = ~(key.isfinite().all(axis=-1) & value.isfinite().all(axis=-1))
    poison = where(broken, float("nan"), full(broken.shape, 0, paddle.float32, key.place))
    broken = broken.unsqueeze(-1)
    return where(broken, 0, key).astype(dtype), where(broken, 0, value).astype(dtype), poison


def _stream_of(dropout: Dropout, params: AttentionParams, number: int) -> tuple[int, int]:
    """The seed and offset of one call's dropout. No other call, rank or group of heads has the same."""
    positions = params.positions
    tokens = positions.derived(
        "digest", lambda: hashlib.blake2s(positions.rows.tobytes() + b"by" + positions.columns.tobytes()).digest()
    )
    call = struct.pack("<IIqq", *dropout.keys, params.first_head, number)
    seed, offset = struct.unpack("<II", hashlib.blake2s(tokens + call, digest_size=8).digest())
    # Some releases read the seed as an int32. The generator counts its offset in fours.
    return seed >> 1, (offset >> 3) * 4
