"""Differentiable row selection and its inverse, in every dtype and on every device."""

from typing import Any

import paddle

from ._core.checks import MAX_ROWS, check_int, integer_list
from ._core.host_memory import require_tensor
from ._core.pylayer_guards import guarded
from ._core.rows import RowIndex

__all__ = ["IndexFirstAxis", "IndexPutFirstAxis", "index_first_axis", "index_put_first_axis"]


@guarded
class IndexFirstAxis(paddle.autograd.PyLayer):
    """The PyLayer behind `index_first_axis`."""

    @staticmethod
    def forward(ctx: Any, input: paddle.Tensor, indices: Any) -> paddle.Tensor:
        require_tensor("input", input, min_axes=1)
        ctx.count = input.shape[0]
        rows = _remember_rows(ctx, indices, ctx.count)
        return rows.take_copy(input)

    @staticmethod
    def backward(ctx: Any, grad_output: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        return ctx.rows.spread_sum(grad_output), *ctx.other_gradients


@guarded
class IndexPutFirstAxis(paddle.autograd.PyLayer):
    """The PyLayer behind `index_put_first_axis`."""

    @staticmethod
    def forward(ctx: Any, values: paddle.Tensor, indices: Any, first_axis_dim: int) -> paddle.Tensor:
        require_tensor("values", values, min_axes=1)
        count = check_int("first_axis_dim", first_axis_dim, maximum=MAX_ROWS)
        rows = _remember_rows(ctx, indices, count)
        if isinstance(first_axis_dim, paddle.Tensor):
            ctx.other_gradients += (None,)
        if len(rows) != values.shape[0]:
            raise ValueError(f"indices must have one entry for each of the {values.shape[0]} values, got {len(rows)}")
        if (repeat := rows.first_repeat) is not None:
            raise ValueError(f"indices must be distinct, as a row can hold only one value, but {repeat} is repeated")
        return rows.spread_copy(values)

    @staticmethod
    def backward(ctx: Any, grad_output: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        return ctx.rows.take_copy(grad_output), *ctx.other_gradients


def index_first_axis(input: paddle.Tensor, indices: Any) -> paddle.Tensor:
    """Select rows. A repeated index sums its gradients.

    Args:
        input: ``[rows, ...]``, any dtype.
        indices: integers ``[count]`` in ``0..rows - 1``; a tensor, an array or a list.

    Returns:
        ``[count, ...]``, equal to ``input[indices]``.
    """
    return IndexFirstAxis.apply(input, indices)


def index_put_first_axis(values: paddle.Tensor, indices: Any, first_axis_dim: int) -> paddle.Tensor:
    """Place rows among zeros.

    Args:
        values: ``[count, ...]``, any dtype.
        indices: distinct integers ``[count]`` in ``0..first_axis_dim - 1``; a tensor, an array or a list.
        first_axis_dim: the number of rows in the result.

    Returns:
        ``[first_axis_dim, ...]``, with ``values[i]`` at row ``indices[i]``.
    """
    return IndexPutFirstAxis.apply(values, indices, first_axis_dim)


def _remember_rows(ctx: Any, indices: Any, count: int) -> RowIndex:
    """Check the indices, and keep a copy that later changes to the caller's tensor cannot reach."""
    ctx.rows = RowIndex(integer_list("indices", indices, maximum=count - 1), count)
    # Paddle wants one gradient from `backward` for each argument that was a tensor.
    ctx.other_gradients = (None,) if isinstance(indices, paddle.Tensor) else ()
    return ctx.rows
