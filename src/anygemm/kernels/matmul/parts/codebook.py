"""Looking entries up in a format's codebook, which lies at the end of the slab."""

from anygemm.formats.codebooks import Codebook
from anygemm.lang import Builder, Memory, Value, barrier, loop, minimum, u32x4, vector, when

_MOST_LOADS_IN_FLIGHT = 4


class CodebookReader:
    """If `shared`, through a copy in shared memory, which serves scattered reads much faster."""

    def __init__(self, b: Builder, slab: Memory, codebook: Codebook | None, shared: bool) -> None:
        self._b, self._slab, self._codebook, self._shared = b, slab, codebook, shared
        self._copy: Memory | None = None

    def entry(self, index: Value) -> Value:
        assert self._codebook, "the format declares no codebook"
        if self._shared:
            assert self._copy, "`share` must come first"
            return self._copy[index]
        first = self._b.param("w_codebook") * (4 // self._codebook.entry.width)
        return self._slab.view(self._codebook.entry)[first + index]

    def share(self) -> None:
        """Make the copy, if one is due. The whole workgroup must get here together."""
        if not self._codebook or not self._shared or self._copy:
            return
        b, width, chunks = self._b, self._codebook.entry.width, self._codebook.nbytes // 16
        self._copy = b.shared("codebook", self._codebook.entry, self._codebook.length)
        threads, source = b.program.invocations, self._slab.view(u32x4)
        loads = min(-(-chunks // threads), _MOST_LOADS_IN_FLIGHT)
        with loop(b.invocation, chunks, loads * threads) as first:
            own = [first + i * threads for i in range(loads)]
            held = [list(source[b.param("w_codebook") + minimum(at, chunks - 1)]) for at in own]
            for at, words in zip(own, held, strict=True):
                with when(at < chunks):
                    for i in range(0, 4, width):
                        self._copy[at * (4 // width) + i // width] = vector(words[i : i + width])
        barrier()
