"""Device profiles: what a device tells of itself, and what it leaves to be probed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from anygemm.core.caps import Caps, MatrixTile
from anygemm.core.errors import ArgumentError
from anygemm.planner.devices.families import gpu_families

_FAMILIES = {it.simulator: it for it in gpu_families() if it.simulator}
# The first is the default, and the last has only what the specifications guarantee.
PROFILE_NAMES = (*sorted(_FAMILIES, key=lambda it: (not _FAMILIES[it].traits.timed, it)), "minimal")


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
    if name not in _FAMILIES:
        least = Caps("Simulated minimal device", "sim", "simulated", "other", "NumPy", 1 << 32)
        return Profile(least)
    family = _FAMILIES[name]
    usual = family.tiles.get(family.caps["subgroup_size"], ())
    caps = Caps(
        interface="sim",
        kind="simulated",
        vendor=family.vendor,
        driver="NumPy",
        tiles=tuple(MatrixTile(tile.m, tile.n, tile.k) for tile in usual),
        **family.caps,
    )
    return Profile(caps, family.tiles)
