"""Noticing that an f16 activation overflowed, which leaves infinity or NaN in an output."""

import numpy as np

from anygemm.core.op import F32, Array
from anygemm.graph.builder import Builder
from anygemm.graph.executable import Executable
from anygemm.graph.memory import Workspace
from anygemm.runtime.engine import Engine

_LEAST_ON_DEVICE = 1 << 17  # elements; the host checks fewer in the time that a transfer takes
_ROWS = 4096  # the most sums that the host fetches
_SHRINK = np.array(2.0**-40, F32)  # so that no sum of finite numbers overflows


class OverflowCheck:
    """The device sums an executable's large outputs, since a sum is finite only if they all are."""

    def __init__(self, executable: Executable, outputs: list[str], engine: Engine) -> None:
        g, sums = Builder(Workspace(engine)), {}
        for name in filter(executable.holds, outputs):
            x = g.state(*executable.output(name))
            if x.dtype == F32 and x.size >= _LEAST_ON_DEVICE:
                rows = max(it for it in range(1, _ROWS + 1) if x.size % it == 0)
                shrunk = g.multiply(g.reshape(x, (rows, x.size // rows)), _SHRINK)
                sums[name] = g.reduced("sum", shrunk)
        self._summed = set(sums)
        self._sums = g.compile(sums) if sums else None

    def start(self) -> None:
        if self._sums:
            self._sums.start({})

    def passes(self, name: str, result: Array) -> bool:
        if self._sums and name in self._summed:
            result = self._sums.read(name)
        return bool(np.isfinite(result).all())
