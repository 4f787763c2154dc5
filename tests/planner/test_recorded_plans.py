"""The plans of some typical products on each profile, kept as text so that a new rule shows.

After changing a rule on purpose: python -m tests.planner.test_recorded_plans
"""

from pathlib import Path

import pytest

import anygemm as ag
from anygemm.backends.simulator import PROFILE_NAMES
from anygemm.core.ops.matmul import BatchAxis, Dense, DenseMatmul, QuantizedMatmul, Strided
from anygemm.formats import FORMATS
from anygemm.planner import plan
from anygemm.planner.storage import plan_storage

FOLDER = Path(__file__).with_name("plans")


def problems(caps):
    for format, n, k in [("Q4_K", 4096, 14336), ("Q6_K", 151936, 4096), ("Q8_0", 576, 1536)]:
        w = plan_storage(FORMATS[format], n, k, None, caps)
        for m in (1, 4, 16, 64, 512):
            yield QuantizedMatmul(m, w, Strided("f32", 0, k, 1), Strided("f32", 0, n, 1))
    for dtype in ("f32", "f16"):
        for count, m, n, k in [
            (1, 4096, 4096, 4096),
            (1, 384, 1280, 2560),
            (1, 64, 512, 4096),
            (1, 1, 4096, 4096),
            (1, 513, 1025, 67),
            (8, 400, 400, 32),
        ]:
            w = Dense(n, k, Strided(dtype, 0, 1, n))
            batch = (BatchAxis(count, m * k, k * n, m * n),) if count > 1 else ()
            x, y = Strided(dtype, 0, k, 1), Strided(dtype, 0, n, 1)
            yield DenseMatmul(m, w, x, y, precision=dtype, batch=batch)


def plans_as_text(profile):
    caps, lines = ag.device(f"sim:{profile}")._engine().caps, []
    for problem in problems(caps):
        chosen, w = plan(problem, caps), problem.w
        batch = "".join(f"{axis.size}x" for axis in problem.batch)
        config = " ".join(f"{key}={value}" for key, value in chosen.config.items())
        lines.append(
            f"{w.format} {w.layout} {batch}{problem.m}x{w.n}x{w.k}: {chosen.kernel} {config} "
            f"splits={chosen.splits} dispatches={len(chosen.dispatches)}\n"
        )
    return "".join(lines)


@pytest.mark.parametrize("profile", PROFILE_NAMES)
def test_plans_are_as_recorded(profile):
    assert plans_as_text(profile) == (FOLDER / f"{profile}.txt").read_text()


if __name__ == "__main__":
    for name in PROFILE_NAMES:
        (FOLDER / f"{name}.txt").write_text(plans_as_text(name))
