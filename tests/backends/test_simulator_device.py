"""The simulator's profiles, and the limits that it holds programs and calls to."""

from dataclasses import replace

import numpy as np
import pytest

from anygemm import lang
from anygemm.backends.base import Binding
from anygemm.backends.simulator import SimulationError, Simulator, adapters, load_profile
from anygemm.core.caps import Caps
from anygemm.core.errors import ArgumentError, OutOfMemoryError
from anygemm.lang import Builder, Matrix, MatrixType, f16, f32, u32

A = MatrixType("f16", 16, 16, "a")


def simulator(name, **limits):
    profile = load_profile(name)
    return Simulator(replace(profile, caps=replace(profile.caps, **limits)))


def contents(device, buffer, dtype, count):
    result = np.empty(count, dtype)
    device.read(buffer, 0, result.view(np.uint8))
    return result


def test_adapters_hide_their_element_orders():
    found = adapters()
    names = ["nvidia", "ampere", "apple", "arc", "rdna2", "rdna3", "rdna4", "xe", "xe2", "minimal"]
    assert [adapter.id for adapter in found] == [f"sim:{name}" for name in names]
    assert [len(adapter.caps.tiles) for adapter in found] == [3, 3, 0, 1, 0, 1, 1, 0, 1, 0]
    for adapter in found:
        assert adapter.open().caps == adapter.caps
        assert all(tile.orders is None for tile in adapter.caps.tiles)


def test_minimal_has_only_what_vulkan_guarantees():
    caps = load_profile("minimal").caps
    assert caps == Caps(caps.name, "sim", "simulated", "other", caps.driver, caps.memory_bytes)


def test_an_unknown_profile_lists_the_known():
    with pytest.raises(ArgumentError, match="rdna3"):
        load_profile("voodoo")


def nvidia_places(of, lane, lanes):
    g, t = divmod(lane, 4)
    places = [(g + r, 2 * t + c) for r in (0, 8) for c in (0, 1, 8, 9)]
    if of.use == "b":
        places = [place[::-1] for place in places]
    return [(row, column) for row, column in places if row < of.rows and column < of.columns]


def rdna3_places(of, lane, lanes):
    if of.use == "sum":
        return [(row, lane % 16) for row in range(lane // 16, 16, lanes // 16)]
    return [(lane % 16, k) if of.use == "a" else (k, lane % 16) for k in range(16)]


def rdna4_places(of, lane, lanes):
    places = [((0, 8, 4, 12)[lane // 16] + e, lane % 16) for e in range(256 // lanes)]
    return [place[::-1] for place in places] if of.use == "a" else places


def intel_places(of, lane, lanes):
    """Words of two neighbouring k, or of one sum, are dealt to the lanes row by row."""
    rows, columns = range(of.rows), range(of.columns)
    words = {
        "a": [[(r, k), (r, k + 1)] for r in rows for k in columns[::2]],
        "b": [[(k, c), (k + 1, c)] for k in rows[::2] for c in columns],
        "sum": [[(r, c)] for r in rows for c in columns],
    }
    return [place for word in words[of.use][lane::lanes] for place in word]


def probe(device, of, lanes):
    """The places that each lane holds, found as the runtime finds them."""
    with Builder("probe", lanes, subgroup_size=lanes) as b:
        matrix = b.buffer("indices", of.scalar).load_matrix(of, 0, of.columns)
        out = b.buffer("out", u32, writable=True)
        with lang.loop(0, Matrix.length(of)) as e:
            out[b.lane * 16 + e] = matrix[e].to(u32)
    indices, found = device.allocate(1024), device.allocate(4096)
    device.write(indices, 0, np.arange(256, dtype={"f16": "f2", "f32": "f4"}[of.kind]).view("u1"))
    bindings = [Binding(indices, 0, 1024), Binding(found, 0, 4096)]
    device.run([device.bind(device.compile(b.program), bindings, [], (1, 1, 1))])
    held = contents(device, found, np.int32, lanes * 16).reshape(lanes, 16).tolist()
    return [[divmod(index, of.columns) for index in lane if index >= 0] for lane in held]


@pytest.mark.parametrize(
    ("name", "lanes", "places"),
    [
        ("nvidia", 32, nvidia_places),
        ("rdna3", 64, rdna3_places),
        ("rdna3", 32, rdna3_places),
        ("rdna4", 64, rdna4_places),
        ("rdna4", 32, rdna4_places),
        ("arc", 8, intel_places),
        ("arc", 32, intel_places),
        ("xe2", 16, intel_places),
    ],
)
def test_probing_finds_the_hardwares_element_order(name, lanes, places):
    device = simulator(name)
    for tile in device.caps.tiles:
        for of in (
            MatrixType("f16", tile.m, tile.k, "a"),
            MatrixType("f16", tile.k, tile.n, "b"),
            MatrixType("f32", tile.m, tile.n, "sum"),
        ):
            assert probe(device, of, lanes) == [places(of, lane, lanes) for lane in range(lanes)]


@pytest.mark.parametrize("lanes", [4, 8, 16, 32, 64, 128])
def test_any_subgroup_size_even_with_a_partial_subgroup(lanes):
    device = simulator("apple", subgroup_size=lanes)
    with Builder("count", 72) as b:
        out, count = b.buffer("out", u32, writable=True), lang.subgroup_add(lang.typed(1, u32))
        out[b.subgroup * b.subgroup_size + b.lane] = count
    buffer = device.allocate(288)
    device.run([device.bind(device.compile(b.program), [Binding(buffer, 0, 288)], [], (1, 1, 1))])
    expected = [min(lanes, 72 - seat // lanes * lanes) for seat in range(72)]
    assert contents(device, buffer, np.uint32, 72).tolist() == expected


def multiply_16x16x8(b):
    left, right = MatrixType("f16", 16, 8, "a"), MatrixType("f16", 8, 16, "b")
    lang.muladd(*(Matrix.splat(of, 0) for of in (left, right, MatrixType("f32", 16, 16, "sum"))))


@pytest.mark.parametrize(
    ("name", "options", "trace", "message"),
    [
        ("minimal", {"invocations": 129}, None, "129 invocations"),
        ("minimal", {}, lambda b: b.shared("s", f32, 4097), "16388 bytes of shared memory"),
        ("minimal", {}, lambda b: [b.buffer(n, f32) for n in "abcde"], "5 bindings"),
        ("minimal", {}, lambda b: [b.param(f"p{n}") for n in range(33)], "33 params"),
        ("minimal", {}, lambda b: b.invocation.to(f16), "uses f16"),
        ("minimal", {}, lambda b: b.lane, "needs subgroups"),
        ("minimal", {}, lambda b: lang.subgroup_max(b.invocation), "needs subgroups"),
        ("minimal", {}, lambda b: lang.dot4(b.invocation, b.invocation), "int8_dot"),
        ("apple", {"f16_subnormals": True}, None, "f16_subnormals"),
        ("apple", {"subgroup_size": 32}, lambda b: Matrix.splat(A, 0), "needs matrix tiles"),
        ("nvidia", {"subgroup_size": 64}, None, "not pinnable"),
        ("nvidia", {"subgroup_size": 32, "invocations": 48}, None, "do not fill"),
        ("nvidia", {}, lambda b: Matrix.length(A), "pinned subgroup size"),
        ("nvidia", {"subgroup_size": 32}, multiply_16x16x8, "no tile"),
        ("nvidia", {"subgroup_size": 32}, lambda b: Matrix.splat(A, 0)[8], "a lane holds 8"),
        ("nvidia", {"subgroup_size": 32}, lambda b: Matrix.build(A, [b.lane.to(f16)]), "holds 8"),
        ("xe", {"subgroup_size": 8, "invocations": 1024}, None, "128 subgroups"),
        ("arc", {"subgroup_size": 16}, lambda b: Matrix.splat(A, 0), "no tile"),
        ("xe2", {"subgroup_size": 32}, lambda b: Matrix.length(replace(A, rows=4)), "at 32 lanes"),
    ],
)
def test_compile_refuses_what_the_device_lacks(name, options, trace, message):
    with Builder("greedy", **{"invocations": 64, **options}) as b:
        if trace:
            trace(b)
    with pytest.raises(SimulationError, match=f"`greedy`.*{message}"):
        simulator(name).compile(b.program)


def test_compile_accepts_a_program_at_every_limit():
    with Builder("full", 128) as b:
        b.shared("s", f32, 4096)
        for name in "abcd":
            b.buffer(name, f32)
        for number in range(32):
            lang.pack_half(lang.unpack_half(b.param(f"p{number}")))
    simulator("minimal").compile(b.program)


def increment(device):
    with Builder("increment", 1) as b:
        data = b.buffer("data", u32, writable=True)
        x, y, z = b.workgroup
        index = (z * 3 + y) * 2 + x
        data[index] = data[index] + b.param("amount") + index
    return device.compile(b.program)


@pytest.mark.parametrize(
    ("offset", "size", "params", "grid", "message"),
    [
        (0, 516, [1], (1, 1, 1), "516 bytes bound to `data`"),
        (16, 16, [1], (1, 1, 1), "not aligned to 256"),
        (0, 6, [1], (1, 1, 1), "multiple of 4"),
        (0, 0, [1], (1, 1, 1), "multiple of 4"),
        (768, 260, [1], (1, 1, 1), "bytes 768 to 1028"),
        (0, 16, [], (1, 1, 1), "0 values given for 1 params"),
        (0, 16, [-1], (1, 1, 1), "no u32"),
        (0, 16, [1], (1, 65536, 1), "grid"),
    ],
)
def test_bind_refuses_what_passes_a_limit(offset, size, params, grid, message):
    device = simulator("minimal", max_binding_bytes=512)
    with pytest.raises(SimulationError, match=f"`increment`.*{message}"):
        device.bind(increment(device), [Binding(device.allocate(1024), offset, size)], params, grid)


def test_a_recording_runs_each_time_until_its_buffer_is_freed():
    device = simulator("nvidia")
    buffer = device.allocate(112)
    launch = device.bind(increment(device), [Binding(buffer, 16, 96)], [10], (2, 3, 4))
    recording = device.record([[launch], [launch]])
    device.replay(recording)
    assert device.time(recording) > 0
    expected = [-1] * 4 + [-1 + 4 * (10 + index) for index in range(24)]  # new memory is all ones
    assert contents(device, buffer, np.int32, 28).tolist() == expected
    device.free(buffer)
    for use in (lambda: device.replay(recording), lambda: device.free(buffer)):
        with pytest.raises(SimulationError, match="freed buffer"):
            use()


def test_memory_runs_out_and_comes_back():
    device = simulator("minimal", memory_bytes=1024)
    first = device.allocate(768)
    with pytest.raises(OutOfMemoryError, match="512 bytes needed, 256 free"):
        device.allocate(512)
    device.free(first)
    device.allocate(1024)


def test_closing_frees_everything_and_may_be_repeated():
    device = simulator("minimal")
    buffer = device.allocate(16)
    device.close()
    device.close()
    with pytest.raises(SimulationError, match="freed buffer"):
        contents(device, buffer, np.uint8, 16)
    with pytest.raises(SimulationError, match="closed"):
        device.allocate(16)
