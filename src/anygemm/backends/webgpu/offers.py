"""The machine's adapters, and what to ask of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from anygemm.backends.webgpu.native import Handle, ffi, lib, new, text
from anygemm.core.caps import Caps, DeviceKind
from anygemm.core.errors import DeviceError

_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x106B: "apple"}
_KINDS: dict[int, DeviceKind] = {
    lib.WGPUAdapterType_DiscreteGPU: "discrete",
    lib.WGPUAdapterType_IntegratedGPU: "integrated",
    lib.WGPUAdapterType_CPU: "cpu",
}
# Best first. OpenGL is never started: it has no f16 or subgroups, and its drivers print.
_APIS = {
    lib.WGPUBackendType_Metal: "Metal",
    lib.WGPUBackendType_Vulkan: "Vulkan",
    lib.WGPUBackendType_D3D12: "Direct3D 12",
}
# Flags that cffi cannot read from the header: those three APIs, and no validation layer or labels.
_API_FLAGS, _DISCARD_LABELS = 0b1101, 0b100
# wgpu does not tell the host, so this is a hint: a program must read the size it really has.
_USUAL_LANES = {"amd": 64, "intel": 16}
_OPTIONAL_FEATURES = (
    lib.WGPUFeatureName_ShaderF16,
    lib.WGPUFeatureName_TimestampQuery,
    lib.WGPUNativeFeature_Subgroup,
    lib.WGPUNativeFeature_Immediates,
)
_DEFAULT_LIMITS = {
    "maxBufferSize": 256 << 20,
    "maxStorageBufferBindingSize": 128 << 20,
    "minStorageBufferOffsetAlignment": 256,
    "maxStorageBuffersPerShaderStage": 8,
    "maxComputeWorkgroupStorageSize": 16 << 10,
    "maxComputeInvocationsPerWorkgroup": 256,
    "maxComputeWorkgroupSizeX": 256,
    "maxComputeWorkgroupsPerDimension": 65535,
    "maxImmediateSize": 0,
}


class Identity(NamedTuple):
    name: str
    driver: str
    api: str
    kind: DeviceKind
    vendor_id: int
    device_id: int


@dataclass(frozen=True)
class Offer:
    """An adapter, with the limits and features to request, and the `Caps` they amount to."""

    adapter: Handle
    limits: Mapping[str, int]
    features: Sequence[int]
    caps: Caps


def offers(baseline: bool) -> list[Offer]:
    found = _adapters()
    if not found:
        raise DeviceError(
            "WebGPU has no device: wgpu found no Vulkan, Metal or Direct3D 12 driver. Install or "
            "update your GPU's driver; on Linux, Mesa's Vulkan drivers also run on the CPU."
        )
    best = by_best_api(list(found.values()))
    return [_offer(adapter, it, baseline) for adapter, it in found.items() if it in best]


def by_best_api(found: Sequence[Identity]) -> list[Identity]:
    """Windows lists a GPU once for each API that reaches it."""
    best: dict[tuple[int, int], str] = {}
    for it in sorted(found, key=lambda it: list(_APIS.values()).index(it.api)):
        best.setdefault((it.vendor_id, it.device_id), it.api)
    return [it for it in found if best[it.vendor_id, it.device_id] == it.api]


@cache
def _adapters() -> dict[Handle, Identity]:
    """From an instance of our own, kept for good, so that an application's stays as it likes."""
    extras = new(
        "InstanceExtras",
        chain={"sType": lib.WGPUSType_InstanceExtras},
        backends=_API_FLAGS,
        flags=_DISCARD_LABELS,
    )
    chain = ffi.addressof(extras, "chain")
    instance = lib.wgpuCreateInstance(new("InstanceDescriptor", nextInChain=chain))
    count = lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL)
    handles = ffi.new("WGPUAdapter[]", count)
    lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)
    return {handle: _identity(handle) for handle in handles}


def _identity(adapter: Handle) -> Identity:
    info = new("AdapterInfo")
    lib.wgpuAdapterGetInfo(adapter, info)
    identity = Identity(
        name=text(info.device),
        driver=f"{text(info.vendor)} {text(info.description)}".strip(),
        api=_APIS[info.backendType],
        kind=_KINDS.get(info.adapterType, "virtual"),
        vendor_id=info.vendorID,
        device_id=info.deviceID,
    )
    lib.wgpuAdapterInfoFreeMembers(info[0])
    return identity


def _offer(adapter: Handle, identity: Identity, baseline: bool) -> Offer:
    if baseline:
        limits, features = _DEFAULT_LIMITS, []
    else:
        most = new("Limits")
        lib.wgpuAdapterGetLimits(adapter, most)
        limits = {name: getattr(most, name) for name in _DEFAULT_LIMITS}
        features = [it for it in _OPTIONAL_FEATURES if lib.wgpuAdapterHasFeature(adapter, it)]
        if lib.WGPUNativeFeature_Immediates not in features:
            limits["maxImmediateSize"] = 0
    # Metal has no vendor ids.
    vendor = "apple" if identity.name.startswith("Apple") else _VENDORS.get(identity.vendor_id)
    subgroups = lib.WGPUNativeFeature_Subgroup in features
    caps = Caps(
        name=identity.name,
        interface="webgpu",
        kind=identity.kind,
        vendor=vendor or "other",
        driver=f"wgpu on {identity.api} {identity.driver}".strip(),
        memory_bytes=0,  # WebGPU does not tell
        max_buffer_bytes=limits["maxBufferSize"] // 16 * 16,
        max_binding_bytes=min(limits["maxStorageBufferBindingSize"], 1 << 31) // 16 * 16,
        binding_alignment=max(limits["minStorageBufferOffsetAlignment"], 16),
        max_bindings=limits["maxStorageBuffersPerShaderStage"],
        max_shared_bytes=limits["maxComputeWorkgroupStorageSize"],
        max_invocations=min(
            limits["maxComputeInvocationsPerWorkgroup"], limits["maxComputeWorkgroupSizeX"]
        ),
        max_grid=limits["maxComputeWorkgroupsPerDimension"],
        subgroup_size=_USUAL_LANES.get(vendor or "other", 32) if subgroups else None,
        f16=lib.WGPUFeatureName_ShaderF16 in features,
        int8_dot=not baseline,  # wgpu supplies it where the hardware does not
    )
    return Offer(adapter, limits, features, caps)
