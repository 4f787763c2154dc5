"""What calibration found on a driver, kept between processes.

A file appears by a rename. One that is damaged, or for another driver, costs only a repeat.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from anygemm.core.caps import Caps, Lead, Traits
from anygemm.layouts import LAYOUTS
from anygemm.runtime import settings
from anygemm.runtime.atomic import write_atomically
from anygemm.runtime.table_format import Origin
from anygemm.runtime.table_store import table_path

FORMAT_VERSION = 1


class Calibration(NamedTuple):
    """The traits that it sets."""

    registers: int | None
    layout: str | None
    int8: bool | None
    leads: tuple[Lead, ...]

    def applied(self, traits: Traits) -> Traits:
        return replace(traits, calibrated=True, **self._asdict())


def recalled(caps: Caps) -> Traits:
    """The device's traits, with any calibration that was stored for this driver."""
    try:
        record = json.loads(_path(caps).read_bytes())
        leads = tuple(Lead(**it) for it in record["leads"])
        found = Calibration(record["registers"], record["layout"], record["int8"], leads)
    except (OSError, ValueError, RecursionError, TypeError, KeyError):
        return caps.traits
    current = _heading(caps).items() <= record.items() and "user" in settings.tables()
    return found.applied(caps.traits) if current and _is_sound(found) else caps.traits


def remember(caps: Caps, found: Calibration) -> Path:
    path, leads = _path(caps), [it._asdict() for it in found.leads]
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {**_heading(caps), **found._asdict(), "leads": leads}
    write_atomically(path, (json.dumps(record, indent=2) + "\n").encode())
    return path


def _is_sound(found: Calibration) -> bool:
    typed = all(
        isinstance(value, kind)
        for lead in found.leads
        for value, kind in zip(lead, Lead.__annotations__.values(), strict=True)
    )
    return typed and found.layout in (None, *LAYOUTS) and isinstance(found.registers, int | None)


def _path(caps: Caps) -> Path:
    table = table_path(Origin.of(caps))
    return settings.cache_dir() / "calibration" / f"{table.stem}-{caps.traits.family or 'any'}.json"


def _heading(caps: Caps) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, **Origin.of(caps)._asdict()}
