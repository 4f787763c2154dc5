"""An open Vulkan device for tests to work on."""

import numpy as np

from anygemm.backends.base import Binding
from anygemm.backends.vulkan import adapters
from anygemm.lang import Builder, u32

WORDS = 64
BYTES = 4 * WORDS
MIB = 1 << 20
SUCCESS, ERROR_UNKNOWN = 0, -13


def addressed_adapter():
    """The first device, passing buffers by address as NVIDIA's do."""
    adapter = adapters()[0]
    adapter.open.args[0].has_addresses = True
    return adapter


def affine_program():
    with Builder("affine", WORDS) as b:
        source, target = b.buffer("source", u32), b.buffer("target", u32, writable=True)
        target[b.invocation] = source[b.invocation] * 3 + b.param("step")
    return b.program


class Bench:
    """An open device, one small program, and ways to watch or break the driver's commands."""

    def __init__(self):
        self.backend = adapters()[0].open()
        self.backend._queue._polling_seconds = 0  # so that waits reach the driver on a GPU too
        self.calls = self.backend._device.calls
        self.affine = self.backend.compile(affine_program())

    def filled(self, word, nbytes=BYTES):
        buffer = self.backend.allocate(nbytes)
        self.backend.write(buffer, 0, np.full(WORDS, word, np.uint32).view(np.uint8))
        return buffer

    def launch(self, source, target, step=1):
        bindings = [Binding(source, 0, BYTES), Binding(target, 0, BYTES)]
        return self.backend.bind(self.affine, bindings, [step], (1, 1, 1))

    def word(self, buffer):
        words = np.empty(WORDS, np.uint32)
        self.backend.read(buffer, 0, words.view(np.uint8))
        (only,) = set(words.tolist())
        return only

    def watch(self, name, instead=lambda *args: None):
        """The calls made from now on. Where `instead` gives a result, the driver is not called."""
        command, seen = getattr(self.calls, name), []

        def watched(*args):
            seen.append(args)
            result = instead(*args)
            return command(*args) if result is None else result

        setattr(self.calls, name, watched)
        return seen
