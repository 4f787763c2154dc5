"""Compile the default plans with Mesa's real compilers, for each GPU family, and fail on a spill.

python -m scripts.compilers FOLDER [--gpu rdna3 --gpu "arc b"] [--only "model llama"]
python -m scripts.compilers FOLDER --product Q4_K,512 --kernel staged --precision f16

FOLDER is where scripts/mesa.py installed the drivers.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import anygemm as ag
from anygemm.core.ops.matmul import Matmul
from anygemm.core.statistics import registers, spills
from anygemm.planner.devices.families import gpu_families
from anygemm.planner.families import FAMILIES
from anygemm.runtime.internals import compiling_twin, engine_of
from scripts import compiler_cases, mesa

MOST_SECONDS = 5.0  # for one pipeline
GPUS = {name: target for family in gpu_families() for name, target in family.compilers.items()}
# Its lanes have 128 registers, and attention over large heads needs more.
PRODUCTS_ONLY = ("Apple M1",)


def chosen_cases(args: argparse.Namespace) -> dict[str, compiler_cases.Case]:
    if not args.product:
        every = compiler_cases.cases().items()
        return {name: case for name, case in every if any(it in name for it in args.only or [""])}
    options = {"kernel": args.kernel, "precision": args.precision}
    return {
        text: partial(
            compiler_cases.product,
            **dict(zip(("format", "m", "n", "k"), fields, strict=False)),
            **options,
        )
        for text in args.product
        for fields in [[int(it) if it.isdigit() else it for it in text.split(",")]]
    }


def check(gpu: str, args: argparse.Namespace) -> list[str]:
    """Print a line for each pipeline, once however many cases share it. Give what is wrong."""
    device = compiling_twin(ag.device("vulkan"))
    engine, faults, ops, seen = engine_of(device), [], set(), set()
    print(f"\n{gpu}: {device.name}, {engine.caps.driver}")
    print(f"  {'case':34}{'shader':16}{'registers':>9}{'spills':>8}{'seconds':>9}")
    for case, run in chosen_cases(args).items():
        run(device)
        new = [op for op in engine.planned if op not in ops]
        ops.update(new)
        plans = [engine.sound_plan(op) for op in new]
        users = {step.shader: plan for plan in plans for step in plan.dispatches}
        for shader in users:
            engine.compile(shader)
        for shader in [it for it in engine.compiled if it not in seen]:
            seen.add(shader)
            built, plan = engine.compiled[shader].pipeline, users.get(shader)
            told = engine.backend.statistics(built)
            spilled, note = spills(told), ""
            if spilled is None:
                faults.append(f"{gpu} gives no count of spills by a known name: {told}")
            elif spilled and not plan:
                note = "gave way"
            elif spilled and (gpu not in PRODUCTS_ONLY or isinstance(plan.problem, Matmul)):
                faults.append(f"{gpu}, {case}: {shader.name} has {spilled} spills")
            if built.seconds > MOST_SECONDS:
                faults.append(f"{gpu}, {case}: {shader.name} took {built.seconds:.1f} s")
            config = getattr(shader, "kernel", None) or getattr(shader, "config", None)
            values = config.describe().values() if hasattr(config, "describe") else ()
            figures = f"{registers(told)!s:>9}{spilled!s:>8}{built.seconds:9.2f}"
            print(
                f"  {case:34}{shader.name:16}{figures} ",
                *values,
                note,
                told if args.figures else "",
            )
    if not (args.only or args.product):
        unmet = FAMILIES.keys() - {type(op) for op in ops}
        faults += [f"No case in scripts/compiler_cases.py has a {it.__name__}" for it in unmet]
    return faults


def start(gpu: str, folder: Path) -> subprocess.CompletedProcess[str]:
    """Each driver needs a process of its own. It plans by the rules, and by no user's tables."""
    command, environment = mesa.command(folder.resolve(), GPUS[gpu], sys.executable)
    command += ["-m", "scripts.compilers", *sys.argv[1:], "--inside", gpu]
    with tempfile.TemporaryDirectory() as cache:
        environment["ANYGEMM_CACHE_DIR"] = cache
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--gpu", action="append", type=str.lower, choices=[it.lower() for it in GPUS]
    )
    parser.add_argument("--only", action="append", help="cases whose names hold this")
    parser.add_argument("--product", action="append", help="FORMAT,M[,N,K], in place of the cases")
    parser.add_argument("--kernel", help="for --product")
    parser.add_argument("--precision", help="for --product")
    parser.add_argument("--figures", action="store_true", help="print all that the driver tells")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        sys.exit("\n".join(check(args.inside, args)) or 0)
    gpus, errors = [it for it in GPUS if not args.gpu or it.lower() in args.gpu], []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for gpu, done in zip(gpus, pool.map(partial(start, folder=args.folder), gpus), strict=True):
            print(done.stdout, end="", flush=True)
            if done.returncode:
                errors.append(f"\n{gpu} failed with status {done.returncode}:\n{done.stderr}")
            elif {"RADV_DEBUG", "INTEL_DEBUG", "AGX_MESA_DEBUG", "NAK_DEBUG"} & os.environ.keys():
                print(done.stderr, file=sys.stderr)  # the machine code
    sys.exit("".join(errors) or 0)


if __name__ == "__main__":
    main()
