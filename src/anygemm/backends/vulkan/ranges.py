"""Sets of byte ranges, and an allocator built on them. Nothing here calls the driver."""

from bisect import bisect_left, bisect_right

Ranges = list[int]
"""The edges of half-open ranges that do not touch, ascending: start, end, start, end ..."""


def include(ranges: Ranges, start: int, end: int) -> None:
    """Add a range, merging it with those it touches."""
    low, high = bisect_left(ranges, start), bisect_right(ranges, end)
    # An odd place lies within a range already there, whose own edge then serves.
    ranges[low:high] = (start, end)[low & 1 : 2 - (high & 1)]


def merge(ranges: Ranges, others: Ranges) -> None:
    edges = iter(others)
    for start in edges:
        include(ranges, start, next(edges))


def overlap(ranges: Ranges, others: Ranges) -> bool:
    """Whether the two share a byte."""
    if len(others) > len(ranges):  # a recording has hundreds
        ranges, others = others, ranges
    edges = iter(others)
    for start in edges:
        place, end = bisect_right(ranges, start), next(edges)
        if place & 1 or (place < len(ranges) and ranges[place] < end):
            return True
    return False


class RangeAllocator:
    """Hands out parts of `[0, size)`, first fit. Offsets are as aligned as the lengths asked."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self._free: Ranges = [0, size]

    def take(self, length: int) -> int | None:
        """The offset of a range, or None where no gap is long enough."""
        if self.used + length > self.size:
            return None
        free = self._free
        for at in range(0, len(free), 2):
            start, end = free[at], free[at + 1]
            if end - start >= length:
                free[at : at + 2] = (start + length, end) if end - start > length else ()
                self.used += length
                return start
        return None

    def give_back(self, offset: int, length: int) -> None:
        include(self._free, offset, offset + length)
        self.used -= length
