"""From a choice of experts to dispatches that keep within the device's limits."""

from collections.abc import Iterator

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.op import TensorSpec
from anygemm.core.ops.experts import Route
from anygemm.core.plan import Dispatch, Extent
from anygemm.kernels.experts.route import RouteInSubgroup, RouteKernel
from anygemm.planner.cutting import boxes, fitting_box, window


def route_kernel(op: Route, caps: Caps) -> RouteKernel:
    return RouteKernel(op.experts, op.slots, op.logits.dtype, op.scaled, caps.f16_subnormals)


def route_operands(
    op: Route, tokens: range, caps: Caps
) -> tuple[dict[str, Extent], dict[str, int]]:
    buffers, params = {"scales": Extent("scales", 0, -(-op.experts // 4) * 16)}, dict[str, int]()
    for name, spec in _by_token(op).items():
        buffers[name], own = window(name, spec._replace(view=spec.view.part([tokens])), caps)
        params |= own
    return buffers, params


def _by_token(op: Route) -> dict[str, TensorSpec]:
    return {"logits": op.logits.part(range(op.m), range(op.experts)), **op.outputs}


def plan_route(op: Route, caps: Caps, lanes: int | None = None) -> Iterator[Dispatch]:
    shader = route_kernel(op, caps)
    if shader.shared_bytes > caps.max_shared_bytes:
        raise SizeError(
            f"Choosing among {op.experts:,} experts takes {shader.shared_bytes:,} bytes of shared "
            f"memory, and {caps.name} has {caps.max_shared_bytes:,}. Use another device."
        )
    for (tokens,) in boxes((op.m,), fitting_box((min(op.m, caps.max_grid),), _by_token(op), caps)):
        own = RouteInSubgroup(shader, lanes) if lanes else shader
        yield Dispatch(own, *route_operands(op, tokens, caps), (len(tokens), 1, 1))
