"""Which version of Paddle's kernel a call gets, and which calls that version takes and gets right.

The rules were read in the source of Paddle 3.0 and 3.3, and of the FlashAttention fork that they build.
"""

import inspect
import math
from functools import cache

import paddle
from paddle import Tensor

from ..._core.arrays import ceil_div
from ..._core.paddle_compat import Place
from ...masks.positions import whole_positions
from ...masks.tiles import BLOCK
from ..contract import AttentionParams
from .indices import NO_INDICES, indices_of

MIN_CAPABILITY = 80
HOPPER = 90
MAX_DIM = 256

_MAX_DIM_IN_SMALL_SHARED_MEMORY = 192
"""Version 2's backward pass has no kernel for more on GPUs between the A100 and the H100, such as the A10 and L40."""

_MAX_ENTRIES = 2**32
"""Version 2 computes its offsets in 32 bits."""

_SMALLEST_SCALE = 2.0**-16
"""The kernel scales a row's largest ``q.k`` afterwards. That needs a positive scale, and a ``q.k`` that is finite."""

_BLOCK_MASK_DIM = 128
_MAX_BLOCK_MASK_TOKENS = 1024 * BLOCK


def version_for(dim: int) -> int:
    """Return the version that Paddle's own function would run, by its flags."""
    version = int(_flag("FLAGS_flash_attn_version"))
    # Version 3 can't be deterministic on wide heads.
    if version == 3 and dim > 128 and is_deterministic() and has_known_version_3():
        return 2
    return version


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    """Return why the kernel can't run this call, or None if it can."""
    dim = query.shape[3]
    if query.dtype == paddle.float32:
        return "it takes bfloat16 and float16, not float32"
    if max(dim, value.shape[3]) > MAX_DIM:
        return f"it takes head dims up to {MAX_DIM}"
    if dim % 8 or value.shape[3] > dim:
        return "it takes a head dim that is a multiple of 8, and a value dim no larger"
    if params.dropout is not None:
        return "its dropout has another pattern than this package's"
    if params.bias is not None:
        return "it takes no bias"
    if params.alibi_slopes is not None or params.softcap is not None:
        return "it has no ALiBi and no softcap"

    version = version_for(dim)
    reason = version_problem(version, query.place)
    if reason is None:
        reason = _version_2_refusal(query, key, params) if version == 2 else _version_3_refusal(query, params)
    if reason is None and indices_of(params.mask) is None:
        return NO_INDICES
    return reason


def version_problem(version: int, place: Place) -> str | None:
    """Return why this version can run no call on a GPU, or None."""
    if version == 2:
        return "it needs a GPU of compute capability 8.0 or higher" if capability(place) < MIN_CAPABILITY else None
    if version != 3 or not has_known_version_3():
        return (
            f"FLAGS_flash_attn_version is {version}, and this package knows only version 2, and Paddle 3.3's version 3"
        )
    return None if capability(place) == HOPPER else "FLAGS_flash_attn_version is 3, which needs compute capability 9.0"


def _version_2_refusal(query: Tensor, key: Tensor, params: AttentionParams) -> str | None:
    batch, queries, heads, dim = query.shape
    if not math.isclose(params.scale, dim**-0.5, rel_tol=2.0**-22):  # A scale may have been through float32.
        return "its version 2 takes no softmax_scale but the default"
    if params.block_mask is not None:
        return "its version 2 takes no block mask"
    if dim > _MAX_DIM_IN_SMALL_SHARED_MEMORY and MIN_CAPABILITY < capability(query.place) < HOPPER:
        return f"it takes head dims up to {_MAX_DIM_IN_SMALL_SHARED_MEMORY} on this GPU"
    # Its scratch arrays have every query head, and lengths and dims that are rounded up.
    tokens = ceil_div(max(queries, key.shape[1]), 128) * 128
    if batch * tokens * heads * ceil_div(dim, 32) * 32 >= _MAX_ENTRIES:
        return "its version 2 takes tensors of fewer than 2^32 entries"
    return None


def _version_3_refusal(query: Tensor, params: AttentionParams) -> str | None:
    if params.scale < _SMALLEST_SCALE:
        return "it takes a softmax_scale of at least 2^-16"
    if params.block_mask is None:
        return None
    if query.shape[3] != _BLOCK_MASK_DIM or max(params.mask.shape[2:]) > _MAX_BLOCK_MASK_TOKENS:
        return f"it takes a block mask only at head dim {_BLOCK_MASK_DIM}, on up to {_MAX_BLOCK_MASK_TOKENS} tokens"
    if params.positions is not whole_positions(params.mask):
        return "it takes a block mask only on a whole sequence"
    if is_deterministic():
        return "it takes no block mask under FLAGS_cudnn_deterministic"
    return None


@cache
def has_known_version_3() -> bool:
    """Say whether version 3's operators take the arguments of Paddle 3.3, which has a block mask and no group."""
    parameters = inspect.signature(paddle.nn.functional.flashmask_attention).parameters
    return "block_mask" in parameters and "group" not in parameters


def is_deterministic() -> bool:
    """Say whether Paddle's flag asks for kernels that give the same bits in every run."""
    return bool(_flag("FLAGS_cudnn_deterministic"))


def capability(place: Place) -> int:
    """Return a GPU's compute capability, such as 90."""
    major, minor = paddle.device.cuda.get_device_capability(place.gpu_device_id())
    return 10 * major + minor


def _flag(name: str) -> int:
    return paddle.get_flags(name)[name]
