"""What a model holds and needs, found by a dry trace of its function over its file's header."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.errors import ArgumentError, FormatError, UnsupportedModelError, warn_caller
from anygemm.core.op import I32, Op
from anygemm.core.ops.attention import PAGE, PassShape
from anygemm.gguf_file.tensors import TensorInfo
from anygemm.graph.builder import Builder
from anygemm.graph.values import Value
from anygemm.llm.architecture import Keys
from anygemm.llm.blocks import Blocks, Caches, Pass
from anygemm.llm.kv_cache import KvCache, Layer
from anygemm.llm.models import ENCODERS, MODELS
from anygemm.llm.weights import Inventory, Names, Role, Source

_USUAL_CONTEXT = 4096
_TRACED = 64  # tokens
_NO_DEVICE = Caps("no device", "sim", "simulated", "other", "", 0, max_bindings=16)
_NOT_MODELS = {
    "adapter": "a LoRA adapter. Merge it into its base model with llama-export-lora",
    "mmproj": "the image or audio encoder of a model. Load the model's other file",
    "imatrix": "an importance matrix for llama-quantize. Load the model itself",
}


class Header(Protocol):
    @property
    def metadata(self) -> Mapping[str, Any]: ...

    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...


@dataclass(frozen=True)
class Outline:
    keys: Keys
    vocabulary: int
    context: int
    layers: list[Layer]  # those that keep anything
    weights: dict[Names, tuple[Role, int]]  # with their bytes, in the order of use
    constant_bytes: int
    token_bytes: list[int]  # of each buffer that a pass works in, for one token

    @property
    def trained_context(self) -> int:
        return self.keys.count("context_length")

    @property
    def is_encoder(self) -> bool:
        return self.keys.architecture in ENCODERS

    def require_logits(self) -> None:
        if self.is_encoder:
            raise ArgumentError(
                f"A {self.keys.architecture} model has no logits and writes no text. Use `embed`."
            )

    def hidden(self, g: Builder, weights: Source, caches: Caches, tokens: Pass) -> Value:
        net = Blocks(g, self.keys, weights, caches, self.context, tokens)
        return MODELS[self.keys.architecture](net)

    def logits(self, g: Builder, weights: Source, cache: KvCache, tokens: Pass) -> Value:
        """An encoder has none, and gives its hidden states."""
        caches = caches_in(g, cache, tokens)
        net = Blocks(g, self.keys, weights, caches, self.context, tokens)
        return _head(net, MODELS[self.keys.architecture](net))


def caches_in(g: Builder, cache: KvCache, tokens: Pass) -> Caches:
    def operands(number: int, _: Layer) -> tuple[Value, Value]:
        table = g.slice(tokens.page_table, 0, cache.table_part(number, tokens.shape))
        return g.state(*cache.layer(number)), table

    return operands


def read_outline(header: Header, context: int | None = None) -> Outline:
    """Raises for any model that would not be run exactly as its file describes it."""
    keys = require_family(header.metadata)
    context = _context(context, keys.count("context_length"))
    trace = _DryTrace(header, keys, context, PassShape(_TRACED, 1, 0, context))
    g, inventory = trace.net.g, trace.inventory
    _head(trace.net, trace.hidden)
    sizes = g.buffer_sizes({"hidden": trace.hidden})
    if unused := inventory.unused:
        raise UnsupportedModelError(
            f"The model has tensors that anygemm's {keys.architecture} would leave out, such as "
            f"{unused[0]!r:.80}, so its answers would be wrong. Use a plain {keys.architecture} "
            "model."
        )
    for doubt in sorted(inventory.doubts):
        warn_caller(doubt, UserWarning)
    weights = {
        names: (role, sum(header.tensors[name].nbytes for name in names))
        for names, role in inventory.roles.items()
    }
    return Outline(
        keys,
        trace.net.rows_of("token_embd"),
        context,
        list(trace.layers.values()),
        weights,
        inventory.constant_bytes,
        [-(-size // _TRACED) for size in sizes],
    )


def ops_without_weights(header: Header, shape: PassShape) -> list[Op]:
    """Those of a pass of any depth, in order."""
    trace = _DryTrace(header, require_family(header.metadata), shape.depth, shape)
    steps = trace.net.g.steps({"hidden": trace.hidden})
    bare = (step for step in steps if step.kind == "op" and not getattr(step, "weight", None))
    return [job.op for step in bare for job in step.jobs(_NO_DEVICE)]


class _DryTrace:
    """A family's function, run with stand-ins for its weights and caches."""

    def __init__(self, header: Header, keys: Keys, context: int, shape: PassShape) -> None:
        g, self.inventory = Builder(_NO_DEVICE), Inventory(header.tensors)
        self.layers: dict[int, Layer] = {}
        ids, table = g.input("ids", (shape.tokens,), I32), shape.table_spec.view.shape
        tokens = Pass(shape, ids, g.input("table", table, I32), None, ids)
        self.net = Blocks(g, keys, self.inventory, self._cache, context, tokens)
        self.hidden = MODELS[keys.architecture](self.net)

    def _cache(self, number: int, layer: Layer) -> tuple[Value, Value]:
        if self.layers.setdefault(number, layer) != layer:
            raise FormatError(f"A layer shares the cache of layer {number}, and has other heads.")
        tokens = self.net.tokens
        view, dtype = layer.spec(-(-tokens.shape.depth // PAGE))
        return self.net.g.input(f"cache {number}", view.shape, dtype), tokens.page_table


def _head(net: Blocks, hidden: Value) -> Value:
    if net.keys.architecture in ENCODERS:
        return hidden
    name = "output" if net.has("output") else "token_embd"
    logits = net.linear(hidden, name, net.rows_of("token_embd"))
    if cap := net.keys.real("final_logit_softcapping", 0.0):
        return net.scaled(net.g.elementwise("tanh", net.scaled(logits, 1 / cap)), cap)
    return logits


def require_family(metadata: Mapping[str, Any]) -> Keys:
    name, kind = metadata.get("general.architecture"), metadata.get("general.type")
    if isinstance(kind, str) and kind in _NOT_MODELS:
        raise UnsupportedModelError(f"The file is not a model, but {_NOT_MODELS[kind]}.")
    if not isinstance(name, str) or name not in MODELS:
        raise UnsupportedModelError(
            f"The model's architecture is {name!r:.60}, and anygemm runs {', '.join(MODELS)}. "
            "Its matrices still work with `open_gguf` and `linear`."
        )
    own = {key: value for key, value in metadata.items() if key.startswith(f"{name}.")}
    return Keys(own, name)


def _context(context: Any, trained: int) -> int:
    if context is None:
        return min(trained, _USUAL_CONTEXT)
    if isinstance(context, bool) or not isinstance(context, int | np.integer) or context < 1:
        raise ArgumentError(f"context must be a positive number of tokens, not {context!r:.60}.")
    if context > trained:
        raise ArgumentError(
            f"context is {context:,}, and the model was trained on {trained:,} tokens. "
            "Past that its answers fall apart, so ask for no more."
        )
    return int(context)
