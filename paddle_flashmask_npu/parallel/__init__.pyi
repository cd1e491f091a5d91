from .context import ContextParallel
from .planning.placements import split_sizes
from .planning.plan import Plan, make_plan
from .transport.groups import mesh_group

__all__ = ["ContextParallel", "Plan", "make_plan", "mesh_group", "split_sizes"]
