"""Sets of tokens, stored as runs, so that a plan for every rank stays small."""

from typing import NamedTuple

import numpy as np

from ...masks.runs import Ints


class Spans(NamedTuple):
    """The tokens in ``starts[n] <= token < ends[n]``, for each ``n``."""

    starts: Ints
    ends: Ints

    @property
    def size(self) -> int:
        return int((self.ends - self.starts).sum())

    def positions(self) -> Ints:
        """int64 ``[size]``, span after span."""
        lengths = self.ends - self.starts
        return (self.starts - (lengths.cumsum() - lengths)).repeat(lengths) + np.arange(lengths.sum())


def run_bounds(values: Ints) -> Ints:
    """Where each run of equal entries along the last axis starts, and then that axis's length."""
    changes = np.atleast_2d(values[..., 1:] != values[..., :-1]).any(axis=0)
    return np.concatenate([[0], np.flatnonzero(changes) + 1, [values.shape[-1]]])


def spans_by_label(labels: Ints, bounds: Ints) -> dict[int, Spans]:
    """The tokens of each label but -1, where ``labels[n]`` is that of ``bounds[n] <= token < bounds[n + 1]``."""
    runs = run_bounds(labels)
    labels, starts, ends = labels[runs[:-1]], bounds[runs[:-1]], bounds[runs[1:]]
    order = labels.argsort(kind="stable")
    groups = np.split(order, run_bounds(labels[order])[1:-1])
    return {int(labels[group[0]]): Spans(starts[group], ends[group]) for group in groups if labels[group[0]] >= 0}
