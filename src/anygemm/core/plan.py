"""How an op is run: a list of dispatches, and the reasons for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from anygemm.core.op import Op

Planned = TypeVar("Planned", bound=Op)
_Held = TypeVar("_Held", bound=Op, covariant=True)


class Shader(Protocol):
    """A hashable record from which one program is built; equal records share a pipeline."""

    @property
    def name(self) -> str: ...

    def program(self) -> Any: ...


class Extent(NamedTuple):
    """Bytes of an operand of the op, or of "scratch"."""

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


@dataclass(frozen=True)
class Plan(Generic[_Held]):
    """The kernel chosen for an op, its dispatches, and why the others were passed over."""

    problem: _Held
    device: str
    kernel: str
    config: Mapping[str, int | str]
    splits: int
    reason: str
    passed_over: Mapping[str, str]
    dispatches: tuple[Dispatch, ...]
    scratch_bytes: int
    chosen: Any = field(repr=False)  # the record behind `config`

    def __str__(self) -> str:
        config = "".join(f"{key}={value}, " for key, value in self.config.items())
        lines = [
            f"problem   {self.problem.summary()}",
            f"device    {self.device}",
            f"kernel    {self.kernel}: {self.reason}",
            f"config    {config}splits={self.splits}",
        ]
        lines += [f"dispatch  {step.shader.name}, grid {step.grid}" for step in self.dispatches[:6]]
        if len(self.dispatches) > 6:
            lines.append(f"          and {len(self.dispatches) - 6} more")
        lines.append(f"scratch   {self.scratch_bytes:,} bytes")
        lines += [f"not       {name}: {why}" for name, why in self.passed_over.items()]
        return "\n".join(lines)
