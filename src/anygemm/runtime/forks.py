"""A forked child has none of a driver's threads, and would wait for them for ever."""

import os

from anygemm.core.caps import Caps
from anygemm.core.errors import DeviceError

_opened: set[str] = set()  # interfaces
_inherited: set[str] = set()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.update(_opened))


def note_opened(caps: Caps) -> None:
    if caps.kind != "simulated":
        _opened.add(caps.interface)


def refuse_child(caps: Caps) -> None:
    if caps.interface in _inherited:
        raise DeviceError(
            f"This process was forked after its parent opened {caps.name}, and no driver survives "
            'that. Start workers with `multiprocessing.get_context("spawn")`.'
        )
