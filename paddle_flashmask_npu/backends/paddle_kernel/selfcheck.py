"""The paddle backend's self-checks. Each kind of call has a small example that runs the same kernels."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import Ints, ceil_div
from ..._core.cache import LruCache
from ..._core.paddle_compat import Place, full
from ..._core.tensors import FLOAT_DTYPES, device_name
from ...masks import FlashMask, families
from ...masks.positions import whole_positions
from ...masks.tiles import BLOCK
from ..contract import AttentionParams
from ..selfcheck import Check, Passes, mismatch, require
from . import rules
from .passes import KernelPasses
from .uploads import DeviceMask, device_mask

_BATCH = 2
_HEADS = 4
_KEYS = 400

_build_problems = LruCache(128)


class KernelKind(NamedTuple):
    """All that selects the kernel's code, or the way in which it reads a mask."""

    version: int
    dtype: str
    dim: int
    causal: bool
    per_key: int
    """The number of indices for each key."""
    square: bool = True
    mask_per_head: bool = False
    block_mask: bool = False

    def __str__(self) -> str:
        """Return a name for the kind that no other kind has."""
        features = {
            f"dim {self.dim}": True,
            f"{'causal' if self.causal else 'two-way'} indices of n = {self.per_key}": True,
            "unequal lengths": not self.square,
            "a mask for each head": self.mask_per_head,
            "a block mask": self.block_mask,
        }
        present = ", ".join(feature for feature, is_present in features.items() if is_present)
        return f"Version {self.version} of Paddle's kernel in {self.dtype} with {present}"


def checks(place: Place) -> Iterator[Check]:
    """Yield the checks that ``flashmask doctor`` runs on a GPU: each form of indices, on the version in use."""
    version = rules.version_for(128)
    if rules.version_problem(version, place) is not None:
        return
    usual = KernelKind(version=version, dtype="bfloat16", dim=128, causal=True, per_key=1)
    kinds = [
        usual,
        usual._replace(dtype="float16", dim=64, per_key=2, mask_per_head=True),
        usual._replace(causal=False, per_key=2, square=False),
        usual._replace(causal=False, per_key=4),
    ]
    if version == 3 and not rules.is_deterministic():
        kinds.append(usual._replace(block_mask=True))
    for kind in kinds:
        yield Check(name=str(kind), mismatch=partial(_mismatch, kind, place))


def check_at_first_use(passes: KernelPasses, query: Tensor) -> None:
    """Raise if the kernel gives wrong results for this kind of call. A check that passed isn't repeated."""
    _, mask_heads, keys, per_key = passes.mask.indices.shape
    kind = KernelKind(
        version=passes.version,
        dtype=FLOAT_DTYPES[query.dtype],
        dim=query.shape[3],
        causal=passes.mask.causal,
        per_key=per_key,
        square=query.shape[1] == keys,
        mask_per_head=mask_heads > 1,
        block_mask=passes.mask.block_mask is not None,
    )
    require(str(kind), query.place, partial(_mismatch, kind, query.place))


def build_problem(version: int, query: Tensor) -> str | None:
    """Return why this build of Paddle can't start the kernel, or None. A build without it shows that only when run."""

    def try_kernel() -> str | None:
        mask = families.causal(BLOCK)
        params = AttentionParams(mask=mask, positions=whole_positions(mask), scale=dim**-0.5)
        zeros = full([1, BLOCK, 1, dim], 0, query.dtype, query.place)
        try:
            KernelPasses(version=version, mask=device_mask(params, 1, query.place)).forward(zeros, zeros, zeros, params)
        except (RuntimeError, OSError) as error:
            first_line = str(error).strip().partition("\n")[0]
            return f"this build of Paddle can't start version {version} of its kernel ({first_line})"
        return None

    dim = query.shape[3]
    return _build_problems.get((version, dim, device_name(query.place)), try_kernel)


def _example_indices(kind: KernelKind, queries: int) -> Ints:
    """Return ``[batch, mask heads, keys, n]`` indices with whole, hidden and ragged tiles, and rows that see nothing.

    Each batch row and head has its own mask. Some hidden runs cross the diagonal, as those of a shard's mask do.
    """
    mask_heads = _HEADS if kind.mask_per_head else 1
    shift = 3 * np.arange(_BATCH * mask_heads).reshape(_BATCH, mask_heads, 1, 1)
    # For each form: the indices of the first 140 keys, and those of the others. No key is seen by the last rows.
    last = queries - 5
    first_keys, other_keys = {
        (True, 1): ([280], [last]),
        (True, 2): ([120, queries], [last, queries]),
        (False, 2): ([last, 160], [280, 30]),
        (False, 4): ([last, queries, 30, 290], [120, queries, 30, 60]),
    }[kind.causal, kind.per_key]
    indices = np.where(np.arange(_KEYS)[:, None] < 140, first_keys, other_keys)
    return np.where(indices < queries, indices - shift, queries).astype(np.int32)


def _mismatch(kind: KernelKind, place: Place) -> str | None:
    """Run a kind's example, and return how its results differ from the portable backend's, or None if they agree."""
    queries = _KEYS if kind.square else _KEYS - 70
    indices = _example_indices(kind, queries)
    mask = FlashMask(indices, causal=kind.causal, num_queries=queries)
    on_device = DeviceMask(indices=paddle.to_tensor(indices, place=place), causal=kind.causal)
    block_mask = None
    if kind.block_mask:
        block_mask = np.ones((*indices.shape[:2], ceil_div(queries, BLOCK), ceil_div(_KEYS, BLOCK)), bool)
        block_mask[0, :, 1, 0] = False
        block_mask[1, :, 1, 1] = False
        on_device = on_device._replace(block_mask=paddle.to_tensor(block_mask.astype(np.int32), place=place))
    scale = kind.dim**-0.5 * (0.75 if kind.version == 3 else 1)
    params = AttentionParams(mask=mask, positions=whole_positions(mask), scale=scale, block_mask=block_mask)
    passes = KernelPasses(version=kind.version, mask=on_device)
    unchecked = Passes(forward=passes.forward, backward=passes.backward)
    return mismatch(unchecked, params, getattr(paddle, kind.dtype), place, batch=_BATCH, heads=_HEADS, dim=kind.dim)
