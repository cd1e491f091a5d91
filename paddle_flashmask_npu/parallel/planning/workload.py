"""What a mask asks of its tokens: how much work each is, and whose keys it needs."""

from typing import NamedTuple

import numpy as np

from ...masks import FlashMask
from ...masks.runs import Ints
from .spans import Spans, run_bounds, spans_by_label


class Needs(NamedTuple):
    """The keys that are seen from outside the team that holds them."""

    by_pair: dict[tuple[int, int], Spans]
    """By ``(owner, reader)``. Pairs that need nothing are left out."""
    by_owner: dict[int, Spans]
    """The same, for all readers together."""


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
    # A stretch is a run of tokens on one team. Neighbouring columns that reach the same stretches are treated as one.
    stretches = run_bounds(teams)
    holders = teams[stretches[:-1]]
    stretch_of = np.arange(len(holders), dtype=np.int32).repeat(np.diff(stretches))
    starts, ends = (rows.reshape(-1, len(teams)) for rows in (mask.starts, mask.ends))
    first, stop = stretch_of[starts], np.where(ends > 0, stretch_of[ends - 1] + 1, 0)
    bounds = run_bounds(np.vstack([first, stop, teams]))
    reach = np.stack([first, stop]).take(bounds[:-1], axis=2).astype(np.intp)
    owners = teams[bounds[:-1]]

    by_pair, by_anyone = {}, np.zeros(len(owners), np.bool_)
    for reader in np.unique(holders).tolist():
        held_before, held_after = np.append(0, holders == reader).cumsum(dtype=np.int32).take(reach)
        wanted = (held_after > held_before).any(axis=0) & (owners != reader)
        by_anyone |= wanted
        for owner, keys in spans_by_label((owners + 1) * wanted - 1, bounds).items():
            by_pair[owner, reader] = keys
    return Needs(by_pair, spans_by_label((owners + 1) * by_anyone - 1, bounds))
