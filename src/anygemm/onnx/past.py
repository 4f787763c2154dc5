"""A decoder's past is padded to a few lengths, so that most tokens replay a recording.

The padding is masked as in a batch of unequal prompts, and is cut from the present again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array
from anygemm.onnx.graph import Graph
from anygemm.ops.creation import empty
from anygemm.ops.tensor import Tensor

Results = list[Array | Tensor]

_MASK, _POSITIONS = "attention_mask", "position_ids"
_OF_NEW_TOKENS = "input_ids", "inputs_embeds", _POSITIONS
_PLAIN_OUTPUTS = "logits", "last_hidden_state"
_LEAST_STEP = 64  # between lengths; it divides the usual limits of a model's positions
_JUNK = 4.0  # pads the trial, so that a model that looks there gives itself away
_MOST_DIFFERENCE = 2e-2  # in the trial; room for f16, and for quantised activations


class GrowingPast:
    """For models whose inputs have the names of Hugging Face's exports."""

    def __init__(self, graph: Graph) -> None:
        names = {it.name for it in graph.inputs}
        self._pasts = sorted(it for it in names if it.startswith("past_key_values."))
        # GroupQueryAttention counts the mask's ones. Other attention needs to be told positions.
        self._after = any(it.operator.endswith(".GroupQueryAttention") for it in graph.nodes)
        self._may_pad = (
            bool(self._pasts)
            and _MASK in names
            and (self._after or _POSITIONS in names)
            and names <= {*self._pasts, *_OF_NEW_TOKENS, _MASK, "use_cache_branch"}
        )
        self._tried = False

    def run(
        self,
        replay: Callable[[Mapping[str, Any]], Results],
        outputs: Sequence[str],
        feeds: Mapping[str, Any],
    ) -> Results:
        """The first padded run is a trial beside an exact one. If they differ, none follows."""
        if not (extra := self._padding(outputs, feeds)):
            return replay(feeds)
        exact = None if self._tried else replay(feeds)
        try:
            results = self._padded(replay, outputs, feeds, extra, 0.0 if self._tried else _JUNK)
        except ArgumentError:  # either the feeds are wrong, or the model takes no such length
            exact, self._may_pad = exact or replay(feeds), False
            return exact
        if exact:
            self._tried, self._may_pad = True, all(map(_agree, results, exact))
        return exact or results

    def _padding(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> int | None:
        if not self._may_pad or not all(
            it in _PLAIN_OUTPUTS or it.startswith("present") for it in outputs
        ):
            return None
        given: list[Any] = [feeds.get(it) for it in (_MASK, *self._pasts)]
        news = [feeds[it] for it in _OF_NEW_TOKENS if it in feeds]
        if not all(isinstance(it, np.ndarray | Tensor) and it.ndim > 1 for it in given + news):
            return None
        lengths = {it.shape[2] if it.ndim == 4 else 0 for it in given[1:]}
        total, counts = int(given[0].shape[1]), {it.shape[1] for it in news}
        if len(lengths) != 1 or 0 in lengths or counts != {total - lengths.pop()}:
            return None
        return -total % max(1 << total.bit_length() - 1 >> 2, _LEAST_STEP)

    def _padded(
        self,
        replay: Callable[[Mapping[str, Any]], Results],
        outputs: Sequence[str],
        feeds: Mapping[str, Any],
        extra: int,
        filler: float,
    ) -> Results:
        own = slice(-extra) if self._after else slice(extra, None)
        wider = {it: _widened(feeds[it], 2, extra, own, filler) for it in self._pasts}
        results = replay({**feeds, **wider, _MASK: _widened(feeds[_MASK], 1, extra, own, 0)})
        cut = [
            it if name in _PLAIN_OUTPUTS else it[:, :, own]
            for name, it in zip(outputs, results, strict=True)
        ]
        return [it if isinstance(it, Tensor) else np.ascontiguousarray(it) for it in cut]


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
