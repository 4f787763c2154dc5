"""`weight`: what it takes, and that the same bytes come back."""

import re

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import ArgumentError, FormatError
from anygemm.formats import FORMATS
from anygemm.layouts import LAYOUTS
from tests import oracle
from tests.oracle import Sample, gaussian

DEVICE = "sim:minimal"
SAMPLE = Sample.random("Q4_0", 6, 64)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", FORMATS)
def test_bytes_and_values_come_back_across_slabs(format, layout):
    k = oracle.ragged_k(format)
    sample, device = Sample.random(format, 150, k), oracle.simulated("minimal", max_grid=16)
    w = sample.on(device, layout)
    assert len(w._stored.slabs) > 1
    assert (w.shape, w.format, w.layout, w.device) == ((150, k), format, layout, device)
    np.testing.assert_array_equal(w.raw(), sample.raw, strict=True)
    np.testing.assert_array_equal(w.dequantize(), sample.values.astype(np.float32), strict=True)


@pytest.mark.parametrize("format", FORMATS)
def test_memory_on_vulkan_is_close_to_the_file(format):
    for n, k in [(576, 1536), (100, 512), (1001, 256)]:
        raw = FORMATS[format].random_rows(np.random.default_rng(0), n, k)
        held = (
            ag.weight(raw, format, (n, k), device="vulkan").nbytes - FORMATS[format].codebook_bytes
        )
        assert raw.size <= held <= 1.05 * raw.size


@pytest.mark.parametrize(
    "given",
    [bytes, bytearray, memoryview, np.ravel, np.asfortranarray],
    ids=lambda given: given.__name__,
)
def test_bytes_in_any_container(given):
    w = ag.weight(given(SAMPLE.raw), "q4_0", [6, np.int64(64)], device=DEVICE)
    np.testing.assert_array_equal(w.raw(), SAMPLE.raw)
    assert "Q4_0 [6, 64]" in repr(w)


def test_a_strided_memoryview():
    w = ag.weight(memoryview(SAMPLE.raw[::2]), "Q4_0", (3, 64), device=DEVICE)
    np.testing.assert_array_equal(w.raw(), SAMPLE.raw[::2])


@pytest.mark.parametrize(("format", "dtype"), [("F32", "f4"), ("F16", "f2")])
def test_floats_are_their_own_bytes(format, dtype):
    values = gaussian(7, 5, dtype=dtype).T
    np.testing.assert_array_equal(ag.weight(values, format, (5, 7), DEVICE).dequantize(), values)


def test_the_source_may_change_afterwards_on_vulkan():
    raw = SAMPLE.raw.copy()
    weights = [ag.weight(raw, "Q4_0", (6, 64), "vulkan", layout) for layout in LAYOUTS]
    raw[:] = 0
    for w in weights:
        np.testing.assert_array_equal(w.raw(), SAMPLE.raw)


@pytest.mark.parametrize(("rows", "layout"), [(16, "fragment"), (3, "rows")])
def test_a_stack_is_repacked_like_any_weight(rows, layout):
    sample = Sample.encoding(gaussian(2, 3, rows, 32), "Q5_1")
    w = sample.on("sim:nvidia")
    assert (w.shape, w.layout) == ((2, 3, rows, 32), layout)
    np.testing.assert_array_equal(w.raw(), sample.raw)
    np.testing.assert_array_equal(w.dequantize(), sample.values)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 0), (0, 3, 32), (2, 0, 32)])
def test_empty_weights(shape):
    w = ag.weight(b"", "Q8_0", shape, device="sim:nvidia")
    assert w.dequantize().shape == shape
    assert w.raw().shape == (*shape[:-1], shape[-1] // 32 * 34)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": (384,)}, r"\(n, k\)"),
        ({"shape": 384}, r"\(n, k\)"),
        ({"shape": (6.0, 64)}, r"\(n, k\)"),
        ({"shape": (-6, -64)}, r"\(n, k\)"),
        ({"shape": (64, 6)}, "whole blocks of 32"),
        ({"shape": (7, 64)}, "252 bytes, and 216"),
        ({"raw": gaussian(6, 64)}, "uint8"),
        ({"raw": "weights.gguf"}, "uint8"),
        ({"raw": None}, "uint8"),
        ({"raw": [[1], [1, 2]]}, "uint8|array"),
        ({"raw": gaussian(6, 64), "format": "F16"}, "float32"),
        ({"raw": gaussian(64, 6), "format": "F32"}, "Transpose"),
        ({"layout": "columns"}, "k_major"),
        ({"layout": ["rows"]}, "k_major"),
        ({"device": "tpu"}, "no device"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"raw": SAMPLE.raw, "format": "Q4_0", "shape": (6, 64), "device": DEVICE}
    with pytest.raises(ArgumentError, match=message):
        ag.weight(**arguments | changes)


def test_an_unknown_format():
    with pytest.raises(FormatError, match="Q9_9"):
        ag.weight(SAMPLE.raw, "Q9_9", (6, 64), device=DEVICE)


@pytest.mark.parametrize(
    ("format", "right", "given"),
    [
        ("Q4_K", (512, 256), (256, 512)),
        ("BF16", (3, 5), (5, 3)),
        ("Q8_0", (32, 2, 64), (64, 2, 32)),
        ("Q8_0", (2, 32, 64), (2, 64, 32)),
    ],
)
def test_rows_that_fit_the_other_order_are_refused(format, right, given):
    raw = np.zeros((*right[:-1], FORMATS[format].row_bytes(right[-1])), np.uint8)
    with pytest.raises(ArgumentError, match=re.escape(f"Pass {right}")):
        ag.weight(raw, format, given, DEVICE)
    assert ag.weight(raw, format, right, DEVICE).shape == right
    assert ag.weight(raw.ravel(), format, given, DEVICE).shape == given


def test_a_row_of_raw_may_be_a_block():
    w = ag.weight(SAMPLE.raw.reshape(-1, 18), "Q4_0", (6, 64), DEVICE)
    np.testing.assert_array_equal(w.raw(), SAMPLE.raw)
