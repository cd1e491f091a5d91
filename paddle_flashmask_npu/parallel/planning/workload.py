"""What a mask asks of its tokens: how much work each is, and whose keys it needs."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints
from ...masks import FlashMask
from .spans import Keys, Spans, run_bounds


class Needs(NamedTuple):
    """The keys that are seen from outside the team that holds them."""

    by_pair: dict[tuple[int, int], Keys]
    """By ``(owner, reader)``. Pairs that need nothing are left out."""
    by_owner: dict[int, Keys]
    """The same, for all readers together."""
    held: dict[int, Keys]
    """All of each team's keys, needed or not."""


def row_work(mask: FlashMask) -> Ints:
    """int64 ``[tokens]``: each row's visible pairs, over all the mask's batch rows and heads."""
    opened, closed = (np.bincount(rows.ravel(), minlength=mask.num_queries + 1) for rows in (mask.starts, mask.ends))
    return (opened - closed).cumsum()[:-1]


def document_bounds(mask: FlashMask) -> Ints:
    """0, each place that no visible pair reaches across, and the length."""
    tokens = np.arange(mask.num_keys, dtype=np.int32)
    first = np.minimum(np.where(mask.ends > 0, mask.starts, tokens).min(axis=(0, 1, 2)), tokens)
    last = np.maximum(mask.ends.max(axis=(0, 1, 2)) - 1, tokens)
    nothing_later = np.maximum.accumulate(last)[:-1] < tokens[1:]
    nothing_earlier = np.minimum.accumulate(first[::-1])[::-1][1:] >= tokens[1:]
    return np.concatenate([[0], np.flatnonzero(nothing_later & nothing_earlier) + 1, [len(tokens)]])


def needed_keys(mask: FlashMask, teams: Ints) -> Needs:
    """``teams[token]`` holds that token's query, key and value."""
    # A stretch is a run of tokens on one team. A span is a run of its columns that reach the same stretches.
    stretches = run_bounds(teams)
    holders = teams[stretches[:-1]]
    stretch_of = np.arange(len(holders), dtype=np.int32).repeat(np.diff(stretches))
    starts, ends = (rows.reshape(-1, len(teams)) for rows in (mask.starts, mask.ends))
    first, stop = stretch_of[starts], np.where(ends > 0, stretch_of[ends - 1] + 1, 0)
    bounds = run_bounds(np.vstack([first, stop, teams]))
    first, stop = first.take(bounds[:-1], axis=1).astype(np.intp), stop.take(bounds[:-1], axis=1)
    owners = teams[bounds[:-1]]

    by_owner = _keys_by_owner(bounds, owners)
    held, by_anyone = by_owner(np.ones(len(owners), np.bool_)), np.zeros(len(owners), np.bool_)
    by_pair: dict[tuple[int, int], Keys] = {}
    for reader in held:
        own = np.append(np.flatnonzero(holders == reader), len(holders)).astype(np.int32)
        next_own = own.repeat(np.diff(own, prepend=-1))  # The reader's first stretch, from each one on.
        wanted = (next_own.take(first) < stop).any(axis=0) & (owners != reader)
        by_anyone |= wanted
        by_pair |= {(owner, reader): keys for owner, keys in by_owner(wanted).items()}
    return Needs(by_pair, by_owner(by_anyone), held)


def _keys_by_owner(bounds: Ints, owners: Ints) -> Callable[[Ints], dict[int, Keys]]:
    """For the spans between ``bounds``: a function that shares out a boolean choice of them among their owners."""
    order = owners.astype(np.int16).argsort(kind="stable")  # Only narrow integers are sorted in linear time.
    edges, lengths = run_bounds(owners[order]), np.diff(bounds).astype(np.int32)[order]
    groups = [
        (int(owners[order[first]]), Spans(bounds[order[first:stop]], bounds[order[first:stop] + 1]), slice(first, stop))
        for first, stop in pairwise(edges.tolist())
    ]

    def share_out(chosen: Ints) -> dict[int, Keys]:
        chosen = chosen.take(order)
        sizes = np.add.reduceat(lengths * chosen, edges[:-1], dtype=np.int32).tolist()
        return {
            owner: Keys(spans, np.packbits(chosen[run]), size)
            for (owner, spans, run), size in zip(groups, sizes, strict=True)
            if size
        }

    return share_out
