"""Dispatches for the kernels of a graph that are not products.

The operands of one dispatch share their axes. Those are merged where they can be, and cut where
they pass a limit. The result is "y", and the others are "x0" and on.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from anygemm.core.caps import MAX_PARAMS, Caps
from anygemm.core.errors import SizeError
from anygemm.core.op import BOOL, F16, F32, I32, DType, Shape
from anygemm.core.ops.elementwise import (
    ELEMENT_WORK,
    REDUCTIONS,
    Elementwise,
    Gather,
    Pool,
    Rowwise,
    StridedOp,
)
from anygemm.core.plan import Dispatch, Extent, Shader
from anygemm.kernels.elementwise.access import (
    ELEMENT_BYTES,
    INVOCATIONS,
    Access,
    ElementType,
    Halves,
)
from anygemm.kernels.elementwise.elementwise import ElementwiseKernel
from anygemm.kernels.elementwise.gather import GatherKernel
from anygemm.kernels.elementwise.pool import PoolKernel
from anygemm.kernels.rowwise.rows import RowsKernel
from anygemm.planner.cutting import binding_room
from anygemm.planner.devices import submission_work

_SPARE_PARAMS = 3  # for a kernel's own use, beside sizes, offsets and strides
_MOST_OPERANDS = 6  # leaves parameters for three axes
_USUAL_TURNS, _MOST_TURNS = 4, 16  # loads of a row that an invocation holds in registers
_ELEMENT_TYPES: dict[DType, ElementType] = {F32: "f32", F16: "f16", I32: "i32", BOOL: "bool"}


class Operand(NamedTuple):
    """In elements."""

    dtype: ElementType
    strides: tuple[int, ...]
    offset: int
    beyond: tuple[int, int] = (0, 0)
    """How much further down and up the kernel reads than the shared axes say."""


def most_inputs(caps: Caps) -> int:
    """How many operands one kernel may read."""
    return min(caps.max_bindings, _MOST_OPERANDS) - 1


def _operands(op: StridedOp) -> list[Operand]:
    specs = op.y, *op.xs
    return [Operand(_ELEMENT_TYPES[dtype], view.strides, view.offset) for view, dtype in specs]


def plan_elementwise(op: Elementwise, caps: Caps) -> Iterator[Dispatch]:
    shape, operands = op.y.view.shape, _operands(op)
    for sizes, piece in _pieces(*_merged(*_in_order_of_y(shape, operands)), 0, caps):
        width = 4 if _is_wide(sizes, piece[0]) else 1
        output, *inputs = (_access(sizes, operand, width) for operand in piece)
        shader = ElementwiseKernel(op.term, tuple(inputs), output, len(sizes), width, _halves(caps))
        yield _dispatch(shader, sizes, piece, (*sizes[:-1], sizes[-1] // width), {}, caps)


def plan_rows(op: Rowwise, caps: Caps) -> Iterator[Dispatch]:
    kind, terms, shape, operands = op.kind, (op.before, op.after), op.y.view.shape, _operands(op)
    for sizes, piece in _pieces(*_merged(shape, operands, kept=1), 1, caps):
        length = sizes[-1]
        leading = piece[1:] if kind in REDUCTIONS else piece[:1]
        width = 4 if any(_is_wide(sizes, operand) for operand in leading) else 1
        team = min(1 << (-(-length // (width * _USUAL_TURNS)) - 1).bit_length(), INVOCATIONS)
        if length <= _MOST_TURNS and all(it.strides[-1] != 1 for it in piece[1:]):
            team = 1  # neighbours in memory are then in neighbouring rows
        turns = -(-length // (width * team))
        output, *inputs = (_access(sizes, operand, width) for operand in piece)
        held = turns if turns <= _MOST_TURNS and kind not in REDUCTIONS else None
        shader = RowsKernel(
            kind, *terms, tuple(inputs), output, len(sizes), width, team, held, _halves(caps)
        )
        params = {"length": length, "epsilon": int.from_bytes(struct.pack(">f", op.epsilon))}
        yield _dispatch(shader, sizes, piece, sizes[:-1], params, caps, INVOCATIONS // team)


def plan_gather(op: Gather, caps: Caps) -> Iterator[Dispatch]:
    shape, (y, table, indices) = op.y.view.shape, _operands(op)
    entries, pitch = op.xs[0].view.shape[-1], table.strides[-1]
    table = table._replace(strides=table.strides[:-1], beyond=_span((entries,), (pitch,)))
    for sizes, piece in _pieces(*_merged(shape, (y, table, indices)), 0, caps):
        wide = _is_wide(sizes, piece[0]) and not piece[2].strides[-1] and not pitch % 4
        width = 4 if wide else 1
        output, *inputs = (_access(sizes, operand, width) for operand in piece)
        shader = GatherKernel(inputs[0], inputs[1], output, len(sizes), width, _halves(caps))
        counts, params = (*sizes[:-1], sizes[-1] // width), {"entries": entries, "pitch": pitch}
        yield _dispatch(shader, sizes, piece, counts, params, caps)


def plan_pool(op: Pool, caps: Caps) -> Iterator[Dispatch]:
    slides, image, shape, (y, x) = (
        op.slides,
        op.xs[0].view.shape[2:],
        op.y.view.shape,
        _operands(op),
    )
    planes = x._replace(strides=(*x.strides[:2], 0, 0), beyond=_span(image, x.strides[2:]))
    shader = PoolKernel(
        op.averages, op.counts_padding, slides, Access(x.dtype), Access(y.dtype), _halves(caps)
    )
    params = {"x_size0": image[0], "x_size1": image[1]}
    params |= {"x0_stride2": x.strides[2], "x0_step": x.strides[3]}
    each = prod(slide.taps for slide in slides) * ELEMENT_WORK
    most = max(submission_work(caps) // (each * INVOCATIONS), 1) * INVOCATIONS
    for sizes, piece in _pieces(shape, (y, planes), 2, caps):
        params |= {f"size{axis}": size for axis, size in enumerate(sizes)}
        for first in range(0, prod(sizes), most):
            count = min(most, prod(sizes) - first)
            yield _dispatch(shader, sizes, piece, (count,), {**params, "first": first}, caps)


def _halves(caps: Caps) -> Halves:
    return Halves(caps.f16, caps.f16_subnormals)


def _is_wide(shape: Shape, operand: Operand) -> bool:
    *outer, last = operand.strides
    return last == 1 and not any(number % 4 for number in (shape[-1], operand.offset, *outer))


def _access(shape: Shape, operand: Operand, width: int) -> Access:
    if width == 4 and _is_wide(shape, operand):
        return Access(operand.dtype, "wide")
    return Access(operand.dtype, "strided" if operand.strides[-1] else "still")


def _on_axes(operands: Sequence[Operand], axes: Sequence[int]) -> list[Operand]:
    return [it._replace(strides=tuple(it.strides[axis] for axis in axes)) for it in operands]


def _in_order_of_y(shape: Shape, operands: Sequence[Operand]) -> tuple[Shape, list[Operand]]:
    axes = sorted(range(len(shape)), key=lambda axis: -abs(operands[0].strides[axis]))
    return tuple(shape[axis] for axis in axes), _on_axes(operands, axes)


def _merged(
    shape: Shape, operands: Sequence[Operand], kept: int = 0
) -> tuple[Shape, Sequence[Operand]]:
    """As few axes as will do, and at least one, before the last `kept`."""
    sizes: list[int] = []
    axes: list[int] = []
    for axis, size in enumerate(shape[: len(shape) - kept]):
        if size == 1:
            continue
        if axes and all(it.strides[axes[-1]] == it.strides[axis] * size for it in operands):
            sizes[-1], axes[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            axes.append(axis)
    last = range(len(shape) - kept, len(shape))
    merged = _on_axes(operands, [*axes, *last])
    if not sizes:
        sizes, merged = [1], [it._replace(strides=(0, *it.strides)) for it in merged]
    return (*sizes, *(shape[axis] for axis in last)), merged


def _span(shape: Shape, strides: Sequence[int]) -> tuple[int, int]:
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)


def _bytes(shape: Shape, operand: Operand) -> range:
    (low, high), item = _span(shape, operand.strides), ELEMENT_BYTES[operand.dtype]
    first, last = low + operand.beyond[0], high + operand.beyond[1]
    return range((operand.offset + first) * item, (operand.offset + last + 1) * item)


def _pieces(
    shape: Shape, operands: Sequence[Operand], whole: int, caps: Caps
) -> Iterator[tuple[Shape, Sequence[Operand]]]:
    """Parts that each fit one dispatch. The last `whole` axes are never cut."""
    params = _SPARE_PARAMS + 1 + len(shape) + len(operands) * (len(shape) + 1)
    widest = max(len(_bytes(shape, operand)) for operand in operands)
    if params <= MAX_PARAMS and widest <= binding_room(caps):
        yield shape, operands
        return
    if params > MAX_PARAMS and shape[0] == 1:
        yield from _pieces(shape[1:], _on_axes(operands, range(1, len(shape))), whole, caps)
        return
    axis = next((axis for axis in range(len(shape) - whole) if shape[axis] > 1), None)
    fixed = max((it.beyond[1] - it.beyond[0]) * ELEMENT_BYTES[it.dtype] for it in operands)
    if axis is None or fixed >= binding_room(caps):
        raise SizeError(
            f"A row, image or table of {fixed or widest:,} bytes must be bound whole, and "
            f"{caps.name} binds at most {caps.max_binding_bytes:,}. Use a smaller one, or another "
            "device."
        )
    half = shape[axis] // 8 * 4 or shape[axis] // 2  # in fours, which keeps accesses wide
    for start, size in ((0, half), (half, shape[axis] - half)):
        moved = [it._replace(offset=it.offset + start * it.strides[axis]) for it in operands]
        yield from _pieces((*shape[:axis], size, *shape[axis + 1 :]), moved, whole, caps)


def _dispatch(
    shader: Shader,
    shape: Shape,
    operands: Sequence[Operand],
    counts: Shape,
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
    buffers, alignment = {}, max(caps.binding_alignment, 16)
    for number, operand in enumerate(operands):
        name, used = f"x{number - 1}" if number else "y", _bytes(shape, operand)
        start = used.start // alignment * alignment
        buffers[name] = Extent(name, start, -(-used.stop // 16) * 16 - start)
        params[f"{name}_offset"] = operand.offset - start // ELEMENT_BYTES[operand.dtype]
        params |= {f"{name}_stride{axis}": it for axis, it in enumerate(operand.strides[:-1])}
        params[f"{name}_step"] = operand.strides[-1]
    return Dispatch(shader, buffers, {**params, **own}, (width, height, 1))
