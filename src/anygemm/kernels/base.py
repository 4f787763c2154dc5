"""What every kernel's config record provides."""

from dataclasses import dataclass, fields
from typing import ClassVar

from anygemm.core.caps import Caps, MatrixTile
from anygemm.core.op import Precision


@dataclass(frozen=True)
class Config:
    """Its fields are what the planner or the tuner chooses."""

    name: ClassVar[str]
    """Also the name of the shader that does its work."""
    precision: ClassVar[Precision] = "f32"  # the tightest that it serves
    is_plain: ClassVar[bool] = False
    """It needs no optional feature, so it is the fallback."""
    retired: ClassVar[tuple[str, ...]] = ()
    """Fields that it once had. A stored table may name them, to no effect."""

    @classmethod
    def title(cls) -> str:
        """Unlike the name, it is unique among the kernels of all ops."""
        return cls.name

    @property
    def accumulators(self) -> float:
        """In one invocation, where its fields can make them many."""
        return 0

    @property
    def registers(self) -> float:
        """An estimate for one invocation: its sums, their operands, and addresses and counters.

        The planner holds it to the device's budget. `make compilers` shows where it is too low.
        """
        return self.accumulators + min(self.accumulators, 48) + 48

    @property
    def pinned_lanes(self) -> int | None:
        return getattr(self, "subgroup_size", None) or None

    @property
    def workgroup_size(self) -> int:
        """Its `invocations`, or its `subgroups` of pinned lanes; 1 if it has neither."""
        in_subgroups = getattr(self, "subgroups", 1) * (self.pinned_lanes or 1)
        return getattr(self, "invocations", in_subgroups)

    def refusal(self, caps: Caps) -> str | None:
        """Why it cannot run on a device, if it cannot."""
        return None

    def describe(self) -> dict[str, int | str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: f"{value.m}x{value.n}x{value.k}" if isinstance(value, MatrixTile) else value
            for name, value in values.items()
        }
