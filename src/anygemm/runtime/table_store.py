"""Tuning tables on disk: the user's, one a device, and those that ship with the package."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from anygemm.core.caps import Caps
from anygemm.core.errors import FormatError, UnwritableFileError, warn_caller
from anygemm.planner.devices.families import gpu_family
from anygemm.planner.table import KERNEL_VERSION, Table
from anygemm.runtime import settings
from anygemm.runtime.atomic import write_atomically
from anygemm.runtime.table_format import NewerFormatError, Origin, dump_table, parse_table

SHIPPED = Path(__file__).with_name("shipped")
_LOCK_SECONDS = 10.0  # a writer holds it for milliseconds


def load_tables(caps: Caps) -> Table:
    """The user's table above the shipped one. A bad file costs a warning, never a product."""
    origin, wanted = Origin.of(caps), settings.tables()
    own = _users(origin) if "user" in wanted else Table()
    ships = "shipped" in wanted and caps.traits.family
    return replace(own, below=_shipped(origin) if ships else None)


def save_table(caps: Caps, found: Table) -> Path:
    """Merge `found` into the user's table as it is now, which another process may have changed."""
    origin = Origin.of(caps)
    path = table_path(origin)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path):
            merged = _read_or_set_aside(path, origin).updated(found)
            write_atomically(path, dump_table(origin, merged).encode())
    except NewerFormatError as error:
        why = f"a later anygemm wrote it ({error})"
    except OSError as error:
        why = error.strerror or str(error)
    else:
        return path
    raise UnwritableFileError(
        f"The tuning table {path} was not saved: {why}. The results last until this process "
        "ends. To keep them, set ANYGEMM_CACHE_DIR to another folder and tune again."
    )


def table_path(origin: Origin) -> Path:
    """It names no driver or kernel version, so that an update finds the old table stale."""
    name = re.sub(r"[^a-z0-9]+", "-", f"{origin.interface} {origin.gpu}".lower())[:60].strip("-")
    digest = zlib.crc32(ascii((origin.interface, origin.gpu, origin.features)).encode())
    return settings.cache_dir() / "tables" / f"{name}-{digest:08x}.json"


def shipped_path(origin: Origin) -> Path | None:
    family = gpu_family(origin.vendor, origin.gpu)
    return SHIPPED / f"{origin.interface}-{family.name}.json" if family else None


def _shipped(origin: Origin) -> Table | None:
    path = shipped_path(origin)
    if path is None or not path.exists():
        return None
    made, table = parse_table(path.read_bytes())
    if made.kernel_version != KERNEL_VERSION:
        return None
    return replace(table, title=f"the shipped table {path.stem}")


def _users(origin: Origin) -> Table:
    path = table_path(origin)
    try:
        try:
            return _read(path, origin)  # writes are atomic, so reading takes no lock
        except NewerFormatError:
            raise
        except FormatError as error:
            try:
                with _locked(path):
                    return _read_or_set_aside(path, origin)
            except OSError:
                why = f"{error}, and it cannot be moved aside"
    except NewerFormatError as error:
        why = f"a later anygemm wrote it ({error})"
    except OSError as error:
        why = error.strerror or str(error)
    warn_caller(f"The tuning table {path} is not used: {why}.", RuntimeWarning)
    return Table()


def _read(path: Path, origin: Origin) -> Table:
    try:
        made, table = parse_table(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return Table()
    if made.kernel_version > origin.kernel_version:
        raise NewerFormatError(f"its kernels are version {made.kernel_version}")
    for name, then, now in zip(Origin._fields, made, origin, strict=True):
        if then != now:
            raise FormatError(f"its {name.replace('_', ' ')} was {then!r}, and is now {now!r}")
    return table


def _read_or_set_aside(path: Path, origin: Origin) -> Table:
    """Only under the lock, or it could move a sound table that has just replaced the bad one."""
    try:
        return _read(path, origin)
    except NewerFormatError:
        raise
    except FormatError as error:
        names = (path.with_name(f"{path.name}.old{number}") for number in count(1))
        aside = path.rename(next(name for name in names if not name.exists()))
        warn_caller(
            f"The tuning table {path} is damaged or stale: {error}. It is set aside as "
            f"{aside.name}. Run `anygemm tune` for a new one.",
            RuntimeWarning,
        )
        return Table()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    from filelock import FileLock  # slow to import, and reading needs none

    with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
        yield
