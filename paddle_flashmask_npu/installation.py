"""Making this package the kernel of Paddle's own attention operators."""

from ._dispatch.operators import register_kernels
from .integrations import paddleformers, paddlenlp

__all__ = ["install"]


def install() -> None:
    """Give Paddle's ``flashmask_attention`` and ``flash_attn`` operators our kernels, wherever they have none.

    That is on the CPU and on each custom device, such as ``npu``, in float32, bfloat16 and float16. A GPU keeps
    Paddle's own kernels. Afterwards Paddle's function works in dynamic and static graphs, also in modules that
    imported it earlier. It lasts as long as the process, and a second call does nothing.

    PaddleNLP and PaddleFormers drop a model's scale, dropout and padding on the way to the operator. So this also does
    what their own ``install`` functions do, whenever either is imported, before or after.

    Raises:
        RuntimeError: If the package was installed without a C++ compiler, or this Paddle's operators are not the ones
            that it knows. Paddle is then left as it was.

    Example:
        >>> fm.install()
        >>> zeros = paddle.zeros([1, 4, 1, 1])
        >>> value = paddle.to_tensor([1.0, 2.0, 3.0, 4.0]).reshape([1, 4, 1, 1])
        >>> indices = paddle.to_tensor([2, 2, 4, 4], "int32").reshape([1, 1, 4, 1])
        >>> paddle.nn.functional.flashmask_attention(zeros, zeros, value, indices, causal=True).flatten().tolist()
        [1.0, 1.5, 3.0, 3.5]
    """
    register_kernels()
    paddleformers.install()
    paddlenlp.install()
