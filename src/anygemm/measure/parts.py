"""The part of a large op that is computed in float64. An op that is not listed is taken whole."""

from dataclasses import replace
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.core.op import Arrays, Op, TensorSpec
from anygemm.core.ops.attention import Attention, MaskTensor, Paged
from anygemm.core.ops.experts import RoutedMatmul
from anygemm.core.ops.matmul import Convolution, DenseMatmul, Matmul

Picks = tuple[NDArray[np.intp], ...]
"""Indices along each axis; every combination of them is taken."""

_TOKENS, _EDGE = 64, 4


class Part(NamedTuple):
    """`op` on `arrays` gives the `picks` of each output."""

    op: Op
    arrays: Arrays
    picks: dict[str, Picks]


@singledispatch
def part_of(op: Op, arrays: Arrays, rows: int) -> Part:
    """`rows` is the most that are taken of a product's w."""
    return Part(op, arrays, {name: _picks(spec) for name, spec in op.outputs.items()})


@part_of.register
def _of_product(op: Matmul, arrays: Arrays, rows: int) -> Part:
    batch, picked, y = _product_picks(op, arrays, rows)
    return Part(op, picked | {"w": arrays["w"][np.ix_(*batch, y[-1])]}, {"y": y})


@part_of.register
def _of_routed(op: RoutedMatmul, arrays: Arrays, rows: int) -> Part:
    """Fewer rows, since they are taken of every expert."""
    tokens, taken = _spread(op.m, _TOKENS), _spread(op.w.n, max(rows // 8, 4 * _EDGE))
    picked = {**arrays, "x": arrays["x"][..., tokens, :]}
    picked["w"] = arrays["w"][np.ix_(np.arange(op.matrices), taken)]
    columns = {"ids": tokens, "shares": tokens, "bias": taken}
    picked |= {name: arrays[name][:, it] for name, it in columns.items() if name in arrays}
    if op.residual:
        picked["residual"] = arrays["residual"][np.ix_(tokens, taken)]
    if op.route:
        picked["logits"] = arrays["logits"][tokens]
    pairs = np.arange(op.slots), tokens
    y = (tokens, taken) if op.routing.summed else (*pairs, taken)
    return Part(op, picked, {**dict.fromkeys(op.outputs, pairs), "y": y})


@part_of.register
def _of_convolution(op: Convolution, arrays: Arrays, rows: int) -> Part:
    batch, picked, y = _product_picks(op, arrays, rows)
    patches = op.gathered(arrays["w"][np.ix_(*batch)], y[-1])
    return Part(DenseMatmul(*op), picked | {"w": patches}, {"y": y})


@part_of.register
def _of_attention(op: Attention, arrays: Arrays, rows: int) -> Part:
    """The first head and the last."""
    heads, kv_heads = _ends(op.heads), _ends(op.kv_heads)
    picks = {}
    for name, spec in (op.inputs | op.outputs).items():
        own: dict[int, Any] = {-2: kv_heads if name in ("k", "v") else heads}
        if name not in ("q", "k", "v", "y", "mask", "gate"):
            own = {"cache": {2: kv_heads}, "sinks": {0: heads}}.get(name, {})
        picks[name] = _picks(spec, own)

    def fewer(spec: TensorSpec, name: str) -> TensorSpec:
        return spec._replace(view=spec.view._replace(shape=tuple(map(len, picks[name]))))

    specs = {name: fewer(spec, name) for name, spec in (op.inputs | op.outputs).items()}
    kv = replace(op.kv, cache=specs["cache"]) if isinstance(op.kv, Paged) else op.kv
    k, v, gate = map(specs.get, ("k", "v", "gate"))
    mask = replace(op.mask, spec=specs["mask"]) if isinstance(op.mask, MaskTensor) else op.mask
    small = replace(op, q=specs["q"], k=k, v=v, y=specs["y"], kv=kv, mask=mask, gate=gate)
    picked = {name: array[np.ix_(*picks[name])] for name, array in arrays.items()}
    return Part(small, picked, {name: picks[name] for name in op.outputs})


def _product_picks(op: Matmul, arrays: Arrays, rows: int) -> tuple[Picks, dict[str, Any], Picks]:
    """The picks of the batch, every input but w, and the picks of y."""
    batch, tokens = tuple(_ends(axis.size) for axis in op.batch), _spread(op.m, _TOKENS)
    y = *batch, tokens, _spread(op.w.n, rows)
    added = {name: arrays[name][np.ix_(*y)] for name in ("bias", "residual") if name in arrays}
    x: Any = ..., *np.ix_(*batch, tokens), slice(None)  # a `Glu` adds a first axis
    return batch, {**arrays, **added, "x": arrays["x"][x]}, y


def _picks(spec: TensorSpec, by_axis: dict[int, Any] | None = None) -> Picks:
    picks = [np.arange(size) for size in spec.view.shape]
    for axis, own in (by_axis or {}).items():
        picks[axis] = own
    return tuple(picks)


def _ends(count: int) -> NDArray[np.intp]:
    return np.unique([0, count - 1])


def _spread(count: int, most: int) -> NDArray[np.intp]:
    """Both edges, and random places between them, since even steps would fall alike in tiles."""
    if count <= most:
        return np.arange(count)
    between = np.random.default_rng(0).choice(count - 2 * _EDGE, most - 2 * _EDGE, replace=False)
    return np.sort(np.r_[:_EDGE, between + _EDGE, count - _EDGE : count])
