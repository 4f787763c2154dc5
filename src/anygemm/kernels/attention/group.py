"""`attend_group`: `attend_step` on the matrix cores, for all query heads of a key head at once.

It serves several tokens, whose arithmetic would take longer than the wait for memory. A subgroup
takes 16 positions at a time, from memory straight into fragments. Heads are the rows of the scores,
which so lie in the lanes as the right operand of the transposed product with the values needs.
Each token of a short run prepares the keys and values of those before it too, so drafts are
checked with no `append`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from anygemm.core.caps import Caps, MatrixTile
from anygemm.kernels.attention.operands import Form, Ports, Token, packed, token_of
from anygemm.kernels.attention.prologue import NewLines, is_normed, turned
from anygemm.kernels.attention.softmax import (
    LOWEST,
    UNSEEN,
    Result,
    across,
    adjusted,
    if_exists,
    joined,
)
from anygemm.kernels.attention.staging import as_halves, query_factors
from anygemm.kernels.base import Config
from anygemm.kernels.matmul.parts.fragments import lies_by_fours, matrix_types
from anygemm.lang import (
    Builder,
    Index,
    Matrix,
    Program,
    Value,
    Var,
    barrier,
    exp2,
    f16x2,
    f32,
    f32x2,
    loop,
    maximum,
    minimum,
    muladd,
    select,
    subgroup_add,
    subgroup_shuffle,
    typed,
    u32x2,
    vector,
    when,
)

STRETCH = 16
"""The positions that a subgroup takes at once, and the most new tokens that it appends."""
_LANES = 32

Line = Callable[[str, int], list[Value]]
"""A lane's octets of its nth line of "k" or "v" in a stretch, as u32x4 of f16."""


@dataclass(frozen=True)
class AttendGroup(Config):
    name = "attend_group"
    precision = "f16"
    tile: MatrixTile
    subgroups: int = 8
    block: int = 4  # the query heads of a workgroup

    @property
    def subgroup_size(self) -> int:
        return _LANES

    @property
    def turn(self) -> int:
        return self.subgroups * STRETCH

    def refusal(self, caps: Caps) -> str | None:
        if caps.subgroup_size != _LANES or self.tile not in caps.tiles:
            return "the device has no such cooperative matrix"
        if not lies_by_fours(self.tile):
            return "this driver's matrices do not lie in the lanes by fours"
        if not 0 < self.subgroups <= min(caps.max_subgroups, caps.max_invocations // _LANES):
            return "the device allows no workgroup of that size"
        return None if 1 <= self.block <= self.tile.n else "the heads must fit a tile's columns"


@dataclass(frozen=True)
class GroupKernel:
    """The grid is (blocks of query heads × splits, tokens, batch). Heads are multiples of 64."""

    name = AttendGroup.name
    form: Form
    config: AttendGroup

    @property
    def operands(self) -> tuple[str, ...]:
        return self.form.step_operands

    @property
    def width(self) -> int:
        return self.form.head_blocks(self.config.block)

    @property
    def new_tokens(self) -> int:
        return STRETCH if self.form.tokens == "looked up" else 1

    @property
    def pitch(self) -> int:
        """Of a head's sums in shared memory."""
        return self.form.size + 4

    @property
    def shared_bytes(self) -> int:
        config, size = self.config, self.form.size
        sums = config.block * config.subgroups * (self.pitch + 2)
        return 4 * (sums + self.new_tokens * size) + 2 * config.block * (size + 32)

    @property
    def registers(self) -> int:
        """For sums and what is on its way; queries stay in shared memory."""
        return self.form.size * 3 // 4

    def program(self) -> Program:
        form, subgroups = self.form, self.config.subgroups
        with Builder(
            self.name,
            subgroups * _LANES,
            subgroup_size=_LANES,
            f16_subnormals=form.halves.subnormals,
        ) as b:
            io = Ports(b, form, ["y", "parts", "cache"] if form.appends else ["y", "parts"])
            token = token_of(io)
            with if_exists(token):
                _Workgroup(self, io, token).attend(b.param("splits") * self.config.turn)
        return b.program


class _Workgroup:
    def __init__(self, kernel: GroupKernel, io: Ports, token: Token) -> None:
        b, form, config = io.b, kernel.form, kernel.config
        self._io, self._b, self._form, self._config, self._pitch = io, b, form, config, kernel.pitch
        self._token, self._types = token, matrix_types(config.tile)
        self._split, number = divmod(b.workgroup[0], kernel.width)
        self._kv_head, block = divmod(number, kernel.width // form.kv_heads)
        self._first_member = block * config.block
        self._g, self._q = g, q = divmod(b.lane, 4)
        self._member = minimum(g, config.block - 1)
        octets = form.size // 8
        self._offsets = {"k": [g, g + 8], "v": [q * 2 + at for at in (0, 1, 8, 9)]}
        self._octets = {
            "k": [q + at for at in range(0, octets, 4)],
            "v": [g + at for at in range(0, octets, 8)],
        }
        self._held = {
            name: [
                [[Var(it) for it in token.run.blank()] for _ in own] for _ in self._offsets[name]
            ]
            for name, own in self._octets.items()
        }
        self._low, stop = token.run.seen(token.position)
        self._stop = token.run.start if form.appends else stop
        self._row_max, self._row_sum = Var(typed(LOWEST, f32)), Var(typed(0.0, f32))
        self._totals = [Var(Matrix.splat(self._types[2], 0.0)) for _ in range(form.size // 16)]
        self._query_pitch = form.size // 4 + 8
        self._queries = b.shared("queries", u32x2, config.block * self._query_pitch)
        self._new = NewLines(io, token, kernel.new_tokens) if form.appends else None
        self._nth = token.indices[-1] - token.run.first if kernel.new_tokens > 1 else None

    def attend(self, stride: Value) -> None:
        run, own = self._token.run, self._split * self._config.subgroups + self._b.subgroup
        begin = (self._low // STRETCH + own) * STRETCH
        page = run.pages(begin, STRETCH)
        for name in "kv":
            self._fetch(name, page, begin)
        self._share_new_tokens()
        barrier()
        self._add_new_tokens()
        with loop(begin, self._stop, stride) as first:
            page = run.pages(first + stride, STRETCH)
            weights = self._weights(self._cached, first, self._stop)
            self._fetch("k", page, first + stride)
            self._add_values(self._cached, *weights)
            self._fetch("v", page, first + stride)
        self._write()

    def _fetch(self, name: str, page: Sequence[Value], first: Value) -> None:
        """Positions past the last repeat it, being unwritten."""
        run = self._token.run
        with when(first < self._stop):
            for offset, held in zip(self._offsets[name], self._held[name], strict=True):
                line = run.line(page, first, minimum(offset, self._stop - 1 - first), self._kv_head)
                for octet, own in zip(self._octets[name], held, strict=True):
                    for var, it in zip(own, run.load(name, line, octet), strict=True):
                        var.value = it

    def _cached(self, name: str, nth: int) -> list[Value]:
        held = ([it.value for it in own] for own in self._held[name][nth])
        return [as_halves(self._io, self._token.run, own) for own in held]

    def _share_new_tokens(self) -> None:
        """Keys and values take a subgroup a token from the first, and queries from the last."""
        b, config, token = self._b, self._config, self._token
        quads = [b.lane + at for at in range(0, self._form.size // 4, _LANES)]
        if new := self._new:
            with loop(b.subgroup, 1 if self._nth is None else self._nth + 1, config.subgroups) as i:
                head, position = [token.run.first + i, self._kv_head], token.run.position(i)
                lines = {name: self._prepared(name, head, position, quads) for name in "kv"}
                for name, fours in lines.items():
                    for quad, four in zip(quads, fours, strict=True):
                        with when(quad < self._form.size // 4):
                            new.put(name, i, quad, four)
        with loop(config.subgroups - 1 - b.subgroup, config.block, config.subgroups) as member:
            head = [*token.indices, self._head(member)]
            fours = self._prepared("q", head, token.position, quads)
            for quad, four in zip(quads, fours, strict=True):
                scaled = [x * query_factors(self._form)[0] for x in four]
                with when(quad < self._form.size // 4):
                    self._queries[member * self._query_pitch + quad] = packed(self._form, scaled)

    def _prepared(
        self, name: str, head: Sequence[Value], position: Value, quads: Sequence[Value]
    ) -> list[list[Value]]:
        own = [turned(self._io, name, head, it * 4, position) for it in quads]
        squares = None
        if is_normed(self._form, name):
            squares = subgroup_add(reduce(add, (it.squares for it in own)))
        return [it.scaled(self._form, squares) for it in own]

    def _add_new_tokens(self) -> None:
        """The last subgroup attends to them, and those before cache this workgroup's own."""
        new, b, count, run = self._new, self._b, self._config.subgroups, self._token.run
        if not new:
            return
        last: Index = 0 if self._nth is None else self._nth

        def line(name: str, nth: int) -> list[Value]:
            own = 0 if self._nth is None else minimum(self._offsets[name][nth], last)
            return [new.octet(name, own, octet) for octet in self._octets[name]]

        with when(self._split.eq(0) & run.length.ne(0)):
            for job, name in enumerate("kv"):
                with (
                    when(b.subgroup.eq((-2 - job) % count) & self._first_member.eq(0)),
                    loop(b.lane, self._form.size // 8, _LANES) as octet,
                ):
                    new.cache(name, last, self._kv_head, octet)
            with when(b.subgroup.eq(count - 1)):
                self._add_values(line, *self._weights(line, run.start, self._token.position + 1))

    def _weights(self, line: Line, first: Value, stop: Value) -> tuple[Matrix, Value]:
        """Of a stretch's positions, and the factor that takes earlier sums to the new row max."""
        a_type, b_type, sum_type = self._types
        tiles, keys = [Matrix.splat(sum_type, 0.0)] * 2, [line("k", nth) for nth in range(2)]
        for i, octet in enumerate(self._octets["k"]):
            for half in range(2):
                four = _halves(self._queries[self._member * self._query_pitch + octet * 2 + half])
                query = Matrix.build(a_type, four * 2)
                for j, key in enumerate(keys):
                    own = _halves(key[i])[4 * half : 4 * half + 4]
                    tiles[j] = muladd(query, Matrix.build(b_type, own), tiles[j])
        head, scores = [*self._token.indices, self._head(self._member)], []
        for i, offset in enumerate(self._offsets["v"]):
            at, score = first + offset, tiles[i // 2][i % 2] * query_factors(self._form)[1]
            seen = (at < stop) & (at >= self._low) if self._form.window else at < stop
            score = adjusted(self._io, score, head, minimum(at, stop - 1))
            scores.append(select(seen, score, UNSEEN))
        before = self._row_max.value
        highest = across(maximum, reduce(maximum, scores), self._b.lane, 0, 1)
        self._row_max.value = row_max = maximum(before, highest)
        shrink, weights = exp2(before - row_max), [exp2(score - row_max) for score in scores]
        self._row_sum.value = sum(weights, self._row_sum.value * shrink)
        pairs = (vector(weights[at : at + 2]).to(f16x2) for at in (0, 2))
        return Matrix.build(b_type, [half for pair in pairs for half in pair]), shrink

    def _add_values(self, line: Line, weights: Matrix, shrink: Value) -> None:
        """A tile's two rows in a lane are a word of each value, and its columns are heads."""
        a_type, _, sum_type = self._types
        shrinks = [subgroup_shuffle(shrink, self._q * 8 + at) for at in (0, 4)]
        values = [[x for octet in line("v", nth) for x in _halves(octet)] for nth in range(4)]
        for i, total in enumerate(self._totals):
            was = total.value
            shrunk = Matrix.build(sum_type, [was[at] * shrinks[at % 2] for at in range(4)])
            tile = Matrix.build(a_type, [own[2 * i + row] for row in (0, 1) for own in values])
            total.value = muladd(tile, weights, shrunk)

    def _write(self) -> None:
        """The subgroups' sums meet in shared memory, where an octet's elements lie apart."""
        b, form, config, pitch = self._b, self._form, self._config, self._pitch
        totals = b.shared("totals", f32, config.block * config.subgroups * pitch)
        rows = b.shared("rows", f32x2, config.block * config.subgroups)
        octets, own = form.size // 8, b.subgroup * config.block
        for side in range(2):
            member = self._q * 2 + side
            with when(member < config.block):
                start = (own + member) * pitch + self._g
                for i, total in enumerate(self._totals):
                    for row in range(2):
                        at = (i % 4 * 2 + row) * octets + i // 4 * 8
                        totals[start + at] = total.value[2 * row + side]
        row_sum = across(add, self._row_sum.value, b.lane, 0, 1)
        with when(self._q.eq(0) & (self._g < config.block)):
            rows[own + self._g] = vector([self._row_max.value, row_sum])
        barrier()
        members = minimum(form.group - self._first_member, config.block)
        with loop(b.invocation, members * form.size, b.program.invocations) as number:
            member, place = divmod(number, form.size)
            column, parts = place % octets * 8 + place // octets, []
            for line in (member + i * config.block for i in range(config.subgroups)):
                row_max, row_sum = rows[line]
                parts.append(([totals[line * pitch + place]], row_max, row_sum))
            whole, *statistics = joined(parts)
            head = [*self._token.indices, self._head(member)]
            result = Result(self._io, head, self._token.seat, self._split, *statistics)
            result.write(column, whole)
            result.finish(column.eq(0))

    def _head(self, member: Value) -> Value:
        group = self._form.group
        return self._kv_head * group + minimum(self._first_member + member, group - 1)


def _halves(words: Value) -> list[Value]:
    return [half for word in words for half in word.bitcast(f16x2)]
