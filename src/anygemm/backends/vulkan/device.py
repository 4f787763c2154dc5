"""The logical device: the features it is opened with, and the lives of its objects."""

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any

from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan.conventions import array, chain, check, error_for
from anygemm.backends.vulkan.physical import (
    DOT_PRODUCT,
    HOST_MEMORY,
    MATRICES,
    SIZE_CONTROL,
    STATISTICS,
    PhysicalDevice,
)
from anygemm.core.errors import DeviceError, DeviceLostError
from anygemm.core.interrupts import uninterrupted

Destroy = Callable[..., None]


class Device:
    """An open device, which owns every object made through `create`."""

    def __init__(self, physical: PhysicalDevice) -> None:
        self.physical = physical
        self.handle = _open(physical)
        find = physical.calls.vkGetDeviceProcAddr  # its commands skip the loader's dispatch
        self.calls = vk.DeviceCalls(lambda name: find(self.handle, name))
        self.closed = False
        self.lost = False
        self.garbage: deque[Callable[[], None]] = deque()
        """Releases for `collect` to make. A finaliser, on whatever thread, may only append here."""
        self.objects: dict[Owned, Destroy] = {}

    def require_usable(self) -> None:
        if self.closed:
            raise DeviceError("The device is closed. Open it again.")
        if self.lost:
            raise DeviceLostError("The device was lost, and what it held is gone. Open it again.")

    def check(self, result: int, doing: str) -> None:
        if result < 0:
            self.lost |= result == vk.ERROR_DEVICE_LOST
            raise error_for(result, doing)

    def create(self, make: Callable[..., int], destroy: Destroy, info: Any, doing: str) -> "Owned":
        """An object that lasts until it is destroyed or the device closes."""
        handle = ctypes.c_uint64()
        self.check(make(self.handle, info, None, handle), doing)
        return Owned(self, destroy, handle.value)

    @uninterrupted
    def collect(self) -> None:
        while self.garbage:
            self.garbage.popleft()()

    def close(self) -> None:
        self.calls.vkDeviceWaitIdle(self.handle)  # returns in finite time on a lost device too
        for owned in reversed(list(self.objects)):
            owned.destroy()
        self.calls.vkDestroyDevice(self.handle, None)


class Owned:
    """The handle of one object of a device."""

    __slots__ = ("_device", "handle")

    def __init__(self, device: Device, destroy: Destroy, handle: int) -> None:
        self._device, self.handle = device, handle
        device.objects[self] = destroy

    def destroy(self) -> None:
        self._device.objects.pop(self)(self._device.handle, self.handle, None)


def _open(physical: PhysicalDevice) -> int:
    """Enable what `Caps` promises and no more: robust buffer access, above all, costs speed."""
    caps = physical.caps
    optional: dict[bytes, vk.Tagged] = {}
    if caps.pinnable_sizes:
        optional[SIZE_CONTROL] = vk.PhysicalDeviceSubgroupSizeControlFeatures(
            subgroupSizeControl=True, computeFullSubgroups=True
        )
    if caps.int8_dot:
        optional[DOT_PRODUCT] = vk.PhysicalDeviceShaderIntegerDotProductFeatures(
            shaderIntegerDotProduct=True
        )
    if caps.tiles:
        optional[MATRICES] = vk.PhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True)
    if physical.has_statistics:
        optional[STATISTICS] = vk.PhysicalDevicePipelineExecutablePropertiesFeaturesKHR(
            pipelineExecutableInfo=True
        )
    features_1_1 = vk.PhysicalDeviceVulkan11Features(storageBuffer16BitAccess=caps.f16)
    features_1_2 = vk.PhysicalDeviceVulkan12Features(
        timelineSemaphore=True,
        bufferDeviceAddress=physical.has_addresses,
        shaderFloat16=caps.f16,
        shaderSubgroupExtendedTypes=physical.features_1_2.shaderSubgroupExtendedTypes,
        vulkanMemoryModel=bool(caps.tiles),
        vulkanMemoryModelDeviceScope=bool(caps.tiles),
    )
    # The specification requires the portability subset to be enabled wherever it is offered.
    wanted = {*optional, b"VK_KHR_portability_subset"}
    if physical.import_alignment:
        wanted.add(HOST_MEMORY)
    extensions = sorted(wanted & physical.extensions)
    queue = vk.DeviceQueueCreateInfo(
        queueFamilyIndex=physical.queue_family,
        queueCount=1,
        pQueuePriorities=array(ctypes.c_float, [1.0]),
    )
    info = vk.DeviceCreateInfo(
        queueCreateInfoCount=1,
        pQueueCreateInfos=ctypes.pointer(queue),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=array(ctypes.c_char_p, extensions),
    )
    chain(info, features_1_1, features_1_2, *optional.values())
    handle = ctypes.c_void_p()
    check(
        physical.calls.vkCreateDevice(physical.handle, info, None, handle), f"opening {caps.name}"
    )
    assert handle.value is not None
    return handle.value
