"""Split-K in one dispatch: the last workgroup to finish a block adds the partial results.

It adds them in the order of the splits, so the bits do not depend on which comes last, and none
waits. Each block has a counter, which must start at a multiple of the splits.
"""

from anygemm.kernels.matmul.parts.output import Output, OutputWriter
from anygemm.lang import Builder, Var, barrier, f32, f32x4, loop, minimum, select, typed, u32, when

JOINING_BYTES = 4  # of shared memory
_LOADS_TOGETHER = 16


def join_splits(b: Builder, spec: Output, block_m: int, block_n: int) -> None:
    """Follows a kernel that has written its block `to_join`."""
    down, across, _ = b.workgroup
    arrival, splits = b.shared("arrival", u32, 1), b.param("splits")
    barrier(buffers=True)
    with when(b.invocation.eq(0)):
        counters = b.buffer("counters", u32, writable=True)
        arrival[0] = counters.arrive(across * b.param("token_blocks") + down)
    barrier(buffers=True)
    with when((arrival[0] % splits).eq(splits - 1)):
        _add(b, spec, block_m, block_n)


def _add(b: Builder, spec: Output, block_m: int, block_n: int) -> None:
    element, threads = f32x4 if spec.in_fours else f32, b.program.invocations
    partial, y = b.buffer("partial", element, writable=True, coherent=True), OutputWriter(b, spec)
    m, n, splits = b.param("m"), b.param("n"), b.param("splits")
    width, count = element.width, block_m * block_n // element.width
    each = min(-(-count // threads), 4)
    together = min(_LOADS_TOGETHER // each, 8)
    with loop(b.invocation, count, each * threads) as first:
        items = [first + i * threads for i in range(each)]
        places = [
            (b.workgroup[0] * block_m + token, b.workgroup[1] * block_n + row * width)
            for token, row in (divmod(minimum(it, count - 1), block_n // width) for it in items)
        ]
        # Clamped, a place stays in this block, whose partial results are all written.
        starts = [(minimum(at, m - 1) * n + minimum(row, n - width)) // width for at, row in places]
        totals = [Var(typed(0.0, element)) for _ in places]
        with loop(0, splits, together) as split:
            steps = [minimum(split + i, splits - 1) * (m * n // width) for i in range(together)]
            loaded = [[partial[start + step] for start in starts] for step in steps]
            for i, parts in enumerate(loaded):
                for total, part in zip(totals, parts, strict=True):
                    total.value = select(split + i < splits, total.value + part, total.value)
        for item, place, total in zip(items, places, totals, strict=True):
            with when(item < count):
                if spec.in_fours:
                    y.write_four(*place, list(total.value))
                else:
                    y.write(*place, total.value)
