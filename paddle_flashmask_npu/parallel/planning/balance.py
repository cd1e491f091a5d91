"""The adaptive placement: equal tokens and equal work, with few documents cut.

What is left of the documents lies on one line, from light to heavy. Each team takes tokens from both ends of the
line, in the proportion that gives it a fair share of the work. The heavy end is the tail of the heaviest document,
so that document goes to as few teams as possible. The light end is short documents, which are taken whole.
"""

import numpy as np

from ..._core.arrays import Ints
from .spans import Spans, run_bounds

SLACK = 0.01
"""How far a team's work may be from its share, if that saves cutting a document."""
CELLS_PER_TEAM = 16
"""Inside a document, tokens are ordered by work in cells of this fraction of a team's tokens."""
DOCUMENTS_PER_TEAM = 256
"""Shorter documents than this fraction of a team's tokens stick together, which bounds the planning time."""


def balanced_teams(work: Ints, bounds: Ints, sizes: Ints) -> Ints:
    """int16 ``[tokens]``: each token's team, given each token's work, the documents' bounds and the teams' sizes."""
    bounds = _thinned(bounds, max(int(sizes[0]) // DOCUMENTS_PER_TEAM, 1))
    order = _lightest_first(work, bounds, max(int(sizes[0]) // CELLS_PER_TEAM, 1))
    # From here on, a token is known by its place in that order.
    work = work[order]
    work_before = np.append(0, work.cumsum())
    teams, left = np.empty(len(work), np.int16), Spans(bounds[:-1], bounds[1:])
    for team, size in enumerate(sizes[sizes > 0].tolist()):
        totals = work_before[left.ends] - work_before[left.starts]
        line = (totals / (left.ends - left.starts)).argsort(kind="stable")
        left = Spans(left.starts[line], left.ends[line])
        light, heavy = _between(left, 0, size), _between(left, left.size - size, left.size)
        count = _light_count(work, light, heavy, totals.sum() / np.count_nonzero(sizes[team:]))
        teams[order[light.positions()[:count]]] = teams[order[heavy.positions()[count:]]] = team
        left = _between(left, count, left.size - size + count)
    return teams


def _light_count(work: Ints, light: Spans, heavy: Spans, share: float) -> int:
    """How many tokens to take from the start of ``light``. The rest come from the end of ``heavy``."""
    light_work, heavy_work = work[light.positions()], work[heavy.positions()]
    error = np.abs(heavy_work.sum() + np.append(0, (light_work - heavy_work).cumsum()) - share)
    cuts = np.full(len(error), 2)
    for end in (light, heavy):
        cuts[(end.ends - end.starts).cumsum()[:-1]] -= 1
    cuts[[0, -1]] = 1
    fair = error <= max(SLACK * share, error.min())
    return int(np.where(fair & (cuts == cuts[fair].min()), error, np.inf).argmin())


def _between(line: Spans, first: int, stop: int) -> Spans:
    """The tokens that lie from ``first`` to ``stop`` along the line."""
    lengths = line.ends - line.starts
    before = lengths.cumsum() - lengths
    starts, ends = (line.starts + np.clip(edge - before, 0, lengths) for edge in (first, stop))
    return Spans(starts[starts < ends], ends[starts < ends])


def _thinned(bounds: Ints, spacing: int) -> Ints:
    """The first and the last bound of every ``spacing`` tokens."""
    runs = run_bounds(bounds // spacing)
    return np.union1d(bounds[runs[:-1]], bounds[runs[1:] - 1])


def _lightest_first(work: Ints, bounds: Ints, cell: int) -> Ints:
    """The tokens, with each document's cells sorted by work. Causal documents and windows keep their order."""
    edges = np.union1d(bounds, np.arange(0, len(work), cell))
    means = np.add.reduceat(work, edges[:-1]) / np.diff(edges)
    order = np.lexsort((means, bounds.searchsorted(edges[:-1], side="right")))
    return Spans(edges[:-1][order], edges[1:][order]).positions()
