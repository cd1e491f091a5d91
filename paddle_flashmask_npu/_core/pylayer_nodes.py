"""Giving a PyLayer's node in Paddle's graph a context again, after a backward pass has taken it.

Paddle ends a PyLayer's backward pass by setting the node's pointer to its context to null, whatever ``retain_graph``
says. Any later pass through the node follows that pointer, and crashes. So when the whole pass is over we fill the
pointer in: with the context if the graph is retained, and otherwise with None, which a guard refuses before it is used.
"""

import ctypes
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from .paddle_compat import after_backward
from .process_memory import WORD, read_bytes, read_word

_NODE_NAME_START = b"GradNodePyLayer"
_LARGEST_NODE_BYTES = 8192

_context_offset: int | None = None
"""Where a node holds its pointer, once a search has found that."""

_other_threads_run_passes = threading.Event()
"""Set once a thread other than the main one has run a backward pass."""


class _ThisThread(threading.local):
    """A thread fills in only its own nodes, because Paddle may not yet have emptied those of another."""

    def __init__(self) -> None:
        self.emptied: deque[tuple[int, weakref.ref[Any], Any]] = deque()
        """For each node that has just run: its pointer's address, its `Node.guard`, and what it will point to."""


_this_thread = _ThisThread()


class _RefillWhenFreed:
    def __del__(self) -> None:
        refill()


class Node:
    """What a PyLayer's context knows of its node. It lives as long as that context."""

    __slots__ = ("__weakref__", "address", "guard")
    address: int
    guard: "weakref.ref[Callable[..., None]]"
    """A gradient hook that only the node owns, so the address is good for as long as this is alive."""


def refill_later(node: Node, context: Any) -> None:
    """Arrange for the node, whose backward pass is ending, to be safe for another one."""
    global _context_offset
    if _context_offset is None:
        _context_offset = _find_context(node.address, context)
    if _context_offset is None:
        return
    # Paddle has no getter for retain_graph.
    frame = _frame_of_pass()
    pass_variables = {} if frame is None else frame.f_locals
    kept_context = context if pass_variables.get("retain_graph") else None

    if threading.current_thread() is not threading.main_thread():
        _other_threads_run_passes.set()
    if not _other_threads_run_passes.is_set():
        after_backward(refill)
    elif frame is not None and "_refill_on_return" not in pass_variables:
        # Paddle keeps one unlocked list of such hooks, and crashes if two threads use it. The frame's variables are
        # freed when the pass returns, or later if a traceback holds the frame, which is why the hook comes first.
        pass_variables["_refill_on_return"] = _RefillWhenFreed()
    _this_thread.emptied.append((node.address + _context_offset, node.guard, kept_context))


def refill() -> None:
    """Fill in the pointer of each node that has run on this thread."""
    emptied = _this_thread.emptied
    while emptied:
        address, guard, context = emptied.popleft()
        # paddle.grad runs a copy of the node, which leaves the original's pointer as it was.
        if guard() is not None and not (pointer := ctypes.c_void_p.from_address(address)).value:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
            pointer.value = id(context)


def _find_context(node_address: int, context: Any) -> int | None:
    """Return the offset of the node's pointer to ``context``, which its name must follow, or None if there is none."""
    for offset in range(0, _LARGEST_NODE_BYTES, WORD):
        if read_word(node_address + offset) == id(context):
            name_address = read_word(node_address + offset + WORD)
            return offset if read_bytes(name_address, len(_NODE_NAME_START)) == _NODE_NAME_START else None
    return None


def _frame_of_pass() -> FrameType | None:
    """Return the frame of the Paddle function that started this backward pass, known by its ``retain_graph``."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and "retain_graph" not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame
