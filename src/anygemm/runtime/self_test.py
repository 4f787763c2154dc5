"""One small op on random operands, compared with its reference in every element."""

from typing import Any

import numpy as np

from anygemm.core.bfloat16 import is_bfloat16, is_float
from anygemm.core.op import F16, Array, Op, Precision, Rng, Stored, TensorSpec
from anygemm.core.plan import Plan
from anygemm.formats import FORMATS
from anygemm.layouts import find_packing
from anygemm.runtime.binder import Binder
from anygemm.runtime.pool import Allocation
from anygemm.runtime.slabs import upload_slab

_DISTINCT_VALUES = 1_000_003  # repeating is cheaper than drawing, and no tile divides a prime


def fault(binder: Binder, plan: Plan[Any], precision: Precision | None) -> str | None:
    """What is wrong with a small plan's results, if anything. It runs even inside a recording.

    With no `precision`, the only fault is an output that should have changed and has not.
    """
    op: Op = plan.problem
    rng, arrays, before = np.random.default_rng(0), {}, dict[str, Array]()
    memory, example = {"scratch": upload_nan(binder, plan.scratch_bytes)}, op.example(rng)
    for name, spec in op.inputs.items():
        if isinstance(spec, Stored):
            banks, arrays[name] = _random_weight(binder, spec, rng)
            memory |= {f"{name}{number}": bank for number, bank in enumerate(banks)}
        else:
            flat = random_buffer(spec, example.get(name), rng)
            before[name] = flat.view(np.uint8)
            memory[name] = binder.upload(before[name])
            arrays[name] = spec.view.over(flat.astype(float) if is_float(spec.dtype) else flat)
    for name, (view, dtype) in op.outputs.items():
        if name not in memory:
            memory[name] = upload_nan(binder, view.reach().stop * dtype.itemsize)

    found = {name: np.empty(view.reach().stop, it) for name, (view, it) in op.outputs.items()}
    with binder:
        binder.backend.run(binder.bind(plan.dispatches, memory))
        for name, flat in found.items():
            binder.backend.read(memory[name].buffer, 0, flat.view(np.uint8))
    if not precision and any(
        (it.view(np.uint8) != before.get(name, 0xFF)).any() for name, it in found.items()
    ):
        return None
    with np.errstate(all="ignore"):
        tolerance = op.tolerance(arrays, precision or "f32")
        for name, expected in op.reference(arrays).items():
            own = op.outputs[name].view.over(found[name])
            if why := mismatch(own, expected, tolerance_of(name, tolerance)):
                return why if precision else "it wrote nothing"
    return None


def tolerance_of(output: str, tolerance: Array | float) -> Array | float:
    return tolerance if output == "y" or not np.ndim(tolerance) else 0.0


def upload_nan(binder: Binder, nbytes: int) -> Allocation:
    return binder.upload(np.full(nbytes, 0xFF, np.uint8))  # NaN in f32 and in f16


def mismatch(found: Array, expected: Array, tolerance: Array | float) -> str | None:
    """Where the reference is not finite, the example lay outside a function's domain."""
    with np.errstate(all="ignore"):
        last_place = 2e-3 if found.dtype == F16 else 8e-3 if is_bfloat16(found.dtype) else 1e-5
        rounding = last_place * (abs(expected * 1.0) + 1)
        found, expected = found * 1.0, expected * 1.0
        wrong = ~(abs(found - expected) <= tolerance + rounding) & np.isfinite(expected)
    if not wrong.any():
        return None
    return (
        f"{wrong.sum():,} of {wrong.size:,} results were wrong, such as {found[wrong][0]:.4g} "
        f"for {expected[wrong][0]:.4g}"
    )


def random_buffer(spec: TensorSpec, values: Array | None, rng: Rng) -> Array:
    """A whole buffer: Gaussian floats or small integers, with any `values` in the spec's places."""
    view, dtype = spec
    count = min(view.reach().stop, _DISTINCT_VALUES)
    drawn = rng.standard_normal(count, np.float32) if is_float(dtype) else rng.integers(0, 9, count)
    flat = np.resize(drawn.astype(dtype), view.reach().stop)
    if values is not None:
        view.over(flat)[...] = values
    return flat


def decoded(raw: Array, format: str) -> Array:
    return FORMATS[format].values(raw).astype(np.float64)


def _random_weight(binder: Binder, w: Stored, rng: Rng) -> tuple[list[Allocation], Array]:
    raw = FORMATS[w.format].random_rows(rng, w.n * (sum(w.banks) or 1), w.k)
    raw = raw.reshape(sum(w.banks), w.n, -1) if w.banks else raw
    packing = find_packing(FORMATS[w.format], w.layout)
    banks = np.split(raw, np.cumsum(w.banks[:-1], dtype=int))
    return [upload_slab(binder, packing, bank, w.k) for bank in banks], decoded(raw, w.format)
