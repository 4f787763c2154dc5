"""What docs/formats.md says is true, and its example works."""

import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import anygemm as ag
from anygemm.formats import FORMATS
from anygemm.kernels import KERNELS, STORED_KERNELS
from anygemm.layouts import LAYOUTS
from anygemm.planner import plan
from tests import oracle

PAGE = (Path(__file__).parents[2] / "docs" / "formats.md").read_text("utf8")
ROWS = re.findall(r"^\| (\w+) \| ([\d.]+) \| (\d+) \| ([\d,]*) ?\| (yes)? ?\|$", PAGE, re.MULTILINE)
TABLE = {name: cells for name, *cells in ROWS}


def test_every_format_and_kernel_is_listed():
    assert [row[0] for row in ROWS] == list(FORMATS)
    listed = re.search(r"The kernels are (.+?)\.", PAGE, re.DOTALL)[1]
    assert set(re.findall(r"`(\w+)`", listed)) == set(STORED_KERNELS)


@pytest.mark.parametrize("name", FORMATS)
def test_sizes(name):
    format, (bits, block, codebook, _) = FORMATS[name], TABLE[name]
    assert float(bits) == 8 * format.block_bytes / format.block
    assert int(block) == format.block
    assert codebook == (f"{format.codebook_bytes:,}" if format.codebook else "")


@pytest.mark.parametrize("name", FORMATS)
def test_kernels(name):
    caps = oracle.caps_of("sim:nvidia")
    refused = re.findall(r"\w+", re.search(r"which refuse (.+?)\.", PAGE)[1])
    for kernel, m in product(KERNELS, (1, 16, 512)):
        problem = oracle.problem_of(m, name, 4096, 14336, caps, kernel=kernel, precision="int8")
        if name in refused and kernel.endswith("int8"):
            with pytest.raises(ag.Error, match="not integers"):
                plan(problem, caps)
        else:
            assert plan(problem, caps).kernel == kernel


@pytest.mark.parametrize("name", FORMATS)
def test_encoders(name):
    if TABLE[name][3] == "yes":
        assert ag.quantize(oracle.gaussian(1, 256), name).size == FORMATS[name].row_bytes(256)
    else:
        with pytest.raises(ag.Error, match=name):
            ag.quantize(oracle.gaussian(1, 256), name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_example_reaches_every_kernel(layout, monkeypatch):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    monkeypatch.setitem(FORMATS, "Q1_0", names["Q1_0"]())
    n, k = 21, 384
    raw = FORMATS["Q1_0"].random_rows(np.random.default_rng(0), n, k)
    blocks = raw.reshape(-1, 18)
    d, bits = blocks[:, :2].view("<f2"), np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    values = np.where(bits, d, -d).reshape(n, k).astype(float)

    x = oracle.gaussian(3, k)
    w = ag.weight(raw, "Q1_0", (n, k), device=oracle.simulated("nvidia"), layout=layout)
    for kernel in KERNELS:
        y, _ = oracle.guarded(x, w, kernel)
        oracle.assert_close(y, x, values, oracle.precision_of(kernel))
    # A driver's first use of a shader is checked against the format's own `values`.
    w = ag.weight(raw, "Q1_0", (n, k), device="vulkan", layout=layout)
    oracle.assert_close(ag.linear(x, w, kernel="matvec"), x, values, "f32")
    np.testing.assert_array_equal(w.dequantize(), values)
