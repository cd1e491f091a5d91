"""The records of kernel/args.h, which describes their fields."""

from ctypes import Structure, c_float, c_int32, c_uint64
from enum import IntEnum

WORKSPACE_BYTES_PER_GROUP = 3456 * 1024
ZEROS_BYTES = 32 * 1024


class Stage(IntEnum):
    FORWARD = 0
    DELTAS = 1
    BACKWARD = 2


class Alibi(IntEnum):
    NONE = 0
    LINEAR = 1
    SQRT = 2


class TokenTensor(Structure):
    _fields_ = (
        ("address", c_uint64),
        ("length", c_int32),
        ("heads", c_int32),
        ("dim", c_int32),
        ("element_bytes", c_int32),
        ("query_heads_per_head", c_int32),
        ("result_scale", c_float),
    )


class SweepArgs(Structure):
    _fields_ = (
        ("own", TokenTensor * 2),
        ("other", TokenTensor * 2),
        ("summed", TokenTensor * 2),
        ("results", TokenTensor * 2),
        ("schedule", c_uint64),
        ("own_positions", c_uint64),
        ("other_positions", c_uint64),
        ("score_count", c_int32),
        ("result_count", c_int32),
    )


class LaunchArgs(Structure):
    _fields_ = (
        ("by_queries", SweepArgs),
        ("by_keys", SweepArgs),
        ("out", TokenTensor),
        ("lse", c_uint64),
        ("deltas", c_uint64),
        ("slopes", c_uint64),
        ("zeros", c_uint64),
        ("workspace", c_uint64),
        ("stage", c_int32),
        ("groups", c_int32),
        ("batch", c_int32),
        ("heads", c_int32),
        ("queries", c_int32),
        ("alibi", c_int32),
        ("slopes_per_batch", c_int32),
        ("scale", c_float),
        ("softcap", c_float),
        ("scale_over_softcap", c_float),
    )
