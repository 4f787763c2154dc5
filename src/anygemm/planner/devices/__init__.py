"""What the planner assumes of a device, beyond what its driver tells."""

from collections.abc import Callable
from dataclasses import replace
from math import inf

from anygemm.core.caps import Caps, FragmentOrders, MatrixTile, Traits
from anygemm.planner.devices.families import gpu_family

_METAL_INVOCATIONS = 256  # it silently drops a dispatch with more than its registers allow


def recognised(caps: Caps, by_family: bool = True) -> Caps:
    """`caps` with its family's traits, and less what its driver is known to get wrong."""
    family = gpu_family(caps.vendor, caps.name)
    traits = family.traits if family else caps.traits
    if not traits.matrices or traits.matrix_lanes not in (None, caps.subgroup_size):
        caps = replace(caps, tiles=())
    on_metal = caps.is_translated or caps.driver.startswith("wgpu on Metal")
    limits = caps.max_invocations, traits.invocations, _METAL_INVOCATIONS if on_metal else None
    caps = replace(caps, max_invocations=min(filter(None, limits)))
    return with_traits(caps, traits) if by_family else caps


def with_traits(caps: Caps, traits: Traits) -> Caps:
    return replace(caps, traits=traits).at(traits.lanes)


def with_orders(caps: Caps, find: Callable[[MatrixTile, int], FragmentOrders | None]) -> Caps:
    """`caps` with its tiles' element orders, at each subgroup size."""
    if not caps.tiles or not caps.probes_orders:
        return caps
    by_size = {
        lanes: tuple(replace(tile, orders=find(tile, lanes)) for tile in caps.tiles)
        for lanes in caps.pinnable_sizes
    }
    assert caps.subgroup_size
    return replace(caps, tiles=by_size[caps.subgroup_size], tiles_by_size=tuple(by_size.items()))


def known_orders(caps: Caps, tile: MatrixTile, lanes: int) -> FragmentOrders | None:
    """From the family's file, for where the probe cannot run."""
    family = gpu_family(caps.vendor, caps.name)
    known = family.tiles.get(lanes, ()) if family else ()
    return next((it.orders for it in known if replace(it, orders=None) == tile), None)


def register_budget(caps: Caps, invocations: int, lanes: int | None) -> float:
    """For each invocation of a workgroup. Where `lanes` is not pinned, the compiler picks them."""
    traits = caps.traits
    if traits.registers is None:
        return inf
    in_subgroup = (traits.subgroup_registers or inf) / lanes if lanes else inf
    return min(traits.registers, in_subgroup, (traits.workgroup_registers or inf) / invocations)


def preferred_layout(caps: Caps) -> str:
    return caps.traits.layout or ("fragment" if builds_fragments(caps) else "k_major")


def builds_fragments(caps: Caps) -> bool:
    """Whether the kernels that build fragments are defaults."""
    return caps.traits.fragments and any(tile.orders for tile in caps.tiles)


def has_narrow_subgroups(caps: Caps) -> bool:
    """Then a block of matrices needs many subgroups, each with few of its sums."""
    return caps.kind != "cpu" and (caps.subgroup_size or 32) <= 16


def processors(caps: Caps) -> int:
    """Where the driver does not tell, a usual number."""
    return caps.multiprocessors or (96 if caps.kind == "discrete" else 32)


def submission_work(caps: Caps) -> int:
    """Multiply-adds after which work is submitted: about 5 ms of an H200's matrix cores.

    Later would risk a slow GPU's watchdog; sooner costs the host as much as several eager calls.
    """
    if caps.multiprocessors:
        return caps.multiprocessors << 33
    return 1 << (37 if caps.kind == "discrete" else 35)  # 0.7 s at 100 GFLOP/s
