"""Kernels. The product kernels are registered here; the others are passes around them."""

from anygemm.kernels.base import Kernel
from anygemm.kernels.direct import Direct
from anygemm.kernels.few_rows import FewRows
from anygemm.kernels.matvec import MatVec
from anygemm.kernels.one_pass import OnePass
from anygemm.kernels.packed import Packed
from anygemm.kernels.staged import Staged

KERNELS: dict[str, type[Kernel]] = {
    kernel.name: kernel for kernel in (MatVec, OnePass, FewRows, Direct, Staged, Packed)
}
