"""A sink is one more key for each head, with a learned logit and a value of zero.

It joins once, after all merging. Given the output and LSE that include it, a backend's gradients are already right.
"""

import paddle
from paddle import Tensor

from .._core.tensors import full, without_autocast
from ..backends.contract import AttentionParams
from ..backends.merge import LOWEST, merge, softmax_weight


@without_autocast
def with_sink(out: Tensor, lse: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    """A float32 output ``[batch, queries, heads, dim]`` and its LSE, once the ``[heads]`` sink has joined them."""
    return merge(out, lse, full([1], 0, paddle.float32, out.place), _beside_lse(sink))


@without_autocast
def sink_gradient(sink: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor) -> Tensor:
    """float32 ``[heads]``, from the output and LSE that include the sink."""
    return -_gradient_of_each_row(sink, out, lse, grad_out).sum(axis=[0, 2])


def learns_row_bias(params: AttentionParams) -> bool:
    """Whether the bias's gradient is `row_bias_gradient`, and so not a backend's work."""
    return params.bias_needs_grad and params.bias is not None and params.bias.shape[3] == 1


@without_autocast
def row_bias_gradient(bias: Tensor, sink: Tensor | None, out: Tensor, lse: Tensor, grad_out: Tensor) -> Tensor:
    """For a bias that is the same for every key. It matters only against a sink, so its gradient is known exactly,
    where a backend's sum over the keys would be mostly rounding error."""
    if sink is None:
        return full(bias.shape, 0, paddle.float32, bias.place)
    shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
    return _gradient_of_each_row(sink, out, lse, grad_out).unsqueeze(3).sum(axis=shared, keepdim=True)


def _gradient_of_each_row(sink: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor) -> Tensor:
    """``[batch, heads, queries]``: the gradient for raising all of a row's scores together."""
    expected = (out.astype("float32") * grad_out.astype("float32")).sum(axis=-1).transpose([0, 2, 1])
    return softmax_weight(_beside_lse(sink) - lse.clip(min=LOWEST)) * expected


def _beside_lse(sink: Tensor) -> Tensor:
    return sink.astype("float32").reshape([1, -1, 1])
