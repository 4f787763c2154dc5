"""Einsum, as products of its operands from left to right. A diagonal is a view."""

from collections import Counter
from collections.abc import Collection
from math import prod
from typing import NamedTuple

from anygemm.core.views import View
from anygemm.graph.builder import Builder
from anygemm.graph.values import Value
from anygemm.onnx.graph import Node
from anygemm.onnx.limits import MOST_AXES, check_shape
from anygemm.onnx.operators.base import Operator, any_value
from anygemm.onnx.operators.products import product
from anygemm.onnx.operators.reductions import reduced

_UNNAMED = "".join(map(chr, range(MOST_AXES)))  # letters for the axes of an ellipsis


class _Operand(NamedTuple):
    value: Value
    letters: str

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.letters, self.value.shape, strict=True))


def _spelt(letters: str, ndim: int) -> str:
    """With letters in place of an ellipsis, counted from its last axis."""
    spelt = letters.replace("...", _UNNAMED[: max(ndim - len(letters) + 3, 0)][::-1])
    if len(spelt) != ndim or "." in spelt:
        raise ValueError(f"{letters!r} does not name {ndim} axes")
    return spelt


def _diagonal(g: Builder, x: Value, letters: str) -> _Operand:
    """With each letter once, and without the axes of size one, which broadcast."""
    sizes = dict(zip(letters, x.shape, strict=True))
    if tuple(sizes[it] for it in letters) != x.shape:
        raise ValueError("the axes of a diagonal differ in size")
    kept = "".join(it for it, size in sizes.items() if size != 1)

    def change(view: View) -> View:
        steps = list(zip(letters, view.strides, strict=True))
        strides = tuple(sum(step for own, step in steps if own == it) for it in kept)
        return View(tuple(sizes[it] for it in kept), strides, view.offset)

    return _Operand(g.rearranged(x, change), kept)


def _grouped(g: Builder, x: _Operand, *groups: str) -> Value:
    """With one axis for each group of letters."""
    moved = g.transpose(x.value, [x.letters.index(it) for it in "".join(groups)])
    return g.reshape(moved, tuple(prod(x.sizes[it] for it in group) for group in groups))


def _summed(g: Builder, x: _Operand, wanted: Collection[str]) -> _Operand:
    kept = "".join(it for it in x.letters if it in wanted)
    if kept == x.letters:
        return x
    total = reduced(g, "sum", x.value, [at for at, it in enumerate(x.letters) if it not in kept])
    return _Operand(g.reshape(total, tuple(x.sizes[it] for it in kept)), kept)


def _multiplied(g: Builder, a: _Operand, b: _Operand, wanted: str) -> _Operand:
    a, b = _summed(g, a, wanted + b.letters), _summed(g, b, wanted + a.letters)
    batch = "".join(it for it in a.letters if it in b.letters and it in wanted)
    inner = "".join(it for it in a.letters if it not in wanted)
    rows, columns = ("".join(it for it in x.letters if it not in batch + inner) for x in (a, b))
    letters, sizes = batch + rows + columns, a.sizes | b.sizes
    shape = tuple(sizes[it] for it in letters)
    check_shape(shape, prod(shape))
    y = product(g, _grouped(g, a, *batch, rows, inner), _grouped(g, b, *batch, inner, columns))
    return _Operand(g.reshape(y, shape), letters)


def _einsum(g: Builder, node: Node, *values: Value) -> Value:
    left, arrow, right = node.get("equation").replace(" ", "").partition("->")
    given = [(x, _spelt(it, x.ndim)) for x, it in zip(values, left.split(","), strict=True)]
    counts = Counter("".join(letters for _, letters in given))
    if not arrow:
        right = "..." + "".join(
            sorted(it for it in counts if counts[it] == 1 and it not in _UNNAMED)
        )
    right = right.replace("...", "".join(it for it in _UNNAMED[::-1] if it in counts))
    if len(set(right)) < len(right) or not counts.keys() >= set(right):
        raise ValueError("its result repeats a letter, or has one that no operand has")
    operands = [_diagonal(g, *it) for it in given]
    sizes = {letter: size for it in operands for letter, size in it.sizes.items()}
    if any(not it.sizes.items() <= sizes.items() for it in operands):
        raise ValueError("axes of one letter differ in size")
    y, *others = operands
    for at, other in enumerate(others, 1):
        y = _multiplied(g, y, other, right + "".join(it.letters for it in others[at:]))
    return _grouped(g, _summed(g, y, right), *(it if it in sizes else "" for it in right))


OPERATORS = {"Einsum": Operator(_einsum, any_value("equation"), "f")}
