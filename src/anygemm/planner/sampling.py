"""From draws of tokens to dispatches that keep within the device's limits."""

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.ops.sample import Sample
from anygemm.core.plan import Dispatch, Extent
from anygemm.kernels.sampling.sample import SampleKernel
from anygemm.kernels.sampling.scores import LANES, SLICE, SLICE_FLOATS, ScoresKernel
from anygemm.planner.cutting import MOST_SCRATCH_BYTES, binding_room, boxes, window
from anygemm.planner.family import Choice, Listed, OneKernel


class Samples(OneKernel[Sample]):
    def __init__(self) -> None:
        super().__init__(SampleKernel.name, _dispatches)

    def schedule(self, op: Sample, caps: Caps, choice: Choice) -> Listed:
        listed = tuple(_dispatches(op, caps))
        return Listed(listed, scratch_bytes=listed[0].buffers["scratch"].size)


def _dispatches(op: Sample, caps: Caps) -> list[Dispatch]:
    slices, room = -(-op.vocabulary // SLICE), binding_room(caps)
    windows = {name: window(name, it, caps) for name, it in (op.inputs | op.outputs).items()}
    each = 4 * slices * SLICE_FLOATS
    if (widest := max(each, *(it.extent.size for it in windows.values()))) > room:
        raise SizeError(
            f"Sampling must bind {widest:,} bytes at once, and {caps.name} binds at most "
            f"{caps.max_binding_bytes:,}. Use fewer sequences, or another device."
        )
    together = min(op.draws, min(room, MOST_SCRATCH_BYTES) // each, caps.max_grid)
    buffers = {name: it.extent for name, it in windows.items()}
    buffers["scratch"] = Extent("scratch", 0, together * each)
    invocations = 4 * LANES if caps.max_invocations >= 4 * LANES and caps.kind != "cpu" else LANES
    dispatches = []
    for (draws,) in boxes((op.draws,), (together,)):
        params = {**windows["logits"].params, "vocabulary": op.vocabulary, "slices": slices}
        params["first"] = draws.start
        dispatches += [
            Dispatch(ScoresKernel(), buffers, params, (slices, len(draws), 1)),
            Dispatch(SampleKernel(invocations), buffers, params, (1, len(draws), 1)),
        ]
    return dispatches
