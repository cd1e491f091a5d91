"""Packing a stream of samples, through a buffer of bounded size."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._core.checks import host_array
from .answers import read_tree
from .bins import Histogram, plan_row
from .documents import require_shape
from .fields import Fields, as_fields, naming_sample, nested_shape, require_ids
from .pieces import cut_sample


class SizedSample(NamedTuple):
    """A sample, or a piece of one, that waits for a row."""

    length: int  # the tokens that it takes up in a row
    sample: object
    fingerprint: list[object]  # as it was when the sample was read


def sized_samples(samples: Iterable[object], capacity: int, too_long: str) -> Iterator[SizedSample]:
    """Yield each sample that has a token, or its pieces if it is longer than a row. An error names the sample."""
    for number, sample in enumerate(samples):
        with naming_sample(number, "stream"):
            for length, piece in _fit_sample(sample, capacity, too_long):
                yield SizedSample(length, piece, _fingerprint(piece))


def fill_stream_rows(samples: Iterable[SizedSample], capacity: int, buffer_size: int) -> Iterator[list[object]]:
    """Yield a row whenever the buffer is full, and then the rows of what is left in it."""
    buffer = _Buffer()
    for number, sized in enumerate(samples):
        buffer.add(number, sized)
        if len(buffer) == buffer_size:
            yield buffer.take_row(capacity)
    while len(buffer):
        yield buffer.take_row(capacity)


class _Buffer:
    """The samples that wait for a row, which can be found by age and by length."""

    def __init__(self) -> None:
        self._samples: OrderedDict[int, SizedSample] = OrderedDict()  # by their numbers, oldest first
        self._numbers_by_length: defaultdict[int, deque[int]] = defaultdict(deque)
        self._histogram = Histogram(np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self._samples)

    def add(self, number: int, sized: SizedSample) -> None:
        self._samples[number] = sized
        self._numbers_by_length[sized.length].append(number)
        self._histogram.add(sized.length)

    def take_row(self, capacity: int) -> list[object]:
        """Remove and return the oldest sample, with those that best fill the rest of its row, in the stream's order.

        Beginning with the oldest keeps an awkward length from waiting for ever. With lengths 3 6 4 7 at a capacity of
        10, the 3 leaves room for the 7, and the next row holds 6 and 4.
        """
        oldest_length = next(iter(self._samples.values())).length
        numbers = [self._take_number(oldest_length)]
        pattern = plan_row(self._histogram, capacity - oldest_length)
        numbers += [self._take_number(length) for length, count in pattern.items() for _ in range(count)]
        return [_unchanged_sample(self._samples.pop(number)) for number in sorted(numbers)]

    def _take_number(self, length: int) -> int:
        """Return the number of the oldest sample of ``length``, which then no longer counts as waiting."""
        self._histogram.remove(length, 1)
        numbers = self._numbers_by_length[length]
        if len(numbers) == 1:
            del self._numbers_by_length[length]
        return numbers.popleft()


def _fingerprint(sample: object) -> list[object]:
    """Return the number of a sample's ids, and three of them. That costs the same at any length."""
    fields = sample if isinstance(sample, dict) else as_fields(sample)  # A copy would double the cost.
    name = "input_ids" if fields.get("prompt_ids") is None else "prompt_ids"
    ids = fields.get(name)
    if hasattr(ids, "shape"):
        ids = host_array(name, ids)
    if ids is None or not len(ids):
        return []
    return [len(ids), ids[0], ids[len(ids) // 2], ids[-1]]


def _unchanged_sample(sized: SizedSample) -> object:
    """Return a sample that has waited. A stream that refills one object would give its last contents many times."""
    if _fingerprint(sized.sample) != sized.fingerprint:
        raise ValueError(
            "a sample's ids changed while it waited in pack_stream's buffer, which does not copy it; "
            "yield a new dictionary and new ids for each sample"
        )
    return sized.sample


def _fit_sample(sample: object, capacity: int, too_long: str) -> Iterator[tuple[int, object]]:
    """Yield the sample or its pieces, each after its number of tokens. A sample with no token yields nothing."""
    fields = as_fields(sample)
    real = _real_columns(fields)
    length = int(np.count_nonzero(real))
    if length <= capacity:
        if length:
            yield length, sample
        return
    if too_long == "error":
        raise ValueError(
            f"it has {length} tokens, over the capacity of {capacity}; "
            "raise capacity, or pass too_long='split' or too_long='truncate'"
        )

    # Padding takes no room, so a piece begins at every `capacity` real tokens.
    bounds = [0, *np.flatnonzero(real)[capacity::capacity].tolist(), len(real)]
    if too_long == "truncate":
        bounds = bounds[:2]
    for number, piece in enumerate(cut_sample(sample, len(real), bounds)):
        yield min(capacity, length - number * capacity), piece


def _real_columns(fields: Fields) -> np.ndarray:
    """Return boolean ``[length]``, which is True for each of the sample's tokens that the collator keeps."""
    require_ids(fields)
    if "prompt_ids" in fields:
        return np.ones(sum(len(node.ids) for node in read_tree(fields)), bool)
    shape = nested_shape(fields["input_ids"])
    if len(shape) != 1:
        raise ValueError(f"input_ids must be a flat list of integers, got {fields['input_ids']!r:.60}")
    if "attention_mask" not in fields:
        return np.ones(shape, bool)
    mask = host_array("attention_mask", fields["attention_mask"])
    if mask.ndim > 1:  # In a dense mask, a real token sees itself.
        mask = mask.diagonal(axis1=-2, axis2=-1).reshape(-1)
    return require_shape("attention_mask", mask, shape) != 0
