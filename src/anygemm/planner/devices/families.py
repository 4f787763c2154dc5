"""The GPU families. Each is one JSON file here, which says where its facts came from."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from anygemm.core.caps import ElementOrder, FragmentOrders, MatrixTile, Traits


@dataclass(frozen=True)
class GpuFamily:
    name: str
    vendor: str
    names: str  # a pattern for its GPUs' names; empty for the vendor's GPUs of no other family
    traits: Traits
    tiles: Mapping[int, tuple[MatrixTile, ...]]  # by subgroup size, with their element orders
    caps: Mapping[str, Any]  # what one of its GPUs reports
    simulator: str | None  # the name of its profile
    compilers: Mapping[str, str]  # its GPUs that Mesa compiles for, with none present


@cache
def gpu_families() -> tuple[GpuFamily, ...]:
    """Those that are known by name come first."""
    found = [_family(path) for path in sorted(Path(__file__).parent.glob("*.json"))]
    return tuple(sorted(found, key=lambda it: not it.names))


def gpu_family(vendor: str, gpu: str) -> GpuFamily | None:
    own = (it for it in gpu_families() if it.vendor == vendor and re.search(it.names, gpu))
    return next(own, None)


def _family(path: Path) -> GpuFamily:
    data = json.loads(path.read_bytes())
    return GpuFamily(
        path.stem,
        data["vendor"],
        data["names"],
        Traits(family=path.stem, **_frozen(data["traits"])),
        {int(lanes): tuple(map(_tile, tiles)) for lanes, tiles in data.get("tiles", {}).items()},
        _frozen(data.get("caps", {})),
        data.get("simulator"),
        data.get("compilers", {}),
    )


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(it) if isinstance(it, list) else it for name, it in fields.items()}


def _tile(data: dict[str, Any]) -> MatrixTile:
    orders = FragmentOrders(*(_order(data[use]) for use in ("a", "b", "sum")))
    return MatrixTile(data["m"], data["n"], data["k"], orders)


def _order(data: dict[str, list[list[int]]]) -> ElementOrder:
    return ElementOrder(
        lane_bits=tuple((row, column) for row, column in data["lane_bits"]),
        elements=tuple((row, column) for row, column in data["elements"]),
    )
