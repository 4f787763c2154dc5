"""All that sequences keep on the device: keys and values, and recurrent states."""

from anygemm.llm.kv_cache.cache import KvCache, Run, shape_of
from anygemm.llm.kv_cache.layers import Layer, LayerShape, Recurrent, layer_bytes

__all__ = [
    "KvCache",
    "Layer",
    "LayerShape",
    "Recurrent",
    "Run",
    "layer_bytes",
    "shape_of",
]
