"""Planning an op from its shapes alone, so that no weight has to be read or uploaded."""

from dataclasses import dataclass

from anygemm.core.errors import ArgumentError, FormatError, OutOfMemoryError
from anygemm.core.op import F32, TensorSpec
from anygemm.core.ops.attention import Attention, TokenRun
from anygemm.core.ops.matmul import Matmul
from anygemm.core.plan import Plan
from anygemm.core.views import View
from anygemm.formats import find_format
from anygemm.gguf_file import GgufFile, TensorInfo
from anygemm.layouts import LAYOUTS
from anygemm.ops.linear import describe
from anygemm.ops.operands import require_one_of
from anygemm.planner.storage import plan_storage
from anygemm.runtime import settings
from anygemm.runtime.device import Device
from anygemm.runtime.internals import caps_of, engine_of


@dataclass(frozen=True)
class Setup:
    """Where and how to multiply. None leaves a choice to anygemm."""

    device: Device
    layout: str | None = None
    kernel: str | None = None
    precision: str | None = None


def plan_product(format: str, m: int, n: int, k: int, setup: Setup) -> Plan[Matmul]:
    """What `explain` gives for contiguous f32 activations and such a weight."""
    found = find_format(format)
    if not found.element_bytes and k % found.block:
        above = found.blocks(k) * found.block
        raise ArgumentError(
            f"{found.name} rows hold whole blocks of {found.block}, and K is {k}. "
            f"Use a multiple of {found.block}, such as {above}."
        )
    # Planning what cannot be held would take minutes, and timing it would fill the host first.
    needed, memory = n * found.row_bytes(k) + 4 * m * (k + n), caps_of(setup.device).memory_bytes
    if memory and needed > memory:
        raise OutOfMemoryError(
            f"M = {m}, N = {n} and K = {k} take {needed:,} bytes, and {setup.device.name} has "
            f"{memory:,}. Use smaller sizes."
        )
    require_one_of("layout", setup.layout, LAYOUTS)
    engine = engine_of(setup.device)  # opened, since a plan depends on the probed element order
    layout = setup.layout or settings.default_layout()
    stored = plan_storage(found, n, k, layout, engine.caps, engine.table)
    x = TensorSpec(View.contiguous((m, k)), F32)
    call = describe(x, stored, (), None, None, None, setup.precision, setup.kernel)
    return engine.plan(call.problems[0][1])


def plan_tensor(tensor: TensorInfo, m: int, setup: Setup) -> Plan[Matmul]:
    """The plan for a file's matrix, or for one matrix of a stack."""
    if not is_matrix(tensor):
        raise ArgumentError(
            f"The tensor {tensor.name!r} has shape {list(tensor.shape)}, which holds no matrix. "
            "`anygemm inspect` lists the shapes."
        )
    n, k = tensor.shape[-2:]
    return plan_product(tensor.format, m, n, k, setup)


def attention_of(file: GgufFile, m: int, depth: int) -> Attention:
    """The first layer's attention for the last M tokens of a sequence of `depth`, or of M."""
    # Imported here, so that the other commands start sooner.
    from anygemm.llm.kv_cache import shape_of
    from anygemm.llm.outline import ops_without_weights

    ops = ops_without_weights(file, shape_of([TokenRun(max(depth - m, 0), m, ())], m))
    if found := next((op for op in ops if isinstance(op, Attention)), None):
        return found
    raise FormatError("The model has no layer of attention.")


def is_matrix(tensor: TensorInfo) -> bool:
    return len(tensor.shape) >= 2 and all(tensor.shape)
