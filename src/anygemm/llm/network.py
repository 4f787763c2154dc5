"""A model on a device: token ids in, logits out, with each kind of pass recorded once."""

import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.backends.base import Buffer, Replay
from anygemm.core.errors import ArgumentError, DeviceError, FormatError, IndexingError, SizeError
from anygemm.core.progress import Progress
from anygemm.gguf_file.file import GgufFile
from anygemm.kernels.attention.flash_decode import TURN
from anygemm.llm.architecture import read_architecture
from anygemm.llm.memory import Budget
from anygemm.llm.steps import Pass, Task
from anygemm.llm.weights import Weights
from anygemm.ops.arrays import host_array
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Capture
from anygemm.runtime.pool import Allocation

_USUAL_CONTEXT = 4096
_MOST_RECORDINGS = 48

Logits = NDArray[np.float32]


class _Recorded(NamedTuple):
    replay: Replay
    tasks: Sequence[Task]  # which keep their buffers alive
    scratch: Allocation


class Network:
    """Each sequence has a *slot* of the KV cache, which holds its first so many positions."""

    def __init__(
        self,
        file: GgufFile,
        device: Device | str | None = None,
        context: int | None = None,
        progress: bool = True,
    ) -> None:
        self.model = model = read_architecture(file)
        self.vocabulary, self.context = model.vocabulary, _context(context, model.trained_context)
        self.device = discovery.device(device)
        self._engine = engine = self.device._engine()
        total = sum(info.nbytes for info in file.tensors.values())
        model.require_window(self.context)
        self._budget = Budget(model, self.context, total, engine.caps)
        self._budget.require_room(1)
        self._lock = threading.RLock()
        self._filled: list[int] = []  # the positions that each slot holds
        self._recordings: dict[Hashable, _Recorded] = {}
        self._by_thread = threading.local()
        self._caches: list[Allocation] = []
        with Progress("Loading the model", total, progress) as shown:
            self._weights: Weights | None = Weights(
                file, model, self.context, self.device, shown.add
            )
        self._buffers = {name: engine.allocate(size) for name, size in self._budget.buffers.items()}
        self._scratch = engine.allocate(0)
        self.reserve(1)

    def reserve(self, sequences: int) -> None:
        """Make room for this many sequences. Growing discards what is cached."""
        with self._lock:
            self._loaded()
            if sequences <= len(self._filled):
                return
            self._budget.require_room(sequences)
            before = len(self._filled)
            try:
                self._make_caches(sequences)
            except MemoryError:
                self._make_caches(before)
                raise

    def prompt(self, ids: ArrayLike, slot: int = 0, start: int = 0) -> Logits:
        """Take tokens at the positions from `start`, and give the last one's logits."""
        with self._lock:
            tokens = self._checked(ids, [slot], [start], consecutive=True)
            chunk = self._budget.chunk_at(start + len(tokens))
            for first in range(0, len(tokens), chunk):
                if first:
                    self._engine.synchronize()  # so that Ctrl-C leaves little work behind
                self._read(tokens[first : first + chunk], slot, start + first)
            last = (len(tokens) - 1) % chunk
            logits: Logits = self._head(range(last, last + 1))[0]
            return logits

    def logits(self, ids: ArrayLike) -> Logits:
        """A row for every position of one sequence, which takes the first slot."""
        with self._lock:
            tokens = self._checked(ids, [0], [0], consecutive=True)
            chunk = self._budget.chunk_at(len(tokens))
            rows = np.empty((len(tokens), self.vocabulary), np.float32)
            for first in range(0, len(tokens), chunk):
                own = tokens[first : first + chunk]
                self._read(own, 0, first)
                self._head(range(len(own)), rows[first : first + chunk])
            return rows

    def step(self, ids: ArrayLike, slots: Sequence[int], positions: Sequence[int]) -> Logits:
        """One more token for each of some sequences. This thread's next step overwrites it."""
        with self._lock:
            tokens, chunk = self._checked(ids, slots, positions, False), self._budget.chunk
            rows = self._step_rows(len(tokens))
            for part in (slice(at, at + chunk) for at in range(0, len(tokens), chunk)):
                self._body(tokens[part], slots[part], positions[part], consecutive=False)
                for slot, position in zip(slots[part], positions[part], strict=True):
                    self._filled[slot] = position + 1
                self._head(range(len(tokens[part])), rows[part])
            return rows

    def close(self) -> None:
        with self._lock:
            self._weights, self._caches, self._buffers, self._recordings = None, [], {}, {}
            self._by_thread = threading.local()
            if not self._engine.closed:
                self._scratch = self._engine.allocate(0)
                self._engine.release_idle()

    def _loaded(self) -> Weights:
        if self._weights is None:
            raise DeviceError("This model is closed. Load it again.")
        return self._weights

    def _buffer(self, name: str) -> Buffer:
        self._loaded()  # a signal handler may close the model in the middle of a pass
        return self._buffers[name].buffer

    def _step_rows(self, count: int) -> Logits:
        """Kept, since fresh pages would cost more than the copy into them."""
        if len(getattr(self._by_thread, "rows", ())) < count:
            with self._engine:
                pinned_buffer = self._engine.backend.pinned_buffer(4 * count * self.vocabulary)
            self._by_thread.rows = pinned_buffer.view(np.float32).reshape(count, self.vocabulary)
        rows: Logits = self._by_thread.rows[:count]
        return rows

    def _make_caches(self, sequences: int) -> None:
        self._caches, self._filled, self._recordings = [], [], {}
        self._engine.release_idle()
        size = self.model.heads.cache_bytes(sequences, self.context)
        self._caches = [self._engine.allocate(size) for _ in range(self.model.layers)]
        self._filled = [0] * sequences

    def _checked(
        self, ids: ArrayLike, slots: Sequence[int], starts: Sequence[int], consecutive: bool
    ) -> NDArray[np.int32]:
        self._loaded()
        tokens = _token_ids(ids, self.vocabulary)
        assert len(set(slots)) == len(starts) == (1 if consecutive else len(tokens))
        for slot, start in zip(slots, starts, strict=True):
            if not (0 <= slot < len(self._filled) and 0 <= start <= self._filled[slot]):
                raise ArgumentError(f"Slot {slot} does not hold {start} positions.")
        if (needed := max(starts) + (len(tokens) if consecutive else 1)) > self.context:
            raise SizeError(
                f"That makes {needed:,} tokens, and the context holds {self.context:,}. Shorten "
                f"the text, or load the model with a larger `context`; it was trained on "
                f"{self.model.trained_context:,}."
            )
        return tokens

    def _read(self, tokens: NDArray[np.int32], slot: int, start: int) -> None:
        """Sizes are rounded up, so that few are recorded. No token sees those after it."""
        count = len(tokens)
        unit = 1 if count < 8 else max(1 << (count - 1).bit_length() - 3, 8)
        m = min(-(-count // unit) * unit, self._budget.chunk)
        self._filled[slot] = start
        self._body(
            np.pad(tokens, (0, m - count), "edge"), [slot] * m, range(start, start + m), m > 1
        )
        self._filled[slot] = start + count

    def _body(
        self,
        ids: NDArray[np.int32],
        slots: Sequence[int],
        positions: Sequence[int],
        consecutive: bool,
    ) -> None:
        m, depth = len(ids), max(1 << int(max(positions)).bit_length(), TURN)
        places = np.column_stack([slots, positions]).astype("<u4")
        with self._engine:
            for name, data in (("ids", np.ascontiguousarray(ids)), ("places", places)):
                self._engine.backend.write(self._buffer(name), 0, data.ravel().view(np.uint8))
        self._run((m, depth, consecutive), lambda it: it.body(m, self._caches, depth, consecutive))

    def _head(self, tokens: range, rows: Logits | None = None) -> Logits:
        if rows is None:
            rows = np.empty((len(tokens), self.vocabulary), np.float32)
        most = self._budget.logit_rows
        for first in range(0, len(tokens), most):
            own, into = tokens[first : first + most], rows[first : first + most]
            self._run(own, operator.methodcaller("head", own))
            with self._engine:
                self._engine.backend.read(self._buffer("logits"), 0, into.ravel().view(np.uint8))
        # A fault before the last norm spoils the whole row.
        if not np.isfinite(rows[:, 0]).all():
            raise FormatError(
                "The model's logits are not finite. Either its file is damaged, or its queries, "
                "keys or values pass the range of f16. Try another file of this model."
            )
        return rows

    def _run(self, key: Hashable, gather: Callable[[Pass], Any]) -> None:
        recorded = self._recordings.pop(key, None) or self._record(self._tasks(gather))
        self._recordings[key] = recorded  # now the most recent
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        with self._engine:
            self._engine.backend.replay(recorded.replay)

    def last_pass(self) -> list[_Recorded]:
        """The recordings of the layers that ran last, and of the logits that followed."""
        recent = list(self._recordings.items())
        first = max(i for i, (key, _) in enumerate(recent) if not isinstance(key, range))
        return [recorded for _, recorded in recent[first:]]

    def _tasks(self, gather: Callable[[Pass], Any]) -> list[Task]:
        while True:
            gathered = Pass(self._engine, self.model, self._loaded(), self._buffers, self.context)
            gather(gathered)
            if gathered.is_sound():
                return gathered.tasks

    def _record(self, tasks: Sequence[Task]) -> _Recorded:
        engine = self._engine
        if (needed := max(task.scratch_bytes for task in tasks)) > self._scratch.nbytes:
            self._scratch = engine.allocate(needed)
            self._recordings.clear()  # else each would keep a smaller one alive
        capture = Capture(engine.submission_work)
        with engine:
            for task in tasks:
                launches = engine.bind(task.dispatches, {**task.operands, "scratch": self._scratch})
                for launch in launches:
                    capture.add([launch], (), task.work // len(launches))
            return _Recorded(engine.backend.record(capture.batches), tasks, self._scratch)


def _context(context: Any, trained: int) -> int:
    if context is None:
        return min(trained, _USUAL_CONTEXT)
    if isinstance(context, bool) or not isinstance(context, int | np.integer) or context < 1:
        raise ArgumentError(f"context must be a positive number of tokens, not {context!r:.60}.")
    if context > trained:
        raise ArgumentError(
            f"context is {context:,}, and the model was trained on {trained:,} tokens. "
            "Past that its answers fall apart, so ask for no more."
        )
    return int(context)


def _token_ids(ids: ArrayLike, vocabulary: int) -> NDArray[np.int32]:
    tokens = host_array(ids, "ids", "integers")
    if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
        raise ArgumentError(
            f"ids must be a list of one or more integers, as `tokenize` gives, not {ids!r:.60}."
        )
    if (outside := (tokens < 0) | (tokens >= vocabulary)).any():
        raise IndexingError(
            f"ids[{outside.argmax()}] is {tokens[outside.argmax()]}, and the vocabulary is 0 to "
            f"{vocabulary - 1}. Check that the ids come from this model's tokeniser."
        )
    return tokens.astype(np.int32)
