"""The model itself: what one pass over some tokens dispatches, on which buffers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from anygemm.core.ops.embedding import Embedding
from anygemm.core.ops.matmul import QuantizedMatmul, Strided
from anygemm.core.plan import Dispatch, Plan
from anygemm.kernels.attention.rope import Rope
from anygemm.llm.architecture import Architecture
from anygemm.llm.weights import Layer, Weights
from anygemm.planner import transformer
from anygemm.planner.embedding import plan_embedding
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation
from anygemm.runtime.weight import Weight


class Task(NamedTuple):
    """Dispatches, and all their operands but "scratch"."""

    label: str
    dispatches: Sequence[Dispatch]
    operands: Mapping[str, Allocation]
    work: int = 0  # multiply-adds
    scratch_bytes: int = 0


class Pass:
    """Gathers tasks. The body reads "ids" and "places", and the head writes "logits"."""

    def __init__(
        self,
        engine: Engine,
        model: Architecture,
        weights: Weights,
        buffers: Mapping[str, Allocation],
        context: int,
    ) -> None:
        self.tasks: list[Task] = []
        self._plans: dict[QuantizedMatmul, Plan[QuantizedMatmul]] = {}
        self._engine, self._caps, self._model, self._weights = engine, engine.caps, model, weights
        self._buffers, self._context = {**buffers, "constants": weights.constants}, context

    def body(self, m: int, caches: Sequence[Allocation], depth: int, consecutive: bool) -> None:
        """Every layer, for tokens that see up to `depth` positions."""
        self._embed(m)
        for i, (layer, cache) in enumerate(zip(self._weights.layers, caches, strict=True)):
            self._buffers["cache"] = cache
            norm = self._norm(range(m), layer.attention_norm_weight, adds=i > 0)
            self._products("qkv", m, layer.qkv, "qkv", norm, layer.qkv_bias)
            self._rope(m, layer)
            self._attend(m, depth, consecutive)
            self._products("attention output", m, layer.attention_output, "branch")
            norm = self._norm(range(m), layer.feed_forward_norm_weight)
            self._products("gate and up", m, layer.gate_and_up, "gate_up", norm)
            self._down(m, layer)

    def head(self, tokens: range) -> None:
        """The logits of some tokens. It adds their last branch, so it may run only once."""
        norm = self._norm(tokens, self._weights.output_norm_weight)
        self._products("logits", len(tokens), self._weights.output, "logits", norm)

    def is_sound(self) -> bool:
        """Compile it, and check its fast kernels. If one fails, it must be gathered again."""
        engine = self._engine
        shaders = dict.fromkeys(it.shader for task in self.tasks for it in task.dispatches)
        engine.compile_ahead(shaders)
        return all(engine.sound_plan(op) is plan for op, plan in self._plans.items())

    @property
    def _sizes(self) -> transformer.Sizes:
        return {name: memory.nbytes for name, memory in self._buffers.items()}

    def _add(
        self, label: str, dispatches: Iterable[Dispatch], work: int = 0, scratch: int = 0
    ) -> None:
        self.tasks.append(Task(label, list(dispatches), dict(self._buffers), work, scratch))

    def _embed(self, m: int) -> None:
        table = self._weights.embedding
        rows = Strided("f32", 0, self._model.width, 1)
        dispatches = plan_embedding(
            Embedding(m, table._stored, Strided("f32", 0, 1, 1), rows), self._caps
        )
        self.tasks.append(Task("embedding", list(dispatches), self._operands(table, "residual")))

    def _norm(self, tokens: range, weight_at: int, adds: bool = True) -> Dispatch:
        width, epsilon = self._model.width, self._model.epsilon
        return transformer.plan_norm(
            tokens, width, adds, weight_at, epsilon, self._sizes, self._caps
        )

    def _rope(self, m: int, layer: Layer) -> None:
        model, norm_weight = self._model, layer.head_norm_weight
        shader = Rope(
            model.heads, model.adjacent, norm_weight is not None, self._caps.f16_subnormals
        )
        settings = self._context, norm_weight or 0, model.epsilon, self._sizes
        self._add("attention", [transformer.plan_rotation(m, shader, *settings)])

    def _attend(self, m: int, depth: int, consecutive: bool) -> None:
        heads = self._model.heads
        given, work = (
            (heads, self._context, self._sizes, self._caps),
            heads.work(m, depth),
        )
        if consecutive and (on_cores := transformer.plan_prompt_attention(m, *given)):
            self._add("attention", [on_cores], work)
            return
        splits = transformer.attention_splits(m, depth, heads, self._caps)
        scratch = transformer.attention_scratch(m, splits, heads)
        self._add("attention", transformer.plan_attention(m, splits, *given), work, scratch)

    def _down(self, m: int, layer: Layer) -> None:
        (w,) = layer.down
        plan = self._plan(m, w, Strided("f32", 0, w.shape[0], 1))
        self._add_product("down", w, "branch", plan, transformer.after_gate(plan, self._sizes))

    def _products(
        self,
        label: str,
        m: int,
        weights: Sequence[Weight],
        out: str,
        norm: Dispatch | None = None,
        bias_at: int | None = None,
    ) -> None:
        """From "x", which `norm` makes first, to neighbouring columns of `out`."""
        width, column = sum(w.shape[0] for w in weights), 0
        if norm and len(weights) > 1:
            self._add(label, [norm])
            norm = None
        for w in weights:
            bias = None if bias_at is None else Strided("f32", bias_at + column, 0, 1)
            plan = self._plan(m, w, Strided("f32", column, width, 1), bias)
            dispatches = transformer.after_norm(norm, plan) if norm else plan.dispatches
            self._add_product(label, w, out, plan, dispatches)
            column += w.shape[0]

    def _plan(
        self, m: int, w: Weight, y: Strided, bias: Strided | None = None
    ) -> Plan[QuantizedMatmul]:
        return self._engine.plan(
            QuantizedMatmul(m, w._stored, Strided("f32", 0, w.shape[1], 1), y, bias)
        )

    def _add_product(
        self,
        label: str,
        w: Weight,
        out: str,
        plan: Plan[QuantizedMatmul],
        dispatches: Sequence[Dispatch],
    ) -> None:
        self._plans[plan.problem], operands = plan, self._operands(w, out)
        self.tasks.append(Task(label, dispatches, operands, plan.problem.work, plan.scratch_bytes))

    def _operands(self, w: Weight, out: str) -> dict[str, Allocation]:
        slabs = w._slabs[()]
        return {**self._buffers, **slabs, "y": self._buffers[out], "bias": self._weights.constants}
