"""How a problem is run: a list of dispatches, and the reasons for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from anygemm.core.ops.matmul import Matmul


class Shader(Protocol):
    """A hashable record from which one program is built; equal records share a pipeline."""

    @property
    def name(self) -> str: ...

    def program(self) -> Any: ...


class Extent(NamedTuple):
    """Bytes of an operand: "x", "y", "bias", "residual", "scratch", or "w" and a slab's number."""

    operand: str
    offset: int
    size: int


@dataclass(frozen=True)
class Dispatch:
    """One launch of a shader. Buffers and parameters go by the names its program gives them."""

    shader: Shader
    buffers: Mapping[str, Extent]
    params: Mapping[str, int]
    grid: tuple[int, int, int]
    work: int = 0  # its time in multiply-adds, where no `Matmul` tells that


@dataclass(frozen=True)
class Plan:
    """The kernel chosen for a problem, its dispatches, and why the others were passed over."""

    problem: Matmul
    device: str
    kernel: str
    config: Mapping[str, int | str]
    splits: int
    reason: str
    passed_over: Mapping[str, str]
    dispatches: tuple[Dispatch, ...]
    scratch_bytes: int

    def __str__(self) -> str:
        problem, w = self.problem, self.problem.w
        config = ", ".join(f"{key}={value}" for key, value in self.config.items())
        batch = "".join(f"{axis.size} × " for axis in problem.batch)
        lines = [
            f"problem   {batch}{problem.x.dtype} [{problem.m}, {w.k}] @ "
            f"{w.format} [{w.n}, {w.k}].T, layout {w.layout}, precision {problem.precision}",
            f"device    {self.device}",
            f"kernel    {self.kernel}: {self.reason}",
            f"config    {config}, splits={self.splits}",
        ]
        lines += [f"dispatch  {step.shader.name}, grid {step.grid}" for step in self.dispatches[:6]]
        if len(self.dispatches) > 6:
            lines.append(f"          and {len(self.dispatches) - 6} more")
        lines.append(f"scratch   {self.scratch_bytes:,} bytes")
        lines += [f"not       {name}: {why}" for name, why in self.passed_over.items()]
        return "\n".join(lines)
