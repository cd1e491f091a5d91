"""A mask's geometry: the rectangles, triangles and bands that it is made of."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints

_MANY_PIECES = 2**16


@dataclass(frozen=True)
class Pieces:
    """Regions of a mask. Each field is an array with one entry for each piece.

    A piece is a rectangle, less a triangle at its top right and one at its bottom left. Either may be empty::

                left    right
        top     x x x . .       `hidden_above` is 2
                x x x x .
                . x x x x       `hidden_below` is 1
        bottom

    Within rows ``top..bottom`` and columns ``left..right``, both half open, row ``i`` sees column ``j`` when
    ``min_offset <= j - i <= max_offset`` or ``j < prefix_end``. Every row sees something and every column is seen, as
    the operator demands of a sequence. Where a triangle is empty, its offset is that of the rectangle's corner.
    """

    top: Ints
    bottom: Ints
    left: Ints
    right: Ints
    min_offset: Ints
    max_offset: Ints
    prefix_end: Ints
    """Every row sees the columns before this one. It is ``left`` or less where there is no prefix."""
    run: Ints
    """A column may have several runs of visible rows. This says which of them the piece came from."""
    parent: Ints
    """The number, in the result of `find_pieces`, of the piece that this one was cut from."""
    padding_rows: Ints
    """How many of the last rows are only there to make the piece square. Their results are thrown away."""

    def __len__(self) -> int:
        return len(self.top)

    def __getitem__(self, index: int | slice | list[int] | Ints) -> "Pieces":
        """Return some of the pieces, chosen as from a NumPy array."""
        if isinstance(index, np.ndarray) and index.dtype == bool and index.all():
            return self
        return Pieces(**{field.name: getattr(self, field.name)[index] for field in fields(self)})

    @property
    def height(self) -> Ints:
        return self.bottom - self.top

    @property
    def width(self) -> Ints:
        return self.right - self.left

    @property
    def hidden_above(self) -> Ints:
        """The side of the triangle that ``max_offset`` cuts from the top right corner."""
        corner_offset = (self.right - 1) - self.top
        return corner_offset - self.max_offset

    @property
    def hidden_below(self) -> Ints:
        """The side of the triangle that ``min_offset`` cuts from the bottom left corner."""
        corner_offset = self.left - (self.bottom - 1)
        return self.min_offset - corner_offset

    @property
    def has_prefix(self) -> NDArray[np.bool_]:
        return self.prefix_end > self.left

    @property
    def pairs(self) -> Ints:
        """The number of visible (row, column) pairs."""
        # A prefix shows again the tip of the upper triangle, where that reaches into the prefix's columns.
        columns_after_prefix = self.right - self.prefix_end
        tip = np.where(self.has_prefix, self.hidden_above - columns_after_prefix, 0).clip(min=0)
        hidden = _triangle_area(self.hidden_above) - _triangle_area(tip) + _triangle_area(self.hidden_below)
        return self.height * self.width - hidden

    def trimmed(self) -> "Pieces":
        """Return the pieces without the rows, columns and pieces that show nothing. None may have a prefix."""
        top = np.maximum(self.top, self.left - self.max_offset)
        bottom = np.minimum(self.bottom, self.right - self.min_offset)
        left = np.maximum(self.left, top + self.min_offset)
        right = np.minimum(self.right, bottom + self.max_offset)
        trimmed = replace(
            self,
            top=top,
            bottom=bottom,
            left=left,
            right=right,
            min_offset=np.maximum(self.min_offset, left - bottom + 1),
            max_offset=np.minimum(self.max_offset, right - 1 - top),
        )
        return trimmed[(top < bottom) & (left < right)]


def concat_pieces(parts: Sequence[Pieces]) -> Pieces:
    names = [field.name for field in fields(Pieces)]
    return Pieces(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})


def find_pieces(starts: Ints, ends: Ints, num_queries: int, max_in_a_row: int) -> Pieces | None:
    """Split a mask into pieces that hold each visible pair once, or return None if it falls into shreds.

    It does so if the pieces are very many, and the average row lies in more than ``max_in_a_row`` of them.

    ``starts`` and ``ends`` are ``[runs, planes, keys]``: a column is seen by the rows from its start to before its
    end. The pieces come in the order of those axes. Each is a stretch of columns that continue one another.

    Two causal documents, of three and two tokens::

        column     0 1 2 3 4
        row 0      a . . . .
        row 1      a a . . .
        row 2      a a a . .
        row 3      . . . b .
        row 4      . . . b b
        start      0 1 2 3 4
        end        3 3 3 5 5
        continues  - y y n y

    Columns 1 and 2 each start one row lower and end in the same row, so they continue piece ``a``. Column 3's end
    jumps by two rows, so it begins piece ``b``. Piece ``a`` has rows and columns ``0..3``, and offsets from -2 to 0.
    """
    _, planes, keys = starts.shape
    start = starts.reshape(-1)
    end = ends.reshape(-1)
    continues = _continues_previous_column(start, end, keys)

    # Each piece's first and last column, as indices into the flat arrays. A column that no row sees makes no piece.
    breaks = np.flatnonzero(~continues)
    first = np.append(0, breaks + 1)
    last = np.append(breaks, len(continues))
    is_seen = start[first] < end[first]
    first = first[is_seen]
    last = last[is_seen]
    if len(first) > _MANY_PIECES and (end[last] - start[first]).sum() > max_in_a_row * planes * num_queries:
        return None

    run, left = np.divmod(first, planes * keys)
    right = left + (last - first + 1)
    plane_top = left // keys * num_queries
    # The first column's last row lies on the piece's lowest diagonal, and the last column's first row on its highest.
    last_row_of_first_column = plane_top + end[first] - 1
    first_row_of_last_column = plane_top + start[last]
    return Pieces(
        top=plane_top + start[first],
        bottom=plane_top + end[last],
        left=left,
        right=right,
        min_offset=left - last_row_of_first_column,
        max_offset=(right - 1) - first_row_of_last_column,
        prefix_end=np.zeros_like(left),
        run=run,
        parent=np.arange(len(left)),
        padding_rows=np.zeros_like(left),
    )


def _continues_previous_column(start: Ints, end: Ints, keys: int) -> NDArray[np.bool_]:
    """Return, for each column but the first, whether it lies in the same piece as the column before it.

    Going right through a piece, the first visible row stays put for a while and then moves down by one at each
    column. The last visible row does the opposite: it moves down by one for a while, and then stays put.
    """
    start_step = np.diff(start)
    end_step = np.diff(end)
    start_moves = start_step == 1
    end_moves = end_step == 1
    steps_are_small = (start_moves | (start_step == 0)) & (end_moves | (end_step == 0))
    shares_a_row = start[1:] < end[:-1]
    is_seen = start[1:] < end[1:]
    continues = steps_are_small & shares_a_row & is_seen
    continues[keys - 1 :: keys] = False  # A plane's first column continues nothing.

    start_stopped_moving = start_moves[:-1] & ~start_moves[1:]
    end_began_to_move = ~end_moves[:-1] & end_moves[1:]
    continues[1:] &= ~(continues[:-1] & (start_stopped_moving | end_began_to_move))
    return continues


def with_prefixes(pieces: Pieces) -> Pieces:
    """Join each rectangle to the causal triangle, if any, that follows it and ends in the same row.

    Here ``a`` and ``b`` become one causal piece with a prefix of two columns::

        a a . .
        a a . .
        a a b .
        a a b b
    """
    before = pieces[:-1]
    after = pieces[1:]
    is_rectangle = (before.hidden_above == 0) & (before.hidden_below == 0)
    is_square = after.height == after.width
    is_triangle = is_square & (after.hidden_below == 0) & (after.max_offset == after.left - after.top)
    are_adjacent = (before.run == after.run) & (before.right == after.left)
    stand_on_one_row = (before.bottom == after.bottom) & (before.top < after.top)
    joins = np.flatnonzero(is_rectangle & is_triangle & are_adjacent & stand_on_one_row)

    triangles = after[joins]
    joined = replace(before[joins], right=triangles.right, max_offset=triangles.max_offset, prefix_end=triangles.left)
    others = np.delete(np.arange(len(pieces)), np.append(joins, joins + 1))
    return concat_pieces([joined, pieces[others]])


def without_prefixes(pieces: Pieces) -> Pieces:
    """Split each piece that has a prefix into a rectangle and a triangle. This undoes `with_prefixes`."""
    joined = pieces[pieces.has_prefix]
    boundary = joined.prefix_end
    no_prefix = np.zeros_like(boundary)
    rectangles = replace(joined, right=boundary, max_offset=boundary - 1 - joined.top, prefix_end=no_prefix)
    triangles = replace(joined, left=boundary, prefix_end=no_prefix).trimmed()
    return concat_pieces([pieces[~pieces.has_prefix], rectangles, triangles])


def runs_within(pieces: Pieces, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Return the part of a mask that these uncut pieces of it cover.

    ``starts`` and ``ends`` are the ``[runs, planes, keys]`` arrays that `find_pieces` was given. In the result, the
    columns outside the pieces are empty, and a run that is empty in every column is left out.
    """
    # In the flat arrays a piece is an interval. Count +1 where one begins and -1 where one ends, and sum.
    run_origin = pieces.run * starts[0].size
    begins = np.bincount(run_origin + pieces.left, minlength=starts.size + 1)
    finishes = np.bincount(run_origin + pieces.right, minlength=starts.size + 1)
    covered = ((begins - finishes).cumsum()[:-1] > 0).reshape(starts.shape)
    used_runs = covered.any(axis=(1, 2))
    return (starts * covered)[used_runs], (ends * covered)[used_runs]


def _triangle_area(side: Ints) -> Ints:
    return side * (side + 1) // 2
