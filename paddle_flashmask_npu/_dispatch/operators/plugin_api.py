"""Paddle's C interface for plugins, through which a kernel is registered and gets its arguments."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ..._core.paddle_compat import dense_tensor_address, empty
from ..._core.process_memory import WORD, read_word
from .signatures import BOOL, FLOAT, INT, OPTIONAL_TENSOR, RESULT, STRING, TENSOR, Operator, linker_names

# The values of PD_KernelArgumentType and PD_DataLayout, in paddle/phi/capi/include.
_ARGUMENT_TYPES = {TENSOR: 1, RESULT: 1, BOOL: 2, FLOAT: 5, INT: 7, STRING: 9, OPTIONAL_TENSOR: 24}
_ANY_LAYOUT = 0

_NUMBER_TYPES: dict[str, Any] = {FLOAT: c_float, BOOL: c_bool, INT: c_int32}
_DTYPES = ("float32", "bfloat16", "float16", "float64", "int32", "int64", "bool")
_HOST = paddle.CPUPlace()

# Paddle lets a kernel adjust its list of arguments. Ours need no change.
_KEEP_ARGUMENTS = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(lambda _key, _kernel: None)


class UnknownPaddleError(RuntimeError):
    """This Paddle differs from the releases that we know, in a way that could crash a kernel."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"can't give kernels to the attention operators of Paddle {paddle.__version__}: {difference}. Use Paddle "
            "3.0 to 3.3 on Linux, or call paddle_flashmask_npu.flashmask_attention, which needs no install()"
        )


class KernelArguments(NamedTuple):
    """One call's arguments. A tensor is the address of a C++ ``DenseTensor``, or None if it is absent."""

    inputs: list[int | None]
    attributes: list[float | bool | int | str]
    outputs: list[int | None]


class PluginApi:
    """The functions that we need of Paddle's library. Making one checks them, and changes nothing."""

    def __init__(self) -> None:
        try:
            # PyDLL holds the GIL, which is cheaper than giving it up for such short calls.
            self._library = ctypes.PyDLL(str(Path(paddle.__file__).parent / "libs" / "libphi_core.so"))
        except OSError as error:
            raise UnknownPaddleError(f"its library doesn't load ({error})") from error
        self._status = ctypes.byref(c_int())
        self._share = self._function("PD_TensorShareDataWith", None, c_void_p, c_void_p, c_void_p)
        self._element_count = self._function("PD_TensorGetElementCount", c_int64, c_void_p, c_void_p)
        self._is_initialized = self._function("PD_TensorIsInitialized", c_bool, c_void_p, c_void_p)
        self._axis_count = self._function("PD_TensorGetNumDims", c_int64, c_void_p, c_void_p)
        self._axis_size = self._function("PD_TensorGetDim", c_int64, c_void_p, c_size_t, c_void_p)
        self._dtype_code = self._function("PD_TensorGetPDDataType", c_int, c_void_p, c_void_p)
        self._unwrap_optional = self._function("PD_OptionalTensorGetPointer", c_void_p, c_void_p)
        self._string = self._function("PD_StringAttr", c_char_p, c_void_p)
        self._input_at = self._function("PD_KernelContextInputAt", c_void_p, c_void_p, c_size_t)
        self._output_at = self._function("PD_KernelContextOutputAt", c_void_p, c_void_p, c_size_t)
        self._attribute_at = {
            FLOAT: self._function("PD_KernelContextFloatAttrAt", c_float, c_void_p, c_size_t),
            BOOL: self._function("PD_KernelContextBoolAttrAt", c_bool, c_void_p, c_size_t),
            INT: self._function("PD_KernelContextInt32AttrAt", c_int32, c_void_p, c_size_t),
            STRING: self._function("PD_KernelContextStringAttrAt", c_char_p, c_void_p, c_size_t),
        }
        three_lists = [c_size_t, POINTER(c_int)] * 3
        three_functions = [c_void_p] * 3
        self._register = self._function(
            "PD_RegisterPhiKernel", None, c_char_p, c_char_p, c_int, c_int, *three_lists, *three_functions
        )
        self._code_of_dtype = {name: self._checked_dtype_code(name) for name in _DTYPES}
        self._dtype_of_code = {code: getattr(paddle, name) for name, code in self._code_of_dtype.items()}

    def address_of(self, symbol: str) -> int:
        """Return the address of a function or a variable in Paddle's library."""
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))
        except ValueError as error:
            raise UnknownPaddleError(f"its library has no {symbol}") from error

    def has_operator(self, operator: Operator) -> bool:
        """Return whether Paddle has this operator, with exactly these arguments."""
        return any(hasattr(self._library, name) for name in linker_names(operator))

    def register(self, operator: Operator, device: str, dtype: str, from_context: int, from_arguments: int) -> None:
        """Make the two C functions the kernel for one dtype, on ``"CPU"`` or on a kind of custom device."""
        lists: list[Any] = []
        for letters in (operator.inputs, operator.attributes, operator.outputs):
            types = (c_int * len(letters))(*[_ARGUMENT_TYPES[letter] for letter in letters])
            lists += [len(letters), types]
        key = (operator.name.encode(), device.encode(), self._code_of_dtype[dtype], _ANY_LAYOUT)
        self._register(*key, *lists, _KEEP_ARGUMENTS, from_context, from_arguments)

    def arguments_in_context(self, operator: Operator, context: int) -> KernelArguments:
        """Return the arguments of a call from a static graph."""
        attributes = []
        for position, letter in enumerate(operator.attributes):
            attribute = self._attribute_at[letter](context, position)
            attributes.append(attribute.decode() if letter == STRING else attribute)
        return KernelArguments(
            inputs=[self._input_at(context, position) for position in range(len(operator.inputs))],
            attributes=attributes,
            outputs=[self._output_at(context, position) for position in range(len(operator.outputs))],
        )

    def arguments_at(self, operator: Operator, addresses: Any) -> KernelArguments:
        """Return the arguments of a call from a dynamic graph, given a C array with the address of each."""
        letters = operator.inputs + operator.attributes + operator.outputs
        values = [self._value_at(letter, addresses[position]) for position, letter in enumerate(letters)]
        first_attribute = len(operator.inputs)
        first_output = first_attribute + len(operator.attributes)
        return KernelArguments(
            inputs=values[:first_attribute],
            attributes=values[first_attribute:first_output],
            outputs=values[first_output:],
        )

    def tensor_at(self, address: int | None) -> Tensor | None:
        """Return a tensor that shares the memory of a kernel's input."""
        if address is None:
            return None
        # Sharing a tensor that has no memory would throw, and nothing could catch that here.
        if self._element_count(address, self._status) == 0:
            axes = range(self._axis_count(address, self._status))
            shape = [self._axis_size(address, axis, self._status) for axis in axes]
            return empty(shape, self._dtype_of_code[self._dtype_code(address, self._status)], _HOST)
        if not self._is_initialized(address, self._status):
            return None
        tensor = empty([1], paddle.float32, _HOST)
        self._share(dense_tensor_address(tensor), address, self._status)
        return tensor

    def set_output(self, address: int | None, tensor: Tensor | None) -> None:
        """Make a kernel's output share the tensor's memory. An output that nobody wants has no address."""
        if address is not None and tensor is not None:
            contiguous = tensor if tensor.is_contiguous() else tensor.contiguous()
            self._share(address, dense_tensor_address(contiguous), self._status)

    def _value_at(self, letter: str, address: int) -> Any:
        if letter in _NUMBER_TYPES:
            return _NUMBER_TYPES[letter].from_address(address).value
        pointer = c_void_p.from_address(address).value
        if letter == OPTIONAL_TENSOR:
            return self._unwrap_optional(pointer)
        return self._string(pointer).decode() if letter == STRING else pointer

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.PYFUNCTYPE(result, *arguments)(self.address_of(name))

    def _checked_dtype_code(self, dtype: str) -> int:
        """Return the C interface's number for a dtype, having checked that we find such a tensor's C++ object."""
        tensor = empty([1], getattr(paddle, dtype), _HOST)
        address = dense_tensor_address(tensor)
        # A C++ object starts with a pointer to the third word of its class's table of virtual functions.
        if read_word(address) != self.address_of("_ZTVN3phi11DenseTensorE") + 2 * WORD:
            raise UnknownPaddleError("its tensors are laid out in another way")
        return int(self._dtype_code(address, self._status))
