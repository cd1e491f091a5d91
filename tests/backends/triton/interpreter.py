"""A stand-in for a GPU that runs launches on host memory, under Triton's interpreter. It needs no Paddle.

``TRITON_INTERPRET=1`` must be set before Triton is imported. The interpreter holds bfloat16 as integers, which it
multiplies as such and rounds by cutting, so this supplies both operations.
"""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}
_ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int8": 1}
_builder = interpreter.interpreter_builder
_plain = {name: getattr(_builder, name) for name in ("create_dot", "cast_impl", "create_masked_load")}
_plain_store = _builder.create_masked_store


class InterpretedGpu:
    """Has the interface of `cuda.Gpu`. Once told of some arrays, it refuses any access outside them."""

    processors = 1

    def __init__(self, capability=90):
        self.capability, self.launches, self.products, self._extents = capability, [], 0, []

    def allow(self, array):
        last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
        if 0 not in array.shape:
            self._extents.append((array.address, array.address + last * _ELEMENT_BYTES[array.dtype], array.owner))
        return array

    def allow_only_parts(self, parts):
        """Replace the array that was allowed last by these parts of it."""
        self._extents.pop()
        return {name: self.allow(part) for name, part in parts.items()}

    def start(self, launch, stream=0):
        self.launches.append(launch)
        arguments = {name: _value(name, argument) for name, argument in launch.arguments.items()}
        ours = {"create_dot": self._dot, "cast_impl": _cast}
        ours |= {"create_masked_load": self._load, "create_masked_store": self._store}
        ours["options"] = replace(_builder.options, sanitize_overflow=False)  # Slow, and dropout's hash wraps around.
        with ExitStack() as stack, np.errstate(all="ignore"):
            stack.enter_context(patch.multiple(_builder, **ours))
            stack.enter_context(patch.object(interpreter, "_patch_lang", _once_a_module(interpreter._patch_lang)))
            launch.kernel[(launch.programs,)](**arguments, **launch.constants)

    def _dot(self, left, right, *rest):
        self.products += 1
        return _plain["create_dot"](_cast(left, tl.float32), _cast(right, tl.float32), *rest)

    def _load(self, pointers, mask, *rest):
        self._check(pointers, mask)
        return _plain["create_masked_load"](pointers, mask, *rest)

    def _store(self, pointers, values, mask, *rest):
        self._check(pointers, mask)
        return _plain_store(pointers, values, mask, *rest)

    def _check(self, pointers, mask):
        touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if touched.size and self._extents:
            low, high = int(touched.min()), int(touched.max())
            if not any(first <= low and high <= last for first, last, _ in reversed(self._extents)):
                raise IndexError(f"a kernel touched {low:#x} to {high:#x}, which no one array holds")


def _value(name, argument):
    """The argument with the type that a compiled kernel has for it. What the compiler is promised must be true."""
    assert argument.multiple_of == 1 or argument.value % argument.multiple_of == 0, name
    kind = tl.str_to_ty(argument.type, None)
    return tl.tensor(TensorHandle(np.array([argument.value], _SCALARS.get(argument.type, np.uint64)), kind), kind)


def _cast(source, target):
    data, kinds = source.data, (source.dtype.scalar, target.scalar)
    if kinds == (tl.bfloat16, tl.float32):
        return TensorHandle((data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if kinds == (tl.float32, tl.bfloat16):
        bits = data.view(np.uint32)
        rounded = np.where(np.isnan(data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)
    return _plain["cast_impl"](source, target)


def _once_a_module(prepare):
    """The interpreter prepares the language again for every call of a helper, which takes most of its time."""
    scopes = {}

    def prepared(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = prepare(function)
        return scopes[function.__module__]

    return prepared
