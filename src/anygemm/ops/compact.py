"""Host arrays in the order of their memory, so that no upload transposes or expands one."""

from functools import lru_cache
from typing import Any, NamedTuple

from numpy.typing import NDArray

from anygemm.core.views import View

_FORWARDS, _BACKWARDS, _FIRST = slice(None), slice(None, None, -1), slice(1)


class _Recipe(NamedTuple):
    key: tuple[slice, ...]
    order: tuple[int, ...]
    view: View


def compacted(array: NDArray[Any]) -> tuple[NDArray[Any], View]:
    """A view of the distinct elements, and where `array` lies in a contiguous copy of that."""
    if array.flags.c_contiguous:
        return array, View.contiguous(array.shape)
    key, order, view = recipe(array.shape, array.strides)
    return array[key].transpose(order), view


@lru_cache(maxsize=2048)
def recipe(shape: tuple[int, ...], byte_strides: tuple[int, ...]) -> _Recipe:
    order = sorted(range(len(shape)), key=lambda axis: -abs(byte_strides[axis]))
    key, strides, offset, step = [_FIRST] * len(shape), [0] * len(shape), 0, 1
    for axis in reversed(order):
        if byte_strides[axis] > 0:
            key[axis], strides[axis] = _FORWARDS, step
        elif byte_strides[axis] < 0:
            key[axis], strides[axis] = _BACKWARDS, -step
            offset += (shape[axis] - 1) * step
        step *= shape[axis] if byte_strides[axis] else 1
    return _Recipe(tuple(key), tuple(order), View(shape, tuple(strides), offset))
