"""The Vulkan back end, called through ctypes. Importing it loads no library."""

from functools import partial

from anygemm.backends.base import Adapter
from anygemm.backends.vulkan.backend import VulkanBackend
from anygemm.backends.vulkan.instance import DRIVER_REMEDY, shared_instance
from anygemm.backends.vulkan.physical import PhysicalDevice, UnusableDeviceError
from anygemm.core.errors import DeviceError

__all__ = ["adapters"]


def adapters() -> list[Adapter]:
    """The usable devices in the driver's order, without opening any."""
    instance = shared_instance()
    usable: list[Adapter] = []
    refusals = []
    for handle in instance.physical_devices():
        try:
            physical = PhysicalDevice(instance, handle)
        except UnusableDeviceError as refusal:
            refusals.append(str(refusal))
        else:
            opener = partial(VulkanBackend, physical)
            usable.append(Adapter(f"vulkan:{len(usable)}", physical.caps, opener))
    if not usable:
        cause = "; ".join(refusals) or "the drivers list none"
        raise DeviceError(f"Vulkan has no usable device: {cause}. {DRIVER_REMEDY}")
    return usable
