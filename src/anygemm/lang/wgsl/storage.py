"""A storage buffer has one declaration in WGSL, through which all its views must pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.lang.ir import Op
from anygemm.lang.types import Type, f16, f16x2, u32
from anygemm.lang.wgsl.spelling import bitcast, joined, part, type_name


@dataclass(frozen=True)
class Storage:
    """A declared array. Indices and values are names of `let`s, so they may be repeated."""

    name: str
    element: Type
    atomic: bool = False

    @staticmethod
    def serving(name: str, accesses: Sequence[Op]) -> "Storage":
        """The widest element that no store is narrower than.

        Loads then stay wide. A store to part of a vector could rewrite the rest of it, and race.
        """
        views: list[Type] = [op.attr.element for op in accesses] or [u32]
        stored: list[Type] = [op.attr.element for op in accesses if op.name != "load"]
        mixed = len({view.kind for view in views}) > 1
        if any(op.name.startswith("atomic") for op in accesses) or (mixed and f16 in stored):
            return Storage(name, u32, atomic=True)
        grain = u32 if mixed else views[0].scalar
        nbytes = min([max(view.nbytes for view in views), *(view.nbytes for view in stored)])
        return Storage(name, Type(grain.kind, nbytes // grain.nbytes))

    @property
    def declared_type(self) -> str:
        return "array<atomic<u32>>" if self.atomic else f"array<{type_name(self.element)}>"

    def load(self, view: Type, index: str) -> str:
        """An expression for element `index` of a view."""
        grain, width = self.element.scalar, self.element.width
        if view.nbytes < grain.nbytes:
            return f"{bitcast(self.load(u32, f'({index} >> 1u)'), u32, f16x2)}[{index} & 1u]"
        held = Type(grain.kind, view.nbytes // grain.nbytes)
        if held.width >= width:
            places = self._elements(index, held.width // width)
            parts = [f"atomicLoad(&{place})" if self.atomic else place for place in places]
        else:  # indexing a vector in memory loads only that component
            share = width // held.width
            vector = f"{self.name}[{index} >> {share.bit_length() - 1}u]"
            components = _indices(f"({index} & {share - 1}u)", held.width)
            parts = [f"{vector}[{component}]" for component in components]
        return bitcast(joined(held, parts), held, view)

    def store(self, view: Type, index: str, value: str) -> list[str]:
        """Statements that set element `index` of a view."""
        grain, width = self.element.scalar, self.element.width
        if view.nbytes < grain.nbytes:
            word, shift = f"&{self.name}[{index} >> 1u]", f"(({index} & 1u) * 16u)"
            bits = bitcast(f"vec2<f16>({value}, 0.0h)", f16x2, u32)
            return [
                f"atomicAnd({word}, 0xFFFF0000u >> {shift});",
                f"atomicOr({word}, {bits} << {shift});",
            ]
        held = Type(grain.kind, view.nbytes // grain.nbytes)
        pieces = [
            (place, part(bitcast(value, view, held), held, i * width, width))
            for i, place in enumerate(self._elements(index, held.width // width))
        ]
        form = "atomicStore(&{}, {});" if self.atomic else "{} = {};"
        return [form.format(*piece) for piece in pieces]

    def _elements(self, index: str, count: int) -> list[str]:
        return [f"{self.name}[{at}]" for at in _indices(index, count)]


def _indices(index: str, count: int) -> list[str]:
    return [index] if count == 1 else [f"{index} * {count}u + {i}u" for i in range(count)]
