"""Ctrl-C waits while the main thread is in code that changes shared state.

The handler looks at the stack, so that code pays nothing to be protected, from its very first
instruction. The signal is then passed on as the code returns, or earlier at a `safe_point`.
"""

import _signal  # type: ignore[import-not-found]
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeVar

PROTECTED = (
    __name__,
    "anygemm.backends",
    "anygemm.llm.network",
    "anygemm.llm.scheduler",
    "anygemm.onnx.session",
    "anygemm.ops.bands",
    "anygemm.runtime.binder",
    "anygemm.runtime.device",
    "anygemm.runtime.engine",
    "anygemm.runtime.host_pages",
    "anygemm.runtime.plans",
    "anygemm.runtime.pool",
    "anygemm.runtime.recording",
)
"""Modules and packages, with all that they call. Not their constructors: those share nothing."""

WAIT_SECONDS = 0.05
"""The longest that a wait should go without a safe point."""

Handler = Callable[[int, FrameType | None], object]
Function = TypeVar("Function", bound=Callable[..., Any])

_SIGINT, _getsignal = _signal.SIGINT, _signal.getsignal  # `signal`'s own takes microseconds


@dataclass
class _Noted:
    handler: Handler
    until: FrameType | None  # it returns


_noted: _Noted | None = None
_seen: object = None  # the process's handler, at the last look
_uninterrupted: set[CodeType] = set()


def safe_point() -> None:
    """Where an error could be raised anyway. It also puts our handler in front of a new one."""
    if (_noted or _getsignal(_SIGINT) is not _seen) and _is_main_thread():
        _install()
        frame = sys._getframe(1)  # noqa: SLF001
        if _noted and not any(map(_must_finish, _stack(frame))):
            _deliver(_noted.handler, frame)


def uninterrupted(function: Function) -> Function:
    """Safe points do not count inside it, since it would leak what it had in hand."""
    _uninterrupted.add(function.__code__)
    return function


@dataclass(frozen=True)
class _Deferring:
    handler: Handler

    def __call__(self, _number: int, frame: FrameType | None) -> None:
        global _noted
        if not (protected := _outermost_protected(frame)):
            _deliver(self.handler, frame)
        elif not _noted:
            _noted = _Noted(self.handler, protected)
            sys.setprofile(_watch)


def _install() -> None:
    """A signal that is ignored, or that ends the process, is left so."""
    global _seen
    _seen = _getsignal(_SIGINT)
    if callable(_seen) and not isinstance(_seen, _Deferring):
        _seen = _Deferring(_seen)
        _signal.signal(_SIGINT, _seen)


def _watch(frame: FrameType, event: str, _: object) -> None:
    """Sees every call and return, but only while a signal is noted."""
    if not (noted := _noted):
        return
    if noted.until is None:
        # Python's own moments for a signal. Before a C call, it could skip a lock's `__exit__`.
        if event in ("call", "c_return") and not _is_generator(frame):
            noted.until = _outermost_protected(frame)
            if not noted.until:
                _deliver(noted.handler, frame)
    elif frame is noted.until and event == "return":
        noted.until = None
        is_entering = frame.f_code.co_name == "__enter__"  # its `__exit__` would never be called
        if not (is_entering or _is_generator(frame) or _is_finaliser(frame)):
            _deliver(noted.handler, frame.f_back)


def _deliver(handler: Handler, frame: FrameType | None) -> None:
    global _noted
    if _noted:
        _noted = None
        sys.setprofile(None)
    handler(_SIGINT, frame)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Outwards, as far as a handler that was called at a safe moment."""
    while frame and frame.f_code is not _deliver.__code__:
        yield frame
        frame = frame.f_back


def _outermost_protected(frame: FrameType | None) -> FrameType | None:
    found = [it for it in _stack(frame) if _is_protected(it) or _is_finaliser(it)]
    return found[-1] if found else None


def _is_protected(frame: FrameType) -> bool:
    return _module(frame).startswith(PROTECTED) and frame.f_code.co_name != "__init__"


def _is_finaliser(frame: FrameType) -> bool:
    """Python prints what one raises, and goes on."""
    return frame.f_code.co_name == "__del__" or _module(frame) in ("weakref", "_weakrefset")


def _must_finish(frame: FrameType) -> bool:
    return frame.f_code in _uninterrupted or _is_finaliser(frame)


def _is_generator(frame: FrameType) -> bool:
    """Its events may be a `yield`, or its closing by the collector."""
    kinds = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return bool(frame.f_code.co_flags & kinds)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
