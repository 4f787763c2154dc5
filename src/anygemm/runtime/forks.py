"""A forked child has none of a driver's threads, and would wait for them for ever."""

import ctypes
import os

from anygemm.core.caps import Caps
from anygemm.core.errors import DeviceError

_opened: set[str] = set()  # interfaces
_inherited: set[str] = set()


def _enter_child() -> None:
    _inherited.update(_opened)
    if _inherited:
        _skip_c_exit_handlers()


def _skip_c_exit_handlers() -> None:
    """NVIDIA's would tear down the parent's device, which then gives wrong results.

    The last handler to be registered runs first. Python has finished by then, with its own.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's, which passes the status on
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_enter_child)


def note_opened(caps: Caps) -> None:
    if caps.kind != "simulated":
        _opened.add(caps.interface)


def refuse_child(caps: Caps) -> None:
    if caps.interface in _inherited:
        raise DeviceError(
            f"This process was forked after its parent opened {caps.name}, and no driver survives "
            'that. Start workers with `multiprocessing.get_context("spawn")`.'
        )
