"""The mask of a tree of token sequences, in time that follows its runs however deep the tree is."""

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Ints, concat_ranges
from .._core.checks import MAX_TOKENS, integer_list
from .._core.untraced import untraced
from .families import checked_lengths
from .flashmask import FlashMask, from_column_runs, from_runs
from .ragged import ColumnRuns, check_run_count, collect, offsets_of


@untraced
def tree(parents: ArrayLike, lengths: ArrayLike | None = None) -> FlashMask:
    """Return the mask of a tree or a forest, in which a node sees its ancestors, and itself causally.

    It serves the draft trees of speculative decoding, and prefixes that are shared at several levels. The nodes' tokens
    lie end to end in the order of the list, which may be breadth first, depth first or any other.

    Args:
        parents: Integers ``[nodes]``: each node's parent, or -1 for a root.
        lengths: Integers ``[nodes]``: the tokens in each node. By default each has one.

    Returns:
        A square mask of ``sum(lengths)`` tokens.

    Raises:
        ValueError: If a parent is no node, a node is its own ancestor, or the two lists differ in length.

    Example:
        The root has the children 1 and 2, and those have the children 3 and 4.

        >>> print(fm.masks.tree([-1, 0, 0, 1, 2]).to_dense()[0, 0].astype(int))
        [[1 0 0 0 0]
         [1 1 0 0 0]
         [1 0 1 0 0]
         [1 1 0 1 0]
         [1 0 1 0 1]]
    """
    parents = integer_list("parents", parents, minimum=-1, longest=MAX_TOKENS)
    nodes = len(parents)
    parents = integer_list("parents", parents, minimum=-1, maximum=nodes - 1)
    lengths = np.ones(nodes, np.int64) if lengths is None else checked_lengths("lengths", lengths)
    if len(lengths) != nodes:
        raise ValueError(f"lengths needs one entry for each of {nodes} nodes, got {len(lengths)}")

    tokens = int(lengths.sum())
    subtrees = _subtree_rows(_Ancestry(parents), lengths)
    check_run_count(int(subtrees.counts() @ lengths))
    runs = collect(subtrees.parts(np.arange(nodes).repeat(lengths)), tokens)
    seen_by_subtree = from_column_runs(runs, (1, 1, tokens, tokens), causal=True)

    own_node_start = (lengths.cumsum() - lengths).repeat(lengths)
    causal_in_own_node = from_runs([(0, own_node_start), (np.arange(tokens), tokens)], tokens, causal=True)
    return seen_by_subtree & causal_in_own_node


class _Ancestry:
    """Finds ancestors by jumps of 1, 2, 4, ... generations. One extra node, the last, is the parent of all roots."""

    def __init__(self, parents: Ints) -> None:
        self.top = len(parents)
        jump = np.append(np.where(parents < 0, self.top, parents), self.top)
        self.depth = (np.arange(self.top + 1) != self.top).astype(np.int64)
        # _jumps[level][node] is the ancestor 2**level generations up, or the top.
        self._jumps = [jump]
        while (jump != self.top).any():
            if len(self._jumps) > self.top.bit_length():
                looping = jump[jump != self.top].min()
                raise ValueError(f"parents must describe a tree, but node {looping} is its own ancestor")
            self.depth = self.depth + self.depth[jump]
            jump = jump[jump]
            self._jumps.append(jump)

    def ancestor(self, nodes: Ints, generations: Ints) -> Ints:
        """Return the ancestor of each node that is so many generations above it."""
        for level, jump in enumerate(self._jumps):
            nodes = np.where((generations >> level) & 1, jump[nodes], nodes)
        return nodes

    def common_depth(self, first: Ints, second: Ints) -> Ints:
        """Return, for each pair of nodes, the depth of the deepest node that has both in its subtree."""
        depth = np.minimum(self.depth[first], self.depth[second])
        first = self.ancestor(first, self.depth[first] - depth)
        second = self.ancestor(second, self.depth[second] - depth)
        for jump in reversed(self._jumps):
            still_apart = jump[first] != jump[second]
            first = np.where(still_apart, jump[first], first)
            second = np.where(still_apart, jump[second], second)
        return self.depth[first] - (first != second)


def _subtree_rows(ancestry: _Ancestry, lengths: Ints) -> ColumnRuns:
    """Return, for each node, the runs of rows that belong to it or to its descendants.

    Going down the rows from one node to the next, we leave the subtrees that hold only the first, which ends a run of
    each, and enter those that hold only the second. With the parents ``[-1, 0, 0, 1, 2]`` and one token in each node::

        row      0    1    2    3      4      5
        leave              1    2      3, 1   4, 2, 0
        enter    0    1    2    3, 1   4, 2

    So node 1 has the runs [1, 2) and [3, 4).
    """
    present = np.flatnonzero(lengths)
    rows = offsets_of(lengths[present])
    above = np.append(ancestry.top, present)
    below = np.append(present, ancestry.top)
    common_depth = ancestry.common_depth(above, below)

    def crossings(nodes: Ints) -> tuple[Ints, Ints]:
        """Return the subtrees that hold only this side of each boundary, and its row, sorted by subtree and row."""
        counts = ancestry.depth[nodes] - common_depth
        check_run_count(int(counts.sum()))
        subtrees = ancestry.ancestor(nodes.repeat(counts), concat_ranges(0, counts))
        order = np.argsort(subtrees, kind="stable")
        return subtrees[order], rows.repeat(counts)[order]

    subtrees, starts = crossings(below)
    _, ends = crossings(above)
    return ColumnRuns(offsets=offsets_of(np.bincount(subtrees, minlength=len(lengths))), starts=starts, ends=ends)
