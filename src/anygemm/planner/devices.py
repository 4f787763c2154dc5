"""What the planner assumes of a device, beyond what its driver tells."""

from dataclasses import replace

from anygemm.core.caps import Caps


def without_faults(caps: Caps) -> Caps:
    """`caps` less what a driver offers and is known to get wrong."""
    # Mesa 26's matrices assume 8 lanes. At 16 they give wrong elements or crash its compiler.
    if caps.name.startswith("llvmpipe") and caps.subgroup_size != 8:
        return replace(caps, tiles=())
    return caps


def preferred_layout(caps: Caps) -> str:
    return "fragment" if builds_fragments(caps) else "k_major"


def builds_fragments(caps: Caps) -> bool:
    """Whether `direct` and `few_rows` are defaults: only where they were measured to win."""
    return caps.vendor == "nvidia" and any(tile.orders for tile in caps.tiles)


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
