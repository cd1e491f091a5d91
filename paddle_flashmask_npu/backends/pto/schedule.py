"""Sharing a sweep's strips among the groups of cores, and the table that tells the kernel. See kernel/schedule.h."""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import Ints
from ...masks.ragged import offsets_of
from .steps import TILE, UNMASKED, Steps

_RECORD_WORDS = 8
_MOST_WORDS = 2**31 - 1

# Costs, where a wholly visible tile costs 1. They follow the cycle estimate of tools/check-pto.
_MASKED_TILE_COST = 1.25
_STEP_COST = 0.3
_STRIP_COST = 0.5


class Workload(NamedTuple):
    """The sizes of a call, beyond its mask, that decide its schedule."""

    batch: int
    heads: int
    kv_heads: int
    groups: int
    """The device's groups of one cube core and two vector cores."""


class Schedule(NamedTuple):
    """One sweep's work."""

    table: NDArray[np.int32]
    loads: NDArray[np.float64]
    """``[groups]``: what each group has been given, in this sweep and in any earlier one of the same launch."""


def make_schedule(steps: Steps, workload: Workload, *, by_keys: bool, after: Schedule | None = None) -> Schedule:
    """Give each strip of each head to a group. The groups that ``after`` left with less work get more.

    A task is one strip under one query head. With ``by_keys``, the tasks of all the query heads of one key head add to
    the same results, so they go to one group, in a row.
    """
    tasks_per_result = workload.heads // workload.kv_heads if by_keys else 1
    shape = (workload.batch, workload.heads // tasks_per_result, steps.strips, tasks_per_result)
    batch, result_head, strip, turn = np.indices(shape).reshape(4, -1)
    head = result_head * tasks_per_result + turn

    mask_batch, mask_heads = steps.planes
    plane = batch % mask_batch * mask_heads + head // (workload.heads // mask_heads)
    first_step = steps.first[plane * steps.strips + strip]
    end_step = steps.first[plane * steps.strips + strip + 1]

    step_costs = _STEP_COST + steps.tiles * np.where(steps.bits_start == UNMASKED, 1, _MASKED_TILE_COST)
    cost_before = np.append(0, step_costs.cumsum())
    task_costs = cost_before[end_step] - cost_before[first_step]
    result_costs = _STRIP_COST + task_costs.reshape(-1, tasks_per_result).sum(axis=1)
    group_of_result, loads = _share_out(result_costs, np.zeros(workload.groups) if after is None else after.loads)
    group = group_of_result.repeat(tasks_per_result)

    tasks_at = 2 * workload.groups
    steps_at = tasks_at + len(group) * _RECORD_WORDS
    bits_at = steps_at + len(steps.tiles) * _RECORD_WORDS
    if bits_at + len(steps.bits) > _MOST_WORDS:
        raise ValueError("the pto backend's table for this mask would pass 8 GiB; use backend='ascend'")

    step_counts = end_step - first_step
    first_tasks = tasks_at + offsets_of(np.bincount(group, minlength=workload.groups))[:-1] * _RECORD_WORDS
    group_records = np.column_stack([first_tasks, np.bincount(group, step_counts, workload.groups)])
    opens_strip = turn == 0
    closes_strip = turn == tasks_per_result - 1
    task_records = _records(
        batch, head, strip * TILE, steps_at + first_step * _RECORD_WORDS, step_counts, opens_strip, closes_strip
    )
    # Each group goes through the heads in order. So the groups read the same keys at about the same time, from L2.
    task_records = task_records[np.argsort(group, kind="stable")]
    bits = np.where(steps.bits_start == UNMASKED, 0, bits_at + steps.bits_start)
    step_records = _records(steps.tiles, bits, *steps.first_other_tokens.T)
    parts = [group_records.astype(np.int32), task_records, step_records, steps.bits.view(np.int32)]
    return Schedule(table=np.concatenate([part.ravel() for part in parts]), loads=loads)


def _share_out(costs: NDArray[np.float64], loads: NDArray[np.float64]) -> tuple[Ints, NDArray[np.float64]]:
    """Give each job, the dearest first, to the group with the least load. Return the jobs' groups and the new loads.

    The costs 3, 5, 2, 4 go to two idle groups as 1, 0, 0, 1, which leaves each with a load of 7.
    """
    lightest_first = [(load, group) for group, load in enumerate(loads.tolist())]
    heapq.heapify(lightest_first)
    groups = np.empty(len(costs), np.int64)
    order = np.argsort(-costs, kind="stable")
    for job, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        load, group = lightest_first[0]
        heapq.heapreplace(lightest_first, (load + cost, group))
        groups[job] = group
    return groups, loads + np.bincount(groups, costs, len(loads))


def _records(*fields: NDArray[np.generic]) -> NDArray[np.int32]:
    """Return ``[count, _RECORD_WORDS]`` records with these ``[count]`` fields, and zeros after them."""
    records = np.zeros((len(fields[0]), _RECORD_WORDS), np.int32)
    records[:, : len(fields)] = np.column_stack(fields)
    return records
