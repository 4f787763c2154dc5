"""A mixture of experts: choosing each token's experts, and products by the chosen ones."""

from math import sqrt
from typing import Any, NamedTuple, Self

import numpy as np

from anygemm.core.functions import ACTIVATIONS
from anygemm.core.op import (
    ERROR_BOUNDS,
    F32,
    I32,
    Array,
    Arrays,
    Precision,
    Rng,
    Stored,
    TensorSpec,
)
from anygemm.core.ops.matmul import (
    LEAST_TOKENS,
    WORST_ELEMENT,
    QuantizedMatmul,
    Routing,
    Strided,
    packed_rows,
    shrunk_weight,
)
from anygemm.core.views import View, closed

MOST_CHOOSING = 16
"""The most tokens whose experts a product's own shaders choose; each workgroup repeats that."""


class Route(NamedTuple):
    """Each token's `slots` largest logits, largest first and ties to the lower number.

    "ids" are their numbers, and "shares" their softmax, times each expert's entry in any "scales".
    """

    m: int
    experts: int
    slots: int
    logits: Strided
    scaled: bool = False

    @property
    def inputs(self) -> dict[str, TensorSpec | Stored]:
        scales = {"scales": TensorSpec(View.contiguous((self.experts,)), F32)}
        logits = self.logits.part(range(self.m), range(self.experts))
        return {"logits": logits, **(scales if self.scaled else {})}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        view = View.contiguous((self.m, self.slots))
        return {"ids": TensorSpec(view, I32), "shares": TensorSpec(view, F32)}

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        ids = np.argsort(-arrays["logits"], axis=1, kind="stable")[:, : self.slots]
        top = np.take_along_axis(arrays["logits"], ids, 1)
        shares = np.exp(top - top[:, :1])
        shares /= shares.sum(1, keepdims=True)
        return {"ids": ids, "shares": shares * arrays["scales"][ids] if self.scaled else shares}


class RoutedMatmul(QuantizedMatmul):
    """Each *pair* of a token and a slot meets the matrix of the stack w that its id names.

    The one axis of the batch counts the slots, and the bias has a row for each expert. An id
    outside the stack gives NaN. If `summed`, y is M × N: the slots' results times "shares",
    contiguous f32 [M, slots], added up, and then any residual.

    With `logits`, it first does a `Route`, whose inputs and outputs are then its own.
    """

    __slots__ = ()

    @property
    def routing(self) -> Routing:
        assert self.experts
        return self.experts

    @property
    def slots(self) -> int:
        return self.batch[0].size

    @property
    def matrices(self) -> int:
        return sum(self.w.banks)

    @property
    def inputs(self) -> dict[str, TensorSpec | Stored]:
        return {**super().inputs, **(self.route.inputs if self.route else self.of_pairs)}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {**super().outputs, **(self.of_pairs if self.route else {})}

    @property
    def of_pairs(self) -> dict[str, TensorSpec]:
        """The ids and any shares, as [slots, M]."""
        at, pairs = self.routing, (self.slots, self.m)
        own = {"ids": TensorSpec(View(pairs, (at.slot_stride, at.token_stride), at.offset), I32)}
        if at.summed or at.logits:
            own["shares"] = TensorSpec(View(pairs, (1, self.slots)), F32)
        return own

    @property
    def route(self) -> Route | None:
        at = self.routing
        return at.logits and Route(self.m, self.matrices, self.slots, at.logits, at.scaled)

    @property
    def work(self) -> int:
        pairs = self.m * self.slots
        return max(pairs, LEAST_TOKENS * min(pairs, self.matrices)) * self.w.n * self.w.k

    def spec(self, name: str) -> TensorSpec:
        at = self.placement(name)
        if name == "bias":
            return at.part(range(self.matrices), range(self.w.n))
        if name != "x" and self.routing.summed:
            return at.part(range(self.m), range(self.w.n))
        return super().spec(name)

    def summary(self) -> str:
        summed = ", summed" if self.routing.summed else ""
        return f"{super().summary()}, among {self.matrices} experts{summed}"

    def miniature(self, config: Any) -> Self:
        """Three experts, unless its shaders may choose among them; two banks for several."""
        m, routing = min(self.m, 3 * config.block_m // self.slots + 1), self.routing
        chooses = routing.logits if self.m <= MOST_CHOOSING else None
        logits, count = (
            chooses and packed_rows(chooses, m, self.matrices),
            self.matrices if chooses else 3,
        )
        banks = (count - 1, 1) if len(self.w.banks) > 1 else (count,)
        small = self._replace(
            m=m,
            w=shrunk_weight(self.w, config.block_n + 1)._replace(banks=banks),
            experts=Routing(0, self.slots, 1, routing.summed, logits, routing.scaled),
        )
        for name, spec in {**small.inputs, **small.outputs}.items():
            if name in ("x", "y", "bias", "residual") and isinstance(spec, TensorSpec):
                small = small.placed(name, closed(spec.view))
        return small

    def example(self, rng: Rng) -> Arrays:
        """A token's experts are distinct, as far as there are enough."""
        orders = rng.random((self.matrices, self.m)).argsort(axis=0)
        return {"ids": orders[np.arange(self.slots) % self.matrices]}

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        (x, w), routed = self.factors(arrays), self._routed(arrays)
        ids = {**arrays, **routed}["ids"]
        y = np.empty((*ids.shape, w.shape[1]))
        for expert in np.unique(ids):
            y[ids == expert] = x[ids == expert] @ w[expert].T
        y += arrays["bias"][ids] if self.bias else 0.0
        y = ACTIVATIONS[self.activation](y) if self.activation else y
        if self.routing.summed:
            y = (y * arrays["shares"][..., None]).sum(0) + arrays.get("residual", 0.0)
        return {"y": y, **routed}

    def _routed(self, arrays: Arrays) -> dict[str, Array]:
        found = self.route.reference(arrays) if self.route else {}
        return {name: it.T for name, it in found.items()}

    def tolerance(self, arrays: Arrays, precision: Precision) -> Array:
        x, w = (np.linalg.norm(it, axis=-1) for it in self.factors(arrays))
        usual: Array = (
            x[..., None] * w[{**arrays, **self._routed(arrays)}["ids"]] / sqrt(max(self.w.k, 1))
        )
        if self.routing.summed:
            usual = np.linalg.norm(usual * arrays["shares"][..., None], axis=0)
        return WORST_ELEMENT * ERROR_BOUNDS[precision] * usual

    def unsummed(self) -> "RoutedMatmul":
        """With each pair's result in contiguous f32 [M, slots, N]."""
        plain = self.routing._replace(summed=False)
        op = self._replace(experts=plain, residual=None, y=self.y._replace(dtype="f32"))
        return op.placed("y", View.contiguous((self.m, self.slots, self.w.n)).permuted(1, 0, 2))
