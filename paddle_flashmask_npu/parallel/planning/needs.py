"""Which keys each Ulysses group (or single rank) needs from the others.

To stay linear in the tokens, this works on *segments*, which are consecutive tokens of one group, and on *key ranges*,
which are consecutive keys of one segment that the same segments see. Under a causal mask:

    token                     0    1    2    3    4
    group                     0    0    1    1    0
    segment                   0    0    1    1    2
    segments that see it    0..2 0..2 1..2 1..2 2..2

The key ranges are {0, 1} and {2, 3}. Key 4 is in none, as only its own segment sees it. Group 1 holds segment 1, so it
needs {0, 1} from group 0. Group 0 holds segment 2, so it needs {2, 3} from group 1.
"""

from collections.abc import Iterator

import numpy as np

from ..._core.arrays import Ints, ceil_div, concat_ranges
from ...masks import FlashMask, ragged
from ...masks.flashmask import column_runs
from ...masks.intervals import FEW_RUNS
from ...masks.ragged import RunList, column_groups, offsets_of
from .token_ranges import TokenRanges, change_points

KeysByGroup = dict[int, Ints]
"""For some groups, keys as ascending positions in the whole sequence. Groups with no key are left out."""


class Needs:
    """Counts the keys that each group needs from each other one, and lists them on request, one group at a time.

    Attributes:
        sizes: int32 ``[owner, reader]``: how many of the owner's keys the reader's queries see. The diagonal is 0.
        shared_sizes: ``[owner]``: how many of its keys any other group sees.
    """

    def __init__(self, mask: FlashMask, group_of_token: Ints, num_groups: int) -> None:
        segment_bounds = change_points(group_of_token)
        self._num_groups = num_groups
        self._segments = TokenRanges(starts=segment_bounds[:-1], ends=segment_bounds[1:])
        self._group_of_segment = group_of_token[self._segments.starts].astype(np.int16)
        num_segments = len(self._group_of_segment)

        by_group = self._group_of_segment.argsort(kind="stable")
        # Each segment as the number group * num_segments + segment, in ascending order, and then an end mark.
        numbered = self._group_of_segment[by_group].astype(np.int64) * num_segments + by_group
        self._numbered_segments = np.append(numbered, num_groups * num_segments)
        # For each segment, the one before it in its group, or -1.
        self._previous_segment = np.full(num_segments, -1, np.int32)
        same_group = np.diff(self._group_of_segment[by_group]) == 0
        self._previous_segment[by_group[1:][same_group]] = by_group[:-1][same_group]

        segment_of_token = np.arange(num_segments, dtype=np.int32).repeat(self._segments.lengths)
        # A "run" here is one of segments, and its "column" is the number of a key range.
        self._ranges, self._runs = _key_ranges(mask, segment_of_token)
        self._owner_of_range = group_of_token[self._ranges.starts].astype(np.int16)

        # Ranges that have the same owner and the same readers are counted together, under the first of them.
        first_equal = self._first_equal_ranges()
        lengths = np.bincount(first_equal, self._ranges.lengths, len(first_equal)).astype(np.int32)
        first_entries = self._owner_of_range.astype(np.intp) * num_groups
        self.sizes = np.zeros((num_groups, num_groups), np.int32)
        is_shared = np.zeros(len(lengths), np.bool_)
        for ranges, readers in self._readers(self._runs.take(lengths[self._runs.column] > 0)):
            np.add.at(self.sizes.reshape(-1), first_entries[ranges] + readers, lengths[ranges])
            is_shared[ranges] = True
        self.shared_sizes = np.bincount(self._owner_of_range, lengths * is_shared, num_groups).astype(np.int64)
        self._is_shared = is_shared[first_equal]

    def held(self) -> KeysByGroup:
        """Return all of each owner's keys, needed or not."""
        return _keys_by_group(self._segments, np.arange(len(self._group_of_segment)), self._group_of_segment)

    def shared(self, is_wanted: Ints) -> KeysByGroup:
        """Return the keys that any other group sees, for each owner that the boolean ``[owner]`` chooses."""
        ranges = np.flatnonzero(self._is_shared & is_wanted[self._owner_of_range])
        return _keys_by_group(self._ranges, ranges, self._owner_of_range[ranges])

    def read_by(self, reader: int) -> KeysByGroup:
        """Return the keys of other groups that this one's queries see, by their owner."""
        is_seen = np.zeros(len(self._owner_of_range), np.bool_)
        is_seen[self._runs.column[self._reaches(self._runs, np.array(reader))]] = True
        ranges = np.flatnonzero(is_seen & (self._owner_of_range != reader))
        return _keys_by_group(self._ranges, ranges, self._owner_of_range[ranges])

    def read_from(self, owner: int) -> KeysByGroup:
        """Return the keys of this group that others' queries see, by their reader."""
        parts = list(self._readers(self._runs.take(self._owner_of_range[self._runs.column] == owner)))
        if not parts:
            return {}
        ranges, readers = map(np.concatenate, zip(*parts, strict=True))
        in_order = ranges.argsort(kind="stable")
        return _keys_by_group(self._ranges, ranges[in_order], readers[in_order])

    def _first_equal_ranges(self) -> Ints:
        """Return, for each key range of one run, the first with that owner and run. Any other range gets itself."""
        first_equal = np.arange(len(self._owner_of_range))
        runs = self._runs.take(np.bincount(self._runs.column)[self._runs.column] == 1)
        base = len(self._group_of_segment) + 1
        codes = (self._owner_of_range[runs.column].astype(np.int64) * base + runs.start) * base + runs.end
        _, first_runs, code_numbers = np.unique(codes, return_index=True, return_inverse=True)
        first_equal[runs.column] = runs.column[first_runs[code_numbers]]
        return first_equal

    def _readers(self, runs: RunList) -> Iterator[tuple[Ints, Ints]]:
        """Yield each pair of a key range and another group that sees it once, as two arrays, a part at a time."""
        if not len(runs.column):
            return
        first_runs = change_points(runs.column)
        cost_of_range = np.add.reduceat(np.minimum(runs.end - runs.start, self._num_groups), first_runs[:-1])
        for first, end in column_groups(cost_of_range):
            part = runs.take(slice(first_runs[first], first_runs[end]))
            is_long = part.end - part.start > self._num_groups
            ranges, readers = self._readers_by_segment(part.take(~is_long))
            if is_long.any():
                long_ranges, long_readers = self._readers_by_group(part.take(is_long))
                ranges = np.concatenate([ranges, long_ranges])
                readers = np.concatenate([readers, long_readers])
            if len(part.column) > end - first:  # Several runs of one key range may reach one group.
                pairs = np.sort(ranges * self._num_groups + readers)
                ranges, readers = np.divmod(pairs[change_points(pairs)[:-1]], self._num_groups)
            is_foreign = readers != self._owner_of_range[ranges]
            yield ranges[is_foreign], readers[is_foreign]

    def _readers_by_segment(self, runs: RunList) -> tuple[Ints, Ints]:
        """Return the key range and the group for each group in each run. It looks at every segment of a run."""
        lengths = runs.end - runs.start
        segments = concat_ranges(runs.start, lengths)
        is_first_of_group = self._previous_segment[segments] < runs.start.repeat(lengths)
        return runs.column.repeat(lengths)[is_first_of_group], self._group_of_segment[segments[is_first_of_group]]

    def _readers_by_group(self, runs: RunList) -> tuple[Ints, Ints]:
        """Return what `_readers_by_segment` does. It looks at every group, which is less work for a long run."""
        groups, run_numbers = self._reaches(runs, np.arange(self._num_groups)[:, None]).nonzero()
        return runs.column[run_numbers], groups

    def _reaches(self, runs: RunList, groups: Ints) -> Ints:
        """Return whether each run holds a segment of a group. ``groups`` broadcasts against the runs."""
        first_number = groups.astype(np.int64) * len(self._group_of_segment)
        next_of_group = self._numbered_segments[self._numbered_segments.searchsorted(first_number + runs.start)]
        return next_of_group < first_number + runs.end


def _key_ranges(mask: FlashMask, segment_of_token: Ints) -> tuple[TokenRanges, RunList]:
    """Return the key ranges that other segments see, and the runs of segments that see each, in any head or row."""
    planes = mask.shape[0] * mask.shape[1]
    no_entries = np.zeros(0, np.int64)
    ranges = [TokenRanges(starts=no_entries, ends=no_entries)]
    range_runs = [RunList(column=no_entries, start=no_entries.astype(np.int32), end=no_entries.astype(np.int32))]
    num_ranges = 0
    for row_runs in _runs_by_key(mask):
        part = _as_segment_runs(row_runs, planes, segment_of_token)
        if len(part.column):
            part_ranges, part = _join_equal_keys(part, segment_of_token)
            ranges.append(part_ranges)
            range_runs.append(part._replace(column=part.column + num_ranges))
            num_ranges += len(part_ranges.starts)
    return (
        TokenRanges(*map(np.concatenate, zip(*ranges, strict=True))),
        RunList(*map(np.concatenate, zip(*range_runs, strict=True))),
    )


def _runs_by_key(mask: FlashMask) -> Iterator[RunList]:
    """Yield a mask's runs, a few keys at a time. A key has one column for each *plane*: a batch row and head."""
    planes = mask.shape[0] * mask.shape[1]
    if mask.max_runs > FEW_RUNS:
        runs = column_runs(mask)
        for first, end in column_groups(runs.counts().reshape(planes, -1).sum(axis=0)):
            columns = np.arange(first, end)[:, None] + np.arange(planes) * mask.num_keys
            yield runs.pick(columns.ravel(), first * planes)
        return
    slots = mask.starts.shape[2]
    keys_at_once = ceil_div(ragged.RUNS_AT_ONCE, planes * slots)
    for first in range(0, mask.num_keys, keys_at_once):
        starts = np.moveaxis(mask.starts[..., first : first + keys_at_once], 3, 0).ravel()
        ends = np.moveaxis(mask.ends[..., first : first + keys_at_once], 3, 0).ravel()
        used = np.flatnonzero(ends)
        yield RunList(column=first * planes + used // slots, start=starts[used], end=ends[used])


def _as_segment_runs(runs: RunList, planes: int, segment_of_token: Ints) -> RunList:
    """Turn the runs of rows in column ``key * planes + plane`` into each key's runs of segments.

    Runs that touch are joined, and one that stays in its key's own segment is left out.
    """
    keys = runs.column // planes
    first = segment_of_token[runs.start]
    end = segment_of_token[runs.end - 1] + 1
    leaves_segment = (end - first > 1) | (first != segment_of_token[keys])
    runs = RunList(column=runs.column, start=first, end=end).take(leaves_segment)
    is_first = np.ones(len(runs.column), np.bool_)
    is_first[1:] = (runs.column[1:] != runs.column[:-1]) | (runs.start[1:] > runs.end[:-1])
    is_last = np.roll(is_first, -1)
    return RunList(column=runs.column[is_first] // planes, start=runs.start[is_first], end=runs.end[is_last])


def _join_equal_keys(runs: RunList, segment_of_token: Ints) -> tuple[TokenRanges, RunList]:
    """Join neighbouring keys of one segment that have equal runs. Return those key ranges, and one copy of the runs."""
    first_runs = change_points(runs.column)
    counts = np.diff(first_runs)
    keys = runs.column[first_runs[:-1]]
    # If the key before has as many runs, then this is the run that must be equal.
    twin = np.maximum(np.arange(len(runs.column)) - counts.repeat(counts), 0)
    differs = (runs.start != runs.start[twin]) | (runs.end != runs.end[twin])
    starts_range = np.logical_or.reduceat(differs, first_runs[:-1])
    starts_range[0] = True
    starts_range[1:] |= (np.diff(keys) > 1) | (np.diff(counts) != 0) | (np.diff(segment_of_token[keys]) != 0)

    ranges = TokenRanges(starts=keys[starts_range], ends=keys[np.roll(starts_range, -1)] + 1)
    range_numbers = np.arange(len(ranges.starts)).repeat(counts[starts_range])
    return ranges, runs.take(starts_range.repeat(counts))._replace(column=range_numbers)


def _keys_by_group(ranges: TokenRanges, chosen: Ints, groups: Ints) -> KeysByGroup:
    """Return the tokens of the ranges with the ascending numbers ``chosen``, each under its entry of ``groups``."""
    if not len(chosen):
        return {}
    order = groups.astype(np.int16).argsort(kind="stable")  # NumPy sorts only narrow integers in linear time.
    sorted_ranges = TokenRanges(starts=ranges.starts[chosen[order]], ends=ranges.ends[chosen[order]])
    first_ranges = change_points(groups[order])[:-1]
    keys = np.split(sorted_ranges.positions(), offsets_of(sorted_ranges.lengths)[first_ranges[1:]])
    return dict(zip(groups[order[first_ranges]].tolist(), keys, strict=True))
