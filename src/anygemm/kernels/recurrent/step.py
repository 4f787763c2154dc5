"""One token of each sequence, from the projections to the gated output, in one dispatch.

A workgroup holds a head's matrix in registers. Sᵀk and Sᵀq are both taken of the old matrix, so one
reduction serves both: o = decay · Sᵀq + (q · k) u, where u is what the token adds along k.
"""

from dataclasses import dataclass

from anygemm.kernels.base import Config
from anygemm.kernels.recurrent.operands import (
    Channels,
    Form,
    Ports,
    Row,
    column_sums,
    dot,
    norm_scale,
    spread,
    unit_scales,
)
from anygemm.lang import Builder, Program, Value, barrier, f32, f32x4, fma, typed, u32, vector, when


@dataclass(frozen=True)
class DeltaStep(Config):
    name = "delta_step"
    is_plain = True

    rows: int  # of the matrix, in one invocation; it holds four columns of them

    @property
    def registers(self) -> float:
        return 5 * self.rows + 64

    @property
    def accumulators(self) -> float:
        return 4 * self.rows


@dataclass(frozen=True)
class StepKernel:
    """The grid is (heads, rows of the table, 1). Without chunks, token i has row i."""

    name = DeltaStep.name
    form: Form
    config: DeltaStep
    among_chunks: bool

    @property
    def bands(self) -> int:
        return self.form.size // self.config.rows

    @property
    def invocations(self) -> int:
        return self.bands * self.form.quads

    @property
    def shared_bytes(self) -> int:
        return 16 * (2 * self.invocations + self.bands + 6 * self.form.quads)

    def program(self) -> Program:
        with Builder(self.name, self.invocations) as b:
            io = Ports(b, self.form, ["state", "y"])
            head, number, _ = b.workgroup
            run = Row(io, number + b.param("chunks") if self.among_chunks else number)
            token = run.first if self.among_chunks else number
            with when(run.count.ne(0)):
                self._step(io, run, token, head)
            if not self.among_chunks:
                with when(run.count.eq(0) & (b.invocation < self.form.quads)):
                    y, at = io.result(head * self.form.quads + b.invocation, token)
                    y[at] = 0.0
        return b.program

    def _step(self, io: Ports, run: Row, token: Value, head: Value) -> None:
        b, form, quads, bands = io.b, self.form, self.form.quads, self.bands
        qkv = b.shared("qkv", f32x4, 3 * quads)
        added, gains = (b.shared(name, f32x4, quads) for name in ("added", "gains"))
        partial = b.shared("partial", f32x4, 2 * self.invocations)
        dots, squares = b.shared("dots", f32x4, bands), b.shared("squares", f32, quads)
        band, column = divmod(b.invocation, quads)
        own = [band + i * bands for i in range(self.config.rows // 4)]  # quads of rows

        def places(state: Value) -> list[Value]:
            first = io.state_row(state, head, 0) // 4 + column
            return [first + (quad * 4 + i) * quads for quad in own for i in range(4)]

        def along(part: int) -> list[Value]:
            """q or k, read each time, since holding them would spill."""
            return [x for quad in own for x in qkv[quad + part * quads]]

        states = io["state"].view(f32x4)
        loaded = [states[at] for at in places(run.source)]
        decay, beta = io.rates(token, head)
        with when(band.eq(bands - 1)):
            gains[column] = io.gains(token, head, column)
        for item in spread(b, 3 * quads):
            channels = Channels(io, run, head, *divmod(item, quads))
            inputs = [*map(channels.remembered, range(form.past)), channels.given(token)]
            (qkv[item],) = channels.convolved(inputs)
            channels.remember(run.target, inputs[1:])
        barrier()

        with when(column.eq(0)):
            q, k = along(0), along(1)
            dots[band] = vector([dot(q, q), dot(k, k), *[dot(q, k)] * 2])
        matrix = [run.old(it) for it in loaded]
        for part in (0, 1):
            partial[b.invocation + part * self.invocations] = dot(along(part), matrix)
        barrier()

        with when(band.eq(0)):
            qq, kk, qk, _ = column_sums(dots, [typed(0, u32)], 1, bands)[0]
            q_scale, k_scale = unit_scales(form, qq, kk)
            at_q, at_k = column_sums(partial, [column, column + self.invocations], quads, bands)
            added[column] = u = (qkv[column + 2 * quads] - at_k * (decay * k_scale)) * (
                beta * k_scale
            )
            qkv[column] = o = fma(u, qk, at_q * decay) * q_scale
            squares[column] = dot(o, o)
        barrier()

        u = added[column]
        for at, row, x in zip(places(run.target), matrix, along(1), strict=True):
            states[at] = fma(u, x, row * decay)
        with when(band.eq(0)):
            y, at = io.result(head * quads + column, token)
            y[at] = qkv[column] * gains[column] * norm_scale(form, squares, 0)
