"""Handing the operator a float32 output's precision, though it reads the output in half precision.

Its backward pass uses the output only for each row's ``delta = sum(grad_out * out)``. So any tensor with the right
delta will do, and one can carry delta's high digits in the first half of a row and its low digits in the second.
"""

import paddle
from paddle import Tensor

from . import movement
from .views import View

_TINY = 2.0**-126
_LARGEST = {paddle.float16: 65504.0, paddle.bfloat16: 3e38}


def output_with_same_delta(out: Tensor, grad_out: Tensor) -> Tensor:
    """Return a stand-in for a float32 ``out`` in the dtype of ``grad_out``, which has the same shape.

    Each half of a row holds one number, with the signs of ``grad_out``. Its share of delta is that number times the
    half's ``sum(abs(grad_out))``. If ``grad_out`` is ``[1, -1, 2, 2]`` and delta is 2.001, then bfloat16 gives
    ``[1, -1, 0.00025, 0.00025]``. A row whose ``grad_out`` is all 0 in one half keeps only half precision.
    """
    dtype = grad_out.dtype
    dim = out.shape[-1]
    if out.dtype == dtype or dim == 1:
        return out.astype(dtype)
    grad_out = grad_out.astype("float32")
    remainder = (out * grad_out).sum(axis=-1, keepdim=True)
    halves = []
    for start, length in ((0, dim // 2), (dim // 2, dim - dim // 2)):
        half = movement.copy(View.of(grad_out).narrow(out.ndim - 1, start, length))
        sizes = half.abs()
        weight = sizes.sum(axis=-1, keepdim=True)
        unrounded = (remainder / weight.clip(min=_TINY)).clip(-_LARGEST[dtype], _LARGEST[dtype])
        number = unrounded.astype(dtype).astype("float32")
        remainder = remainder - number * weight
        signs = half / sizes.clip(min=_TINY)  # Paddle's `sign` compiles on an NPU.
        halves.append((signs * number).astype(dtype))
    return paddle.concat(halves, axis=-1)
