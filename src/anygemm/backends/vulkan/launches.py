"""Dispatches prepared down to the arguments of their commands, so that running one is cheap."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from anygemm.backends.base import Binding
from anygemm.backends.mappings import MappingBudget
from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan.conventions import array
from anygemm.backends.vulkan.device import Device, Owned
from anygemm.backends.vulkan.hazards import Footprint
from anygemm.backends.vulkan.pipelines import Pipeline
from anygemm.backends.vulkan.ranges import include
from anygemm.core.errors import ArgumentError, OutOfMemoryError

_SETS_PER_POOL = 128
_COMPUTE = vk.PIPELINE_BIND_POINT_COMPUTE
_STAGE = vk.SHADER_STAGE_COMPUTE_BIT


class Launch:
    """One dispatch. The queue holds it while it runs, so its descriptor set dies unused."""

    __slots__ = (
        "_idle_sets", "_pipeline", "_set", "bundle", "descriptor_args", "footprint", "grid_args",
        "has_led", "param_args", "pipeline_args",
    )  # fmt: skip

    def __init__(
        self,
        pipeline: Pipeline,
        constants: bytes,
        grid: tuple[int, int, int],
        footprint: Footprint,
        descriptor_set: int = 0,
        idle_sets: list[int] | None = None,
    ) -> None:
        self._pipeline, self._set, self._idle_sets = pipeline, descriptor_set, idle_sets
        self.footprint = footprint
        self.has_led = False  # it has run as the first of several
        self.bundle: Any = None  # the `Bundle` that it leads, which only `Bundler` reads
        # These commands convert no arguments, so 64-bit handles must be C values already.
        layout = ctypes.c_uint64.from_param(pipeline.layout)
        sets = ctypes.byref(ctypes.c_uint64(descriptor_set))
        self.pipeline_args = _COMPUTE, ctypes.c_uint64.from_param(pipeline.handle)
        self.descriptor_args = (_COMPUTE, layout, 0, 1, sets, 0, None) if descriptor_set else ()
        self.param_args = (layout, _STAGE, 0, len(constants), constants) if constants else ()
        self.grid_args = tuple(map(int, grid))

    def __del__(self) -> None:
        if self._idle_sets is not None:
            self._idle_sets.append(self._set)


class _DescriptorSets:
    """The sets of one layout, which are rewritten rather than freed."""

    def __init__(self, device: Device, layout: int, buffers: int) -> None:
        self._device, self._layout, self._buffers = device, layout, buffers
        self.idle: list[int] = []
        self._pools: dict[Owned, frozenset[int]] = {}
        self._parts = [vk.DescriptorBufferInfo() for _ in range(buffers)]
        writes = [
            vk.WriteDescriptorSet(
                dstBinding=binding,
                descriptorCount=1,
                descriptorType=vk.DESCRIPTOR_TYPE_STORAGE_BUFFER,
                pBufferInfo=ctypes.pointer(part),
            )
            for binding, part in enumerate(self._parts)
        ]
        self._write_array = array(vk.WriteDescriptorSet, writes)
        self._writes = list(self._write_array)  # views of the array

    def take(self, parts: Sequence[tuple[int, int, int]]) -> int:
        """A set that points at these: each a `VkBuffer`, an offset and a size."""
        if not self.idle:
            self._add_pool()
        descriptor_set = self.idle.pop()
        for write, info, part in zip(self._writes, self._parts, parts, strict=True):
            write.dstSet = descriptor_set
            info.buffer, info.offset, info.range = part
        device = self._device
        device.calls.vkUpdateDescriptorSets(device.handle, len(parts), self._write_array, 0, None)
        return descriptor_set

    def release_idle(self) -> None:
        """Destroy the pools that have no set in use."""
        idle = {self.idle.pop() for _ in range(len(self.idle))}  # a finaliser may append meanwhile
        for pool, sets in list(self._pools.items()):
            if sets <= idle:
                idle -= self._pools.pop(pool)
                pool.destroy()
        self.idle.extend(idle)

    def _add_pool(self) -> None:
        device, calls, doing = self._device, self._device.calls, "making descriptor sets"
        size = vk.DescriptorPoolSize(
            vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, _SETS_PER_POOL * max(1, self._buffers)
        )
        info = vk.DescriptorPoolCreateInfo(
            maxSets=_SETS_PER_POOL, poolSizeCount=1, pPoolSizes=ctypes.pointer(size)
        )
        pool = device.create(
            calls.vkCreateDescriptorPool, calls.vkDestroyDescriptorPool, info, doing
        )
        request = vk.DescriptorSetAllocateInfo(
            descriptorPool=pool.handle,
            descriptorSetCount=_SETS_PER_POOL,
            pSetLayouts=array(ctypes.c_uint64, [self._layout] * _SETS_PER_POOL),
        )
        sets = (ctypes.c_uint64 * _SETS_PER_POOL)()
        device.check(calls.vkAllocateDescriptorSets(device.handle, request, sets), doing)
        self._pools[pool] = frozenset(sets)
        self.idle.extend(sets)


class Binder:
    """Makes launches, and refuses those that would fault the device."""

    def __init__(self, device: Device) -> None:
        self._device, self._caps = device, device.physical.caps
        self._sets: dict[int, _DescriptorSets] = {}
        self._mappings = MappingBudget(self._caps)

    def bind(
        self,
        pipeline: Pipeline,
        bindings: Sequence[Binding],
        params: Sequence[int],
        grid: tuple[int, int, int],
    ) -> Launch:
        self._check(pipeline, bindings, params, grid)
        footprint, parts, addresses = Footprint([], []), [], []
        for (buffer, offset, size), writable in zip(bindings, pipeline.writable, strict=True):
            handle, start, address = buffer.locate(offset, size)
            parts.append((handle, start, size))
            addresses.append(address)
            include(footprint.touched, address, address + size)
            if writable:
                include(footprint.written, address, address + size)
        constants = struct.pack(f"={len(params)}I", *params)
        if pipeline.set_layout is None:
            constants += struct.pack(f"<{len(addresses)}Q", *addresses)
            return Launch(pipeline, constants, grid, footprint)
        if (sets := self._sets.get(len(parts))) is None:
            sets = _DescriptorSets(self._device, pipeline.set_layout, len(parts))
            self._sets[len(parts)] = sets
        if not sets.idle:
            self._make_room_for_pool()
        return Launch(pipeline, constants, grid, footprint, sets.take(parts), sets.idle)

    def _make_room_for_pool(self) -> None:
        try:
            self._mappings.spend(_SETS_PER_POOL)
        except OutOfMemoryError:
            for sets in self._sets.values():
                sets.release_idle()
            self._mappings.spend(_SETS_PER_POOL)

    def _check(
        self,
        pipeline: Pipeline,
        bindings: Sequence[Binding],
        params: Sequence[int],
        grid: tuple[int, int, int],
    ) -> None:
        caps = self._caps
        if (len(bindings), len(params)) != (len(pipeline.writable), pipeline.param_count):
            raise ArgumentError(
                f"`{pipeline.name}` takes {len(pipeline.writable)} buffers and "
                f"{pipeline.param_count} parameters, not {len(bindings)} and {len(params)}."
            )
        if params and not 0 <= min(params) <= max(params) < 1 << 32:
            raise ArgumentError(f"The parameters of `{pipeline.name}` pass 32 bits: {params}.")
        if not 0 <= min(grid) <= max(grid) <= caps.max_grid:
            raise ArgumentError(f"The grid {grid} passes {caps.max_grid} workgroups on an axis.")
        for _, offset, size in bindings:
            if offset % caps.binding_alignment or not 0 < size <= caps.max_binding_bytes:
                raise ArgumentError(
                    f"`{pipeline.name}` binds {size:,} bytes at {offset:,}. A binding starts at a "
                    f"multiple of {caps.binding_alignment} and has 1 to "
                    f"{caps.max_binding_bytes:,} bytes."
                )
