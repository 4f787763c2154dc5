"""The kernels that failed their check on a driver, kept between processes.

Each has a file of its own, which appears by a rename, so writers need no lock. A file that is lost
or damaged costs only a repeat of the check.
"""

import json
import zlib
from contextlib import suppress
from pathlib import Path

from anygemm.core.caps import Caps
from anygemm.core.release import release
from anygemm.runtime import settings
from anygemm.runtime.atomic import write_atomically

FORMAT_VERSION = 1
_MOST_BYTES = 1 << 16


def recalled(caps: Caps) -> tuple[tuple[str, str], ...]:
    """Kernels and their faults, as this release found them on this driver."""
    found: dict[str, str] = {}
    with suppress(OSError):
        for path in sorted(_folder().glob(f"{_digest(caps)}-*.json")):
            found |= _read(path, caps)
    return tuple(found.items())


def remember(caps: Caps, kernel: str, why: str) -> Path | None:
    """The file, if one could be written."""
    path = _folder() / f"{_digest(caps)}-{kernel.replace(' ', '-')}.json"
    record = {**_heading(caps), "kernel": kernel, "reason": why}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, (json.dumps(record, indent=2) + "\n").encode())
    except OSError:
        return None
    return path


def _read(path: Path, caps: Caps) -> dict[str, str]:
    try:
        with path.open("rb") as file:
            record = json.loads(file.read(_MOST_BYTES))
        kernel, why = record["kernel"], record["reason"]
    except (OSError, ValueError, RecursionError, TypeError, KeyError):
        return {}
    current = all(record.get(key) == value for key, value in _heading(caps).items())
    return {kernel: why} if current and isinstance(kernel, str) and isinstance(why, str) else {}


def _folder() -> Path:
    return settings.cache_dir() / "set-aside"


def _digest(caps: Caps) -> str:
    return f"{zlib.crc32(ascii((caps.interface, caps.name, caps.driver)).encode()):08x}"


def _heading(caps: Caps) -> dict[str, int | str]:
    device = {"interface": caps.interface, "gpu": caps.name, "driver": caps.driver}
    return {"version": FORMAT_VERSION, "anygemm": release(), **device}
