"""Merging the axes that operands share, and cutting work into boxes that each fit a binding."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.op import Shape, TensorSpec
from anygemm.core.plan import Extent
from anygemm.core.views import View

MOST_SCRATCH_BYTES = 256 << 20  # for prepared activations, and again for partial results
_GRAIN = 8  # a box that is a multiple of this keeps the next one's loads aligned


def merged(views: Sequence[View], kept: int = 0, reorder: bool = False) -> list[View]:
    """Views of one shape, on as few axes as will do, and at least one before the last `kept`.

    With `reorder`, those axes first take the order in which the first view lies in memory.
    """
    shape, free = views[0].shape, len(views[0].shape) - kept
    steps = list(zip(*(view.strides for view in views), strict=True))
    order = [axis for axis in range(free) if shape[axis] != 1]
    axes: list[tuple[int, tuple[int, ...]]] = []
    for axis in sorted(order, key=lambda axis: -abs(steps[axis][0])) if reorder else order:
        size = shape[axis]
        if axes and axes[-1][1] == tuple(size * step for step in steps[axis]):
            size *= axes.pop()[0]
        axes.append((size, steps[axis]))
    axes = [*(axes or [(1, (0,) * len(views))]), *zip(shape[free:], steps[free:], strict=True)]
    sizes, strides = zip(*axes, strict=True)
    own = zip(views, zip(*strides, strict=True), strict=True)
    return [View(sizes, strides, view.offset) for view, strides in own]


@lru_cache(maxsize=2048)
def single_stride(view: View, first: int) -> int | None:
    """The one stride that steps through all axes from `first` on, if there is one."""
    ((shape, strides, _),) = merged([View(view.shape[first:], view.strides[first:])])
    return None if len(shape) > 1 else 1 if shape == (1,) else strides[0]


def is_contiguous(view: View) -> bool:
    return 0 in view.shape or single_stride(view, 0) == 1


@lru_cache(maxsize=2048)  # a model's layers repeat their shapes
def reshaped(view: View, shape: Shape) -> View | None:
    """The same elements in the same order under another shape, if strides can say that."""
    if 0 in shape:
        return View.contiguous(shape)
    old = list(zip(*merged([view])[0][:2], strict=True))
    strides, left, step = [], 1, 1  # `left` elements, `step` apart, are yet to be shared out
    for size in reversed(shape):
        if left == 1 < size:
            left, step = old.pop()
        if left % size:
            return None
        strides.append(step)
        left, step = left // size, step * size
    return View(shape, tuple(reversed(strides)), view.offset)


def binding_room(caps: Caps) -> int:
    """The bytes that one binding covers wherever they start."""
    return caps.max_binding_bytes - max(caps.binding_alignment, 16) - 16


def halved(size: int) -> int:
    half = -(-size // 2)
    return -(-half // _GRAIN) * _GRAIN if half >= _GRAIN else half


def fitting_box(
    wanted: Shape,
    operands: Mapping[str, TensorSpec],
    caps: Caps,
    whole: str = "One row of {name}",
    remedy: str = "Use a tensor whose last axis is contiguous.",
) -> Shape:
    """A box no larger than `wanted` over which each operand fits one binding, wherever it starts.

    The operands' first axes are the box's. Any others are bound whole, and `whole` names them.
    """
    box, room = [max(size, 1) for size in wanted], binding_room(caps)
    for name, ((shape, strides, _), dtype) in operands.items():
        while True:
            own = zip((*box, *shape[len(box) :]), strides, strict=True)
            reaches = [max(size - 1, 0) * abs(stride) for size, stride in own]
            if (sum(reaches) + 1) * dtype.itemsize <= room:
                break
            if (least := (sum(reaches[len(box) :]) + 1) * dtype.itemsize) > room:
                raise SizeError(
                    f"{whole.format(name=name)} stretches over {least:,} bytes, and {caps.name} "
                    f"binds at most {caps.max_binding_bytes:,} at once. {remedy}"
                )
            longest = max(range(len(box)), key=reaches.__getitem__)
            box[longest] = halved(box[longest])
    return tuple(box)


def boxes(shape: Shape, box: Shape) -> Iterator[tuple[range, ...]]:
    """The indices of every box that tiles `shape`."""
    own = zip(shape, box, strict=True)
    return product(*([range(at, min(at + by, n)) for at in range(0, n, by)] for n, by in own))


class Window(NamedTuple):
    extent: Extent
    params: dict[str, int]
    """Offset and strides in elements. The offset counts from the binding, so 32 bits hold it."""


def window(
    name: str, operand: TensorSpec, caps: Caps, axes: Sequence[str] = ("row", "column")
) -> Window:
    """Binds what one dispatch uses of an operand. `axes` name the strides that it is given."""
    (shape, strides, offset), item = operand.view, operand.dtype.itemsize
    reach = View(tuple([size or 1 for size in shape]), strides, offset).reach()
    alignment = max(caps.binding_alignment, 16)  # keeps vector loads aligned
    start, stop = reach.start * item // alignment * alignment, -(-reach.stop * item // 16) * 16
    params = {f"{name}_{axis}_stride": stride for axis, stride in zip(axes, strides, strict=False)}
    params[f"{name}_offset"] = offset - start // item
    return Window(Extent(name, start, stop - start), params)
