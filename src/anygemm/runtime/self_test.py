"""One small op on random operands, compared with its reference in every element."""

from typing import Any

import numpy as np

from anygemm.core.op import F16, Array, Op, Precision, Stored, TensorSpec
from anygemm.core.plan import Plan
from anygemm.formats import FORMATS
from anygemm.layouts import find_packing
from anygemm.runtime.binder import Binder
from anygemm.runtime.pool import Allocation
from anygemm.runtime.slabs import upload_slab


def fault(binder: Binder, plan: Plan[Any], precision: Precision) -> str | None:
    """What is wrong with a small plan's results, if anything. It runs even inside a recording."""
    op: Op = plan.problem
    rng, arrays = np.random.default_rng(0), {}
    memory, example = {"scratch": upload_nan(binder, plan.scratch_bytes)}, op.example(rng)
    for name, spec in op.inputs.items():
        if isinstance(spec, Stored):
            memory[f"{name}0"], arrays[name] = _random_weight(binder, spec, rng)
        else:
            memory[name], arrays[name] = _random_tensor(binder, spec, example.get(name), rng)
    for name, (view, dtype) in op.outputs.items():
        if name not in memory:
            memory[name] = upload_nan(binder, view.reach().stop * dtype.itemsize)

    with binder:
        binder.backend.run(binder.bind(plan.dispatches, memory))
    with np.errstate(all="ignore"):
        tolerance = op.tolerance(arrays, precision)
        for name, expected in op.reference(arrays).items():
            view, dtype = op.outputs[name]
            found = np.empty(view.reach().stop, dtype)
            with binder:
                binder.backend.read(memory[name].buffer, 0, found.view(np.uint8))
            rounding = (2e-3 if dtype == F16 else 1e-5) * (abs(expected * 1.0) + 1)
            if why := difference(view.over(found) * 1.0, expected * 1.0, tolerance + rounding):
                return why
    return None


def upload_nan(binder: Binder, nbytes: int) -> Allocation:
    return binder.upload(np.full(nbytes, 0xFF, np.uint8))  # NaN in f32 and in f16


def difference(found: Array, expected: Array, allowed: Array | float) -> str | None:
    """Where the reference is not finite, the example lay outside a function's domain."""
    with np.errstate(all="ignore"):
        wrong = ~(abs(found - expected) <= allowed) & np.isfinite(expected)
    if not wrong.any():
        return None
    return (
        f"{wrong.sum():,} of {wrong.size:,} results were wrong, such as {found[wrong][0]:.4g} "
        f"for {expected[wrong][0]:.4g}"
    )


def _random_tensor(
    binder: Binder, spec: TensorSpec, values: Array | None, rng: np.random.Generator
) -> tuple[Allocation, Array]:
    view, dtype = spec
    count = view.reach().stop
    is_float = dtype.kind == "f"
    drawn = rng.standard_normal(count, np.float32) if is_float else rng.integers(0, 9, count)
    flat = drawn.astype(dtype)
    if values is not None:
        view.over(flat)[...] = values
    return binder.upload(flat.view(np.uint8)), view.over(flat.astype(float) if is_float else flat)


def _random_weight(binder: Binder, w: Stored, rng: np.random.Generator) -> tuple[Allocation, Array]:
    import gguf  # slow to import

    raw = FORMATS[w.format].random_rows(rng, w.n, w.k)
    values = gguf.dequantize(raw, gguf.GGMLQuantizationType[w.format]).astype(np.float64)
    return upload_slab(binder, find_packing(FORMATS[w.format], w.layout), raw, w.k), values
