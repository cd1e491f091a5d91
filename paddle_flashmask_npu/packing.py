"""Choosing which documents share a row."""

import heapq
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import paddle

from ._batching.bins import fill_rows
from ._batching.pieces import Pieces, cut_sample, plan_pieces
from ._core.checks import check_bool, check_int

__all__ = ["PackedBatchSampler", "pack_documents"]


def pack_documents(lengths: Any, capacity: int, *, too_long: str = "error") -> list[list[int]]:
    """Share documents out among as few rows of ``capacity`` tokens as it can. The result is deterministic.

    Args:
        lengths: integers ``[documents]``; a list, an array or a tensor.
        capacity: the most tokens in a row.
        too_long: what becomes of a document longer than a row. ``"error"`` refuses it, and ``"truncate"`` gives it one
            row. ``"split"`` cuts it every ``capacity`` tokens: its number then appears once for each piece, in order.

    Returns:
        The document numbers of each row.
    """
    pieces = plan_pieces(lengths, capacity, too_long)
    order, bounds = fill_rows(pieces.lengths, pieces.capacity)
    documents = pieces.documents[order].tolist()
    return [documents[start:stop] for start, stop in pairwise(bounds.tolist())]


class PackedBatchSampler(paddle.io.DistributedBatchSampler):
    """A batch sampler whose every step is one packed row, for `FlashMaskCollator`.

    Every rank has the same number of steps in every epoch. The order depends on ``seed`` and the epoch alone.

    Args:
        lengths: integers ``[documents]``: the tokens that each sample of the dataset takes up.
        capacity: the most tokens in a step.
        shuffle: reorder the rows in each epoch, and let documents of equal length change places.
        seed: must be the same on every rank.
        num_replicas, rank: the data-parallel size, and this process's place in it. By default those of the whole job.
        drop_last: leave out the rows that don't divide among the ranks. Otherwise some rows are halved to make up the
            number, and documents repeat only if there are too few to go round.
        too_long: as in `pack_documents`. Unless it is ``"error"``, load from ``sampler.cut(dataset)``.
    """

    def __init__(
        self,
        lengths: Any,
        capacity: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last: bool = False,
        too_long: str = "error",
    ) -> None:
        # The base class is there for trainers to recognise. Its constructor wants a dataset, so we set its fields.
        num_replicas = paddle.distributed.get_world_size() if num_replicas is None else num_replicas
        rank = paddle.distributed.get_rank() if rank is None else rank
        self.nranks = check_int("num_replicas", num_replicas, minimum=1, maximum=2**20)
        self.local_rank = check_int("rank", rank, maximum=self.nranks - 1)
        self.shuffle, self.drop_last = check_bool("shuffle", shuffle), check_bool("drop_last", drop_last)
        self.batch_size = 1
        self._seed = check_int("seed", seed)
        self._pieces = plan_pieces(lengths, capacity, too_long)
        if not self._pieces.lengths.any():
            raise ValueError("lengths must list at least one document that is not empty")
        self._order, bounds = fill_rows(self._pieces.lengths, self._pieces.capacity)
        rows = len(bounds) - 1
        if drop_last and rows < self.nranks:
            raise ValueError(f"drop_last=True leaves no step: the documents fill {rows} rows, for {self.nranks} ranks")
        self._steps = rows // self.nranks if drop_last else -(-rows // self.nranks)
        filled = self._pieces.lengths[self._order] > 0
        self._bounds = _halve_rows(bounds, self._steps * self.nranks - rows, int(filled.sum()))
        self.set_epoch(0)

    def set_epoch(self, epoch: int, *, step: int = 0) -> None:
        """Choose the epoch's order. To resume, give as ``step`` the number of batches this rank has had from it."""
        self.epoch = check_int("epoch", epoch)
        self._first_step = check_int("step", step, maximum=self._steps)

    def cut(self, dataset: Any) -> paddle.io.Dataset:
        """A view of ``dataset`` with its long documents split or truncated, numbered as this sampler numbers them."""
        if len(dataset) != len(self._pieces.whole_lengths):
            raise ValueError(f"dataset has {len(dataset)} samples, but lengths had {len(self._pieces.whole_lengths)}")
        return _CutDataset(dataset, self._pieces)

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        order, rows = self._order, np.arange(len(self._bounds) - 1)
        if self.shuffle:
            rng = np.random.default_rng([self._seed, self.epoch])
            order, rows = _swap_equals(order, self._pieces.lengths, rng), rng.permutation(rows)
        own_rows = np.resize(rows, (self._steps, self.nranks))[self._first_step :, self.local_rank]
        return (order[self._bounds[row] : self._bounds[row + 1]].tolist() for row in own_rows)


class _CutDataset(paddle.io.Dataset):
    def __init__(self, dataset: Any, pieces: Pieces) -> None:
        self._dataset, self._pieces = dataset, pieces

    def __len__(self) -> int:
        return len(self._pieces.lengths)

    def __getitem__(self, piece: int) -> Any:
        pieces = self._pieces
        document, start, length = int(pieces.documents[piece]), int(pieces.starts[piece]), int(pieces.lengths[piece])
        whole = int(pieces.whole_lengths[document])
        sample = self._dataset[document]
        return sample if length == whole else cut_sample(sample, whole, start, start + length)


def _halve_rows(bounds: np.ndarray, count: int, filled: int) -> np.ndarray:
    """Make up to ``count`` more rows, by halving those with most documents. Only the first ``filled`` are not empty."""
    edges = np.minimum(bounds, filled).tolist()
    rows = [(start - stop, start) for start, stop in pairwise(edges)]
    heapq.heapify(rows)
    middles: list[int] = []
    while len(middles) < count and rows[0][0] < -1:
        size, start = -rows[0][0], rows[0][1]
        middles.append(start + size // 2)
        heapq.heapreplace(rows, (-(size // 2), start))
        heapq.heappush(rows, (size // 2 - size, middles[-1]))
    return np.sort([*bounds.tolist(), *middles])


def _swap_equals(order: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle the documents of each length among that length's places, which leaves every row as full as it was."""
    shuffled = rng.permutation(len(order))
    swapped = np.empty_like(order)
    swapped[np.argsort(lengths[order], kind="stable")] = shuffled[np.argsort(lengths[shuffled], kind="stable")]
    return swapped
