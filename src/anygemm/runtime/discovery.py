"""Finding devices, and choosing one."""

from functools import cache
from importlib import import_module
from typing import get_args

from anygemm.backends.base import Adapter
from anygemm.core.caps import DeviceKind
from anygemm.core.errors import ArgumentError, DeviceError, warn_caller
from anygemm.runtime import settings
from anygemm.runtime.device import Device

_BACKENDS = {"vulkan": "vulkan", "webgpu": "webgpu", "sim": "simulator"}  # in order of preference
_known: dict[tuple[str, frozenset[str]], Device] = {}


@cache
def _adapters(interface: str) -> list[Adapter] | str:
    """An interface's adapters, or why it has none. Back ends are imported only when asked for."""
    try:
        return list(import_module(f"anygemm.backends.{_BACKENDS[interface]}").adapters())
    except DeviceError as error:
        return str(error)


def missing_driver(interface: str = "vulkan") -> str | None:
    """Why an interface has no device, if it has none."""
    found = _adapters(interface)
    return found if isinstance(found, str) else None


def _rank(device: Device) -> tuple[int, ...]:
    caps = device._caps  # noqa: SLF001
    memory = 0 if caps.kind == "simulated" else caps.memory_bytes
    interface = list(_BACKENDS).index(device.id.partition(":")[0])
    return get_args(DeviceKind).index(caps.kind), caps.is_translated, interface, -memory


def _devices_of(*interfaces: str) -> list[Device]:
    disabled = settings.disabled_features()
    found = [adapters for adapters in map(_adapters, interfaces) if not isinstance(adapters, str)]
    known = [
        _known.setdefault((adapter.id, disabled), Device(adapter, disabled))
        for adapters in found
        for adapter in adapters
    ]
    return sorted(known, key=_rank)


def devices() -> list[Device]:
    """Every device, best first. None is opened."""
    return _devices_of(*_BACKENDS)


@cache
def _warn_of_simulator() -> None:
    warn_caller(
        f"{missing_driver()} Until then anygemm uses its simulator, which is right but very slow.",
        RuntimeWarning,
    )


def _best() -> Device:
    vulkan = _devices_of("vulkan")
    # Nothing ranks above a discrete GPU's own Vulkan driver, so the other back ends need not start.
    best = vulkan[0] if vulkan and _rank(vulkan[0])[:2] == (0, False) else devices()[0]
    if best.kind == "simulated":
        _warn_of_simulator()
    return best


def device(name: Device | str | None = None) -> Device:
    """The device called "vulkan", "vulkan:1", "webgpu", "sim" or "sim:rdna3", or else the best."""
    if isinstance(name, Device):
        return name
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"A device is a Device or a name such as 'vulkan:0', not {name!r}.")
    origin = "" if name else " (from ANYGEMM_DEVICE)"
    wanted = name.strip().lower() if name else settings.default_device()
    if wanted is None:
        return _best()
    interface = wanted.partition(":")[0]
    if interface in _BACKENDS:
        if why := missing_driver(interface):
            raise DeviceError(f"The device {wanted!r}{origin} is not available. {why}")
        for candidate in _devices_of(interface):
            if wanted in (interface, candidate.id):
                return candidate
    choices = ", ".join(candidate.id for candidate in devices())
    raise ArgumentError(f"There is no device {wanted!r}{origin}. Choose from {choices}.")
