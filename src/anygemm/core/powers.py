"""Rounding to powers of two. The least is 1."""


def power_above(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << max(count - 1, 0).bit_length()


def power_below(count: int) -> int:
    """The largest that is `count` or less."""
    return 1 << max(count, 1).bit_length() - 1
