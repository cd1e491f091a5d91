"""The parts of attention that no backend computes: the sink, and the gradients that have a closed form.

A sink is one more key for each head, with a learned logit and a value of zero. It joins once, after all merging.
Given the output and the LSE that include it, a backend's gradients are already right.

Outputs are ``[batch, queries, heads, dim]``, LSEs ``[batch, heads, queries]``, and a sink is ``[heads]``.
"""

import paddle
from paddle import Tensor

from .._core.paddle_compat import full
from .._core.tensors import negated, without_autocast
from ..backends.contract import AttentionParams
from ..backends.merge import LOWEST, merge, softmax_weight
from ..backends.transposing import transposed


def keeps_float32_output(params: AttentionParams, sink: Tensor | None) -> bool:
    """Return whether the backward pass must read the output before it was rounded to half precision.

    A row with one key has an exact output, so rounding does no harm. With dropout or a sink that is no longer so, and
    the gradient of such a key, or of the sink, would add up the rounding errors of all its rows.
    """
    return params.dropout is not None or sink is not None


@without_autocast
def with_sink(out: Tensor, lse: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    """Return a float32 output and its LSE, once the sink has joined their softmax."""
    sink_value = full([1], 0, paddle.float32, out.place)
    return merge(out, lse, sink_value, _shaped_as_lse(sink))


@without_autocast
def sink_gradient(sink: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor) -> Tensor:
    """Return the sink's float32 gradient, from the output and the LSE that include it."""
    # Raising the sink has the same effect as lowering every score.
    return negated(_row_shift_gradient(sink, out, lse, grad_out).sum(axis=[0, 2]))


def learns_row_bias(params: AttentionParams) -> bool:
    """Return whether the call learns a bias that is the same for every key. See `row_bias_gradient`."""
    return params.bias_needs_grad and params.bias is not None and params.bias.shape[3] == 1


def backend_params(params: AttentionParams) -> AttentionParams:
    """Return the parameters for a backend's backward pass, which skips a bias gradient that has a closed form."""
    return params._replace(bias_needs_grad=False) if learns_row_bias(params) else params


@without_autocast
def row_bias_gradient(bias: Tensor, sink: Tensor | None, out: Tensor, lse: Tensor, grad_out: Tensor) -> Tensor:
    """Return the float32 gradient of a bias of shape ``[batch or 1, heads or 1, queries or 1, 1]``.

    Softmax ignores a shift of a whole row, so such a bias matters only against a sink. Its gradient is then known
    exactly, where a backend's sum over the keys would be mostly rounding error.
    """
    if sink is None:
        return full(bias.shape, 0, paddle.float32, bias.place)
    return sum_to_row_bias(_row_shift_gradient(sink, out, lse, grad_out), bias)


def sum_to_row_bias(row_gradients: Tensor, bias: Tensor) -> Tensor:
    """Sum gradients of ``[batch, heads, queries]`` over the axes along which a bias with one key broadcasts."""
    broadcast_axes = [axis for axis, size in enumerate(bias.shape) if size == 1]
    return row_gradients.unsqueeze(3).sum(axis=broadcast_axes, keepdim=True)


def sink_weight(sink: Tensor, lse: Tensor) -> Tensor:
    """Return the sink's share of each row's softmax, ``[batch, heads, queries]``, from the LSE that includes it."""
    return softmax_weight(_shaped_as_lse(sink) - lse.clip(min=LOWEST))


def _row_shift_gradient(sink: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor) -> Tensor:
    """Return the gradient, ``[batch, heads, queries]``, for raising all of a row's scores together."""
    delta = transposed((out.astype("float32") * grad_out.astype("float32")).sum(axis=-1), [0, 2, 1])
    return sink_weight(sink, lse) * delta


def _shaped_as_lse(sink: Tensor) -> Tensor:
    return sink.astype("float32").reshape([1, -1, 1])
