"""Each check on a running program fires on a wrong one, and spares its nearest right one."""

from contextlib import nullcontext

import numpy as np
import pytest

from anygemm import lang
from anygemm.backends.base import Binding
from anygemm.backends.simulator import SimulationError, Simulator, load_profile
from anygemm.lang import Builder, Matrix, MatrixType, Var, barrier, f16, f32, loop, u32, when

A, B = MatrixType("f16", 16, 16, "a"), MatrixType("f16", 16, 16, "b")
SUM = MatrixType("f32", 16, 16, "sum")


def run(builder, *arrays, workgroups=1, profile="nvidia"):
    """Run a program on arrays, which it changes in place; returns the last."""
    device = Simulator(load_profile(profile))
    contents = [array.reshape(-1).view(np.uint8) for array in arrays]
    # Buffers are longer than bindings, since it is the binding that bounds an access.
    bindings = [Binding(device.allocate(len(c) // 16 * 16 + 64), 0, len(c)) for c in contents]
    for binding, content in zip(bindings, contents, strict=True):
        device.write(binding.buffer, 0, content)
    device.run([device.bind(device.compile(builder.program), bindings, [], (workgroups, 1, 1))])
    for binding, content in zip(bindings, contents, strict=True):
        device.read(binding.buffer, 0, content)
    return arrays[-1] if arrays else None


def words(count):
    return np.zeros(count, np.uint32)


def refused(message, wrong=True):
    return pytest.raises(SimulationError, match=message) if wrong else nullcontext()


right_and_wrong = pytest.mark.parametrize("wrong", [False, True])


@right_and_wrong
@pytest.mark.parametrize("access", ["load", "store", "atomic", "shared load", "shared store"])
def test_only_active_invocations_must_stay_in_bounds(access, wrong):
    with Builder("edge", 32) as b:
        if "shared" in access:
            data = b.shared("data", u32, 8)
            with when(b.invocation < 8):
                data[b.invocation] = 0
        else:
            data = b.buffer("data", u32, writable=True)
        with when(b.invocation < 8 + wrong):
            if "load" in access:
                data[b.invocation]
            elif "store" in access:
                data[b.invocation] = 1
            else:
                data.atomic_or(b.invocation, b.invocation)
    with refused(r"`edge`.*`data`\[8\] is out of bounds", wrong):
        run(b, *([] if "shared" in access else [words(8)]))


def test_a_wide_element_must_lie_wholly_in_the_binding():
    with Builder("wide", 1) as b:
        b.buffer("data", u32).view(lang.u32x4)[1]
    run(b, words(8))
    with refused(r"`data`\[1\] is out of bounds"):
        run(b, words(7))


@right_and_wrong
def test_shared_memory_must_be_written_by_the_workgroup_that_reads_it(wrong):
    with Builder("stale", 4) as b:
        tile = b.shared("tile", f32, 4)
        with when(b.workgroup[0] * 4 + b.invocation < 12 - wrong):
            tile[b.invocation] = 1.0
        barrier()
        tile[3]
    with refused(r"`stale`.*unwritten shared `tile`\[3\]", wrong):
        run(b, workgroups=3)


@right_and_wrong
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("write", "read", "read after another's write"),
        ("read", "write", "write after another's read"),
        ("write", "write", "two writers"),
    ],
)
def test_neighbours_need_a_barrier(first, second, message, wrong):
    with Builder("swap", 64) as b:
        tile = b.shared("tile", u32, 64)
        access = {"read": tile.__getitem__, "write": lambda index: tile.__setitem__(index, 1)}
        tile[b.invocation] = 0
        barrier()
        access[first](b.invocation)
        if not wrong:
            barrier()
        access[second](b.invocation ^ 1)
    with refused(f"race on shared `tile`.*{message}", wrong):
        run(b, workgroups=2)


def test_one_store_can_race_with_itself():
    with Builder("pairs", 64) as b:
        b.shared("tile", u32, 64)[b.invocation // 2] = 1
    with refused("two writers"):
        run(b)


@pytest.mark.parametrize("writer", range(4))
def test_one_of_several_readers_may_not_write(writer):
    with Builder("broadcast", 4) as b:
        tile = b.shared("tile", u32, 4)
        tile[b.invocation] = 0
        barrier()
        seen = tile[0]
        with when(b.invocation.eq(writer)):
            tile[0] = seen + 1
    with refused("write after another's read"):
        run(b)


@right_and_wrong
def test_a_barrier_orders_only_the_workgroups_that_reach_it(wrong):
    with Builder("skip", 8) as b:
        out, tile = b.buffer("out", u32, writable=True), b.shared("tile", u32, 8)
        tile[b.invocation] = b.workgroup[0] + 5
        with when(b.workgroup[0] < 2):
            barrier()
        with when(b.workgroup[0] < 2 + wrong):
            out[b.workgroup[0] * 8 + b.invocation] = tile[b.invocation ^ 1]
    with refused("race on shared", wrong):
        assert run(b, words(24), workgroups=3).tolist() == [5] * 8 + [6] * 8 + [0] * 8


@right_and_wrong
@pytest.mark.parametrize("invocations", [40, 64])
def test_a_barrier_needs_the_whole_workgroup(invocations, wrong):
    with Builder("trips", invocations) as b, loop(0, b.subgroup if wrong else b.workgroup[0]):
        barrier()
    with refused("barrier is reached by only some", wrong):
        run(b, workgroups=3)


@right_and_wrong
def test_stores_of_distant_workgroups_may_not_overlap(wrong):
    with Builder("overlap", 1024) as b:
        out = b.buffer("out", u32, writable=True)
        with when(b.invocation.eq(0) & b.workgroup[0].eq(0)):
            out.view(lang.u32x4)[0] = 1
            out[0] = 2  # an invocation may overwrite its own store
        with when(b.invocation.eq(0) & b.workgroup[0].eq(99)):
            out[3 if wrong else 4] = 3
    with refused(r"race on `out`\[3\]", wrong):
        assert run(b, words(5), workgroups=100).tolist() == [2, 1, 1, 1, 3]


@right_and_wrong
@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda i: i << i, "shift by 32"),
        (lambda i: i.to(lang.i32) >> i, "shift by 32"),
        (lambda i: i // (i - 32), "division by zero"),
        (lambda i: i % (i - 32), "division by zero"),
    ],
)
def test_undefined_integer_arithmetic(compute, message, wrong):
    with Builder("integers", 64) as b, when(b.invocation < 32 + wrong):
        compute(b.invocation)
    with refused(message, wrong):
        run(b)


@pytest.mark.parametrize(("lane", "message"), [(32, "subgroup of 32"), (9, "inactive")])
def test_a_shuffle_needs_an_active_source(lane, message):
    with Builder("shuffle", 32) as b, when(b.lane < 9):
        lang.subgroup_shuffle(b.invocation, lane)
    with refused(message):
        run(b)


def test_an_endless_loop_is_refused():
    with Builder("endless", 1) as b, loop(0, 1, 0):
        pass
    with refused("never ends"):
        run(b)


def test_a_value_is_invisible_outside_its_block():
    with Builder("leak", 1) as b:
        with loop(0, 1) as i:
            pass
        i + 1
    with refused("outside its block"):
        run(b)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (lambda b: (b.subgroup * 8, 24), None),
        (lambda b: (b.subgroup * 4, 16), "index 4, in f16, is not aligned to 16"),
        (lambda b: (0, 20), "stride 20, in f16, is not aligned to 16"),
        (lambda b: (b.lane * 8, 16), "index 8 is not uniform"),
        (lambda b: (0, b.lane * 8), "stride 8 is not uniform"),
        (lambda b: (264, 16), r"\[512\] is out of bounds"),
    ],
)
def test_where_a_matrix_may_lie(place, message):
    with Builder("place", 64, subgroup_size=32) as b:
        b.buffer("data", f16).load_matrix(A, *place(b))
    with refused(f"`place`.*`data`.*{message}", message is not None):
        run(b, words(256))


@right_and_wrong
def test_a_matrix_needs_the_whole_subgroup(wrong):
    with Builder("trips", 96, subgroup_size=32) as b:
        out = b.buffer("out", f32, writable=True)
        left, right, total = Matrix.splat(A, 1), Matrix.splat(B, 1), Var(Matrix.splat(SUM, 0))
        with loop(0, b.lane if wrong else b.subgroup + b.lane * 0):
            total.value = lang.muladd(left, right, total.value)
        out.store_matrix(total.value, b.subgroup * 256, 16)
    with refused("only some lanes", wrong):
        assert (run(b, np.ones((3, 256), np.float32)).T == [0, 16, 32]).all()


@right_and_wrong
def test_a_lane_needs_a_barrier_after_its_subgroups_matrix_store(wrong):
    with Builder("staged", 32, subgroup_size=32) as b:
        tile = b.shared("tile", f32, 256)
        tile.store_matrix(Matrix.splat(SUM, 1), 0, 16)
        if not wrong:
            barrier()
        with when(b.invocation.eq(0)):
            tile[0]
    with refused("race on shared `tile`", wrong):
        run(b)


@right_and_wrong
def test_copies_of_an_element_must_agree(wrong):
    with Builder("copies", 64, subgroup_size=64) as b:
        Matrix.build(A, [(b.lane % (32 if wrong else 16)).to(f16)] * 16)
    with refused("copies of one element differing values", wrong):
        run(b, profile="rdna3")


def test_a_lane_has_only_its_own_elements():
    with Builder("elements", 32, subgroup_size=32) as b:
        Matrix.splat(A, 0)[Matrix.length(A)]
    with refused("element 8 is out of bounds"):
        run(b)


@pytest.mark.parametrize(("profile", "lanes"), [("nvidia", 32), ("rdna3", 64), ("rdna3", 32)])
def test_a_product_through_shared_memory_and_built_fragments(profile, lanes):
    rng = np.random.default_rng(0)
    left, right = rng.integers(-8, 8, (2, 3, 16, 16)).astype(np.float16)
    with Builder("product", lanes, subgroup_size=lanes) as b:
        a, columns = b.buffer("a", f16), b.buffer("columns", lang.u32x4)
        out, tile = b.buffer("out", f32, writable=True), b.shared("tile", lang.u32x4, 32)
        with when(b.invocation < 32):
            tile[b.invocation] = columns[b.workgroup[0] * 32 + b.invocation]
        barrier()
        loaded = a.load_matrix(A, b.workgroup[0] * 256, 16)
        built = Matrix.build(A, [loaded[e] * 2 for e in range(8 if profile == "nvidia" else 16)])
        staged = tile.load_matrix(B, 0, 2, column_major=True)
        out.store_matrix(lang.muladd(built, staged, Matrix.splat(SUM, 1)), b.workgroup[0] * 256, 16)
    result = run(b, left, right, np.zeros((3, 16, 16), np.float32), workgroups=3, profile=profile)
    np.testing.assert_array_equal(result, 2 * left @ right.mT + 1)


def test_lanes_are_not_in_the_order_of_invocations():
    with Builder("seats", 80) as b:
        b.buffer("out", u32, writable=True)[b.invocation] = b.subgroup * b.subgroup_size + b.lane
    seats = run(b, words(80)).tolist()
    assert seats != sorted(seats) == list(range(80))


@pytest.mark.parametrize("kept", [False, True])
def test_f16_subnormals_are_flushed_unless_asked_for(kept):
    with Builder("tiny", 1, f16_subnormals=kept) as b:
        data = b.buffer("data", u32, writable=True)
        pair = data[0].bitcast(lang.f16x2)
        data[1] = pair.bitcast(u32)
        data[2] = (pair + pair).bitcast(u32)
        data[3] = lang.pack_half(lang.unpack_half(data[0]))
        data[4] = lang.typed(2.0**-24, lang.f32x2).to(lang.f16x2).bitcast(u32)
    result = run(b, np.full(5, 0x10001, np.uint32)) // 0x10001
    assert result.tolist() == ([1, 1, 2, 1, 1] if kept else [1, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("kind", "dtype", "operands", "expected"),
    [
        # Each product lies halfway between two floats, and a tiny addend breaks the tie.
        (f32, np.float32, [1 + 2**-12, 1 + 2**-12, 2**-80], 1 + 2**-11 + 2**-23),
        (f32, np.float32, [1 + 2**-12, 1 + 2**-12, 0], 1 + 2**-11),
        (f16, np.float16, [3, 683, 2**-14], 2050),
        (f16, np.float16, [300, 300, 0], np.inf),
    ],
)
def test_fma_rounds_once(kind, dtype, operands, expected):
    with Builder("fused", 1) as b:
        data = b.buffer("data", kind, writable=True)
        data[3] = lang.fma(data[0], data[1], data[2])
    assert float(run(b, np.array([*operands, 0], dtype))[3]) == expected
