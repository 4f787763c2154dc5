"""The part of a strided operand that one dispatch binds."""

from collections.abc import Mapping
from typing import NamedTuple

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.ops.matmul import ITEM_BYTES, Strided
from anygemm.core.plan import Extent

MOST_SCRATCH_BYTES = 256 << 20  # for prepared activations, and again for partial results


class Window(NamedTuple):
    extent: Extent
    params: dict[str, int]
    """Offset and strides in elements. The offset counts from the binding, so 32 bits hold it."""


def binding_room(caps: Caps) -> int:
    """The bytes that one binding covers wherever they start."""
    return caps.max_binding_bytes - max(caps.binding_alignment, 16) - 16


def strided_window(
    name: str, operand: Strided, axes: Mapping[str, tuple[range, int]], caps: Caps
) -> Window:
    """`axes` gives, by the name of its stride's parameter, each axis's indices and stride."""
    item = ITEM_BYTES[operand.dtype]
    first = operand.offset + sum(indices.start * stride for indices, stride in axes.values())
    reaches = [max(len(indices) - 1, 0) * stride for indices, stride in axes.values()]
    lowest = first + sum(min(reach, 0) for reach in reaches)
    highest = first + sum(max(reach, 0) for reach in reaches)
    alignment = max(caps.binding_alignment, 16)  # keeps vector loads aligned
    start, stop = lowest * item // alignment * alignment, -(-(highest + 1) * item // 16) * 16
    strides = {f"{name}_{axis}_stride": stride for axis, (_, stride) in axes.items()}
    return Window(
        Extent(name, start, stop - start), {f"{name}_offset": first - start // item, **strides}
    )


def window(name: str, operand: Strided, rows: range, columns: range, caps: Caps) -> Window:
    axes = {"row": (rows, operand.row_stride), "column": (columns, operand.column_stride)}
    return strided_window(name, operand, axes, caps)


def most_rows(name: str, operand: Strided, columns: int, wanted: int, caps: Caps) -> int:
    """How many rows of an operand, up to `wanted`, fit one binding wherever they start."""
    item = ITEM_BYTES[operand.dtype]
    row_bytes = (max(columns - 1, 0) * abs(operand.column_stride) + 1) * item
    room = binding_room(caps) - row_bytes
    if room < 0:
        raise SizeError(
            f"One row of {name} stretches over {row_bytes:,} bytes, and {caps.name} binds at most "
            f"{caps.max_binding_bytes:,} at once. Use a tensor whose last axis is contiguous."
        )
    return (
        min(wanted, 1 + room // (abs(operand.row_stride) * item)) if operand.row_stride else wanted
    )
