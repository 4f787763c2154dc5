"""`Caps` from what drivers report, with the reports of hardware that is not here."""

import ctypes
from contextlib import closing
from types import SimpleNamespace

import pytest

from anygemm.backends import vulkan
from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan import heaps, instance
from anygemm.backends.vulkan.physical import MATRICES
from anygemm.core.caps import MatrixTile
from anygemm.core.errors import DeviceError, OutOfMemoryError
from anygemm.lang.spirv import FloatControls

STRUCTURES = {kind.TAG: kind for kind in vk.Tagged.__subclasses__() if "TAG" in vars(kind)}
F16, F32, INT8 = vk.COMPONENT_TYPE_FLOAT16_KHR, vk.COMPONENT_TYPE_FLOAT32_KHR, 3
FRAGMENT_STAGE, TRANSFER_QUEUE = 0x10, 0x4


def overwrite(structure, fields):
    for name, _ in structure._fields_:
        if name in fields:
            setattr(structure, name, fields[name])


def listing(rows):
    def command(*args):
        count, items = args[-2:]
        count.value = len(rows)
        for item, row in zip(items or (), rows, strict=False):
            overwrite(item, row)

    return command


@pytest.fixture
def report(monkeypatch):
    """The first adapter, once the driver's answers have these fields and lists in them."""
    real = instance.shared_instance()

    def report(extensions=None, families=None, shapes=None, **fields):
        def core(handle, properties):
            real.calls.vkGetPhysicalDeviceProperties(handle, properties)
            overwrite(properties, fields)
            overwrite(properties.limits, fields)

        def extended(command):
            def query(handle, head):
                command(handle, head)
                kind = STRUCTURES[ctypes.c_int32.from_address(head.pNext).value]
                overwrite(kind.from_address(head.pNext), fields)

            return query

        calls = SimpleNamespace(**vars(real.calls))
        calls.vkGetPhysicalDeviceProperties = core
        calls.vkGetPhysicalDeviceProperties2 = extended(calls.vkGetPhysicalDeviceProperties2)
        calls.vkGetPhysicalDeviceFeatures2 = extended(calls.vkGetPhysicalDeviceFeatures2)
        if extensions is not None:
            rows = [{"extensionName": name} for name in extensions]
            calls.vkEnumerateDeviceExtensionProperties = listing(rows)
        if families is not None:
            calls.vkGetPhysicalDeviceQueueFamilyProperties = listing(families)
        if shapes is not None:
            calls.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR = listing(shapes)
        edited = SimpleNamespace(
            calls=calls, version=real.version, physical_devices=real.physical_devices
        )
        monkeypatch.setattr(vulkan, "shared_instance", lambda: edited)
        return vulkan.adapters()[0]

    return report


def shape(m, n, k, operands=F16, sums=F32, scope=vk.SCOPE_SUBGROUP_KHR):
    types = {"AType": operands, "BType": operands, "CType": sums, "ResultType": sums}
    return {"MSize": m, "NSize": n, "KSize": k, "scope": scope, **types}


def test_an_nvidia_card(report):
    adapter = report(
        extensions=[MATRICES, b"VK_NV_shader_sm_builtins"],
        shapes=[
            shape(16, 16, 16),
            shape(16, 8, 8, sums=F16),
            shape(16, 8, 16),
            shape(16, 16, 32, operands=INT8),
            shape(64, 64, 16, scope=2),
            shape(16, 16, 16),
        ],
        vendorID=0x10DE,
        deviceType=vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
        driverName=b"NVIDIA",
        driverInfo=b"580.1",
        shaderSMCount=132,
        subgroupSize=32,
        minSubgroupSize=32,
        maxSubgroupSize=32,
        cooperativeMatrix=True,
        cooperativeMatrixSupportedStages=vk.SHADER_STAGE_COMPUTE_BIT,
        maxStorageBufferRange=2**32 - 1,
        maxMemoryAllocationSize=2**64 - 1,
        maxBufferSize=2**40,
    )
    caps = adapter.caps
    assert (adapter.id, caps.vendor, caps.kind) == ("vulkan:0", "nvidia", "discrete")
    assert (caps.driver, caps.multiprocessors, caps.pinnable_sizes) == ("NVIDIA 580.1", 132, (32,))
    assert caps.tiles == (MatrixTile(16, 16, 16), MatrixTile(16, 8, 16))
    assert caps.max_binding_bytes == min(2**32 - 16, caps.max_buffer_bytes)
    assert caps.memory_bytes - 2**20 < caps.max_buffer_bytes <= caps.memory_bytes


def test_an_integrated_gpu_fills_the_hosts_heap_after_its_own(report, monkeypatch):
    monkeypatch.setattr(heaps, "host_bytes", lambda types: 48 << 20)
    usual = heaps.for_tensors
    monkeypatch.setattr(heaps, "for_tensors", lambda *it: usual(*it)._replace(heap_bytes=64 << 20))
    assert report(deviceType=vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU).caps.memory_bytes == 64 << 20
    adapter = report(deviceType=vk.PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU)
    assert (adapter.caps.memory_bytes, adapter.caps.host_bytes) == (112 << 20, 0)
    with closing(adapter.open()) as backend:
        for _ in range(7):
            backend.allocate(16 << 20)
        with pytest.raises(OutOfMemoryError):
            backend.allocate(16 << 20)


def test_amd_counts_only_its_active_compute_units(report):
    caps = report(extensions=[b"VK_AMD_shader_core_properties2"], activeComputeUnitCount=60).caps
    assert (caps.multiprocessors, caps.tiles) == (60, ())


@pytest.mark.parametrize(
    "low, high, stages, sizes",
    [
        (8, 32, vk.SHADER_STAGE_COMPUTE_BIT, (8, 16, 32)),
        (32, 32, 0, (32,)),
        (32, 64, FRAGMENT_STAGE, ()),
    ],
)
def test_which_subgroup_sizes_can_be_pinned(report, low, high, stages, sizes):
    caps = report(minSubgroupSize=low, maxSubgroupSize=high, requiredSubgroupSizeStages=stages).caps
    assert caps.pinnable_sizes == sizes
    assert bool(caps.max_subgroups) == bool(sizes)


@pytest.mark.parametrize(
    "fields, lost",
    [
        ({"storageBuffer16BitAccess": False}, ["f16", "f16_subnormals", "tiles"]),
        ({"subgroupSupportedOperations": 1}, ["subgroup_size", "pinnable_sizes", "tiles"]),
        ({"computeFullSubgroups": False}, ["pinnable_sizes", "tiles"]),
        ({"vulkanMemoryModel": False}, ["tiles"]),
        (
            {"denormBehaviorIndependence": vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE},
            ["f16_subnormals"],
        ),
        ({"apiVersion": instance.VULKAN_1_2, "extensions": []}, ["int8_dot", "pinnable_sizes"]),
    ],
)
def test_a_missing_feature_takes_its_dependants_along(report, fields, lost):
    caps = report(shaderDenormPreserveFloat16=True, **fields).caps
    assert not any(getattr(caps, name) for name in lost)


ALL_FLOAT_CONTROLS = {
    "roundingModeIndependence": vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL,
    "denormBehaviorIndependence": vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL,
} | {
    f"shader{mode}Float{bits}": True
    for mode in ("RoundingModeRTE", "SignedZeroInfNanPreserve", "DenormPreserve")
    for bits in (16, 32, 64)
}
ALL_TIED = vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE
TIED_TO_64 = vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY
ROUNDING = "roundingModeIndependence"


@pytest.mark.parametrize(
    "fields, nearest, non_finite",
    [
        ({}, (16, 32), (16, 32)),
        ({"shaderSignedZeroInfNanPreserveFloat16": False}, (16, 32), (32,)),
        ({"shaderRoundingModeRTEFloat32": False}, (16,), (16, 32)),
        ({ROUNDING: ALL_TIED}, (16, 32, 64), (16, 32)),
        ({ROUNDING: ALL_TIED, "shaderRoundingModeRTEFloat32": False}, (), (16, 32)),
        ({ROUNDING: TIED_TO_64}, (16, 32, 64), (16, 32)),
        ({ROUNDING: TIED_TO_64, "shaderRoundingModeRTEFloat64": False}, (32,), (16, 32)),
    ],
)
def test_float_controls_are_those_offered(report, fields, nearest, non_finite):
    (physical,) = report(**ALL_FLOAT_CONTROLS | fields).open.args
    assert physical.float_controls == FloatControls(nearest, non_finite, ordered_products=True)


@pytest.mark.parametrize("offered", [False, True])
def test_subnormals_tied_to_64_bits_are_kept_for_both_or_neither(report, offered):
    fields = {"denormBehaviorIndependence": TIED_TO_64, "shaderDenormPreserveFloat64": offered}
    adapter = report(**ALL_FLOAT_CONTROLS | fields)
    assert adapter.caps.f16_subnormals == offered
    assert adapter.open.args[0].float_controls.subnormal == (16, 64)


@pytest.mark.parametrize(
    ("vendor", "offered", "used"), [(0x10DE, 1, True), (0x10DE, 0, False), (0x1002, 1, False)]
)
def test_addresses_are_used_where_offered_and_measured(report, vendor, offered, used):
    (physical,) = report(vendorID=vendor, bufferDeviceAddress=offered).open.args
    assert physical.has_addresses is used


def test_the_queue_is_the_first_that_computes_and_has_a_clock(report):
    families = [
        {"queueFlags": TRANSFER_QUEUE, "timestampValidBits": 64},
        {"queueFlags": vk.QUEUE_COMPUTE_BIT},
        {"queueFlags": vk.QUEUE_COMPUTE_BIT, "timestampValidBits": 36},
    ]
    for offered, expected in [(families, (2, 36)), (families[:2], (1, 0))]:
        (physical,) = report(families=offered).open.args
        assert (physical.queue_family, physical.timestamp_bits) == expected


def test_an_old_driver_is_refused_by_name(report):
    with pytest.raises(DeviceError, match=r"Voodoo is older than Vulkan 1\.2.*Install"):
        report(deviceName=b"Voodoo", apiVersion=1 << 22 | 1 << 12)


def test_a_missing_loader_names_its_package(monkeypatch):
    monkeypatch.setattr(instance, "_LOADER_NAMES", ("libvulkan-absent.so",))
    with pytest.raises(DeviceError, match=r"libvulkan-absent.*libvulkan1"):
        instance.Instance()
