"""A token from each of some rows of logits.

The token is the one whose score plus Gumbel noise is largest. The noise is a hash of a draw's key
and the token's id, so a draw repeats, and slightly different logits seldom change it.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm.core.op import F32, I32, Array, Arrays, Precision, Rng, TensorSpec
from anygemm.core.views import View

MOST_LOGPROBS = 20
RESULT = 2 + 2 * MOST_LOGPROBS
"""The floats of a draw's result: an id and its logprob, then as much for the likeliest tokens.

Logprobs are of the logits as they came, and zero unless asked for. If the best score is not
finite, the id is -1 and that score follows.
"""
INTEGERS = "row", "key_low", "key_high", "top_k", "edits_at", "edits", "mask_at", "logprobs"
FLOATS = "top_p", "reach", "coldness", "noise"
HEADER = len(INTEGERS) + len(FLOATS)
"""The words of a draw in "draws". After the last come the edits and masks that they point to."""
EDIT = np.dtype([("id", "i4"), ("penalty", "f4"), ("bias", "f4")])
"""A positive logit is divided by the penalty and a negative one multiplied; then comes the bias."""
MIXERS = (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)  # shifts and factors of Wellons's lowbias32
LARGEST = float(np.finfo(F32).max)

_COLDEST = 1e-6  # a lower temperature is greedy
_HEADER = struct.Struct(f"<{len(INTEGERS)}I{len(FLOATS)}f")


class Draw(NamedTuple):
    """Edits and the mask apply first, then temperature, top-k, top-p over the rest, and min-p."""

    row: int
    key: int  # 64 random bits
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    edits: Array | None = None  # of `EDIT`, with no id twice
    mask: bytes | None = None  # a bit for each token that may be drawn, in whole words
    logprobs: int | None = None  # how many of the likeliest tokens to give too


def packed(draws: Sequence[Draw]) -> Array:
    """The operand "draws"."""
    headers, rest, at = [], [], HEADER * len(draws)
    for row, key, temperature, top_k, top_p, min_p, edits, mask, logprobs in draws:
        edits_at, edit_count, mask_at = at, 0 if edits is None else len(edits), 0
        if edits is not None:
            rest.append(edits.tobytes())
            at += edits.nbytes // 4
        if mask is not None:
            rest.append(mask)
            mask_at, at = at, at + len(mask) // 4
        if temperature < _COLDEST or not top_p:
            top_k, floats = 0, (1.0, 0.0, 1.0, 0.0)
        else:
            reach = min(-temperature * math.log(min_p), LARGEST) if min_p else LARGEST
            floats = top_p, reach, max(1 / temperature, 1e-30), min(temperature, 1.0)
        kept, asked = min(top_k or 1 << 31, 1 << 31), 0 if logprobs is None else logprobs + 1
        integers = row, key & 0xFFFFFFFF, key >> 32, kept, edits_at, edit_count, mask_at, asked
        headers.append(_HEADER.pack(*integers, *floats))
    return np.frombuffer(b"".join(headers + rest), I32)


class Sample(NamedTuple):
    """y is [draws, RESULT]."""

    logits: TensorSpec  # f32 [rows, vocabulary], whose rows are contiguous
    draws: int
    words: int  # of "draws"

    @property
    def vocabulary(self) -> int:
        return self.logits.view.shape[1]

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {"logits": self.logits, "draws": TensorSpec(View.contiguous((self.words,)), I32)}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"y": TensorSpec(View.contiguous((self.draws, RESULT)), F32)}

    @property
    def work(self) -> int:
        return 64 * self.draws * self.vocabulary

    def summary(self) -> str:
        return f"{self.draws} draws among {self.vocabulary} tokens"

    def miniature(self, config: Any) -> "Sample":
        return Sample(TensorSpec(View.contiguous((2, 301)), F32), 2, 2 * HEADER)

    def example(self, rng: Rng) -> Arrays:
        rows = rng.integers(self.logits.view.shape[0], size=self.draws).tolist()
        draws = [Draw(row, int(rng.integers(1 << 63)), 0.8, 40, 0.9, logprobs=2) for row in rows]
        return {"draws": np.resize(packed(draws), self.words)}

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        words, y = arrays["draws"].astype(I32), np.zeros((self.draws, RESULT))
        for number, result in enumerate(y):
            header = _HEADER.unpack(words[number * HEADER :][:HEADER].tobytes())
            row, low, high, top_k, edits_at, count, mask_at, asked = header[: len(INTEGERS)]
            top_p, reach, coldness, noise = header[len(INTEGERS) :]
            logits = arrays["logits"][row]
            scores, edits = logits.copy(), words[edits_at:][: 3 * count].view(EDIT)
            old, penalty = scores[edits["id"]], edits["penalty"]
            scores[edits["id"]] = np.where(old > 0, old / penalty, old * penalty) + edits["bias"]
            if mask_at:
                bits = np.unpackbits(words[mask_at:].view(np.uint8), bitorder="little")
                scores[bits[: len(scores)] == 0] = -np.inf
            ids = np.argsort(-scores, kind="stable")[:top_k]
            weights = np.exp((scores[ids] - scores.max()) * coldness)
            likelier = (weights.cumsum() - weights)[np.searchsorted(-scores[ids], -scores[ids])]
            ids = ids[(likelier < top_p * weights.sum()) & (scores[ids] >= scores.max() - reach)]
            uniform = (_mixed(_mixed(ids.astype(np.uint32) + low) ^ high) + 0.5) / 2**32
            noisy = scores[ids] * min(coldness, 1) - noise * np.log(-np.log1p(-uniform))
            result[0] = drawn = ids[noisy.argmax()]
            if asked:
                listed = [drawn, *np.argsort(-logits, kind="stable")[: asked - 1]]
                logprobs = logits[listed] - np.logaddexp.reduce(logits)
                result[: 2 * asked] = np.stack([listed, logprobs], axis=1).ravel()
        return {"y": y}

    def tolerance(self, arrays: Arrays, precision: Precision) -> float:
        return 1e-4


def _mixed(words: Array) -> Array:
    for shift, factor in MIXERS:
        words = (words ^ words >> shift) * np.uint32(factor)
    return words
