"""Vulkan's calling conventions in ctypes: result codes, arrays, chains and two-call lists."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from anygemm.backends.vulkan import _generated as vk
from anygemm.core.errors import DeviceError, DeviceLostError, Error, OutOfMemoryError

OUT_OF_MEMORY = (vk.ERROR_OUT_OF_HOST_MEMORY, vk.ERROR_OUT_OF_DEVICE_MEMORY)


def result_name(result: int) -> str:
    return vk.RESULT_NAMES.get(result, f"VkResult {result}")


def error_for(result: int, doing: str) -> Error:
    """The error for a failed call; `doing` reads on from "while"."""
    if result == vk.ERROR_DEVICE_LOST:
        return DeviceLostError(
            f"The device was lost while {doing}, after a fault or a driver time-out. "
            "What it held is gone: open it again."
        )
    cause = f"The Vulkan driver gave {result_name(result)} while {doing}."
    if result in OUT_OF_MEMORY:
        return OutOfMemoryError(f"{cause} Free some tensors, or close other programs.")
    return DeviceError(f"{cause} Update the driver, or choose another device.")


def check(result: int, doing: str) -> None:
    if result < 0:
        raise error_for(result, doing)


def array(element: Any, items: Sequence[Any]) -> Any:
    return (element * len(items))(*items)


def chain(head: vk.Tagged, *rest: vk.Tagged) -> vk.Tagged:
    """Link structures through `pNext`. The caller keeps them alive."""
    for structure, following in pairwise((head, *rest, None)):
        assert structure is not None
        structure.pNext = None if following is None else ctypes.addressof(following)
    return head


def listed(command: Callable[..., int | None], element: Any, *args: Any) -> list[Any]:
    """What a command lists when asked first for the count and then for the items."""
    count = ctypes.c_uint32()
    check(command(*args, count, None) or 0, "listing what it offers")
    items = array(element, [element() for _ in range(count.value)])  # `element()` sets `sType`
    if count.value:
        check(command(*args, count, items) or 0, "listing what it offers")
    return list(items[: count.value])


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
