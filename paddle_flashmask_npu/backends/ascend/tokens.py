"""Moving tokens between a call's tensors and a plan's, with only such kernels as are sound and never wait on an NPU."""

import math
from typing import Any, TypeAlias

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import full
from .planning import Plan

Index: TypeAlias = slice | Tensor
"""Some tokens: a run of them, or an int32 list."""


def upload(array: Any, place: Any) -> Tensor:
    """As int32. This waits for the device, so keep the result."""
    return paddle.to_tensor(np.array(array, np.int32, order="C"), place=place)


def index_of(tokens: Ints, place: Any) -> Index:
    return slice(int(tokens[0]), int(tokens[-1]) + 1) if (np.diff(tokens) == 1).all() else upload(tokens, place)


def take(tokens: Tensor, index: Index) -> Tensor:
    if isinstance(index, Tensor):
        return paddle.gather(tokens, index)
    return tokens if index.stop - index.start == tokens.shape[0] else tokens[index]


def spread(tokens: Tensor, index: Index, count: int, filler: float = 0) -> Tensor:
    """``count`` tokens, with these at ``index`` and ``filler`` elsewhere.

    A list needs float32 tokens and a filler of 0. Where it repeats a place, the tokens add up.
    """

    def filled(length: int) -> Tensor:
        return full([length, *tokens.shape[1:]], filler, tokens.dtype, tokens.place)

    if isinstance(index, Tensor):
        # Without overwrite, devices differ in whether they first clear those places. On zeros, they agree.
        return paddle.scatter(filled(count), index, tokens, overwrite=False)
    before = [filled(index.start)] if index.start else []
    after = [filled(count - index.stop)] if index.stop < count else []
    return joined([*before, tokens, *after])


def put(whole: Tensor, index: Index, tokens: Tensor) -> Tensor:
    """Float32 ``whole``, with these tokens in the place of those at ``index``."""
    if isinstance(index, Tensor):
        return paddle.scatter(whole, index, tokens)
    before = [whole[: index.start]] if index.start else []
    after = [whole[index.stop :]] if index.stop < whole.shape[0] else []
    return joined([*before, tokens, *after])


def joined(parts: list[Tensor]) -> Tensor:
    return paddle.concat(parts) if len(parts) > 1 else parts[0]


def widened(tensor: Tensor, dim: int) -> Tensor:
    """With zeros on its last axis, up to ``dim``."""
    *others, own = tensor.shape
    if own == dim:
        return tensor
    return paddle.concat([tensor, full([*others, dim - own], 0, tensor.dtype, tensor.place)], axis=len(others))


def where(condition: Tensor, constant: float, values: Tensor) -> Tensor:
    constants = full(values.shape, constant, values.dtype, values.place)
    return paddle.where(condition.expand(values.shape), constants, values)


class Folding:
    """Between ``[batch, length, heads, dim]`` and a plan's ``[tokens, heads of one plane, dim]``.

    All dims are padded to the largest, because CANN 8.0 needs them equal and no symbol tells it from later releases.
    """

    def __init__(self, plan: Plan, query: Tensor, key: Tensor, value: Tensor) -> None:
        self._batch, self._groups, self._kv_heads = query.shape[0], plan.groups, key.shape[2]
        self._dim, place = max(key.shape[3], value.shape[3]), query.place
        # Where planes share a key head, each needs a copy.
        self._copies = math.lcm(plan.groups, self._kv_heads) // self._kv_heads
        order = plan.column_order
        self._orders = None
        if order is not None:
            self._orders = plan.derived(
                ("orders", str(place)), lambda: (upload(order, place), upload(order.argsort(), place))
            )

    def rows(self, tensor: Tensor) -> Tensor:
        tensor = widened(tensor, self._dim)
        if self._groups == 1:
            return tensor.reshape([-1, *tensor.shape[2:]])
        return rearrange(tensor, "b s (n h) d -> (b n s) h d", n=self._groups)

    def columns(self, tensor: Tensor) -> Tensor:
        if self._orders is not None:
            tensor = paddle.gather(tensor, self._orders[0], axis=1)
        if self._copies > 1:
            batch, keys, heads, dim = tensor.shape
            copies = tensor.unsqueeze(3).expand([batch, keys, heads, self._copies, dim])
            tensor = copies.reshape([batch, keys, -1, dim])
        return self.rows(tensor)

    def lse(self, lse: Tensor) -> Tensor:
        return rearrange(lse, "b (n h) s -> (b n s) h", n=self._groups)

    def unfolded_rows(self, tokens: Tensor, dim: int) -> Tensor:
        tokens = tokens if dim == self._dim else tokens[:, :, :dim]
        if self._groups == 1:
            return tokens.reshape([self._batch, -1, *tokens.shape[1:]])
        return rearrange(tokens, "(b n s) h d -> b s (n h) d", b=self._batch, n=self._groups)

    def unfolded_columns(self, grads: Tensor, dim: int) -> Tensor:
        grads = self.unfolded_rows(grads, dim)
        if self._copies > 1:
            grads = grads.astype("float32").reshape([self._batch, -1, self._kv_heads, self._copies, dim]).sum(axis=3)
        return grads if self._orders is None else paddle.gather(grads, self._orders[1], axis=1)

    def unfolded_lse(self, lse: Tensor) -> Tensor:
        return rearrange(lse, "(b n s) h -> b (n h) s", b=self._batch, n=self._groups).contiguous()
