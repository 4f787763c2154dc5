"""What all products share: checking arguments, where operands lie, and where the result goes."""

from collections.abc import Collection, Iterable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.errors import ArgumentError, DeviceError
from anygemm.core.ops.matmul import FloatType
from anygemm.core.views import View
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.tensor import Tensor
from anygemm.runtime.weight import Weight

FLOAT_TYPES: dict[np.dtype[Any], FloatType] = {np.dtype("f4"): "f32", np.dtype("f2"): "f16"}

Array = NDArray[Any]
Described = tuple[View, np.dtype[Any]]
"""An operand without its data, which can be the key of a cache."""


def described(operand: Array | Tensor) -> Described:
    """For a host array, as it lies once `upload` has made it contiguous."""
    if isinstance(operand, Tensor):
        return operand._view, operand._dtype
    return View.contiguous(operand.shape), operand.dtype


def float_type(what: str, operand: Described) -> FloatType:
    if operand[1] not in FLOAT_TYPES:
        raise ArgumentError(f"{what} is a Tensor of {operand[1]}. Upload it as float32 or float16.")
    return FLOAT_TYPES[operand[1]]


def require_names(names: Iterable[Any]) -> None:
    """Comes before any cache, which could not hash a list."""
    for name in names:
        if name is not None and not isinstance(name, str):
            raise ArgumentError(
                f"Give an activation, precision or kernel by name, not as {name!r}."
            )


def require_one_of(what: str, name: str | None, known: Collection[str]) -> None:
    if name is not None and name not in known:
        raise ArgumentError(f"There is no {what} {name!r}. Use {', '.join(known)} or None.")


def require_kernel(
    name: str | None, known: Collection[str], others: Collection[str], others_take: str
) -> None:
    """`others` are the kernels of the other kind of product, which take only `others_take`."""
    if name not in known and name in others:
        raise ArgumentError(
            f"The kernel {name!r} takes only {others_take}. Here use {', '.join(known)} or None."
        )
    require_one_of("kernel", name, known)


def require_together(
    anchor: Tensor | Weight,
    called: str,
    operands: Iterable[tuple[str, Any]],
    device: Device | str | None,
) -> None:
    """The Tensors among `operands`, and `device` if it is given, must be where `anchor` is."""
    home = anchor._device
    if device is not None and (asked := discovery.device(device)) is not home:
        raise ArgumentError(f"The device is {asked}, and {called} is on {home}. Upload it there.")
    for what, operand in operands:
        if isinstance(operand, Tensor) and operand._engine is not anchor._engine:
            if operand._device is home:
                raise DeviceError(
                    f"{home} was closed after {what} or {called} was made. Make it again."
                )
            raise ArgumentError(
                f"{what} is on {operand._device} and {called} on {home}. "
                f"Move it with `anygemm.asarray({what}, device={home.id!r})`."
            )


def require_writable(out: Any, read: Iterable[tuple[str, Any]]) -> None:
    """A host array may overlap anything, since it is written after the product has run."""
    if isinstance(out, Tensor):
        for what, operand in read:
            if (
                isinstance(operand, Tensor)
                and operand._memory is out._memory
                and out._view.overlaps(operand._view)
            ):
                raise ArgumentError(
                    f"out overlaps {what}, which is still being read. Use another tensor."
                )
    elif not (isinstance(out, np.ndarray) and out.flags.writeable):
        raise ArgumentError(
            "out must be an anygemm Tensor or a writable NumPy array. For another library's array, "
            "pass a NumPy view of it, such as its `.numpy()`."
        )


def refuse_arrays_while_recording(engine: Engine, to_host: bool, *operands: Any) -> None:
    if to_host or any(isinstance(operand, np.ndarray) for operand in operands):
        engine.refuse_while_recording("A product on NumPy arrays")


def allocated(device: Device, engine: Engine, view: View, dtype: np.dtype[Any]) -> Tensor:
    return Tensor(device, engine, engine.allocate(prod(view.shape) * dtype.itemsize), dtype, view)


def downloaded(y: Tensor, out: Array | Tensor | None) -> Any:
    """The result on the host. As in NumPy, one without axes is a scalar."""
    if isinstance(out, np.ndarray):
        out[...] = y.numpy()
        return out
    return y.numpy() if y.ndim else y.numpy()[()]
