"""A model's tensors as its function asks for them: first checked, and then loaded.

A matrix's name lacks its ".weight", and its ".bias" and ".scale" come with it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np

from anygemm.core.errors import FormatError, MissingTensorError, UnsupportedModelError
from anygemm.core.op import Array, Shape
from anygemm.formats import FORMATS
from anygemm.gguf_file.file import GgufFile
from anygemm.gguf_file.tensors import TensorInfo
from anygemm.graph.memory import Workspace
from anygemm.runtime.device import Device
from anygemm.runtime.weight import Weight, uploaded

Names = tuple[str, ...]
Part = tuple[str, int]
"""A matrix's name and its rows."""
Role = Literal["table", "stack", "matrix"]
"""A table is read a row a token, a stack an expert at a time, and a matrix whole."""
Made = TypeVar("Made")

_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ffn_up": ("ffn_gate", "ffn_up"),
}
"""Tensors that some files hold in place of several, one above the other."""


class Joined(NamedTuple):
    """Matrices of one format that share an input, one above the other: (x @ w.T) × scale + bias."""

    weight: Weight
    bias: Array | None
    scale: Array | None


class Source(ABC):
    """Remembers what it gave, so that only the first pass to be built needs the file open."""

    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        self.tensors = tensors
        self._given: dict[Hashable, Any] = {}

    def info(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise MissingTensorError(
                f"The model has no tensor {name!r}, which its architecture needs. The file is "
                "incomplete; download or convert it again."
            )
        return self.tensors[name]

    def matrices(self, parts: tuple[Part, ...], k: int, role: Role, *stack: int) -> list[Joined]:
        """Joined as far as their formats are equal. `stack` is the number of experts, if any."""

        def make() -> list[Joined]:
            held = self._as_held(parts)
            groups = groupby(held, lambda part: self.info(f"{part[0]}.weight").format)
            return [self._joined(list(alike), k, role, stack) for _, alike in groups]

        return self._once((parts, k, role), make)

    def array(self, name: str, shape: Shape) -> Array:
        """A tensor by its whole name, as f32."""
        return self._once((name, shape), lambda: self._keep(self._values(name, shape)))

    def constant(self, key: Hashable, shape: Shape, make: Callable[[], Array]) -> Array:
        """An f32 array that is computed once."""
        return self._once(key, lambda: self._keep(np.ascontiguousarray(make(), np.float32)))

    def ignore(self, prefix: str) -> None:  # noqa: B027
        """Tensors whose names start so have no bearing on the result."""

    def doubt(self, warning: str) -> None:  # noqa: B027
        """Something odd about the file, which does not stop it from running."""

    @abstractmethod
    def _weight(self, names: Names, shapes: Sequence[Shape], role: Role) -> Weight: ...

    @abstractmethod
    def _values(self, name: str, shape: Shape) -> Array: ...

    def _keep(self, array: Array) -> Array:
        return array

    def _once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._given:
            self._given[key] = make()
        return cast("Made", self._given[key])

    def _as_held(self, parts: Sequence[Part]) -> list[Part]:
        """With a fused tensor in place of those that the file lacks."""
        if not parts:
            return []
        if f"{parts[0][0]}.weight" not in self.tensors:
            block, own = parts[0][0].rpartition(".")[0], [it.split(".")[-1] for it, _ in parts]
            for fused, members in _FUSED.items():
                count, name = len(members), f"{block}.{fused}"
                if tuple(own[:count]) == members and f"{name}.weight" in self.tensors:
                    rows = sum(rows for _, rows in parts[:count])
                    # Only its height tells a fused `ffn_up` from one whose gate is lost.
                    if fused not in members or self.tensors[f"{name}.weight"].shape[:1] == (rows,):
                        return [(name, rows), *self._as_held(parts[count:])]
        return [parts[0], *self._as_held(parts[1:])]

    def _joined(self, parts: Sequence[Part], k: int, role: Role, stack: Shape) -> Joined:
        names = tuple(f"{name}.weight" for name, _ in parts)
        shapes = [(*stack, rows, k) for _, rows in parts]
        weight = self._weight(names, shapes, role)

        def beside(held: Collection[str], absent: float, own: Shape | None = None) -> Array | None:
            if role == "table" or not any(held):
                return None
            pieces = [np.full((*stack, rows), absent, np.float32) for _, rows in parts]
            for piece, name in zip(pieces, held, strict=True):
                if name:
                    piece[:] = self._values(name, own or piece.shape)
            return self._keep(np.concatenate(pieces, axis=-1))

        biases, scales, each = [], [], stack or (1,)
        for name, _ in parts:
            self.ignore(f"{name}.input_scale")  # for hardware that quantises x too
            bias, scale = (self.tensors.get(f"{name}.{it}") for it in ("bias", "scale"))
            biases.append(bias.name if bias else "")
            # A longer scale is not the matrix's, and the model's function must ask for it.
            scales.append(scale.name if scale and scale.shape == each else "")
        return Joined(weight, beside(biases, 0), beside(scales, 1, (*stack, 1)))


class _StandIn(NamedTuple):
    shape: Shape


class Inventory(Source):
    """For a dry trace. It checks each tensor against the header, and reads none."""

    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        super().__init__(tensors)
        self.roles: dict[Names, Role] = {}  # of each weight, in the order of use
        self.constant_bytes = 0
        self.doubts: set[str] = set()
        self._used: set[str] = set()
        self._ignored: set[str] = set()

    @property
    def unused(self) -> list[str]:
        ignored = tuple(self._ignored)
        return [it for it in self.tensors if it not in self._used and not it.startswith(ignored)]

    def constant(self, key: Hashable, shape: Shape, make: Callable[[], Array]) -> Array:
        return self._once(key, lambda: self._keep(np.zeros(shape, np.float32)))

    def ignore(self, prefix: str) -> None:
        self._ignored.add(prefix)

    def doubt(self, warning: str) -> None:
        self.doubts.add(warning)

    def _weight(self, names: Names, shapes: Sequence[Shape], role: Role) -> Weight:
        for name, shape in zip(names, shapes, strict=True):
            self._check(name, shape)
        self.roles[names] = role  # a tied table ends as a matrix
        *stack, _, k = shapes[0]
        return cast("Weight", _StandIn((*stack, sum(shape[-2] for shape in shapes), k)))

    def _values(self, name: str, shape: Shape) -> Array:
        self._check(name, shape)
        return np.zeros(shape, np.float32)

    def _keep(self, array: Array) -> Array:
        self.constant_bytes += array.nbytes
        return array

    def _check(self, name: str, shape: Shape) -> None:
        info = self.info(name)
        self._used.add(name)
        if [it for it in info.shape if it != 1] != [it for it in shape if it != 1] or 0 in shape:
            raise FormatError(
                f"The tensor {name!r} has shape {tuple(info.shape)}, and the model's metadata "
                f"calls for {shape}. The file is damaged; download or convert it again."
            )
        if info.format not in FORMATS:
            raise UnsupportedModelError(
                f"The tensor {name!r} is {info.format}, and anygemm cannot read that format. "
                "llama-quantize converts a model to another."
            )


class Weights(Source):
    """Uploads what an `Inventory` has passed; those of `on_host` to host-visible memory."""

    def __init__(
        self,
        file: GgufFile,
        device: Device,
        workspace: Workspace,
        loaded: Callable[[int], None],
        on_host: Collection[Names],
    ) -> None:
        super().__init__(file.tensors)
        self._file, self._device, self._workspace = file, device, workspace
        self._loaded, self._on_host = loaded, on_host

    def _weight(self, names: Names, shapes: Sequence[Shape], role: Role) -> Weight:
        def upload() -> Weight:
            parts = [
                self._file.raw(name).reshape(*shape[:-1], -1)
                for name, shape in zip(names, shapes, strict=True)
            ]
            raw = np.concatenate(parts, axis=-2) if len(parts) > 1 else parts[0]
            on_host, format = names in self._on_host, self.tensors[names[0]].format
            layout = "rows" if on_host and role == "table" else None  # a row is then one long read
            weight = uploaded(raw, format, shapes[0][-1], self._device, layout, on_host)
            self._loaded(raw.nbytes)
            return weight

        return self._once(names, upload)

    def _values(self, name: str, shape: Shape) -> Array:
        """A copy, which does not keep the file mapped."""
        raw, format = self._file.raw(name), self.tensors[name].format
        if format == "F32":
            return raw.view("<f4").reshape(shape).copy()
        return FORMATS[format].values(raw).reshape(shape)

    def _keep(self, array: Array) -> Array:
        return self._workspace.keep(array)
