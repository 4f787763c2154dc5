"""The kernel that multiplies codes as they are."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import KernelError
from anygemm.formats import FORMATS
from anygemm.kernels.matmul.parts.codes import groups_of
from tests import oracle
from tests.formats.test_formats import any_bits
from tests.kernels import test_fused_products as fused
from tests.oracle import Sample, configured, gaussian, ragged_k

DEVICE = "sim:nvidia"


def small(splits=1, **fields):
    return configured("one_token", DEVICE, splits, **{"subgroups": 3, "workgroups": 2} | fields)


@pytest.mark.parametrize("name", [name for name, it in FORMATS.items() if groups_of(it)])
def test_every_format_of_bit_fields_with_scales_of_any_size(name):
    k = ragged_k(name)
    oracle.check(gaussian(1, k), Sample.random(name, 35, k), DEVICE, small(), "fragment")
    x = gaussian(1, FORMATS[name].block)
    oracle.check(x, any_bits(name, 48), DEVICE, small(), norm=False)


@pytest.mark.parametrize(
    ("m", "n", "k", "fields", "layout"),
    [
        (1, 200, 768, {}, "fragment"),  # several rounds of workgroups
        (2, 20, 2304, {"subgroups": 4, "block_k": 2304}, "k_major"),
        (1, 17, 2816, {"subgroups": 11, "workgroups": 9}, "rows"),
        (1, 50, 1280, {"block_k": 512}, "fragment"),  # which splits K
    ],
)
def test_items_are_shared_out_whatever_the_shape(m, n, k, fields, layout):
    oracle.check(gaussian(m, k), Sample.random("Q4_K", n, k), DEVICE, small(**fields), layout)


@pytest.mark.parametrize(("prologue", "format"), [("norm", "Q8_0"), ("silu", "Q6_K")])
def test_prologues_need_no_other_dispatch(prologue, format):
    plan = fused.check(DEVICE, small(), prologue, "y", m=1, format=format)
    assert fused.names(plan) == ["one_token"]


@pytest.mark.parametrize("size", [1e-30, 1e34])
def test_each_span_of_x_has_its_own_range(size):
    x = gaussian(1, 768) * np.float32(size) * np.float32([1, 1e-3, 0]).repeat(256)
    oracle.check(x, Sample.random("Q5_K", 32, 768), DEVICE, small())


def test_other_formats_are_refused_by_name():
    with pytest.raises(KernelError, match="bit fields"):
        ag.linear(gaussian(1, 32), Sample.random("F16", 4, 32).on(DEVICE), kernel="one_token")
