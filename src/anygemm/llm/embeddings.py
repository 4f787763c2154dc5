"""One vector for each text, from passes that hold several whole texts."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from anygemm.core.errors import ArgumentError, FormatError
from anygemm.core.op import I32, Array
from anygemm.core.ops.attention import PassShape
from anygemm.graph.builder import Builder
from anygemm.graph.executable import Executable
from anygemm.graph.memory import Workspace
from anygemm.llm.blocks import Pass
from anygemm.llm.kv_cache import KvCache, LayerShape
from anygemm.llm.outline import Outline, caches_in
from anygemm.llm.weights import Weights

_POOLINGS: dict[int, Callable[[Array], Array]] = {
    1: lambda rows: rows.mean(0, dtype=np.float64),
    2: lambda rows: rows[0],
    3: lambda rows: rows[-1],
}
_MOST_TEXTS = 128  # in a pass, since each takes a page of the cache however short it is
_MOST_EXECUTABLES = 32


class Embedder:
    """Nothing outlives a pass, so all layers take turns in one layer's cache."""

    def __init__(
        self,
        outline: Outline,
        workspace: Workspace,
        weights: Weights,
        chunk: int,
        precision: str | None,
    ) -> None:
        self._outline, self._workspace, self._weights = outline, workspace, weights
        self._chunk, self._precision = chunk, precision
        self._cache = KvCache(workspace.engine, outline.layers[:1])
        self._executables: dict[PassShape, Executable] = {}
        self._generation = 0

    def embed(self, texts: Sequence[NDArray[np.int32]]) -> NDArray[np.float32]:
        pool, width = self._pooling(), self._outline.keys.count("embedding_length")
        vectors = np.empty((len(texts), width), np.float32)
        for numbers in self._packed(texts):
            hidden = self._hidden([texts[it] for it in numbers])
            vectors[numbers] = [pool(rows) for rows in hidden]
        if not np.isfinite(vectors).all():
            raise FormatError(
                "The model's embeddings are not finite. Either its file is damaged, or its "
                "queries, keys or values pass the range of f16. Try another file of this model."
            )
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _pooling(self) -> Callable[[Array], Array]:
        keys, (first, *others) = self._outline.keys, self._outline.layers
        if (
            not keys.count("pooling_type", 0)
            or not isinstance(first, LayerShape)
            or {*others} - {first}
        ):
            raise ArgumentError(
                f"This {keys.architecture} file is not an embedding model: it names no pooling, or "
                "its layers differ in kind. Use one such as all-MiniLM-L6-v2 or Qwen3-Embedding."
            )
        return _POOLINGS[keys.one_of("pooling_type", *_POOLINGS)]

    def _packed(self, texts: Sequence[Array]) -> Iterator[list[int]]:
        """The longest first, so that passes are alike. One longer than a chunk goes alone."""
        numbers: list[int] = []
        room = self._chunk
        for number in sorted(range(len(texts)), key=lambda it: -len(texts[it])):
            if numbers and (len(texts[number]) > room or len(numbers) == _MOST_TEXTS):
                yield numbers
                numbers, room = [], self._chunk
            numbers.append(number)
            room -= len(texts[number])
        if numbers:
            yield numbers

    def _hidden(self, texts: Sequence[Array]) -> list[Array]:
        lengths = [len(it) for it in texts]
        count = sum(lengths)
        unit = max(1 << (count - 1).bit_length() >> 2, 16)  # so that few shapes are recorded
        tokens = -(-count // unit) * unit
        runs = [(slot, 0, length) for slot, length in enumerate(lengths)]
        shape, table = self._cache.place(runs, tokens)
        try:
            numbers = np.zeros((2, tokens), I32)
            numbers[:, :count] = np.concatenate(texts), np.concatenate([*map(np.arange, lengths)])
            feed = np.concatenate([table, *numbers])
            hidden = self._executable(shape).run({"pass": feed})["hidden"]
        finally:
            for slot, _, _ in runs:
                self._cache.cut(slot)
        return np.split(hidden, list(accumulate(lengths)))[:-1]

    def _executable(self, shape: PassShape) -> Executable:
        cache = self._cache
        if cache.generation != self._generation or len(self._executables) > _MOST_EXECUTABLES:
            self._executables, self._generation = {}, cache.generation
        if shape not in self._executables:
            g, first = (
                Builder(self._workspace, precision=self._precision),
                cache.table_length(shape),
            )
            feed, last = g.input("pass", (first + 2 * shape.tokens,), I32), first + shape.tokens
            table, ids, positions = (
                g.slice(feed, 0, it) for it in (slice(first), slice(first, last), slice(last, None))
            )
            tokens = Pass(shape, ids, table, None, positions)
            own = caches_in(g, cache, tokens)
            hidden = self._outline.hidden(g, self._weights, lambda _, it: own(0, it), tokens)
            self._executables[shape] = g.compile({"hidden": hidden})
        return self._executables[shape]
