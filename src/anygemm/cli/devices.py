"""`anygemm devices`."""

import warnings
from typing import Any

from anygemm.cli import units
from anygemm.cli.options import JsonFlag
from anygemm.cli.output import print_fields, print_json, print_text, tell
from anygemm.core.errors import Error
from anygemm.runtime import discovery, verdicts
from anygemm.runtime.device import Device
from anygemm.runtime.internals import caps_of


def devices(json: JsonFlag = False) -> None:
    """List every device, best first."""
    found, default, missing = discovery.devices(), _default(), discovery.missing_driver()
    records = [
        {
            **device_record(device),
            "default": device is default,
            "set_aside": dict(verdicts.recalled(caps_of(device))),
        }
        for device in found
    ]
    if json:
        print_json({"devices": records, "why_no_vulkan": missing})
        return
    if missing:
        print_text(missing)
        print_text()
    for index, record in enumerate(records):
        if index:
            print_text()
        _print_device(record)


def device_record(device: Device) -> dict[str, Any]:
    caps = caps_of(device)
    return {
        "id": device.id,
        "name": device.name,
        "kind": device.kind,
        "driver": caps.driver,
        "memory_bytes": caps.memory_bytes or None,
        "subgroup_size": caps.subgroup_size,
        "features": list(caps.features),
        "matrix_tiles": [{"m": tile.m, "n": tile.n, "k": tile.k} for tile in caps.tiles],
    }


def _default() -> Device | None:
    """A wrong ANYGEMM_DEVICE must not hide the list that would put it right."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the list itself says what is missing
            return discovery.device()
    except Error as error:
        tell(f"warning: {error}")
        return None


def _print_device(record: dict[str, Any]) -> None:
    tiles = ["{m}x{n}x{k}".format(**tile) for tile in record["matrix_tiles"]]
    memory = record["memory_bytes"]
    mark = "  (default)" if record["default"] else ""
    print_text(f"{record['id']}  {record['name']}{mark}", "bold")
    print_fields(
        [
            ("  kind", record["kind"]),
            ("  driver", record["driver"]),
            ("  memory", units.memory(memory) if memory else "unknown"),
            ("  subgroup size", str(record["subgroup_size"] or "none")),
            ("  features", ", ".join(record["features"]) or "none"),
            ("  matrix tiles", ", ".join(tiles) or "none"),
            *(("  set aside", f"{name}: {why}") for name, why in record["set_aside"].items()),
        ]
    )
