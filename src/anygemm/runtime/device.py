"""A device as users hold it."""

import threading
from typing import NoReturn, final

from anygemm.backends.base import Adapter
from anygemm.core.errors import UnpicklableError
from anygemm.core.interrupts import safe_point
from anygemm.planner.devices import recognised
from anygemm.planner.table import Table
from anygemm.runtime import forks
from anygemm.runtime.engine import Engine
from anygemm.runtime.recording import Recording
from anygemm.runtime.settings import without


@final
class Device:
    """A GPU, a software driver or a simulated profile. It opens when first used."""

    def __init__(self, adapter: Adapter, disabled: frozenset[str] = frozenset()) -> None:
        self._adapter, self._disabled = adapter, disabled
        self._caps = without(recognised(adapter.caps, "profile" not in disabled), disabled)
        self._opened: Engine | None = None
        self._opening = threading.Lock()
        self._tuned = Table()  # outlives an engine, since it may be on no disk
        forks.note_loaded(adapter.caps)

    @property
    def id(self) -> str:
        """What selects it in `device()`, such as "vulkan:0"."""
        return self._adapter.id

    @property
    def name(self) -> str:
        return self._caps.name

    @property
    def kind(self) -> str:
        """One of discrete, integrated, virtual, cpu and simulated."""
        return self._caps.kind

    def __repr__(self) -> str:
        return f"<Device {self.id} ({self.name})>"

    def __copy__(self) -> "Device":
        return self

    def __getstate__(self) -> NoReturn:
        raise UnpicklableError(
            "A Device, and a Tensor on one, cannot be pickled or deep-copied. Use the device's "
            "`id`, or the tensor's `numpy()`."
        )

    def record(self) -> Recording:
        """`with device.record() as step:` records the products in the block, for `step.run()`."""
        return Recording(self._engine())

    def synchronize(self) -> None:
        """Wait for all queued work."""
        self._engine().synchronize()

    def close(self) -> None:
        """Free everything on the device. Its tensors and weights end; new ones reopen it."""
        with self._opening:
            if self._opened:
                self._opened.close()
                self._opened = None

    def _engine(self) -> Engine:
        forks.refuse_child(self._caps)
        safe_point()
        with self._opening:
            if self._opened is None or self._opened.closed:
                with forks.opening(self._caps):
                    backend = self._adapter.open()
                self._opened = Engine(backend, self._caps, self._tuned)
            return self._opened

    def _adopt(self, found: Table) -> None:
        with self._opening:
            self._tuned, engine = self._tuned.updated(found), self._opened
        if engine:
            engine.adopt(found)
