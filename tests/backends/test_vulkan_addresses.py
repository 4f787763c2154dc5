"""Buffers passed by address, in place of descriptors."""

import pytest

import anygemm as ag
from tests import dense_oracle
from tests.backends.vulkan_bench import addressed_adapter
from tests.oracle import Sample, check, gaussian


@pytest.mark.parametrize(("pushed_bytes", "descriptors"), [(256, False), (8, True)])
def test_products_are_right_whether_or_not_the_addresses_fit(pushed_bytes, descriptors):
    adapter = addressed_adapter()
    adapter.open.args[0].limits.maxPushConstantsSize = pushed_bytes
    device = ag.Device(adapter)
    try:
        check(gaussian(3, 512), Sample.random("Q4_K", 37, 512), device)
        for dtype in ("f2", "f4"):
            a, b = gaussian(9, 70, dtype=dtype), gaussian(70, 35, dtype=dtype)
            dense_oracle.check(device, a, b)
        assert bool(device._engine().backend._binder._sets) is descriptors
    finally:
        device.close()
