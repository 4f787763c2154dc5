"""`InferenceSession`: ONNX Runtime's interface, over recordings."""

import os
import threading
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, cast
from weakref import WeakKeyDictionary

import numpy as np

from anygemm.core.errors import ArgumentError, OutOfMemoryError, warn_caller
from anygemm.core.op import Array
from anygemm.graph.executable import Executable
from anygemm.graph.memory import Workspace
from anygemm.measure.calibration import calibrate_once
from anygemm.onnx.binding import IOBinding, OrtValue, bound, copied, deliver, fed
from anygemm.onnx.feeds import checked, steers
from anygemm.onnx.graph import Graph, ModelMetadata, NodeArg
from anygemm.onnx.loading import load
from anygemm.onnx.options import (
    PROVIDER,
    Placement,
    Providers,
    RunOptions,
    SessionOptions,
    placement,
)
from anygemm.onnx.overflow import OverflowCheck
from anygemm.onnx.padding import COUNTER, Padding
from anygemm.onnx.past import GrowingPast
from anygemm.onnx.rewrites import rewritten
from anygemm.onnx.stops import Stage, Traced
from anygemm.onnx.support import steering_inputs
from anygemm.onnx.tracing import trace
from anygemm.ops.tensor import Tensor
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of
from anygemm.runtime.recipes import Recipe, Reopens, fingerprint
from anygemm.runtime.tensor import BaseTensor

_MOST_RECORDINGS = 16
_MOST_IDLE_BYTES = 1 << 30  # of activations, in the recordings other than the last used


def _digest(graph: Graph) -> int:
    """Of the whole structure, and of samples of the arrays, which may be huge."""
    arrays: list[Array] = []

    def outlined(named: Mapping[str, Any]) -> dict[str, Any]:
        found = {name: it for name, it in named.items() if isinstance(it, np.ndarray)}
        arrays.extend(it for it in found.values() if it.dtype != object)
        return {**named, **{name: (it.dtype.str, it.shape) for name, it in found.items()}}

    nodes = [
        (it.operator, it.opset, it.inputs, it.outputs, outlined(it.attributes))
        for it in graph.nodes
    ]
    outline = ascii((nodes, outlined(graph.constants), graph.inputs, graph.outputs))
    return zlib.crc32(outline.encode(), fingerprint(arrays))


class _Form(NamedTuple):
    """The graph as it runs, which depends on the initializers that are fed."""

    graph: Graph
    steering: set[str]

    @classmethod
    def of(cls, graph: Graph, fed: Collection[str] = ()) -> Self:
        inputs = [*graph.inputs, *(it for it in graph.overridable if it.name in fed)]
        constants = {name: it for name, it in graph.constants.items() if name not in fed}
        graph = replace(graph, inputs=inputs, constants=constants)
        return cls(rewritten(graph), steering_inputs(graph))


class InferenceSession(Reopens):
    """An ONNX model, from a path or from bytes, that runs wholly on one device.

    `precision="f16"` holds an f32 model's weights and activations in f16, so that its products
    can use matrix cores. Sums, norms, inputs and outputs stay f32. `"split"` holds all in f32, and
    multiplies on the matrix cores with each operand as two f16.

    ONNX Runtime's `sess_options` and `providers` may stand in place of `device` and `precision`.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        device: Device | str | SessionOptions | None = None,
        precision: str | Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        disabled_optimizers: Iterable[str] | None = None,
        enable_fallback: bool = False,
    ) -> None:
        place = placement(device, precision, providers, provider_options)
        positional = device if isinstance(device, SessionOptions) else None
        self._options = sess_options or positional or SessionOptions()
        graph = load(path_or_bytes)
        source = path_or_bytes
        self._source = (
            source if isinstance(source, bytes) else str(Path(source).expanduser().absolute())
        )
        self._model_path = None if isinstance(source, bytes) else self._source  # optimum reads it
        self._digest = _digest(graph)
        self._forms = {frozenset[str](): _Form.of(graph)}
        self._graph, self._precision = self._forms[frozenset()].graph, place.precision
        self._loaded = graph if graph.overridable else self._graph
        self._past = GrowingPast(self._graph)
        self._device, self._lock = discovery.device(place.device), threading.Lock()
        calibrate_once(self._device)
        self._workspace: Workspace | None = None
        self._recordings: dict[Hashable, Traced] = {}  # the longest unused first
        self._checks = WeakKeyDictionary[Executable, OverflowCheck]()

    @property
    def device(self) -> Device:
        return self._device

    def get_inputs(self) -> list[NodeArg]:
        return list(self._graph.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._graph.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._graph.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._graph.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {"device": self._device.id, "precision": self._precision or "f32"}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Only the options of our own provider change anything."""
        now = Placement(self._device, self._precision)
        place = placement(None, None, providers, provider_options, now)
        if place != now:
            device = discovery.device(place.device)
            calibrate_once(device)
            with self._lock:
                self._device, self._precision = device, place.precision
                self._workspace = None

    def disable_fallback(self) -> None:
        """No effect, since nothing falls back."""

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The named outputs, or all for None. Feeds are arrays, OrtValues or Tensors.

        The first run with each set of shapes compiles and records; later ones replay.
        """
        return cast("list[Array]", self._run(self._chosen(output_names), input_feed, run_options))

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        results = self.run(output_names, input_dict_ort_values, run_options)
        return list(map(OrtValue.ortvalue_from_numpy, results))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Outputs that are bound to any device but "cpu" stay there, and are not waited for."""
        feeds, places = bound(iobinding)
        outputs, staying = self._chosen(places), {it for it in places if places[it] != "cpu"}
        deliver(iobinding, outputs, self._run(outputs, feeds, run_options, staying))

    def close(self) -> None:
        """Give back the device's memory. Another run uploads the model again."""
        with self._lock:
            self._recordings.clear()
            self._workspace = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self) -> str:
        source = repr(self._source) if isinstance(self._source, str) else "from bytes"
        return f"{source} on {self._device.id}"

    def _recipe(self) -> Recipe:
        make = partial(InferenceSession, self._source, precision=self._precision)
        return Recipe(make, "" if isinstance(self._source, bytes) else self._source, self._digest)

    def _chosen(self, given: Iterable[str] | None) -> list[NodeArg]:
        known = {it.name: it for it in self._graph.outputs}
        listed = isinstance(given, Iterable) and not isinstance(given, str)
        names = list(given) if given is not None and listed else []
        if not (given is None or listed) or not all(
            isinstance(it, str) and it in known for it in names
        ):
            raise ArgumentError(
                f"The model has the outputs {list(known)}. Pass a list of those, or None for all, "
                f"not {given!r}."
            )
        return [known[name] for name in names] or self.get_outputs()

    def _run(
        self,
        outputs: Sequence[NodeArg],
        given: Mapping[str, Any],
        options: RunOptions | None,
        staying: Collection[str] = (),
    ) -> list[Array | Tensor]:
        if getattr(options, "terminate", False):
            raise ArgumentError("The run's options have `terminate` set. Clear it to run.")
        if not isinstance(given, Mapping):
            return self._replayed(outputs, staying, given)  # which says what is wrong
        feeds = {name: fed(it, self._device) for name, it in given.items()}
        replay = partial(self._replayed, outputs, staying)
        return self._past.run(replay, [it.name for it in outputs], feeds)

    def _replayed(
        self,
        outputs: Sequence[NodeArg],
        staying: Collection[str],
        given: Mapping[str, Any],
        padding: Padding | None = None,
    ) -> list[Array | Tensor]:
        fetched = [it.name for it in outputs if it.name not in staying]
        with self._lock:
            traced, feeds = self._prepared(outputs, given, padding)
            executable = traced.last(feeds)
            check = self._check(executable, outputs) if self._precision == "f16" else None
            executable.start(feeds)
            if check and fetched:
                check.start()
            kept = {name: copied(executable, name, self._device) for name in staying}
            results = {name: executable.read(name) for name in fetched}
            overflowed = [it for it in results if check and not check.passes(it, results[it])]
        for name in overflowed:
            warn_caller(
                f"The output {name!r} holds infinity or NaN. If an activation passed 65504, "
                "the largest f16, run the model with precision='f32'.",
                RuntimeWarning,
            )
        return [
            kept[it.name] if it.name in kept else results[it.name].astype(it.dtype, copy=False)
            for it in outputs
        ]

    def _check(self, executable: Executable, outputs: Sequence[NodeArg]) -> OverflowCheck:
        if executable not in self._checks:
            names = [it.name for it in outputs]
            self._checks[executable] = OverflowCheck(executable, names, engine_of(self._device))
        return self._checks[executable]

    def _form(self, given: Mapping[str, Any]) -> tuple[frozenset[str], _Form]:
        overridden = frozenset(it.name for it in self._graph.overridable if it.name in given)
        if overridden not in self._forms:
            self._forms[overridden] = _Form.of(self._loaded, overridden)
        return overridden, self._forms[overridden]

    def _prepared(
        self, outputs: Sequence[NodeArg], given: Mapping[str, Any], padding: Padding | None = None
    ) -> tuple[Traced, dict[str, Array | BaseTensor]]:
        engine = engine_of(self._device)
        engine.refuse_while_recording("Running a model")
        if (
            self._workspace is None or self._workspace.engine is not engine
        ):  # closed, and opened again
            self._recordings.clear()
            self._workspace = Workspace(engine, self._graph.constants.values(), self._device)
        if not isinstance(given, Mapping):
            raise ArgumentError(
                f"The model takes a dict of the inputs {[it.name for it in self._graph.inputs]}, "
                f"and was given a {type(given).__name__}."
            )
        overridden, (graph, steerers) = self._form(given)
        feeds = checked({k: fed(it, self._device) for k, it in given.items()}, graph.inputs, engine)
        names = tuple(it.name for it in outputs)
        steerers = steerers | (feeds.keys() & {COUNTER}) if padding else steerers
        steering = {name: np.array(feeds[name]) for name in steerers if steers(feeds[name])}
        shapes = {name: feed.shape for name, feed in feeds.items()}
        values = ((name, it.tobytes()) for name, it in steering.items())
        key = names, overridden, bool(padding), *shapes.values(), *values
        recorded = self._recordings.pop(key, None)
        if recorded is None:
            for array in graph.constants.values() if overridden else ():
                self._workspace.keep(array)
            recorded = self._record(
                partial(
                    trace,
                    graph,
                    names,
                    {**shapes, **steering},
                    self._workspace,
                    self._precision,
                    padding,
                )
            )
        self._recordings[key] = recorded
        if padding and (more := recorded.stages[0].padded_feeds):
            feeds |= more(padding.extra)
        return recorded, feeds

    def _record(self, traced: Callable[[], Traced]) -> Traced:
        kept = self._recordings
        while len(kept) >= _MOST_RECORDINGS or (
            sum(it.nbytes for it in kept.values()) > _MOST_IDLE_BYTES
        ):
            del kept[next(iter(kept))]
        try:
            return traced()
        except OutOfMemoryError:
            if not kept:
                raise
        kept.clear()
        return traced()


def stages_of(session: InferenceSession, feeds: Mapping[str, Any]) -> list[Stage]:
    """What `run` replays for all outputs."""
    traced, checked_feeds = session._prepared(session.get_outputs(), feeds)  # noqa: SLF001
    traced.last(checked_feeds)
    return traced.stages
