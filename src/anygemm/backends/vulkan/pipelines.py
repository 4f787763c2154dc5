"""Programs built into pipelines, on any thread."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan.conventions import array, chain, listed, result_name, text
from anygemm.backends.vulkan.device import Device, Owned
from anygemm.core.caps import MAX_PARAMS, Caps
from anygemm.core.errors import DeviceError
from anygemm.lang import Program
from anygemm.lang.spirv import pushed_words, to_spirv

_STATISTIC_FIELDS = {
    vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_BOOL32_KHR: "b32",
    vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR: "i64",
    vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR: "u64",
    vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_FLOAT64_KHR: "f64",
}


class Pipeline:
    """A built program, and what binding it needs to know. With no set layout it takes addresses."""

    def __init__(
        self, device: Device, owned: Owned, program: Program, set_layout: int | None, layout: int
    ) -> None:
        self._garbage, self._owned = device.garbage, owned
        self.handle, self.set_layout, self.layout = owned.handle, set_layout, layout
        self.name = program.name
        self.writable = tuple(slot.writable for slot in program.buffers)
        self.param_count = len(program.params)

    def __del__(self) -> None:
        self._garbage.append(self._owned.destroy)


class Compiler:
    """Builds pipelines side by side. Programs with as many buffers share a descriptor layout."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._state = threading.Condition()
        self._building = 0
        self._set_layouts: dict[int, int] = {}
        self._layouts: dict[tuple[int | None, int], int] = {}

    def compile(self, program: Program) -> Pipeline:
        device, calls = self._device, self._device.calls
        _require_within_limits(program, device.physical.caps)
        addressed = self._takes_addresses(program)
        code = to_spirv(program, device.physical.float_controls, addressed)
        words = (ctypes.c_uint32 * (len(code) // 4)).from_buffer_copy(code)
        doing = f"building `{program.name}`"
        with self._keeping_device_open():
            set_layout, layout = self._layouts_for(program, addressed)
            info = vk.ShaderModuleCreateInfo(codeSize=len(code), pCode=words)
            module = device.create(
                calls.vkCreateShaderModule, calls.vkDestroyShaderModule, info, doing
            )
            try:
                owned = self._build(program, module.handle, layout, doing)
            finally:
                module.destroy()
        return Pipeline(device, owned, program, set_layout, layout)

    def statistics(self, pipeline: Pipeline) -> dict[str, int | float]:
        device, calls = self._device, self._device.calls
        if not device.physical.has_statistics:
            return {}
        executables = listed(
            calls.vkGetPipelineExecutablePropertiesKHR,
            vk.PipelineExecutablePropertiesKHR,
            device.handle,
            vk.PipelineInfoKHR(pipeline=pipeline.handle),
        )
        if not executables:
            return {}
        statistics = listed(
            calls.vkGetPipelineExecutableStatisticsKHR,
            vk.PipelineExecutableStatisticKHR,
            device.handle,
            vk.PipelineExecutableInfoKHR(pipeline=pipeline.handle, executableIndex=0),
        )
        return {text(it.name): getattr(it.value, _STATISTIC_FIELDS[it.format]) for it in statistics}

    def _takes_addresses(self, program: Program) -> bool:
        physical = self._device.physical
        fits = 4 * pushed_words(program, True) <= physical.limits.maxPushConstantsSize
        return physical.has_addresses and fits

    def wait_until_idle(self) -> None:
        with self._state:
            self._state.wait_for(lambda: not self._building)

    @contextmanager
    def _keeping_device_open(self) -> Iterator[None]:
        with self._state:
            self._device.require_usable()
            self._building += 1
        try:
            yield
        finally:
            with self._state:
                self._building -= 1
                self._state.notify_all()

    def _build(self, program: Program, module: int, layout: int, doing: str) -> Owned:
        device, physical = self._device, self._device.physical
        stage = vk.PipelineShaderStageCreateInfo(
            stage=vk.SHADER_STAGE_COMPUTE_BIT, module=module, pName=b"main"
        )
        size = vk.PipelineShaderStageRequiredSubgroupSizeCreateInfo()
        if program.subgroup_size is not None:
            stage.flags = vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            if physical.can_require_size:
                size.requiredSubgroupSize = program.subgroup_size
                chain(stage, size)
        info = vk.ComputePipelineCreateInfo(stage=stage, layout=layout, basePipelineIndex=-1)
        if physical.has_statistics:
            info.flags = vk.PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        handle = ctypes.c_uint64()
        result = device.calls.vkCreateComputePipelines(device.handle, 0, 1, info, None, handle)
        # Compilers report their own failures as a lack of memory too; callers fall back alike.
        if result < 0 and result != vk.ERROR_DEVICE_LOST:
            raise DeviceError(
                f"The Vulkan driver gave {result_name(result)} while {doing}. "
                "Use another kernel, or update the driver."
            )
        device.check(result, doing)
        return Owned(device, device.calls.vkDestroyPipeline, handle.value)

    def _layouts_for(self, program: Program, addressed: bool) -> tuple[int | None, int]:
        buffers = len(program.buffers)
        with self._state:
            if not addressed and buffers not in self._set_layouts:
                self._set_layouts[buffers] = self._make_set_layout(buffers)
            set_layout = None if addressed else self._set_layouts[buffers]
            key = set_layout, pushed_words(program, addressed)
            if key not in self._layouts:
                self._layouts[key] = self._make_layout(*key)
            return set_layout, self._layouts[key]

    def _make_set_layout(self, buffers: int) -> int:
        bindings = [
            vk.DescriptorSetLayoutBinding(
                binding=binding,
                descriptorType=vk.DESCRIPTOR_TYPE_STORAGE_BUFFER,
                descriptorCount=1,
                stageFlags=vk.SHADER_STAGE_COMPUTE_BIT,
            )
            for binding in range(buffers)
        ]
        info = vk.DescriptorSetLayoutCreateInfo(
            bindingCount=buffers, pBindings=array(vk.DescriptorSetLayoutBinding, bindings)
        )
        calls = self._device.calls
        make, destroy = calls.vkCreateDescriptorSetLayout, calls.vkDestroyDescriptorSetLayout
        return self._device.create(make, destroy, info, "making a layout").handle

    def _make_layout(self, set_layout: int | None, words: int) -> int:
        constants = vk.PushConstantRange(stageFlags=vk.SHADER_STAGE_COMPUTE_BIT, size=4 * words)
        info = vk.PipelineLayoutCreateInfo(
            setLayoutCount=1 if set_layout else 0,
            pSetLayouts=array(ctypes.c_uint64, [set_layout or 0]),
            pushConstantRangeCount=1 if words else 0,
            pPushConstantRanges=ctypes.pointer(constants),
        )
        calls = self._device.calls
        make, destroy = calls.vkCreatePipelineLayout, calls.vkDestroyPipelineLayout
        return self._device.create(make, destroy, info, "making a layout").handle


def _require_within_limits(program: Program, caps: Caps) -> None:
    """A driver need not check these, and may crash instead."""
    needs = [
        ("invocations", program.invocations, caps.max_invocations),
        ("bytes of shared memory", program.shared_bytes, caps.max_shared_bytes),
        ("buffers", len(program.buffers), caps.max_bindings),
        ("parameters", len(program.params), MAX_PARAMS),
    ]
    if (size := program.subgroup_size) is not None:
        if size not in caps.pinnable_sizes or program.invocations % size:
            raise DeviceError(
                f"`{program.name}` needs {program.invocations} invocations in full subgroups of "
                f"{size}, and {caps.name} has sizes {caps.pinnable_sizes}. Use another kernel."
            )
        needs.append(("subgroups", program.invocations // size, caps.max_subgroups))
    for what, needed, limit in needs:
        if needed > limit:
            raise DeviceError(
                f"`{program.name}` needs {needed} {what}, and {caps.name} allows {limit}. "
                "Use another kernel."
            )
