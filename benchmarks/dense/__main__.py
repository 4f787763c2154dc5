"""Time dense products over a sweep of shapes, beside ONNX Runtime WebGPU and llama.cpp.

    python -m benchmarks.dense --llama PREFIX/lib --json dense.json

A cell is one shape, type, interface and kernel. Its products all write one output, so each runs
after the last, and a sample of that output is checked against float64. Both sides use the same
operands again and again, so they may stay in the cache; only beside llama.cpp are weights cold.
anygemm is timed by the device's clock, and benchmarks/onnx_runtime.py says how that peer is.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anygemm as ag
from anygemm.measure.timing import Stopwatch, is_gpu
from benchmarks.dense.cases import (
    CHOSEN,
    DTYPES,
    LAYERS,
    NAMED,
    ONNX,
    SWEEP_SHAPES,
    Case,
    sweep,
)
from benchmarks.dense.tables import (
    cell_record,
    print_checks,
    print_named,
    print_targets,
)
from benchmarks.dense.trials import (
    progress,
    time_cases,
    time_layers,
)


def arguments() -> argparse.Namespace:
    def names(*known: str) -> Callable[[str], list[str]]:
        def split(text: str) -> list[str]:
            if known and not set(text.split(",")) <= set(known):
                raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}")
            return text.split(",")

        return split

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--parts", type=names("sweep", "named", "layer"), default="sweep,named,layer")
    add("--devices", type=names(), default="vulkan,webgpu")
    add("--dtypes", type=names(*DTYPES), default="f32,f16")
    add("--kernels", type=names(), default=f"{CHOSEN},packed,subgroup16")
    add("--first", type=int, default=SWEEP_SHAPES, help="how many of the sweep's shapes to time")
    add("--shapes", type=names(), help="MxNxK,... in place of the sweep")
    add("--peer-shapes", type=int, default=42, help="how many of them ONNX Runtime times too")
    add("--no-onnx", action="store_true", help="leave ONNX Runtime out")
    add("--llama", help="the folder that holds libggml-vulkan.so.0; the part `layer` needs it")
    add("--rounds", type=int, default=5, help="runs of each cell, of which the median is taken")
    add("--count", type=int, help="products in a run; by default it follows from the shape")
    add("--shrink", type=int, default=1, help="divide every size by this, for a software driver")
    add("--json", type=Path, help="also write every cell here")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    swept = sweep()[: args.first]
    if args.shapes:
        swept = [
            Case("sweep", *map(int, text.replace("×", "x").split("x"))) for text in args.shapes
        ]
    wanted = [case.shrunk(args.shrink) for case in (*swept, *NAMED, *LAYERS)]
    wanted = [case for case in dict.fromkeys(wanted) if case.part in args.parts]
    cases = [case for case in wanted if case.part != "layer"]
    layers = [case for case in wanted if case.part == "layer"]

    devices = {name: ag.device(name) for name in args.devices}
    on_gpu = all(is_gpu(device) for device in devices.values())
    clocks, cells = Stopwatch(on_gpu, rounds=args.rounds), []
    report: dict[str, Any] = {
        "version": 1,
        "devices": {name: device.name for name, device in devices.items()},
        "peers": {},
        "rounds": args.rounds,
        "shrink": args.shrink,
    }
    peer = None
    if cases and not args.no_onnx:
        from benchmarks.onnx_runtime import OnnxRuntime

        peer = OnnxRuntime()
        report["peers"][ONNX] = peer.description
    try:
        if cases:
            cells += time_cases(cases, devices, peer, clocks, args)
        if layers and args.llama:
            cells += time_layers(layers, ag.device("vulkan"), args.llama, clocks, report)
        elif layers:
            progress("llama.cpp is left out: pass --llama")
    finally:  # what was timed before a fault is still worth having
        if args.json:
            args.json.write_text(json.dumps({**report, "cells": list(map(cell_record, cells))}))
        for name, description in (report["devices"] | report["peers"]).items():
            print(f"{name}: {description}")
        if not on_gpu:
            print("This ran on the CPU: its times are no claim about any GPU.")
        print_targets(cells, devices, args.dtypes)
        print_named(cells)
        print_checks(cells)
    if not all(cell.sound or cell.refused for cell in cells):
        raise SystemExit("Some cells were wrong or had no time, and are left out of the ratios.")


if __name__ == "__main__":
    main()
