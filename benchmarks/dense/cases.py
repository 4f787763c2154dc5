"""The shapes that are timed, and the record of one measurement."""

import random
from dataclasses import dataclass
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

DTYPES = {"f32": np.float32, "f16": np.float16}
CHOSEN, ONNX, LLAMA = "chosen", "onnxruntime", "llama.cpp"
SWEEP_SHAPES = 420
RANGES = (64, 4096), (512, 5120), (64, 4096)  # of M, N and K


class Case(NamedTuple):
    """[*batch, m, k] @ [*batch, k, n]. With an `image`, m filters meet its n pixels."""

    part: str
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()
    image: tuple[int, int] | None = None

    def __str__(self) -> str:
        if self.image:
            return f"conv2d {self.n}×{self.k}×{self.m}"
        if self.batch:
            return "{} @ {}".format(*(str(list(shape)).replace(" ", "") for shape in self.shapes))
        return f"{self.m}×{self.n}×{self.k}"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of a, b and the result."""
        m, n, k = self.m, self.n, self.k
        return [(*self.batch, *last) for last in ((m, k), (k, n), (m, n))]

    @property
    def count(self) -> int:
        """Products in a run, for about 2 ms at 30 TFLOP/s."""
        return min(max(int(3e10 / (prod(self.shapes[0]) * self.n)), 2), 64)

    def shrunk(self, divisor: int) -> "Case":
        """Smaller, with odd sizes still odd."""
        m, n, k = (max(size // divisor, 1) | size % 2 for size in (self.m, self.n, self.k))
        image = self.image and tuple(max(size // isqrt(divisor), 1) for size in self.image)
        return self._replace(m=m, n=prod(image) if image else n, k=k, image=image)


NAMED = (
    Case("named", 1280, 384, 2560, image=(16, 24)),
    Case("named", 384, 1280, 2560),  # the same convolution with its channels last
    Case("named", 400, 400, 32, batch=(4, 2)),
    Case("named", 32, 400, 400, batch=(4, 2)),
)
LAYERS = Case("layer", 512, 4096, 14336), Case("layer", 4096, 4096, 14336)


def sweep() -> list[Case]:
    """Sizes are even in the logarithm and in no order, so the first few are a fair sample.

    They are multiples of 32, but every fifth shape has an odd M, N or K, or all three.
    """
    draw = random.Random(0).random  # Python keeps this sequence the same in every version
    corners = list(zip(*RANGES, strict=True))
    shapes: list[tuple[int, ...]] = []
    while len(shapes) < SWEEP_SHAPES - len(corners):
        turn, place = divmod(len(shapes), 5)
        sizes = [low * (high / low) ** draw() for low, high in RANGES]
        shape = tuple(
            int(size) | 1 if place == 4 and turn % 4 in (axis, 3) else round(size / 32) * 32
            for axis, size in enumerate(sizes)
        )
        if shape not in shapes + corners:
            shapes.append(shape)
    return [Case("sweep", *shape) for shape in shapes + corners]


@dataclass
class Cell:
    case: Case
    dtype: str
    runner: str  # one of our devices, or a peer
    variant: str  # the kernel asked for, or how the product was set up
    plan: str | None = None
    seconds: float | None = None
    error: float | None = None
    bound: float | None = None
    refused: str | None = None
    submitting: float | None = None  # the peer's host time, which `seconds` leaves out

    @property
    def sound(self) -> bool:
        """Timed, and right. False for an error of NaN too."""
        return self.seconds is not None and self.seconds > 0 and self.error <= self.bound
