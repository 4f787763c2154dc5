"""A forked child has none of a driver's threads, and would wait for them for ever."""

import atexit
import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from anygemm.core.caps import Caps
from anygemm.core.errors import DeviceError

_vendors: set[str] = set()  # of the devices that were listed
_loaded: set[str] = set()  # their interfaces
_opened: set[str] = set()
_inherited_loaded: set[str] = set()
inherited: set[str] = set()  # those that a parent had opened


def _enter_child() -> None:
    _inherited_loaded.update(_loaded)
    inherited.update(_opened)
    if "nvidia" in _vendors:  # not at once: another thread may have held the C library's lock
        atexit.register(_skip_c_exit_handlers)


def _skip_c_exit_handlers() -> None:
    """NVIDIA's would tear down the parent's device, which then gives wrong results.

    The last handler to be registered runs first. Python has finished by then, with its own.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's, which passes the status on
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_enter_child)


def note_loaded(caps: Caps) -> None:
    if caps.kind != "simulated":
        _loaded.add(caps.interface)
        _vendors.add(caps.vendor)


@contextmanager
def opening(caps: Caps) -> Iterator[None]:
    """Some drivers serve a child whose parent only listed their devices. NVIDIA's does not."""
    if caps.kind != "simulated":
        _opened.add(caps.interface)
    try:
        yield
    except DeviceError as error:
        if caps.interface in _inherited_loaded:
            raise _advice(f"found {caps.name}, whose driver did not survive") from error
        raise


def refuse_child(caps: Caps) -> None:
    if caps.interface in inherited:
        raise _advice(f"opened {caps.name}, and no driver survives")


def _advice(cause: str) -> DeviceError:
    return DeviceError(
        f"This process was forked after its parent {cause} that. "
        'Start workers with `multiprocessing.get_context("spawn")`.'
    )
