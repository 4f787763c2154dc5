"""Device profiles: what a device tells of itself, and what it leaves to be probed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from anygemm.core.caps import Caps, ElementOrder, FragmentOrders, MatrixTile
from anygemm.core.errors import ArgumentError

PROFILE_NAMES = ("nvidia", "rdna3", "arc", "apple", "minimal")


@dataclass(frozen=True)
class Profile:
    """A device to simulate."""

    caps: Caps
    true_tiles: Mapping[int, tuple[MatrixTile, ...]] = field(default_factory=dict, hash=False)
    """For each subgroup size, the tiles with the element orders that `caps` leaves out."""

    def tiles_at(self, lanes: int) -> list[MatrixTile]:
        """The tiles, with their orders, that `caps` offers and subgroups of this size can run."""
        offered = {(tile.m, tile.n, tile.k) for tile in self.caps.tiles}
        tiles = self.true_tiles.get(lanes, ())
        return [tile for tile in tiles if (tile.m, tile.n, tile.k) in offered]


def load_profile(name: str) -> Profile:
    """One of the profiles in `PROFILE_NAMES`."""
    if name not in PROFILE_NAMES:
        raise ArgumentError(
            f"no simulator profile {name!r}; choose from {', '.join(PROFILE_NAMES)}"
        )
    file = resources.files("anygemm.backends.simulator") / "profiles" / f"{name}.json"
    described = json.loads(file.read_text(encoding="utf-8"))
    limits = described["caps"]
    true_tiles = {
        int(lanes): tuple(_tile(tile) for tile in tiles)
        for lanes, tiles in described.get("tiles", {}).items()
    }
    usual_tiles = true_tiles.get(limits.get("subgroup_size"), ())
    caps = Caps(
        interface="sim",
        kind="simulated",
        driver="NumPy",
        pinnable_sizes=tuple(limits.pop("pinnable_sizes", ())),
        tiles=tuple(MatrixTile(tile.m, tile.n, tile.k) for tile in usual_tiles),
        **limits,
    )
    return Profile(caps, true_tiles)


def _tile(described: dict[str, Any]) -> MatrixTile:
    orders = FragmentOrders(*(_order(described[use]) for use in ("a", "b", "sum")))
    return MatrixTile(described["m"], described["n"], described["k"], orders)


def _order(described: dict[str, list[list[int]]]) -> ElementOrder:
    return ElementOrder(
        lane_bits=tuple((row, column) for row, column in described["lane_bits"]),
        elements=tuple((row, column) for row, column in described["elements"]),
    )
