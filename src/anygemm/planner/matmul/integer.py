"""Cutting a product of bytes to a device's limits."""

from collections.abc import Iterator
from math import prod

from anygemm.core.caps import Caps
from anygemm.core.op import U8
from anygemm.core.ops.integer_matmul import K_GRAIN, IntegerMatmul
from anygemm.core.plan import Dispatch
from anygemm.kernels.matmul.integer import ACROSS, DOWN, ROWS, IntegerKernel
from anygemm.planner.cutting import boxes, fitting_box, halved, window
from anygemm.planner.devices import submission_work


def plan_integer_product(op: IntegerMatmul, caps: Caps) -> Iterator[Dispatch]:
    (x, w), shape = op.xs, op.y.view.shape
    k, tokens = x.view.shape[2], 8 if shape[1] > 2 * DOWN else 1
    shader = IntegerKernel(tokens, (x.dtype == U8, w.dtype == U8), caps.int8_dot)
    blocks = 1, DOWN * tokens, ACROSS * ROWS
    operands = {
        "y": op.y,
        "x0": x._replace(
            view=x.view.indexed((slice(None), slice(None), None)).broadcast((*shape, k))
        ),
        "x1": w._replace(view=w.view.indexed((slice(None), None)).broadcast((*shape, k))),
    }
    box = [min(size, caps.max_grid * block) for size, block in zip(shape, blocks, strict=True)]
    while prod(box) * k > submission_work(caps):
        box[box.index(max(box))] = halved(max(box))
    for batch, m, n in boxes(shape, fitting_box(tuple(box), operands, caps)):
        parts = {"y": (op.y, (batch, m, n)), "x0": (x, (batch, m)), "x1": (w, (batch, n))}
        buffers, params = {}, {"k": k // K_GRAIN, "x0_rows": len(m), "x1_rows": len(n)}
        for name, (spec, part) in parts.items():
            own = spec._replace(view=spec.view.part(part))
            buffers[name], placed = window(name, own, caps, ("batch", "row"))
            params |= {key: it // (1 if name == "y" else K_GRAIN) for key, it in placed.items()}
        grid = -(-len(n) // blocks[2]), -(-len(m) // blocks[1]), len(batch)
        yield Dispatch(shader, buffers, params, grid)
