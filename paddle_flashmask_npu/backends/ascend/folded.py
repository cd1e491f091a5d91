"""One pass's inputs in a plan's layout, and the operator's arguments that all kinds of call share."""

import hashlib
import struct
from functools import cached_property

import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.slices import pad
from ..contract import AttentionParams
from ..dropout import Dropout
from . import movement, operator
from .folding import Folding
from .operator import Alibi, OperatorArguments, SequenceEnds
from .planning import CallPlan, PackedCall, SparseMode
from .tables import Tables, has_statistics_by_token, tables_of

_NEARLY_ONE = 1 - 2.0**-24
"""The largest float32 below 1. As the probability of keeping a weight, it turns dropout on and scales nothing."""


class FoldedAttention:
    """What the launches of one forward or backward pass read.

    Attributes:
        query, key, value: ``[tokens of all planes, heads of one plane, dim]``.
        slopes: ``[planes, heads of one plane]``, or ``[heads]`` for all planes, or None.
    """

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, plan: CallPlan, *, is_backward: bool
    ) -> None:
        self.params = params
        self.plan = plan
        self.place = query.place
        self.is_backward = is_backward
        self.folding = Folding(plan, key, value)
        self.query = self.folding.fold_rows(query)
        self.key = self.folding.fold_columns(key)
        self.value = self.folding.fold_columns(value)
        self.slopes = None if params.alibi_slopes is None else self.folding.fold_slopes(params.alibi_slopes)

    @cached_property
    def tables(self) -> Tables:
        """The plan's tables. Some passes need none, and so upload nothing."""
        return tables_of(self.plan, self.place)

    def packed_arguments(self, call: PackedCall, number: int) -> OperatorArguments:
        """Return the operator's arguments for a variable-length call, given its number in the plan."""
        mode = call.mode if self.is_backward else call.forward_mode
        mask = None
        if mode is SparseMode.PREFIX:
            mask = operator.prefix_mask(self.place)
        elif mode is not SparseMode.FULL:
            mask = operator.triangle_mask(self.place)

        alibi = None
        if (slopes := self.slopes) is not None:
            if slopes.ndim == 2:
                slopes = movement.gather(slopes, self.tables.view("planes", number))
            alibi = Alibi(slopes=slopes, offset=call.alibi_offset, sqrt=self.params.alibi_sqrt)

        ends = SequenceEnds(queries=call.pieces.height.cumsum().tolist(), keys=call.pieces.width.cumsum().tolist())
        arguments = OperatorArguments(
            mode=mode,
            mask=mask,
            window=call.window if mode is SparseMode.BAND else None,
            sequence_ends=ends,
            prefixes=call.prefixes if mode is SparseMode.PREFIX else None,
            alibi=alibi,
            statistics_by_token=has_statistics_by_token(self.plan),
        )
        return self.with_scale_and_dropout(arguments, number)

    def with_scale_and_dropout(self, arguments: OperatorArguments, number: int) -> OperatorArguments:
        """Complete a call's arguments. Backward draws the same dropout mask again, so that none needs keeping.

        Forward only drops weights, and `with_dropout_factor` scales up the rest.
        """
        arguments = arguments._replace(scale=self.params.scale)
        dropout = self.params.dropout
        if dropout is None:
            return arguments
        num_scores = self.plan.calls[number].area * self.query.shape[1]
        seed, offset = _dropout_seed(dropout, self.params, number)
        bits = operator.dropout_mask(num_scores, dropout.probability, seed, offset, self.place)
        keep_probability = 1 - dropout.probability if self.is_backward else _NEARLY_ONE
        return arguments._replace(keep_probability=keep_probability, dropout_mask=bits)

    def with_dropout_factor(self, out: Tensor) -> Tensor:
        """Return the output scaled up for the weights that dropout took, in float32, or as it is without dropout.

        The operator would round after scaling. Then a row with one key would not get that key's exact value, and the
        key's gradient would add up the errors of all such rows.
        """
        dropout = self.params.dropout
        if dropout is None:
            return out
        return out.astype("float32") * full([1], 1 / (1 - dropout.probability), paddle.float32, self.place)


class BackwardLse:
    """The caller's ``[batch, heads, queries]`` LSE in the layouts that backward launches read, each made if needed."""

    def __init__(self, lse: Tensor, attention: FoldedAttention) -> None:
        self._lse = lse
        self._attention = attention

    @cached_property
    def by_token(self) -> Tensor:
        """``[tokens, heads of one plane]``"""
        return self._attention.folding.fold_lse(self._lse)

    @cached_property
    def flat(self) -> Tensor:
        """In the caller's order. If rows pad a sequence, a last entry follows that gives them no gradient."""
        flat = self._lse.reshape([-1])
        if not self._attention.plan.has_padding_rows:
            return flat
        return pad(flat, axis=0, size=flat.shape[0] + 1, value=operator.HUGE_LSE)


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
