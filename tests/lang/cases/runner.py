"""What a case is, and how it reaches a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.backends.base import Backend, Binding
from anygemm.core.caps import Caps
from anygemm.lang import Builder, Program, Type, Value

Array = NDArray[Any]
DTYPES = {"u32": np.uint32, "i32": np.int32, "f32": np.float32, "f16": np.float16}
KINDS = {np.dtype(dtype): kind for kind, dtype in DTYPES.items()}
COUNT = 64  # invocations in a workgroup, for cases that do not care


class Runner:
    """Runs programs on NumPy arrays, and remembers the programs."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.caps = backend, backend.caps
        self.rng = np.random.default_rng(0)
        self.programs: list[Program] = []

    def __call__(
        self,
        builder: Builder,
        *arrays: Array,
        params: Sequence[int] = (),
        grid: tuple[int, int, int] = (1, 1, 1),
    ) -> None:
        """Dispatch once, and copy the writable buffers back into their arrays."""
        backend, program = self.backend, builder.program
        self.programs.append(program)
        assert all(array.flags.c_contiguous for array in arrays)  # or results go to a copy
        contents = [array.reshape(-1).view(np.uint8) for array in arrays]
        buffers = [backend.allocate(-(-data.size // 16) * 16) for data in contents]
        try:
            for buffer, data in zip(buffers, contents, strict=True):
                backend.write(buffer, 0, data)
            bindings = [Binding(b, 0, data.size) for b, data in zip(buffers, contents, strict=True)]
            backend.run([backend.bind(backend.compile(program), bindings, params, grid)])
            for slot, buffer, data in zip(program.buffers, buffers, contents, strict=True):
                if slot.writable:
                    backend.read(buffer, 0, data)
        finally:
            for buffer in buffers:
                backend.free(buffer)

    def map(
        self,
        function: Callable[..., dict[str, Value]],
        inputs: Sequence[Array],
        expected: dict[str, Array],
        *,
        rtol: float = 0,
        f16_subnormals: bool = False,
    ) -> None:
        """Give each invocation a row of every input, and compare the named results."""
        want = np.stack(list(expected.values()))
        rows = len(inputs[0])
        with Builder("map", rows, f16_subnormals=f16_subnormals) as b:
            args = [b.buffer(f"x{n}", _row_type(x))[b.invocation] for n, x in enumerate(inputs)]
            out, results = b.buffer("out", _row_type(want[0]), writable=True), function(*args)
            assert list(results) == list(expected)
            for n, result in enumerate(results.values()):
                out[b.invocation + n * rows] = result
        got = np.full_like(want, 77)
        self(b, *inputs, got)
        for n, name in enumerate(expected):
            if rtol:
                np.testing.assert_allclose(got[n], want[n], rtol=rtol, err_msg=name)
            else:
                np.testing.assert_array_equal(got[n], want[n], err_msg=name)

    def words(self, *shape: int) -> Array:
        return self.rng.integers(0, 1 << 32, shape, dtype=np.uint32)

    def small(self, kind: str, *shape: int) -> Array:
        """Whole numbers whose sums and products are exact in every type, in any order."""
        return self.rng.integers(-9, 10, shape).astype(DTYPES[kind])


def _row_type(array: Array) -> Type:
    kind: Any = KINDS[array.dtype]
    return Type(kind, array[0].size)


@dataclass(frozen=True)
class Case:
    name: str
    check: Callable[[Runner], None]
    needs: tuple[str, ...]  # fields of `Caps`

    def fits(self, caps: Caps) -> bool:
        return all(getattr(caps, feature) for feature in self.needs)


class Cases(list[Case]):
    def add(
        self, *variants: Any, needs: tuple[str, ...] = ()
    ) -> Callable[[Callable[..., None]], None]:
        """Register a check, once for each variant if it takes one. An f16 type needs f16."""

        def register(check: Callable[..., None]) -> None:
            if not variants:
                self.append(Case(check.__name__, check, needs))
            for variant in variants:
                half = ("f16",) if isinstance(variant, Type) and variant.kind == "f16" else ()
                name = f"{check.__name__}-{variant}"
                self.append(Case(name, _given(check, variant), needs + half))

        return register


def _given(check: Callable[..., None], variant: object) -> Callable[[Runner], None]:
    return lambda run: check(run, variant)
