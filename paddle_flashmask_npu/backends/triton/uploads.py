"""A mask's tables on a device. Those of all kernels go in one upload, and the mask keeps them for later calls."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.cache import LruCache
from ...masks.immutable import Immutable
from . import tables
from .device import Array, Device, upload_together
from .tile_sizes import TileSize

_SCHEDULE_ARRAYS = ("tasks", "spans", "patterns", "bits")
_block_mask_owners = LruCache(16)


class Work(NamedTuple):
    """What one kernel wants of `tables.schedule`."""

    size: TileSize
    by_keys: bool = False
    most_splits: int = 1


class DeviceSchedule(NamedTuple):
    """A `tables.TileSchedule` whose arrays are on the device, under the names of the kernels' arguments."""

    size: TileSize
    arrays: dict[str, Array]
    splits_blocks: bool

    @property
    def program_heads(self) -> int:
        """The query heads that each program serves."""
        return self.arrays["tasks"].shape[1]


def tables_for(
    device: Device, pattern: tables.Pattern, batch: int, heads: int, kv_heads: int, work: tuple[Work, ...]
) -> tuple[dict[str, Array], list[DeviceSchedule]]:
    """Return the tables that all kernels share, by their arguments' names, and a schedule for each kernel."""

    def build() -> tuple[dict[str, Array], list[DeviceSchedule]]:
        schedules = [
            tables.schedule(
                pattern, batch, heads, heads // kv_heads, size.block_m, size.block_n, by_keys,
                processors=device.processors, most_splits=most_splits,
            )
            for size, by_keys, most_splits in work
        ]  # fmt: skip
        return _upload(device, _shared_tables(pattern), schedules, work)

    return _table_owner(pattern).derived(("triton", device, pattern.positions, batch, heads, kv_heads, work), build)


def _upload(
    device: Device, shared: dict[str, NDArray[Any]], schedules: list[tables.TileSchedule], work: tuple[Work, ...]
) -> tuple[dict[str, Array], list[DeviceSchedule]]:
    """Copy the shared tables and the schedules made for ``work`` to the device, in one upload."""
    own = {f"{name} {i}": getattr(schedule, name) for i, schedule in enumerate(schedules) for name in _SCHEDULE_ARRAYS}
    uploaded = upload_together(device, shared | own)
    on_device = [
        DeviceSchedule(
            size=work[i].size,
            arrays={name: uploaded[f"{name} {i}"] for name in _SCHEDULE_ARRAYS},
            splits_blocks=schedule.splits_blocks,
        )
        for i, schedule in enumerate(schedules)
    ]
    return {name: uploaded[name] for name in shared}, on_device


def _shared_tables(pattern: tables.Pattern) -> dict[str, NDArray[Any]]:
    """Return the positions, the runs and the block mask. A mask of many runs has the last two in its bits instead."""
    positions = pattern.positions
    block_mask = np.zeros((0, 0, 0), np.int8)
    if pattern.runs and pattern.block_mask is not None:
        block_mask = pattern.each_plane(pattern.block_mask).view(np.int8)
    return {
        "runs": tables.run_bounds(pattern) if pattern.runs else np.zeros(0, np.int32),
        "block_mask": block_mask,
        "row_ids": tables.padded(positions.rows),
        "column_ids": tables.padded(positions.columns),
        "diagonal": tables.padded(positions.diagonal),
    }


def _table_owner(pattern: tables.Pattern) -> Immutable:
    """Return the object that keeps a pattern's tables, which is the mask unless there is a block mask.

    A block mask can change at every step, so it is found by its contents, and only the last few have an owner.
    """
    if pattern.block_mask is None:
        return pattern.mask
    key = (pattern.mask, pattern.positions, pattern.block_mask.shape, pattern.block_mask.tobytes())
    return _block_mask_owners.get(key, Immutable)
