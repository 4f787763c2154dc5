"""GridSample: a gather for each neighbour of a place, and their weighted sum."""

from itertools import product
from math import prod

from anygemm.core.op import I32
from anygemm.core.terms import Read
from anygemm.graph.builder import Builder
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, one_of
from anygemm.onnx.operators.formulas import Formula, in_f32
from anygemm.onnx.operators.indexing import gather_elements

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_MOST_NEIGHBOURS = 64
_CUBIC = -0.75


def _reflected(x: Formula, low: float, high: float) -> Formula:
    span = high - low
    return high - abs((x - low) % (2 * span) - span) if span else x * 0 + low


def _weight(distance: Formula, taps: int, is_outer: bool) -> Formula:
    if taps == 2:
        return 1 - distance
    if is_outer:
        return _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1


def _neighbours(node: Node, unit: Formula, size: int) -> list[tuple[Formula, Formula]]:
    """Their indices and weights along one axis. An index is -1 where the padding is zeros."""
    taps, padding = _TAPS[node.get("mode", "linear")], node.get("padding_mode", "zeros")
    margin = 0.0 if node.get("align_corners") else 0.5
    place = ((unit + 1) * ((size - 1) / 2 + margin) - margin).kept()
    start = place.call("rint" if taps == 1 else "floor")
    found = []
    for offset in range(-((taps - 1) // 2), taps // 2 + 1):
        at = start + offset
        if padding == "reflection":
            at = _reflected(at, -margin, size - 1 + margin)
        index = at.clip(0, size - 1).to(I32)
        index = index.where((at >= 0) & (at < size), -1) if padding == "zeros" else index
        weight = _weight(abs(place - start - offset), taps, offset not in (0, 1))
        found.append((index.kept(), weight.kept() if taps > 1 else weight.like(1)))
    return found


def _grid_sample(g: Builder, node: Node, x: Value, grid: Value) -> Value:
    (batch, channels, *image), count = x.shape, prod(grid.shape[1:-1])
    if (grid.ndim, grid.shape[0], grid.shape[-1]) != (x.ndim, batch, len(image)) or not prod(image):
        raise ValueError("the grid does not fit the images, or those are empty")
    if _TAPS[node.get("mode", "linear")] ** len(image) > _MOST_NEIGHBOURS:
        raise ValueError(f"a place has more than {_MOST_NEIGHBOURS} neighbours")
    table, shape = g.reshape(x, (batch, channels, prod(image))), (batch, channels, count)
    table = Lazy(table.shape, x.dtype, Read(g.place(table)))
    points = g.reshape(grid, (batch, 1, count, len(image)))  # with the last axis first
    along = (
        _neighbours(node, in_f32(g, g.slice(points, 3, -1 - at)), size)
        for at, size in enumerate(image)
    )
    terms = []
    for (flat, weight), *others in product(*along):
        for (index, share), size in zip(others, image[1:], strict=True):
            flat, weight = (
                (flat * size + index).where(flat.call("minimum", index) >= 0, -1),
                weight * share,
            )
        flat = flat.kept()
        picked = gather_elements(g, table, g.broadcast(flat.value, shape), 2)
        terms.append((in_f32(g, picked) * weight.kept()).where(flat >= 0, 0))
    total = sum(terms[1:], terms[0]).to(x.dtype)
    return g.reshape(total.value, (batch, channels, *grid.shape[1:-1]))


OPERATORS = {
    "GridSample": Operator(
        _grid_sample,
        {
            "mode": one_of(*_TAPS),
            "padding_mode": one_of("zeros", "border", "reflection"),
            "align_corners": one_of(0, 1),
        },
        "f",
    )
}
