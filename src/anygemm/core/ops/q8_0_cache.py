"""A q8_0 cache in NumPy, for attention's reference. `cache_spec` gives its layout."""

import numpy as np

from anygemm.core.op import F16, I32, Array


def rounded(lines: Array) -> Array:
    return _scaled(*_coded(lines))


def encoded(lines: Array) -> Array:
    """From [pages, 2, heads, positions, size]."""
    parts = (it.reshape(*it.shape[:3], -1).view(I32) for it in _coded(lines))
    return np.concatenate(list(parts), axis=-1)


def decoded(words: Array, positions: int, size: int) -> Array:
    codes, scales = (
        it.reshape(*words.shape[:3], positions, -1).copy()
        for it in np.split(words, [positions * size // 4], axis=-1)
    )
    return _scaled(codes.view(np.int8), scales.view(F16))


def _coded(lines: Array) -> tuple[Array, Array]:
    """Codes, and scales in pairs."""
    size = lines.shape[-1]
    filled = np.pad(lines, [(0, 0)] * (lines.ndim - 1) + [(0, -size % 64)])
    scales = (abs(filled).reshape(*lines.shape[:-1], -1, 32).max(-1) / 127).astype(F16)
    steps = np.where(scales, scales, 1).repeat(32, -1)[..., :size]
    return np.rint(lines / steps).clip(-127, 127).astype(np.int8), scales


def _scaled(codes: Array, scales: Array) -> Array:
    lines: Array = codes * scales.astype(float).repeat(32, -1)[..., : codes.shape[-1]]
    return lines
