"""The tables of ratios and checks."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from math import inf
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.dense.cases import CHOSEN, LLAMA, ONNX, Case, Cell

ONNX_TARGETS = {
    ("vulkan", "f32"): 1.3,
    ("vulkan", "f16"): 4.0,
    ("webgpu", "f32"): 1.1,
    ("webgpu", "f16"): 1.1,
}
PACKED_TARGET, LLAMA_TARGET = 0.95, 1.1


def fastest(
    cells: Iterable[Cell], part: str, dtype: str, runner: str, variant: str | None = None
) -> dict[Case, float]:
    """Each case's seconds, by default of its fastest variant. Wrong results do not count."""
    found: dict[Case, float] = {}
    for cell in cells:
        wanted = (cell.case.part, cell.dtype, cell.runner) == (part, dtype, runner)
        if wanted and variant in (None, cell.variant) and cell.sound:
            found[cell.case] = min(cell.seconds, found.get(cell.case, inf))
    return found


def print_row(*columns: object) -> None:
    print(f"| {' | '.join(map(str, columns))} |")


def print_heading(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_ratios(
    title: str,
    ours: dict[Case, float],
    against: str,
    theirs: dict[Case, float],
    *,
    mean_target: float | None = None,
    least_target: float | None = None,
) -> None:
    ratios = {case: theirs[case] / seconds for case, seconds in ours.items() if case in theirs}
    if not ratios:
        return
    mean, verdict = geometric_mean(ratios.values()), ""
    if mean_target:
        verdict = f"{mean_target}×: {'met' if mean >= mean_target else 'MISSED'}"
    elif least_target:
        below = sum(ratio < least_target for ratio in ratios.values())
        verdict = f"none below {least_target}×: {f'MISSED by {below}' if below else 'met'}"
    order = sorted(ratios, key=ratios.__getitem__)
    worst, best = (
        ", ".join(f"{ratios[case]:.2f} ({case})" for case in few) for few in (order[:3], order[-1:])
    )
    print_row(title, against, len(ratios), f"{mean:.2f}×", verdict, worst, best)


def print_targets(cells: Sequence[Cell], devices: Iterable[str], dtypes: Sequence[str]) -> None:
    pairs = [(name, dtype) for name in devices for dtype in dtypes]
    swept = partial(fastest, cells, "sweep")
    plans = {(c.case, c.dtype, c.runner, c.variant): c.plan for c in cells}
    noise = []
    print_heading("", "Against", "Shapes", "Geometric mean", "Target", "Worst (M×N×K)", "Best")
    for name, dtype in pairs:
        chosen, packed = swept(dtype, name, CHOSEN), swept(dtype, name, "packed")
        for case in chosen.keys() & packed.keys():
            # One plan timed twice differs only by noise, which is no loss and no win.
            if plans[case, dtype, name, CHOSEN] == plans[case, dtype, name, "packed"]:
                noise.append(abs(chosen[case] / packed[case] - 1))
                packed[case] = chosen[case]
        print_ratios(f"{name} {dtype}", chosen, "packed", packed, least_target=PACKED_TARGET)
    for name, dtype in pairs:
        chosen, target = swept(dtype, name, CHOSEN), ONNX_TARGETS.get((name, dtype))
        print_ratios(f"{name} {dtype}", chosen, ONNX, swept(dtype, ONNX), mean_target=target)
    layers = partial(fastest, cells, "layer", "f16")
    for variant, types in (("matmul", "f16"), ("linear", "f32")):
        title, ours = f"vulkan f16 {variant}, {types} in and out", layers("vulkan", variant)
        print_ratios(title, ours, LLAMA, layers(LLAMA), mean_target=LLAMA_TARGET)
    for name, dtype in pairs:
        forced, packed = swept(dtype, name, "subgroup16"), swept(dtype, name, "packed")
        print_ratios(f"{name} {dtype} subgroup16", forced, "packed", packed)
    if noise:
        print(
            f"\nIn {len(noise)} cells the choice is packed's own plan, and counts as 1.00×. Their "
            f"times differ by {np.median(noise):.1%} in the median and {max(noise):.1%} at most."
        )


def print_named(cells: Sequence[Cell]) -> None:
    groups: dict[tuple[Case, str, str], list[str]] = {}
    for cell in cells:
        if cell.case.part != "sweep":
            kernel = f" ({cell.plan.split()[0]})" if cell.plan and cell.variant == CHOSEN else ""
            result = "refused" if cell.refused else f"{cell.seconds * 1e6:.1f}"
            key = cell.case, cell.dtype, cell.runner
            groups.setdefault(key, []).append(f"{cell.variant}{kernel} {result}")
    if groups:
        print_heading("Product", "Type", "On", "µs")
        for key in sorted(groups, key=lambda key: (key[0].part, str(key[0]), key[1])):
            print_row(*key, "; ".join(groups[key]))


def print_checks(cells: Sequence[Cell]) -> None:
    print_heading("On", "Type", "Cells timed", "Refused", "Largest error", "Wrong or untimed")
    for runner, dtype in dict.fromkeys((cell.runner, cell.dtype) for cell in cells):
        own = [cell for cell in cells if (cell.runner, cell.dtype) == (runner, dtype)]
        timed = [cell for cell in own if not cell.refused]
        wrong = [f"{cell.case} {cell.variant}" for cell in timed if not cell.sound]
        largest = max((cell.error for cell in timed), default=0.0)
        faults = f"{len(wrong)}: {', '.join(wrong[:3])}" if wrong else 0
        print_row(runner, dtype, len(timed), len(own) - len(timed), f"{largest:.1e}", faults)
    if shares := [c.submitting / c.seconds for c in cells if c.runner == ONNX and c.sound]:
        print(
            f"\nLeft out of {ONNX}'s times, its host work would add {np.median(shares):.0%} "
            f"in the median and {max(shares):.0%} at most."
        )


def cell_record(cell: Cell) -> dict[str, Any]:
    record = {**cell.case._asdict(), **asdict(cell), "sound": cell.sound}
    del record["case"]
    return {key: None if value == inf else value for key, value in record.items()}
