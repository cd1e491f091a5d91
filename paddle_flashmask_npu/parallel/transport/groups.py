"""Finding and making process groups."""

import socket
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed import collective, fleet
from paddle.distributed.communication.group import Group, _add_new_group

from ..._core.arrays import Ints
from ..._core.checks import check_int, integer_array


def checked_group(group: Any) -> Any:
    """A group of several ranks that this one belongs to, or None for a rank on its own."""
    if group is None:
        return _world()
    if isinstance(group, str) and group == "sep":
        return _sep_group()
    if not isinstance(group, Group):
        raise TypeError(f"group must be a paddle.distributed group, 'sep' or None for all ranks, got {group!r:.60}")
    if group.rank < 0 and group.ranks != [dist.get_rank()]:
        raise ValueError(f"group must include this rank, {dist.get_rank()}, got one of ranks {group.ranks}")
    return group if group.nranks > 1 else None


def is_fleets_sep_group(group: Group | None) -> bool:
    """Return whether the group has the ranks of fleet's sep group, over which fleet's optimizer sums gradients."""
    topology = getattr(fleet.fleet, "_hcg", None)
    if group is None or topology is None or topology.get_sep_parallel_world_size() == 1:
        return False
    return sorted(group.ranks) == sorted(topology.get_sep_parallel_group().ranks)


def _sep_group() -> Group | None:
    """Return fleet's sep group, or None if its ``sep_degree`` is 1."""
    topology = getattr(fleet.fleet, "_hcg", None)
    if topology is None:
        raise ValueError("group='sep' needs fleet.init, with a sep_degree in its hybrid_configs, to come first")
    if topology.get_sep_parallel_world_size() > 1:
        return topology.get_sep_parallel_group()
    cp_degree = getattr(fleet.fleet, "cp_degree", 1)  # Older versions of Paddle have none.
    if cp_degree > 1:
        raise ValueError(
            f"group='sep' needs fleet's sep_degree, got sep_degree=1 and cp_degree={cp_degree}; set "
            f"sep_degree={cp_degree} in its place, or, with expert parallelism, pass the group "
            "fleet.get_hybrid_communicate_group().get_context_parallel_group()"
        )
    return None


def checked_overlap_group(overlap_group: Any, group: Any) -> Any:
    if overlap_group is None:
        return None
    if not isinstance(overlap_group, Group):
        raise TypeError(f"overlap_group must be a paddle.distributed group or None, got {overlap_group!r:.60}")
    ranks = [dist.get_rank()] if group is None else list(group.ranks)
    if overlap_group is group or list(overlap_group.ranks) != ranks:
        received = "the same group" if overlap_group is group else f"one of ranks {overlap_group.ranks}"
        raise ValueError(f"overlap_group must be a second group of ranks {ranks}, got {received}")
    return overlap_group


def mesh_group(mesh: Any, axes: Any) -> Any:
    """A new group of the ranks that differ from this one only along some axes of a mesh. Every rank must call it.

    Args:
        mesh: A ``paddle.distributed.ProcessMesh``, or an array or nested lists of ranks.
        axes: An axis or several, by number or by a ``ProcessMesh``'s name for it.

    Returns:
        A Paddle group, with its ranks in ascending order, or None on a rank that is outside the mesh.
    """
    rank_lists = mesh_rank_lists(mesh, axes)
    world = _world()
    size = 1 if world is None else world.nranks
    if rank_lists.max() >= size:
        raise ValueError(f"mesh must hold ranks below the world size, {size}, got {rank_lists.max()}")
    if world is None:
        return Group(-1, 0, [0])
    make = _new_gloo_group if world.backend.lower() == "gloo" and rank_lists.shape[1] > 1 else dist.new_group
    groups = [make(ranks) for ranks in rank_lists.tolist()]
    return next((group for group in groups if world.rank in group.ranks), None)


def mesh_rank_lists(mesh: Any, axes: Any) -> Ints:
    """``[groups, ranks in a group]``."""
    names = list(mesh.dim_names) if isinstance(mesh, dist.ProcessMesh) else []
    ranks = integer_array("mesh", mesh.mesh if names else mesh)
    if not ranks.ndim or not ranks.size or ranks.min() < 0 or len(np.unique(ranks)) < ranks.size:
        raise ValueError(f"mesh must be an array of distinct ranks, got {ranks.tolist()!r:.80}")
    chosen = [_axis(axis, names, ranks.ndim) for axis in (axes if isinstance(axes, (list, tuple)) else [axes])]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"axes must name one or more different axes of the mesh, got {axes!r}")
    others = [axis for axis in range(ranks.ndim) if axis not in chosen]
    return np.sort(ranks.transpose(others + chosen).reshape(-1, np.prod(np.take(ranks.shape, chosen))), axis=1)


def _axis(axis: Any, names: list[str], count: int) -> int:
    if not isinstance(axis, str):
        return check_int("axes", axis, minimum=-count, maximum=count - 1) % count
    if axis not in names:
        raise ValueError(f"axes must be numbers below {count}, or a ProcessMesh's names {names}, got {axis!r}")
    return names.index(axis)


def _world() -> Any:
    if dist.is_initialized():
        return dist.get_group(0)
    if dist.get_world_size() > 1:
        raise ValueError(
            f"this process is one of {dist.get_world_size()} ranks, but they have no group yet; "
            "call paddle.distributed.init_parallel_env() first"
        )
    return None


def _new_gloo_group(ranks: list[int]) -> Any:
    """As ``new_group``, but with a store of its own. In a shared one, gloo reads an earlier group's addresses."""
    number, rank = collective._new_ring_id(), dist.get_rank()
    name = f"flashmask_group_{number}"
    group = Group(-1, number, ranks, name=name)
    if rank in ranks:
        store = _new_store(name, leads=rank == ranks[0])
        process_group = core.ProcessGroupGloo.create(store, ranks.index(rank), len(ranks), number)
        group = Group(ranks.index(rank), number, ranks, process_group, name)
    collective._set_group_map(number, group)
    _add_new_group(group)
    return group


def _new_store(name: str, *, leads: bool) -> Any:
    """The leader serves it, and tells the others its address through the world's store."""
    shared = core.create_or_get_global_tcp_store()
    if not leads:
        host, _, port = shared.get(name).decode().rpartition(":")
        return core.TCPStore(host, int(port), is_master=False, world_size=0)
    host = dist.ParallelEnv().current_endpoint.rpartition(":")[0]
    with socket.create_server((host, 0)) as probe:
        port = probe.getsockname()[1]
    store = core.TCPStore(host, port, is_master=True, world_size=0)  # With a size of 0, it waits for no one.
    shared.set(name, f"{host}:{port}")
    return store
