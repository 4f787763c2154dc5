"""Shapes, strides and offsets in elements: the host's arithmetic behind every view."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from anygemm.core.errors import IndexingError

GRAIN = 16  # elements; no load or store is wider


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    @lru_cache(maxsize=2048)
    def contiguous(shape: tuple[int, ...]) -> "View":
        return View(shape, tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))]))

    def reach(self) -> range:
        """From the lowest element to the highest."""
        if 0 in self.shape:
            return range(0)
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
        return range(self.offset + low, self.offset + high + 1)

    def over(self, data: NDArray[Any]) -> NDArray[Any]:
        """These elements of a contiguous array, without a copy."""
        if 0 in self.shape:
            return np.empty(self.shape, data.dtype)
        strides = [stride * data.itemsize for stride in self.strides]
        return np.ndarray(self.shape, data.dtype, data, self.offset * data.itemsize, strides)

    def overlaps(self, other: "View") -> bool:
        """Whether two views of one buffer share an element."""
        # NumPy solves this exactly from addresses alone; the stand-ins are never read.
        anchor = np.empty(1, np.uint8)
        first, second = (
            as_strided(as_strided(anchor, (view.offset + 1,), (1,))[-1:], view.shape, view.strides)
            for view in (self, other)
        )
        return np.shares_memory(first, second)

    def permuted(self, *axes: int) -> "View":
        shape, strides = (tuple([values[axis] for axis in axes]) for values in self[:2])
        return View(shape, strides, self.offset)

    def transposed(self) -> "View":
        """With the last two axes swapped."""
        shape, strides, offset = self
        return View(shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1], offset)

    def split(self, axis: int, parts: int) -> "View":
        """With one axis as two, of which the first counts its equal parts."""
        shape, strides, offset = self
        size = shape[axis] // parts
        return View(
            (*shape[:axis], parts, size, *shape[axis + 1 :]),
            (*strides[:axis], size * strides[axis], *strides[axis:]),
            offset,
        )

    def part(self, box: Sequence[range]) -> "View":
        """Some consecutive indices of each of its first axes."""
        moved = sum([at.start * stride for at, stride in zip(box, self.strides, strict=False)])
        return View((*map(len, box), *self.shape[len(box) :]), self.strides, self.offset + moved)

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        """Repeated to fill `shape`, to which it must broadcast."""
        if shape == self.shape and 1 not in shape:
            return self
        own = zip(self.shape, self.strides, strict=True)
        strides = [0 if size == 1 else stride for size, stride in own]
        return View(shape, (0,) * (len(shape) - len(strides)) + tuple(strides), self.offset)

    def indexed(self, key: Any) -> "View":
        """NumPy's basic indexing: integers, slices, None and one Ellipsis."""
        items = list(key) if isinstance(key, tuple) else [key]
        ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
        used = sum(item is not None for item in items) - len(ellipses)
        if used > len(self.shape) or len(ellipses) > 1:
            raise IndexingError(f"The index {key!r} does not fit a tensor of shape {self.shape}.")
        at = ellipses[0] if ellipses else len(items)
        items[at : at + 1] = [slice(None)] * (len(self.shape) - used)

        axes, kept, offset = iter(zip(self.shape, self.strides, strict=True)), [], self.offset
        for item in items:
            if item is None:
                kept.append((1, 0))
                continue
            size, stride = next(axes)
            picked = _pick(item, size)
            if isinstance(picked, range):
                kept.append((len(picked), stride * picked.step))
                picked = picked.start if picked else 0
            offset += picked * stride
        return View(tuple(size for size, _ in kept), tuple(stride for _, stride in kept), offset)


def shrunk(size: int, least: int, grain: int = GRAIN) -> int:
    """No more than `size`, and with its remainder."""
    return min(size, least + (size - least) % grain)


def closed(view: View, shape: tuple[int, ...] | None = None) -> View:
    """Without its large gaps, and cut down to `shape`.

    The order of its axes, which of them go on where others end, and alignment are all kept.
    """
    shape, strides, reach = shape or view.shape, list(view.strides), 1
    ends: dict[int, int] = {}
    for axis in sorted(range(len(strides)), key=lambda axis: abs(view.strides[axis])):
        old = strides[axis]
        strides[axis] = ends.get(old) or shrunk(abs(old), reach + 1) * (1 if old > 0 else -1)
        if shape[axis] > 1:
            ends[old * view.shape[axis]] = strides[axis] * shape[axis]
        reach = max(reach, abs(strides[axis]) * max(shape[axis], 2))
    below = -View(shape, tuple(strides)).reach().start
    return View(shape, tuple(strides), below + (view.offset - below) % GRAIN)


def _pick(item: Any, size: int) -> range | int:
    try:
        if isinstance(item, bool):
            raise TypeError
        return range(size)[item if isinstance(item, slice) else operator.index(item)]
    except IndexError:
        raise IndexingError(f"The index {item} is outside an axis of size {size}.") from None
    except (TypeError, ValueError):
        raise IndexingError(
            f"A tensor takes integers, slices, None and ... as indices, not {item!r}. "
            "For other indexing use its `.numpy()`."
        ) from None
