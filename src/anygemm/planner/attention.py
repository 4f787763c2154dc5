"""Choosing attention's kernel, and cutting its work to a device's limits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.op import F16, I32, TensorSpec
from anygemm.core.ops.attention import PAGE, Attention, Contiguous, Paged, Window
from anygemm.core.ops.elementwise import Elementwise
from anygemm.core.plan import Dispatch, Extent
from anygemm.core.terms import Read
from anygemm.core.views import View
from anygemm.kernels.attention.operands import GATHERED, Form, Tokens
from anygemm.kernels.attention.plain import TURN, Attend, AttendKernel
from anygemm.kernels.attention.prologue import Append
from anygemm.kernels.attention.prompt import AttendPrompt, PromptKernel
from anygemm.kernels.attention.softmax import Join, part_length
from anygemm.kernels.attention.step import AttendStep, StepKernel
from anygemm.kernels.elementwise.access import Access, Halves
from anygemm.planner.cutting import MOST_SCRATCH_BYTES, binding_room, window
from anygemm.planner.devices import builds_fragments, processors, submission_work
from anygemm.planner.elementwise import ELEMENT_TYPES, plan_elementwise
from anygemm.planner.family import Bucket, Choice, Family, Listed

Kernel = Append | AttendKernel | StepKernel | PromptKernel | Join

_MOST_SPLITS = 32
_DEEPEST_UNSPLIT = 512  # up to here, a join costs more than splitting saves
_MOST_REREAD = 4096  # positions in a step; past these, heads of a group share their loads
_MOST_PROMPT_SIZE = 256  # of a head; a larger one's sums pass any device's registers
_KERNELS: dict[str, Any] = {it.name: it for it in (AttendKernel, StepKernel, PromptKernel)}
_USUALLY_SMALLEST = (
    "sinks", "q_norm", "k_norm", "page_table", "q", "gate", "v", "k", "mask", "rope",
)  # fmt: skip
_USES = {
    AttendPrompt.name: "takes runs of many tokens on the matrix cores",
    AttendStep.name: "takes one token at a time, and all of a decoding step in one dispatch",
    Attend.name: "takes one token at a time, and needs nothing optional",
}


class Attentions(Family[Attention]):
    def __init__(self) -> None:
        self.kernels = {it.name: it for it in (AttendStep, AttendPrompt, Attend)}

    def ranking(self, op: Attention, caps: Caps) -> dict[str, str]:
        tokens = _chunk_tokens(op)  # on an H200, 8 won there at a depth of 2,000, and 4 lost at 100
        on_cores = builds_fragments(caps) and (tokens >= 16 or (tokens >= 8 and op.depth > 1024))
        return (
            _USES if on_cores else {it: _USES[it] for it in (AttendStep.name, Attend.name, *_USES)}
        )

    def kernel_refusal(self, name: str, op: Attention, caps: Caps) -> str | None:
        if name == AttendStep.name:
            if not _step_lanes(caps):
                return "the device cannot promise a size of subgroup"
            if op.size != op.value_size or op.size % 8:
                return "it takes keys and values of one size, a multiple of 8"
        if name == AttendPrompt.name:
            if not caps.tiles:
                return "the device has no cooperative matrices"
            if not _chunk_tokens(op):
                return "every token is of its own sequence"
            if not op.allows_f16:
                return "it rounds to f16, which the op's precision forbids"
            if op.size != op.value_size or op.size > _MOST_PROMPT_SIZE:
                return f"it takes keys and values of one size, up to {_MOST_PROMPT_SIZE}"
        return None

    def config_refusal(self, config: Any, op: Attention, caps: Caps) -> str | None:
        if why := super().config_refusal(config, op, caps):
            return why
        if isinstance(config, AttendPrompt) and op.size % config.tile.k:
            return "tiles do not fill a head"
        needed = _KERNELS[config.name](_form(op, caps), config).shared_bytes
        return (
            f"it needs {needed:,} bytes of shared memory"
            if needed > caps.max_shared_bytes
            else None
        )

    def candidates(self, name: str, op: Attention, caps: Caps) -> Iterable[Choice]:
        if name == Attend.name:
            return [_plain_choice(op, op.batch * op.tokens, caps)]
        return (_step_choices if name == AttendStep.name else _prompt_choices)(op, caps)

    def schedule(self, op: Attention, caps: Caps, choice: Choice) -> Listed:
        config, form, work = choice.kernel, _form(op, caps), _Schedule(op, caps)
        if form.paged and op.k:
            if isinstance(config, AttendStep) and form.tokens == "own":
                form = replace(form, appends=True)
            else:
                work.add(Append(form), op.tokens)
        work.attend(form, choice, op.tokens)
        if isinstance(config, AttendPrompt) and (singles := op.tokens - _chunk_tokens(op)):
            work.attend(replace(form, tokens="singles"), _plain_choice(op, singles, caps), singles)
        return Listed(tuple(work.dispatches), choice.splits, work.scratch_bytes)

    def bucket(self, op: Attention) -> Bucket:
        """`m` counts the tokens, `n` the heads and `k` the positions."""
        kv = "contiguous"
        if isinstance(op.kv, Paged):
            kv = "paged chunks" if op.kv.shape.chunks else "paged step"
        return Bucket(
            "attention",
            f"{kv}, {op.kv_heads} {op.key_format} heads of {op.size}",
            "f16" if op.allows_f16 else "f32",
            f"{ELEMENT_TYPES[op.q.dtype]}, {type(op.mask).__name__ if op.mask else 'no mask'}",
            ELEMENT_TYPES[op.y.dtype],
            _power_above(op.batch),
            _power_above(op.tokens),
            op.heads,
            _power_above(op.depth),
        )


def _power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _splits(most: int) -> int:
    return 1 << max(1, min(most, _MOST_SPLITS)).bit_length() - 1


def _chunk_tokens(op: Attention) -> int:
    return op.tokens - (op.kv.shape.singles if isinstance(op.kv, Paged) else 0)


def _block(op: Attention, rows: int, caps: Caps) -> int:
    """Heads that share a workgroup share their loads, which pays once there are enough of those."""
    block = min(op.heads // op.kv_heads, 4, 512 // max(op.size, op.value_size))
    while block > 1 and rows * op.heads // block < processors(caps):
        block //= 2
    return block


def _plain_choice(op: Attention, tokens: int, caps: Caps) -> Choice:
    turns = -(-op.depth // TURN)
    splits = _splits(min(2 * turns - 1, 4 * processors(caps) // (tokens * op.kv_heads)))
    return Choice(Attend(_block(op, tokens * splits, caps)), splits)


def _step_lanes(caps: Caps) -> int | None:
    """Where no size can be pinned, the least that the vendor's GPUs have."""
    if caps.subgroup_size is None or caps.subgroup_size in caps.pinnable_sizes:
        return caps.subgroup_size
    return {"nvidia": 32, "amd": 32, "apple": 32, "intel": 8}.get(caps.vendor)


def _step_choices(op: Attention, caps: Caps) -> Iterator[Choice]:
    """One wave of workgroups. The thresholds are from an H200, for 32 heads on 8 of size 128."""
    lanes, octets, count = _step_lanes(caps) or 0, _power_above(op.size // 8), processors(caps)
    rows, is_deep = op.batch * op.tokens * op.heads, op.depth > _DEEPEST_UNSPLIT
    block = 4 if is_deep and op.tokens * op.depth > _MOST_REREAD else 2 if rows > 2 * count else 1
    team = min(max(octets // 2, 1) if block > 1 or op.depth > 256 else octets, lanes)
    own = octets // team  # in a lane
    block = min(block, op.heads // op.kv_heads, max(8 // own, 1))
    unroll = max(min((8 if block == 1 else 4) // own, PAGE * team // lanes), 1)
    room = (16 if block <= 2 else 8) * count * block // rows  # subgroups, as registers allow
    splits = _splits(min(op.depth // 128, room // 8)) if is_deep else 1
    most = 8 if is_deep or op.depth <= 128 else 16
    for subgroups in (16, 8, 4, 2, 1):
        if subgroups <= max(min(most, room), 4):
            yield Choice(AttendStep(lanes, subgroups, block, team, unroll), splits)


def _prompt_choices(op: Attention, caps: Caps) -> Iterator[Choice]:
    assert caps.subgroup_size
    for tile in sorted(caps.tiles, key=lambda it: it.m == it.n == it.k, reverse=True):
        for subgroups, turn in ((8, 64), (4, 32), (2, 16)):
            config = AttendPrompt(tile, caps.subgroup_size, subgroups, turn)
            workgroups = -(-_chunk_tokens(op) * op.heads * op.batch // (tile.m * subgroups))
            splits = _splits(min(op.depth // 128, processors(caps) // workgroups))
            yield Choice(config, splits if op.depth > _DEEPEST_UNSPLIT else 1)


def _is_aligned(spec: TensorSpec, count: int) -> bool:
    view = spec.view
    numbers = view.shape[-1], view.offset, *view.strides[:-1]
    return view.strides[-1] == 1 and not any(number % count for number in numbers)


def _storage(op: Attention) -> Literal["f16", "q8_0", "any"]:
    if isinstance(op.kv, Paged):
        return op.kv.format
    given = (op.inputs[name] for name in "kv")
    return "f16" if all(it.dtype == F16 and _is_aligned(it, 8) for it in given) else "any"


def _form(op: Attention, caps: Caps) -> Form:
    def access(name: str, spec: TensorSpec) -> Access:
        wide = name not in ("mask", "page_table") and _is_aligned(spec, 4)
        return Access(ELEMENT_TYPES[spec.dtype], "wide" if wide else "strided")

    specs = op.inputs | op.outputs
    steady = [it for it in specs if it == "sinks" or (isinstance(op.kv, Paged) and it != "mask")]
    tokens: Tokens = "batched"
    if isinstance(op.kv, Paged):
        tokens = "looked up" if op.kv.shape.chunks else "own"
    return Form(
        op.heads,
        op.kv_heads,
        op.size,
        op.value_size,
        tuple((name, access(name, spec)) for name, spec in specs.items()),
        tokens,
        _storage(op),
        op.band is not None,
        op.band.size if isinstance(op.band, Window) else None,
        op.factor,
        op.softcap,
        op.norm.epsilon if op.norm else None,
        bool(op.norm and op.norm.values),
        op.temperature,
        op.rope.span if op.rope else 0,
        bool(op.rope and op.rope.adjacent),
        Halves(caps.f16, caps.f16_subnormals),
        caps.pinnable_sizes,
        tuple((f"{name}_step", specs[name].view.strides[-1]) for name in steady),
    )


class _Schedule:
    """Scratch holds the parts of a split softmax, and then the operands that were gathered."""

    def __init__(self, op: Attention, caps: Caps) -> None:
        self.dispatches: list[Dispatch] = []
        self.scratch_bytes = self._parts_bytes = 0
        self._op, self._caps, self._specs = op, caps, op.inputs | op.outputs
        self._alignment, self._params = max(caps.binding_alignment, 16), {"tokens": op.tokens}
        if isinstance(op.kv, Contiguous):
            self._params |= {"start": op.kv.start, "length": op.length}
        else:
            shape = op.kv.shape
            self._params |= {"chunks": shape.chunks, "row_length": shape.row_length}
            self._params["rows_end"] = shape.rows_end

    def attend(self, form: Form, choice: Choice, tokens: int) -> None:
        op, caps, (config, splits) = self._op, self._caps, choice
        if splits > 1:
            self._parts_bytes = 4 * op.batch * tokens * op.heads * splits * part_length(form)
            if self._parts_bytes > min(binding_room(caps), MOST_SCRATCH_BYTES):
                raise SizeError(f"Attention in {splits} splits takes too much memory.")
            self.scratch_bytes = max(self.scratch_bytes, self._parts_bytes)
        self.add(_KERNELS[config.name](replace(form, split=splits > 1), config), tokens, splits)
        if splits > 1:
            wide = op.batch * tokens * op.heads > 8 * processors(caps) and op.value_size % 4 == 0
            self.add(Join(form, splits, 4 if wide else 1), tokens)

    def add(self, kernel: Kernel, tokens: int, splits: int = 1) -> None:
        op, names, runs, rows = self._op, kernel.operands, self._op.batch, tokens
        excess = len(names) - self._caps.max_bindings
        if excess > 0:
            gathered = tuple(name for name in _USUALLY_SMALLEST if name in names)[: excess + 1]
            kernel = replace(kernel, form=replace(kernel.form, gathered=gathered))
        if isinstance(kernel, PromptKernel):
            runs = op.kv.shape.chunks if isinstance(op.kv, Paged) else runs
            rows = kernel.workgroups(tokens)
        for own_runs, own_rows, windows in self._pieces(kernel, range(runs), range(rows)):
            params = {**self._params, "splits": splits, "first_run": own_runs.start}
            params |= {"first_token": own_rows.start, "last_workgroup": own_rows[-1]}
            grid = kernel.width * splits, len(own_rows), len(own_runs)
            buffers = self._bound(kernel.form.gathered, windows, params)
            self.dispatches.append(Dispatch(kernel, buffers, params, grid))

    def _pieces(
        self, kernel: Kernel, runs: range, rows: range
    ) -> Iterator[tuple[range, range, dict[str, Extent]]]:
        """Parts of the grid that keep within the limits, and what they bind of each operand."""
        op, caps, tokens = self._op, self._caps, rows
        if isinstance(kernel, PromptKernel):
            tokens = kernel.tokens_of(rows)
            tokens = range(tokens.start, min(tokens.stop, op.tokens))
        names = [name for name in kernel.operands if name != "parts"]
        windows = {name: self._window(name, runs, tokens) for name in names}
        gathered = sum(windows[name].size for name in kernel.form.gathered)
        widest = max(gathered, *(it.size for it in windows.values()))
        share = min(len(runs) * len(tokens) * op.work // (op.batch * op.tokens), op.work)
        is_long = share > submission_work(caps) and not isinstance(kernel, Append | Join)
        is_wide, is_last = widest > caps.max_binding_bytes, len(runs) == len(rows) == 1
        if is_wide and (is_last or kernel.form.paged):
            raise SizeError(
                f"Attention must bind {widest:,} bytes at once, and {caps.name} binds at most "
                f"{caps.max_binding_bytes:,}. Use a shorter sequence, or another device."
            )
        if is_last or not (is_wide or is_long or max(len(runs), len(rows)) > caps.max_grid):
            yield runs, rows, windows
        elif len(runs) > 1:
            for half in (runs[: len(runs) // 2], runs[len(runs) // 2 :]):
                yield from self._pieces(kernel, half, rows)
        else:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                yield from self._pieces(kernel, runs, half)

    def _window(self, name: str, batch: range, tokens: range) -> Extent:
        """Only the page table knows which tokens a run has, so a paged op binds all of them."""
        view, dtype = self._specs[name]
        if isinstance(self._op.kv, Contiguous) and name != "sinks":
            own = slice(None) if name in ("k", "v") else slice(tokens.start, tokens.stop)
            view = view.indexed((slice(batch.start, batch.stop), own))
        return window(name, TensorSpec(view, dtype), self._caps).extent

    def _bound(
        self, gathered: Sequence[str], windows: Mapping[str, Extent], params: dict[str, int]
    ) -> dict[str, Extent]:
        """Adds each operand's parameters. An offset may be negative, since indices wrap."""
        start = end = -(-self._parts_bytes // self._alignment) * self._alignment
        for name, extent in windows.items():
            (view, dtype), origin = self._specs[name], extent.offset
            if name in gathered:
                self._copy(extent, end)
                origin, end = origin - (end - start), end + extent.size
                self.scratch_bytes = max(self.scratch_bytes, end)
            params |= {f"{name}_stride{axis}": it for axis, it in enumerate(view.strides[:-1])}
            params[f"{name}_step"] = view.strides[-1]
            params[f"{name}_offset"] = view.offset - origin // dtype.itemsize
        parts = Extent("scratch", 0, self._parts_bytes)
        return {**windows, "parts": parts, GATHERED: Extent("scratch", start, end - start)}

    def _copy(self, source: Extent, into_scratch: int) -> None:
        y, x = (
            TensorSpec(View((source.size // 4,), (1,), at // 4), I32)
            for at in (into_scratch, source.offset)
        )
        operands = {"y": "scratch", "x0": source.operand}
        for it in plan_elementwise(Elementwise(y, (x,), Read(0)), self._caps):
            buffers = {name: at._replace(operand=operands[name]) for name, at in it.buffers.items()}
            self.dispatches.append(replace(it, buffers=buffers))
