"""Products as the planner sees them: by stored weights, by dense operands, and convolutions."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import get_args

from anygemm.core.caps import Caps
from anygemm.core.op import Precision
from anygemm.core.ops.matmul import ITEM_BYTES, DenseMatmul, FloatType, QuantizedMatmul, Strided
from anygemm.formats import FORMATS
from anygemm.kernels import CONVOLUTION_KERNELS, DENSE_KERNELS, STORED_KERNELS
from anygemm.kernels.base import Config
from anygemm.kernels.matmul.base import Kernel, MatmulConfig, OnMatrixCores
from anygemm.kernels.matmul.dense.depthwise import Depthwise
from anygemm.kernels.matmul.dense.pipelined import Pipelined
from anygemm.kernels.matmul.dense.repacked import Repacked, Split
from anygemm.kernels.matmul.dense.sliced import Sliced
from anygemm.kernels.matmul.dense.streamed import Streamed
from anygemm.kernels.matmul.quantized.one_token import OneToken
from anygemm.planner.family import Bucket, Choice, Family, Schedule
from anygemm.planner.matmul import dense_pipelining, dense_rules, dense_streaming, quantized_rules
from anygemm.planner.matmul.dense_repacking import RepackingSchedule, slab_as_dense, stored_schedule
from anygemm.planner.matmul.dense_schedule import (
    LONGEST_SPLIT_SUM,
    DenseSchedule,
    transposed_schedule,
)
from anygemm.planner.matmul.pre_pass import PostNormSchedule, PrePassSchedule, Product
from anygemm.planner.matmul.quantized_schedule import QuantizedSchedule, input_of

_PRECISIONS = get_args(Precision)  # tightest first
_TAKE_SPLIT = ("split", "packed", "streamed")


class _Products(Family[Product]):
    def asked(self, op: Product) -> str | None:
        return op.kernel

    def kernel_refusal(self, name: str, op: Product, caps: Caps) -> str | None:
        kernel = self.kernels[name]
        if issubclass(kernel, OnMatrixCores) and not caps.tiles:
            return "the device has no cooperative matrices, or they are disabled"
        if op.bias and op.residual and caps.max_bindings < 5:
            return f"a bias and a residual need 5 bindings, and the limit is {caps.max_bindings}"
        if _PRECISIONS.index(kernel.precision) > _PRECISIONS.index(op.precision):
            return f"it rounds operands to {kernel.precision}, and the precision is {op.precision}"
        return None

    def config_refusal(self, config: MatmulConfig, op: Product, caps: Caps) -> str | None:
        small = config.block_n < quantized_rules.LEAST_BLOCK_N and not isinstance(
            config, Streamed | Sliced
        )
        return config.refusal(caps) or ("its block is too small" if small else None)

    def bucket(self, op: Product) -> Bucket:
        return Bucket(
            op.w.format,
            self._layout(op),
            op.precision,
            f"{op.x.dtype} {_lie(op.x, [axis.x for axis in op.batch])}",
            f"{op.y.dtype} {_lie(op.y, [axis.y for axis in op.batch])}",
            prod(axis.size for axis in op.batch),
            op.m if op.m < 8 else -(-op.m // 8) * 8,
            -(-op.w.n // 16) * 16,
            -(-op.w.k // 32) * 32,
        )

    def _layout(self, op: Product) -> str:
        return op.w.layout


class QuantizedProducts(_Products[QuantizedMatmul]):
    kernels: Mapping[str, type[Config]] = {**STORED_KERNELS, Split.name: Split}

    def ranking(self, op: QuantizedMatmul, caps: Caps) -> dict[str, str]:
        uses = quantized_rules.ranking(op, caps)
        single = {OneToken.name: OneToken.use}
        uses = single | uses if quantized_rules.takes_one_token(op, caps) else uses | single
        if (op.precision, op.w.format) != ("split", "F32") or not op.w.n:
            return uses
        dense = dense_rules.ranking(slab_as_dense(op, 0), caps)
        split = {Split.name: dense[Split.name]}
        return (
            split | uses if next(it for it in dense if it in _TAKE_SPLIT) in split else uses | split
        )

    def candidates(self, name: str, op: QuantizedMatmul, caps: Caps) -> Iterable[Choice]:
        if name == Split.name:
            return dense_rules.candidates(name, slab_as_dense(op, 0), caps)
        return quantized_rules.candidates(name, op, caps)

    def schedule(self, op: QuantizedMatmul, caps: Caps, choice: Choice) -> Schedule:
        dense = isinstance(choice.kernel, Split)
        if isinstance(choice.kernel, Kernel):
            choice = choice._replace(splits=max(choice.splits, choice.kernel.least_splits(op.w.k)))
        if op.post_norm and not (
            input_of(op).aligned and quantized_rules.takes_post_norm(op, caps, choice)
        ):
            return PostNormSchedule(
                op, caps, self.schedule(op._replace(post_norm=None), caps, choice)
            )
        if op.prologue and (dense or not quantized_rules.takes_prologue(op, caps, choice)):
            return PrePassSchedule(op, caps, "f32", lambda bare: self.schedule(bare, caps, choice))
        if dense:
            return stored_schedule(op, caps, choice)
        if op.precision == "split" and choice.kernel.name == "packed":  # one lane sums a split
            choice = choice._replace(splits=max(choice.splits, -(-op.w.k // LONGEST_SPLIT_SUM)))
        return QuantizedSchedule(op, caps, choice)

    def kernel_refusal(self, name: str, op: QuantizedMatmul, caps: Caps) -> str | None:
        if not op.w.k and name != "matvec":
            return "K is 0"
        if name == Split.name and not (op.w.format == "F32" and op.w.n):
            return "it takes only F32 weights"
        return super().kernel_refusal(name, op, caps)

    def config_refusal(self, config: MatmulConfig, op: QuantizedMatmul, caps: Caps) -> str | None:
        if (why := super().config_refusal(config, op, caps)) or not isinstance(config, Kernel):
            return why
        return config.refusal_for(FORMATS[op.w.format], caps)


class DenseProducts(_Products[DenseMatmul]):
    kernels = DENSE_KERNELS

    def ranking(self, op: DenseMatmul, caps: Caps) -> dict[str, str]:
        return dense_rules.ranking(op, caps)

    def candidates(self, name: str, op: DenseMatmul, caps: Caps) -> Iterable[Choice]:
        return dense_rules.candidates(name, op, caps)

    def schedule(self, op: DenseMatmul, caps: Caps, choice: Choice) -> Schedule:
        if op.prologue:
            dtype: FloatType = "f16" if _needs_halves(type(choice.kernel)) else "f32"
            return PrePassSchedule(op, caps, dtype, lambda bare: self.schedule(bare, caps, choice))
        if isinstance(choice.kernel, Repacked):
            return RepackingSchedule(op, caps, choice)
        if isinstance(choice.kernel, Pipelined):
            return dense_pipelining.PipelinedSchedule(op, caps, choice)
        if isinstance(choice.kernel, Streamed) and dense_streaming.turns(op):
            return transposed_schedule(op, caps, choice)
        return DenseSchedule(op, caps, choice)

    def kernel_refusal(self, name: str, op: DenseMatmul, caps: Caps) -> str | None:
        if why := super().kernel_refusal(name, op, caps):
            return why
        if _needs_halves(self.kernels[name]) and (op.x.dtype, op.w.format) != ("f16", "F16"):
            return "it takes only f16 operands"
        return dense_pipelining.refusal(op) if name == Pipelined.name else None

    def _layout(self, op: DenseMatmul) -> str:
        return _lie(op.w.at, [axis.w for axis in op.batch])


class Convolutions(DenseProducts):
    kernels = CONVOLUTION_KERNELS

    def config_refusal(self, config: MatmulConfig, op: DenseMatmul, caps: Caps) -> str | None:
        assert op.w.patches
        if isinstance(config, Depthwise) and config.block_k not in (1, op.w.patches.taps.area):
            return "block_k must be 1, or the number of a filter's taps"
        if isinstance(config, Streamed) and config.block_n % 4:
            return "block_n must be a multiple of 4, as pixels are gathered in fours"
        return super().config_refusal(config, op, caps)

    def _layout(self, op: DenseMatmul) -> str:
        return op.w.layout


def _needs_halves(kernel: type) -> bool:
    return issubclass(kernel, OnMatrixCores) and not issubclass(kernel, Repacked)


def _lie(at: Strided, batch_strides: list[int]) -> str:
    """What decides how wide an operand's loads and stores can be."""
    if 1 not in (at.row_stride, at.column_stride):
        return "scattered"
    order, step = ("row", at.row_stride) if at.column_stride == 1 else ("column", at.column_stride)
    aligned = not any(it * ITEM_BYTES[at.dtype] % 16 for it in (at.offset, step, *batch_strides))
    return f"{order}-major" if aligned else f"{order}-major unaligned"
