"""`InferenceSession`: ONNX Runtime's interface, over recordings."""

import os
import threading
import zlib
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from anygemm.core.errors import ArgumentError, OutOfMemoryError, warn_caller
from anygemm.core.op import Array, Shape
from anygemm.graph.memory import Workspace
from anygemm.measure.calibration import calibrate_once
from anygemm.onnx.feeds import checked, steers
from anygemm.onnx.graph import Graph, NodeArg
from anygemm.onnx.loading import load
from anygemm.onnx.rewrites import rewritten
from anygemm.onnx.stops import Stage, Traced
from anygemm.onnx.support import steering_inputs
from anygemm.onnx.tracing import trace
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of
from anygemm.runtime.recipes import Recipe, Reopens, fingerprint
from anygemm.runtime.tensor import BaseTensor

_MOST_RECORDINGS = 16
_MOST_IDLE_BYTES = 1 << 30  # of activations, in the recordings other than the last used


def _is_finite(array: Array) -> bool:
    """A finite dot product of its halves settles it, and is NumPy's quickest pass over an array."""
    flat, half = array.ravel(), array.size // 2
    if array.dtype == np.float32:
        with np.errstate(all="ignore"):
            if np.isfinite(np.vdot(flat[: flat.size - half], flat[half:])):
                return True
    return bool(np.isfinite(flat).all())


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


class InferenceSession(Reopens):
    """An ONNX model, from a path or from bytes, that runs wholly on one device.

    `precision="f16"` holds an f32 model's weights and activations in f16, so that its products
    can use matrix cores. Sums, norms, inputs and outputs stay f32. `"split"` holds all in f32, and
    multiplies on the matrix cores with each operand as two f16.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        device: Device | str | None = None,
        precision: str | None = None,
    ) -> None:
        if precision not in (None, "f32", "split", "f16"):
            raise ArgumentError(
                f"A model has no precision {precision!r}. Use f32, split, f16 or None."
            )
        graph = load(path_or_bytes)
        source = path_or_bytes
        self._source = source if isinstance(source, bytes) else str(Path(source).absolute())
        self._digest = _digest(graph)
        self._steering = steering_inputs(graph)
        self._graph, self._precision = rewritten(graph), precision or "f32"
        self._device, self._lock = discovery.device(device), threading.Lock()
        calibrate_once(self._device)
        self._workspace: Workspace | None = None
        self._recordings: dict[Hashable, Traced] = {}  # the longest unused first

    @property
    def device(self) -> Device:
        return self._device

    def get_inputs(self) -> list[NodeArg]:
        return list(self._graph.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._graph.outputs)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """The named outputs, or all for None. Feeds are arrays, or Tensors on the device.

        The first run with each set of shapes compiles and records; later ones replay.
        """
        outputs = self._chosen(output_names)
        with self._lock:
            traced, feeds = self._prepared(outputs, input_feed)
            results = traced.last(feeds).run(feeds)
        for name, result in results.items() if self._precision == "f16" else ():
            if not _is_finite(result):
                warn_caller(
                    f"The output {name!r} holds infinity or NaN. If an activation passed 65504, "
                    "the largest f16, run the model with precision='f32'.",
                    RuntimeWarning,
                )
        return [results[it.name].astype(it.dtype, copy=False) for it in outputs]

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

    def _chosen(self, names: Sequence[str] | None) -> list[NodeArg]:
        known = {it.name: it for it in self._graph.outputs}
        if names is not None and not (
            isinstance(names, list | tuple)
            and all(isinstance(n, str) and n in known for n in names)
        ):
            raise ArgumentError(
                f"The model has the outputs {list(known)}. Pass a list of those, or None for all, "
                f"not {names!r}."
            )
        return [known[name] for name in names] if names else self.get_outputs()

    def _prepared(
        self, outputs: Sequence[NodeArg], given: Mapping[str, Any]
    ) -> tuple[Traced, dict[str, Array | BaseTensor]]:
        engine = engine_of(self._device)
        engine.refuse_while_recording("Running a model")
        if (
            self._workspace is None or self._workspace.engine is not engine
        ):  # closed, and opened again
            self._recordings.clear()
            self._workspace = Workspace(engine, self._graph.constants.values(), self._device)
        feeds = checked(given, self._graph.inputs, engine)
        names = tuple(it.name for it in outputs)
        steering = {name: np.array(feeds[name]) for name in self._steering if steers(feeds[name])}
        shapes = {name: feed.shape for name, feed in feeds.items()}
        key = names, *shapes.values(), *((name, it.tobytes()) for name, it in steering.items())
        recorded = self._recordings.pop(key, None)
        if recorded is None:
            recorded = self._record(names, {**shapes, **steering}, self._workspace)
        self._recordings[key] = recorded
        return recorded, feeds

    def _record(
        self, outputs: Sequence[str], feeds: Mapping[str, Shape | Array], workspace: Workspace
    ) -> Traced:
        kept = self._recordings
        while len(kept) >= _MOST_RECORDINGS or (
            sum(it.nbytes for it in kept.values()) > _MOST_IDLE_BYTES
        ):
            del kept[next(iter(kept))]
        try:
            return trace(self._graph, outputs, feeds, workspace, self._precision)
        except OutOfMemoryError:
            if not kept:
                raise
        kept.clear()
        return trace(self._graph, outputs, feeds, workspace, self._precision)


def stages_of(session: InferenceSession, feeds: Mapping[str, Any]) -> list[Stage]:
    """What `run` replays for all outputs."""
    traced, checked_feeds = session._prepared(session.get_outputs(), feeds)  # noqa: SLF001
    traced.last(checked_feeds)
    return traced.stages
