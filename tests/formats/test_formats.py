"""Each format describes its block as `gguf` does, and decodes every weight of it."""

import gguf
import numpy as np
import pytest

from anygemm.core.errors import FormatError
from anygemm.formats import FORMATS, find_format
from anygemm.formats.quads import Scaled
from tests import oracle
from tests.oracle import Sample

QUANTISED = [name for name, format in FORMATS.items() if not format.element_bytes]


def test_every_format_that_gguf_decodes_is_registered():
    names = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS
        IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4 NVFP4"""
    assert set(names.split()) <= set(FORMATS)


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

    def halves():
        bits = np.linspace(1, 0x7BFF, n).astype("<u2") | rng.integers(0, 2, n, "<u2") << 15
        return bits[:, None]

    for offset, _ in format.typical_scales:
        raw[:, offset : offset + 2] = halves().view(np.uint8)
    if name == "IQ1_M":  # its f16 lies in four nibbles
        raw[:, 49::2] = raw[:, 49::2] & 15 | (halves() >> np.arange(0, 16, 4) & 15) << 4
    if name == "MXFP4":  # the ends of its range have a test of their own
        raw[:, 0] = np.linspace(12, 242, n)
    if name == "NVFP4":
        raw[:, :4] = np.resize(np.arange(256), (n, 4))
    return Sample(raw, name)


def assert_decodes(sample, device, kernel, tolerance):
    """The identity picks each weight out."""
    identity = np.eye(sample.values.shape[1], dtype=np.float32)
    y, _ = oracle.guarded(identity, sample.on(device), kernel)
    largest = abs(sample.values).max(axis=1, keepdims=True)
    assert (abs(y.T - sample.values) <= tolerance * largest).all()


@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.parametrize(
    ("profile", "subnormals", "kernel", "tolerance"),
    [
        ("minimal", False, "packed", 3e-7),
        ("nvidia", True, "packed", 3e-7),
        ("nvidia", False, "direct", 1.5e-3),
        ("nvidia", True, "direct", 1.5e-3),
    ],
)
def test_every_weight_decodes_from_any_bits(name, profile, subnormals, kernel, tolerance):
    """To f32 and to f16; some formats take a shorter way where subnormal f16 are kept."""
    device = oracle.simulated(profile, f16_subnormals=subnormals)
    assert_decodes(any_bits(name, 64), device, kernel, tolerance)


@pytest.mark.parametrize("name", QUANTISED)
def test_signed_bytes_are_the_codes(name, monkeypatch):
    for kind in Scaled.__subclasses__():
        monkeypatch.setattr(kind, "centred", Scaled.centred)  # which decodes from them
    assert_decodes(any_bits(name, 64), oracle.simulated("minimal"), "packed", 3e-7)


@pytest.mark.parametrize("name", [name for name in QUANTISED if FORMATS[name].codebook])
@pytest.mark.parametrize("kernel", ["matvec", "few_rows"])
def test_every_entry_of_a_codebook(name, kernel):
    """With 32 look-ups for each entry, on average."""
    k = FORMATS[name].codebook.length
    k += -k % 256
    oracle.check(oracle.gaussian(2, k), Sample.random(name, 256, k), "sim:nvidia", kernel)


@pytest.mark.parametrize("kernel", oracle.kernels_on("sim:nvidia"))
@pytest.mark.parametrize(("exponents", "x_scale"), [(range(8), 1e30), (range(245, 253), 1e-30)])
def test_mxfp4_at_the_ends_of_f32(kernel, exponents, x_scale):
    raw = any_bits("MXFP4", 16).raw
    raw[:, 0] = np.resize(exponents, 16)
    x = oracle.gaussian(3, 32) * np.float32(x_scale)
    oracle.check(x, Sample(raw, "MXFP4"), "sim:nvidia", kernel, norm=False)


@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.parametrize("kernel", oracle.kernels_on("sim:nvidia"))
def test_scales_of_any_size_on_every_kernel(name, kernel):
    sample = any_bits(name, 48)
    oracle.check(oracle.gaussian(3, FORMATS[name].block), sample, "sim:nvidia", kernel, norm=False)


@pytest.mark.parametrize(
    "name", [it for it in QUANTISED if it.startswith(("IQ", "MX", "Q4_K", "Q6"))]
)
def test_small_blocks_beside_large_ones_keep_their_precision(name):
    format, rng = FORMATS[name], np.random.default_rng(6)
    blocks = rng.integers(0, 256, (2 * 32, format.block_bytes), dtype=np.uint8)
    format.make_typical(blocks, np.resize([1.0, 256.0], (len(blocks), 1)))
    x = oracle.gaussian(3, 2 * format.block)
    x[:, format.block :] = 0
    oracle.check(x, Sample(blocks.reshape(32, -1), name), "sim:nvidia", "few_rows")


@pytest.mark.parametrize("layout", ["rows", "fragment"])
@pytest.mark.parametrize("kernel", oracle.kernels_on("sim:nvidia"))
def test_each_slab_has_its_codebook(kernel, layout):
    device = oracle.simulated("nvidia", max_binding_bytes=32 << 10)
    plan = oracle.check(
        oracle.gaussian(2, 256), Sample.random("IQ2_XS", 420, 256), device, kernel, layout
    )
    assert len(plan.problem.w.slabs) > 1


def test_names_are_found_in_any_case():
    assert find_format("q4_k") is FORMATS["Q4_K"]


@pytest.mark.parametrize("name", ["Q4_K_M", "", None, 12])
def test_an_unknown_format_lists_the_known(name):
    with pytest.raises(FormatError, match="Q4_K, Q5_K"):
        find_format(name)
