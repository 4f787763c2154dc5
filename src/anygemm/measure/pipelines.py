"""Compiling many plans' shaders side by side."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from anygemm.core.errors import DeviceLostError
from anygemm.core.plan import Plan, Shader
from anygemm.core.statistics import spills
from anygemm.runtime.binder import Compiled
from anygemm.runtime.engine import Engine

_MOST_THREADS = 16  # tracing holds the GIL, so more would only wait for it
_POLL_SECONDS = 0.05


def _shaders(plans: Iterable[Plan[Any]]) -> list[Shader]:
    return list(dict.fromkeys(step.shader for plan in plans for step in plan.dispatches))


class Pipelines:
    """They go into the engine's own cache, by the call that a product would make."""

    def __init__(self, engine: Engine, now: Callable[[], float]) -> None:
        self._engine, self._now = engine, now
        self.threads = min(os.cpu_count() or 1, _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self.threads, "anygemm-compile")
        self._builds: dict[Shader, Future[Compiled]] = {}
        self._in_use = set(engine.compiled)

    def has(self, plan: Plan[Any]) -> bool:
        """Whether its kernel is compiled or on the way. The passes around it cost little."""
        return all(it in self._builds for it in _shaders([plan]) if it.name == plan.kernel)

    def start(self, plans: Iterable[Plan[Any]]) -> None:
        for shader in _shaders(plans):
            if shader not in self._builds:
                self._builds[shader] = self._pool.submit(self._engine.compile, shader)

    def finish(self, plans: Iterable[Plan[Any]], deadline: float) -> None:
        """Wait for these, and give up whatever has not begun by the deadline."""
        pending = {self._builds[shader] for shader in _shaders(plans)}
        while pending and self._now() < deadline:
            pending = wait(pending, _POLL_SECONDS).not_done
        self._builds = {
            shader: build for shader, build in self._builds.items() if not build.cancel()
        }

    def is_ready(self, plan: Plan[Any]) -> bool:
        return all(it in self._builds and self._builds[it].done() for it in _shaders([plan]))

    def failure(self, plan: Plan[Any]) -> BaseException | None:
        """Of a plan that is ready."""
        for shader in _shaders([plan]):
            error = self._builds[shader].exception()
            if isinstance(error, DeviceLostError):
                with self._engine:  # which closes it
                    raise error
            if error:
                return error
        return None

    def spilled(self, plan: Plan[Any]) -> int:
        """In the driver's own unit; 0 if it does not tell."""
        most = 0
        with self._engine:
            for shader in _shaders([plan]):
                told = self._engine.backend.statistics(self._builds[shader].result().pipeline)
                most = max(most, spills(told) or 0)
        return most

    def close(self, kept: Iterable[Plan[Any]]) -> None:
        """Drop the losers' pipelines, which may be hundreds."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._engine.forget(self._builds.keys() - self._in_use - set(_shaders(kept)))
