"""Finding, checking and making process groups."""

import socket
from collections.abc import Sequence
from math import prod

import numpy as np
import paddle.distributed as dist
from numpy.typing import ArrayLike
from paddle.distributed.communication.group import Group

from ..._core import paddle_compat
from ..._core.arrays import Ints
from ..._core.checks import check_int, integer_array

Axes = int | str | Sequence[int | str]
"""One axis of a mesh or several, each by number or by name."""


def checked_group(group: Group | str | None) -> Group | None:
    """Return the process group that a caller's ``group`` argument means, or None if this rank is alone in it."""
    if group is None:
        return _world_group()
    if isinstance(group, str) and group == "sep":
        return _sep_group()
    if not isinstance(group, Group):
        raise TypeError(f"group must be a paddle.distributed group, 'sep' or None for all ranks, got {group!r:.60}")
    # Paddle gives a group of one rank the rank -1, even in that rank's own process.
    if group.rank < 0 and group.ranks != [dist.get_rank()]:
        raise ValueError(f"group must include this rank, {dist.get_rank()}, got one of ranks {group.ranks}")
    return group if group.nranks > 1 else None


def check_overlap_group(overlap_group: Group | None, group: Group | None) -> None:
    """Raise unless ``overlap_group`` is None, or a second group of the same ranks as the checked ``group``."""
    if overlap_group is None:
        return
    if not isinstance(overlap_group, Group):
        raise TypeError(f"overlap_group must be a paddle.distributed group or None, got {overlap_group!r:.60}")
    ranks = [dist.get_rank()] if group is None else list(group.ranks)
    if overlap_group is group or list(overlap_group.ranks) != ranks:
        received = "the same group" if overlap_group is group else f"one of ranks {overlap_group.ranks}"
        raise ValueError(f"overlap_group must be a second group of ranks {ranks}, got {received}")


def uses_gloo(group: Group) -> bool:
    return group.backend.lower() == "gloo"


def is_fleets_sep_group(group: Group | None) -> bool:
    """Return whether the group has the ranks of fleet's sep group, over which fleet's optimizer sums gradients."""
    topology = paddle_compat.fleet_topology()
    if group is None or topology is None or topology.get_sep_parallel_world_size() == 1:
        return False
    return sorted(group.ranks) == sorted(topology.get_sep_parallel_group().ranks)


def mesh_group(mesh: dist.ProcessMesh | ArrayLike, axes: Axes) -> Group | None:
    """Make the process group of the ranks that differ from this one only along some axes of a mesh.

    Every rank must call it, with the same arguments. Unlike several calls of ``new_group``, it is safe on gloo.

    Args:
        mesh: A ``paddle.distributed.ProcessMesh``, or an array or nested lists of distinct ranks.
        axes: An axis or a list of axes, each by number or by a ``ProcessMesh``'s name for it.

    Returns:
        A Paddle group, with its ranks in ascending order, or None on a rank that is outside the mesh.

    Raises:
        ValueError: If the mesh repeats a rank or holds one beyond the world size, or an axis is unknown or repeated.

    Example:
        On four ranks, ``mesh_group([[0, 1], [2, 3]], 0)`` gives the groups {0, 2} and {1, 3}. In a single process:

        >>> fm.parallel.mesh_group([[0]], 0).ranks
        [0]
    """
    rank_lists = mesh_rank_lists(mesh, axes)
    world = _world_group()
    world_size = 1 if world is None else world.nranks
    if rank_lists.max() >= world_size:
        raise ValueError(f"mesh must hold ranks below the world size, {world_size}, got {rank_lists.max()}")
    if world is None:
        return Group(rank_in_group=-1, id=0, ranks=[0])

    group_size = rank_lists.shape[1]
    new_group = _new_gloo_group if uses_gloo(world) and group_size > 1 else dist.new_group
    # Every rank makes every group, so that all ranks number the groups alike.
    groups = [new_group(ranks) for ranks in rank_lists.tolist()]
    return next((group for group in groups if world.rank in group.ranks), None)


def mesh_rank_lists(mesh: dist.ProcessMesh | ArrayLike, axes: Axes) -> Ints:
    """Return ``[groups, ranks in a group]``, where each row has the ranks that differ only along ``axes``, sorted."""
    if isinstance(mesh, dist.ProcessMesh):
        axis_names = list(mesh.dim_names)
        ranks = integer_array("mesh", mesh.mesh)
    else:
        axis_names = []
        ranks = integer_array("mesh", mesh)
    if not ranks.ndim or not ranks.size or ranks.min() < 0 or len(np.unique(ranks)) < ranks.size:
        raise ValueError(f"mesh must be an array of distinct ranks, got {ranks.tolist()!r:.80}")

    given_axes = axes if isinstance(axes, (list, tuple)) else [axes]
    group_axes = [_axis_number(axis, axis_names, ranks.ndim) for axis in given_axes]
    if not group_axes or len(set(group_axes)) < len(group_axes):
        raise ValueError(f"axes must name one or more different axes of the mesh, got {axes!r}")

    other_axes = [axis for axis in range(ranks.ndim) if axis not in group_axes]
    group_size = prod(ranks.shape[axis] for axis in group_axes)
    return np.sort(ranks.transpose(other_axes + group_axes).reshape(-1, group_size), axis=1)


def _axis_number(axis: object, axis_names: list[str], num_axes: int) -> int:
    """Return the number from 0 of a mesh's axis that is given by name, or by a number that may be negative."""
    if not isinstance(axis, str):
        return check_int("axes", axis, minimum=-num_axes, maximum=num_axes - 1) % num_axes
    if axis not in axis_names:
        raise ValueError(f"axes must be numbers below {num_axes}, or a ProcessMesh's names {axis_names}, got {axis!r}")
    return axis_names.index(axis)


def _world_group() -> Group | None:
    """Return the group of all ranks, or None in a process that runs alone."""
    if dist.is_initialized():
        return dist.get_group(0)
    if dist.get_world_size() > 1:
        raise ValueError(
            f"this process is one of {dist.get_world_size()} ranks, but they have no group yet; "
            "call paddle.distributed.init_parallel_env() first"
        )
    return None


def _sep_group() -> Group | None:
    """Return fleet's sep group, or None if its ``sep_degree`` is 1."""
    topology = paddle_compat.fleet_topology()
    if topology is None:
        raise ValueError("group='sep' needs fleet.init, with a sep_degree in its hybrid_configs, to come first")
    if topology.get_sep_parallel_world_size() > 1:
        return topology.get_sep_parallel_group()
    cp_degree = paddle_compat.fleet_cp_degree()
    if cp_degree > 1:
        raise ValueError(
            f"group='sep' needs fleet's sep_degree, got sep_degree=1 and cp_degree={cp_degree}; set "
            f"sep_degree={cp_degree} in its place, or, with expert parallelism, pass the group "
            "fleet.get_hybrid_communicate_group().get_context_parallel_group()"
        )
    return None


def _new_gloo_group(ranks: list[int]) -> Group:
    """Make a group as ``new_group`` does, but with a store of its own.

    The ranks find each other through that store. In a shared one, gloo can read an earlier group's addresses and hang.
    """
    group_id = paddle_compat.new_group_id()
    name = f"flashmask_group_{group_id}"
    rank_in_group = -1
    process_group = None
    if dist.get_rank() in ranks:
        rank_in_group = ranks.index(dist.get_rank())
        store = _new_store(name, is_server=rank_in_group == 0)
        process_group = paddle_compat.gloo_process_group(store, rank_in_group, len(ranks), group_id)
    group = Group(rank_in_group=rank_in_group, id=group_id, ranks=ranks, pg=process_group, name=name)
    paddle_compat.register_group(group)
    return group


def _new_store(name: str, *, is_server: bool) -> paddle_compat.Store:
    """Return a new key-value store. One rank serves it, and puts its address in the world's store under ``name``."""
    world_store = paddle_compat.world_store()
    if not is_server:
        host, _, port = world_store.get(name).decode().rpartition(":")
        return paddle_compat.tcp_store(host, int(port), is_server=False)
    host = dist.ParallelEnv().current_endpoint.rpartition(":")[0]
    with socket.create_server((host, 0)) as probe:
        free_port = probe.getsockname()[1]
    store = paddle_compat.tcp_store(host, free_port, is_server=True)
    world_store.set(name, f"{host}:{free_port}")
    return store
