"""The passes before and after `delta_scan`, which take all chunks at once.

A run is cut into chunks of C tokens, and at its mark. Within a chunk that starts from S, let γₜ be
the product of the decays up to t, and rₜ = vₜ − γₜ Sᵀkₜ. What each token adds to the matrix, and
what it reads of the chunk's tokens, are then linear in the r, and `delta_prepare` finds those
2C × C *mixes* by forward substitution. They depend on k, q, β and the decays, and not on S.
"""

from dataclasses import dataclass
from typing import NamedTuple

from anygemm.kernels.recurrent.operands import (
    Channels,
    Form,
    Ports,
    Row,
    dot,
    norm_scale,
    spread,
    total,
    unit_scales,
)
from anygemm.lang import (
    Builder,
    Index,
    Memory,
    Program,
    Value,
    Var,
    barrier,
    f32,
    f32x4,
    fma,
    loop,
    minimum,
    select,
    typed,
    u32,
    vector,
    when,
)

_INVOCATIONS = 128


class Records(NamedTuple):
    """The operand "work", in floats: a record for each chunk and key head.

    It has the chunk's k and q, unscaled, and for each head of the group its v and 2C lines, first
    for k and then for q. A line is C mixes, a factor for Sᵀk or Sᵀq, and the whole chunk's decay.
    """

    form: Form
    chunk: int

    @property
    def line(self) -> int:
        return self.chunk + 4

    @property
    def length(self) -> int:
        form = self.form
        return self.chunk * ((2 + form.group) * form.size + 2 * form.group * self.line)

    def most(self, tokens: int, rows: int) -> int:
        """Of chunks, with gaps; the last is there to be prefetched."""
        return tokens // self.chunk + 2 * rows + 1

    def first_of(self, run: Row, row: Value) -> Value:
        """The number of a run's first chunk. Its end and its mark may each leave one short."""
        return run.first // self.chunk + row * 2

    def start(self, io: Ports, number: Value, key_head: Value) -> Value:
        return (number * io.key_heads + key_head) * self.length

    def vectors(self, nth: Index) -> Index:
        """0 is k, 1 is q, and then comes each head's v."""
        return nth * (self.chunk * self.form.size)

    def lines(self, member: Value) -> Value:
        return member * (2 * self.chunk * self.line) + self.vectors(2 + self.form.group)


@dataclass(frozen=True)
class Prepare:
    """The convolution, and each chunk's mixes. The grid is (key heads, chunks, 1)."""

    name = "delta_prepare"
    records: Records

    @property
    def shared_bytes(self) -> int:
        form, chunk = self.records
        return chunk * (32 * (form.quads + 1) + 16 * chunk + 8 * form.group)

    def program(self) -> Program:
        records, chunk = self.records, self.records.chunk
        with Builder(self.name, _INVOCATIONS) as b:
            io, (key_head, number, _) = Ports(b, records.form, ["work"]), b.workgroup
            found = Var(typed(0, u32))
            with loop(1, b.param("chunks")) as row:
                other = Row(io, row)
                begun = other.count.ne(0) & (records.first_of(other, row) <= number)
                found.value = select(begun, row, found.value)
            run = Row(io, found.value)
            first = records.first_of(run, found.value)
            nth, marked = number - first, (run.mark + (chunk - 1)) // chunk
            start = select(nth < marked, nth * chunk, run.mark + (nth - marked) * chunk)
            stop = select(nth < marked, run.mark, run.count)
            with when((first <= number) & (start < stop)):
                record = records.start(io, number, key_head)
                self._prepare(io, run, key_head, record, start, stop)
        return b.program

    def _prepare(
        self, io: Ports, run: Row, key_head: Value, record: Value, start: Value, stop: Value
    ) -> None:
        b, (form, chunk), quads = io.b, self.records, io.form.quads
        pitch = quads + 1  # so that rows start in different banks
        keys, grams = b.shared("keys", f32x4, 2 * chunk * pitch), b.shared("grams", f32x4, chunk**2)
        decays, betas = (b.shared(name, f32, form.group * chunk) for name in ("decays", "betas"))
        for item in spread(b, form.group * chunk):  # tokens past the end change nothing
            member, nth = divmod(item, chunk)
            token = run.first + minimum(start + nth, stop - 1)
            decay, beta = io.rates(token, key_head + member * io.key_heads)
            decays[item] = select(start + nth < stop, decay, 1.0)
            betas[item] = select(start + nth < stop, beta, 0.0)
        for item in spread(b, (2 + form.group) * quads):
            which, quad = divmod(item, quads)
            head = key_head + select(which < 2, 0, which - 2) * io.key_heads
            channels = Channels(io, run, head, select(which < 2, 1 - which, 2), quad)
            inputs = [channels.entered(start + i) for i in range(form.past)]
            inputs += [
                channels.given(run.first + minimum(start + i, stop - 1)) for i in range(chunk)
            ]
            results, at = channels.convolved(inputs), (record + self.records.vectors(which)) // 4
            for t, x in enumerate(results):
                io["work"].view(f32x4)[at + quad + t * quads] = x
            with when(which < 2):
                for t, x in enumerate(results):
                    keys[(which * chunk + t) * pitch + quad] = x
        barrier()

        for item in spread(b, chunk**2):
            later, earlier = (it * pitch for it in divmod(item, chunk))
            sums = [Var(typed(0.0, f32x4)) for _ in range(3)]
            with loop(0, quads, 2) as pair:
                for quad in (pair, pair + 1):
                    k, q, other = (
                        keys[it + quad] for it in (later, later + chunk * pitch, earlier)
                    )
                    for so_far, (x, y) in zip(sums, [(k, other), (q, other), (q, q)], strict=True):
                        so_far.value = fma(x, y, so_far.value)
            kk, qk, qq = (total(it.value) for it in sums)
            grams[item] = vector([kk, qk, qq, qq])
        barrier()

        for item in spread(b, form.group * chunk):
            member, column = divmod(item, chunk)
            rates = [(decays[member * chunk + t], betas[member * chunk + t]) for t in range(chunk)]
            self._mix(io["work"], record + self.records.lines(member), grams, rates, column)

    def _mix(
        self, work: Memory, lines: Value, grams: Memory, rates: list[tuple[Value, Value]], j: Value
    ) -> None:
        """Column j of the mixes: what rⱼ gives each token. Decays are only ever multiplied."""
        (form, chunk), line = self.records, self.records.line
        added: list[Value] = []  # by each token, along its unscaled k, were there no decay
        before = since = typed(1.0, f32)
        for t, (decay, beta) in enumerate(rates):
            before, since = before * select(j >= t, decay, 1.0), since * select(j < t, decay, 1.0)
            kk, qk, qq, _ = zip(*(grams[t * chunk + i] for i in range(t + 1)), strict=True)
            q_scale, k_scale = unit_scales(form, qq[t], kk[t])
            own = select(j.eq(t), typed(1.0, f32), 0.0)
            added.append((own - dot(kk[:t], added) * k_scale if t else own) * (beta * k_scale))
            work[lines + (chunk + t) * line + j] = dot(qk, added) * (q_scale * since)
        for t, mix in enumerate(added):
            work[lines + t * line + j] = mix * since
        kk_own, _, qq_own, _ = grams[j * (chunk + 1)]
        q_scale, k_scale = unit_scales(form, qq_own, kk_own)
        for nth, factor in ((j, -k_scale), (j + chunk, q_scale)):
            ending = vector([factor * before, *[before * since] * 3])
            work.view(f32x4)[(lines + nth * line + chunk) // 4] = ending


@dataclass(frozen=True)
class Finish:
    """The norm and the gate, in place; zeros for other tokens. The grid is (blocks, tokens, 1)."""

    name = "delta_finish"
    form: Form

    @property
    def block(self) -> int:
        """The heads of a workgroup."""
        return _INVOCATIONS // self.form.quads

    def program(self) -> Program:
        form, quads = self.form, self.form.quads
        with Builder(self.name, self.block * quads) as b:
            io, (block, token, _) = Ports(b, form, ["y"]), b.workgroup
            squares, (own, quad) = (
                b.shared("squares", f32, self.block * quads),
                divmod(b.invocation, quads),
            )
            head = block * self.block + own
            y, at = io.result(head * quads + quad, token)
            o, gains = Var(typed(0.0, f32x4)), Var(typed(0.0, f32x4))
            with when((head < io.heads) & io.listed(b.param("rows_end") + token).ne(0)):
                o.value, gains.value = y[at], io.gains(token, head, quad)
            squares[b.invocation] = dot(o.value, o.value)
            barrier()
            with when(head < io.heads):
                y[at] = o.value * gains.value * norm_scale(form, squares, own * quads)
        return b.program
