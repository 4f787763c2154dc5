"""Timing an ONNX model, whole and step by step."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array
from anygemm.graph.executable import Executable
from anygemm.measure.timing import Stopwatch, is_gpu
from anygemm.onnx import InferenceSession, NodeArg
from anygemm.onnx.session import stages_of
from anygemm.onnx.stops import Stop


class StepTime(NamedTuple):
    nodes: list[str]
    kind: str
    shape: tuple[int, ...]
    dispatches: int
    seconds: float


class GraphTime(NamedTuple):
    host_to_host_seconds: float
    device_seconds: float
    dispatches: int
    activation_bytes: int
    profile: list[StepTime]


def made_up_feeds(
    inputs: Sequence[NodeArg], given: Mapping[str, Array], sizes: Mapping[str, int]
) -> dict[str, Array]:
    """Floats are random. Integers are ones, which suit masks and index any table of two."""
    named = {size for it in inputs for size in it.shape or () if isinstance(size, str)}
    if unknown := sizes.keys() - named:
        raise ArgumentError(f"The model has no size {unknown.pop()!r}. It has {sorted(named)}.")
    feeds, random = dict(given), np.random.default_rng(0)
    for it in (it for it in inputs if it.name not in given):
        shape = [sizes.get(size) if isinstance(size, str) else size for size in it.shape or ()]
        known = [size for size in shape if size is not None]
        if it.shape is None or known != shape:
            raise ArgumentError(
                f"The input {it.name!r} has shape {it.shape}. Give each named size with "
                "--dim NAME=SIZE, or the array with --input."
            )
        values = random.random(known, np.float32) if it.dtype.kind == "f" else np.ones(known)
        feeds[it.name] = values.astype(it.dtype)
    return feeds


def time_graph(session: InferenceSession, feeds: Mapping[str, Array], profile: bool) -> GraphTime:
    """A step of the profile is timed alone, on whatever its buffers hold after a whole run."""

    def host_to_host() -> float:
        start = time.perf_counter()
        session.run(None, feeds)
        return time.perf_counter() - start

    host_to_host()
    stages = stages_of(session, feeds)
    stopwatch = Stopwatch(is_gpu(session.device))
    whole, *on_device = stopwatch.medians([host_to_host, *(it.executable.time for it in stages)])
    steps, dispatches = [], 0
    for executable, _, stop, _ in stages:
        parts = executable.profile(lambda step, _kernel: step)
        dispatches += sum(part.dispatches for part in parts.values())
        for step, part in parts.items() if profile else ():
            (seconds,) = stopwatch.medians([part.time])
            steps.append(
                StepTime(step.labels, step.kind, step.out.view.shape, part.dispatches, seconds)
            )
        if stop and profile:
            executable.time()  # a step that ran alone may have left other numbers
            (seconds,) = stopwatch.medians([partial(_reading_time, executable, stop)])
            numbers = sum(executable.read(name).size for name in stop.names)
            steps.append(StepTime([stop.node], "stop", (numbers,), 0, seconds))
    nbytes = sum(it.executable.nbytes for it in stages)
    return GraphTime(whole, sum(on_device), dispatches, nbytes, steps)


def _reading_time(executable: Executable, stop: Stop) -> float:
    start = time.perf_counter()
    for name in stop.names:
        executable.read(name)
    return time.perf_counter() - start
