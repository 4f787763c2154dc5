"""The parts of the Vulkan back end that need no driver: ranges, hazards and memory types."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anygemm.backends.vulkan import heaps
from anygemm.backends.vulkan.hazards import MAX_EDGES, Footprint, Hazards
from anygemm.backends.vulkan.heaps import CACHED, COHERENT, LOCAL, VISIBLE, MemoryType
from anygemm.backends.vulkan.ranges import RangeAllocator, include, overlap
from anygemm.core.errors import DeviceError

MIB, GIB = 1 << 20, 1 << 30
spans = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6)), max_size=5)
untimed = settings(deadline=None)


def as_ranges(spans):
    ranges = []
    for start, length in spans:
        include(ranges, start, start + length)
    return ranges


def as_set(spans):
    return {at for start, length in spans for at in range(start, start + length)}


@untimed
@given(spans, spans)
def test_ranges_behave_as_sets(first, second):
    held = as_set(first)
    assert as_ranges(first) == [at for at in range(40) if (at in held) != (at - 1 in held)]
    assert overlap(as_ranges(first), as_ranges(second)) == bool(held & as_set(second))


@untimed
@given(st.lists(st.integers(-8, 24), max_size=60))
def test_the_allocator_takes_the_first_gap_that_fits(steps):
    allocator, live = RangeAllocator(64), []
    for step in steps:
        if step > 0:
            free = set(range(64)) - as_set(live)
            first = next((at for at in range(64) if as_set([(at, step)]) <= free), None)
            assert allocator.take(step) == first
            live += [] if first is None else [(first, step)]
        elif live:
            allocator.give_back(*live.pop(step % len(live)))
        assert allocator.used == len(as_set(live))


def place(hazards, reads=(), writes=(), copy=False):
    footprint = Footprint(as_ranges([*reads, *writes]), as_ranges(writes))
    barrier = (hazards.before_copy if copy else hazards.before_dispatch)(footprint)
    hazards.note(footprint, barrier, copy)
    return barrier


@untimed
@given(st.lists(st.tuples(spans, spans, st.booleans()), max_size=8))
def test_every_dependency_has_a_barrier_that_covers_it(commands):
    hazards, unordered = Hazards(), []  # for each earlier command, the kinds that may pass it
    for reads, writes, copy in commands:
        barrier = place(hazards, reads, writes, copy)
        for _, _, was_copy, may_pass in unordered:
            if barrier == "full":
                may_pass.clear()
            elif barrier == "compute" and not was_copy:
                may_pass.discard("dispatch")
        touched, written = as_set(reads + writes), as_set(writes)
        for touched_before, written_before, _, may_pass in unordered:
            if touched & written_before or written & touched_before:
                assert ("copy" if copy else "dispatch") not in may_pass
        unordered.append((touched, written, copy, {"copy", "dispatch"}))


@pytest.mark.parametrize(
    "reads, writes, barrier",
    [
        ([(0, 8)], [(16, 8)], None),
        ([(15, 1)], [], "compute"),
        ([], [(7, 1)], "compute"),
        ([], [(8, 1)], "compute"),
    ],
    ids=["neighbours", "read after write", "write after read", "write after write"],
)
def test_dispatches_get_the_cheapest_barrier(reads, writes, barrier):
    hazards = Hazards()
    assert place(hazards, reads=[(0, 8)], writes=[(8, 8)]) is None
    assert place(hazards, reads, writes) == barrier


def test_a_copy_waits_for_a_dispatch_behind_a_compute_barrier():
    hazards = Hazards()
    barriers = [place(hazards, writes=[(at, 8)]) for at in (0, 8, 8)]
    assert barriers == [None, None, "compute"]
    assert place(hazards, reads=[(0, 8)], copy=True) == "full"
    assert place(hazards, reads=[(8, 8)], copy=True) is None


def test_tracking_is_bounded():
    hazards = Hazards()
    barriers = [place(hazards, writes=[(2 * at, 1)]) for at in range(MAX_EDGES)]
    assert 1 <= barriers.count("compute") <= 4


def memory_types(*rows):
    return [MemoryType(number, *row) for number, row in enumerate(rows)]


DISCRETE = memory_types(
    (0, 1, 64 * GIB),
    (LOCAL | VISIBLE | COHERENT, 2, 256 * MIB),
    (LOCAL | 0x40, 0, 8 * GIB),  # AMD's device-coherent memory
    (LOCAL | VISIBLE | COHERENT, 0, 8 * GIB),
    (LOCAL, 0, 8 * GIB),
    (VISIBLE | COHERENT, 1, 64 * GIB),
    (VISIBLE | COHERENT | CACHED, 1, 64 * GIB),
)


def test_tensors_go_to_the_largest_device_heap():
    assert heaps.for_tensors(DISCRETE).number == 4
    assert heaps.for_tensors(DISCRETE, allowed=0b1101111).number == 3
    with pytest.raises(DeviceError):
        heaps.for_tensors(DISCRETE, allowed=0b1100001)


def test_staging_goes_to_cached_host_memory():
    assert heaps.for_staging(DISCRETE).number == 6
    assert heaps.for_staging(DISCRETE, allowed=0b0111111).number == 5
    unified = memory_types((LOCAL | VISIBLE | COHERENT, 0, GIB), (LOCAL | VISIBLE | CACHED, 0, GIB))
    assert heaps.for_staging(unified).number == 1
