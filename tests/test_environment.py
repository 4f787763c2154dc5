"""The checks that other tests lean on are really in place: driver, layer and validator."""

import ctypes
import shutil
import subprocess
import sys

import pytest

# Has no anygemm in it, so that a failure points at the set-up. NumPy comes first because it
# brings in the system's C++ library, which may be older than the driver's own.
PROBE = """
import ctypes, numpy
vulkan = ctypes.CDLL("libvulkan.so.1")
instance, count = ctypes.c_void_p(), ctypes.c_uint32()
create_info = (ctypes.c_uint64 * 8)(1)
assert vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)) == 0
assert vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None) == 0
assert count.value == 1
print(open("/proc/self/maps").read())
vulkan.vkDestroyInstance(instance, None)
"""


@pytest.fixture(autouse=True)
def _needs_the_software_driver(pytestconfig: pytest.Config) -> None:
    if pytestconfig.getoption("--gpu"):
        pytest.skip("--gpu leaves the environment alone")


def test_this_process_finds_the_installed_loader() -> None:
    ctypes.CDLL("libvulkan.so.1")
    with open("/proc/self/maps") as maps:
        loaders = [line for line in maps if "libvulkan.so" in line]
    assert loaders
    assert all("/.drivers/" in line for line in loaders)


def test_a_subprocess_gets_the_driver_and_the_validation_layer() -> None:
    probe = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    assert probe.returncode == 0, probe.stderr
    assert "libvulkan_lvp" in probe.stdout
    assert "libVkLayer_khronos_validation" in probe.stdout


def test_the_spirv_validator_runs() -> None:
    validator = shutil.which("spirv-val")
    assert validator is not None
    subprocess.run([validator, "--version"], check=True, capture_output=True)
