"""Every call of a private Paddle API. When a new Paddle release breaks one, this is the only file to mend.

Each function says why no public API will do. All of them are tested on Paddle 3.0 to 3.3.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.base import core, framework
from paddle.base.dygraph.tracer import Tracer

Place: TypeAlias = Any
"""A Paddle device, as ``tensor.place`` gives it. Paddle's several classes for one have no public base class."""
DType: TypeAlias = Any
"""A Paddle dtype, such as ``paddle.float32``. Its class depends on Paddle's flags."""

_AMP_OFF = core.AmpLevel.O0


# Tensors


def empty(shape: Sequence[int], dtype: DType, place: Place) -> Tensor:
    """Return an unfilled tensor. ``paddle.empty`` is three times as slow, and takes no device before Paddle 3.2."""
    return paddle._C_ops.empty(shape, dtype, place)


def full(shape: Sequence[int], value: float, dtype: DType, place: Place) -> Tensor:
    """Return a tensor filled with ``value``. ``paddle.full`` has the same limits as ``paddle.empty``."""
    return paddle._C_ops.full(shape, float(value), dtype, place)


def copy_to(tensor: Tensor, place: Place) -> Tensor:
    """Return the tensor on ``place``, with a blocking copy if it is elsewhere. ``Tensor.to`` may change its input."""
    return tensor if same_place(tensor.place, place) else tensor._copy_to(place, True)


def pipeline_losses(layer: Any) -> list[Any]:
    """Return the very list in which a ``PipelineLayer`` keeps its loss functions, or an empty one for another layer."""
    return getattr(layer, "_loss_fn", [])


def off_the_host(tensor: Tensor) -> Tensor:
    """Return the tensor on the current device if it is in host memory, pinned or not, and otherwise as it is."""
    place = tensor.place
    if 0 in tensor.shape or not (place.is_cpu_place() or place.is_cuda_pinned_place()):
        return tensor
    return copy_to(tensor, current_place())


def queue_upload(array: NDArray[Any], place: Place) -> Tensor:
    """Return a copy of a host array on an NPU, without waiting for the device as ``paddle.to_tensor`` does.

    The copy is queued on the current stream. The plugin takes the bytes at once, so the array may change afterwards.
    """
    return paddle.to_tensor(array, place=paddle.CPUPlace())._copy_to(place, False)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors that are not empty are views of one buffer."""
    return bool(first._is_shared_buffer_with(second))


def memory_owner(tensor: Tensor) -> Any:
    """Return a ``DenseTensor`` that keeps the tensor's buffer alive. ``tensor.get_tensor()`` alone owns nothing."""
    owner = core.DenseTensor()
    owner._share_data_with(tensor.get_tensor())
    return owner


def before_gradient(tensor: Tensor, hook: Callable[[Tensor], None]) -> None:
    """Call ``hook`` when the tensor's gradient arrives. ``register_hook`` does the same, at three times the cost."""
    tensor._register_grad_hook(hook)


inplace_version: Callable[[Tensor], int] = core.eager.Tensor._inplace_version
"""Return how often a tensor was changed in place. The property of this name is twice as slow."""


def node_address(tensor: Tensor) -> int:
    """Return the address of the C++ node that computes the gradients of the call that made ``tensor``."""
    node = tensor.grad_fn
    # Paddle's getter leaks a reference to its new result, which would keep the whole graph alive for ever.
    held_once = object()
    if sys.getrefcount(node) == sys.getrefcount(held_once) + 1:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node.node_ptr()


after_backward: Callable[[Callable[[], None]], None] = core.eager._add_backward_final_hook
"""Call a function once, when the backward pass that is running has ended."""


# Devices


def same_place(first: Place, second: Place) -> bool:
    """Return whether two places are one device. ``==`` compares their identity before Paddle 3.2."""
    return first._equals(second)


def current_place() -> Place:
    """Return the device on which Paddle makes new tensors, in the class that ``tensor.place`` has."""
    place = core.Place()
    place.set_place(paddle.framework._current_expected_place_())  # Paddle 3.0's other classes lack is_cpu_place.
    return place


def current_cuda_stream(place: Place) -> int:
    """Return the driver's handle of Paddle's current stream on a GPU. Only the undocumented ``stream_base`` has it."""
    # A tensor's place is not of the type that current_stream takes.
    stream = paddle.device.current_stream(paddle.CUDAPlace(place.gpu_device_id()))
    return int(stream.stream_base.cuda_stream)


def set_num_threads(count: int) -> None:
    """Set the thread count of Paddle's own CPU kernels."""
    core.set_num_threads(count)


def autocast_dtype() -> DType | None:
    """Return the dtype that ``paddle.amp.auto_cast`` computes in right now, or None where it is off."""
    state = core._get_amp_attrs()
    return None if state._amp_level == _AMP_OFF else getattr(paddle, state._amp_dtype)


# Kernels for Paddle's own operators


def dense_tensor_address(tensor: Tensor) -> int | None:
    """Return the address of the tensor's C++ ``DenseTensor``. pybind11 keeps it right after an object's header."""
    wrapper = tensor.get_tensor()
    return ctypes.c_void_p.from_address(id(wrapper) + object.__basicsize__).value


def declare_float32(value: Any) -> None:
    """Correct the dtype that a static graph records for an operator's result. This adds no cast."""
    float32_type = paddle.empty([1], "float32").type()
    value.set_type(paddle.base.libpaddle.pir.create_shaped_type(float32_type, value.shape))


def has_kernel(operator: str, device: str, dtype: str) -> bool:
    """Return whether an operator has a kernel for a dtype's name, on ``"CPU"`` or on a kind of custom device."""
    # A key reads "{data_type[::phi::dtype::float16]; data_layout[...]; place[Place(npu:0)]; ...}".
    wanted_place = "Place(cpu)" if device == "CPU" else f"Place({device}:"
    wanted_dtype = "[float]" if dtype == "float32" else f":{dtype}]"
    return any(wanted_place in key and wanted_dtype in key for key in _kernel_keys().get(operator, ()))


@cache
def _kernel_keys() -> dict[str, list[str]]:
    """Return the kernels that Paddle had at the first call. Listing them is slow."""
    return dict(core._get_all_register_op_kernels("phi"))


def add_missing_flags(defaults: dict[str, bool | int]) -> None:
    """Let ``paddle.get_flags`` and ``set_flags`` take those of these flags that this build of Paddle lacks."""
    flags = framework._global_flags_
    missing = {name: default for name, default in defaults.items() if not flags.is_public(name)}
    if missing:
        framework._global_flags_ = _ExtendedFlags(flags, missing)


class _ExtendedFlags:
    """Paddle's table of flags, and a few more that live only in Python."""

    def __init__(self, flags: Any, added: dict[str, bool | int]) -> None:
        self._flags = flags
        self._added = added

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flags, name)

    def __contains__(self, name: str) -> bool:
        return name in self._added or name in self._flags

    def __getitem__(self, name: str) -> Any:
        return self._added[name] if name in self._added else self._flags[name]

    def __setitem__(self, name: str, value: Any) -> None:
        table = self._added if name in self._added else self._flags
        table[name] = value

    def is_public(self, name: str) -> bool:
        return name in self._added or bool(self._flags.is_public(name))

    def update_linked_vars(self, name: str, value: str) -> None:
        if f"FLAGS_{name}" not in self._added:
            self._flags.update_linked_vars(name, value)


def operator_named(name: str) -> Any:
    """Return one of Paddle's operators, or None if this release lacks it. Paddle's functions pick one by a flag."""
    return getattr(paddle._C_ops, name, None)


# Static graphs

TO_STATIC_RECORD = "_original_funcs"
"""The attribute of a layer in which ``to_static`` notes a method before it replaces it. There is no public hook."""

set_frame_translator: Callable[[Any], Any] = core.set_eval_frame
"""Set the function through which ``to_static`` sees every Python call, or None, and return the one before."""

in_dynamic_mode: Callable[[], bool] = paddle.in_dynamic_mode

_mode_lock = threading.RLock()


@contextmanager
def dynamic_mode() -> Iterator[None]:
    """Run Paddle's operators at once, also on a thread that is executing a static graph."""
    # The mode and the default device are partly global, and an executor may run two kernels at a time.
    with _mode_lock, nullcontext() if paddle.in_dynamic_mode() else framework._dygraph_guard(Tracer()):
        yield


def default_place(place: Place) -> AbstractContextManager[None]:
    """Return a context in which Paddle makes new tensors on ``place``."""
    return framework._dygraph_place_guard(framework._get_paddle_place(str(place).removeprefix("Place(").rstrip(")")))


# Random generators


def draw_seed(place: Place) -> int:
    """Draw 64 bits from the device's generator, which ``paddle.seed`` sets and ``recompute`` restores.

    The draw happens on the host. A random operator would make us wait for the device to read its result.
    """
    if place.is_gpu_place():
        generator = core.default_cuda_generator(place.gpu_device_id())
    elif place.is_xpu_place():
        generator = core.default_xpu_generator(place.xpu_device_id())
    elif place.is_custom_place():
        custom_place = paddle.CustomPlace(place.custom_device_type(), place.custom_device_id())
        generator = core.default_custom_device_generator(custom_place)
    else:
        generator = core.default_cpu_generator()
    return int(generator.random())


def named_generator_seed(name: str) -> int | None:
    """Return the seed of the generator that was registered under ``name``, or None if there is none."""
    try:
        return int(core.get_random_seed_generator(name).initial_seed())
    except (RuntimeError, ValueError):
        return None


# Process groups


def operator_functions() -> ModuleType:
    """Return the module through which Paddle's Python code calls each operator."""
    return paddle._C_ops


def fleet_topology() -> Any:
    """Return fleet's ``HybridCommunicateGroup``, or None before ``fleet.init``, when the public getter raises."""
    return getattr(paddle.distributed.fleet.fleet, "_hcg", None)


@contextmanager
def without_fleet() -> Iterator[None]:
    """Hide fleet's groups for a ``with`` block, so that the layers built in it take no part in any parallelism."""
    fields = vars(paddle.distributed.fleet.fleet)
    hidden = {"_hcg": fields.pop("_hcg")} if "_hcg" in fields else {}
    try:
        yield
    finally:
        fields.update(hidden)


def fleet_cp_degree() -> int:
    """Return the ``cp_degree`` that ``fleet.init`` was given. Its topology forgets it without expert parallelism."""
    return getattr(paddle.distributed.fleet.fleet, "cp_degree", 1)  # Older versions of Paddle have none.


# `new_group` takes no store, and on gloo it races on the shared one. What follows are its steps.

Store: TypeAlias = Any
"""A ``TCPStore``: a key-value store, with ``get`` and ``set``, through which ranks find each other."""


def world_store() -> Store:
    """Return the store that ``init_parallel_env`` made for all ranks."""
    return core.create_or_get_global_tcp_store()


def tcp_store(host: str, port: int, *, is_server: bool) -> Store:
    """Serve a new store at this address, or connect to one."""
    return core.TCPStore(host, port, is_master=is_server, world_size=0)  # With a size of 0, it waits for no one.


def new_group_id() -> int:
    """Take the next number for a process group."""
    return paddle.distributed.collective._new_ring_id()


def gloo_process_group(store: Store, rank: int, size: int, group_id: int) -> Any:
    """Connect ``size`` ranks over gloo, and return the ``ProcessGroup`` that a ``Group`` wraps."""
    return core.ProcessGroupGloo.create(store, rank, size, group_id)


def register_group(group: Any) -> None:
    """Enter a new ``Group`` in both of Paddle's tables, so that ``get_group`` finds it."""
    paddle.distributed.collective._set_group_map(group.id, group)
    paddle.distributed.communication.group._add_new_group(group)
