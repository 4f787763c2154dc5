"""`OrtValue` and `IOBinding`, which keep a model's inputs and outputs on the device."""

import ctypes
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array, DType, TensorSpec
from anygemm.core.ops.elementwise import Elementwise
from anygemm.core.terms import Read
from anygemm.core.views import View
from anygemm.graph.executable import Executable
from anygemm.graph.values import narrowed
from anygemm.onnx.graph import TYPES, NodeArg
from anygemm.ops.arrays import real_array
from anygemm.ops.operands import resident
from anygemm.ops.tensor import Tensor
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of

_TYPE_NAMES = {"float32": "float"}
_BY_HANDLE: "WeakValueDictionary[int, OrtValue]" = WeakValueDictionary()


class OrtValue:
    """An array on the host, or for any `device_type` but "cpu" on the device.

    It names no device, so it goes up when a session first reads it, and then stays there.
    """

    def __init__(self, data: Array | Tensor, dtype: DType, device_type: str) -> None:
        self._data, self._dtype, self._device_type = data, dtype, device_type

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        """On the host it shares the array's memory."""
        array = real_array(numpy_obj, "The array")
        return cls(array if device_type == "cpu" else array.copy(), array.dtype, device_type)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        dtype = _dtype(element_type)
        return cls(np.zeros(shape, dtype), dtype, device_type)

    def numpy(self) -> Array:
        if isinstance(self._data, Tensor):
            return self._data.numpy().astype(self._dtype, copy=False)
        return self._data if self._device_type == "cpu" else self._data.copy()

    def update_inplace(self, data: "Array | OrtValue") -> None:
        source = data if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)
        held, dtype = source._data, source._dtype  # noqa: SLF001
        if (held.shape, dtype) != (self._data.shape, self._dtype):
            raise ArgumentError(
                f"The OrtValue is {self._dtype} of shape {self.shape()}, and cannot take {dtype} "
                f"of shape {list(held.shape)}. Make one of that type and shape."
            )
        if self._device_type == "cpu":
            assert not isinstance(self._data, Tensor)
            self._data[...] = held.numpy() if isinstance(held, Tensor) else held
        else:  # nothing writes into a Tensor here, so values may share one
            self._data = held if isinstance(held, Tensor) else held.copy()

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def data_type(self) -> str:
        return f"tensor({_TYPE_NAMES.get(self._dtype.name, self._dtype.name)})"

    def element_type(self) -> int:
        return {dtype: number for number, dtype in TYPES.items()}[self._dtype]

    def device_name(self) -> str:
        return self._device_type

    def is_tensor(self) -> bool:
        return True

    def has_value(self) -> bool:
        return True

    def data_ptr(self) -> int:
        """On the device this is no address, but a handle for `bind_input` and `bind_output`."""
        if self._device_type == "cpu":
            return int(np.asarray(self._data).ctypes.data)
        _BY_HANDLE[id(self)] = self
        return id(self)

    def _fed(self, device: Device) -> Array | Tensor:
        if self._device_type != "cpu" and not isinstance(self._data, Tensor):
            self._data = uploaded(self._data, device)
        return self._data


def fed(value: Any, device: Device) -> Any:
    """What a session reads of a feed."""
    return value._fed(device) if isinstance(value, OrtValue) else value  # noqa: SLF001


def uploaded(array: Array, device: Device) -> Tensor:
    try:
        held = narrowed(array, np.dtype(np.int32)) if array.dtype == np.int64 else array
    except ValueError as error:
        raise ArgumentError(f"The OrtValue cannot go to the device: {error}.") from None
    engine = engine_of(device)
    return Tensor(
        device, engine, resident(held, engine), TensorSpec(View.contiguous(array.shape), held.dtype)
    )


def copied(executable: Executable, name: str, device: Device) -> Array | Tensor:
    """An output that outlives the next run."""
    if not executable.holds(name):
        return executable.read(name)
    engine, (memory, (view, dtype)) = engine_of(device), executable.output(name)
    spec = TensorSpec(View.contiguous(view.shape), dtype)
    target = engine.allocate(prod(view.shape) * dtype.itemsize)
    if prod(view.shape):
        copy = Elementwise(spec, (TensorSpec(view, dtype),), Read(0))
        engine.run(copy, {"y": target, "x0": memory})
    return Tensor(device, engine, target, spec)


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`."""

    def __init__(self, session: Any) -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | str] = {}  # a value to fill, or where to make one
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = OrtValue.ortvalue_from_numpy(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = _pointed_at(name, device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = device_type
        else:
            self._outputs[name] = _pointed_at(name, device_type, element_type, shape, buffer_ptr)

    def get_outputs(self) -> list[OrtValue]:
        if self._results is None:
            raise ArgumentError("There are no outputs yet. Call `run_with_iobinding` first.")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [it.numpy().copy() for it in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """No effect, since work takes effect in the order of the calls."""

    synchronize_outputs = synchronize_inputs


def bound(binding: IOBinding) -> tuple[Mapping[str, OrtValue], dict[str, str]]:
    """Its inputs, and the device type of each output."""
    inputs, outputs = binding._inputs, binding._outputs  # noqa: SLF001
    if not outputs:
        raise ArgumentError("No output is bound. Call `bind_output` for each that you want.")
    return inputs, {k: it if isinstance(it, str) else it.device_name() for k, it in outputs.items()}


def deliver(
    binding: IOBinding, outputs: Sequence[NodeArg], results: Sequence[Array | Tensor]
) -> None:
    values = []
    for declared, result in zip(outputs, results, strict=True):
        target = binding._outputs[declared.name]  # noqa: SLF001
        if isinstance(target, str):
            values.append(OrtValue(result, declared.dtype, target))
        else:
            target.update_inplace(OrtValue(result, declared.dtype, target.device_name()))
            values.append(target)
    binding._results = values  # noqa: SLF001


def _dtype(element_type: Any) -> DType:
    """From NumPy's type, or ONNX's number for it."""
    dtype = TYPES.get(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if element_type is None or dtype is None or dtype not in TYPES.values():
        names = ", ".join(it.name for it in TYPES.values())
        raise ArgumentError(f"There is no element type {element_type!r} here. Use one of {names}.")
    return dtype


def _pointed_at(
    name: str, device_type: str, element_type: Any, shape: Sequence[int] | None, pointer: int
) -> OrtValue:
    dtype = _dtype(element_type)
    if shape is None:
        raise ArgumentError(f"{name!r} is bound to a pointer with no shape. Give its shape.")
    if device_type == "cpu":
        nbytes = prod(shape) * dtype.itemsize
        if nbytes and not pointer:
            raise ArgumentError(f"{name!r} is bound to a null pointer. Allocate its memory first.")
        memory: Any = (ctypes.c_byte * nbytes).from_address(pointer) if nbytes else bytearray()
        return OrtValue(np.ndarray(tuple(shape), dtype, memory), dtype, "cpu")
    value = _BY_HANDLE.get(pointer)
    if value is None or (value.shape(), TYPES[value.element_type()]) != (list(shape), dtype):
        raise ArgumentError(
            f"{name!r} is bound to {device_type} memory that is not a live OrtValue of that type "
            "and shape. Another library's GPU memory cannot be read: bind an OrtValue, or the "
            "host's memory."
        )
    return value
