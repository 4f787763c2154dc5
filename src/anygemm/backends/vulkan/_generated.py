# Written by scripts/generate_vulkan_bindings.py from Vulkan 1.4.366. Do not edit.
# ruff: noqa: E501
# fmt: off
"""The part of Vulkan in use, under the specification's names less their `Vk` and `VK_`."""

import ctypes as c
from collections.abc import Callable
from typing import Any, ClassVar

Find = Callable[[bytes], int | None]
"""The address of a command, or None where the driver lacks it."""


class Tagged(c.Structure):
    """A structure that fills in its own `sType`."""

    __slots__ = ()  # so that a misspelt field is an error
    TAG: ClassVar[int]

    def __init__(self, **fields: Any) -> None:
        super().__init__(self.TAG, **fields)


def _command(find: Find, name: bytes, *types: Any) -> Any:
    address = find(name)
    return c.CFUNCTYPE(*types)(address) if address else None


ACCESS_HOST_READ_BIT = 8192
ACCESS_SHADER_READ_BIT = 32
ACCESS_SHADER_WRITE_BIT = 64
ACCESS_TRANSFER_READ_BIT = 2048
ACCESS_TRANSFER_WRITE_BIT = 4096
BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT = 131072
BUFFER_USAGE_STORAGE_BUFFER_BIT = 32
BUFFER_USAGE_TRANSFER_DST_BIT = 2
BUFFER_USAGE_TRANSFER_SRC_BIT = 1
COMMAND_BUFFER_LEVEL_PRIMARY = 0
COMMAND_BUFFER_LEVEL_SECONDARY = 1
COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT = 1
COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT = 4
COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT = 2
COMPONENT_TYPE_FLOAT16_KHR = 0
COMPONENT_TYPE_FLOAT32_KHR = 1
DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT = 4096
DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT = 256
DEBUG_UTILS_MESSAGE_TYPE_GENERAL_BIT_EXT = 1
DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT = 4
DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT = 2
DESCRIPTOR_TYPE_STORAGE_BUFFER = 7
ERROR_DEVICE_LOST = -4
ERROR_OUT_OF_DEVICE_MEMORY = -2
ERROR_OUT_OF_HOST_MEMORY = -1
EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT = 128
FALSE = 0
INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR = 1
MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT = 2
MEMORY_PROPERTY_DEVICE_LOCAL_BIT = 1
MEMORY_PROPERTY_HOST_CACHED_BIT = 8
MEMORY_PROPERTY_HOST_COHERENT_BIT = 4
MEMORY_PROPERTY_HOST_VISIBLE_BIT = 2
PHYSICAL_DEVICE_TYPE_CPU = 4
PHYSICAL_DEVICE_TYPE_DISCRETE_GPU = 2
PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU = 1
PIPELINE_BIND_POINT_COMPUTE = 1
PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR = 64
PIPELINE_EXECUTABLE_STATISTIC_FORMAT_BOOL32_KHR = 0
PIPELINE_EXECUTABLE_STATISTIC_FORMAT_FLOAT64_KHR = 3
PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR = 1
PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR = 2
PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT = 2
PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT = 8192
PIPELINE_STAGE_COMPUTE_SHADER_BIT = 2048
PIPELINE_STAGE_HOST_BIT = 16384
PIPELINE_STAGE_TOP_OF_PIPE_BIT = 1
PIPELINE_STAGE_TRANSFER_BIT = 4096
QUERY_RESULT_64_BIT = 1
QUERY_RESULT_WAIT_BIT = 2
QUERY_TYPE_TIMESTAMP = 2
QUEUE_COMPUTE_BIT = 2
QUEUE_GRAPHICS_BIT = 1
SCOPE_SUBGROUP_KHR = 3
SEMAPHORE_TYPE_TIMELINE = 1
SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY = 0
SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL = 1
SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE = 2
SHADER_STAGE_COMPUTE_BIT = 32
SUBGROUP_FEATURE_ARITHMETIC_BIT = 4
SUBGROUP_FEATURE_BASIC_BIT = 1
SUBGROUP_FEATURE_SHUFFLE_BIT = 16
WHOLE_SIZE = 18446744073709551615


RESULT_NAMES = {
    0: "VK_SUCCESS",
    1: "VK_NOT_READY",
    2: "VK_TIMEOUT",
    3: "VK_EVENT_SET",
    4: "VK_EVENT_RESET",
    5: "VK_INCOMPLETE",
    -1: "VK_ERROR_OUT_OF_HOST_MEMORY",
    -2: "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    -3: "VK_ERROR_INITIALIZATION_FAILED",
    -4: "VK_ERROR_DEVICE_LOST",
    -5: "VK_ERROR_MEMORY_MAP_FAILED",
    -6: "VK_ERROR_LAYER_NOT_PRESENT",
    -7: "VK_ERROR_EXTENSION_NOT_PRESENT",
    -8: "VK_ERROR_FEATURE_NOT_PRESENT",
    -9: "VK_ERROR_INCOMPATIBLE_DRIVER",
    -10: "VK_ERROR_TOO_MANY_OBJECTS",
    -11: "VK_ERROR_FORMAT_NOT_SUPPORTED",
    -12: "VK_ERROR_FRAGMENTED_POOL",
    -13: "VK_ERROR_UNKNOWN",
}


class ApplicationInfo(Tagged):
    __slots__ = ()
    TAG = 0
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("pApplicationName", c.c_char_p),
        ("applicationVersion", c.c_uint32),
        ("pEngineName", c.c_char_p),
        ("engineVersion", c.c_uint32),
        ("apiVersion", c.c_uint32),
    )


class BufferCopy(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("srcOffset", c.c_uint64),
        ("dstOffset", c.c_uint64),
        ("size", c.c_uint64),
    )


class BufferCreateInfo(Tagged):
    __slots__ = ()
    TAG = 12
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("size", c.c_uint64),
        ("usage", c.c_uint32),
        ("sharingMode", c.c_int32),
        ("queueFamilyIndexCount", c.c_uint32),
        ("pQueueFamilyIndices", c.POINTER(c.c_uint32)),
    )


class BufferDeviceAddressInfo(Tagged):
    __slots__ = ()
    TAG = 1000244001
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("buffer", c.c_uint64),
    )


class CommandBufferAllocateInfo(Tagged):
    __slots__ = ()
    TAG = 40
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("commandPool", c.c_uint64),
        ("level", c.c_int32),
        ("commandBufferCount", c.c_uint32),
    )


class CommandBufferInheritanceInfo(Tagged):
    __slots__ = ()
    TAG = 41
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("renderPass", c.c_uint64),
        ("subpass", c.c_uint32),
        ("framebuffer", c.c_uint64),
        ("occlusionQueryEnable", c.c_uint32),
        ("queryFlags", c.c_uint32),
        ("pipelineStatistics", c.c_uint32),
    )


class CommandBufferBeginInfo(Tagged):
    __slots__ = ()
    TAG = 42
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("pInheritanceInfo", c.POINTER(CommandBufferInheritanceInfo)),
    )


class CommandPoolCreateInfo(Tagged):
    __slots__ = ()
    TAG = 39
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("queueFamilyIndex", c.c_uint32),
    )


class SpecializationMapEntry(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("constantID", c.c_uint32),
        ("offset", c.c_uint32),
        ("size", c.c_size_t),
    )


class SpecializationInfo(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("mapEntryCount", c.c_uint32),
        ("pMapEntries", c.POINTER(SpecializationMapEntry)),
        ("dataSize", c.c_size_t),
        ("pData", c.c_void_p),
    )


class PipelineShaderStageCreateInfo(Tagged):
    __slots__ = ()
    TAG = 18
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("stage", c.c_uint32),
        ("module", c.c_uint64),
        ("pName", c.c_char_p),
        ("pSpecializationInfo", c.POINTER(SpecializationInfo)),
    )


class ComputePipelineCreateInfo(Tagged):
    __slots__ = ()
    TAG = 29
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("stage", PipelineShaderStageCreateInfo),
        ("layout", c.c_uint64),
        ("basePipelineHandle", c.c_uint64),
        ("basePipelineIndex", c.c_int32),
    )


class CooperativeMatrixPropertiesKHR(Tagged):
    __slots__ = ()
    TAG = 1000506001
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("MSize", c.c_uint32),
        ("NSize", c.c_uint32),
        ("KSize", c.c_uint32),
        ("AType", c.c_int32),
        ("BType", c.c_int32),
        ("CType", c.c_int32),
        ("ResultType", c.c_int32),
        ("saturatingAccumulation", c.c_uint32),
        ("scope", c.c_int32),
    )


class DebugUtilsLabelEXT(Tagged):
    __slots__ = ()
    TAG = 1000128002
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("pLabelName", c.c_char_p),
        ("color", c.c_float * 4),
    )


class DebugUtilsObjectNameInfoEXT(Tagged):
    __slots__ = ()
    TAG = 1000128000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("objectType", c.c_int32),
        ("objectHandle", c.c_uint64),
        ("pObjectName", c.c_char_p),
    )


class DebugUtilsMessengerCallbackDataEXT(Tagged):
    __slots__ = ()
    TAG = 1000128003
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("pMessageIdName", c.c_char_p),
        ("messageIdNumber", c.c_int32),
        ("pMessage", c.c_char_p),
        ("queueLabelCount", c.c_uint32),
        ("pQueueLabels", c.POINTER(DebugUtilsLabelEXT)),
        ("cmdBufLabelCount", c.c_uint32),
        ("pCmdBufLabels", c.POINTER(DebugUtilsLabelEXT)),
        ("objectCount", c.c_uint32),
        ("pObjects", c.POINTER(DebugUtilsObjectNameInfoEXT)),
    )


class DebugUtilsMessengerCreateInfoEXT(Tagged):
    __slots__ = ()
    TAG = 1000128004
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("messageSeverity", c.c_uint32),
        ("messageType", c.c_uint32),
        ("pfnUserCallback", c.c_void_p),
        ("pUserData", c.c_void_p),
    )


class DescriptorBufferInfo(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("buffer", c.c_uint64),
        ("offset", c.c_uint64),
        ("range", c.c_uint64),
    )


class DescriptorPoolSize(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("type", c.c_int32),
        ("descriptorCount", c.c_uint32),
    )


class DescriptorPoolCreateInfo(Tagged):
    __slots__ = ()
    TAG = 33
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("maxSets", c.c_uint32),
        ("poolSizeCount", c.c_uint32),
        ("pPoolSizes", c.POINTER(DescriptorPoolSize)),
    )


class DescriptorSetAllocateInfo(Tagged):
    __slots__ = ()
    TAG = 34
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("descriptorPool", c.c_uint64),
        ("descriptorSetCount", c.c_uint32),
        ("pSetLayouts", c.POINTER(c.c_uint64)),
    )


class DescriptorSetLayoutBinding(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("binding", c.c_uint32),
        ("descriptorType", c.c_int32),
        ("descriptorCount", c.c_uint32),
        ("stageFlags", c.c_uint32),
        ("pImmutableSamplers", c.POINTER(c.c_uint64)),
    )


class DescriptorSetLayoutCreateInfo(Tagged):
    __slots__ = ()
    TAG = 32
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("bindingCount", c.c_uint32),
        ("pBindings", c.POINTER(DescriptorSetLayoutBinding)),
    )


class DeviceQueueCreateInfo(Tagged):
    __slots__ = ()
    TAG = 2
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("queueFamilyIndex", c.c_uint32),
        ("queueCount", c.c_uint32),
        ("pQueuePriorities", c.POINTER(c.c_float)),
    )


class PhysicalDeviceFeatures(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("robustBufferAccess", c.c_uint32),
        ("fullDrawIndexUint32", c.c_uint32),
        ("imageCubeArray", c.c_uint32),
        ("independentBlend", c.c_uint32),
        ("geometryShader", c.c_uint32),
        ("tessellationShader", c.c_uint32),
        ("sampleRateShading", c.c_uint32),
        ("dualSrcBlend", c.c_uint32),
        ("logicOp", c.c_uint32),
        ("multiDrawIndirect", c.c_uint32),
        ("drawIndirectFirstInstance", c.c_uint32),
        ("depthClamp", c.c_uint32),
        ("depthBiasClamp", c.c_uint32),
        ("fillModeNonSolid", c.c_uint32),
        ("depthBounds", c.c_uint32),
        ("wideLines", c.c_uint32),
        ("largePoints", c.c_uint32),
        ("alphaToOne", c.c_uint32),
        ("multiViewport", c.c_uint32),
        ("samplerAnisotropy", c.c_uint32),
        ("textureCompressionETC2", c.c_uint32),
        ("textureCompressionASTC_LDR", c.c_uint32),
        ("textureCompressionBC", c.c_uint32),
        ("occlusionQueryPrecise", c.c_uint32),
        ("pipelineStatisticsQuery", c.c_uint32),
        ("vertexPipelineStoresAndAtomics", c.c_uint32),
        ("fragmentStoresAndAtomics", c.c_uint32),
        ("shaderTessellationAndGeometryPointSize", c.c_uint32),
        ("shaderImageGatherExtended", c.c_uint32),
        ("shaderStorageImageExtendedFormats", c.c_uint32),
        ("shaderStorageImageMultisample", c.c_uint32),
        ("shaderStorageImageReadWithoutFormat", c.c_uint32),
        ("shaderStorageImageWriteWithoutFormat", c.c_uint32),
        ("shaderUniformBufferArrayDynamicIndexing", c.c_uint32),
        ("shaderSampledImageArrayDynamicIndexing", c.c_uint32),
        ("shaderStorageBufferArrayDynamicIndexing", c.c_uint32),
        ("shaderStorageImageArrayDynamicIndexing", c.c_uint32),
        ("shaderClipDistance", c.c_uint32),
        ("shaderCullDistance", c.c_uint32),
        ("shaderFloat64", c.c_uint32),
        ("shaderInt64", c.c_uint32),
        ("shaderInt16", c.c_uint32),
        ("shaderResourceResidency", c.c_uint32),
        ("shaderResourceMinLod", c.c_uint32),
        ("sparseBinding", c.c_uint32),
        ("sparseResidencyBuffer", c.c_uint32),
        ("sparseResidencyImage2D", c.c_uint32),
        ("sparseResidencyImage3D", c.c_uint32),
        ("sparseResidency2Samples", c.c_uint32),
        ("sparseResidency4Samples", c.c_uint32),
        ("sparseResidency8Samples", c.c_uint32),
        ("sparseResidency16Samples", c.c_uint32),
        ("sparseResidencyAliased", c.c_uint32),
        ("variableMultisampleRate", c.c_uint32),
        ("inheritedQueries", c.c_uint32),
    )


class DeviceCreateInfo(Tagged):
    __slots__ = ()
    TAG = 3
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("queueCreateInfoCount", c.c_uint32),
        ("pQueueCreateInfos", c.POINTER(DeviceQueueCreateInfo)),
        ("enabledLayerCount", c.c_uint32),
        ("ppEnabledLayerNames", c.POINTER(c.c_char_p)),
        ("enabledExtensionCount", c.c_uint32),
        ("ppEnabledExtensionNames", c.POINTER(c.c_char_p)),
        ("pEnabledFeatures", c.POINTER(PhysicalDeviceFeatures)),
    )


class ExtensionProperties(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("extensionName", c.c_char * 256),
        ("specVersion", c.c_uint32),
    )


class ExternalMemoryBufferCreateInfo(Tagged):
    __slots__ = ()
    TAG = 1000072000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("handleTypes", c.c_uint32),
    )


class ImportMemoryHostPointerInfoEXT(Tagged):
    __slots__ = ()
    TAG = 1000178000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("handleType", c.c_uint32),
        ("pHostPointer", c.c_void_p),
    )


class InstanceCreateInfo(Tagged):
    __slots__ = ()
    TAG = 1
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("pApplicationInfo", c.POINTER(ApplicationInfo)),
        ("enabledLayerCount", c.c_uint32),
        ("ppEnabledLayerNames", c.POINTER(c.c_char_p)),
        ("enabledExtensionCount", c.c_uint32),
        ("ppEnabledExtensionNames", c.POINTER(c.c_char_p)),
    )


class MappedMemoryRange(Tagged):
    __slots__ = ()
    TAG = 6
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("memory", c.c_uint64),
        ("offset", c.c_uint64),
        ("size", c.c_uint64),
    )


class MemoryAllocateFlagsInfo(Tagged):
    __slots__ = ()
    TAG = 1000060000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("deviceMask", c.c_uint32),
    )


class MemoryAllocateInfo(Tagged):
    __slots__ = ()
    TAG = 5
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("allocationSize", c.c_uint64),
        ("memoryTypeIndex", c.c_uint32),
    )


class MemoryBarrier(Tagged):
    __slots__ = ()
    TAG = 46
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("srcAccessMask", c.c_uint32),
        ("dstAccessMask", c.c_uint32),
    )


class MemoryHostPointerPropertiesEXT(Tagged):
    __slots__ = ()
    TAG = 1000178001
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("memoryTypeBits", c.c_uint32),
    )


class MemoryRequirements(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("size", c.c_uint64),
        ("alignment", c.c_uint64),
        ("memoryTypeBits", c.c_uint32),
    )


class PhysicalDeviceCooperativeMatrixFeaturesKHR(Tagged):
    __slots__ = ()
    TAG = 1000506000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("cooperativeMatrix", c.c_uint32),
        ("cooperativeMatrixRobustBufferAccess", c.c_uint32),
    )


class PhysicalDeviceCooperativeMatrixPropertiesKHR(Tagged):
    __slots__ = ()
    TAG = 1000506002
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("cooperativeMatrixSupportedStages", c.c_uint32),
    )


class PhysicalDeviceExternalMemoryHostPropertiesEXT(Tagged):
    __slots__ = ()
    TAG = 1000178002
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("minImportedHostPointerAlignment", c.c_uint64),
    )


class PhysicalDeviceFeatures2(Tagged):
    __slots__ = ()
    TAG = 1000059000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("features", PhysicalDeviceFeatures),
    )


class PhysicalDeviceMaintenance4Properties(Tagged):
    __slots__ = ()
    TAG = 1000413001
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("maxBufferSize", c.c_uint64),
    )


class PhysicalDeviceMemoryBudgetPropertiesEXT(Tagged):
    __slots__ = ()
    TAG = 1000237000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("heapBudget", c.c_uint64 * 16),
        ("heapUsage", c.c_uint64 * 16),
    )


class MemoryType(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("propertyFlags", c.c_uint32),
        ("heapIndex", c.c_uint32),
    )


class MemoryHeap(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("size", c.c_uint64),
        ("flags", c.c_uint32),
    )


class PhysicalDeviceMemoryProperties(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("memoryTypeCount", c.c_uint32),
        ("memoryTypes", MemoryType * 32),
        ("memoryHeapCount", c.c_uint32),
        ("memoryHeaps", MemoryHeap * 16),
    )


class PhysicalDeviceMemoryProperties2(Tagged):
    __slots__ = ()
    TAG = 1000059006
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("memoryProperties", PhysicalDeviceMemoryProperties),
    )


class PhysicalDevicePipelineExecutablePropertiesFeaturesKHR(Tagged):
    __slots__ = ()
    TAG = 1000269000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("pipelineExecutableInfo", c.c_uint32),
    )


class PhysicalDeviceLimits(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("maxImageDimension1D", c.c_uint32),
        ("maxImageDimension2D", c.c_uint32),
        ("maxImageDimension3D", c.c_uint32),
        ("maxImageDimensionCube", c.c_uint32),
        ("maxImageArrayLayers", c.c_uint32),
        ("maxTexelBufferElements", c.c_uint32),
        ("maxUniformBufferRange", c.c_uint32),
        ("maxStorageBufferRange", c.c_uint32),
        ("maxPushConstantsSize", c.c_uint32),
        ("maxMemoryAllocationCount", c.c_uint32),
        ("maxSamplerAllocationCount", c.c_uint32),
        ("bufferImageGranularity", c.c_uint64),
        ("sparseAddressSpaceSize", c.c_uint64),
        ("maxBoundDescriptorSets", c.c_uint32),
        ("maxPerStageDescriptorSamplers", c.c_uint32),
        ("maxPerStageDescriptorUniformBuffers", c.c_uint32),
        ("maxPerStageDescriptorStorageBuffers", c.c_uint32),
        ("maxPerStageDescriptorSampledImages", c.c_uint32),
        ("maxPerStageDescriptorStorageImages", c.c_uint32),
        ("maxPerStageDescriptorInputAttachments", c.c_uint32),
        ("maxPerStageResources", c.c_uint32),
        ("maxDescriptorSetSamplers", c.c_uint32),
        ("maxDescriptorSetUniformBuffers", c.c_uint32),
        ("maxDescriptorSetUniformBuffersDynamic", c.c_uint32),
        ("maxDescriptorSetStorageBuffers", c.c_uint32),
        ("maxDescriptorSetStorageBuffersDynamic", c.c_uint32),
        ("maxDescriptorSetSampledImages", c.c_uint32),
        ("maxDescriptorSetStorageImages", c.c_uint32),
        ("maxDescriptorSetInputAttachments", c.c_uint32),
        ("maxVertexInputAttributes", c.c_uint32),
        ("maxVertexInputBindings", c.c_uint32),
        ("maxVertexInputAttributeOffset", c.c_uint32),
        ("maxVertexInputBindingStride", c.c_uint32),
        ("maxVertexOutputComponents", c.c_uint32),
        ("maxTessellationGenerationLevel", c.c_uint32),
        ("maxTessellationPatchSize", c.c_uint32),
        ("maxTessellationControlPerVertexInputComponents", c.c_uint32),
        ("maxTessellationControlPerVertexOutputComponents", c.c_uint32),
        ("maxTessellationControlPerPatchOutputComponents", c.c_uint32),
        ("maxTessellationControlTotalOutputComponents", c.c_uint32),
        ("maxTessellationEvaluationInputComponents", c.c_uint32),
        ("maxTessellationEvaluationOutputComponents", c.c_uint32),
        ("maxGeometryShaderInvocations", c.c_uint32),
        ("maxGeometryInputComponents", c.c_uint32),
        ("maxGeometryOutputComponents", c.c_uint32),
        ("maxGeometryOutputVertices", c.c_uint32),
        ("maxGeometryTotalOutputComponents", c.c_uint32),
        ("maxFragmentInputComponents", c.c_uint32),
        ("maxFragmentOutputAttachments", c.c_uint32),
        ("maxFragmentDualSrcAttachments", c.c_uint32),
        ("maxFragmentCombinedOutputResources", c.c_uint32),
        ("maxComputeSharedMemorySize", c.c_uint32),
        ("maxComputeWorkGroupCount", c.c_uint32 * 3),
        ("maxComputeWorkGroupInvocations", c.c_uint32),
        ("maxComputeWorkGroupSize", c.c_uint32 * 3),
        ("subPixelPrecisionBits", c.c_uint32),
        ("subTexelPrecisionBits", c.c_uint32),
        ("mipmapPrecisionBits", c.c_uint32),
        ("maxDrawIndexedIndexValue", c.c_uint32),
        ("maxDrawIndirectCount", c.c_uint32),
        ("maxSamplerLodBias", c.c_float),
        ("maxSamplerAnisotropy", c.c_float),
        ("maxViewports", c.c_uint32),
        ("maxViewportDimensions", c.c_uint32 * 2),
        ("viewportBoundsRange", c.c_float * 2),
        ("viewportSubPixelBits", c.c_uint32),
        ("minMemoryMapAlignment", c.c_size_t),
        ("minTexelBufferOffsetAlignment", c.c_uint64),
        ("minUniformBufferOffsetAlignment", c.c_uint64),
        ("minStorageBufferOffsetAlignment", c.c_uint64),
        ("minTexelOffset", c.c_int32),
        ("maxTexelOffset", c.c_uint32),
        ("minTexelGatherOffset", c.c_int32),
        ("maxTexelGatherOffset", c.c_uint32),
        ("minInterpolationOffset", c.c_float),
        ("maxInterpolationOffset", c.c_float),
        ("subPixelInterpolationOffsetBits", c.c_uint32),
        ("maxFramebufferWidth", c.c_uint32),
        ("maxFramebufferHeight", c.c_uint32),
        ("maxFramebufferLayers", c.c_uint32),
        ("framebufferColorSampleCounts", c.c_uint32),
        ("framebufferDepthSampleCounts", c.c_uint32),
        ("framebufferStencilSampleCounts", c.c_uint32),
        ("framebufferNoAttachmentsSampleCounts", c.c_uint32),
        ("maxColorAttachments", c.c_uint32),
        ("sampledImageColorSampleCounts", c.c_uint32),
        ("sampledImageIntegerSampleCounts", c.c_uint32),
        ("sampledImageDepthSampleCounts", c.c_uint32),
        ("sampledImageStencilSampleCounts", c.c_uint32),
        ("storageImageSampleCounts", c.c_uint32),
        ("maxSampleMaskWords", c.c_uint32),
        ("timestampComputeAndGraphics", c.c_uint32),
        ("timestampPeriod", c.c_float),
        ("maxClipDistances", c.c_uint32),
        ("maxCullDistances", c.c_uint32),
        ("maxCombinedClipAndCullDistances", c.c_uint32),
        ("discreteQueuePriorities", c.c_uint32),
        ("pointSizeRange", c.c_float * 2),
        ("lineWidthRange", c.c_float * 2),
        ("pointSizeGranularity", c.c_float),
        ("lineWidthGranularity", c.c_float),
        ("strictLines", c.c_uint32),
        ("standardSampleLocations", c.c_uint32),
        ("optimalBufferCopyOffsetAlignment", c.c_uint64),
        ("optimalBufferCopyRowPitchAlignment", c.c_uint64),
        ("nonCoherentAtomSize", c.c_uint64),
    )


class PhysicalDeviceSparseProperties(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("residencyStandard2DBlockShape", c.c_uint32),
        ("residencyStandard2DMultisampleBlockShape", c.c_uint32),
        ("residencyStandard3DBlockShape", c.c_uint32),
        ("residencyAlignedMipSize", c.c_uint32),
        ("residencyNonResidentStrict", c.c_uint32),
    )


class PhysicalDeviceProperties(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("apiVersion", c.c_uint32),
        ("driverVersion", c.c_uint32),
        ("vendorID", c.c_uint32),
        ("deviceID", c.c_uint32),
        ("deviceType", c.c_int32),
        ("deviceName", c.c_char * 256),
        ("pipelineCacheUUID", c.c_uint8 * 16),
        ("limits", PhysicalDeviceLimits),
        ("sparseProperties", PhysicalDeviceSparseProperties),
    )


class PhysicalDeviceProperties2(Tagged):
    __slots__ = ()
    TAG = 1000059001
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("properties", PhysicalDeviceProperties),
    )


class PhysicalDeviceShaderCoreProperties2AMD(Tagged):
    __slots__ = ()
    TAG = 1000227000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("shaderCoreFeatures", c.c_uint32),
        ("activeComputeUnitCount", c.c_uint32),
    )


class PhysicalDeviceShaderIntegerDotProductFeatures(Tagged):
    __slots__ = ()
    TAG = 1000280000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("shaderIntegerDotProduct", c.c_uint32),
    )


class PhysicalDeviceShaderSMBuiltinsPropertiesNV(Tagged):
    __slots__ = ()
    TAG = 1000154001
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("shaderSMCount", c.c_uint32),
        ("shaderWarpsPerSM", c.c_uint32),
    )


class PhysicalDeviceSubgroupSizeControlFeatures(Tagged):
    __slots__ = ()
    TAG = 1000225002
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("subgroupSizeControl", c.c_uint32),
        ("computeFullSubgroups", c.c_uint32),
    )


class PhysicalDeviceSubgroupSizeControlProperties(Tagged):
    __slots__ = ()
    TAG = 1000225000
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("minSubgroupSize", c.c_uint32),
        ("maxSubgroupSize", c.c_uint32),
        ("maxComputeWorkgroupSubgroups", c.c_uint32),
        ("requiredSubgroupSizeStages", c.c_uint32),
    )


class PhysicalDeviceVulkan11Features(Tagged):
    __slots__ = ()
    TAG = 49
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("storageBuffer16BitAccess", c.c_uint32),
        ("uniformAndStorageBuffer16BitAccess", c.c_uint32),
        ("storagePushConstant16", c.c_uint32),
        ("storageInputOutput16", c.c_uint32),
        ("multiview", c.c_uint32),
        ("multiviewGeometryShader", c.c_uint32),
        ("multiviewTessellationShader", c.c_uint32),
        ("variablePointersStorageBuffer", c.c_uint32),
        ("variablePointers", c.c_uint32),
        ("protectedMemory", c.c_uint32),
        ("samplerYcbcrConversion", c.c_uint32),
        ("shaderDrawParameters", c.c_uint32),
    )


class PhysicalDeviceVulkan11Properties(Tagged):
    __slots__ = ()
    TAG = 50
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("deviceUUID", c.c_uint8 * 16),
        ("driverUUID", c.c_uint8 * 16),
        ("deviceLUID", c.c_uint8 * 8),
        ("deviceNodeMask", c.c_uint32),
        ("deviceLUIDValid", c.c_uint32),
        ("subgroupSize", c.c_uint32),
        ("subgroupSupportedStages", c.c_uint32),
        ("subgroupSupportedOperations", c.c_uint32),
        ("subgroupQuadOperationsInAllStages", c.c_uint32),
        ("pointClippingBehavior", c.c_int32),
        ("maxMultiviewViewCount", c.c_uint32),
        ("maxMultiviewInstanceIndex", c.c_uint32),
        ("protectedNoFault", c.c_uint32),
        ("maxPerSetDescriptors", c.c_uint32),
        ("maxMemoryAllocationSize", c.c_uint64),
    )


class PhysicalDeviceVulkan12Features(Tagged):
    __slots__ = ()
    TAG = 51
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("samplerMirrorClampToEdge", c.c_uint32),
        ("drawIndirectCount", c.c_uint32),
        ("storageBuffer8BitAccess", c.c_uint32),
        ("uniformAndStorageBuffer8BitAccess", c.c_uint32),
        ("storagePushConstant8", c.c_uint32),
        ("shaderBufferInt64Atomics", c.c_uint32),
        ("shaderSharedInt64Atomics", c.c_uint32),
        ("shaderFloat16", c.c_uint32),
        ("shaderInt8", c.c_uint32),
        ("descriptorIndexing", c.c_uint32),
        ("shaderInputAttachmentArrayDynamicIndexing", c.c_uint32),
        ("shaderUniformTexelBufferArrayDynamicIndexing", c.c_uint32),
        ("shaderStorageTexelBufferArrayDynamicIndexing", c.c_uint32),
        ("shaderUniformBufferArrayNonUniformIndexing", c.c_uint32),
        ("shaderSampledImageArrayNonUniformIndexing", c.c_uint32),
        ("shaderStorageBufferArrayNonUniformIndexing", c.c_uint32),
        ("shaderStorageImageArrayNonUniformIndexing", c.c_uint32),
        ("shaderInputAttachmentArrayNonUniformIndexing", c.c_uint32),
        ("shaderUniformTexelBufferArrayNonUniformIndexing", c.c_uint32),
        ("shaderStorageTexelBufferArrayNonUniformIndexing", c.c_uint32),
        ("descriptorBindingUniformBufferUpdateAfterBind", c.c_uint32),
        ("descriptorBindingSampledImageUpdateAfterBind", c.c_uint32),
        ("descriptorBindingStorageImageUpdateAfterBind", c.c_uint32),
        ("descriptorBindingStorageBufferUpdateAfterBind", c.c_uint32),
        ("descriptorBindingUniformTexelBufferUpdateAfterBind", c.c_uint32),
        ("descriptorBindingStorageTexelBufferUpdateAfterBind", c.c_uint32),
        ("descriptorBindingUpdateUnusedWhilePending", c.c_uint32),
        ("descriptorBindingPartiallyBound", c.c_uint32),
        ("descriptorBindingVariableDescriptorCount", c.c_uint32),
        ("runtimeDescriptorArray", c.c_uint32),
        ("samplerFilterMinmax", c.c_uint32),
        ("scalarBlockLayout", c.c_uint32),
        ("imagelessFramebuffer", c.c_uint32),
        ("uniformBufferStandardLayout", c.c_uint32),
        ("shaderSubgroupExtendedTypes", c.c_uint32),
        ("separateDepthStencilLayouts", c.c_uint32),
        ("hostQueryReset", c.c_uint32),
        ("timelineSemaphore", c.c_uint32),
        ("bufferDeviceAddress", c.c_uint32),
        ("bufferDeviceAddressCaptureReplay", c.c_uint32),
        ("bufferDeviceAddressMultiDevice", c.c_uint32),
        ("vulkanMemoryModel", c.c_uint32),
        ("vulkanMemoryModelDeviceScope", c.c_uint32),
        ("vulkanMemoryModelAvailabilityVisibilityChains", c.c_uint32),
        ("shaderOutputViewportIndex", c.c_uint32),
        ("shaderOutputLayer", c.c_uint32),
        ("subgroupBroadcastDynamicId", c.c_uint32),
    )


class ConformanceVersion(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("major", c.c_uint8),
        ("minor", c.c_uint8),
        ("subminor", c.c_uint8),
        ("patch", c.c_uint8),
    )


class PhysicalDeviceVulkan12Properties(Tagged):
    __slots__ = ()
    TAG = 52
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("driverID", c.c_int32),
        ("driverName", c.c_char * 256),
        ("driverInfo", c.c_char * 256),
        ("conformanceVersion", ConformanceVersion),
        ("denormBehaviorIndependence", c.c_int32),
        ("roundingModeIndependence", c.c_int32),
        ("shaderSignedZeroInfNanPreserveFloat16", c.c_uint32),
        ("shaderSignedZeroInfNanPreserveFloat32", c.c_uint32),
        ("shaderSignedZeroInfNanPreserveFloat64", c.c_uint32),
        ("shaderDenormPreserveFloat16", c.c_uint32),
        ("shaderDenormPreserveFloat32", c.c_uint32),
        ("shaderDenormPreserveFloat64", c.c_uint32),
        ("shaderDenormFlushToZeroFloat16", c.c_uint32),
        ("shaderDenormFlushToZeroFloat32", c.c_uint32),
        ("shaderDenormFlushToZeroFloat64", c.c_uint32),
        ("shaderRoundingModeRTEFloat16", c.c_uint32),
        ("shaderRoundingModeRTEFloat32", c.c_uint32),
        ("shaderRoundingModeRTEFloat64", c.c_uint32),
        ("shaderRoundingModeRTZFloat16", c.c_uint32),
        ("shaderRoundingModeRTZFloat32", c.c_uint32),
        ("shaderRoundingModeRTZFloat64", c.c_uint32),
        ("maxUpdateAfterBindDescriptorsInAllPools", c.c_uint32),
        ("shaderUniformBufferArrayNonUniformIndexingNative", c.c_uint32),
        ("shaderSampledImageArrayNonUniformIndexingNative", c.c_uint32),
        ("shaderStorageBufferArrayNonUniformIndexingNative", c.c_uint32),
        ("shaderStorageImageArrayNonUniformIndexingNative", c.c_uint32),
        ("shaderInputAttachmentArrayNonUniformIndexingNative", c.c_uint32),
        ("robustBufferAccessUpdateAfterBind", c.c_uint32),
        ("quadDivergentImplicitLod", c.c_uint32),
        ("maxPerStageDescriptorUpdateAfterBindSamplers", c.c_uint32),
        ("maxPerStageDescriptorUpdateAfterBindUniformBuffers", c.c_uint32),
        ("maxPerStageDescriptorUpdateAfterBindStorageBuffers", c.c_uint32),
        ("maxPerStageDescriptorUpdateAfterBindSampledImages", c.c_uint32),
        ("maxPerStageDescriptorUpdateAfterBindStorageImages", c.c_uint32),
        ("maxPerStageDescriptorUpdateAfterBindInputAttachments", c.c_uint32),
        ("maxPerStageUpdateAfterBindResources", c.c_uint32),
        ("maxDescriptorSetUpdateAfterBindSamplers", c.c_uint32),
        ("maxDescriptorSetUpdateAfterBindUniformBuffers", c.c_uint32),
        ("maxDescriptorSetUpdateAfterBindUniformBuffersDynamic", c.c_uint32),
        ("maxDescriptorSetUpdateAfterBindStorageBuffers", c.c_uint32),
        ("maxDescriptorSetUpdateAfterBindStorageBuffersDynamic", c.c_uint32),
        ("maxDescriptorSetUpdateAfterBindSampledImages", c.c_uint32),
        ("maxDescriptorSetUpdateAfterBindStorageImages", c.c_uint32),
        ("maxDescriptorSetUpdateAfterBindInputAttachments", c.c_uint32),
        ("supportedDepthResolveModes", c.c_uint32),
        ("supportedStencilResolveModes", c.c_uint32),
        ("independentResolveNone", c.c_uint32),
        ("independentResolve", c.c_uint32),
        ("filterMinmaxSingleComponentFormats", c.c_uint32),
        ("filterMinmaxImageComponentMapping", c.c_uint32),
        ("maxTimelineSemaphoreValueDifference", c.c_uint64),
        ("framebufferIntegerColorSampleCounts", c.c_uint32),
    )


class PipelineExecutableInfoKHR(Tagged):
    __slots__ = ()
    TAG = 1000269003
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("pipeline", c.c_uint64),
        ("executableIndex", c.c_uint32),
    )


class PipelineExecutablePropertiesKHR(Tagged):
    __slots__ = ()
    TAG = 1000269002
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("stages", c.c_uint32),
        ("name", c.c_char * 256),
        ("description", c.c_char * 256),
        ("subgroupSize", c.c_uint32),
    )


class PipelineExecutableStatisticValueKHR(c.Union):
    __slots__ = ()
    _fields_ = (
        ("b32", c.c_uint32),
        ("i64", c.c_int64),
        ("u64", c.c_uint64),
        ("f64", c.c_double),
    )


class PipelineExecutableStatisticKHR(Tagged):
    __slots__ = ()
    TAG = 1000269004
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("name", c.c_char * 256),
        ("description", c.c_char * 256),
        ("format", c.c_int32),
        ("value", PipelineExecutableStatisticValueKHR),
    )


class PipelineInfoKHR(Tagged):
    __slots__ = ()
    TAG = 1000269001
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("pipeline", c.c_uint64),
    )


class PushConstantRange(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("stageFlags", c.c_uint32),
        ("offset", c.c_uint32),
        ("size", c.c_uint32),
    )


class PipelineLayoutCreateInfo(Tagged):
    __slots__ = ()
    TAG = 30
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("setLayoutCount", c.c_uint32),
        ("pSetLayouts", c.POINTER(c.c_uint64)),
        ("pushConstantRangeCount", c.c_uint32),
        ("pPushConstantRanges", c.POINTER(PushConstantRange)),
    )


class PipelineShaderStageRequiredSubgroupSizeCreateInfo(Tagged):
    __slots__ = ()
    TAG = 1000225001
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("requiredSubgroupSize", c.c_uint32),
    )


class QueryPoolCreateInfo(Tagged):
    __slots__ = ()
    TAG = 11
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("queryType", c.c_int32),
        ("queryCount", c.c_uint32),
        ("pipelineStatistics", c.c_uint32),
    )


class Extent3D(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("width", c.c_uint32),
        ("height", c.c_uint32),
        ("depth", c.c_uint32),
    )


class QueueFamilyProperties(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("queueFlags", c.c_uint32),
        ("queueCount", c.c_uint32),
        ("timestampValidBits", c.c_uint32),
        ("minImageTransferGranularity", Extent3D),
    )


class SemaphoreCreateInfo(Tagged):
    __slots__ = ()
    TAG = 9
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
    )


class SemaphoreTypeCreateInfo(Tagged):
    __slots__ = ()
    TAG = 1000207002
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("semaphoreType", c.c_int32),
        ("initialValue", c.c_uint64),
    )


class SemaphoreWaitInfo(Tagged):
    __slots__ = ()
    TAG = 1000207004
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("semaphoreCount", c.c_uint32),
        ("pSemaphores", c.POINTER(c.c_uint64)),
        ("pValues", c.POINTER(c.c_uint64)),
    )


class ShaderModuleCreateInfo(Tagged):
    __slots__ = ()
    TAG = 16
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("flags", c.c_uint32),
        ("codeSize", c.c_size_t),
        ("pCode", c.POINTER(c.c_uint32)),
    )


class SubmitInfo(Tagged):
    __slots__ = ()
    TAG = 4
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("waitSemaphoreCount", c.c_uint32),
        ("pWaitSemaphores", c.POINTER(c.c_uint64)),
        ("pWaitDstStageMask", c.POINTER(c.c_uint32)),
        ("commandBufferCount", c.c_uint32),
        ("pCommandBuffers", c.POINTER(c.c_void_p)),
        ("signalSemaphoreCount", c.c_uint32),
        ("pSignalSemaphores", c.POINTER(c.c_uint64)),
    )


class TimelineSemaphoreSubmitInfo(Tagged):
    __slots__ = ()
    TAG = 1000207003
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("waitSemaphoreValueCount", c.c_uint32),
        ("pWaitSemaphoreValues", c.POINTER(c.c_uint64)),
        ("signalSemaphoreValueCount", c.c_uint32),
        ("pSignalSemaphoreValues", c.POINTER(c.c_uint64)),
    )


class DescriptorImageInfo(c.Structure):
    __slots__ = ()
    _fields_ = (
        ("sampler", c.c_uint64),
        ("imageView", c.c_uint64),
        ("imageLayout", c.c_int32),
    )


class WriteDescriptorSet(Tagged):
    __slots__ = ()
    TAG = 35
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("dstSet", c.c_uint64),
        ("dstBinding", c.c_uint32),
        ("dstArrayElement", c.c_uint32),
        ("descriptorCount", c.c_uint32),
        ("descriptorType", c.c_int32),
        ("pImageInfo", c.POINTER(DescriptorImageInfo)),
        ("pBufferInfo", c.POINTER(DescriptorBufferInfo)),
        ("pTexelBufferView", c.POINTER(c.c_uint64)),
    )


class CopyDescriptorSet(Tagged):
    __slots__ = ()
    TAG = 36
    _fields_ = (
        ("sType", c.c_int32),
        ("pNext", c.c_void_p),
        ("srcSet", c.c_uint64),
        ("srcBinding", c.c_uint32),
        ("srcArrayElement", c.c_uint32),
        ("dstSet", c.c_uint64),
        ("dstBinding", c.c_uint32),
        ("dstArrayElement", c.c_uint32),
        ("descriptorCount", c.c_uint32),
    )


class LoaderCalls:
    def __init__(self, find: Find) -> None:
        self.vkCreateInstance: Callable[..., int] = _command(find, b"vkCreateInstance", c.c_int32, c.POINTER(InstanceCreateInfo), c.c_void_p, c.POINTER(c.c_void_p))
        self.vkEnumerateInstanceExtensionProperties: Callable[..., int] = _command(find, b"vkEnumerateInstanceExtensionProperties", c.c_int32, c.c_char_p, c.POINTER(c.c_uint32), c.POINTER(ExtensionProperties))
        self.vkEnumerateInstanceVersion: Callable[..., int] = _command(find, b"vkEnumerateInstanceVersion", c.c_int32, c.POINTER(c.c_uint32))


class InstanceCalls:
    def __init__(self, find: Find) -> None:
        self.vkCreateDebugUtilsMessengerEXT: Callable[..., int] = _command(find, b"vkCreateDebugUtilsMessengerEXT", c.c_int32, c.c_void_p, c.POINTER(DebugUtilsMessengerCreateInfoEXT), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkCreateDevice: Callable[..., int] = _command(find, b"vkCreateDevice", c.c_int32, c.c_void_p, c.POINTER(DeviceCreateInfo), c.c_void_p, c.POINTER(c.c_void_p))
        self.vkEnumerateDeviceExtensionProperties: Callable[..., int] = _command(find, b"vkEnumerateDeviceExtensionProperties", c.c_int32, c.c_void_p, c.c_char_p, c.POINTER(c.c_uint32), c.POINTER(ExtensionProperties))
        self.vkEnumeratePhysicalDevices: Callable[..., int] = _command(find, b"vkEnumeratePhysicalDevices", c.c_int32, c.c_void_p, c.POINTER(c.c_uint32), c.POINTER(c.c_void_p))
        self.vkGetDeviceProcAddr: Callable[..., int] = _command(find, b"vkGetDeviceProcAddr", c.c_void_p, c.c_void_p, c.c_char_p)
        self.vkGetInstanceProcAddr: Callable[..., int] = _command(find, b"vkGetInstanceProcAddr", c.c_void_p, c.c_void_p, c.c_char_p)
        self.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR: Callable[..., int] = _command(find, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", c.c_int32, c.c_void_p, c.POINTER(c.c_uint32), c.POINTER(CooperativeMatrixPropertiesKHR))
        self.vkGetPhysicalDeviceFeatures2: Callable[..., None] = _command(find, b"vkGetPhysicalDeviceFeatures2", None, c.c_void_p, c.POINTER(PhysicalDeviceFeatures2))
        self.vkGetPhysicalDeviceMemoryProperties2: Callable[..., None] = _command(find, b"vkGetPhysicalDeviceMemoryProperties2", None, c.c_void_p, c.POINTER(PhysicalDeviceMemoryProperties2))
        self.vkGetPhysicalDeviceProperties: Callable[..., None] = _command(find, b"vkGetPhysicalDeviceProperties", None, c.c_void_p, c.POINTER(PhysicalDeviceProperties))
        self.vkGetPhysicalDeviceProperties2: Callable[..., None] = _command(find, b"vkGetPhysicalDeviceProperties2", None, c.c_void_p, c.POINTER(PhysicalDeviceProperties2))
        self.vkGetPhysicalDeviceQueueFamilyProperties: Callable[..., None] = _command(find, b"vkGetPhysicalDeviceQueueFamilyProperties", None, c.c_void_p, c.POINTER(c.c_uint32), c.POINTER(QueueFamilyProperties))


class DeviceCalls:
    def __init__(self, find: Find) -> None:
        self.vkAllocateCommandBuffers: Callable[..., int] = _command(find, b"vkAllocateCommandBuffers", c.c_int32, c.c_void_p, c.POINTER(CommandBufferAllocateInfo), c.POINTER(c.c_void_p))
        self.vkAllocateDescriptorSets: Callable[..., int] = _command(find, b"vkAllocateDescriptorSets", c.c_int32, c.c_void_p, c.POINTER(DescriptorSetAllocateInfo), c.POINTER(c.c_uint64))
        self.vkAllocateMemory: Callable[..., int] = _command(find, b"vkAllocateMemory", c.c_int32, c.c_void_p, c.POINTER(MemoryAllocateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkBeginCommandBuffer: Callable[..., int] = _command(find, b"vkBeginCommandBuffer", c.c_int32, c.c_void_p, c.POINTER(CommandBufferBeginInfo))
        self.vkBindBufferMemory: Callable[..., int] = _command(find, b"vkBindBufferMemory", c.c_int32, c.c_void_p, c.c_uint64, c.c_uint64, c.c_uint64)
        self.vkCmdBindDescriptorSets: Callable[..., None] = _command(find, b"vkCmdBindDescriptorSets", None)
        self.vkCmdBindPipeline: Callable[..., None] = _command(find, b"vkCmdBindPipeline", None)
        self.vkCmdCopyBuffer: Callable[..., None] = _command(find, b"vkCmdCopyBuffer", None, c.c_void_p, c.c_uint64, c.c_uint64, c.c_uint32, c.POINTER(BufferCopy))
        self.vkCmdDispatch: Callable[..., None] = _command(find, b"vkCmdDispatch", None)
        self.vkCmdExecuteCommands: Callable[..., None] = _command(find, b"vkCmdExecuteCommands", None)
        self.vkCmdPipelineBarrier: Callable[..., None] = _command(find, b"vkCmdPipelineBarrier", None)
        self.vkCmdPushConstants: Callable[..., None] = _command(find, b"vkCmdPushConstants", None)
        self.vkCmdResetQueryPool: Callable[..., None] = _command(find, b"vkCmdResetQueryPool", None, c.c_void_p, c.c_uint64, c.c_uint32, c.c_uint32)
        self.vkCmdWriteTimestamp: Callable[..., None] = _command(find, b"vkCmdWriteTimestamp", None, c.c_void_p, c.c_uint32, c.c_uint64, c.c_uint32)
        self.vkCreateBuffer: Callable[..., int] = _command(find, b"vkCreateBuffer", c.c_int32, c.c_void_p, c.POINTER(BufferCreateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkCreateCommandPool: Callable[..., int] = _command(find, b"vkCreateCommandPool", c.c_int32, c.c_void_p, c.POINTER(CommandPoolCreateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkCreateComputePipelines: Callable[..., int] = _command(find, b"vkCreateComputePipelines", c.c_int32, c.c_void_p, c.c_uint64, c.c_uint32, c.POINTER(ComputePipelineCreateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkCreateDescriptorPool: Callable[..., int] = _command(find, b"vkCreateDescriptorPool", c.c_int32, c.c_void_p, c.POINTER(DescriptorPoolCreateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkCreateDescriptorSetLayout: Callable[..., int] = _command(find, b"vkCreateDescriptorSetLayout", c.c_int32, c.c_void_p, c.POINTER(DescriptorSetLayoutCreateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkCreatePipelineLayout: Callable[..., int] = _command(find, b"vkCreatePipelineLayout", c.c_int32, c.c_void_p, c.POINTER(PipelineLayoutCreateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkCreateQueryPool: Callable[..., int] = _command(find, b"vkCreateQueryPool", c.c_int32, c.c_void_p, c.POINTER(QueryPoolCreateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkCreateSemaphore: Callable[..., int] = _command(find, b"vkCreateSemaphore", c.c_int32, c.c_void_p, c.POINTER(SemaphoreCreateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkCreateShaderModule: Callable[..., int] = _command(find, b"vkCreateShaderModule", c.c_int32, c.c_void_p, c.POINTER(ShaderModuleCreateInfo), c.c_void_p, c.POINTER(c.c_uint64))
        self.vkDestroyBuffer: Callable[..., None] = _command(find, b"vkDestroyBuffer", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkDestroyCommandPool: Callable[..., None] = _command(find, b"vkDestroyCommandPool", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkDestroyDescriptorPool: Callable[..., None] = _command(find, b"vkDestroyDescriptorPool", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkDestroyDescriptorSetLayout: Callable[..., None] = _command(find, b"vkDestroyDescriptorSetLayout", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkDestroyDevice: Callable[..., None] = _command(find, b"vkDestroyDevice", None, c.c_void_p, c.c_void_p)
        self.vkDestroyPipeline: Callable[..., None] = _command(find, b"vkDestroyPipeline", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkDestroyPipelineLayout: Callable[..., None] = _command(find, b"vkDestroyPipelineLayout", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkDestroyQueryPool: Callable[..., None] = _command(find, b"vkDestroyQueryPool", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkDestroySemaphore: Callable[..., None] = _command(find, b"vkDestroySemaphore", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkDestroyShaderModule: Callable[..., None] = _command(find, b"vkDestroyShaderModule", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkDeviceWaitIdle: Callable[..., int] = _command(find, b"vkDeviceWaitIdle", c.c_int32, c.c_void_p)
        self.vkEndCommandBuffer: Callable[..., int] = _command(find, b"vkEndCommandBuffer", c.c_int32, c.c_void_p)
        self.vkFlushMappedMemoryRanges: Callable[..., int] = _command(find, b"vkFlushMappedMemoryRanges", c.c_int32, c.c_void_p, c.c_uint32, c.POINTER(MappedMemoryRange))
        self.vkFreeMemory: Callable[..., None] = _command(find, b"vkFreeMemory", None, c.c_void_p, c.c_uint64, c.c_void_p)
        self.vkGetBufferDeviceAddress: Callable[..., int] = _command(find, b"vkGetBufferDeviceAddress", c.c_uint64, c.c_void_p, c.POINTER(BufferDeviceAddressInfo))
        self.vkGetBufferMemoryRequirements: Callable[..., None] = _command(find, b"vkGetBufferMemoryRequirements", None, c.c_void_p, c.c_uint64, c.POINTER(MemoryRequirements))
        self.vkGetDeviceQueue: Callable[..., None] = _command(find, b"vkGetDeviceQueue", None, c.c_void_p, c.c_uint32, c.c_uint32, c.POINTER(c.c_void_p))
        self.vkGetMemoryHostPointerPropertiesEXT: Callable[..., int] = _command(find, b"vkGetMemoryHostPointerPropertiesEXT", c.c_int32, c.c_void_p, c.c_uint32, c.c_void_p, c.POINTER(MemoryHostPointerPropertiesEXT))
        self.vkGetPipelineExecutablePropertiesKHR: Callable[..., int] = _command(find, b"vkGetPipelineExecutablePropertiesKHR", c.c_int32, c.c_void_p, c.POINTER(PipelineInfoKHR), c.POINTER(c.c_uint32), c.POINTER(PipelineExecutablePropertiesKHR))
        self.vkGetPipelineExecutableStatisticsKHR: Callable[..., int] = _command(find, b"vkGetPipelineExecutableStatisticsKHR", c.c_int32, c.c_void_p, c.POINTER(PipelineExecutableInfoKHR), c.POINTER(c.c_uint32), c.POINTER(PipelineExecutableStatisticKHR))
        self.vkGetQueryPoolResults: Callable[..., int] = _command(find, b"vkGetQueryPoolResults", c.c_int32, c.c_void_p, c.c_uint64, c.c_uint32, c.c_uint32, c.c_size_t, c.c_void_p, c.c_uint64, c.c_uint32)
        self.vkGetSemaphoreCounterValue: Callable[..., int] = _command(find, b"vkGetSemaphoreCounterValue", c.c_int32, c.c_void_p, c.c_uint64, c.POINTER(c.c_uint64))
        self.vkInvalidateMappedMemoryRanges: Callable[..., int] = _command(find, b"vkInvalidateMappedMemoryRanges", c.c_int32, c.c_void_p, c.c_uint32, c.POINTER(MappedMemoryRange))
        self.vkMapMemory: Callable[..., int] = _command(find, b"vkMapMemory", c.c_int32, c.c_void_p, c.c_uint64, c.c_uint64, c.c_uint64, c.c_uint32, c.POINTER(c.c_void_p))
        self.vkQueueSubmit: Callable[..., int] = _command(find, b"vkQueueSubmit", c.c_int32, c.c_void_p, c.c_uint32, c.POINTER(SubmitInfo), c.c_uint64)
        self.vkUpdateDescriptorSets: Callable[..., None] = _command(find, b"vkUpdateDescriptorSets", None, c.c_void_p, c.c_uint32, c.POINTER(WriteDescriptorSet), c.c_uint32, c.POINTER(CopyDescriptorSet))
        self.vkWaitSemaphores: Callable[..., int] = _command(find, b"vkWaitSemaphores", c.c_int32, c.c_void_p, c.POINTER(SemaphoreWaitInfo), c.c_uint64)
