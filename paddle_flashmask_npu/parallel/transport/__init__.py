"""Every call to ``paddle.distributed``. Nothing above this package knows which library carries its messages."""

import paddle

from .base import Transport, Wait
from .gloo import GlooTransport
from .groups import Group, uses_gloo
from .hccl import HcclTransport
from .streams import StreamTransport

__all__ = ["Transport", "Wait", "make_transport"]


def make_transport(group: Group | None, overlap_group: Group | None) -> Transport:
    """Return the transport for a checked process group, or for a single rank if that is None. It sends nothing yet."""
    if group is None:
        return Transport()
    if uses_gloo(group):
        return GlooTransport(group)
    if group.backend.lower() == "xccl" and paddle.get_device().startswith("npu"):
        return HcclTransport(group, overlap_group)
    return StreamTransport(group, overlap_group)
