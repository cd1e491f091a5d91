"""Preparing one dense-mask call on the device."""

from typing import NamedTuple

import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.slices import pad
from ..._core.tensors import keep_where, masked_fill
from ..merge import LOWEST
from . import movement
from .folded import BackwardLse, FoldedAttention
from .movement import Tokens
from .operator import HUGE_LSE, LARGEST_BIAS, Inputs, OperatorArguments, Statistics
from .planning import DenseCall, SparseMode
from .strips import Strips
from .views import View

_MINUS_INFINITY = float("-inf")


class DenseInputs(NamedTuple):
    """What all the dense calls of a pass read, besides the query.

    The operator multiplies a hidden key and its value by 0, which would spread a NaN to rows that can't see it.
    """

    key: Tensor
    value: Tensor
    """These two are folded, and end in a spare token of zeros. A strip reads it for each key that it doesn't see."""
    poison: Tensor | None
    """With a bias: float32 ``[tokens, kv heads]``, NaN where a token isn't finite, and otherwise 0.

    Such a token is zeros in ``key`` and ``value``. Added to the bias, this brings the NaN back to the rows that see it.
    """
    alibi_origins: Tensor | None
    """int32 ``[query tokens, heads]``, if some rows are distant (see `distant_rows`)."""

    @classmethod
    def of(cls, attention: FoldedAttention, alibi_origins: Tensor | None) -> "DenseInputs":
        """Return a pass's inputs. ``alibi_origins`` are ``[batch, heads, queries]``."""
        key = attention.key
        value = attention.value
        poison = None
        if attention.params.bias is not None:
            poison = _nan_unless_finite(key) + _nan_unless_finite(value)
            is_finite = paddle.equal(poison, poison).reshape([*poison.shape, 1])
            key = keep_where(key.astype("float32"), is_finite, 0).astype(key.dtype)
            value = keep_where(value.astype("float32"), is_finite, 0).astype(value.dtype)
        size = key.shape[0] + 1
        return cls(
            key=pad(key, axis=0, size=size),
            value=pad(value, axis=0, size=size),
            poison=poison,
            alibi_origins=None if alibi_origins is None else attention.folding.fold_lse(alibi_origins),
        )


def _nan_unless_finite(tokens: Tensor) -> Tensor:
    """Return ``[tokens, heads]``: 0 where a head's numbers are all finite, or NaN. `isfinite` compiles on an NPU."""
    tokens = tokens.astype("float32")
    return (tokens - tokens).sum(axis=-1)


class DenseLaunch:
    """Where a dense call's tokens come from and its results go, and the arguments for its mask and bias.

    Attributes:
        real_rows: The query tokens of the strips, which is where the output and the query's gradient go.
        columns: The key tokens of the strips, which is where their gradients go.
        inputs, arguments: What the operator takes.
    """

    may_see_nothing = True

    def __init__(self, call: DenseCall, number: int, attention: FoldedAttention, shared: DenseInputs) -> None:
        self._num_strips = call.sequences
        self._heads = attention.query.shape[1]
        num_queries, num_keys = attention.params.mask.shape[2:]
        strips = Strips(call, number, attention.plan, attention.tables)
        self.real_rows = Tokens(View.of((strips.plane_origins(num_queries) + strips.rows).reshape([-1])))
        column_tokens = (strips.plane_origins(num_keys) + strips.columns).reshape([-1])
        self.columns = Tokens(View.of(column_tokens))

        # These two are [strips, heads or 1, height].
        self._sees_nothing: Tensor
        self._bias_shift: Tensor | None = None
        hidden = strips.hidden()
        is_unseen = hidden.all(axis=2).reshape([-1])
        if attention.params.bias is None and attention.slopes is None:
            self._sees_nothing = hidden.all(axis=-1)
            arguments = OperatorArguments(mode=SparseMode.DENSE, mask=hidden)
        else:
            arguments = self._arguments_with_bias(strips, hidden, attention, shared)
        del hidden
        self.arguments = attention.with_scale_and_dropout(arguments, number)

        spare_token = shared.key.shape[0] - 1
        sources = masked_fill(column_tokens, is_unseen, spare_token)
        self.inputs = Inputs(
            query=self.take_rows(attention.query),
            key=self._by_strip(movement.gather(shared.key, sources)),
            value=self._by_strip(movement.gather(shared.value, sources)),
        )

    def _arguments_with_bias(
        self, strips: Strips, hidden: Tensor, attention: FoldedAttention, shared: DenseInputs
    ) -> OperatorArguments:
        """Return the mask and the bias, which is the caller's bias plus ALiBi. One of the two may be absent."""
        params = attention.params
        bias = None if params.bias is None else strips.cut_bias(params.bias, self._heads)
        if attention.slopes is not None:
            origins = None
            if shared.alibi_origins is not None:
                origins = self._by_head(shared.alibi_origins).reshape([self._num_strips, self._heads, -1, 1])
            alibi = strips.alibi(attention.slopes, sqrt=params.alibi_sqrt, origins=origins)
            bias = alibi if bias is None else bias + alibi
            del alibi
        bias = masked_fill(bias, hidden, _MINUS_INFINITY)
        if params.bias is not None:
            # The operator adds a bias, which a large enough score outweighs. It overwrites a score that its mask hides.
            hidden = bias < LOWEST
        bias = self._shift_rows(bias)
        # The operator scales the bias along with the scores.
        bias = bias * full([1], 1 / params.scale, paddle.float32, bias.place)
        largest = LARGEST_BIAS[attention.query.dtype]
        bias = bias.clip(-largest, largest)
        if shared.poison is not None:
            bias = self._add_to_columns(bias, shared.poison)
        return OperatorArguments(mode=SparseMode.DENSE, mask=hidden, bias=bias.astype(attention.query.dtype))

    def _shift_rows(self, bias: Tensor) -> Tensor:
        """Subtract each row's largest bias from the row. Remember that shift for the LSE, and which rows see nothing.

        Only the differences within a row matter to its weights. In half precision, a bias far from 0 would lose them.
        """
        row_max = bias.max(axis=-1)
        self._sees_nothing = row_max < LOWEST
        self._bias_shift = row_max.clip(min=LOWEST)
        return bias - self._bias_shift.reshape([*row_max.shape, 1])

    def _add_to_columns(self, bias: Tensor, per_key: Tensor) -> Tensor:
        """Add ``[key tokens, kv heads]`` numbers to the columns of a ``[strips, heads, height, width]`` bias."""
        by_kv_head = movement.as_tensor(self._by_strip(self.columns.take(per_key)).transpose([0, 2, 1]))
        num_strips, kv_heads, width = by_kv_head.shape
        total = bias.reshape([num_strips, kv_heads, -1, width]) + by_kv_head.reshape([num_strips, kv_heads, 1, width])
        return total.reshape(bias.shape)

    def _by_strip(self, tokens: Tensor | View) -> View:
        """Return the call's ``[tokens, ...]`` as the batch that the operator takes, ``[strips, length, ...]``."""
        return View.of(tokens).split_first_axis([self._num_strips, tokens.shape[0] // self._num_strips])

    def _by_head(self, per_token: Tensor) -> Tensor:
        """Return the call's rows of ``[tokens, heads]`` as ``[strips, heads, height]``."""
        return movement.as_tensor(self.take_rows(per_token).transpose([0, 2, 1]))

    def take_rows(self, tensor: Tensor) -> View:
        """Return the call's rows of a folded tensor, as the operator takes them."""
        return self._by_strip(self.real_rows.take(tensor))

    def without_padding(self, rows: Tensor) -> Tensor:
        """Return the operator's output, or its gradient of the query, as ``[rows, heads, dim]``. No row is padding."""
        return rows.reshape([-1, *rows.shape[2:]])

    def read_results(self, out: Tensor, statistics: Statistics) -> tuple[Tensor, Tensor]:
        """Return the output as ``[rows, heads, dim]``, and the LSE as ``[rows, heads]``.

        A row that sees nothing in this call gets an output of 0 and an LSE of ``-inf``.
        """
        lse = movement.copy(statistics.lse()).reshape([self._num_strips, self._heads, -1])
        if self._bias_shift is not None:
            lse = lse + self._bias_shift
        lse = masked_fill(lse, self._sees_nothing, _MINUS_INFINITY)
        lse = movement.as_tensor(View.of(lse).transpose([0, 2, 1])).reshape([-1, self._heads])
        out = self.without_padding(out.astype("float32"))
        return masked_fill(out, (lse < LOWEST).reshape([-1, self._heads, 1]), 0), lse

    def statistics_for_backward(self, lse: BackwardLse) -> Statistics:
        """Return the call's share of the LSE, shifted as its bias is. A row that sees nothing gets no gradient."""
        own_lse = self._by_head(lse.by_token)
        if self._bias_shift is not None:
            own_lse = (own_lse - self._bias_shift).clip(max=HUGE_LSE)
        return Statistics.from_lse(View.of(masked_fill(own_lse, self._sees_nothing, HUGE_LSE)))
