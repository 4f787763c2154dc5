"""What the planner must be told of a family of ops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol

from anygemm.core.caps import Caps
from anygemm.core.plan import Dispatch, Planned
from anygemm.kernels.base import Config


class Choice(NamedTuple):
    kernel: Any  # a `Config` of the op's family
    splits: int = 1


class Bucket(NamedTuple):
    """Ops that share a tuned config. Sizes round up by so little that they share its grid too."""

    format: str
    layout: str  # for a dense w, how it lies; for patches, the filter's shape
    precision: str
    x: str  # the type, and how it lies
    y: str
    batch: int
    m: int
    n: int
    k: int


class Schedule(Protocol):
    """One choice, cut to a device's limits. Making one raises `SizeError` if no cut will do."""

    @property
    def splits(self) -> int: ...

    @property
    def scratch_bytes(self) -> int: ...

    def dispatches(self) -> Iterable[Dispatch]: ...


class Family(ABC, Generic[Planned]):
    kernels: Mapping[str, type[Config]]

    @abstractmethod
    def ranking(self, op: Planned, caps: Caps) -> dict[str, str]:
        """Every kernel's name, best first, with what it is best at."""

    @abstractmethod
    def candidates(self, name: str, op: Planned, caps: Caps) -> Iterable[Choice]:
        """A kernel's configs, best first; the first that fits the device is taken."""

    @abstractmethod
    def schedule(self, op: Planned, caps: Caps, choice: Choice) -> Schedule: ...

    def asked(self, op: Planned) -> str | None:
        """The kernel that the caller insists on."""
        return None

    def kernel_refusal(self, name: str, op: Planned, caps: Caps) -> str | None:
        """Why no config of a kernel can run an op, if none can."""
        return None

    def config_refusal(self, config: Any, op: Planned, caps: Caps) -> str | None:
        why: str | None = config.refusal(caps)
        return why

    def bucket(self, op: Planned) -> Bucket | None:
        """None if there is nothing to tune."""
        return None


@dataclass(frozen=True)
class Listed:
    """A schedule that is already worked out."""

    listed: tuple[Dispatch, ...]
    splits: int = 1
    scratch_bytes: int = 0

    def dispatches(self) -> Iterable[Dispatch]:
        return self.listed


class OneKernel(Family[Planned]):
    """Ops with one plain kernel, which leaves nothing to choose."""

    def __init__(self, name: str, cut: Callable[[Planned, Caps], Iterable[Dispatch]]) -> None:
        self.kernels = {name: type(name, (Config,), {"name": name, "is_plain": True})}
        self._cut = cut

    def ranking(self, op: Planned, caps: Caps) -> dict[str, str]:
        return dict.fromkeys(self.kernels, "is the only kernel for this op")

    def candidates(self, name: str, op: Planned, caps: Caps) -> Iterable[Choice]:
        return [Choice(self.kernels[name]())]

    def schedule(self, op: Planned, caps: Caps, choice: Choice) -> Schedule:
        return Listed(tuple(self._cut(op, caps)))
