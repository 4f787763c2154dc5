"""Programs built for a device, and dispatches prepared from them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygemm.backends.base import Binding
from anygemm.backends.webgpu.device import Device, Owned
from anygemm.backends.webgpu.native import Handle, ffi, lib, new
from anygemm.core.errors import DeviceError
from anygemm.lang import Program
from anygemm.lang.wgsl import to_wgsl

_ENTRY_POINT = ffi.new("char[]", b"main")


class Variant(NamedTuple):
    pipeline: Owned
    layout: Owned


class Launch(NamedTuple):
    """The arguments of the calls that encode one dispatch."""

    pipeline: Handle
    group: Handle
    immediates: bytes
    x: int
    y: int
    z: int
    buffers: tuple[Owned, ...]
    owners: tuple[Owned, Owned]  # of the two handles


@dataclass
class Pipeline:
    """A program, built once for each set of bindings that must be declared writable.

    WebGPU refuses a buffer that is both read-only and writable in a dispatch, even in parts that
    do not meet. A variant that may write both parts is allowed.
    """

    program: Program
    immediates: bool
    variants: dict[tuple[bool, ...], Variant]


def build(device: Device, program: Program) -> Pipeline:
    immediates = 4 * len(program.params) <= device.offer.limits["maxImmediateSize"]
    writable = tuple(slot.writable for slot in program.buffers)
    return Pipeline(program, immediates, {writable: _variant(device, program, immediates)})


def _variant(device: Device, program: Program, immediates: bool) -> Variant:
    doing = f"build `{program.name}`"
    # wgpu leaves this limit to the driver, which may crash.
    if program.shared_bytes > device.caps.max_shared_bytes:
        raise DeviceError(
            f"`{program.name}` needs {program.shared_bytes:,} bytes of shared memory, and "
            f"{device.caps.name} has {device.caps.max_shared_bytes:,}."
        )
    module = _module(device, to_wgsl(program, immediates=immediates), doing)
    kinds = ["Storage" if slot.writable else "ReadOnlyStorage" for slot in program.buffers]
    kinds += ["Uniform"] if program.params and not immediates else []
    entries = ffi.new("WGPUBindGroupLayoutEntry[]", len(kinds))
    for number, (entry, kind) in enumerate(zip(entries, kinds, strict=True)):
        entry.binding, entry.visibility = number, lib.WGPUShaderStage_Compute
        entry.buffer.type = getattr(lib, f"WGPUBufferBindingType_{kind}")
    descriptor = new("BindGroupLayoutDescriptor", entryCount=len(entries), entries=entries)
    group_layout = device.create("BindGroupLayout", doing, descriptor)

    groups = ffi.new("WGPUBindGroupLayout[]", [group_layout.handle])
    descriptor = new("PipelineLayoutDescriptor", bindGroupLayoutCount=1, bindGroupLayouts=groups)
    descriptor.immediateSize = 4 * len(program.params) if immediates else 0
    layout = device.create("PipelineLayout", doing, descriptor)

    stage = {"module": module.handle, "entryPoint": (_ENTRY_POINT, len(_ENTRY_POINT) - 1)}
    descriptor = new("ComputePipelineDescriptor", layout=layout.handle, compute=stage)
    return Variant(device.create("ComputePipeline", doing, descriptor), group_layout)


def _module(device: Device, wgsl: str, doing: str) -> Owned:
    code = ffi.from_buffer(wgsl.encode())
    chain = {"sType": lib.WGPUSType_ShaderSourceWGSL}
    source = new("ShaderSourceWGSL", chain=chain, code=(code, len(code)))
    descriptor = new("ShaderModuleDescriptor", nextInChain=ffi.addressof(source, "chain"))
    # Kernels keep in bounds and their loops end, as the simulator checks.
    checks = lib.WGPUShaderRuntimeChecks_None
    handle = lib.wgpuDeviceCreateShaderModuleTrusted(device.handle, descriptor, checks)
    return device.adopt("ShaderModule", doing, handle)


def variant_for(device: Device, pipeline: Pipeline, bindings: Sequence[Binding]) -> Variant:
    program = pipeline.program
    pairs = list(zip(program.buffers, bindings, strict=True))
    written = {binding.buffer for slot, binding in pairs if slot.writable}
    writable = tuple(binding.buffer in written for binding in bindings)
    if writable not in pipeline.variants:
        slots = tuple(replace(slot, writable=it.buffer in written) for slot, it in pairs)
        widened = replace(program, buffers=slots)
        pipeline.variants[writable] = _variant(device, widened, pipeline.immediates)
    return pipeline.variants[writable]


def pack_params(params: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(params)}I", *params)


def bind_group(device: Device, variant: Variant, bindings: Sequence[Binding]) -> Owned:
    entries = ffi.new("WGPUBindGroupEntry[]", len(bindings))
    for number, (entry, (buffer, offset, size)) in enumerate(zip(entries, bindings, strict=True)):
        entry.binding, entry.buffer, entry.offset = number, buffer.handle, offset
        # The last words must be in reach of a vec4. Buffers and offsets are multiples of 16.
        entry.size = -(-max(size, 1) // 16) * 16
    descriptor = new(
        "BindGroupDescriptor",
        layout=variant.layout.handle,
        entryCount=len(entries),
        entries=entries,
    )
    return device.create("BindGroup", "bind a dispatch's buffers", descriptor)
