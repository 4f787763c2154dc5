"""What a tuning run found."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from anygemm.core.op import Op
from anygemm.core.ops.matmul import Convolution, Matmul
from anygemm.core.plan import Plan


def is_product(op: Op) -> TypeGuard[Matmul]:
    """Whether a format and M, N and K describe it to a reader."""
    return isinstance(op, Matmul) and not isinstance(op, Convolution)


def title(problem: Op) -> str:
    if not is_product(problem):
        return problem.summary()
    batch = "".join(f"{axis.size} × " for axis in problem.batch)
    return f"{batch}{problem.w.format} [{problem.w.n}, {problem.w.k}] at M = {problem.m}"


def settings_text(plan: Plan[Any]) -> str:
    config = {**plan.config, "splits": plan.splits}
    return " ".join(f"{name}={value}" for name, value in config.items())


@dataclass(frozen=True)
class Tuned:
    """One op. If nothing beat the default, `plan` is `default`."""

    default: Plan[Any]
    plan: Plan[Any]
    default_seconds: float
    seconds: float
    timed: int  # candidates
    rejected: Mapping[str, int]  # candidates that "spill", "fail" or are "wrong"

    @property
    def gain(self) -> float:
        return self.default_seconds / self.seconds


@dataclass(frozen=True)
class TunedLayout:
    """One format and shape of weight, over all its M."""

    format: str
    n: int
    k: int
    default: str
    layout: str
    speeds: Mapping[str, float]  # each layout's geometric mean, as a multiple of the default's


@dataclass(frozen=True)
class Tuning:
    """Print it."""

    products: tuple[Tuned, ...]
    layouts: tuple[TunedLayout, ...]
    skipped: tuple[tuple[str, str], ...]  # a product, and why
    seconds: float
    path: Path | None  # of the user's table, if anything was saved
    unsaved: str | None  # why saving failed

    def __str__(self) -> str:
        lines = [
            f"{title(it.plan.problem)}: {it.default_seconds * 1e6:.1f} us -> "
            f"{it.seconds * 1e6:.1f} us ({it.gain:.2f}×), {it.plan.kernel} {settings_text(it.plan)}"
            for it in self.products
        ]
        lines += [
            f"{it.format} [{it.n}, {it.k}]: layout {it.layout} ({it.speeds[it.layout]:.2f}×)"
            for it in self.layouts
        ]
        lines += [f"{what}: skipped. {why}" for what, why in self.skipped]
        return "\n".join([*lines, self.unsaved or self.ending])

    @property
    def ending(self) -> str:
        return f"Saved to {self.path}." if self.path else "Nothing new was saved."
