"""A decoder's past is padded to a few lengths, so that most tokens replay a recording.

The padding is masked as in a batch of unequal prompts, and is cut from the present again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array
from anygemm.onnx.feeds import steers
from anygemm.onnx.graph import Graph
from anygemm.onnx.padding import COUNTER, Padding
from anygemm.ops.creation import empty
from anygemm.ops.tensor import Tensor

Results = list[Array | Tensor]
Replay = Callable[[Mapping[str, Any], Padding | None], Results]

_POSITIONS, _HAS_PAST = "position_ids", "use_cache_branch"
_OF_NEW_TOKENS = "input_ids", "decoder_input_ids", "inputs_embeds", _POSITIONS, COUNTER
_PLAIN_OUTPUTS = "logits", "last_hidden_state"
_LEAST_STEP = 64  # between lengths; it divides the usual limits of a model's positions
_JUNK = 4.0  # pads the trial, so that a model that looks there gives itself away
_MOST_DIFFERENCE = 2e-2  # in the trial; room for f16, and for quantised activations


class GrowingPast:
    """For models whose inputs have the names of Hugging Face's exports."""

    def __init__(self, graph: Graph) -> None:
        inputs = {it.name for it in graph.inputs}
        names = {it for it in inputs if not _is_encoders(it)}
        self._pasts = sorted(it for it in names if it.startswith("past_key_values."))
        mask = "attention_mask" if names == inputs else "decoder_attention_mask"
        self._axes = dict.fromkeys(self._pasts, 2) | ({mask: 1} if mask in names else {})
        # GroupQueryAttention counts the mask's ones. Other attention needs to be told positions.
        self._after = any(it.operator.endswith(".GroupQueryAttention") for it in graph.nodes)
        self._is_told = (
            mask in names and (self._after or _POSITIONS in names) and COUNTER not in names
        )
        self._keys = [] if mask in names else [it for it in self._pasts if it.endswith(".key")]
        known = {*self._axes, *_OF_NEW_TOKENS, "attention_mask", _HAS_PAST}
        self._may_pad = bool(self._pasts) and names <= known and self._is_told >= self._after
        self._tried = False

    def run(
        self,
        replay: Replay,
        outputs: Sequence[str],
        feeds: Mapping[str, Any],
    ) -> Results:
        """The first padded run is a trial beside an exact one. If they differ, none follows."""
        padding = self._padding(outputs, feeds)
        if not padding or not (padding.extra or self._tried):
            return replay(feeds, None)
        exact = None if self._tried else replay(feeds, None)
        try:
            results = self._padded(replay, outputs, feeds, padding, 0.0 if self._tried else _JUNK)
        except ArgumentError:  # either the feeds are wrong, or the model takes no such length
            exact, self._may_pad = exact or replay(feeds, None), False
            return exact
        if exact:
            self._tried, self._may_pad = True, all(map(_agree, results, exact))
        return exact or results

    def _padding(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> Padding | None:
        if not self._may_pad or not all(
            it in _PLAIN_OUTPUTS or _is_encoders(it) or it.startswith("present") for it in outputs
        ):
            return None
        on_host = [feeds[it] for it in (_HAS_PAST, COUNTER) if it in feeds]
        news = {it: feeds[it] for it in _OF_NEW_TOKENS if it in feeds}
        given = [*map(feeds.get, self._axes), *news.values()]
        if not all(isinstance(it, np.ndarray | Tensor) for it in given):
            return None
        if not self._is_told and not all(
            isinstance(it, np.ndarray) and steers(it) for it in on_host
        ):
            return None
        lengths = {feeds[it].shape[2] if feeds[it].ndim == 4 else 0 for it in self._pasts}
        counts = {it.shape[:2][name != COUNTER :] for name, it in news.items()}
        if len(lengths) != 1 or 0 in lengths or [len(it) for it in counts] != [1]:
            return None
        total = lengths.pop() + counts.pop()[0]
        masks = [feeds[it].shape[1:] for it in self._axes if it not in self._pasts]
        if any(it != (total,) for it in masks) or not (
            self._is_told or np.all(feeds.get(_HAS_PAST, 1))
        ):
            return None
        extra = -total % max(1 << total.bit_length() - 1 >> 2, _LEAST_STEP)
        return Padding(extra, total + extra, self._axes, self._keys)

    def _padded(
        self,
        replay: Replay,
        outputs: Sequence[str],
        feeds: Mapping[str, Any],
        padding: Padding,
        filler: float,
    ) -> Results:
        extra = padding.extra
        own = slice(-extra or None) if self._after else slice(extra, None)
        wider = {
            name: _widened(feeds[name], axis, extra, own, filler * (name in self._pasts))
            for name, axis in self._axes.items()
        }
        if COUNTER in feeds:
            wider[COUNTER] = feeds[COUNTER] + extra
        results = replay({**feeds, **wider}, None if self._is_told else padding)
        cut = [
            it if name in _PLAIN_OUTPUTS or _is_encoders(name) else it[:, :, own]
            for name, it in zip(outputs, results, strict=True)
        ]
        return [it if isinstance(it, Tensor) else np.ascontiguousarray(it) for it in cut]


def _is_encoders(name: str) -> bool:
    """What a decoder is given of its encoder does not grow."""
    return name.startswith("encoder_") or ".encoder." in name


def _widened(x: Array | Tensor, axis: int, extra: int, own: slice, filler: float) -> Array | Tensor:
    shape = (*x.shape[:axis], x.shape[axis] + extra, *x.shape[axis + 1 :])
    wide = empty(shape, x.dtype, x.device) if isinstance(x, Tensor) else np.empty(shape, x.dtype)
    wide[...] = filler
    wide[(*[slice(None)] * axis, own)] = x
    return wide


def _agree(padded: Array | Tensor, exact: Array | Tensor) -> bool:
    a, b = np.asarray(padded, np.float64), np.asarray(exact, np.float64)
    return a.shape == b.shape and bool(
        np.linalg.norm(a - b) <= _MOST_DIFFERENCE * np.linalg.norm(b)
    )
