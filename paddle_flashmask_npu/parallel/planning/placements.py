"""The placements, which say which rank holds each token.

Each takes the mask, the number of ranks, the size of a Ulysses group and a block mask or None. It returns int32
``[tokens]`` of ranks.
"""

from collections.abc import Sequence
from typing import overload

import numpy as np

from ..._core.arrays import Ints, concat_ranges
from ..._core.checks import check_int, integer_list
from ..._core.untraced import untraced
from ...masks import FlashMask
from .balance import balanced_groups
from .workload import document_bounds, row_work

MAX_RANKS = 4096


@overload
def split_sizes(length: int, parts: int) -> list[int]: ...
@overload
def split_sizes(length: Sequence[int] | Ints, parts: int) -> list[list[int]]: ...
@untraced
def split_sizes(length: int | Sequence[int] | Ints, parts: int) -> list[int] | list[list[int]]:
    """Return the sizes of a contiguous split, in which the first ``length % parts`` parts get one more token.

    Args:
        length: The number of tokens, or a list, array or tensor of such numbers.
        parts: The number of parts, which is usually the number of ranks.

    Returns:
        A list of ``parts`` sizes, or one such list for each length.

    Raises:
        ValueError: If a length is negative, or ``parts`` is not in 1..8192.

    Example:
        >>> fm.parallel.split_sizes(10, 3)
        [4, 3, 3]
        >>> fm.parallel.split_sizes([10, 2], 3)
        [[4, 3, 3], [1, 1, 0]]
    """
    parts = check_int("parts", parts, minimum=1, maximum=2 * MAX_RANKS)
    is_list = isinstance(length, (list, tuple)) or len(getattr(length, "shape", ())) > 0
    if is_list:
        lengths = integer_list("length", length, maximum=2**63 - 1).tolist()
        return [split_sizes(each, parts) for each in lengths]
    size, extra = divmod(check_int("length", length), parts)
    return [size + 1] * extra + [size] * (parts - extra)


def contiguous(mask: FlashMask, world_size: int, ulysses_degree: int, block_mask: Ints | None) -> Ints:
    """Give each rank consecutive tokens: five tokens on two ranks are ``[0, 0, 0, 1, 1]``."""
    return np.arange(world_size, dtype=np.int32).repeat(split_sizes(mask.num_keys, world_size))


def zigzag(mask: FlashMask, world_size: int, ulysses_degree: int, block_mask: Ints | None) -> Ints:
    """Give each rank a chunk from each end of the sequence: five tokens on two ranks are ``[0, 0, 1, 1, 0]``."""
    return _zigzag_ranks(np.array([mask.num_keys]), world_size)


def zigzag_document(mask: FlashMask, world_size: int, ulysses_degree: int, block_mask: Ints | None) -> Ints:
    """Give each rank a chunk from each end of every document."""
    return _zigzag_ranks(np.diff(document_bounds(mask)), world_size)


def adaptive(mask: FlashMask, world_size: int, ulysses_degree: int, block_mask: Ints | None) -> Ints:
    """Give each rank equal tokens, and each Ulysses group equal work, with few documents cut."""
    if ulysses_degree == world_size:
        return contiguous(mask, world_size, ulysses_degree, block_mask)
    # The ranks of a Ulysses group share its work by heads, so only the groups need balancing.
    rank_sizes = split_sizes(mask.num_keys, world_size)
    group_sizes = np.reshape(rank_sizes, (-1, ulysses_degree)).sum(axis=1)
    group_of_token = balanced_groups(row_work(mask, block_mask), document_bounds(mask), group_sizes)
    if ulysses_degree == 1:
        return group_of_token.astype(np.int32)

    # Each group's tokens are then split contiguously among its ranks.
    ranks_in_order = contiguous(mask, world_size, ulysses_degree, block_mask)
    rank_of_token = np.empty_like(ranks_in_order)
    rank_of_token[group_of_token.argsort(kind="stable")] = ranks_in_order
    return rank_of_token


PLACEMENTS = {"contiguous": contiguous, "zigzag": zigzag, "zigzag_document": zigzag_document, "adaptive": adaptive}


def _zigzag_ranks(document_lengths: Ints, world_size: int) -> Ints:
    """Cut each document into ``2 * world_size`` chunks, and give rank ``r`` the ``r``-th chunk from each end.

    Left-over tokens make some chunks one token longer. The turn to be longer passes on from one document to the next,
    so that short documents don't pile up on rank 0. With two ranks, and so four chunks:

        document of 5 tokens    chunk sizes 2 1 1 1    ranks 0 0 1 1 0
        document of 2 tokens    chunk sizes 0 1 1 0    ranks 1 1
    """
    num_chunks = 2 * world_size
    short_size, num_long = np.divmod(document_lengths, num_chunks)
    first_long = (num_long.cumsum() - num_long) % num_chunks
    end_long = np.minimum(first_long + num_long, num_chunks)
    num_wrapped = first_long + num_long - end_long  # These long chunks wrap round to the document's start.

    # So a document has four sections of equal chunks: long, short, long and short. Some may be empty.
    zero = np.zeros_like(first_long)
    section_bounds = np.stack([zero, num_wrapped, first_long, end_long, zero + num_chunks], axis=1)
    first_chunk = section_bounds[:, :-1].ravel()
    chunk_size = (short_size[:, None] + [1, 0, 1, 0]).ravel()
    section_size = np.diff(section_bounds).ravel() * chunk_size

    chunk_in_section = concat_ranges(0, section_size) // chunk_size.repeat(section_size)
    chunk_of_token = first_chunk.repeat(section_size) + chunk_in_section
    return np.minimum(chunk_of_token, num_chunks - 1 - chunk_of_token).astype(np.int32)
