"""Buffers, their views, shared memory and what a dispatch is given."""

import numpy as np
from numpy.testing import assert_array_equal

from anygemm.lang import (
    Builder,
    Type,
    barrier,
    f16,
    f32,
    loop,
    typed,
    u32,
    u32x2,
    u32x4,
    vector,
    when,
)
from tests.lang.cases.runner import COUNT, Cases, Runner

CASES = Cases()


@CASES.add()
def grid_and_parameters(run: Runner) -> None:
    with Builder("grid", 5) as b:
        b.param("unused")
        out, (x, y, z) = b.buffer("out", u32x4, writable=True), b.workgroup
        place = ((z * 3 + y) * 2 + x) * 5 + b.invocation
        out[place] = vector([z + b.param("first"), y + b.param("second"), x, b.invocation])
    got = np.zeros((4, 3, 2, 5, 4), np.uint32)
    run(b, got, params=(1, 100, 0xF0000000), grid=(2, 3, 4))
    places = np.stack(np.indices((4, 3, 2, 5)), axis=-1)
    assert_array_equal(got, np.add(places, [100, 0xF0000000, 0, 0]))


@CASES.add()
def an_unused_buffer_keeps_its_binding(run: Runner) -> None:
    with Builder("unused", COUNT) as b:
        b.buffer("unused", u32)
        source, out = b.buffer("source", u32), b.buffer("out", u32, writable=True)
        out[b.invocation] = source[b.invocation]
    unused, words, got = run.words(3, COUNT)
    run(b, unused, words, got)
    assert_array_equal(got, words)


@CASES.add()
def views_of_a_read_only_buffer(run: Runner) -> None:
    with Builder("views", COUNT) as b:
        source, out, i = b.buffer("source", u32), b.buffer("out", u32, writable=True), b.invocation
        out[i] = source[i] + source.view(u32x2)[i][1] + source.view(u32x4)[i][2]
    words, got = run.words(4 * COUNT), run.words(COUNT)
    run(b, words, got)
    assert_array_equal(got, words[:COUNT] + words[1::2][:COUNT] + words[2::4])


@CASES.add()
def a_write_is_seen_through_another_view(run: Runner) -> None:
    with Builder("aliases", COUNT) as b:
        quads, i = b.buffer("quads", u32x4, writable=True), b.invocation
        before = quads[i]
        quads.view(f32)[4 * i + 1] = 1.0
        quads[i] = quads[i] + before
    got = run.words(COUNT, 4)
    want = got * 2
    want[:, 1] = got[:, 1] + 0x3F800000
    run(b, got)
    assert_array_equal(got, want)


@CASES.add(needs=("f16",))
def a_half_store_spares_its_neighbour(run: Runner) -> None:
    with Builder("halves", COUNT) as b:
        source, out = b.buffer("source", f32), b.buffer("out", f16, writable=True)
        with when((b.invocation % 3).ne(0)):
            out[b.invocation] = source[b.invocation].to(f16)
    numbers, got = run.small("f32", COUNT), np.full(COUNT, 77, np.float16)
    run(b, numbers, got)
    assert_array_equal(got, np.where(np.arange(COUNT) % 3, numbers, 77))


@CASES.add()
def atomics_from_many_workgroups(run: Runner) -> None:
    """Each invocation replaces one bit, of a word that four workgroups share."""
    with Builder("atomics", COUNT) as b:
        source, out = b.buffer("source", u32), b.buffer("out", u32, writable=True)
        word, bit = b.invocation % 16, b.invocation // 16 * 4 + b.workgroup[0]
        mask = typed(1, u32) << bit
        out.atomic_and(word, mask ^ 0xFFFFFFFF)
        out.atomic_or(word, source[word] & mask)
    words, got = run.words(2, 16)
    want = got & 0xFFFF0000 | words & 0xFFFF
    run(b, words, got, grid=(4, 1, 1))
    assert_array_equal(got, want)


@CASES.add(f32, u32x4, f16)
def each_workgroup_has_its_shared_memory(run: Runner, of: Type) -> None:
    with Builder("reverse", COUNT) as b:
        data, i = b.buffer("data", of, writable=True), b.invocation
        once, twice = b.shared("once", of, COUNT), b.shared("twice", of, COUNT)
        place = b.workgroup[0] * COUNT + i
        once[i], twice[i] = data[place], data[place] * 2
        barrier()
        data[place] = once[COUNT - 1 - i] + twice[(i + 1) % COUNT]
    got = run.small(of.kind, 3, COUNT, of.width)
    want = got[:, ::-1] + 2 * np.roll(got, -1, axis=1)
    run(b, got, grid=(3, 1, 1))
    assert_array_equal(got, want)


@CASES.add()
def barriers_in_a_loop(run: Runner) -> None:
    with Builder("prefix_sums", COUNT) as b:
        data, sums, i = (
            b.buffer("data", u32, writable=True),
            b.shared("s", u32, COUNT),
            b.invocation,
        )
        sums[i] = data[i]
        with loop(0, b.param("steps")) as step:
            distance = typed(1, u32) << step
            barrier()
            earlier = sums[(i - distance) % COUNT]
            barrier()
            with when(i >= distance):
                sums[i] = sums[i] + earlier
        data[i] = sums[i]
    got = run.words(COUNT)
    want = got.cumsum(dtype=np.uint32)
    run(b, got, params=[COUNT.bit_length() - 1])
    assert_array_equal(got, want)
