"""Every back end gives the IR the same meaning, and it is the one NumPy gives."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cache

import pytest

from anygemm.backends import simulator, vulkan, webgpu
from anygemm.backends.base import Backend
from tests.backends.vulkan_bench import addressed_adapter
from tests.lang.cases import CASES, Case, Runner

ADAPTERS = {it.id: it for it in [*simulator.adapters(), *vulkan.adapters(), *webgpu.adapters()]}
ADAPTERS |= {f"{it.id}-baseline": it for it in webgpu.adapters(baseline=True)}
ADAPTERS["vulkan-addressed"] = addressed_adapter()


@pytest.fixture(scope="module")
def opened() -> Iterator[Callable[[str], Backend]]:
    with ExitStack() as stack:
        yield cache(lambda device: stack.enter_context(closing(ADAPTERS[device].open())))


@pytest.mark.parametrize(
    ("device", "case"),
    [
        pytest.param(device, case, id=f"{device}-{case.name}")
        for device, adapter in ADAPTERS.items()
        for case in CASES
        if case.fits(adapter.caps)
    ],
)
def test_case(opened: Callable[[str], Backend], device: str, case: Case) -> None:
    case.check(Runner(opened(device)))


@pytest.mark.parametrize("interface", ["sim", "vulkan", "webgpu"])
def test_no_case_is_left_out(interface: str, pytestconfig: pytest.Config) -> None:
    devices = [adapter.caps for adapter in ADAPTERS.values() if adapter.caps.interface == interface]
    assert devices
    left_out = {case.name for case in CASES if not any(map(case.fits, devices))}
    if interface == "sim":
        assert not left_out
    elif interface == "webgpu":
        beyond = {"tiles", "pinnable_sizes", "f16_subnormals"}
        assert left_out == {case.name for case in CASES if beyond.intersection(case.needs)}
    elif not pytestconfig.getoption("--gpu"):  # a real GPU has what it has
        assert left_out <= {"subnormal_halves"}  # lavapipe makes no promise about them
