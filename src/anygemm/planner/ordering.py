"""Dispatches for sorting, scattering and suppression."""

from collections.abc import Iterator

from anygemm.core.caps import Caps
from anygemm.core.op import TensorSpec
from anygemm.core.ops.ordering import Merge, Scatter, Suppress
from anygemm.core.plan import Dispatch
from anygemm.core.views import View
from anygemm.kernels.elementwise.access import Access
from anygemm.kernels.ordering.merge import MergeKernel
from anygemm.kernels.ordering.scatter import ScatterKernel
from anygemm.kernels.ordering.suppress import SuppressKernel
from anygemm.planner.elementwise import bits_of, cut, dispatch, element_type, halves_of


def plan_merge(op: Merge, caps: Caps) -> Iterator[Dispatch]:
    shader = MergeKernel(_access(op.xs[0]), op.run == 1, op.descending, halves_of(caps))
    params = {"run": op.run, "bits": op.run.bit_length()}
    for _, piece in cut((op.y, *op.xs), op.y.view.shape[:1], caps):
        yield dispatch(shader, piece, piece[0].view.shape, params, caps)


def plan_scatter(op: Scatter, caps: Caps) -> Iterator[Dispatch]:
    table, indices, updates = op.xs
    (count,), (x1_pitch,), _ = indices.view
    x2_pitch, step = updates.view.strides
    shape = (*op.y.view.shape, count)  # every element may need any of the updates
    indices = indices._replace(view=View(shape, (0, 0, x1_pitch), indices.view.offset))
    updates = updates._replace(view=View(shape, (0, step, x2_pitch), updates.view.offset))
    accesses = _access(table), _access(updates), _access(op.y)
    shader = ScatterKernel(*accesses, op.function, halves_of(caps))
    params = {"updates": count, "bits": count.bit_length()}
    params |= {"x1_pitch": x1_pitch, "x2_pitch": x2_pitch}
    for (rows, _), piece in cut((op.y, table, indices, updates), shape[:2], caps):
        yield dispatch(shader, piece, piece[0].view.shape, {**params, "first": rows.start}, caps)


def plan_suppress(op: Suppress, caps: Caps) -> Iterator[Dispatch]:
    (boxes, counts), (rows, length) = op.xs, op.y.view.shape
    shader = SuppressKernel(_access(boxes), halves_of(caps))
    counts = counts._replace(view=counts.view.indexed((..., None)))
    params = {"length": length, "most": op.most, "limit": bits_of(op.limit)}
    params["pitch"] = boxes.view.strides[2]
    for (some,), piece in cut((op.y, boxes, counts), (rows,), caps):
        yield dispatch(shader, piece, (len(some),), params, caps, per_workgroup=1)


def _access(operand: TensorSpec) -> Access:
    return Access(element_type(operand.dtype))
