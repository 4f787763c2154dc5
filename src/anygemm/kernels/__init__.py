"""Kernels. The product kernels are registered here; the others are passes around them."""

from anygemm.kernels.experts.one_pair import OnePair
from anygemm.kernels.matmul.base import Kernel
from anygemm.kernels.matmul.dense.base import DenseKernel
from anygemm.kernels.matmul.dense.depthwise import Depthwise
from anygemm.kernels.matmul.dense.direct import DenseDirect
from anygemm.kernels.matmul.dense.matrix import DenseMatrix
from anygemm.kernels.matmul.dense.packed import DensePacked
from anygemm.kernels.matmul.dense.pipelined import Pipelined
from anygemm.kernels.matmul.dense.repacked import Repacked, Split
from anygemm.kernels.matmul.dense.sliced import Sliced
from anygemm.kernels.matmul.dense.streamed import Streamed
from anygemm.kernels.matmul.dense.subgroup16 import Subgroup16
from anygemm.kernels.matmul.quantized.direct import Direct
from anygemm.kernels.matmul.quantized.few_rows import FewRows
from anygemm.kernels.matmul.quantized.matvec import MatVec
from anygemm.kernels.matmul.quantized.matvec_int8 import MatVecInt8
from anygemm.kernels.matmul.quantized.one_pass import OnePass
from anygemm.kernels.matmul.quantized.one_pass_int8 import OnePassInt8
from anygemm.kernels.matmul.quantized.one_token import OneToken
from anygemm.kernels.matmul.quantized.packed import Packed
from anygemm.kernels.matmul.quantized.packed_f16 import PackedF16
from anygemm.kernels.matmul.quantized.packed_int8 import PackedInt8
from anygemm.kernels.matmul.quantized.staged import Staged

KERNELS: dict[str, type[Kernel]] = {
    kernel.name: kernel
    for kernel in (
        MatVec,
        OnePass,
        FewRows,
        Direct,
        Staged,
        Packed,
        PackedF16,
        OnePassInt8,
        MatVecInt8,
        PackedInt8,
    )
}
STORED_KERNELS: dict[str, type[Kernel]] = {**KERNELS, OneToken.name: OneToken}
"""With one that takes neither experts nor every format."""
ROUTED_KERNELS: dict[str, type[Kernel]] = {**KERNELS, OnePair.name: OnePair}
DENSE_KERNELS: dict[str, type[DenseKernel]] = {
    kernel.name: kernel
    for kernel in (
        DenseDirect,
        DenseMatrix,
        Pipelined,
        Repacked,
        Split,
        DensePacked,
        Sliced,
        Streamed,
        Subgroup16,
    )
}
CONVOLUTION_KERNELS: dict[str, type[DenseKernel]] = {**DENSE_KERNELS, Depthwise.name: Depthwise}
