"""The scoreboard's JSON: each part's readings, with when, on what and from which commit."""

import json
import re
from datetime import UTC, datetime
from math import isfinite
from pathlib import Path
from typing import Any

import anygemm as ag
from anygemm.runtime.atomic import write_atomically
from benchmarks.scoreboard.part import Reading

FORMAT = 1
ROOT = Path(__file__).parents[2]
COMMITTED = ROOT / "benchmarks" / "scoreboard.json"
NO_GPU = "cpu", "simulated"

Record = dict[str, Any]


def record(readings: list[Reading], device: ag.Device, commit: str) -> Record:
    return {
        "card": device.name,
        "kind": device.kind,
        "driver": device._caps.driver,
        "peers": {it.side: it.version for it in readings if it.version},
        "commit": commit,
        "date": datetime.now(UTC).date().isoformat(),
        "readings": [_as_json(it) for it in readings],
    }


def _as_json(reading: Reading) -> dict[str, Any]:
    fields = reading._replace(version="")._asdict()
    for key in ("value", "error"):
        if (number := fields[key]) is not None:
            fields[key] = float(f"{number:.5g}") if isfinite(number) else 1e300  # JSON has no NaN
    return {key: value for key, value in fields.items() if value not in (None, "")}


def readings(record: Record) -> list[Reading]:
    return [Reading(**fields) for fields in record["readings"]]


def load(path: Path) -> dict[str, Record]:
    found = json.loads(path.read_bytes())
    if found.get("format") != FORMAT:
        raise SystemExit(f"{path} is no scoreboard of format {FORMAT}. Measure its parts again.")
    return found["parts"]


def merge(path: Path, parts: dict[str, Record]) -> None:
    """These parts replace the file's of the same names, and its others stay."""
    parts = (load(path) if path.exists() else {}) | parts
    text = json.dumps({"format": FORMAT, "parts": dict(sorted(parts.items()))}, indent=1)
    text = re.sub(r"\n {5,}|\n {4}(?=})", "", text)  # a line for each reading
    write_atomically(path, f"{text}\n".encode())
