"""Runs each call of the cpu backend in another program: a build for another processor, or under a sanitizer.

``pytest --kernel-program COMMAND`` turns it on, and ``tools/check-kernel`` builds the programs.
"""

import ctypes
import shlex
import struct
import subprocess
import threading

import paddle

from paddle_flashmask_npu._dispatch import repeated_calls
from paddle_flashmask_npu.backends.cpu import launch, records
from paddle_flashmask_npu.backends.cpu.structs import (
    GradArgs,
    MaskArgs,
    PassArgs,
    ScoreTerms,
    SelectionArgs,
    TableArgs,
    packer_of,
)

STRUCTS = {
    "flashmask_forward": (PassArgs, MaskArgs, TableArgs, ScoreTerms),
    "flashmask_backward": (PassArgs, GradArgs, MaskArgs, TableArgs, ScoreTerms),
    "flashmask_selected_forward": (PassArgs, SelectionArgs),
    "flashmask_selected_backward": (PassArgs, GradArgs, SelectionArgs),
}
LAYOUTS = {function: [packer_of(argument) for argument in arguments] for function, arguments in STRUCTS.items()}


def pointer_fields(layout):
    """Every field takes 8 bytes, and only addresses are unsigned."""
    return [n for n, value in enumerate(layout.unpack(b"\xff" * layout.size)) if value == 2**64 - 1]


def extent(shape, byte_strides, item_size):
    return item_size + sum((size - 1) * stride for size, stride in zip(shape, byte_strides, strict=True))


class Replay(threading.local):
    """Stands in for the loaded library, and notes the extent of each address that the backend takes."""

    def __init__(self, command, bfloat16_command):
        self.commands, self.extents = {False: command, True: bfloat16_command or command}, {}

    def install(self, monkeypatch):
        data_ptr, array_address = paddle.Tensor.data_ptr, records._address

        def tensor_address(x):
            return self.note(data_ptr(x), extent(x.shape, [s * x.element_size() for s in x.strides], x.element_size()))

        monkeypatch.setattr(paddle.Tensor, "data_ptr", tensor_address)
        monkeypatch.setattr(
            records, "_address", lambda x: self.note(array_address(x), extent(x.shape, x.strides, x.itemsize))
        )
        monkeypatch.setattr(records, "kernel_runs", records.describe_runs)  # A kept record would note nothing.
        monkeypatch.setattr(repeated_calls, "preferred_backend", object)  # Nor would a call that looks like the last.
        monkeypatch.setattr(launch, "kernel", self.choose)
        monkeypatch.setattr(launch, "_WORTH_A_THREAD", 1)
        monkeypatch.setattr(launch, "_WORTH_INTERRUPTING", float("inf"))
        monkeypatch.setenv("FLASHMASK_NUM_THREADS", "3")

    def choose(self, bfloat16):
        self.command = shlex.split(self.commands[bfloat16])
        return self

    def note(self, address, size):
        self.extents[address] = max(size, self.extents.get(address, 0))
        return address

    def __getattr__(self, function):
        if function not in LAYOUTS:
            raise AttributeError(function)
        return lambda *arguments: self.run(function, arguments)

    def run(self, function, arguments):
        extents, self.extents = self.extents, {}
        buffers, links, numbers = [], [], {}
        for n, (layout, record) in enumerate(zip(LAYOUTS[function], arguments, strict=True)):
            buffers.append(record or bytes(8))
            for field in pointer_fields(layout) if record else ():
                if address := layout.unpack(record)[field]:
                    links += n, field, numbers.setdefault(address, len(arguments) + len(numbers))
        buffers += [ctypes.string_at(address, extents[address]) for address in numbers]

        def pack(*values):
            return struct.pack(f"{len(values)}q", *values)

        order = [n if record else -1 for n, record in enumerate(arguments)]
        request = [pack(len(buffers)), *(pack(len(data)) + data for data in buffers)]
        request.append(pack(len(links) // 3, *links, len(order), *order))
        done = subprocess.run([*self.command, function], input=b"".join(request), capture_output=True, timeout=600)
        assert (done.returncode, done.stderr.decode()) == (0, "")

        at = sum(map(len, buffers[: len(arguments)]))
        for address, before in zip(numbers, buffers[len(arguments) :], strict=True):
            after, at = done.stdout[at : at + len(before)], at + len(before)
            if after != before:
                ctypes.memmove(address, after, len(after))
        return 0
