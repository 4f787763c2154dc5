"""The loader, the process's one instance, and the messages of its layers."""

import ctypes
import logging
import sys
import threading
from typing import Any

from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan.conventions import array, chain, check, listed, result_name, text
from anygemm.core.errors import DeviceError

VULKAN_1_2 = 1 << 22 | 2 << 12
VULKAN_1_3 = 1 << 22 | 3 << 12

DRIVER_REMEDY = (
    "Install a current driver for the GPU (Mesa's is `mesa-vulkan-drivers`; on macOS, MoltenVK). "
    "VK_LOADER_DEBUG=error,warn shows why a driver was passed over."
)

_LOADER_NAMES = {
    "win32": ("vulkan-1.dll",),
    "darwin": (
        "libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
        "libMoltenVK.dylib",
        "/opt/homebrew/lib/libMoltenVK.dylib",
    ),
}.get(sys.platform, ("libvulkan.so.1", "libvulkan.so"))

_DEBUG_UTILS = b"VK_EXT_debug_utils"
_PORTABILITY = b"VK_KHR_portability_enumeration"

_logger = logging.getLogger("anygemm.vulkan")


class Instance:
    """A connection to every installed driver."""

    def __init__(self) -> None:
        find = _load_loader().vkGetInstanceProcAddr
        find.restype, find.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_char_p)
        loader = vk.LoaderCalls(lambda name: find(None, name))
        self.version = min(_loader_version(loader), VULKAN_1_3)

        offered = listed(
            loader.vkEnumerateInstanceExtensionProperties, vk.ExtensionProperties, None
        )
        extensions = sorted({it.extensionName for it in offered} & {_DEBUG_UTILS, _PORTABILITY})
        application = vk.ApplicationInfo(pEngineName=b"anygemm", apiVersion=self.version)
        info = vk.InstanceCreateInfo(
            pApplicationInfo=ctypes.pointer(application),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=array(ctypes.c_char_p, extensions),
        )
        if _PORTABILITY in extensions:
            info.flags = vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
        messenger = _messenger_info()
        if _DEBUG_UTILS in extensions:
            chain(info, messenger)  # hears what is said during creation itself

        self._handle = ctypes.c_void_p()
        if (result := loader.vkCreateInstance(info, None, self._handle)) < 0:
            raise DeviceError(f"No Vulkan driver started ({result_name(result)}). {DRIVER_REMEDY}")
        self.calls = vk.InstanceCalls(lambda name: find(self._handle, name))
        if _DEBUG_UTILS in extensions:
            create = self.calls.vkCreateDebugUtilsMessengerEXT
            check(create(self._handle, messenger, None, ctypes.c_uint64()), "attaching a logger")

    def physical_devices(self) -> list[int]:
        try:
            return listed(self.calls.vkEnumeratePhysicalDevices, ctypes.c_void_p, self._handle)
        except DeviceError as error:  # how the loader reports drivers that find no hardware
            raise DeviceError(f"No Vulkan driver found a device. {DRIVER_REMEDY}") from error


_instance: Instance | None = None
_instance_lock = threading.Lock()


def shared_instance() -> Instance:
    """Made once and never destroyed: that would unload the drivers, and some do not reload well."""
    global _instance
    with _instance_lock:
        if _instance is None:
            _instance = Instance()
        return _instance


def _load_loader() -> ctypes.CDLL:
    failures = []
    for name in _LOADER_NAMES:
        try:
            return ctypes.CDLL(name)
        except OSError as failure:
            failures.append(failure)
    raise DeviceError(
        f"The Vulkan loader was not found ({failures[0]}). Install it: it is `libvulkan1` or "
        "`vulkan-loader` on Linux and macOS, and comes with the GPU's driver on Windows."
    )


def _loader_version(loader: vk.LoaderCalls) -> int:
    version = ctypes.c_uint32()
    if loader.vkEnumerateInstanceVersion is not None:  # Vulkan 1.0 lacks it
        loader.vkEnumerateInstanceVersion(version)
    if version.value < VULKAN_1_2:
        raise DeviceError("The Vulkan loader is older than Vulkan 1.2. Update it.")
    return version.value


def _log_message(severity: int, types: int, data: Any, _user_data: int | None) -> int:
    if types == vk.DEBUG_UTILS_MESSAGE_TYPE_GENERAL_BIT_EXT:
        level = logging.DEBUG  # the loader complains of every driver that has no hardware here
    elif severity == vk.DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT:
        level = logging.ERROR
    else:
        level = logging.WARNING
    _logger.log(level, "%s: %s", text(data.contents.pMessageIdName), text(data.contents.pMessage))
    return vk.FALSE


_callback = ctypes.CFUNCTYPE(
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.POINTER(vk.DebugUtilsMessengerCallbackDataEXT),
    ctypes.c_void_p,
)(_log_message)


def _messenger_info() -> vk.DebugUtilsMessengerCreateInfoEXT:
    return vk.DebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.DEBUG_UTILS_MESSAGE_TYPE_GENERAL_BIT_EXT
        | vk.DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=ctypes.cast(_callback, ctypes.c_void_p),
    )
