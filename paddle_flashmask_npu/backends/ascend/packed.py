"""Preparing one variable-length call whose tokens are gathered, and whose results are merged with others."""

from paddle import Tensor

from . import movement
from .folded import BackwardLse, FoldedAttention
from .operator import Inputs, Statistics
from .planning import PackedCall
from .views import View


class PackedLaunch:
    """Where a variable-length call's tokens come from and its results go.

    Attributes:
        rows: The query tokens that the call reads. A row that pads a sequence repeats the sequence's last.
        real_rows: The same without the padding, which is where the output and the query's gradient go.
        columns: The key tokens that the call reads, which is where their gradients go.
        inputs, arguments: What the operator takes.
    """

    may_see_nothing = False

    def __init__(self, call: PackedCall, number: int, attention: FoldedAttention) -> None:
        self._tables = attention.tables
        self._number = number
        self._heads = attention.query.shape[1]
        self._has_padding = self._tables.has("real rows", number)
        self.rows = self._tables.tokens("rows", number)
        self.real_rows = self._tables.tokens("real rows", number) if self._has_padding else self.rows
        self.columns = self._tables.tokens("columns", number)
        self.arguments = attention.packed_arguments(call, number)
        self.inputs = Inputs(
            query=self.take_rows(attention.query),
            key=self.columns.take(attention.key),
            value=self.columns.take(attention.value),
        )

    def take_rows(self, tensor: Tensor) -> View:
        """Return the call's rows of a folded tensor, as the operator takes them."""
        return self.rows.take(tensor)

    def without_padding(self, rows: Tensor) -> Tensor:
        """Return the operator's output, or its gradient of the query, as ``[real rows, heads, dim]``."""
        if not self._has_padding:
            return rows
        return movement.gather(rows, self._tables.view("real rows in call", self._number))

    def read_results(self, out: Tensor, statistics: Statistics) -> tuple[Tensor, Tensor]:
        """Return the output as ``[real rows, heads, dim]``, and the LSE as ``[real rows, heads]``."""
        if self.arguments.statistics_by_token:
            lse = movement.copy(statistics.lse())
        else:
            lse = movement.gather(statistics.lse(), self._tables.view("statistics positions", self._number))
        return self.without_padding(out), lse.reshape([-1, self._heads])

    def statistics_for_backward(self, lse: BackwardLse) -> Statistics:
        """Return the call's share of the LSE, in the operator's order."""
        if self.arguments.statistics_by_token:
            return Statistics.from_lse(self.rows.take(lse.by_token))
        return Statistics.from_lse(self._tables.tokens("lse positions", self._number).take(lse.flat))
