"""The NSA layer's learned parts: its linear projections, and the MLP that compresses tokens.

They take and return float32, whatever the parameters' dtype, because Paddle has few half-precision kernels on the CPU.
It lacks even the addition that joins two gradients. Only matrix products run in half precision, on devices that can.
"""

from functools import lru_cache

import paddle
from einops import rearrange
from paddle import Tensor, nn

from .._core.arrays import Ints, ceil_div
from .._core.paddle_compat import DType
from .._core.rows import gather_rows
from .._core.slices import pad
from .._core.tensors import device_type, on_device

_PIECE_ROWS = 512


class Projection(nn.Linear):
    """This linear layer multiplies in its input's dtype, whatever its weight's, and returns float32."""

    def forward(self, states: Tensor) -> Tensor:
        multiply = _multiply_in_pieces if device_type(states) == "cpu" else paddle.matmul
        product = multiply(states, self.weight.astype(states.dtype)).astype("float32")
        return product if self.bias is None else product + self.bias.astype("float32")


def _multiply_in_pieces(states: Tensor, weight: Tensor) -> Tensor:
    """Return ``states @ weight``, rounding each row in the same way however many rows follow it.

    BLAS sums the rows at the edge of a thread's share in another order. That last bit can change which blocks a query
    chooses, so every product here has the same shape.
    """
    rows = states.reshape([-1, weight.shape[0]])
    count = ceil_div(rows.shape[0], _PIECE_ROWS)
    pieces = paddle.split(pad(rows, 0, count * _PIECE_ROWS), count)
    product = paddle.concat([paddle.matmul(piece, weight) for piece in pieces])
    return product[: rows.shape[0]].reshape([*states.shape[:-1], weight.shape[1]])


def project(linear: nn.Layer, states: Tensor, dtype: DType) -> Tensor:
    """Apply a linear layer to float32 ``states`` and return float32. It multiplies in ``dtype`` if the device can.

    The layer is a `Projection`, or one that the user put in its place.
    """
    if _has_matmul(device_type(states), dtype):
        states = states.astype(dtype)
    return linear(states).astype("float32")


@lru_cache(16)
def _has_matmul(device: str, dtype: DType) -> bool:
    """Return whether the current device, which is of this kind, is an accelerator that multiplies in ``dtype``."""
    if device == "cpu":
        return False
    one = paddle.ones([1, 1]).astype(dtype)
    try:
        paddle.matmul(one, one)
    except RuntimeError:  # A plugin device has only the kernels that it registers, and those of the CPU.
        return False
    return True


class Compressor(nn.Layer):
    """A compressor turns ``size`` consecutive keys or values into one: their mean, plus the paper's MLP of them.

    The mean makes the compressed scores, and so the choice of blocks, follow the keys from the first training step.
    """

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        # The MLP's learned encoding of each source's position among the ``size``.
        self.positions = self.create_parameter([size, dim], default_initializer=nn.initializer.Constant(0))
        self.up_proj = Projection(size * dim, dim, bias_attr=False)
        self.down_proj = Projection(dim, dim, bias_attr=False)

    def forward(self, tokens: Tensor, sources: Ints, stride: int, dtype: DType) -> Tensor:
        """Compress ``[tokens, kv heads, dim]`` to ``[compressed, kv heads, dim]``, multiplying in ``dtype``.

        ``sources`` is ``[compressed, size]``: the tokens behind each result. Its rows start ``stride`` tokens apart.
        """
        gathered = _gather_sources(tokens, sources, stride)
        mlp_input = (gathered + self.positions.astype("float32")).flatten(2)
        hidden = nn.functional.silu(project(self.up_proj, mlp_input, dtype))
        return gathered.mean(axis=2) + project(self.down_proj, hidden, dtype)


def _gather_sources(tokens: Tensor, sources: Ints, stride: int) -> Tensor:
    """Return ``tokens[sources]`` as ``[compressed, kv heads, size, dim]``.

    The rows of ``sources`` overlap, and on an NPU the gradient of a gather is wrong for repeated indices. So each
    ``stride`` columns are gathered on their own. For ``[[0 1 2 3] [2 3 4 5] [4 5 6 7]]`` and a stride of 2, one gather
    takes ``0 1 2 3 4 5`` and another ``2 3 4 5 6 7``.
    """
    parts = rearrange(sources, "compressed (part stride) -> part (compressed stride)", stride=stride)
    gathered = paddle.stack([gather_rows(tokens, part) for part in on_device(parts, tokens.place)])
    return rearrange(gathered, "part (compressed stride) kv dim -> compressed kv (part stride) dim", stride=stride)
