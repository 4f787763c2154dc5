"""What all products share: checking arguments, where operands lie, and where the result goes."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from anygemm.core.errors import ArgumentError, DeviceError
from anygemm.core.op import Array, DType, Shape, TensorSpec
from anygemm.core.ops.matmul import FloatType
from anygemm.core.views import View
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.internals import engine_of, memory_of, spec_of
from anygemm.runtime.pool import Allocation
from anygemm.runtime.tensor import BaseTensor
from anygemm.runtime.weight import Weight

FLOAT_TYPES: dict[DType, FloatType] = {np.dtype("f4"): "f32", np.dtype("f2"): "f16"}


def described(operand: Array | BaseTensor) -> TensorSpec:
    """For a host array, as it lies once it is `resident`."""
    if isinstance(operand, BaseTensor):
        return spec_of(operand)
    return _contiguous(operand.shape, operand.dtype)


@lru_cache(maxsize=2048)
def _contiguous(shape: Shape, dtype: DType) -> TensorSpec:
    return TensorSpec(View.contiguous(shape), dtype)


def resident(operand: Array | BaseTensor, engine: Engine) -> Allocation:
    """A tensor's memory, or a contiguous upload of a host array."""
    if isinstance(operand, BaseTensor):
        return memory_of(operand)
    return engine.upload(np.ascontiguousarray(operand).ravel().view(np.uint8))


def float_type(what: str, operand: TensorSpec) -> FloatType:
    if operand.dtype not in FLOAT_TYPES:
        raise ArgumentError(
            f"{what} is a Tensor of {operand.dtype}. Upload it as float32 or float16."
        )
    return FLOAT_TYPES[operand.dtype]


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
    anchor: BaseTensor | Weight,
    called: str,
    operands: Iterable[tuple[str, Any]],
    device: Device | str | None,
) -> Engine:
    """The Tensors among `operands`, and `device` if it is given, must be where `anchor` is."""
    if device is not None and (asked := discovery.device(device)) is not anchor.device:
        raise ArgumentError(
            f"The device is {asked}, and {called} is on {anchor.device}. Upload it there."
        )
    engine = engine_of(anchor)
    for what, it in operands:
        if it is None or it is anchor:
            continue
        if isinstance(it, BaseTensor) and engine_of(it) is not engine:
            if it.device is (home := anchor.device):
                raise DeviceError(
                    f"{home} was closed after {what} or {called} was made. Make it again."
                )
            raise ArgumentError(
                f"{what} is on {it.device} and {called} on {home}. "
                f"Move it with `anygemm.asarray({what}, device={home.id!r})`."
            )
    return engine


def require_writable(out: Any, read: Iterable[tuple[str, Any]]) -> None:
    """A host array may overlap anything, since it is written after the product has run."""
    if isinstance(out, BaseTensor):
        memory = memory_of(out)
        for what, operand in read:
            if (
                isinstance(operand, BaseTensor)
                and memory_of(operand) is memory
                and spec_of(out).view.overlaps(spec_of(operand).view)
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


def allocated(device: Device, engine: Engine, spec: TensorSpec, like: object) -> BaseTensor:
    """A contiguous result, of the class of the operand `like` if that is a tensor."""
    kind = type(like) if isinstance(like, BaseTensor) else BaseTensor
    return kind(device, engine, engine.allocate(prod(spec.view.shape) * spec.dtype.itemsize), spec)


def downloaded(y: BaseTensor, out: Array | BaseTensor | None) -> Any:
    """The result on the host. As in NumPy, one without axes is a scalar."""
    if isinstance(out, np.ndarray):
        if out.flags.c_contiguous and described(out) == spec_of(y):
            into = np.asarray(out).reshape(-1).view(np.uint8)
            engine_of(y).download(memory_of(y), 0, out.nbytes, into)
        else:
            out[...] = y.numpy()
        return out
    return y.numpy() if y.ndim else y.numpy()[()]
