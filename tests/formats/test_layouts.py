"""Layouts only move bytes: alike on the host and on a device, and with an exact way back."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.formats import FORMATS
from anygemm.layouts import LAYOUTS, find_packing

EVERY = list(product(FORMATS, LAYOUTS))


def noise(format, rows, blocks):
    shape = rows, blocks * FORMATS[format].block_bytes
    return np.random.default_rng(shape).integers(1, 256, shape, dtype=np.uint8)


@pytest.mark.parametrize(("format", "layout"), EVERY)
@settings(derandomize=True, database=None, deadline=None, max_examples=10)
@given(rows=st.integers(1, 50), blocks=st.integers(1, 5))
def test_unpack_inverts_pack(format, layout, rows, blocks):
    packing, raw = find_packing(FORMATS[format], layout), noise(format, rows, blocks)
    data = packing.pack(raw)
    assert data.shape == (packing.data_bytes(rows, blocks * packing.format.block),)
    assert np.count_nonzero(data) == raw.size  # whatever is added is zero
    np.testing.assert_array_equal(packing.unpack(data, rows), raw)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_is_the_file(format):
    raw = noise(format, 5, 3)
    assert find_packing(FORMATS[format], "rows").pack(raw).tobytes() == raw.tobytes()


@pytest.mark.parametrize(("format", "layout"), [case for case in EVERY if case[1] != "rows"])
def test_repacked_weights_go_block_by_block_with_aligned_fields(format, layout):
    packing = find_packing(FORMATS[format], layout)
    block_of_byte = np.repeat(np.arange(3, dtype=np.uint8), packing.format.block_bytes)
    data = packing.pack(np.tile(block_of_byte, (64, 1)))
    np.testing.assert_array_equal(data, np.sort(data))
    for field in packing.format.fields:
        assert packing.placements[field.name].alignment == field.size


@pytest.mark.parametrize(("format", "layout"), EVERY)
@pytest.mark.parametrize("device", ["sim:minimal", "vulkan"])
def test_the_device_repacks_as_numpy_does(device, format, layout):
    packing, raw = find_packing(FORMATS[format], layout), noise(format, 37, 3)
    w = ag.weight(raw, format, (37, 3 * packing.format.block), device=device, layout=layout)
    want, (slab,) = packing.pack(raw), w._slabs[()].values()
    np.testing.assert_array_equal(w._engine.download(slab, 0, want.size), want)
    np.testing.assert_array_equal(w.raw(), raw)
