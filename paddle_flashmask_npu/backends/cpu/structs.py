"""The structs of ``native/args.h``, which says what each field means, and the check that both sides agree on them."""

import ctypes
from collections.abc import Iterator
from ctypes import Structure, c_char_p, c_double, c_int64, c_void_p
from itertools import takewhile
from struct import Struct
from typing import Any, NamedTuple


class TensorView(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int64),
        ("batch_stride", c_int64),
        ("token_stride", c_int64),
        ("head_stride", c_int64),
        ("dim_stride", c_int64),
    )


class PassArgs(Structure):
    _fields_ = (
        ("batch", c_int64),
        ("queries", c_int64),
        ("keys", c_int64),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("dim", c_int64),
        ("value_dim", c_int64),
        ("scale", c_double),
        ("threads", c_int64),
        ("interrupt", c_void_p),
        ("query", TensorView),
        ("key", TensorView),
        ("value", TensorView),
        ("out", TensorView),
        ("lse", c_void_p),
    )


class GradArgs(Structure):
    _fields_ = (
        ("out", TensorView),
        ("query", TensorView),
        ("key", TensorView),
        ("value", TensorView),
    )


class MaskArgs(Structure):
    _fields_ = (
        ("starts", c_void_p),
        ("ends", c_void_p),
        ("batch", c_int64),
        ("heads", c_int64),
        ("runs", c_int64),
        ("visible_pairs", c_int64),
    )


class TableArgs(Structure):
    _fields_ = (
        ("first", c_void_p),
        ("tile", c_void_p),
        ("pattern", c_void_p),
        ("bits", c_void_p),
        ("batch", c_int64),
        ("heads", c_int64),
        ("live_tiles", c_int64),
    )


class ScoreTerms(Structure):
    _fields_ = (
        ("rows", c_void_p),
        ("columns", c_void_p),
        ("diagonal", c_void_p),
        ("first_head", c_int64),
        ("softcap", c_double),
        ("bias", c_void_p),
        ("grad_bias", c_void_p),
        ("bias_batch_stride", c_int64),
        ("bias_head_stride", c_int64),
        ("bias_row_stride", c_int64),
        ("bias_key_stride", c_int64),
        ("slopes", c_void_p),
        ("slopes_batch_stride", c_int64),
        ("alibi_sqrt", c_int64),
        ("origins", c_void_p),
        ("origins_batch_stride", c_int64),
        ("origins_head_stride", c_int64),
        ("dropout", c_double),
        ("dropout_threshold", c_int64),
        ("dropout_row_key", c_int64),
        ("dropout_column_key", c_int64),
    )


class SelectionArgs(Structure):
    _fields_ = (
        ("block_indices", c_void_p),
        ("first_key", c_void_p),
        ("key_limit", c_void_p),
        ("blocks_per_row", c_int64),
        ("block_size", c_int64),
    )


STRUCTS: tuple[type[Structure], ...] = (TensorView, PassArgs, GradArgs, MaskArgs, TableArgs, ScoreTerms, SelectionArgs)

_KIND_OF_TYPE = {c_void_p: "address", c_double: "float", c_int64: "integer"}
_FORMAT_OF_TYPE = {c_void_p: "Q", c_double: "d", c_int64: "q"}


def packer_of(struct: type[Structure]) -> Struct:
    """Return a packer that takes the struct's fields in order, with those of a nested struct in its place.

    It is several times as fast as filling a ``ctypes.Structure``, which shows in the time of a small call.
    """
    formats = [_FORMAT_OF_TYPE.get(field_type) or packer_of(field_type).format for _, field_type in _fields_of(struct)]
    return Struct("".join(formats))


class Layout(NamedTuple):
    """Where one field lies in its struct, in bytes. A struct as a whole has offset 0."""

    kind: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.size} bytes of {self.kind} at offset {self.offset}"


def find_mismatch(library: ctypes.CDLL) -> str | None:
    """Describe the first field or struct that a build of the kernel lays out otherwise than this file, if any."""
    if not hasattr(library, "flashmask_field_layouts"):
        return "it has no table of its structs"
    in_python = dict(_python_layouts())
    in_kernel = dict(_kernel_layouts(library))
    for name in in_python | in_kernel:
        if in_python.get(name) != in_kernel.get(name):
            return f"{name} is {in_python.get(name, 'absent')} in Python, but {in_kernel.get(name, 'absent')} in C++"
    return None


def _python_layouts() -> Iterator[tuple[str, Layout]]:
    """Yield each field's layout under a name such as ``"PassArgs.batch"``, and each struct's under its own name."""
    for struct in STRUCTS:
        for name, field_type in _fields_of(struct):
            field = getattr(struct, name)
            kind = _KIND_OF_TYPE.get(field_type, "record")
            yield f"{struct.__name__}.{name}", Layout(kind=kind, offset=field.offset, size=field.size)
        yield struct.__name__, Layout(kind="record", offset=0, size=ctypes.sizeof(struct))


class _FieldLayout(Structure):
    """One entry of the table in ``native/args_layout.h``."""

    _fields_ = (("name", c_char_p), ("kind", c_char_p), ("offset", c_int64), ("size", c_int64))


def _kernel_layouts(library: ctypes.CDLL) -> Iterator[tuple[str, Layout]]:
    """Yield the names and layouts in the table that the compiler made. It ends in an entry with no name."""
    library.flashmask_field_layouts.restype = ctypes.POINTER(_FieldLayout)
    for entry in takewhile(lambda entry: entry.name, library.flashmask_field_layouts()):
        yield entry.name.decode(), Layout(kind=entry.kind.decode(), offset=entry.offset, size=entry.size)


def _fields_of(struct: type[Structure]) -> list[tuple[str, Any]]:
    return [(field[0], field[1]) for field in struct._fields_]
