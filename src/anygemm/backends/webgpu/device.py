"""An open WebGPU device: its errors, and the lives of its objects."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from anygemm.backends.webgpu.native import Handle, ffi, lib, new, text
from anygemm.backends.webgpu.offers import Offer
from anygemm.core.errors import DeviceError, DeviceLostError, OutOfMemoryError

_LOST = "device is lost"
_NO_MEMORY = "not enough memory"


class _Reports(threading.local):
    """wgpu reports an error through a callback, during the failing call and on its thread."""

    def __init__(self) -> None:
        self.messages: list[str] = []


_reports = _Reports()


def _report(_device: Handle, kind: int, message: Any, *_: object) -> None:
    exhausted = kind == lib.WGPUErrorType_OutOfMemory
    _reports.messages.append(_NO_MEMORY if exhausted else " ".join(text(message).split()))


_ON_ERROR = ffi.callback("WGPUUncapturedErrorCallback", _report)
_ON_LOSS = ffi.callback("WGPUDeviceLostCallback", lambda *_: _reports.messages.append(_LOST))


class Owned:
    """An object of the device, released when this is dropped or the device closes."""

    __slots__ = ("_dropped", "destroyed", "handle")

    def __init__(self, handle: Handle, dropped: deque[Handle]) -> None:
        self.handle, self._dropped = handle, dropped
        self.destroyed = False  # a buffer whose memory was given back

    def __del__(self) -> None:
        # This runs on any thread at any time, even at exit, so it only leaves a note.
        self._dropped.append(self.handle)


def refuse_destroyed(buffers: Iterable[Owned]) -> None:
    """wgpu notices a destroyed buffer only at submission, and then ends the process."""
    for buffer in buffers:
        if buffer.destroyed:
            raise DeviceError("A buffer was used after it was freed.")


class Device:
    def __init__(self, offer: Offer) -> None:
        self.offer, self.caps = offer, offer.caps
        self.handle = _request(offer)
        self.closed = self.lost = False
        self._releases: dict[Handle, Callable[[Handle], None]] = {}
        self._dropped: deque[Handle] = deque()
        self._borrowers = 0
        self._returned = threading.Condition()

    def require_usable(self) -> None:
        if self.lost:
            raise DeviceLostError(
                f"The driver gave up {self.caps.name}, and what it held is gone. Open it again."
            )
        if self.closed:
            raise DeviceError(f"{self.caps.name} is closed. Open it again.")

    def check(self, doing: str) -> None:
        """Raise what wgpu has reported to this thread since the last check."""
        if not _reports.messages:
            return
        messages, _reports.messages = _reports.messages, []
        # wgpu-native passes most of these two on as validation errors, so only the words tell.
        words = " ".join(messages).lower()
        if _LOST in words:
            self.lost = True
            self.require_usable()
        if _NO_MEMORY in words:
            raise OutOfMemoryError(
                f"{self.caps.name} has too little free memory to {doing}. "
                "Free some tensors or weights, or use a smaller format."
            )
        raise DeviceError(f"WebGPU could not {doing} on {self.caps.name}: {messages[0]}")

    def create(self, kind: str, doing: str, descriptor: Any) -> Owned:
        """Call `wgpuDeviceCreate<kind>`."""
        handle = getattr(lib, f"wgpuDeviceCreate{kind}")(self.handle, descriptor)
        return self.adopt(kind, doing, handle)

    def adopt(self, kind: str, doing: str, handle: Handle) -> Owned:
        """Own what a call has just returned, or raise its error."""
        release = getattr(lib, f"wgpu{kind}Release")
        try:
            self.check(doing)
        except Exception:
            if handle:
                release(handle)
            raise
        self._releases[handle] = release
        return Owned(handle, self._dropped)

    def buffer(self, nbytes: int, usage: int) -> Owned:
        descriptor = new("BufferDescriptor", size=nbytes, usage=usage)
        return self.create("Buffer", f"allocate {nbytes:,} bytes", descriptor)

    def collect(self) -> None:
        """Release what was dropped. wgpu keeps alive whatever queued work still uses."""
        while self._dropped:
            handle = self._dropped.popleft()
            self._releases.pop(handle)(handle)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Keeps the device open for a thread that does not hold the back end's lock."""
        with self._returned:
            self.require_usable()
            self._borrowers += 1
        try:
            yield
        finally:
            with self._returned:
                self._borrowers -= 1
                self._returned.notify_all()

    def close(self) -> None:
        with self._returned:
            self.closed = True
            self._returned.wait_for(lambda: not self._borrowers)
        while self._releases:
            handle, release = self._releases.popitem()
            release(handle)
        if not self.lost:  # releasing waits for the device, and ends the process if that fails
            lib.wgpuDeviceRelease(self.handle)
        _reports.messages.clear()


def _request(offer: Offer) -> Handle:
    limits = new("Limits")
    ffi.buffer(limits)[:] = b"\xff" * ffi.sizeof(limits[0])  # all ones asks for the default
    limits.nextInChain = ffi.NULL
    for name, value in offer.limits.items():
        setattr(limits, name, value)
    features = ffi.new("WGPUFeatureName[]", list(offer.features))
    descriptor = new(
        "DeviceDescriptor",
        requiredFeatureCount=len(features),
        requiredFeatures=features,
        requiredLimits=limits,
        deviceLostCallbackInfo={"callback": _ON_LOSS},
        uncapturedErrorCallbackInfo={"callback": _ON_ERROR},
    )
    answers: list[tuple[Handle, str]] = []
    on_answer = ffi.callback(
        "WGPURequestDeviceCallback",
        lambda _status, handle, message, *_: answers.append((handle, text(message))),
    )
    lib.wgpuAdapterRequestDevice(offer.adapter, descriptor, {"callback": on_answer})
    handle, why = answers[0]  # wgpu-native answers before it returns
    if not handle:
        raise DeviceError(
            f"WebGPU could not open {offer.caps.name}: {' '.join(why.split())}. "
            "Update its driver, or choose another device."
        )
    return handle
