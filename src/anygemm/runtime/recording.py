"""Products recorded once and replayed with no Python for each dispatch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from anygemm.backends.base import Replay
from anygemm.core.errors import ArgumentError
from anygemm.core.interrupts import safe_point
from anygemm.runtime.captures import Capture, caller
from anygemm.runtime.engine import Engine

Result = TypeVar("Result")


class Recording:
    """In its `with` block, this thread's or task's products on the device are recorded, not run.

    It keeps their tensors and weights alive, and each `run` reads their contents anew.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._capture = engine, Capture(engine.submission_work)
        self._replay: Replay | None = None

    def __enter__(self) -> Recording:
        safe_point()
        self._engine.refuse_while_recording("Another recording")
        self._replay, self._capture = None, Capture(self._engine.submission_work)
        self._caller = caller()
        self._engine.captures[self._caller] = self._capture
        return self

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        del self._engine.captures[self._caller]
        if error is None:
            with self._engine:
                self._replay = self._engine.backend.record(self._capture.batches or [[]])
        else:  # it will never run, and may have failed for want of what it holds
            self._capture = Capture(self._engine.submission_work)

    def run(self) -> None:
        """Start the recorded products, without waiting for them."""
        self._through(self._engine.backend.replay)

    def _time(self) -> float:
        """Run, wait, and return the seconds taken by the device's clock."""
        return self._through(self._engine.backend.time)

    def _through(self, start: Callable[[Replay], Result]) -> Result:
        if self._replay is None:
            raise ArgumentError(
                "This recording is unfinished. Run it once its `with` block has ended well."
            )
        self._engine.refuse_while_recording("Running a recording")
        with self._engine:
            if not (captures := self._engine.captures).unwritten:
                return start(self._replay)
            captures.refuse_unwritten(self._capture.needs)
            result = start(self._replay)
            captures.unwritten -= self._capture.results
            return result
