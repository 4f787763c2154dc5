"""Choosing the delta-net's kernels, and binding their operands."""

from collections.abc import Iterable, Iterator
from typing import Any

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.ops.delta_net import ROW, DeltaNet
from anygemm.core.plan import Dispatch, Extent, Shader
from anygemm.kernels.recurrent.chunks import Finish, Prepare
from anygemm.kernels.recurrent.operands import GATHERED, Form
from anygemm.kernels.recurrent.scan import DeltaScan, ScanKernel
from anygemm.kernels.recurrent.step import DeltaStep, StepKernel
from anygemm.planner.cutting import window
from anygemm.planner.devices import processors
from anygemm.planner.elementwise import copy_to_scratch
from anygemm.planner.family import Choice, Family, Listed

_USES = {
    DeltaStep.name: "does all of a decoding step in one dispatch",
    DeltaScan.name: "takes runs of many tokens, a chunk at a time",
}
_USUALLY_SMALLEST = ("a", "dt_bias", "norm", "table", "conv", "alpha", "beta", "gate", "qkv")
# A chunk, rows and a width; first as they ranked on an H200, then for less shared memory.
_SCANS = (8, 8, 2), (8, 8, 4), (4, 8, 2), (4, 8, 4), (4, 4, 4), (4, 16, 4)


class DeltaNets(Family[DeltaNet]):
    def __init__(self) -> None:
        self.kernels = {it.name: it for it in (DeltaScan, DeltaStep)}

    def ranking(self, op: DeltaNet, caps: Caps) -> dict[str, str]:
        return _USES

    def kernel_refusal(self, name: str, op: DeltaNet, caps: Caps) -> str | None:
        if name == DeltaStep.name:
            return "it takes one token of each sequence" if op.shape.chunks else None
        return None if op.shape.chunks else "every token is of its own sequence"

    def config_refusal(self, config: Any, op: DeltaNet, caps: Caps) -> str | None:
        form, kernel = _form(op, caps), _kernel(config, op, caps)
        shared = kernel.shared_bytes
        if isinstance(kernel, ScanKernel):
            shared = max(shared, Prepare(kernel.records).shared_bytes)
        if form.size % config.rows or form.size % getattr(config, "columns", 1):
            return "its invocations do not fill a head"
        if kernel.invocations > caps.max_invocations or shared > caps.max_shared_bytes:
            return f"it needs {kernel.invocations} invocations and {shared:,} shared bytes"
        return None

    def candidates(self, name: str, op: DeltaNet, caps: Caps) -> Iterable[Choice]:
        return map(Choice, _steps(op) if name == DeltaStep.name else _scans(op, caps))

    def schedule(self, op: DeltaNet, caps: Caps, choice: Choice) -> Listed:
        shape, step, kernel = op.shape, choice.kernel, _kernel(choice.kernel, op, caps)
        work_bytes = 0
        launches: list[tuple[Shader, tuple[int, int, int]]] = []
        if isinstance(kernel, ScanKernel):
            records, finish = kernel.records, Finish(kernel.form)
            count = records.most(shape.tokens, shape.chunks)
            work_bytes = 4 * count * op.key_heads * records.length
            launches += [
                (Prepare(records), (op.key_heads, count - 1, 1)),
                (kernel, (op.size // kernel.config.columns, op.heads, shape.chunks)),
                (finish, (-(-op.heads // finish.block), shape.tokens, 1)),
            ]
            fitting = [it for it in _steps(op) if not self.config_refusal(it, op, caps)]
            step = min(fitting, key=lambda it: it.registers)
        if shape.singles:  # last, since `Finish` zeroes their tokens
            launches.append((_kernel(step, op, caps), (op.heads, shape.singles, 1)))
        return _bound(op, caps, launches, work_bytes)


def _steps(op: DeltaNet) -> Iterator[DeltaStep]:
    """With heads of 128 on an H200, 16 rows took 13.9 µs for 8 sequences, and 8 rows 16.6."""
    return map(DeltaStep, [16] * (op.size >= 128) + [*range(8, op.size + 1, 4)])


def _scans(op: DeltaNet, caps: Caps) -> Iterator[DeltaScan]:
    """A run's chunks are taken in turn, so only narrower workgroups can fill more of a device."""
    is_short = 3 * op.heads * op.size < 2 * 32 * processors(caps)
    for columns in (32, 16, 8)[is_short:]:
        for chunk, rows, width in _SCANS:
            if op.size % columns == op.size % rows == 0:
                yield DeltaScan(chunk, columns, rows, width)


def _kernel(config: DeltaStep | DeltaScan, op: DeltaNet, caps: Caps) -> StepKernel | ScanKernel:
    if isinstance(config, DeltaStep):
        return StepKernel(_form(op, caps), config, bool(op.shape.chunks))
    return ScanKernel(_form(op, caps), config)


def _form(op: DeltaNet, caps: Caps) -> Form:
    excess = len(op.inputs) + 1 - caps.max_bindings
    excess += caps.max_bindings == 4  # the scan's work, state and y leave one for the rest
    gathered = _USUALLY_SMALLEST[: excess + 1] if excess > 0 else ()
    return Form(op.size, op.taps, op.heads // op.key_heads, op.epsilon, op.is_aligned, gathered)


def _bound(
    op: DeltaNet,
    caps: Caps,
    launches: list[tuple[Shader, tuple[int, int, int]]],
    work_bytes: int,
) -> Listed:
    """Scratch holds the chunks' records, and then the operands that are gathered."""
    shape, gathered, alignment = op.shape, _form(op, caps).gathered, max(caps.binding_alignment, 16)
    params = {"key_heads": op.key_heads, "chunks": shape.chunks}
    params["rows_end"] = (shape.chunks + shape.singles) * ROW
    buffers = {"work": Extent("scratch", 0, work_bytes)}
    start = end = -(-work_bytes // alignment) * alignment
    dispatches: list[Dispatch] = []
    for name, spec in (op.inputs | op.outputs).items():
        buffers[name], own = window(name, spec, caps)
        if name in gathered:
            dispatches += copy_to_scratch(buffers[name], end, caps)
            own[f"{name}_offset"] += (end - start) // 4
            end += buffers[name].size
        params |= own
    buffers[GATHERED] = Extent("scratch", start, end - start)
    widest = max(it.size for it in buffers.values())
    if widest > caps.max_binding_bytes or max(max(grid) for _, grid in launches) > caps.max_grid:
        raise SizeError(
            f"A delta-net of {shape.tokens:,} tokens binds {widest:,} bytes at once, which is more "
            f"than {caps.name} takes in one dispatch. Use fewer tokens in a pass."
        )
    dispatches += [Dispatch(shader, buffers, params, grid) for shader, grid in launches]
    return Listed(tuple(dispatches), 1, end)
