"""The part of a strided operand that one dispatch binds."""

from typing import NamedTuple

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.plan import Extent
from anygemm.core.problem import ITEM_BYTES, Strided


class Window(NamedTuple):
    extent: Extent
    params: dict[str, int]
    """Offset and strides in elements. The offset counts from the binding, so 32 bits hold it."""


def window(name: str, operand: Strided, rows: range, columns: range, caps: Caps) -> Window:
    item = ITEM_BYTES[operand.dtype]
    first = operand.offset + rows.start * operand.row_stride + columns.start * operand.column_stride
    reaches = (
        max(len(rows) - 1, 0) * operand.row_stride,
        max(len(columns) - 1, 0) * operand.column_stride,
    )
    lowest = first + sum(min(reach, 0) for reach in reaches)
    highest = first + sum(max(reach, 0) for reach in reaches)
    alignment = max(caps.binding_alignment, 16)  # keeps vector loads aligned
    start, stop = lowest * item // alignment * alignment, -(-(highest + 1) * item // 16) * 16
    return Window(
        Extent(name, start, stop - start),
        {
            f"{name}_offset": first - start // item,
            f"{name}_row_stride": operand.row_stride,
            f"{name}_column_stride": operand.column_stride,
        },
    )


def most_rows(name: str, operand: Strided, columns: int, wanted: int, caps: Caps) -> int:
    """How many rows of an operand, up to `wanted`, fit one binding wherever they start."""
    item = ITEM_BYTES[operand.dtype]
    row_bytes = (max(columns - 1, 0) * abs(operand.column_stride) + 1) * item
    room = caps.max_binding_bytes - max(caps.binding_alignment, 16) - 16 - row_bytes
    if room < 0:
        raise SizeError(
            f"One row of {name} stretches over {row_bytes:,} bytes, and {caps.name} binds at most "
            f"{caps.max_binding_bytes:,} at once. Use a tensor whose last axis is contiguous."
        )
    return (
        min(wanted, 1 + room // (abs(operand.row_stride) * item)) if operand.row_stride else wanted
    )
