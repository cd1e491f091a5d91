"""A small caller of the stand-in libraries for the double's own tests. It shares nothing with the shipped backend."""

import ctypes
import functools
from ctypes import byref, c_double, c_int64, c_uint64, c_void_p

import numpy as np
import paddle

DTYPES = {"FLOAT32": 0, "FLOAT16": 1, "INT32": 3, "UINT8": 4, "INT64": 9, "BOOL": 12, "BFLOAT16": 27}
UNLIMITED = 2**31 - 1


class Refused(Exception):
    pass


@functools.cache
def library():
    opapi = ctypes.CDLL("libopapi.so")
    opapi.aclCreateTensor.restype = opapi.aclCreateIntArray.restype = c_void_p
    opapi.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return opapi


def check(status):
    if status:
        raise Refused(f"{status} {library().aclGetRecentErrMsg().decode()}")


def int64s(values):
    return (c_int64 * len(values))(*values)


class View:
    """An aclTensor's description, for tests that need one that differs from the Paddle tensor's own."""

    def __init__(self, tensor, *, shape=None, strides=None, offset=0, storage=None, address=None):
        self.shape = tensor.shape if shape is None else shape
        self.strides = strides and int64s(strides)
        self.offset, self.storage = offset, storage or [int(np.prod(tensor.shape))]
        self.address, self.dtype = address or tensor.data_ptr(), DTYPES[tensor.dtype.name]

    def create(self):
        shape, storage = (int64s(self.shape), c_uint64(len(self.shape))), (int64s(self.storage), c_uint64(1))
        where = (self.strides, c_int64(self.offset), 2, *storage, c_void_p(self.address))
        return c_void_p(library().aclCreateTensor(*shape, self.dtype, *where))


class Prepared:
    """A call after its first phase. Lists become aclIntArrays, and tensors and Views aclTensors."""

    def __init__(self, operator, *arguments):
        self.operator, self.handles = operator, []
        self.size, self.executor = c_uint64(), c_void_p()
        prepare = getattr(library(), f"aclnn{operator}GetWorkspaceSize")
        try:
            check(prepare(*map(self._convert, arguments), byref(self.size), byref(self.executor)))
        except Refused:
            self.destroy_handles()
            raise
        self.workspace = paddle.empty([max(self.size.value, 1)], "uint8")
        self.stream = paddle.device.current_stream().stream_base.raw_stream

    def _convert(self, argument):
        if isinstance(argument, paddle.Tensor):
            argument = View(argument)
        if isinstance(argument, View):
            self.handles.append((library().aclDestroyTensor, argument.create()))
        elif isinstance(argument, list):
            handle = library().aclCreateIntArray(int64s(argument), c_uint64(len(argument)))
            self.handles.append((library().aclDestroyIntArray, c_void_p(handle)))
        else:
            return {int: c_int64, float: c_double, str: str.encode, type(None): c_void_p}[type(argument)](argument)
        return self.handles[-1][1]

    def destroy_handles(self):
        while self.handles:
            destroy, handle = self.handles.pop()
            check(destroy(handle))

    def launch(self):
        launch = getattr(library(), f"aclnn{self.operator}")
        try:
            check(launch(c_void_p(self.workspace.data_ptr()), self.size, self.executor, c_void_p(self.stream)))
        finally:
            self.destroy_handles()


def host(tensor):
    return tensor.cast("float32").numpy().astype(np.float64)


def normal(seed, shape, dtype="float32"):
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal(shape, np.float32)).cast(dtype)


@functools.cache
def compressed_mask(prefix=False):
    triangle = np.triu(np.ones((2048, 2048), bool), 1)
    right_half = np.broadcast_to(np.arange(2048) >= 1024, (1024 * prefix, 2048))
    return paddle.to_tensor(np.concatenate([triangle, right_half]))


def dropout_mask(bits, probability, seed=1, offset=0):
    mask = paddle.empty([(bits + 127) // 128 * 16], "uint8")
    Prepared("DropoutGenMask", [bits], probability, seed, offset, mask).launch()
    return mask


class Attention:
    """Every argument of an attention call, forward and backward, with valid defaults that `changes` replaces.

    `lengths` holds (queries, keys) for each sequence. Setting `pse_type` chooses the V2 calls.
    """

    def __init__(self, lengths, *, packed, dtype="float32", heads=(4, 2), dims=(8, 8), **changes):
        self.lengths, self.packed = lengths, packed
        self.query_ends, self.key_ends = np.cumsum(lengths, 0).T.tolist()
        rows, columns = np.sum(lengths, 0)[:, None].tolist() if packed else ([len(lengths), n] for n in lengths[0])
        self.query, self.dy = (normal(seed, [*rows, heads[0], dims[seed]], dtype) for seed in (0, 1))
        self.key, self.value = (normal(2 + n, [*columns, heads[1], dims[n]], dtype) for n in (0, 1))
        inputs = (self.dy, self.query, self.key, self.value)
        self.out, self.dq, self.dk, self.dv = (paddle.empty(tensor.shape, dtype) for tensor in inputs)
        statistics = [rows[0], heads[0], *rows[1:], 8]
        self.max, self.sum = paddle.empty(statistics), paddle.empty(statistics)
        self.pse = self.drop = self.mask = self.prefix = self.softmax = self.dpse = self.pse_type = None
        self.starts = (None, None)
        self.scale, self.keep, self.before, self.after = 0.3, 1.0, UNLIMITED, UNLIMITED
        self.head_num, self.layout, self.inner_precise, self.mode = heads[0], "TND" if packed else "BSND", 0, 0
        vars(self).update(changes)

    def _prepare(self, name, inputs, outputs):
        v2 = self.pse_type is not None
        arrays = [self.prefix, *[self.query_ends, self.key_ends] * self.packed, *self.starts * v2]
        scalars = [self.scale, self.keep, self.before, self.after, self.head_num, self.layout, self.inner_precise]
        scalars += [self.mode, *[self.pse_type] * v2]
        return Prepared(name + "V2" * v2, self.query, self.key, self.value, *inputs, *arrays, *scalars, *outputs)

    def forward(self):
        name = "FlashAttentionVarLenScore" if self.packed else "FlashAttentionScore"
        return self._prepare(name, [self.pse, self.drop, None, self.mask], [self.max, self.sum, self.softmax, self.out])

    def backward(self):
        name = "FlashAttentionUnpaddingScoreGrad" if self.packed else "FlashAttentionScoreGrad"
        inputs = [self.dy, self.pse, self.drop, None, self.mask, self.max, self.sum, None, self.out]
        return self._prepare(name, inputs, [self.dq, self.dk, self.dv, self.dpse])


class Nsa(Attention):
    def __init__(self, lengths, topk, *, dtype="bfloat16", dims=(192, 128), **changes):
        self.topk, self.block_size, self.block_count = paddle.to_tensor(topk, "int32"), 16, np.shape(topk)[-1]
        super().__init__(lengths, packed=True, dtype=dtype, dims=dims, **{"scale": 0.07, **changes})

    def forward(self):
        inputs = [self.query, self.key, self.value, self.topk, self.mask, self.query_ends, self.key_ends]
        scalars = [self.scale, self.head_num, self.layout, self.mode, self.block_size, self.block_count]
        return Prepared("NsaSelectedAttention", *inputs, *scalars, self.max, self.sum, self.out)

    def backward(self):
        inputs = [self.query, self.key, self.value, self.out, self.dy, self.max, self.sum, self.topk]
        inputs += [self.query_ends, self.key_ends, self.mask]
        scalars = [self.scale, self.block_size, self.block_count, self.head_num, self.layout, self.mode]
        return Prepared("NsaSelectedAttentionGrad", *inputs, *scalars, self.dq, self.dk, self.dv)
