"""Small tables, read with arithmetic instead of memory."""

from collections.abc import Sequence

from anygemm.lang.values import Index, Value, select


def weigh_bits(index: Index, weights: Sequence[int]) -> Index:
    """The sum of `weights[b]` over the bits `b` that are set in `index`."""
    total: Index = 0
    bit = 0
    while bit < len(weights):
        width = 1  # neighbouring bits whose weights double are taken together
        while bit + width < len(weights) and weights[bit + width] == weights[bit] << width:
            width += 1
        if weights[bit]:
            total = (index >> bit & (1 << width) - 1) * weights[bit] + total
        bit += width
    return total


def lookup(table: Sequence[int], index: Index) -> Index:
    """`table[index]`, for a table in which each bit of the index adds a fixed amount."""
    weights = [table[1 << bit] - table[0] for bit in range((len(table) - 1).bit_length())]
    if any(weigh_bits(at, weights) != entry - table[0] for at, entry in enumerate(table)):
        raise ValueError(f"the bits of an index do not add up to {table}")
    return weigh_bits(index, weights) + table[0]


def slid(values: Sequence[Value], by: Value, count: int, unit: int = 1) -> Sequence[Value]:
    """`count` of the values, from number `by // unit` on, counted round the starts that fit.

    Those starts must be a power of two in number.
    """
    step = len(values) - count + 1
    while step := step // 2:
        moves = (by & step * unit).ne(0)
        values = [select(moves, values[i + step], values[i]) for i in range(count + step - 1)]
    return values
