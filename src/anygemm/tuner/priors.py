"""What is known before a search, read from `priors.json`. A dense kernel is "dense NAME" there."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from anygemm.core.caps import Caps


@dataclass(frozen=True)
class Prior:
    """A place to start from, or one that is refuted."""

    kernel: str
    reason: str
    measured: bool  # by us; otherwise published or reasoned
    config: Mapping[str, int | str] = field(default_factory=dict)  # only the fields that matter
    beside: str | None = None  # it holds only where this kernel can run
    above_m: int = 0


@dataclass(frozen=True)
class Priors:
    values: Mapping[str, Mapping[str, Sequence[int]]]  # by kernel or "any", then field; ascending
    together: Sequence[Sequence[str]]  # fields that grow in proportion
    starts: Sequence[Prior]
    denied: Sequence[Prior]

    def values_of(self, kernel: str, name: str) -> Sequence[int]:
        return self.values.get(kernel, {}).get(name, self.values["any"].get(name, ()))


def load_priors(caps: Caps, refuted: bool = False) -> Priors:
    """With `refuted`, nothing is denied."""
    data = json.loads(Path(__file__).with_name("priors.json").read_bytes())
    own = data["architectures"].get(caps.traits.family, {})
    return Priors(
        data["values"],
        data["together"],
        [Prior(**item) for item in own.get("starts", ())],
        [] if refuted else [Prior(**item) for item in own.get("denied", ())],
    )
