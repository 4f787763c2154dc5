"""A model as plain data, with nothing of protobuf left in it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anygemm.core.op import BOOL, F16, F32, I8, I32, I64, U8, Array, DType

TYPES: dict[int, DType] = {1: F32, 10: F16, 2: U8, 3: I8, 6: I32, 7: I64, 9: BOOL}
"""The types that anygemm runs, by ONNX's numbers for them."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime gives it. A size that may vary is a name or None."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None] | None
    dtype: DType = field(repr=False)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Node:
    operator: str  # after its domain, unless that is the standard one: "com.microsoft.Gelu"
    name: str
    inputs: tuple[str, ...]  # "" for one that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[Node]  # each after those that it reads
    constants: Mapping[str, Array]
    inputs: Sequence[NodeArg]
    outputs: Sequence[NodeArg]
    overridable: Sequence[NodeArg] = ()  # constants that a feed may replace
    metadata: ModelMetadata = field(default_factory=ModelMetadata)


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """The nodes on which some outputs depend."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            kept.append(node)
            wanted.update(filter(None, node.inputs))
    return kept[::-1]
