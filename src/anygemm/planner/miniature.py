"""A small problem that runs the same shader as a large one, so that it can be checked cheaply.

A shader depends on which axes are contiguous and on what sizes, strides and offsets leave over
when divided by small powers of two. All of that is kept.
"""

from anygemm.core.ops.matmul import BatchAxis, Dense, Matmul, Patches, Stored, Strided
from anygemm.kernels.matmul.base import Config
from anygemm.kernels.matmul.dense.base import DenseKernel

_GRAIN = 16  # elements; no load or store is wider
_STORED_K, _STORED_GRAIN = (
    4096,
    256,
)  # an iteration for many subgroups, in whole blocks of any format
_OUT_WIDTH = 17


def miniature(problem: Matmul, kernel: Config) -> Matmul:
    """At most two workgroups along M, along N and along each axis of the batch."""
    w = problem.w
    n = _shrunk(min(w.n, w.slabs[0]), kernel.block_n + 1, _GRAIN)
    if isinstance(w, Stored):
        w = w._replace(n=n, k=_shrunk(w.k, _STORED_K, _STORED_GRAIN), slabs=(n,))
    else:
        assert isinstance(kernel, DenseKernel)
        area = w.patches.taps.area if w.patches else 1
        k = area * _shrunk(w.k // area, -(-8 * kernel.depth // area), kernel.depth)
        w = w._replace(n=n, k=k, patches=w.patches and _small_image(w.patches, n))
    small = problem._replace(
        m=_shrunk(problem.m, kernel.block_m + 1, _GRAIN),
        w=w,
        batch=tuple(axis._replace(size=min(axis.size, 2)) for axis in problem.batch),
        alpha=1.0,
        beta=1.0,
    )
    for name in small.strided_operands:
        small = _packed(small, name)
    return small


def _shrunk(size: int, least: int, grain: int) -> int:
    """No more than `size`, and with its remainder."""
    return min(size, least + (size - least) % grain)


def _small_image(patches: Patches, pixels: int) -> Patches:
    taps, out_width = patches.taps, min(patches.out_width, _OUT_WIDTH)
    outs, pads = (-(-pixels // out_width), out_width), (patches.top, taps.left)
    height, width = (
        max((out - 1) * stride + (size - 1) * dilation + 1 - 2 * pad, 1)
        for out, stride, size, dilation, pad in zip(
            outs, taps.stride, taps.size, taps.dilation, pads, strict=True
        )
    )
    return Patches(taps, height, width, width, 1, patches.top, out_width)


def _packed(problem: Matmul, name: str) -> Matmul:
    """With the gaps that shrinking left in one operand closed."""
    at, (shape, strides) = problem.placement(name), problem.axes(name)
    patches = problem.w.patches if name == "w" and isinstance(problem.w, Dense) else None
    closed, reach = list(strides), 2
    if patches:  # the image's own axes are new, so it is laid out afresh
        for axis in reversed(range(len(shape))):
            closed[axis] = shape[axis + 1] * closed[axis + 1] if shape[axis + 1 :] else 1
        closed[-3:] = [0, closed[-3]]
    else:
        for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
            step = _shrunk(abs(strides[axis]), reach, _GRAIN)
            closed[axis] = step if strides[axis] > 0 else -step
            reach = max(reach, step * max(shape[axis], 2))
    below = -sum(min(stride, 0) * (size - 1) for size, stride in zip(shape, closed, strict=False))
    placed = Strided(at.dtype, below + (at.offset - below) % _GRAIN, *closed[-2:])
    batch = tuple(
        BatchAxis(**{**axis._asdict(), name: stride})
        for axis, stride in zip(problem.batch, closed, strict=False)
    )
    if name == "w":
        assert isinstance(problem.w, Dense)
        return problem._replace(w=problem.w._replace(at=placed), batch=batch)
    return Matmul(**{**problem._asdict(), name: placed, "batch": batch})
