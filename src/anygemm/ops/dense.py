"""What `matmul`, `gemm` and `conv2d` share: from their arguments to problems, and running those."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, cast, get_args

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array, Precision, TensorSpec
from anygemm.core.ops.matmul import DenseMatmul
from anygemm.core.plan import Plan
from anygemm.core.views import View
from anygemm.kernels import DENSE_KERNELS, STORED_KERNELS
from anygemm.kernels.matmul.parts.functions import ACTIVATIONS
from anygemm.ops.arrays import float_array, real_array
from anygemm.ops.bands import bands_of, run_bands
from anygemm.ops.batching import broadcast_shape
from anygemm.ops.compact import compacted
from anygemm.ops.folding import fold
from anygemm.ops.operands import (
    FLOAT_TYPES,
    allocated,
    described,
    downloaded,
    float_type,
    refuse_arrays_while_recording,
    require_kernel,
    require_names,
    require_one_of,
    require_together,
    require_writable,
    resident,
)
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of, memory_of, spec_of
from anygemm.runtime.tensor import BaseTensor
from anygemm.runtime.weight import Weight


class DenseCall(NamedTuple):
    """All that follows from shapes, types and names, so that it can be cached."""

    y: TensorSpec
    swapped: bool
    problems: list[DenseMatmul]


class Epilogue(NamedTuple):
    """What is done to a sum once it has its addend."""

    activation: str | None = None
    residual: TensorSpec | None = None
    residual_first: bool = False

    def fitted(self, shape: tuple[int, ...]) -> "Epilogue":
        """Checked, and with the residual broadcast to the result."""
        require_one_of("activation", self.activation, ACTIVATIONS)
        if not self.residual:
            return Epilogue(self.activation)
        float_type("residual", self.residual)
        view, dtype = self.residual
        if broadcast_shape(view.shape, shape) != shape:
            raise ArgumentError(
                f"residual has shape {view.shape}, which does not broadcast to {shape}."
            )
        return self._replace(residual=TensorSpec(view.broadcast(shape), dtype))


NO_EPILOGUE = Epilogue()


class DenseArguments:
    """A call's two factors and its addend, if any, once they are known to be in one place."""

    __slots__ = (
        "_anchor",
        "_data",
        "_device",
        "_engine",
        "_out",
        "_to_host",
        "addend",
        "factors",
        "out",
    )

    def __init__(
        self,
        named: Sequence[tuple[str, Any]],
        out: Array | BaseTensor | None,
        device: Device | str | None,
        precision: str | None,
        kernel: str | None,
        reads_addend: bool = True,
    ) -> None:
        if not (precision is kernel is None):
            require_names((precision, kernel))
        everything = (*named, ("out", out))
        for what, anchor in everything:
            if isinstance(anchor, BaseTensor):
                self._engine = require_together(anchor, what, everything, device)
                self._device = anchor.device
                self._anchor: BaseTensor | None = anchor
                self._to_host = isinstance(out, np.ndarray)
                break
        else:
            self._device, self._anchor = discovery.device(device), None
            self._engine, self._to_host = engine_of(self._device), True

        self._data: list[Array | BaseTensor] = []
        inputs: list[TensorSpec] = []
        warned = False
        for what, operand in named:
            if isinstance(operand, BaseTensor) and (spec := spec_of(operand)).dtype in FLOAT_TYPES:
                self._data.append(operand)
                inputs.append(spec)
                continue
            distinct, view = compacted(_on_host(operand, what))
            floats = float_array(distinct, what, warn=not warned)
            warned |= floats.dtype.type is not distinct.dtype.type
            self._data.append(floats)
            inputs.append(TensorSpec(view, floats.dtype))

        self.factors, self.addend = (inputs[0], inputs[1]), inputs[2] if len(inputs) > 2 else None
        if not reads_addend:
            del self._data[2:]

        self._out, self.out = out, None
        if out is not None:
            at_risk = len(self._data) > 2 and not _same_elements(out, named[2][1])
            require_writable(out, named if at_risk else named[:2])
            self.out = described(out)

    @property
    def caps(self) -> Caps:
        return self._engine.caps

    def run(self, call: DenseCall) -> Any:
        device, engine = self._device, self._engine
        if engine.captures:
            refuse_arrays_while_recording(engine, self._to_host, *self._data)
        if self._to_host and len(bands := self._bands(call)) > 1:
            return self._run_bands(call, bands)
        y = self._out
        if not isinstance(y, BaseTensor):
            y = allocated(device, engine, call.y, like=self._anchor)
        if call.problems:
            a, b, *added = [resident(data, engine) for data in self._data]
            memory = {"x": b, "w": a} if call.swapped else {"x": a, "w": b}
            memory["y"] = memory_of(y)
            if added:
                memory["bias"] = added[0]
            for problem in call.problems:
                engine.run(problem, memory)
        return downloaded(y, self._out) if self._to_host else y

    def plan(self, call: DenseCall) -> Plan[DenseMatmul]:
        if not call.problems:
            shape = call.y[0].shape
            raise ArgumentError(f"The result has shape {shape}, so there is nothing to plan.")
        return self._engine.plan(self._bands(call)[0])

    def _bands(self, call: DenseCall) -> Sequence[DenseMatmul]:
        """Its first problem whole, or in bands if the rows of x and y can travel by themselves."""
        x, out = self._data[call.swapped], self._out
        if not (self._to_host and len(call.problems) == 1 and isinstance(x, np.ndarray)):
            return call.problems[:1]
        if isinstance(out, np.ndarray) and (np.may_share_memory(x, out) or not out.flags.carray):
            return call.problems
        return bands_of(call.problems[0])

    def _run_bands(self, call: DenseCall, bands: Sequence[DenseMatmul]) -> Array:
        engine, (view, dtype), others = self._engine, call.y, [*self._data]
        x = np.ascontiguousarray(others.pop(call.swapped)).ravel().view(np.uint8)
        memory = {n: resident(it, engine) for n, it in zip(("w", "bias"), others, strict=False)}
        y = self._out
        if not isinstance(y, np.ndarray):
            with engine:
                pages = engine.host_pages.take(prod(view.shape) * dtype.itemsize)
            y = pages.view(dtype).reshape(view.shape)
        run_bands(engine, bands, memory, x, np.asarray(y).reshape(-1).view(np.uint8))
        return y


def _on_host(operand: Any, what: str) -> Array:
    if isinstance(operand, Weight):
        raise ArgumentError(f"{what} is a Weight. `anygemm.linear(x, w)` gives x @ w.T.")
    return operand.numpy() if isinstance(operand, BaseTensor) else real_array(operand, what)


def _same_elements(out: Any, addend: Any) -> bool:
    """Then each element is read only by the lane that goes on to write it."""
    return (
        isinstance(out, BaseTensor)
        and isinstance(addend, BaseTensor)
        and memory_of(out) is memory_of(addend)
        and broadcast_shape(addend.shape, out.shape) == out.shape
        and spec_of(addend).view.broadcast(out.shape) == spec_of(out).view.broadcast(out.shape)
    )


def result(shape: tuple[int, ...], dtype: np.dtype[Any], out: TensorSpec | None) -> TensorSpec:
    """As in NumPy, `out` may be of another float type than the result would have."""
    if out is None:
        return TensorSpec(View.contiguous(shape), dtype)
    if out.view.shape != shape or out.dtype not in FLOAT_TYPES:
        raise ArgumentError(
            f"out must be float32 or float16 {shape}, and it is {out.dtype} {out.view.shape}."
        )
    return out


def precision_for(a: TensorSpec, b: TensorSpec, asked: str | None) -> Precision:
    require_one_of("precision", asked, get_args(Precision))
    return cast(Precision, asked or ("f32" if a.dtype == b.dtype == np.float32 else "f16"))


def describe(
    y: TensorSpec,
    a: TensorSpec,
    b: TensorSpec,
    addend: TensorSpec | None,
    precision: str | None,
    kernel: str | None,
    scales: tuple[float, float] = (1.0, 1.0),
    y_axes: View | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> DenseCall:
    """y = alpha × Σ a × b + beta × addend, summed over the last axis of a and of b.

    Their other axes, and those of the addend and the residual, are those of y, or of `y_axes` if
    that divides y further.
    """
    level = precision_for(a, b, precision)
    require_kernel(kernel, DENSE_KERNELS, STORED_KERNELS, "weights, in `anygemm.linear`")
    swapped, problems = fold(a, b, y._replace(view=y_axes or y.view), addend, epilogue.residual)
    alpha, beta = scales[0], scales[1] if addend else 1.0
    return DenseCall(
        y,
        swapped,
        [
            one._replace(
                precision=level,
                kernel=kernel,
                alpha=alpha,
                beta=beta,
                activation=epilogue.activation,
                residual_first=epilogue.residual_first,
            )
            for one in problems
        ],
    )
