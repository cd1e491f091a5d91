"""Differentiable row selection and its inverse, in every dtype and on every device."""

import paddle
from numpy.typing import ArrayLike
from paddle.autograd import PyLayerContext

from ._core.checks import MAX_ROWS, check_int, integer_list
from ._core.host_memory import require_tensor
from ._core.pylayer_guards import guarded
from ._core.rows import RowIndex
from ._core.untraced import untraced

__all__ = ["IndexFirstAxis", "IndexPutFirstAxis", "index_first_axis", "index_put_first_axis"]


@guarded
class IndexFirstAxis(paddle.autograd.PyLayer):
    """The PyLayer that selects rows. ``IndexFirstAxis.apply(input, indices)`` is the same as `index_first_axis`.

    Args:
        input: A tensor of shape ``[rows, ...]``, in any dtype.
        indices: Integers ``[count]``, each in ``0..rows - 1``.

    Returns:
        ``apply`` returns a tensor of shape ``[count, ...]``, equal to ``input[indices]``.

    Example:
        >>> from paddle_flashmask_npu.pylayers import IndexFirstAxis
        >>> IndexFirstAxis.apply(paddle.to_tensor([10, 20, 30]), [2, 0]).tolist()
        [30, 10]
    """

    @staticmethod
    def forward(ctx: PyLayerContext, input: paddle.Tensor, indices: ArrayLike) -> paddle.Tensor:
        require_tensor("input", input, min_axes=1)
        ctx.rows = _copy_indices(indices, input.shape[0])
        ctx.index_gradients = _no_gradients(indices)
        return ctx.rows.take_copy(input)

    @staticmethod
    def backward(ctx: PyLayerContext, grad_output: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        return ctx.rows.spread_sum(grad_output), *ctx.index_gradients


@guarded
class IndexPutFirstAxis(paddle.autograd.PyLayer):
    """The PyLayer that puts rows among zeros. Its ``apply`` is the same as `index_put_first_axis`.

    Args:
        values: A tensor of shape ``[count, ...]``, in any dtype.
        indices: Distinct integers ``[count]``, each in ``0..first_axis_dim - 1``.
        first_axis_dim: The number of rows in the result.

    Returns:
        ``apply`` returns a tensor of shape ``[first_axis_dim, ...]``, with ``values[i]`` at row ``indices[i]``.

    Example:
        >>> from paddle_flashmask_npu.pylayers import IndexPutFirstAxis
        >>> IndexPutFirstAxis.apply(paddle.to_tensor([30, 10]), [2, 0], 3).tolist()
        [10, 0, 30]
    """

    @staticmethod
    def forward(ctx: PyLayerContext, values: paddle.Tensor, indices: ArrayLike, first_axis_dim: int) -> paddle.Tensor:
        require_tensor("values", values, min_axes=1)
        num_rows = check_int("first_axis_dim", first_axis_dim, maximum=MAX_ROWS)
        rows = _copy_indices(indices, num_rows)
        if len(rows) != values.shape[0]:
            raise ValueError(f"indices must have one entry for each of the {values.shape[0]} values, got {len(rows)}")
        if (repeat := rows.first_repeat) is not None:
            raise ValueError(f"indices must be distinct, as a row can hold only one value, but {repeat} is repeated")
        ctx.rows = rows
        ctx.index_gradients = _no_gradients(indices, first_axis_dim)
        return rows.spread_copy(values)

    @staticmethod
    def backward(ctx: PyLayerContext, grad_output: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        return ctx.rows.take_copy(grad_output), *ctx.index_gradients


@untraced
def index_first_axis(input: paddle.Tensor, indices: ArrayLike) -> paddle.Tensor:
    """Select rows of a tensor. A repeated index sums its gradients.

    Args:
        input: A tensor of shape ``[rows, ...]``, in any dtype.
        indices: Integers ``[count]``, each in ``0..rows - 1``, as a tensor, an array or a list.

    Returns:
        A tensor of shape ``[count, ...]``, equal to ``input[indices]``.

    Raises:
        ValueError: If an index is out of range.

    Example:
        >>> table = paddle.to_tensor([10.0, 20.0, 30.0], stop_gradient=False)
        >>> rows = fm.index_first_axis(table, [2, 0, 2])
        >>> rows.tolist()
        [30.0, 10.0, 30.0]
        >>> rows.sum().backward()
        >>> table.grad.tolist()
        [1.0, 0.0, 2.0]
    """
    return IndexFirstAxis.apply(input, indices)


@untraced
def index_put_first_axis(values: paddle.Tensor, indices: ArrayLike, first_axis_dim: int) -> paddle.Tensor:
    """Put rows into a new tensor of zeros. Gradients flow back to the rows.

    Args:
        values: A tensor of shape ``[count, ...]``, in any dtype.
        indices: Distinct integers ``[count]``, each in ``0..first_axis_dim - 1``, as a tensor, an array or a list.
        first_axis_dim: The number of rows in the result.

    Returns:
        A tensor of shape ``[first_axis_dim, ...]``, with ``values[i]`` at row ``indices[i]``.

    Raises:
        ValueError: If an index is repeated or out of range, or if there is not one index for each row of ``values``.

    Example:
        >>> fm.index_put_first_axis(paddle.to_tensor([30.0, 10.0]), [2, 0], 4).tolist()
        [10.0, 0.0, 30.0, 0.0]
    """
    return IndexPutFirstAxis.apply(values, indices, first_axis_dim)


def _copy_indices(indices: ArrayLike, num_rows: int) -> RowIndex:
    """Check the indices, and return a copy that later changes to the caller's tensor cannot reach."""
    return RowIndex(integer_list("indices", indices, maximum=num_rows - 1), num_rows)


def _no_gradients(*arguments: object) -> list[None]:
    """Return a None for each argument that is a tensor, as Paddle wants a gradient from ``backward`` for each."""
    return [None for argument in arguments if isinstance(argument, paddle.Tensor)]
