"""Routed products as the planner sees them. All but one of their kernels are plain ones'."""

from collections.abc import Iterable

from anygemm.core.caps import Caps
from anygemm.core.ops.experts import RoutedMatmul
from anygemm.core.ops.matmul import RmsNorm
from anygemm.kernels import ROUTED_KERNELS
from anygemm.kernels.experts.one_pair import OnePair
from anygemm.kernels.matmul.base import MatmulConfig
from anygemm.kernels.matmul.quantized.few_rows import FewRows
from anygemm.planner.experts.rules import candidates, ranking, typical
from anygemm.planner.experts.schedule import RoutedSchedule, SummedSchedule, bindings
from anygemm.planner.family import Bucket, Choice, Family, Schedule
from anygemm.planner.matmul import quantized_rules
from anygemm.planner.matmul.families import QuantizedProducts
from anygemm.planner.matmul.pre_pass import PrePassSchedule

_PLAIN = QuantizedProducts()


def _takes_prologue(op: RoutedMatmul, caps: Caps, choice: Choice) -> bool:
    has_room = bindings(op) <= caps.max_bindings or not choice.kernel.rows_sharing_x
    return has_room and quantized_rules.takes_prologue(typical(op), caps, choice)


def _sums_itself(op: RoutedMatmul, caps: Caps, choice: Choice) -> bool:
    """Whether the kernel's groups along K can take a token's slots."""
    return (
        choice.kernel.sums_slots(op.slots)
        and choice.splits == len(op.w.banks) == 1
        and not (op.bias or op.activation or isinstance(op.prologue, RmsNorm))
        and bindings(op) <= caps.max_bindings
    )


class RoutedProducts(Family[RoutedMatmul]):
    kernels = ROUTED_KERNELS

    def ranking(self, op: RoutedMatmul, caps: Caps) -> dict[str, str]:
        return ranking(op, caps)

    def candidates(self, name: str, op: RoutedMatmul, caps: Caps) -> Iterable[Choice]:
        return candidates(name, op, caps)

    def schedule(self, op: RoutedMatmul, caps: Caps, choice: Choice) -> Schedule:
        if op.routing.summed and not _sums_itself(op, caps, choice):
            return SummedSchedule(op, caps, self.schedule(op.unsummed(), caps, choice))
        if op.prologue and not _takes_prologue(op, caps, choice):
            return PrePassSchedule(op, caps, "f32", lambda bare: self.schedule(bare, caps, choice))
        return RoutedSchedule(op, caps, choice)

    def asked(self, op: RoutedMatmul) -> str | None:
        return op.kernel

    def kernel_refusal(self, name: str, op: RoutedMatmul, caps: Caps) -> str | None:
        name = FewRows.name if name == OnePair.name else name  # which needs the same
        return _PLAIN.kernel_refusal(name, typical(op), caps)

    def config_refusal(self, config: MatmulConfig, op: RoutedMatmul, caps: Caps) -> str | None:
        why = _PLAIN.config_refusal(config, op, caps)
        if not why and isinstance(config, OnePair) and op.w.k > config.block_k:
            return "K is longer than its block_k"
        return why

    def bucket(self, op: RoutedMatmul) -> Bucket:
        summed = ", summed" if op.routing.summed else ""
        return _PLAIN.bucket(op)._replace(layout=f"{op.w.layout}, {op.matrices} experts{summed}")
