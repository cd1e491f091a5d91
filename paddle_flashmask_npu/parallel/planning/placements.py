"""Placements. Each gives an int32 ``[tokens]`` array of the rank that holds each token."""

from typing import Any

import numpy as np

from ..._core.arrays import Ints, concat_ranges
from ..._core.checks import check_int, integer_list
from ...masks import FlashMask
from .balance import balanced_teams
from .workload import document_bounds, row_work

MAX_RANKS = 4096


def split_sizes(length: Any, parts: int) -> Any:
    """The sizes of contiguous parts, of which the first ``length % parts`` get one more: 10 over 3 is ``[4, 3, 3]``.

    Given a list of lengths, it returns one such list for each.
    """
    parts = check_int("parts", parts, minimum=1, maximum=2 * MAX_RANKS)
    if isinstance(length, (list, tuple)) or len(getattr(length, "shape", ())):
        return [split_sizes(each, parts) for each in integer_list("length", length, maximum=2**63 - 1).tolist()]
    size, extra = divmod(check_int("length", length), parts)
    return [size + 1] * extra + [size] * (parts - extra)


def contiguous(mask: FlashMask, world_size: int, team_size: int) -> Ints:
    return np.arange(world_size, dtype=np.int32).repeat(split_sizes(mask.num_keys, world_size))


def zigzag(mask: FlashMask, world_size: int, team_size: int) -> Ints:
    return _zigzag(np.array([mask.num_keys]), world_size)


def zigzag_document(mask: FlashMask, world_size: int, team_size: int) -> Ints:
    return _zigzag(np.diff(document_bounds(mask)), world_size)


def adaptive(mask: FlashMask, world_size: int, team_size: int) -> Ints:
    ranks = contiguous(mask, world_size, team_size)
    if team_size < world_size:
        # A Ulysses team shares its work by heads, so only whole teams need balancing.
        sizes = np.reshape(split_sizes(mask.num_keys, world_size), (-1, team_size)).sum(axis=1)
        teams = balanced_teams(row_work(mask), document_bounds(mask), sizes)
        ranks[teams.argsort(kind="stable")] = ranks.copy()
    return ranks


PLACEMENTS = {place.__name__: place for place in (contiguous, zigzag, zigzag_document, adaptive)}


def _zigzag(lengths: Ints, world_size: int) -> Ints:
    """Cut each document into ``2 * world_size`` chunks, and give a rank one from each end.

    Left-over tokens go round the chunks from one document to the next, so that short ones don't pile up on rank 0.
    """
    chunks = 2 * world_size
    size, extra = np.divmod(lengths, chunks)
    turn = (extra.cumsum() - extra) % chunks
    # So a document is four runs of chunks: long, short, long and short.
    wrapped, stop = np.maximum(turn + extra - chunks, 0), np.minimum(turn + extra, chunks)
    edges = np.stack([0 * turn, wrapped, turn, stop, 0 * turn + chunks], axis=1)
    chunk_sizes = (size[:, None] + [1, 0, 1, 0]).ravel()
    run_sizes = np.diff(edges).ravel() * chunk_sizes
    chunk = edges[:, :-1].ravel().repeat(run_sizes) + concat_ranges(0, run_sizes) // chunk_sizes.repeat(run_sizes)
    return np.minimum(chunk, chunks - 1 - chunk).astype(np.int32)
