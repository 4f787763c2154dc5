"""A whole model's speed in llama.cpp, with flash attention and every layer on the GPU."""

import json
import subprocess
from pathlib import Path
from statistics import median

from anygemm.bench.model import Test

ROUNDS = 3


def seconds(programs: Path, model: Path, test: Test, warm_ups: int) -> float:
    """For each token. With no `warm_ups` it runs once, which fills the driver's shader cache."""
    common = ["-m", model, "-ngl", 99, "-fa", 1]
    if test.sequences > 1:
        rows = ",".join([str(test.sequences)] * (2 if warm_ups else 1))  # the first warms up
        context = max(test.sequences * (test.depth + test.tokens), 512)  # it aborts on a few
        sizes = ["-npp", test.depth, "-ntg", test.tokens, "-npl", rows, "-c", context]
        done = _run(programs / "llama-batched-bench", *common, *sizes, "--output-format", "jsonl")
        lines = (it for it in (done.stdout + done.stderr).splitlines() if "speed_tg" in it)
        return 1 / max(json.loads(it[it.index("{") :])["speed_tg"] for it in lines)

    # At a depth it restores its cache before each run, with the GPU idle, so the best counts.
    rounds = (ROUNDS + (1 if test.depth else warm_ups)) if warm_ups else 1
    prompt, steps = (test.tokens, 0) if test.is_prompt else (0, test.tokens)
    sizes = ["-p", prompt, "-n", steps, "-d", test.depth, "-r", rounds]
    (row,) = json.loads(_run(programs / "llama-bench", *common, *sizes, "-o", "json").stdout)
    return 1 / (max(row["samples_ts"]) if test.depth else median(row["samples_ts"][-ROUNDS:]))


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-1000:]}")
    return done
