"""Every op's family. A new op is a line here."""

from typing import Any

from anygemm.core.op import Op
from anygemm.core.ops.attention import Attention
from anygemm.core.ops.delta_net import DeltaNet
from anygemm.core.ops.elementwise import Elementwise, Gather, Pool, Rowwise
from anygemm.core.ops.embedding import Embedding
from anygemm.core.ops.experts import RoutedMatmul
from anygemm.core.ops.integer_matmul import IntegerMatmul
from anygemm.core.ops.matmul import Convolution, DenseMatmul, QuantizedMatmul
from anygemm.core.ops.ordering import Merge, Scatter, Suppress
from anygemm.core.ops.sample import Sample
from anygemm.planner import elementwise, embedding, ordering
from anygemm.planner.attention import Attentions
from anygemm.planner.delta_net import DeltaNets
from anygemm.planner.experts.family import RoutedProducts
from anygemm.planner.family import Family, OneKernel
from anygemm.planner.matmul.families import Convolutions, DenseProducts, QuantizedProducts
from anygemm.planner.matmul.integer import plan_integer_product
from anygemm.planner.sampling import Samples

FAMILIES: dict[type[Op], Family[Any]] = {
    QuantizedMatmul: QuantizedProducts(),
    RoutedMatmul: RoutedProducts(),
    DenseMatmul: DenseProducts(),
    Convolution: Convolutions(),
    IntegerMatmul: OneKernel("integer", plan_integer_product),
    Attention: Attentions(),
    DeltaNet: DeltaNets(),
    Embedding: OneKernel("embedding", embedding.plan_embedding),
    Elementwise: OneKernel("elementwise", elementwise.plan_elementwise),
    Rowwise: OneKernel("rows", elementwise.plan_rows),
    Gather: OneKernel("gather", elementwise.plan_gather),
    Pool: OneKernel("pool", elementwise.plan_pool),
    Merge: OneKernel("merge", ordering.plan_merge),
    Scatter: OneKernel("scatter", ordering.plan_scatter),
    Suppress: OneKernel("suppress", ordering.plan_suppress),
    Sample: Samples(),
}


def family_of(op: Op) -> Family[Any]:
    return FAMILIES[type(op)]
