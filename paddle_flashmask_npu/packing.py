"""Choosing which documents share a row."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike

from ._batching.bins import fill_rows
from ._batching.pieces import TOO_LONG, Pieces, cut_sample, plan_pieces
from ._batching.streams import fill_stream_rows, sized_samples
from ._core.arrays import ceil_div
from ._core.checks import MAX_TOKENS, check_bool, check_choice, check_int
from ._core.old_pickles import moved_names
from ._core.untraced import untraced

__all__ = ["PackedBatchSampler", "pack_documents", "pack_stream"]

__getattr__ = moved_names(__name__)

_MAX_REPLICAS = 2**20


@untraced
def pack_documents(lengths: ArrayLike, capacity: int, *, too_long: str = "error") -> list[list[int]]:
    """Share documents out among few rows of ``capacity`` tokens. The same input always gives the same result.

    Args:
        lengths: The number of tokens in each document: integers ``[documents]``, as a list, an array or a tensor.
        capacity: The most tokens in a row.
        too_long: What happens to a document that is longer than a row. ``"error"`` refuses it, and ``"truncate"``
            gives it one row. ``"split"`` cuts it every ``capacity`` tokens, and its number then appears once for each
            piece, in order.

    Returns:
        A list for each row, with the numbers of its documents.

    Raises:
        ValueError: If a document is longer than a row, and ``too_long`` is ``"error"``.

    Example:
        >>> fm.pack_documents([6, 3, 7, 4], capacity=10)
        [[2, 1], [0, 3]]
        >>> fm.pack_documents([3, 15], capacity=10, too_long="split")
        [[1], [1, 0]]
    """
    pieces = plan_pieces(lengths, capacity, too_long)
    order, row_bounds = fill_rows(pieces.lengths, pieces.capacity)
    documents = pieces.documents[order].tolist()
    return [documents[start:stop] for start, stop in pairwise(row_bounds.tolist())]


def pack_stream(
    samples: Iterable[object], capacity: int, *, buffer_size: int = 1000, too_long: str = "error"
) -> Iterator[list[object]]:
    """Pack a stream of any length into rows of ``capacity`` tokens, reading it only as the rows are asked for.

    Each row takes the oldest sample in a buffer, and the others that best fill it. Every sample comes out once, within
    ``buffer_size`` rows of being read. One with no token is left out. The same stream always gives the same rows.

    Args:
        samples: Any iterable of the samples that `FlashMaskCollator` takes. Each counts for the tokens that it takes
            up in a row, so padding is free, and a shared prompt counts once.
        capacity: The most tokens in a row.
        buffer_size: The most samples that wait for a row. Rows are full only if it holds several rows' worth.
        too_long: What happens to a sample that is longer than a row. ``"error"`` refuses it, ``"truncate"`` keeps its
            first ``capacity`` tokens, and ``"split"`` cuts it into samples of at most that many.

    Returns:
        An iterator that gives a list of samples for each row, in the stream's order. Uncut samples are not copied.

    Raises:
        ValueError: While iterating, if a sample has no ids, or is too long and can't be cut. The message names it.

    Example:
        >>> samples = ([token] * length for token, length in enumerate([1, 3, 2, 4]))
        >>> list(fm.pack_stream(samples, capacity=5))
        [[[0], [3, 3, 3, 3]], [[1, 1, 1], [2, 2]]]
    """
    capacity = check_int("capacity", capacity, minimum=1, maximum=MAX_TOKENS)
    buffer_size = check_int("buffer_size", buffer_size, minimum=1)
    check_choice("too_long", too_long, TOO_LONG)
    if isinstance(samples, Mapping | str) or not (isinstance(samples, Iterable) or hasattr(samples, "__getitem__")):
        raise TypeError(f"samples must be an iterable of samples, got {type(samples).__name__} {samples!r:.60}")
    return fill_stream_rows(sized_samples(samples, capacity, too_long), capacity, buffer_size)


class PackedBatchSampler(paddle.io.DistributedBatchSampler):
    """A batch sampler that gives the samples of one packed row in each step, for `FlashMaskCollator`.

    Every rank has ``len(sampler)`` steps in every epoch. The order depends only on ``seed`` and the epoch.

    Args:
        lengths: The number of tokens that each sample of the dataset takes up: integers ``[documents]``.
        capacity: The most tokens in a step.
        shuffle: Whether each epoch reorders the rows, and lets documents of equal length change rows.
        seed: The seed of the shuffle. It must be the same on every rank.
        num_replicas: The number of data-parallel ranks. The default is the size of the whole job.
        rank: This process's rank among them. The default is its rank in the whole job.
        drop_last: Whether to leave out the rows that don't divide among the ranks. Otherwise some rows are halved to
            make up the number, and documents repeat only if there are too few for every rank to have one.
        too_long: ``"error"``, ``"split"`` or ``"truncate"``, as in `pack_documents`. With the last two, load the
            samples from ``sampler.cut(dataset)``.

    Raises:
        ValueError: If every document is empty, if one is too long, or if ``drop_last`` leaves no step.

    Example:
        >>> list(fm.PackedBatchSampler([6, 3, 7, 4], capacity=10, shuffle=False))
        [[2, 1], [0, 3]]
        >>> list(fm.PackedBatchSampler([6, 3, 7, 4], capacity=10, shuffle=False, num_replicas=2, rank=1))
        [[0, 3]]
    """

    def __init__(
        self,
        lengths: ArrayLike,
        capacity: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last: bool = False,
        too_long: str = "error",
    ) -> None:
        if num_replicas is None:
            num_replicas = paddle.distributed.get_world_size()
        if rank is None:
            rank = paddle.distributed.get_rank()
        # The base class is there for trainers to recognise. Its constructor wants a dataset, so we set its fields.
        self.nranks = check_int("num_replicas", num_replicas, minimum=1, maximum=_MAX_REPLICAS)
        self.local_rank = check_int("rank", rank, maximum=self.nranks - 1)
        self.shuffle = check_bool("shuffle", shuffle)
        self.drop_last = check_bool("drop_last", drop_last)
        self.batch_size = 1

        # Pickles store these attributes by name, so the names must stay.
        self._seed = check_int("seed", seed)
        self._pieces = plan_pieces(lengths, capacity, too_long)
        nonempty_pieces = int(np.count_nonzero(self._pieces.lengths))
        if not nonempty_pieces:
            raise ValueError("lengths must list at least one document that is not empty")
        # Row i holds the pieces _order[_bounds[i] : _bounds[i + 1]].
        self._order, row_bounds = fill_rows(self._pieces.lengths, self._pieces.capacity)
        rows = len(row_bounds) - 1
        if drop_last and rows < self.nranks:
            raise ValueError(f"drop_last=True leaves no step: the documents fill {rows} rows, for {self.nranks} ranks")
        self._steps = rows // self.nranks if drop_last else ceil_div(rows, self.nranks)
        missing_rows = self._steps * self.nranks - rows
        self._bounds = _halve_rows(row_bounds, missing_rows, nonempty_pieces)
        self.set_epoch(0)

    def set_epoch(self, epoch: int, *, step: int = 0) -> None:
        """Choose the epoch whose order the sampler gives. The sampler never moves to the next epoch by itself.

        Args:
            epoch: The epoch's number, from 0.
            step: To resume an epoch, the number of batches that this rank has already had from it.

        Raises:
            ValueError: If ``step`` exceeds the number of steps in an epoch.

        Example:
            >>> sampler = fm.PackedBatchSampler([6, 3, 7, 4], capacity=10, shuffle=False)
            >>> sampler.set_epoch(2, step=1)
            >>> list(sampler)
            [[0, 3]]
        """
        self.epoch = check_int("epoch", epoch)
        self._first_step = check_int("step", step, maximum=self._steps)

    def cut(self, dataset: paddle.io.Dataset | Sequence[Any]) -> paddle.io.Dataset:
        """Return a view of ``dataset`` in which the long documents are split or truncated.

        Each piece is a sample of its own. Its labels, loss masks and other per-token fields are cut with its ids.

        Args:
            dataset: The samples whose ``lengths`` the sampler was given, in the same order.

        Returns:
            A dataset with one sample for each number that the sampler gives.

        Raises:
            ValueError: If the dataset has another size. Loading a piece raises it if the sample has another length,
                or has images or several answers, which can't be cut.

        Example:
            >>> sampler = fm.PackedBatchSampler([5], capacity=3, shuffle=False, too_long="split")
            >>> pieces = sampler.cut([[1, 2, 3, 4, 5]])
            >>> [pieces[number].tolist() for row in sampler for number in row]
            [[1, 2, 3], [4, 5]]
        """
        if len(dataset) != len(self._pieces.whole_lengths):
            raise ValueError(f"dataset has {len(dataset)} samples, but lengths had {len(self._pieces.whole_lengths)}")
        return _CutDataset(dataset, self._pieces)

    def __len__(self) -> int:
        """Return the number of steps in a whole epoch."""
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        """Return this rank's remaining steps of the epoch. Each is a list of the numbers of one row's samples."""
        order = self._order
        rows = np.arange(len(self._bounds) - 1)
        if self.shuffle:
            rng = np.random.default_rng([self._seed, self.epoch])
            order = _shuffle_equal_lengths(order, self._pieces.lengths, rng)
            rows = rng.permutation(rows)
        # np.resize drops the rows that are left over, or repeats the first ones if there are too few.
        rows_by_step = np.resize(rows, (self._steps, self.nranks))
        own_rows = rows_by_step[self._first_step :, self.local_rank]
        return (order[self._bounds[row] : self._bounds[row + 1]].tolist() for row in own_rows)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes as plain data, so that a pickle names no private class."""
        return vars(self) | {"_pieces": vars(self._pieces)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["_pieces"], dict):  # Version 0.1.0 stored the object itself.
            self._pieces = Pieces(**state["_pieces"])


class _CutDataset(paddle.io.Dataset):
    """A dataset with one sample for each piece. A sample is cut when it is loaded."""

    def __init__(self, dataset: paddle.io.Dataset | Sequence[Any], pieces: Pieces) -> None:
        self._dataset = dataset
        self._pieces = pieces

    def __len__(self) -> int:
        return len(self._pieces.lengths)

    def __getitem__(self, piece: int) -> object:
        document = int(self._pieces.documents[piece])
        document_length = int(self._pieces.whole_lengths[document])
        start = int(self._pieces.starts[piece])
        length = int(self._pieces.lengths[piece])
        sample = self._dataset[document]
        if length == document_length:
            return sample
        return next(cut_sample(sample, document_length, [start, start + length]))

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Store the call that makes this view, so that a pickle names no private class."""
        pieces = self._pieces
        too_long = "split" if len(pieces.lengths) > len(pieces.whole_lengths) else "truncate"
        sampler = PackedBatchSampler(pieces.whole_lengths, pieces.capacity, num_replicas=1, rank=0, too_long=too_long)
        return PackedBatchSampler.cut, (sampler, self._dataset)


def _halve_rows(bounds: np.ndarray, count: int, nonempty_documents: int) -> np.ndarray:
    """Make up to ``count`` more rows, by halving again and again the row with the most documents.

    ``bounds`` is ``[rows + 1]``, and so is the result: 0 4 5 with a count of 1 gives 0 2 4 5. Empty documents come
    after the first ``nonempty_documents``. They are not counted, so that every row keeps a token.
    """
    nonempty_bounds = np.minimum(bounds, nonempty_documents).tolist()
    # The heap gives its smallest entry first, so each row is (-documents, start).
    heap = [(-(stop - start), start) for start, stop in pairwise(nonempty_bounds)]
    heapq.heapify(heap)
    new_bounds = []
    for _ in range(count):
        negative_size, start = heapq.heappop(heap)
        size = -negative_size
        if size < 2:
            break
        first_half = size // 2
        new_bounds.append(start + first_half)
        heapq.heappush(heap, (-first_half, start))
        heapq.heappush(heap, (-(size - first_half), start + first_half))
    return np.sort([*bounds.tolist(), *new_bounds])


def _shuffle_equal_lengths(order: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ``order``, a list of document numbers, with the documents of each length shuffled among themselves.

    Every slot keeps its length, so every row stays as full as it was.
    """
    shuffled = rng.permutation(len(order))
    documents_by_length = shuffled[np.argsort(lengths[shuffled], kind="stable")]
    slots_by_length = np.argsort(lengths[order], kind="stable")
    new_order = np.empty_like(order)
    new_order[slots_by_length] = documents_by_length
    return new_order
