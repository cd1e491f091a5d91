"""Results that many calls contribute to: the output, the LSE and the gradients.

Writing some rows of a tensor on an NPU copies all of it. With many calls on many tokens, that would be quadratic. So a
result is kept as chunks of tokens, and each call joins, rewrites and splits only the chunks that it touches.
"""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import Ints, ceil_div
from ..._core.paddle_compat import Place, full
from ..._core.slices import join
from .indices import TokenIndex, spread_and_sum

SHORTEST_CHUNK = 512
CALLS_PER_CHUNK = 4
"""Joining and splitting chunks are copies too, so a plan of a few calls has only one chunk."""
SPARE_CHUNK = -1
"""The number of an extra chunk of one token, after all others, where the results of padding rows go."""


class Chunking(NamedTuple):
    """A division of ``tokens`` tokens into chunks of ``length``. The last chunk may be shorter."""

    tokens: int
    length: int

    @classmethod
    def for_calls(cls, tokens: int, calls: int) -> "Chunking":
        """Return the chunking that suits a plan with this number of calls."""
        chunks = max(1, calls // CALLS_PER_CHUNK)
        return cls(tokens=tokens, length=max(SHORTEST_CHUNK, ceil_div(tokens, chunks)))

    def touched_by(self, first_tokens: Ints, last_tokens: Ints) -> tuple[list[int], Ints]:
        """Return the chunks that some ranges of tokens touch, and how far each range moves when just those are joined.

        The ranges include their last tokens. With chunks of 4, the ranges 1 to 2 and 9 to 12 touch the chunks
        ``[0, 2, 3]``. Chunk 1 is left out of the join, so the ranges move by ``[0, -4]``.
        """
        first_chunks = first_tokens // self.length
        last_chunks = last_tokens // self.length
        size = self.tokens // self.length + 2
        begins = np.bincount(first_chunks.reshape(-1), minlength=size)
        finishes = np.bincount(last_chunks.reshape(-1) + 1, minlength=size)
        is_touched = (begins - finishes).cumsum() > 0
        chunks_left_out_before = (~is_touched).cumsum()[first_chunks]
        return np.flatnonzero(is_touched).tolist(), -chunks_left_out_before * self.length

    def joined_length(self, chunks: list[int]) -> int:
        """Return the number of tokens in these chunks, none of which is the spare one."""
        return sum(min(self.length, self.tokens - chunk * self.length) for chunk in chunks)


class Chunkings(NamedTuple):
    """How a pass divides its query tokens and its key tokens."""

    rows: Chunking
    columns: Chunking


class TouchedChunks(NamedTuple):
    """Where a call's results go."""

    chunks: list[int]
    """The numbers of the chunks that the call touches, in order."""
    tokens: TokenIndex
    """Where each of the call's tokens lies once those chunks are joined."""


class Accumulator:
    """A float32 ``[tokens, *token_shape]`` result, kept in chunks. At first it is ``initial`` everywhere."""

    def __init__(self, chunking: Chunking, token_shape: list[int], initial: float, place: Place) -> None:
        full_chunks, remainder = divmod(chunking.tokens, chunking.length)
        lengths = [chunking.length] * full_chunks
        if remainder:
            lengths.append(remainder)
        lengths.append(1)  # The spare chunk.
        # On an NPU nothing is written in place, so chunks of one length can start as the same tensor.
        filled = {length: full([length, *token_shape], initial, paddle.float32, place) for length in set(lengths)}
        self._chunks = [filled[length] for length in lengths]

    def read(self, chunks: list[int]) -> Tensor:
        """Return these chunks, joined."""
        return join([self._chunks[chunk] for chunk in chunks], axis=0)

    def write(self, chunks: list[int], joined: Tensor) -> None:
        """Replace these chunks with the parts of ``joined``, which is shaped as `read` returns them."""
        lengths = [self._chunks[chunk].shape[0] for chunk in chunks]
        parts = paddle.split(joined, lengths) if len(lengths) > 1 else [joined]
        for chunk, part in zip(chunks, parts, strict=True):
            self._chunks[chunk] = part

    def add(self, target: TouchedChunks, part: Tensor) -> None:
        """Add a call's float32 share to the result."""
        self.write(target.chunks, self.read(target.chunks) + spread_and_sum(part, target.tokens))

    def result(self) -> Tensor:
        """Return all the tokens, without the spare one."""
        return join(self._chunks[:SPARE_CHUNK], axis=0)
