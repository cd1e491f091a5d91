"""Results that several calls contribute to. Each call changes only its own tokens, in place."""

import paddle
from paddle import Tensor

from ..._core.paddle_compat import DType, empty, full
from ..._core.tensors import masked_fill
from ..merge import LOWEST
from . import movement
from .movement import Tokens
from .planning import Uses
from .views import View

_MINUS_INFINITY = float("-inf")


class Accumulator:
    """A ``[tokens, ...]`` result. It holds ``initial`` for the tokens that no call has written."""

    def __init__(self, like: Tensor, shape: list[int], dtype: DType, uses: Uses, initial: float = 0) -> None:
        self._place = like.place
        self._shape = shape
        self._dtype = dtype
        self._is_written_once = uses.every_token and uses.most == 1
        self._is_shared = uses.most > 1
        self._initial = initial
        self._total: Tensor | None = None

    @property
    def is_untouched(self) -> bool:
        return self._total is None

    @property
    def total(self) -> Tensor:
        """The result so far."""
        if self._total is None:
            if self._is_written_once:
                self._total = empty(self._shape, self._dtype, self._place)
            else:
                self._total = full(self._shape, self._initial, self._dtype, self._place)
        return self._total

    def overwrite(self, tokens: Tokens, part: Tensor) -> None:
        """Set these tokens to ``part``, which becomes the result itself if it is all of it."""
        if tokens.are_all_of(self._shape[0]):
            self._total = part.astype(self._dtype)
        else:
            tokens.overwrite(self.total, part.astype(self._dtype))

    def add(self, tokens: Tokens, part: Tensor) -> None:
        """Add ``part`` to these tokens, which may repeat. The initial value must be 0."""
        if not self._is_shared or (self.is_untouched and tokens.are_all_of(self._shape[0])):
            self.overwrite(tokens, part)
        else:
            tokens.add(self.total, part.astype(self._dtype))


class OutputAccumulator:
    """The ``[tokens, heads, dim]`` output and the ``[tokens, heads]`` LSE over the keys of all calls so far."""

    def __init__(self, query: Tensor, value_dim: int, uses: Uses) -> None:
        """``query`` is folded. The output is float32 if a row is in several calls, and otherwise has its dtype."""
        tokens, heads, _ = query.shape
        self._is_shared = uses.most > 1
        dtype = paddle.float32 if self._is_shared else query.dtype
        self.out = Accumulator(query, [tokens, heads, value_dim], dtype, uses)
        self.lse = Accumulator(query, [tokens, heads], paddle.float32, uses, initial=_MINUS_INFINITY)

    def merge(self, rows: Tokens, out: Tensor, lse: Tensor, *, may_see_nothing: bool) -> None:
        """Merge in one call's results. ``may_see_nothing`` says whether its LSE can be ``-inf``.

        The new output's share is ``sigmoid(lse - earlier lse)``. An earlier output of 2 with an LSE of ``log(1)``, and
        a new one of 6 with ``log(3)``, give a share of 3/4, and so an output of 5 with an LSE of ``log(4)``.
        """
        if self._is_shared and not self.out.is_untouched:
            earlier_lse = movement.as_tensor(rows.take(self.lse.total))
            log_ratio = lse - earlier_lse
            if may_see_nothing:  # Where both are -inf, their difference is NaN.
                log_ratio = masked_fill(log_ratio, lse < LOWEST, _MINUS_INFINITY)
            share = View.of(paddle.nn.functional.sigmoid(log_ratio)).reshape([*lse.shape, 1])
            out = movement.blend(rows.take(self.out.total), out.astype("float32"), share)
            # The larger LSE, less the log of its share.
            lse = paddle.maximum(lse, earlier_lse) - paddle.nn.functional.log_sigmoid(log_ratio.abs())
        self.out.overwrite(rows, out)
        self.lse.overwrite(rows, lse)
