"""A model on a device: token ids in, logits or draws out, with each kind of pass recorded once."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.core.errors import ArgumentError, DeviceError, FormatError, IndexingError, SizeError
from anygemm.core.op import I32, Array, Op, TensorSpec
from anygemm.core.ops.attention import CacheFormat, PassShape
from anygemm.core.ops.sample import Draw
from anygemm.core.progress import Progress
from anygemm.gguf_file.file import GgufFile
from anygemm.graph.builder import Builder
from anygemm.graph.executable import Executable
from anygemm.graph.memory import Workspace
from anygemm.graph.values import Value
from anygemm.llm.blocks import Pass
from anygemm.llm.embeddings import Embedder
from anygemm.llm.kv_cache import KvCache, Run
from anygemm.llm.memory import Budget
from anygemm.llm.outline import read_outline
from anygemm.llm.passes import MOST_CHECKED, Passes, Recorded
from anygemm.llm.sampling import Results, Sampler
from anygemm.llm.weights import Weights
from anygemm.measure.calibration import calibrate_once
from anygemm.ops.arrays import host_array
from anygemm.ops.operands import require_one_of
from anygemm.planner.matmul.quantized_rules import model_precision
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of

_MOST_EXECUTABLES = 48
_REHEARSED_STEPS = 4  # by then the queue has all the command buffers that steps need

Logits = NDArray[np.float32]
Ids = NDArray[np.int32]
Draws = Callable[[Sequence[int]], Sequence[Draw]]


class _Loaded(NamedTuple):
    """All that a model holds on its device."""

    workspace: Workspace
    weights: Weights
    cache: KvCache
    embedder: Embedder


class Network:
    """Each sequence has a *slot* of the KV cache, which holds its first so many positions."""

    def __init__(
        self,
        file: GgufFile,
        device: Device | str | None = None,
        context: int | None = None,
        progress: bool = True,
        precision: str | None = None,
        kv_cache: str = "f16",
    ) -> None:
        require_one_of("kv_cache", kv_cache, get_args(CacheFormat))
        require_one_of("precision", precision, ("f32", "f16", "int8"))
        self.model = model = read_outline(file, context)
        self._shows_progress = progress
        self.vocabulary, self.context = model.vocabulary, model.context
        self.device = discovery.device(device)
        self._engine = engine = engine_of(self.device)
        self._budget = Budget(model, engine, cast(CacheFormat, kv_cache or "f16"))
        total = self._budget.weight_bytes
        calibrate_once(self.device, progress)
        self.precision = precision or model_precision(engine.caps)

        self._lock, self._by_thread = threading.RLock(), threading.local()
        self._executables: dict[tuple[PassShape, int], Executable] = {}  # the longest unused first
        self._most_executables, self._sampler = _MOST_EXECUTABLES, Sampler(engine)
        self.chunk, self.logit_rows = self._budget.chunk, self._budget.logit_rows
        self._passes = Passes(self.context, self.chunk)
        self.caps, self.weight_bytes, self.tensors = engine.caps, total, len(file.tensors)
        self.runs_ahead = engine.caps.interface == "vulkan"
        """Whether a pass's results can be read while the next pass runs."""
        # An output matrix may be padded with rows that are no token.
        tokens = file.metadata.get("tokenizer.ggml.tokens")
        self._drawn = min(len(tokens), self.vocabulary) if tokens else self.vocabulary
        self._generation = 0  # of the cache, when those were made
        workspace, cache = Workspace(engine), KvCache(engine, self._budget.layers)
        with Progress("Loading the model", total, progress) as shown:
            weights = Weights(file, self.device, workspace, shown.add, self._budget.on_host)
            embedder = Embedder(model, workspace, weights, self._budget.chunk, self.precision)
            self._loaded: _Loaded | None = _Loaded(workspace, weights, cache, embedder)
            # Building the largest pass loads every weight, and shows what buffers all can share.
            chunk = self._budget.chunk
            g, logits = self._built(PassShape(chunk, 1, 0, self.context), self._budget.logit_rows)
        workspace.buffers = [engine.allocate(it) for it in g.buffer_sizes({"logits": logits})]

    @property
    def cache(self) -> KvCache:
        return self._open().cache

    def reserve(self, sequences: int, is_final: bool = False) -> None:
        """Take now the cache for so many full sequences, which is otherwise taken as it fills."""
        with self._lock:
            self._budget.require_room(sequences)
            self._open().cache.reserve([self.context] * sequences, self.chunk, is_final)

    def prepare(self, sequences: int) -> None:
        """Record every pass that `sample` needs for so many sequences, and fix the cache's size.

        The cache holds them all at full length, or half as many as often as memory demands.
        """
        with self._lock:
            with suppress(ArgumentError, FormatError):  # `embed` tells its own caller
                longest = min(self.context, self.chunk)  # too many shapes to record: this compiles
                for bits in range(max(longest.bit_length() - 3, 1)):
                    self.embed([[0] * (longest >> bits)])
            if self.model.is_encoder:
                return
            for held in (sequences >> bits for bits in range(sequences.bit_length() - 1)):
                with suppress(MemoryError, SizeError):
                    self.reserve(held, is_final=True)
                    break
            else:
                self.reserve(1, is_final=True)
            self._passes = replace(self._passes, sequences=sequences)
            passes = self._passes.all()
            self._most_executables = _MOST_EXECUTABLES + len(passes)
            with Progress(
                "Compiling and recording", 3 * len(passes), self._shows_progress
            ) as shown:
                self._record(passes, shown)
            try:
                self._rehearse(sequences)
            finally:
                self.cache.cut(0)
                self.cache.cut(-1)

    def _record(self, passes: list[Recorded], shown: Progress) -> None:
        """All their shaders are compiled at once, since one pass has too few to fill the cores."""
        built, ops = {}, dict[Op, None]()
        for it in passes:
            g, logits = built[it] = self._built(*it)
            steps = g.steps({"logits": logits})
            ops |= dict.fromkeys(job.op for step in steps for job in step.jobs(self._engine.caps))
            shown.add(1)
        self._engine.prepare(ops)
        shown.add(len(passes))
        for shape, rows in passes:  # each runs on padding, since a driver may compile late
            _, table = self.cache.place([], shape.tokens, shape)
            executable = self._executable(shape, rows, built.pop(Recorded(shape, rows)))
            executable.start({"pass": _feed(table, shape, [], [], rows)})
            shown.add(1)

    def _rehearse(self, sequences: int) -> None:
        """The largest draw, steps that run ahead, and the copy of a page that is shared."""
        most = [Draw(0, 0)] * max(sequences, min(MOST_CHECKED, self.logit_rows))
        self.sample([0], [Run(0, 0, 1)], [0], lambda _: most)
        if self.runs_ahead:
            self._sampler.prepare(sequences)
            for step in range(_REHEARSED_STEPS):
                self.start(None if step else [0], [Run(0, 0, 1)], [0], lambda _: most[:1])
        with suppress(SizeError):  # a cache of one page, or a context of one token
            start = self.cache.fork(0, -1, min(1, self.context - 1))
            self.sample([0], [Run(-1, start, 1)], [], lambda _: [])

    def start(
        self, ids: Sequence[int] | None, runs: Sequence[Run], wanted: Sequence[int], draws: Draws
    ) -> Results:
        """Queue one pass, and draws from its logits, which stay on the device.

        Without `ids`, its tokens are those that the last pass draws. `draws` is given the row of
        each `wanted` token, and runs as the device works: it is the last chance to ask for that
        pass's results. If this one fails, the caller cuts its runs back.
        """
        with self._lock:
            (shape, rows), sampler = self._passes.of(runs), self._sampler
            _, table = self.cache.place(runs, shape.tokens, shape)
            executable = self._executable(shape, rows)
            feed = _feed(table, shape, ids or (), wanted if rows else (), rows)
            amend = partial(sampler.pass_on, first=len(table)) if ids is None else None
            executable.start({"pass": feed}, amend)
            results: Results = self._no_results
            if asked := draws(range(rows) if rows else wanted):
                memory, (view, dtype) = executable.output("logits")
                logits = TensorSpec(view.indexed((slice(None), slice(self._drawn))), dtype)
                results = sampler.start(memory, logits, asked)
            self._open()  # a signal handler may have closed it meanwhile
            return results

    def sample(
        self, ids: Sequence[int], runs: Sequence[Run], wanted: Sequence[int], draws: Draws
    ) -> Array:
        with self._lock:
            return self.start(ids, runs, wanted, draws)()

    def prompt(self, ids: ArrayLike, slot: int = 0, start: int = 0) -> Logits:
        """Take tokens at the positions from `start`, and give the last one's logits."""
        with self._lock:
            tokens, chunk = self._checked(ids, start), self._budget.chunk
            row = np.empty((1, self.vocabulary), np.float32)
            for first in range(0, len(tokens), chunk):
                own = tokens[first : first + chunk]
                self._run(own, [(slot, start + first, len(own))], row, wanted=[len(own) - 1])
            last: Logits = row[0]
            return last

    def logits(self, ids: ArrayLike) -> Logits:
        """A row for every position of one sequence, which takes the first slot."""
        with self._lock:
            tokens, chunk = self._checked(ids, 0), self._budget.logit_rows
            rows = np.empty((len(tokens), self.vocabulary), np.float32)
            for first in range(0, len(tokens), chunk):
                own = tokens[first : first + chunk]
                self._run(own, [(0, first, len(own))], rows[first : first + chunk])
            return rows

    def step(self, ids: ArrayLike, slots: Sequence[int], positions: Sequence[int]) -> Logits:
        """One more token for each of some sequences. This thread's next step overwrites it."""
        with self._lock:
            tokens, chunk = self._checked(ids, max(positions), 1), self._budget.logit_rows
            runs = [(slot, int(at), 1) for slot, at in zip(slots, positions, strict=True)]
            rows = self._step_rows(len(tokens))
            for part in (slice(at, at + chunk) for at in range(0, len(tokens), chunk)):
                self._run(tokens[part], runs[part], rows[part])
            return rows

    def embed(self, texts: Sequence[ArrayLike]) -> NDArray[np.float32]:
        with self._lock:
            embedder, checked = self._open().embedder, []
            for number, ids in enumerate(texts):
                try:
                    checked.append(self._checked(ids, 0))
                except (ArgumentError, IndexingError, SizeError) as error:
                    raise type(error)(f"Text {number} cannot be embedded. {error}") from None
            return embedder.embed(checked)

    def last_pass(self) -> Executable:
        return next(reversed(self._executables.values()))

    def close(self) -> None:
        with self._lock:
            self._loaded, self._executables, self._by_thread = None, {}, threading.local()
            self._sampler = Sampler(self._engine)
            if not self._engine.closed:
                self._engine.release_idle()

    def _open(self) -> _Loaded:
        if self._loaded is None:
            raise DeviceError("This model is closed. Load it again.")
        return self._loaded

    def _no_results(self) -> Array:
        self._engine.synchronize()
        return np.empty((0, 0))

    def _step_rows(self, count: int) -> Logits:
        """Kept, since fresh pages would cost more than the copy into them."""
        if len(getattr(self._by_thread, "rows", ())) < count:
            with self._engine:
                pinned = self._engine.backend.pinned_buffer(4 * count * self.vocabulary)
            self._by_thread.rows = pinned.view(np.float32).reshape(count, self.vocabulary)
        rows: Logits = self._by_thread.rows[:count]
        return rows

    def _checked(self, ids: ArrayLike, start: int, more: int | None = None) -> Ids:
        """A sequence of `start` tokens gets `more` of them, or else all."""
        self._open()
        tokens = token_ids(ids, self.vocabulary)
        if (needed := start + (more or len(tokens))) > self.context:
            raise SizeError(
                f"That makes {needed:,} tokens, and the context holds {self.context:,}. Shorten "
                f"the text, or load the model with a larger `context`; it was trained on "
                f"{self.model.trained_context:,}."
            )
        return tokens

    def _run(
        self,
        ids: Ids,
        runs: Sequence[tuple[int, int, int]],
        rows: Logits,
        wanted: Sequence[int] = (),
    ) -> None:
        """One pass. A run is a slot, a first position and a count. `rows` takes the logits of the
        `wanted` tokens, or else of all."""
        cache, count = self._open().cache, len(ids)
        unit = 1 if count < 8 or count == len(runs) else max(1 << (count - 1).bit_length() - 3, 8)
        padded = min(-(-count // unit) * unit, self._budget.chunk)  # so that few are recorded
        wanted = wanted if len(wanted) < padded else ()
        shape, page_table = cache.place(runs, padded)
        try:
            feed = _feed(page_table, shape, ids, wanted, len(wanted))
            self._executable(shape, len(wanted)).run({"pass": feed}, {"logits": rows})
            self._open()  # a signal handler may have closed it meanwhile
        except BaseException:
            for slot, start, _ in runs:
                cache.cut(slot, start)
            raise
        # A fault before the last norm spoils the whole row.
        if not np.isfinite(rows[:, 0]).all():
            raise FormatError(
                "The model's logits are not finite. Either its file is damaged, or its queries, "
                "keys or values pass the range of f16. Try another file of this model."
            )

    def _executable(
        self, shape: PassShape, wanted: int, built: tuple[Builder, Value] | None = None
    ) -> Executable:
        if (generation := self._open().cache.generation) != self._generation:
            self._executables, self._generation = {}, generation
        executable = self._executables.pop((shape, wanted), None)
        if executable is None:
            self.model.require_logits()
            g, logits = built or self._built(shape, wanted)
            executable = g.compile({"logits": logits})
        self._executables[shape, wanted] = executable
        if len(self._executables) > self._most_executables:
            del self._executables[next(iter(self._executables))]
        return executable

    def _built(self, shape: PassShape, wanted: int) -> tuple[Builder, Value]:
        """A pass's numbers are one input, since each upload costs the host some microseconds."""
        workspace, weights, cache, _ = self._open()
        g, first = Builder(workspace, precision=self.precision), cache.table_length(shape)
        feed, last = g.input("pass", (first + shape.tokens + wanted,), I32), first + shape.tokens
        page_table, ids, rows = (
            g.slice(feed, 0, it) for it in (slice(first), slice(first, last), slice(last, None))
        )
        tokens = Pass(shape, ids, page_table, rows if wanted else None)
        return g, self.model.logits(g, weights, cache, tokens)


def _feed(
    table: Array, shape: PassShape, ids: Sequence[int] | Ids, wanted: Sequence[int], rows: int
) -> Ids:
    feed = np.zeros(len(table) + shape.tokens + rows, I32)
    feed[: len(table)], feed[len(table) :][: len(ids)] = table, ids
    feed[len(feed) - rows :][: len(wanted)] = wanted
    return feed


def token_ids(ids: ArrayLike, vocabulary: int) -> NDArray[np.int32]:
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
