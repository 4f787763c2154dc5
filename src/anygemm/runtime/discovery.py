"""Finding devices, and choosing one."""

from collections.abc import Iterable
from functools import cache
from typing import get_args

from anygemm.backends.base import Adapter
from anygemm.core.caps import DeviceKind
from anygemm.core.errors import ArgumentError, DeviceError, warn_caller
from anygemm.runtime import settings
from anygemm.runtime.device import Device

_known: dict[tuple[str, frozenset[str]], Device] = {}


@cache
def _adapters(interface: str) -> list[Adapter] | str:
    """An interface's adapters, or why it has none. Back ends are imported only when asked for."""
    if interface == "sim":
        from anygemm.backends.simulator import adapters
    else:
        from anygemm.backends.vulkan import adapters
    try:
        return adapters()
    except DeviceError as error:
        return str(error)


def missing_driver() -> str | None:
    """Why there is no Vulkan device, if there is none."""
    found = _adapters("vulkan")
    return found if isinstance(found, str) else None


def best_first(adapters: Iterable[Adapter]) -> list[Adapter]:
    def rank(adapter: Adapter) -> tuple[int, int]:
        caps = adapter.caps
        return get_args(DeviceKind).index(
            caps.kind
        ), 0 if caps.kind == "simulated" else -caps.memory_bytes

    return sorted(adapters, key=rank)


def _devices_of(interface: str) -> list[Device]:
    found, disabled = _adapters(interface), settings.disabled_features()
    return [
        _known.setdefault((adapter.id, disabled), Device(adapter, disabled))
        for adapter in best_first([] if isinstance(found, str) else found)
    ]


def devices() -> list[Device]:
    """Every device, best first. None is opened."""
    return _devices_of("vulkan") + _devices_of("sim")


@cache
def _warn_of_simulator() -> None:
    warn_caller(
        f"{missing_driver()} Until then anygemm uses its simulator, which is right but very slow.",
        RuntimeWarning,
    )


def device(name: Device | str | None = None) -> Device:
    """The device called "vulkan", "vulkan:1", "sim" or "sim:rdna3"; by default the best one."""
    if isinstance(name, Device):
        return name
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"A device is a Device or a name such as 'vulkan:0', not {name!r}.")
    origin = "" if name else " (from ANYGEMM_DEVICE)"
    wanted = name.strip().lower() if name else settings.default_device()
    if wanted is None:
        if missing_driver():
            _warn_of_simulator()
        return (_devices_of("vulkan") or _devices_of("sim"))[0]
    interface = wanted.partition(":")[0]
    if interface == "vulkan" and (why := missing_driver()):
        raise DeviceError(f"The device {wanted!r}{origin} is not available. {why}")
    for candidate in _devices_of(interface) if interface in ("vulkan", "sim") else ():
        if wanted in (interface, candidate.id):
            return candidate
    choices = ", ".join(candidate.id for candidate in devices())
    raise ArgumentError(f"There is no device {wanted!r}{origin}. Choose from {choices}.")
