"""What the lanes of a subgroup do together. No case assumes an order of lanes or of elements.

Every buffer here also has an ordinary load or store. The validation layer (1.4.341) does not count
matrix loads and stores as accesses, and reports a hazard on a buffer that has nothing else.
"""

import numpy as np
from numpy.testing import assert_array_equal

from anygemm import lang
from anygemm.lang import Builder, Matrix, MatrixType, Type, Var, f16, f32, i32, u32, u32x4
from tests.lang.cases.runner import Cases, Runner

CASES = Cases()
SUBGROUPS = 2


def _lanes(run: Runner) -> int:
    assert run.caps.subgroup_size is not None
    return run.caps.subgroup_size


def _builder(run: Runner, name: str, subgroups: int = 1) -> Builder:
    return Builder(name, subgroups * _lanes(run), subgroup_size=_lanes(run))


def _matrix_types(run: Runner) -> dict[str, MatrixType]:
    tile = run.caps.tiles[0]
    return {
        "a": MatrixType("f16", tile.m, tile.k, "a"),
        "b": MatrixType("f16", tile.k, tile.n, "b"),
        "sum": MatrixType("f32", tile.m, tile.n, "sum"),
    }


@CASES.add(needs=("subgroup_size",))
def subgroups_of_any_size(run: Runner) -> None:
    with Builder("any_size", 128) as b:
        out = b.buffer("out", u32x4, writable=True)
        count, last = lang.subgroup_add(lang.typed(1, u32)), lang.subgroup_max(b.lane)
        out[b.invocation] = lang.vector([b.subgroup, b.lane, count, last])
    got = np.zeros((128, 4), np.uint32)
    run(b, got)
    for subgroup, _, count, last in got:
        lanes = got[got[:, 0] == subgroup, 1]
        assert (count, last) == (len(set(lanes)), lanes.max())


@CASES.add(f32, u32, i32, needs=("subgroup_size", "pinnable_sizes"))
def subgroups_of_each_required_size(run: Runner, of: Type) -> None:
    for size in run.caps.pinnable_sizes:
        with Builder("subgroups", SUBGROUPS * size, subgroup_size=size) as b:
            source, out = b.buffer("source", of), b.buffer("out", Type(of.kind, 4), writable=True)
            place = b.subgroup * b.subgroup_size + b.lane
            mine = source[place]
            following = lang.subgroup_shuffle(mine, (b.lane + 1) % size)
            second = lang.subgroup_shuffle(mine, 1)
            reduced = lang.subgroup_add(mine), lang.subgroup_max(mine)
            out[place] = lang.vector([*reduced, following, second])
        x = run.small(of.kind, SUBGROUPS, size)
        got = np.zeros((SUBGROUPS, size, 4), x.dtype)
        run(b, x, got)
        total, largest = x.sum(1, x.dtype, keepdims=True), x.max(1, keepdims=True)
        want = np.broadcast_arrays(total, largest, np.roll(x, -1, axis=1), x[:, 1:2])
        assert_array_equal(got, np.stack(want, axis=-1))


@CASES.add("row_major", "column_major", needs=("tiles",))
def matrices_from_buffers(run: Runner, order: str) -> None:
    """Each matrix lies in the corner of a larger one, so that offsets and strides count."""
    types, by_column, side, start = _matrix_types(run), order == "column_major", 64, 16
    with _builder(run, "from_buffers") as b:
        buffers = [b.buffer(use, of.scalar, writable=use == "sum") for use, of in types.items()]
        stride, corner = b.param("stride"), start * side + start
        operands = [
            buffer.load_matrix(of, corner, stride, column_major=by_column)
            for buffer, of in zip(buffers, types.values(), strict=True)
        ]
        buffers[2].store_matrix(lang.muladd(*operands), corner, stride, column_major=by_column)
        buffers[2][b.lane] = (buffers[0][b.lane] + buffers[1][b.lane]).to(f32)
    arrays = [run.small(of.kind, side, side) for of in types.values()]
    want = arrays[2].copy()
    want.flat[: _lanes(run)] = (arrays[0] + arrays[1]).flat[: _lanes(run)]
    left, right, total = (
        (array.T if by_column else array)[start : start + of.rows, start : start + of.columns]
        for array, of in zip([*arrays[:2], want], types.values(), strict=True)
    )
    total += left.astype(np.float32) @ right
    run(b, *arrays, params=[side])
    assert_array_equal(arrays[2], want)


@CASES.add("row_major", "column_major", needs=("tiles",))
def matrices_through_shared_memory(run: Runner, order: str) -> None:
    """A tiled product in small: f16 tiles staged as padded rows of u32x4, summed in a variable."""
    types, by_column, steps = _matrix_types(run), order == "column_major", 3
    invocations, result = SUBGROUPS * _lanes(run), types["sum"]
    size = result.rows * result.columns
    tiles = {
        use: run.small("f16", steps, SUBGROUPS, types[use].rows, types[use].columns) for use in "ab"
    }
    stored = {use: (x.mT if by_column else x).copy() for use, x in tiles.items()}
    with _builder(run, "through_shared", SUBGROUPS) as b:
        sources = {use: b.buffer(use, u32x4) for use in "ab"}
        out, sums = b.buffer("out", f32, writable=True), b.shared("sums", f32, SUBGROUPS * size)
        total = Var(Matrix.splat(result, 0.5))
        with lang.loop(0, steps) as step:
            operands = []
            for use, source in sources.items():
                lines, width = stored[use].shape[2], stored[use].shape[3] // 8
                count, stride = SUBGROUPS * lines * width, width + 1
                staged = b.shared(use, u32x4, SUBGROUPS * lines * stride)
                with lang.loop(b.invocation, count, invocations) as i:
                    staged[i // width * stride + i % width] = source[step * count + i]
                lang.barrier()
                first = b.subgroup * (lines * stride)
                operands.append(
                    staged.load_matrix(types[use], first, stride, column_major=by_column)
                )
            total.value = lang.muladd(operands[0], operands[1], total.value)
            lang.barrier()
        sums.store_matrix(total.value, b.subgroup * size, result.columns)
        lang.barrier()
        with lang.loop(b.invocation, SUBGROUPS * size, invocations) as i:
            out[i] = sums[i]
    got = np.full((SUBGROUPS, result.rows, result.columns), np.nan, np.float32)
    run(b, stored["a"], stored["b"], got)
    assert_array_equal(got, (tiles["a"].astype(np.float32) @ tiles["b"]).sum(0) + 0.5)


def _elements_in_a_lane(run: Runner, of: MatrixType) -> int:
    with _builder(run, "length") as b:
        b.buffer("out", u32, writable=True)[b.invocation] = Matrix.length(of)
    lengths = np.zeros(_lanes(run), np.uint32)
    run(b, lengths)
    assert len(set(lengths)) == 1
    return int(lengths[0])


@CASES.add("a", "b", "sum", needs=("tiles",))
def matrix_elements(run: Runner, use: str) -> None:
    of = _matrix_types(run)[use]
    length, size = _elements_in_a_lane(run, of), of.rows * of.columns
    with _builder(run, "elements") as b:
        source, rebuilt = b.buffer("source", of.scalar), b.buffer("out", of.scalar, writable=True)
        held = b.buffer("held", of.scalar, writable=True)
        matrix, first = source.load_matrix(of, 0, of.columns), b.lane * (2 * length)
        for element in range(length):
            held[first + element] = matrix[element]
        with lang.loop(0, Matrix.length(of)) as index:
            held[first + length + index] = matrix[index]
        doubled = Matrix.build(of, [matrix[element] * 2 for element in range(length)])
        rebuilt.store_matrix(doubled, 0, of.columns)
        rebuilt.store_matrix(Matrix.splat(of, source[3]), size, of.columns)
        with lang.loop(b.lane, size, _lanes(run)) as i:
            rebuilt[2 * size + i] = source[i]
    numbers = np.arange(1, size + 1).astype(np.float16 if of.scalar == f16 else np.float32)
    got, seen = (
        np.zeros((3, size), numbers.dtype),
        np.zeros((_lanes(run), 2, length), numbers.dtype),
    )
    run(b, numbers, got, seen)
    assert_array_equal(got, [numbers * 2, np.full(size, numbers[3]), numbers])
    assert_array_equal(seen[:, 0], seen[:, 1])
    assert_array_equal(np.unique(seen), numbers)


@CASES.add(needs=("tiles",))
def atomics_beside_matrices(run: Runner) -> None:
    """Matrices change a program's memory model, and with it how atomics are printed."""
    of = _matrix_types(run)["sum"]
    with _builder(run, "atomics") as b:
        bits = Matrix.splat(of, 4.0)[0].to(u32) << b.lane % 4
        b.buffer("out", u32, writable=True).atomic_or(0, bits)
    got = np.ones(1, np.uint32)
    run(b, got)
    assert got[0] == 0b111101


@CASES.add(needs=("tiles",))
def the_last_to_arrive_sees_all_stores(run: Runner) -> None:
    count, lanes = 40, _lanes(run)
    with _builder(run, "arrivals") as b:
        stored = b.buffer("stored", u32, writable=True, coherent=True)
        counts, own = b.buffer("counts", u32, writable=True), b.workgroup[0]
        one = Matrix.splat(_matrix_types(run)["sum"], 1.0)[0].to(u32)
        stored[own * lanes + b.invocation] = own + one
        lang.barrier(buffers=True)
        with lang.when(b.invocation.eq(0)):
            counts[own + 2] = before = counts.arrive(0)
            with lang.when(before.eq(count - 1)), lang.loop(0, count * lanes) as at:
                counts[1] = counts[1] + stored[at]
    counts = np.zeros(count + 2, np.uint32)
    run(b, np.zeros(count * lanes, np.uint32), counts, grid=(count, 1, 1))
    assert_array_equal(counts[:2], [count, lanes * count * (count + 1) // 2])
    assert_array_equal(np.sort(counts[2:]), np.arange(count))


@CASES.add(needs=("tiles",))
def matrices_element_by_element(run: Runner) -> None:
    of = _matrix_types(run)["sum"]
    size = of.rows * of.columns
    with _builder(run, "element_by_element") as b:
        source, out = b.buffer("source", f32), b.buffer("out", f32, writable=True)
        left, right = (source.load_matrix(of, at, of.columns) for at in (0, size))
        out.store_matrix(left * right, 0, of.columns)
        out[size + b.lane] = source[
            b.lane
        ]  # the validation layer needs a plain access to each buffer
    numbers, got = run.small("f32", 2, size), np.zeros(size + _lanes(run), np.float32)
    run(b, numbers, got)
    assert_array_equal(got[:size], numbers[0] * numbers[1])
