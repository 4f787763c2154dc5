"""A model's sizes and settings, as its file's metadata gives them."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

from anygemm.core.errors import FormatError, UnsupportedModelError


@dataclass(frozen=True)
class Keys:
    """The keys under an architecture's name. Where one holds a list, a layer sees its own entry.

    A number that is missing or zero takes its default, and is an error if it has none.
    """

    metadata: Mapping[str, Any]
    architecture: str
    layer: int | None = None

    def get(self, key: str, default: object = None) -> Any:
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        if isinstance(value, list) and self.layer is not None and self.layer < len(value):
            return value[self.layer]
        return value

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, default, (int,)))

    def real(self, key: str, default: float | None = None) -> float:
        return float(self._positive(key, default, (int, float)))

    def one_of(self, key: str, *supported: object) -> Any:
        """The first is the default."""
        if (value := self.get(key, supported[0])) not in supported:
            raise UnsupportedModelError(
                f"The model's {self.architecture}.{key} is {value!r:.60}, and anygemm runs only "
                f"{' or '.join(map(repr, supported))}. Use a variant of the model without it."
            )
        return value

    def _positive(self, key: str, default: float | None, types: tuple[type, ...]) -> Any:
        value = self.get(key)
        if default is not None and value in (None, 0):
            return default
        if type(value) not in types or not 0 < value < inf:
            raise FormatError(
                f"The model's {self.architecture}.{key} is {value!r:.60}, and must be one positive "
                "number. Convert the model again with llama.cpp's converter."
            )
        return value
