"""`embedding`: decodes the rows of a slab that some ids name. It needs nothing of the device.

A workgroup serves one id, and its lanes take a K tile's runs side by side. Every slab sees every
id and writes only its own rows; the first also fills with NaN the rows of ids that no slab has.
"""

from dataclasses import dataclass

from anygemm.kernels.matmul.parts.output import Output, OutputWriter
from anygemm.kernels.matmul.parts.weights import KRange, WeightReader, WeightStream
from anygemm.lang import Builder, Program, Value, f32, loop, minimum, opaque, u32, when
from anygemm.layouts import Packing

_NAN_BITS = 0x7FC00000


class _RowWriter(OutputWriter):
    """Writes rows of K results, since the parameter `n` counts the slab's rows."""

    def __init__(self, b: Builder, spec: Output) -> None:
        super().__init__(b, spec)
        self._rows = b.param("k")


@dataclass(frozen=True)
class EmbeddingKernel:
    """The grid is (ids, K tiles, 1), since each K tile of a table on the host waits for the bus."""

    name = "embedding"
    lanes = 64
    packing: Packing
    y: Output
    f16_subnormals: bool

    def program(self) -> Program:
        with Builder(self.name, self.lanes, f16_subnormals=self.f16_subnormals) as b:
            w, y = WeightReader(b, self.packing), _RowWriter(b, self.y)
            (token, k_tile, _), first_row = b.workgroup, b.param("first_row")
            # As u32, a negative id lies past every row, and so does `row` before this slab.
            wanted = b.buffer("ids", u32)[b.param("ids_offset") + token * b.param("ids_row_stride")]
            row = wanted - first_row
            # Outside the branch, since a reader may set itself up with the whole workgroup.
            k_tiles = KRange(k_tile, minimum(k_tile + 1, b.param("k_tiles")))
            stream = WeightStream(w, [row], self.lanes, b.invocation, k_tiles)
            with when(row < w.rows):
                _copy_row(stream, y, token)
            with when((first_row | k_tile).eq(0) & (wanted >= b.param("table_rows"))):
                nan = opaque(_NAN_BITS).bitcast(f32)  # WGSL refuses it as a constant
                with loop(b.invocation, b.param("k"), self.lanes) as column:
                    y.write(token, column, nan)
        return b.program


def _copy_row(stream: WeightStream, y: _RowWriter, token: Value) -> None:
    format = stream.reader.format
    with stream.each_k_tile() as k_tile:
        k_tile.fetch_all()
        first = k_tile.place.first_k(format)
        for octet, start in enumerate(format.octets):
            for half, quad in enumerate(k_tile.decoders[0].quads(octet)):
                y.write_four(token, first + (start + 4 * half), quad.floats())
