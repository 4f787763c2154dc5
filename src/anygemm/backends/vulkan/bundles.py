"""Launches that recur together, written once into a secondary command buffer.

Writing each of a product's three dispatches anew doubled the host time of an eager call on NVIDIA.
"""

import ctypes
from collections.abc import Sequence

from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan.commands import CommandPool, write_dispatches
from anygemm.backends.vulkan.device import Device
from anygemm.backends.vulkan.hazards import Hazards, united
from anygemm.backends.vulkan.launches import Launch


class Bundle:
    """Its first launch owns it, and the queue holds that while it runs."""

    def __init__(self, device: Device, pool: CommandPool, launches: Sequence[Launch]) -> None:
        self._idle, self._commands = pool.idle, [pool.begin()]
        write_dispatches(device.calls, self._commands[0], launches, Hazards())
        device.check(device.calls.vkEndCommandBuffer(self._commands[0]), "recording commands")
        self.followers = launches[1:]
        self.footprint = united(launch.footprint for launch in launches)
        self.execute_args = 1, ctypes.byref(self._commands[0])

    def __del__(self) -> None:
        self._idle.extend(getattr(self, "_commands", ()))


class Bundler:
    def __init__(self, device: Device) -> None:
        self._device = device
        usage = vk.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
        self._pool = CommandPool(device, usage, vk.COMMAND_BUFFER_LEVEL_SECONDARY)

    def find(self, launches: Sequence[Launch]) -> Bundle | None:
        """The bundle of these launches, which is made the second time that they come."""
        if len(launches) < 2:
            return None
        first = launches[0]
        if first.bundle is None:
            if first.has_led:
                first.bundle = Bundle(self._device, self._pool, launches)
            first.has_led = True
        bundle: Bundle | None = first.bundle
        return bundle if bundle and bundle.followers == launches[1:] else None
