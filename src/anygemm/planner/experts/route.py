"""From a choice of experts to dispatches that keep within the device's limits."""

from collections.abc import Iterator

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.ops.experts import Route
from anygemm.core.plan import Dispatch, Extent
from anygemm.kernels.experts.route import RouteKernel
from anygemm.planner.cutting import boxes, fitting_box, window


def plan_route(op: Route, caps: Caps) -> Iterator[Dispatch]:
    shader = RouteKernel(op.experts, op.slots, op.logits.dtype, op.scaled, caps.f16_subnormals)
    if shader.shared_bytes > caps.max_shared_bytes:
        raise SizeError(
            f"Choosing among {op.experts:,} experts takes {shader.shared_bytes:,} bytes of shared "
            f"memory, and {caps.name} has {caps.max_shared_bytes:,}. Use another device."
        )
    specs = {"logits": op.logits.part(range(op.m), range(op.experts)), **op.outputs}
    for box in boxes((op.m,), fitting_box((min(op.m, caps.max_grid),), specs, caps)):
        buffers, params = (
            {"scales": Extent("scales", 0, -(-op.experts // 4) * 16)},
            dict[str, int](),
        )
        for name, spec in specs.items():
            buffers[name], own = window(name, spec._replace(view=spec.view.part(box)), caps)
            params |= own
        yield Dispatch(shader, buffers, params, (len(box[0]), 1, 1))
