"""Runs of many tokens, a chunk at a time, on what `delta_prepare` found.

A matrix's columns are independent, so a workgroup keeps some columns of one head in registers for a
whole run. For each chunk it takes every Sᵀk and Sᵀq at once, mixes them, and adds the chunk to S.
All is in f32, and needs nothing optional.
"""

from dataclasses import dataclass

from anygemm.kernels.base import Config
from anygemm.kernels.recurrent.chunks import Records
from anygemm.kernels.recurrent.operands import (
    Channels,
    Form,
    Ports,
    Row,
    clamped,
    column_sums,
    dot,
    spread,
)
from anygemm.lang import (
    Builder,
    Program,
    Type,
    Value,
    Var,
    barrier,
    f32x4,
    fma,
    loop,
    select,
    when,
)


@dataclass(frozen=True)
class DeltaScan(Config):
    name = "delta_scan"
    is_plain = True

    chunk: int  # tokens
    columns: int  # of a workgroup
    rows: int  # of an invocation
    width: int  # its columns: 1, 2 or 4

    @property
    def accumulators(self) -> float:
        return self.rows * (self.width + self.chunk)


@dataclass(frozen=True)
class ScanKernel:
    """The grid is (blocks of columns, heads, rows of the table)."""

    name = DeltaScan.name
    form: Form
    config: DeltaScan

    @property
    def records(self) -> Records:
        return Records(self.form, self.config.chunk)

    @property
    def across(self) -> int:
        """The invocations that have the same rows."""
        return self.config.columns // self.config.width

    @property
    def invocations(self) -> int:
        return self.form.size // self.config.rows * self.across

    @property
    def shared_bytes(self) -> int:
        config = self.config
        return (
            8 * config.chunk * (self.form.size + self.invocations * config.width + config.columns)
        )

    def program(self) -> Program:
        chunk = self.config.chunk
        with Builder(self.name, self.invocations) as b:
            io = Ports(b, self.form, ["state", "y"])
            run = Row(io, b.workgroup[2])
            with when(run.count.ne(0)):
                scan = _Scan(self, io, run)
                with loop(0, 2) as part:
                    start = select(part.eq(0), 0, run.mark)
                    stop = select(part.eq(0), run.mark, run.count)
                    with loop(start, stop, chunk) as first:
                        scan.add_chunk(run.first + first, stop - first)
                    with when(start < stop):
                        scan.save(select(part.eq(0), run.marked, run.target), stop)
        return b.program


class _Scan:
    def __init__(self, kernel: ScanKernel, io: Ports, run: Row) -> None:
        b, form, config = io.b, kernel.form, kernel.config
        self._kernel, self._io, self._run, self._type = kernel, io, run, Type("f32", config.width)
        self._block, self._head, row = b.workgroup
        self._bands, items = form.size // config.rows, config.chunk * kernel.across
        band, self._column = divmod(b.invocation, kernel.across)
        self._own = [band + i * self._bands for i in range(config.rows // 4)]  # quads of rows
        self._keys = b.shared("keys", f32x4, 2 * config.chunk * form.quads)
        self._partial = b.shared("partial", self._type, 2 * items * self._bands)
        self._errors, self._added = (b.shared(it, self._type, items) for it in ("errors", "added"))
        self._member, key_head = divmod(self._head, io.key_heads)
        self._record = Var(kernel.records.start(io, kernel.records.first_of(run, row), key_head))
        states = io["state"].view(self._type)
        self._matrix = [Var(run.old(states[at])) for at in self._places(run.source)]
        self._stage(self._fetch_keys())
        barrier()

    def add_chunk(self, token: Value, count: Value) -> None:
        kernel, io, b = self._kernel, self._io, self._io.b
        chunk, across, quads = kernel.config.chunk, kernel.across, kernel.form.quads
        items = 2 * chunk * across  # an invocation's columns of one Sᵀk or Sᵀq
        lines, values = zip(*map(self._fetch_line, clamped(b, items)), strict=True)
        self._record.value += io.key_heads * kernel.records.length
        next_keys = self._fetch_keys()

        matrix, keys = [it.value for it in self._matrix], []
        for t in range(2 * chunk):
            keys.append([x for quad in self._own for x in self._keys[quad + t * quads]])
            self._partial[b.invocation + t * kernel.invocations] = dot(keys[-1], matrix)
        barrier()

        self._stage(next_keys)
        sums = []
        for item, line, value in zip(clamped(b, items), lines, values, strict=True):
            first = item // across * kernel.invocations + item % across
            (summed,) = column_sums(self._partial, [first], across, self._bands)
            sums.append(fma(summed, line[chunk], select(item < items // 2, value, 0.0)))
        for item, error in zip(spread(b, items // 2), sums, strict=False):
            self._errors[item] = error
        barrier()

        for item, line, read in zip(spread(b, items), lines, sums, strict=True):
            nth, column = divmod(item, across)
            mixed = dot((self._errors[column + j * across] for j in range(chunk)), line[:chunk])
            with when(nth < chunk):
                self._added[item] = mixed
            with when((nth >= chunk) & (nth - chunk < count)):
                row = ((token + nth - chunk) * io.heads + self._head) * kernel.form.size
                io["y"].view(self._type)[self._in_row(row, column)] = read + mixed
        barrier()

        added = [self._added[self._column + t * across] for t in range(chunk)]
        for i, (held, row) in enumerate(zip(self._matrix, matrix, strict=True)):
            held.value = dot([row, *added], [lines[0][chunk + 1], *(k[i] for k in keys[:chunk])])

    def save(self, state: Value, tokens: Value) -> None:
        """As it is after so many tokens of the run."""
        io, quads = self._io, self._kernel.config.columns // 4
        for at, row in zip(self._places(state), self._matrix, strict=True):
            io["state"].view(self._type)[at] = row.value
        for item in spread(io.b, 3 * quads):
            part, quad = divmod(item, quads)
            channels = Channels(io, self._run, self._head, part, self._block * quads + quad)
            channels.remember(state, [channels.entered(tokens + i) for i in range(io.form.past)])

    def _in_row(self, row: Value, column: Value) -> Value:
        return row // self._type.width + self._block * self._kernel.across + column

    def _places(self, state: Value) -> list[Value]:
        first = self._in_row(self._io.state_row(state, self._head, 0), self._column)
        pitch = self._kernel.form.size // self._type.width
        return [first + (quad * 4 + i) * pitch for quad in self._own for i in range(4)]

    def _fetch_line(self, item: Value) -> tuple[list[Value], Value]:
        records, work, record = self._kernel.records, self._io["work"], self._record.value
        nth, column = divmod(item, self._kernel.across)
        first = (record + records.lines(self._member) + nth * records.line) // 4
        line = [x for i in range(records.line // 4) for x in work.view(f32x4)[first + i]]
        row = record + records.vectors(self._member + 2) + nth % records.chunk * records.form.size
        return line, work.view(self._type)[self._in_row(row, column)]

    def _fetch_keys(self) -> list[Value]:
        items = clamped(self._io.b, 2 * self._kernel.config.chunk * self._kernel.form.quads)
        return [self._io["work"].view(f32x4)[self._record.value // 4 + item] for item in items]

    def _stage(self, fetched: list[Value]) -> None:
        items = spread(self._io.b, 2 * self._kernel.config.chunk * self._kernel.form.quads)
        for item, quad in zip(items, fetched, strict=True):
            self._keys[item] = quad
