"""How far each pair of a head's elements turns at each position."""

from dataclasses import dataclass, replace
from math import ceil, floor, log, pi

import numpy as np
from numpy.typing import NDArray

from anygemm.llm.blocks import Blocks


@dataclass(frozen=True)
class Rotation:
    span: int  # the first so many elements of a head turn
    base: float
    adjacent: bool = False  # neighbours are a pair; converters reorder some families' rows for that
    stretch: float = 1.0  # what positions are divided by
    ramp: tuple[float, float] | None = None  # YaRN: the pairs over which the stretch sets in
    magnitude: float = 1.0
    divisors: str | None = None  # a tensor with one for each pair's frequency

    def table(self, context: int, divisors: NDArray[np.float32] | float) -> NDArray[np.float32]:
        """[position, each pair's cosine and sine]."""
        pairs = np.arange(self.span // 2)
        stretched = np.interp(pairs, self.ramp, (0, 1)) if self.ramp else 1
        speeds = self.base ** (-2 * pairs / self.span) / divisors
        angles = np.outer(np.arange(context), speeds * (1 - stretched + stretched / self.stretch))
        turns = np.stack([np.cos(angles), np.sin(angles)], axis=-1, dtype=np.float32)
        return turns.reshape(context, -1) * np.float32(self.magnitude)


def read_rotation(
    layer: Blocks, size: int, adjacent: bool = False, rounds_ramp: bool = True
) -> Rotation:
    """For heads of `size`: plain, linear, Llama 3's, YaRN or LongRoPE, as the file says."""
    keys, net = layer.keys, layer.whole
    kind = keys.one_of("rope.scaling.type", "linear", "none", "yarn", "longrope")
    stretch = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 1.0))
    original = original_context(layer)
    # As in llama.cpp, the context that was asked for decides, so that cached keys stay valid.
    chosen, other = "rope_factors_long", "rope_factors_short"
    if layer.context <= original:
        chosen, other = other, chosen
    net.ignore(other)
    rotation = Rotation(
        keys.count("rope.dimension_count", size),
        keys.real("rope.freq_base", 1e4),
        adjacent,
        1.0 if kind == "none" else stretch,
        magnitude=keys.real("rope.scaling.attn_factor", 1.0),
        divisors=next((it for it in ("rope_freqs", chosen) if net.has(it)), None),
    )
    if kind != "yarn" or rotation.base == 1:
        return rotation

    def pair_that_turns(times: float) -> float:
        """So many times in the original context."""
        return rotation.span * log(original / (2 * pi * times)) / (2 * log(rotation.base))

    low = pair_that_turns(keys.real("rope.scaling.yarn_beta_fast", 32.0))
    high = pair_that_turns(keys.real("rope.scaling.yarn_beta_slow", 1.0))
    if keys.get("rope.scaling.yarn_truncate", rounds_ramp):
        low, high = floor(low), ceil(high)
    low, growth = max(low, 0), 0.1 * log(max(stretch, 1))
    magnitude = (1 + growth) / (1 + growth * keys.real("rope.scaling.yarn_log_multiplier", 0.0))
    if keys.real("rope.scaling.yarn_attn_factor", 1.0) != 1:
        layer.weights.doubt(
            "The model's rope.scaling.yarn_attn_factor is ignored, as in llama.cpp, since files "
            "differ on what it means. Its answers may differ a little from its makers'."
        )
    ramp = low, max(min(high, rotation.span - 1), low + 1e-3)
    return replace(rotation, ramp=ramp, magnitude=rotation.magnitude * magnitude)


def original_context(layer: Blocks) -> int:
    """What the model was trained on before its rope was stretched."""
    keys = layer.keys
    return keys.count("rope.scaling.original_context_length", keys.count("context_length"))
