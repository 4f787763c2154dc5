"""What a physical device reports, and the `Caps` that follow from it."""

from typing import TypeVar

from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan import float_modes, heaps
from anygemm.backends.vulkan.conventions import chain, listed, text
from anygemm.backends.vulkan.instance import VULKAN_1_2, VULKAN_1_3, Instance
from anygemm.core.caps import Caps, DeviceKind, MatrixTile
from anygemm.core.errors import DeviceError
from anygemm.planner.devices import recognised

Structure = TypeVar("Structure", bound=vk.Tagged)

SIZE_CONTROL = b"VK_EXT_subgroup_size_control"
DOT_PRODUCT = b"VK_KHR_shader_integer_dot_product"
MATRICES = b"VK_KHR_cooperative_matrix"
STATISTICS = b"VK_KHR_pipeline_executable_properties"
HOST_MEMORY = b"VK_EXT_external_memory_host"
_MAINTENANCE_4 = b"VK_KHR_maintenance4"
_PART_OF_1_3 = (SIZE_CONTROL, DOT_PRODUCT, _MAINTENANCE_4)

_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x106B: "apple"}
_KINDS: dict[int, DeviceKind] = {
    vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.PHYSICAL_DEVICE_TYPE_CPU: "cpu",
}
_SUBGROUP_OPERATIONS = (
    vk.SUBGROUP_FEATURE_BASIC_BIT
    | vk.SUBGROUP_FEATURE_ARITHMETIC_BIT
    | vk.SUBGROUP_FEATURE_SHUFFLE_BIT
)
_COMPUTE = vk.SHADER_STAGE_COMPUTE_BIT
_WIDEST_ACCESS = 16  # bytes: a vector of four words, and what matrix loads must be aligned to


class UnusableDeviceError(DeviceError):
    """A device lacks something that every kernel needs."""


class PhysicalDevice:
    """A device before it is opened."""

    def __init__(self, instance: Instance, handle: int) -> None:
        self.calls, self.handle = instance.calls, handle
        self._core = vk.PhysicalDeviceProperties()
        self.calls.vkGetPhysicalDeviceProperties(handle, self._core)
        self._name = text(self._core.deviceName)
        self._version = min(self._core.apiVersion, instance.version)
        if self._version < VULKAN_1_2:
            raise UnusableDeviceError(f"the driver of {self._name} is older than Vulkan 1.2")

        list_extensions = self.calls.vkEnumerateDeviceExtensionProperties
        offered = listed(list_extensions, vk.ExtensionProperties, handle, None)
        self.extensions = {extension.extensionName for extension in offered}
        self.limits = self._core.limits
        self.queue_family, self.timestamp_bits = self._choose_queue_family()
        self.memory_types = self._memory_types()

        local = heaps.for_tensors(self.memory_types).heap_bytes
        self.heap_bytes = local, heaps.host_bytes(self.memory_types)
        self.is_unified = self._core.deviceType == vk.PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
        """Both heaps are the same memory, so tensors take the host's once the other is full."""

        self.features_1_2 = self._features(vk.PhysicalDeviceVulkan12Features)
        self._properties_1_1 = self._properties(vk.PhysicalDeviceVulkan11Properties)
        self._properties_1_2 = self._properties(vk.PhysicalDeviceVulkan12Properties)
        self._sizes = self._properties(vk.PhysicalDeviceSubgroupSizeControlProperties, SIZE_CONTROL)
        self.can_require_size = bool(self._sizes.requiredSubgroupSizeStages & _COMPUTE)
        self.has_statistics = bool(
            self._features(
                vk.PhysicalDevicePipelineExecutablePropertiesFeaturesKHR, STATISTICS
            ).pipelineExecutableInfo
        )
        self.caps = self._caps()
        self.float_controls = float_modes.controls(self._properties_1_2)
        traits = recognised(self.caps).traits
        self.has_addresses = bool(self.features_1_2.bufferDeviceAddress and traits.addresses)
        host = self._properties(vk.PhysicalDeviceExternalMemoryHostPropertiesEXT, HOST_MEMORY)
        imports = traits.imports_pages
        self.import_alignment: int = host.minImportedHostPointerAlignment if imports else 0
        """Of the host's pages that the driver is lent; 0 if it is lent none."""

    def budget(self, heap: int) -> tuple[int, int] | None:
        """The bytes of a heap that this process uses, and that are left, where the driver tells."""
        if b"VK_EXT_memory_budget" not in self.extensions:
            return None
        budget = vk.PhysicalDeviceMemoryBudgetPropertiesEXT()
        query = chain(vk.PhysicalDeviceMemoryProperties2(), budget)
        self.calls.vkGetPhysicalDeviceMemoryProperties2(self.handle, query)
        used = int(budget.heapUsage[heap])
        return used, max(0, int(budget.heapBudget[heap]) - used)

    def _has(self, extension: bytes | None) -> bool:
        is_core = extension is None or (extension in _PART_OF_1_3 and self._version >= VULKAN_1_3)
        return is_core or extension in self.extensions

    def _features(self, kind: type[Structure], extension: bytes | None = None) -> Structure:
        """All false without the extension."""
        features = kind()
        if self._has(extension):
            query = chain(vk.PhysicalDeviceFeatures2(), features)
            self.calls.vkGetPhysicalDeviceFeatures2(self.handle, query)
        return features

    def _properties(self, kind: type[Structure], extension: bytes | None = None) -> Structure:
        """All zero without the extension."""
        properties = kind()
        if self._has(extension):
            query = chain(vk.PhysicalDeviceProperties2(), properties)
            self.calls.vkGetPhysicalDeviceProperties2(self.handle, query)
        return properties

    def _choose_queue_family(self) -> tuple[int, int]:
        list_families = self.calls.vkGetPhysicalDeviceQueueFamilyProperties
        families = listed(list_families, vk.QueueFamilyProperties, self.handle)
        computing = [it for it in enumerate(families) if it[1].queueFlags & vk.QUEUE_COMPUTE_BIT]
        if not computing:
            raise UnusableDeviceError(f"{self._name} has no compute queue")
        # On a queue that can also draw, the workgroups of an H200's multiprocessor have only about
        # 48 KiB of shared memory between them. Elsewhere, too, this keeps out of the desktop's way.
        number, best = min(
            computing,
            key=lambda it: (not it[1].timestampValidBits, it[1].queueFlags & vk.QUEUE_GRAPHICS_BIT),
        )
        return number, best.timestampValidBits

    def _memory_types(self) -> list[heaps.MemoryType]:
        query = vk.PhysicalDeviceMemoryProperties2()
        self.calls.vkGetPhysicalDeviceMemoryProperties2(self.handle, query)
        memory = query.memoryProperties
        sizes = [heap.size for heap in memory.memoryHeaps]
        return [
            heaps.MemoryType(number, it.propertyFlags, it.heapIndex, sizes[it.heapIndex])
            for number, it in enumerate(memory.memoryTypes[: memory.memoryTypeCount])
        ]

    def _caps(self) -> Caps:
        limits = self.limits
        local, host = self.heap_bytes
        max_buffer_bytes = self._max_buffer_bytes(local)
        max_binding_bytes = limits.maxStorageBufferRange // _WIDEST_ACCESS * _WIDEST_ACCESS
        invocations = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        subgroup_size = self._subgroup_size()
        pinnable = self._pinnable_sizes() if subgroup_size else ()
        max_subgroups = invocations // pinnable[0] if pinnable else 0
        if self.can_require_size:
            max_subgroups = min(max_subgroups, self._sizes.maxComputeWorkgroupSubgroups)
        storage = self._features(vk.PhysicalDeviceVulkan11Features)
        f16 = bool(self.features_1_2.shaderFloat16 and storage.storageBuffer16BitAccess)
        dot = self._features(vk.PhysicalDeviceShaderIntegerDotProductFeatures, DOT_PRODUCT)
        # Mesa's driver for Apple's GPUs gives Mesa's own id.
        vendor = "apple" if self._name.startswith("Apple") else _VENDORS.get(self._core.vendorID)
        return Caps(
            name=self._name,
            interface="vulkan",
            kind=_KINDS.get(self._core.deviceType, "virtual"),
            vendor=vendor or "other",
            driver=self._driver(),
            memory_bytes=local + host if self.is_unified else local,
            host_bytes=0 if self.is_unified else host,
            multiprocessors=self._multiprocessors(),
            max_buffer_bytes=max_buffer_bytes,
            max_binding_bytes=min(max_binding_bytes, max_buffer_bytes),
            binding_alignment=max(limits.minStorageBufferOffsetAlignment, _WIDEST_ACCESS),
            max_bindings=min(
                limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers
            ),
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_invocations=invocations,
            max_grid=min(limits.maxComputeWorkGroupCount),
            subgroup_size=subgroup_size,
            pinnable_sizes=pinnable,
            max_subgroups=max_subgroups,
            f16=f16,
            f16_subnormals=f16 and float_modes.keeps_f16_subnormals(self._properties_1_2),
            int8_dot=bool(dot.shaderIntegerDotProduct),
            tiles=self._tiles() if f16 and subgroup_size in pinnable else (),
        )

    def _driver(self) -> str:
        reported = self._properties_1_2
        version = text(reported.driverInfo) or f"{self._core.driverVersion:#x}"
        return " ".join(f"{text(reported.driverName)} {version}".split())

    def _max_buffer_bytes(self, memory_bytes: int) -> int:
        buffers = self._properties(vk.PhysicalDeviceMaintenance4Properties, _MAINTENANCE_4)
        limits = memory_bytes, self._properties_1_1.maxMemoryAllocationSize, buffers.maxBufferSize
        # In whole mebibytes, since a driver rounds a buffer up before it asks for memory.
        return int(min(limit for limit in limits if limit)) >> 20 << 20

    def _multiprocessors(self) -> int | None:
        nvidia = self._properties(
            vk.PhysicalDeviceShaderSMBuiltinsPropertiesNV, b"VK_NV_shader_sm_builtins"
        )
        amd = self._properties(
            vk.PhysicalDeviceShaderCoreProperties2AMD, b"VK_AMD_shader_core_properties2"
        )
        return int(nvidia.shaderSMCount or amd.activeComputeUnitCount) or None

    def _subgroup_size(self) -> int | None:
        reported = self._properties_1_1
        complete = not _SUBGROUP_OPERATIONS & ~reported.subgroupSupportedOperations
        in_compute = reported.subgroupSupportedStages & _COMPUTE
        return reported.subgroupSize if complete and in_compute else None

    def _pinnable_sizes(self) -> tuple[int, ...]:
        control = self._features(vk.PhysicalDeviceSubgroupSizeControlFeatures, SIZE_CONTROL)
        low, high = self._sizes.minSubgroupSize, self._sizes.maxSubgroupSize
        if not (control.subgroupSizeControl and control.computeFullSubgroups):
            return ()
        if not self.can_require_size and low != high:  # a lone size needs no requiring
            return ()
        return tuple(1 << bit for bit in range(high.bit_length()) if 1 << bit >= low)

    def _tiles(self) -> tuple[MatrixTile, ...]:
        features = self._features(vk.PhysicalDeviceCooperativeMatrixFeaturesKHR, MATRICES)
        properties = self._properties(vk.PhysicalDeviceCooperativeMatrixPropertiesKHR, MATRICES)
        list_shapes = self.calls.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR
        if not (
            features.cooperativeMatrix
            and list_shapes is not None  # an old loader may not pass it on
            and properties.cooperativeMatrixSupportedStages & _COMPUTE
            and self.features_1_2.vulkanMemoryModel
            and self.features_1_2.vulkanMemoryModelDeviceScope
        ):
            return ()
        tiles = [
            MatrixTile(shape.MSize, shape.NSize, shape.KSize)
            for shape in listed(list_shapes, vk.CooperativeMatrixPropertiesKHR, self.handle)
            if shape.AType == shape.BType == vk.COMPONENT_TYPE_FLOAT16_KHR
            and shape.CType == shape.ResultType == vk.COMPONENT_TYPE_FLOAT32_KHR
            and shape.scope == vk.SCOPE_SUBGROUP_KHR
            and not shape.saturatingAccumulation
        ]
        return tuple(dict.fromkeys(tiles))
