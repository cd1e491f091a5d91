"""A sink is one more key for each head, with a learned logit and a value of zero.

It joins once, after all merging. Given the output and LSE that include it, a backend's gradients are already right.
"""

import paddle
from paddle import Tensor

from ..backends.merge import LOWEST, beside_output, merge, softmax_weight
from ..tensors import full, without_autocast


@without_autocast
def with_sink(out: Tensor, lse: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    """A float32 output ``[batch, queries, heads, dim]`` and its LSE, once the ``[heads]`` sink has joined them."""
    return merge(out, lse, full([1], 0, paddle.float32, out.place), _beside_lse(sink))


@without_autocast
def sink_gradient(sink: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor) -> Tensor:
    """float32 ``[heads]``, from the output and LSE that include the sink."""
    weight = beside_output(softmax_weight(_beside_lse(sink) - lse.clip(min=LOWEST)))
    expected = (out.astype("float32") * grad_out.astype("float32")).sum(axis=-1, keepdim=True)
    return -(weight * expected).sum(axis=[0, 1, 3])


def _beside_lse(sink: Tensor) -> Tensor:
    return sink.astype("float32").reshape([1, -1, 1])
