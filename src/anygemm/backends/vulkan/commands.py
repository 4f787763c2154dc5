"""Command buffers: where they come from, and how dispatches and barriers are written to them."""

import ctypes
from collections.abc import Iterable

from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan.device import Device
from anygemm.backends.vulkan.hazards import Barrier, Hazards
from anygemm.backends.vulkan.launches import Launch

CommandBuffer = ctypes.c_void_p


def _barrier(stages: int, writes: int, next_stages: int, next_access: int) -> tuple[object, ...]:
    """The arguments for one barrier on all memory, which no driver makes dearer than on buffers."""
    memory = vk.MemoryBarrier(srcAccessMask=writes, dstAccessMask=next_access)
    return stages, next_stages, 0, 1, ctypes.byref(memory), 0, None, 0, None


_COMPUTE, _TRANSFER = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.PIPELINE_STAGE_TRANSFER_BIT
_SHADER_ACCESS = vk.ACCESS_SHADER_READ_BIT | vk.ACCESS_SHADER_WRITE_BIT
_BARRIERS: dict[Barrier, tuple[object, ...]] = {
    "compute": _barrier(_COMPUTE, vk.ACCESS_SHADER_WRITE_BIT, _COMPUTE, _SHADER_ACCESS),
    "full": _barrier(
        _COMPUTE | _TRANSFER,
        vk.ACCESS_SHADER_WRITE_BIT | vk.ACCESS_TRANSFER_WRITE_BIT,
        _COMPUTE | _TRANSFER,
        _SHADER_ACCESS | vk.ACCESS_TRANSFER_READ_BIT | vk.ACCESS_TRANSFER_WRITE_BIT,
    ),
    "host": _barrier(
        _TRANSFER, vk.ACCESS_TRANSFER_WRITE_BIT, vk.PIPELINE_STAGE_HOST_BIT, vk.ACCESS_HOST_READ_BIT
    ),
}


def write_barrier(calls: vk.DeviceCalls, commands: CommandBuffer, barrier: Barrier) -> None:
    calls.vkCmdPipelineBarrier(commands, *_BARRIERS[barrier])


def write_dispatches(
    calls: vk.DeviceCalls, commands: CommandBuffer, launches: Iterable[Launch], hazards: Hazards
) -> None:
    """Append launches, with barriers between those that depend on each other."""
    for launch in launches:
        barrier = hazards.before_dispatch(launch.footprint)
        if barrier is not None:
            write_barrier(calls, commands, barrier)
        hazards.note(launch.footprint, barrier)
        calls.vkCmdBindPipeline(commands, *launch.pipeline_args)
        if launch.descriptor_args:
            calls.vkCmdBindDescriptorSets(commands, *launch.descriptor_args)
        if launch.param_args:
            calls.vkCmdPushConstants(commands, *launch.param_args)
        calls.vkCmdDispatch(commands, *launch.grid_args)


class CommandPool:
    """Command buffers of one usage, which are reused rather than freed."""

    def __init__(
        self, device: Device, usage: int, level: int = vk.COMMAND_BUFFER_LEVEL_PRIMARY
    ) -> None:
        self._device = device
        nothing = ctypes.pointer(vk.CommandBufferInheritanceInfo())  # a secondary must have one
        self._begin_info = vk.CommandBufferBeginInfo(flags=usage, pInheritanceInfo=nothing)
        info = vk.CommandPoolCreateInfo(
            flags=vk.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=device.physical.queue_family,
        )
        calls = device.calls
        pool = device.create(
            calls.vkCreateCommandPool, calls.vkDestroyCommandPool, info, "making a command pool"
        )
        self._allocate_info = vk.CommandBufferAllocateInfo(
            commandPool=pool.handle, level=level, commandBufferCount=1
        )
        self.idle: list[CommandBuffer] = []
        """Those whose work is done. A finaliser may append here."""

    def begin(self) -> CommandBuffer:
        device, calls = self._device, self._device.calls
        if self.idle:
            commands = self.idle.pop()
        else:
            commands = CommandBuffer()
            result = calls.vkAllocateCommandBuffers(device.handle, self._allocate_info, commands)
            device.check(result, "making a command buffer")
        device.check(calls.vkBeginCommandBuffer(commands, self._begin_info), "recording commands")
        return commands
