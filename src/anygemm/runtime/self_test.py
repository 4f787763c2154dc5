"""One small product on random operands, compared with float64 in every element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.ops.matmul import ERROR_BOUNDS, Matmul, Patches, Precision, Stored
from anygemm.core.plan import Dispatch, Plan
from anygemm.core.views import DTYPES, view_of
from anygemm.formats import FORMATS
from anygemm.layouts import find_packing
from anygemm.runtime.pool import Allocation
from anygemm.runtime.slabs import upload_slab

if TYPE_CHECKING:
    from anygemm.runtime.engine import Engine

Floats = NDArray[Any]

# Times the bound on a norm. A sound kernel's error is at most about half of that bound in the
# mean, so it stays far inside this, and a lost or misplaced term does not.
_WORST_ELEMENT = 10
_ROUNDING = {"f32": 1e-5, "f16": 2e-3}  # of the result, with its activation


def _sigmoid(z: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -z)))


_ACTIVATIONS: dict[str | None, Callable[[Floats], Floats]] = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z / 2 * np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)),
    "gelu_tanh": lambda z: z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
    "silu": lambda z: z * _sigmoid(z),
    "sigmoid": _sigmoid,
}


def product_fault(engine: Engine, plan: Plan, precision: Precision) -> str | None:
    """What is wrong with a small plan's result, if anything."""
    problem, w, rng = plan.problem, plan.problem.w, np.random.default_rng(0)
    memory, values = {"scratch": upload_nan(engine, plan.scratch_bytes)}, {}
    for name in problem.strided_operands:
        if name != "y":
            view, dtype = view_of(problem, name), DTYPES[problem.placement(name).dtype]
            flat = rng.standard_normal(view.reach().stop, np.float32).astype(dtype)
            memory["w0" if name == "w" else name] = engine.upload(flat.view(np.uint8))
            values[name] = view.over(flat.astype(np.float64))
    if isinstance(w, Stored):
        memory["w0"], values["w"] = _random_weight(engine, w, rng)
    elif w.patches:
        values["w"] = _patch_matrix(values["w"], w.patches, w.n)

    y = view_of(problem, "y")
    found = run_into(engine, plan.dispatches, memory, "y", y.reach().stop, problem.y.dtype)
    expected = _expected(problem, values)
    x_norms, w_norms = (np.linalg.norm(values[name], axis=-1) for name in ("x", "w"))
    usual = x_norms[..., None] * w_norms[..., None, :] / math.sqrt(max(w.k, 1))
    rounding = _ROUNDING[problem.y.dtype] * (abs(expected) + 1)
    allowed = _WORST_ELEMENT * ERROR_BOUNDS[precision] * usual + rounding
    return difference(y.over(found), expected, allowed)


def upload_nan(engine: Engine, nbytes: int) -> Allocation:
    return engine.upload(np.full(nbytes, 0xFF, np.uint8))  # NaN in f32 and in f16


def run_into(
    engine: Engine,
    dispatches: Iterable[Dispatch],
    memory: Mapping[str, Allocation],
    name: str,
    count: int,
    dtype: str = "f32",
) -> Floats:
    """Run now, even inside a recording, and read the operand `name`, which starts as NaN."""
    found = np.empty(count, DTYPES[dtype])
    with engine:
        result = upload_nan(engine, found.nbytes)
        engine.backend.run(engine.bind(dispatches, {**memory, name: result}))
        engine.backend.read(result.buffer, 0, found.view(np.uint8))
    return found


def difference(found: Floats, expected: Floats, allowed: Floats | float) -> str | None:
    with np.errstate(all="ignore"):
        wrong = ~(abs(found - expected) <= allowed)
    if not wrong.any():
        return None
    return (
        f"{wrong.sum():,} of {wrong.size:,} results were wrong, such as {found[wrong][0]:.4g} "
        f"for {expected[wrong][0]:.4g}"
    )


def _random_weight(
    engine: Engine, w: Stored, rng: np.random.Generator
) -> tuple[Allocation, Floats]:
    import gguf  # slow to import

    raw = FORMATS[w.format].random_rows(rng, w.n, w.k)
    values = gguf.dequantize(raw, gguf.GGMLQuantizationType[w.format]).astype(np.float64)
    return upload_slab(engine, find_packing(FORMATS[w.format], w.layout), raw, w.k), values


def _patch_matrix(image: Floats, patches: Patches, pixels: int) -> Floats:
    """From [..., channels, height, width] to [..., pixels, K]."""
    taps = patches.taps
    outs = np.divmod(np.arange(pixels)[:, None], patches.out_width)
    offsets = np.divmod(np.arange(taps.area), taps.size[1])
    down, across = (
        outs[axis] * taps.stride[axis] + offsets[axis] * taps.dilation[axis] - pad
        for axis, pad in enumerate((patches.top, taps.left))
    )
    inside = (down >= 0) & (down < patches.height) & (across >= 0) & (across < patches.width)
    gathered: Floats = image[..., down * inside, across * inside] * inside
    return gathered.swapaxes(-3, -2).reshape(*image.shape[:-3], pixels, -1)


def _expected(problem: Matmul, values: Mapping[str, Floats]) -> Floats:
    sums = values["x"] @ values["w"].swapaxes(-1, -2) + values.get("bias", 0.0)
    activate, residual = _ACTIVATIONS[problem.activation], values.get("residual", 0.0)
    return activate(sums + residual) if problem.residual_first else activate(sums) + residual
