"""What open recordings have gathered, and which of their results have no values yet."""

import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import ref

from anygemm.backends.base import Launch
from anygemm.core.errors import ArgumentError
from anygemm.core.op import Op
from anygemm.runtime.pool import Allocation


@dataclass
class Capture:
    """What a recording has gathered."""

    most_work: int  # in one batch
    batches: list[list[Launch]] = field(default_factory=list)  # one submission each
    memory: set[Allocation] = field(default_factory=set)  # kept out of the pool
    results: set[ref[Allocation]] = field(default_factory=set)  # unwritten until it runs
    needs: set[ref[Allocation]] = field(default_factory=set)  # results of other recordings
    batch_work: int = 0

    def add(self, launches: Sequence[Launch], memory: Iterable[Allocation], work: int) -> None:
        if not self.batches or self.batch_work + work > self.most_work:
            self.batches.append([])
            self.batch_work = 0
        self.batches[-1] += launches
        self.batch_work += work
        self.memory.update(memory)


def caller() -> tuple[int, object]:
    """This thread, and its running asyncio task if it has one."""
    asyncio = sys.modules.get("asyncio")  # slow to import
    try:
        return threading.get_ident(), asyncio and asyncio.current_task()
    except (RuntimeError, AttributeError):  # no loop runs, or another thread is still importing
        return threading.get_ident(), None


class Captures(dict[tuple[int, object], Capture]):
    """By the `caller` that is recording."""

    def __init__(self) -> None:
        self.unwritten: set[ref[Allocation]] = set()  # results of recordings that have not run

    def own(self) -> Capture | None:
        """A recording that began outside any task takes in all of its thread."""
        thread, task = caller()
        return self.get((thread, task)) or self.get((thread, None))

    def note_new(self, memory: Allocation) -> None:
        if capture := self.own():
            self.unwritten.add(result := ref(memory, self.unwritten.discard))
            capture.results.add(result)

    def refuse_unwritten(self, read: set[ref[Allocation]]) -> None:
        if not self.unwritten.isdisjoint(read):
            raise ArgumentError(
                "A Tensor that was made inside `record()` has no values yet. Call the recording's "
                "`run()` before using it."
            )

    def follow(self, op: Op, operands: Mapping[str, Allocation]) -> None:
        if touched := {
            name: it for name in operands if (it := ref(operands[name])) in self.unwritten
        }:
            outputs = op.outputs
            read = {it for name, it in touched.items() if name not in outputs}
            written = {it for name, it in touched.items() if name in outputs}
            if capture := self.own():
                capture.needs |= read - capture.results
                capture.results |= written
            else:
                self.refuse_unwritten(read)
                self.unwritten -= written
