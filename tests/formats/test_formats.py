"""Each format describes its block as `gguf` does, and decodes every weight of it."""

import gguf
import numpy as np
import pytest

from anygemm.core.errors import FormatError
from anygemm.formats import FORMATS, find_format
from tests import oracle
from tests.oracle import Sample

QUANTISED = [name for name, format in FORMATS.items() if not format.element_bytes]


def test_the_formats_of_real_files_are_registered():
    older = {"F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"}
    assert older | {"Q4_K", "Q5_K", "Q6_K"} <= set(FORMATS)


@pytest.mark.parametrize("name", FORMATS)
def test_sizes_are_those_of_the_file(name):
    block, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert FORMATS[name].row_bytes(7 * block) == 7 * nbytes
    assert FORMATS[name].block * nbytes == FORMATS[name].block_bytes * block


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_fields_and_octets_cover_a_block_once(format):
    held = [at + i for field in format.fields for at in field.offsets for i in range(field.size)]
    assert sorted(held) == list(range(format.block_bytes))
    starts = [run + octet for run in format.run_starts for octet in format.octets]
    assert sorted(starts) == list(range(0, format.block, 8))


@pytest.mark.parametrize("name", FORMATS)
def test_random_rows_are_like_real_weights(name):
    values = Sample(FORMATS[name].random_rows(np.random.default_rng(0), 64, 512), name).values
    assert values.shape == (64, 512)
    assert 0.005 < values.std() < 0.08
    assert abs(values.mean()) < values.std() / 4


def any_bits(name, n):
    """One block a row, with scales of either sign that range from subnormal to the largest."""
    format, rng = FORMATS[name], np.random.default_rng(5)
    raw = rng.integers(0, 256, (n, format.block_bytes), dtype=np.uint8)
    raw[0], raw[1] = 0, 0xFF
    for offset, _ in format.typical_scales:
        bits = np.linspace(1, 0x7BFF, n).astype("<u2") | rng.integers(0, 2, n, "<u2") << 15
        raw[:, offset : offset + 2] = bits[:, None].view(np.uint8)
    return Sample(raw, name)


@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.parametrize(
    ("device", "kernel", "tolerance"),
    [("sim:minimal", "packed", 3e-7), ("sim:nvidia", "direct", 1.5e-3)],
)
def test_every_weight_decodes_from_any_bits(name, device, kernel, tolerance):
    """The identity picks each weight out, through the f32 decoding and through the f16."""
    sample = any_bits(name, 48)
    identity = np.eye(FORMATS[name].block, dtype=np.float32)
    y, _ = oracle.guarded(identity, sample.on(device), kernel)
    largest = abs(sample.values).max(axis=1, keepdims=True)
    assert (abs(y.T - sample.values) <= tolerance * largest).all()


@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.parametrize("kernel", oracle.kernels_on("sim:nvidia"))
def test_scales_of_any_size_on_every_kernel(name, kernel):
    sample = any_bits(name, 48)
    oracle.check(oracle.gaussian(3, FORMATS[name].block), sample, "sim:nvidia", kernel, norm=False)


def test_names_are_found_in_any_case():
    assert find_format("q4_k") is FORMATS["Q4_K"]


@pytest.mark.parametrize("name", ["Q4_K_M", "", None, 12])
def test_an_unknown_format_lists_the_known(name):
    with pytest.raises(FormatError, match="Q4_K, Q5_K"):
        find_format(name)
