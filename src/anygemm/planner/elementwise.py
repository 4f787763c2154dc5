"""Dispatches for the kernels of a graph that are not products.

The operands of one dispatch share their axes. Those are merged where they can be, and cut where
they pass a limit. The result is "y", and the others are "x0" and on.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from anygemm.core.bfloat16 import is_bfloat16
from anygemm.core.caps import MAX_PARAMS, Caps
from anygemm.core.op import BOOL, F16, F32, I8, I32, U8, DType, Shape, TensorSpec
from anygemm.core.ops.elementwise import (
    ELEMENT_WORK,
    REDUCTIONS,
    SCANS,
    Elementwise,
    Gather,
    Pool,
    Rowwise,
)
from anygemm.core.plan import Dispatch, Extent, Shader
from anygemm.core.terms import Read
from anygemm.core.views import View
from anygemm.kernels.elementwise.access import (
    INVOCATIONS,
    Access,
    ElementType,
    Halves,
)
from anygemm.kernels.elementwise.elementwise import ElementwiseKernel
from anygemm.kernels.elementwise.gather import GatherKernel
from anygemm.kernels.elementwise.pool import PoolKernel
from anygemm.kernels.rowwise.rows import RowsKernel
from anygemm.planner.cutting import binding_room, boxes, fitting_box, merged, window
from anygemm.planner.devices import submission_work

_SPARE_PARAMS = 3  # for a kernel's own use, beside sizes, offsets and strides
_MOST_OPERANDS = 6  # leaves parameters for three axes
_TOO_WIDE = (
    "A row, image or table that must be bound whole",
    "Use a smaller one, or another device.",
)
_USUAL_TURNS, _MOST_TURNS = 4, 16  # loads of a row that an invocation holds in registers
_ELEMENT_TYPES: dict[DType, ElementType] = {
    F32: "f32",
    F16: "f16",
    I32: "i32",
    I8: "i8",
    U8: "u8",
    BOOL: "bool",
}


def element_type(dtype: DType) -> ElementType:
    return "bf16" if is_bfloat16(dtype) else _ELEMENT_TYPES[dtype]


def most_inputs(caps: Caps) -> int:
    """How many operands one kernel may read."""
    return min(caps.max_bindings, _MOST_OPERANDS) - 1


def plan_elementwise(op: Elementwise, caps: Caps) -> Iterator[Dispatch]:
    specs = op.y, *op.xs
    for piece in _pieces(specs, merged([it.view for it in specs], reorder=True), 0, caps):
        sizes, width = piece[0].view.shape, 4 if _is_wide(piece[0]) else 1
        output, *inputs = (_access(operand, width) for operand in piece)
        shader = ElementwiseKernel(
            op.term, tuple(inputs), output, len(sizes), width, halves_of(caps)
        )
        yield dispatch(shader, piece, (*sizes[:-1], sizes[-1] // width), {}, caps)


def copy_to_scratch(source: Extent, offset: int, caps: Caps) -> Iterator[Dispatch]:
    """For an operand that a device has no binding for."""
    y, x = (
        TensorSpec(View((source.size // 4,), (1,), at // 4), I32) for at in (offset, source.offset)
    )
    operands = {"y": "scratch", "x0": source.operand}
    for it in plan_elementwise(Elementwise(y, (x,), Read(0)), caps):
        buffers = {name: at._replace(operand=operands[name]) for name, at in it.buffers.items()}
        yield replace(it, buffers=buffers)


def plan_rows(op: Rowwise, caps: Caps) -> Iterator[Dispatch]:
    kind, terms, specs = op.kind, (op.before, op.after), (op.y, *op.xs)
    for piece in _pieces(specs, merged([it.view for it in specs], kept=1), 1, caps):
        *rows, length = sizes = piece[0].view.shape
        width = 4 if any(map(_is_wide, piece[1:] if kind in REDUCTIONS else piece[:1])) else 1
        width = 1 if kind in SCANS else width
        team = min(1 << (-(-length // (width * _USUAL_TURNS)) - 1).bit_length(), INVOCATIONS)
        if length <= _MOST_TURNS and all(it.view.strides[-1] != 1 for it in piece[1:]):
            team = 1  # neighbours in memory are then in neighbouring rows
        turns = -(-length // (width * team))
        output, *inputs = (_access(operand, width) for operand in piece)
        held = turns if turns <= _MOST_TURNS and kind not in (*REDUCTIONS, *SCANS) else None
        shader = RowsKernel(
            kind, *terms, tuple(inputs), output, len(sizes), width, team, held, halves_of(caps)
        )
        params = {"length": length, "epsilon": bits_of(op.epsilon)}
        yield dispatch(shader, piece, rows, params, caps, INVOCATIONS // team)


def plan_gather(op: Gather, caps: Caps) -> Iterator[Dispatch]:
    """A table that passes a binding is taken in parts, each of which fills its share of y."""
    (*_, entries), (*steps, pitch), offset = op.xs[0].view
    y, first, ids = merged([op.y.view, View(op.y.view.shape, tuple(steps), offset), op.xs[1].view])
    room, stride = binding_room(caps) // op.xs[0].dtype.itemsize, max(abs(pitch), 1)
    each = max(entries if entries * stride <= room else room // stride, 1)
    for start in range(0, entries, each):
        held = min(each, entries - start)
        table = View((*first.shape, held), (*first.strides, pitch), offset + start * pitch)
        params = {"entries": entries, "pitch": pitch, "first": start, "held": held}
        for piece in _pieces((op.y, *op.xs), (y, table, ids), 0, caps):
            wide = _is_wide(piece[0]) and not piece[2].view.strides[-1] and not pitch % 4
            sizes, width = piece[0].view.shape, 4 if wide else 1
            entry = piece[1]._replace(view=piece[1].view.indexed((..., 0)))
            output, *inputs = (_access(operand, width) for operand in (piece[0], entry, piece[2]))
            shader = GatherKernel(inputs[0], inputs[1], output, len(sizes), width, halves_of(caps))
            yield dispatch(shader, piece, (*sizes[:-1], sizes[-1] // width), params, caps)


def plan_pool(op: Pool, caps: Caps) -> Iterator[Dispatch]:
    y, x = op.y, op.xs[0]
    accesses = Access(element_type(x.dtype)), Access(element_type(y.dtype))
    shader = PoolKernel(op.averages, op.counts_padding, op.slides, *accesses, halves_of(caps))
    params = {"x_size0": x.view.shape[2], "x_size1": x.view.shape[3]}
    each = prod(slide.taps for slide in op.slides) * ELEMENT_WORK
    most = max(submission_work(caps) // (each * INVOCATIONS), 1) * INVOCATIONS
    for piece in _pieces((y, x), (y.view, x.view), 2, caps):
        sizes = piece[0].view.shape
        params |= {f"size{axis}": size for axis, size in enumerate(sizes)}
        for first in range(0, prod(sizes), most):
            count = min(most, prod(sizes) - first)
            yield dispatch(shader, piece, (count,), {**params, "first": first}, caps)


def bits_of(number: float) -> int:
    """An f32 as a parameter."""
    return int.from_bytes(struct.pack(">f", number))


def halves_of(caps: Caps) -> Halves:
    return Halves(caps.f16, caps.f16_subnormals)


def _is_wide(operand: TensorSpec) -> bool:
    shape, (*outer, last), offset = operand.view
    return last == 1 and not any(number % 4 for number in (shape[-1], offset, *outer))


def _access(operand: TensorSpec, width: int) -> Access:
    dtype = element_type(operand.dtype)
    if width == 4 and _is_wide(operand):
        return Access(dtype, "wide")
    return Access(dtype, "strided" if operand.view.strides[-1] else "still")


def _named(operands: Sequence[TensorSpec]) -> dict[str, TensorSpec]:
    return {f"x{number - 1}" if number else "y": it for number, it in enumerate(operands)}


def _pieces(
    specs: Sequence[TensorSpec], views: Sequence[View], whole: int, caps: Caps
) -> Iterator[list[TensorSpec]]:
    """Parts of the operands, seen through `views`, that each fit one dispatch.

    The last `whole` axes are never cut. The host loops over the first if there are too many.
    """
    shape, count = views[0].shape, len(views) + 1
    looped = max(len(shape) - (MAX_PARAMS - _SPARE_PARAMS - count) // count, 0)
    operands = [TensorSpec(view, it.dtype) for view, it in zip(views, specs, strict=True)]
    for _, parts in cut(operands, shape[: len(shape) - whole], caps, looped):
        yield [
            TensorSpec(View(sizes[looped:], strides[looped:], offset), dtype)
            for (sizes, strides, offset), dtype in parts
        ]


def cut(
    operands: Sequence[TensorSpec], shape: Shape, caps: Caps, looped: int = 0
) -> Iterator[tuple[tuple[range, ...], list[TensorSpec]]]:
    """Boxes of the operands' first axes that fit a binding, and the operands' parts in each."""
    box = fitting_box((1,) * looped + shape[looped:], _named(operands), caps, *_TOO_WIDE)
    for indices in boxes(shape, box):
        yield indices, [it._replace(view=it.view.part(indices)) for it in operands]


def dispatch(
    shader: Shader,
    operands: Sequence[TensorSpec],
    counts: Sequence[int],
    own: Mapping[str, int],
    caps: Caps,
    per_workgroup: int = INVOCATIONS,
) -> Dispatch:
    """`counts` are the sizes of the axes over which the kernel spreads its work."""
    workgroups = -(-prod(counts) // per_workgroup)
    height = -(-workgroups // caps.max_grid)
    width = -(-workgroups // height)
    params = {"count": prod(counts), "grid_width": width}
    params |= {f"size{axis}": size for axis, size in enumerate(counts)}
    buffers, last = {}, len(operands[0].view.shape) - 1
    for name, operand in _named(operands).items():
        buffers[name], placed = window(name, operand, caps, axes=())
        strides = operand.view.strides
        params |= {f"{name}_stride{axis}": it for axis, it in enumerate(strides[:last])}
        params |= {**placed, f"{name}_step": strides[last]}
    return Dispatch(shader, buffers, {**params, **own}, (width, height, 1))
