"""Choosing attention's kernel, and cutting its work to a device's limits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.op import F16, TensorSpec
from anygemm.core.ops.attention import Attention, Contiguous, Paged, Window
from anygemm.core.plan import Dispatch, Extent
from anygemm.core.powers import power_above
from anygemm.kernels.attention.blocks import BlockKernel
from anygemm.kernels.attention.group import STRETCH, AttendGroup, GroupKernel
from anygemm.kernels.attention.operands import GATHERED, Form, Tokens
from anygemm.kernels.attention.packed import AttendPacked, PackedKernel
from anygemm.kernels.attention.plain import Attend, AttendKernel
from anygemm.kernels.attention.prologue import Append
from anygemm.kernels.attention.prompt import AttendPrompt, PromptKernel
from anygemm.kernels.attention.sliced import AttendSliced, SlicedKernel
from anygemm.kernels.attention.softmax import Join, part_length
from anygemm.kernels.attention.staged import AttendStaged, StagedKernel
from anygemm.kernels.attention.step import AttendStep, StepKernel
from anygemm.kernels.elementwise.access import Access, Halves
from anygemm.planner.attention_rules import (
    CANDIDATES,
    LEAST,
    MOST_SLICED_WORK,
    chunk_tokens,
    has_few_rows,
    step_lanes,
    takes_blocks,
    takes_groups,
)
from anygemm.planner.cutting import MOST_SCRATCH_BYTES, binding_room, window
from anygemm.planner.devices import builds_fragments, processors, register_budget, submission_work
from anygemm.planner.elementwise import copy_to_scratch, element_type
from anygemm.planner.family import Bucket, Choice, Family, Listed

ManyTokens = PromptKernel | BlockKernel | SlicedKernel
Kernel = Append | AttendKernel | StepKernel | GroupKernel | ManyTokens | Join

_MOST_PROMPT_SIZE = 256  # of a head; a larger one's sums pass any device's registers
_SPARE_REGISTERS = 56  # beside those that a kernel counts; with fewer, Intel's compiler spills
_KERNELS: dict[str, Any] = {
    it.name: it
    for it in (
        PromptKernel,
        StagedKernel,
        PackedKernel,
        SlicedKernel,
        StepKernel,
        GroupKernel,
        AttendKernel,
    )
}
_USUALLY_SMALLEST = (
    "sinks", "q_norm", "k_norm", "page_table", "q", "gate", "v", "k", "mask", "rope",
)  # fmt: skip
_USES = {
    AttendPrompt.name: "takes runs of many tokens on the matrix cores, with scores in registers",
    AttendStaged.name: "takes runs of many tokens on any matrix cores",
    AttendPacked.name: "takes runs of many tokens in f32 register tiles",
    AttendSliced.name: "takes keys and values that lie along their positions, as images do",
    AttendStep.name: "takes one token at a time, and all of a decoding step in one dispatch",
    AttendGroup.name: "takes a token's heads together on the matrix cores, and appends drafts too",
    Attend.name: "takes one token at a time, and needs nothing optional",
}
_ONE_TOKEN = AttendStep.name, Attend.name, AttendGroup.name


class Attentions(Family[Attention]):
    def __init__(self) -> None:
        configs = (
            AttendPrompt,
            AttendStaged,
            AttendPacked,
            AttendSliced,
            AttendStep,
            AttendGroup,
            Attend,
        )
        self.kernels = {it.name: it for it in configs}

    def ranking(self, op: Attention, caps: Caps) -> dict[str, str]:
        """A CPU driver takes far longer to compile the larger kernels than they save."""
        first = [AttendPrompt.name] * (builds_fragments(caps) and not has_few_rows(op, caps))
        first += [AttendStaged.name, AttendPacked.name]
        if caps.kind == "cpu" and chunk_tokens(op):
            first = [Attend.name]
        elif not takes_blocks(op, caps):
            first = []
        if caps.kind != "cpu" and op.lies_along_positions and op.work <= MOST_SLICED_WORK:
            first.insert(0, AttendSliced.name)
        if takes_groups(op, caps):
            first.insert(0, AttendGroup.name)
        return {name: _USES[name] for name in (*first, *_ONE_TOKEN, *_USES)}

    def kernel_refusal(self, name: str, op: Attention, caps: Caps) -> str | None:
        if name == AttendStep.name:
            if not step_lanes(caps):
                return "the device cannot promise a size of subgroup"
            if op.size != op.value_size or op.size % 8:
                return "it takes keys and values of one size, a multiple of 8"
        if name == AttendSliced.name and (op.band or not op.lies_along_positions):
            return "it takes keys and values in fours of positions, and no causal mask"
        if name == AttendGroup.name:
            if not (op.size == op.value_size <= _MOST_PROMPT_SIZE and op.size % 64 == 0):
                return f"it takes keys and values of one size, in 64s up to {_MOST_PROMPT_SIZE}"
            if not isinstance(op.kv, Paged):
                return "it takes only a paged cache"
        if name in (AttendPrompt.name, AttendStaged.name, AttendGroup.name):
            if not caps.tiles:
                return "the device has no cooperative matrices"
            if not op.allows_f16:
                return "it rounds to f16, which the op's precision forbids"
        if name == AttendPrompt.name and not op.size == op.value_size <= _MOST_PROMPT_SIZE:
            return f"it takes keys and values of one size, up to {_MOST_PROMPT_SIZE}"
        if name not in _ONE_TOKEN and not chunk_tokens(op):
            return "every token is of its own sequence"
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
        return _candidates(name, op, op.tokens if name in _ONE_TOKEN else chunk_tokens(op), caps)

    def schedule(self, op: Attention, caps: Caps, choice: Choice) -> Listed:
        config, form, work = choice.kernel, _form(op, caps), _Schedule(op, caps)
        if form.paged and op.k:
            is_short = isinstance(config, AttendGroup) and op.tokens <= STRETCH and form.causal
            if is_short or (isinstance(config, AttendStep | AttendGroup) and form.tokens == "own"):
                form = replace(form, appends=True)
            else:
                work.add(Append(form), op.tokens)
        work.attend(form, choice, op.tokens)
        if config.name not in _ONE_TOKEN and (singles := op.tokens - chunk_tokens(op)):
            work.attend(replace(form, tokens="singles"), self._for_singles(op, caps), singles)
        return Listed(tuple(work.dispatches), choice.splits, work.scratch_bytes)

    def _for_singles(self, op: Attention, caps: Caps) -> Choice:
        """Only a plan's own kernel gives way if it spills, so this one is kept small."""
        aside, most = dict(caps.set_aside), caps.max_invocations if caps.traits.timed else 256
        return next(
            choice
            for name in _ONE_TOKEN
            if name not in aside and not self.kernel_refusal(name, op, caps)
            for choice in _candidates(name, op, op.tokens - chunk_tokens(op), caps)
            if choice.kernel.workgroup_size <= most
            and not self.config_refusal(choice.kernel, op, caps)
        )

    def bucket(self, op: Attention) -> Bucket:
        """`m` counts the tokens, `n` the heads and `k` the positions."""
        kv = "contiguous"
        if isinstance(op.kv, Paged):
            kv = "paged chunks" if op.kv.shape.chunks else "paged step"
        return Bucket(
            "attention",
            f"{kv}, {op.kv_heads} {op.key_format} heads of {op.size}",
            "f16" if op.allows_f16 else "f32",
            f"{element_type(op.q.dtype)}, {type(op.mask).__name__ if op.mask else 'no mask'}",
            element_type(op.y.dtype),
            power_above(op.batch),
            power_above(op.tokens),
            op.heads,
            power_above(op.depth),
        )


def _candidates(name: str, op: Attention, tokens: int, caps: Caps) -> Iterator[Choice]:
    """Those within the device's registers, which a config cannot tell without the head's size."""
    form = _form(op, caps)
    for choice in CANDIDATES[name](op, tokens, caps):
        config = choice.kernel
        budget = min(register_budget(caps, config.workgroup_size, config.pinned_lanes), 255)
        needed = _KERNELS[name](form, config).registers + _SPARE_REGISTERS
        if needed <= budget or config == LEAST:
            yield choice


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
        return Access(element_type(spec.dtype), "wide" if wide else "strided")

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
        if isinstance(kernel, ManyTokens):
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
        if isinstance(kernel, ManyTokens):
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
                self.dispatches += copy_to_scratch(extent, end, self._caps)
                origin, end = origin - (end - start), end + extent.size
                self.scratch_bytes = max(self.scratch_bytes, end)
            params |= {f"{name}_stride{axis}": it for axis, it in enumerate(view.strides[:-1])}
            params[f"{name}_step"] = view.strides[-1]
            params[f"{name}_offset"] = view.offset - origin // dtype.itemsize
        parts = Extent("scratch", 0, self._parts_bytes)
        return {**windows, "parts": parts, GATHERED: Extent("scratch", start, end - start)}
