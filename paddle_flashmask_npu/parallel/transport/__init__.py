"""Every call to ``paddle.distributed``. Nothing above this package knows which library carries its messages."""

from typing import Any

from .base import Transport, Wait
from .gloo import GlooTransport
from .groups import checked_overlap_group
from .streams import StreamTransport

__all__ = ["Transport", "Wait", "connect"]


def connect(group: Any, overlap_group: Any) -> Transport:
    """The transport for a checked group. It sends nothing yet."""
    overlap_group = checked_overlap_group(overlap_group, group)
    if group is None:
        return Transport()
    return GlooTransport(group) if group.backend.lower() == "gloo" else StreamTransport(group, overlap_group)
