"""The NSA layer's projections, compressors and rotary embedding.

They take and give float32, whatever the parameters' dtype: Paddle has few half-precision kernels on the CPU, not even
the addition that joins two gradients. Only matrix products run in half precision, on devices that have them.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor, nn

from .._core.arrays import Ints
from .._core.pylayer_guards import guarded
from .._core.tensors import device_name, device_type, on_device, without_autocast


class Projection(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        """Multiplies in the dtype of ``x``, whatever the weight's, and gives float32."""
        product = paddle.matmul(x, self.weight.astype(x.dtype)).astype("float32")
        return product if self.bias is None else product + self.bias.astype("float32")


def project(layer: nn.Layer, x: Tensor, dtype: Any) -> Tensor:
    """float32 to float32 through a `Projection` or a user's stand-in for one, in ``dtype`` if the device can."""
    return layer(x.astype(dtype) if _can_multiply(device_type(x), dtype) else x).astype("float32")


@cache
def _can_multiply(device: str, dtype: Any) -> bool:
    if device == "cpu":
        return False
    one = paddle.ones([1, 1]).astype(dtype)
    try:
        paddle.matmul(one, one)
    except RuntimeError:  # A plugin device has only the kernels that it registers, and those of the CPU.
        return False
    return True


class Compressor(nn.Layer):
    """The paper's MLP with a position encoding within the block, added here to the block's mean.

    The mean makes the compressed scores, and so the choice of blocks, follow the keys from the first step on.
    """

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.positions = self.create_parameter([size, dim], default_initializer=nn.initializer.Constant(0))
        self.up_proj = Projection(size * dim, dim, bias_attr=False)
        self.down_proj = Projection(dim, dim, bias_attr=False)

    def forward(self, tokens: Tensor, members: Ints, stride: int, dtype: Any) -> Tensor:
        """``[tokens, kv heads, dim]`` to ``[summaries, kv heads, dim]``. ``members`` are `Layout.summary_tokens`."""
        # Summaries overlap, and the gradient of gather on the NPU is unsound for repeats. Each stride has none.
        parts = rearrange(members, "summaries (part stride) -> part (summaries stride)", stride=stride)
        gathered = paddle.stack([paddle.gather(tokens, rows, axis=0) for rows in on_device(parts, tokens.place)])
        runs = rearrange(gathered, "part (summaries stride) kv dim -> summaries kv (part stride) dim", stride=stride)
        hidden = project(self.up_proj, (runs + self.positions.astype("float32")).flatten(2), dtype)
        return runs.mean(axis=2) + project(self.down_proj, nn.functional.silu(hidden), dtype)


def rotate(x: Tensor, positions: Ints, theta: float | None) -> Tensor:
    """Rotary embedding of ``[tokens, heads, dim]``, pairing a head's first half with its second."""
    if theta is None:
        return x
    # A table whose length is a power of two serves many batches.
    table = _cosines_and_sines(1 << int(positions.max()).bit_length(), x.shape[2], theta, device_name(x.place))
    cos, sin = paddle.gather(table, on_device(positions.clip(min=0), x.place), axis=0).unsqueeze(1).chunk(2, axis=-1)
    return _Rotation.apply(x, cos, sin)


@guarded
class _Rotation(paddle.autograd.PyLayer):
    """A rotation's gradient is the opposite rotation, so nothing of ``x`` has to be kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.cos, ctx.sin = cos, sin
        return _turned(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _turned(grad, ctx.cos, -ctx.sin), None, None


@without_autocast
def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, axis=-1)
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


@lru_cache(8)
def _cosines_and_sines(length: int, dim: int, theta: float, device: str) -> Tensor:
    angles = np.arange(length)[:, None] * theta ** -(np.arange(0, dim, 2) / dim)  # float32 would blur far positions.
    return paddle.to_tensor(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32), place=device)
