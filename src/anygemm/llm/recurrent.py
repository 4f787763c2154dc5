"""The gated delta-net, as a step of a model's graph."""

from collections.abc import Mapping
from functools import partial

from anygemm.core.op import F32
from anygemm.core.ops.attention import PassShape
from anygemm.core.ops.delta_net import DeltaNet
from anygemm.graph.builder import Builder
from anygemm.graph.steps import Specs
from anygemm.graph.values import Value


def delta_net(g: Builder, shape: PassShape, epsilon: float, operands: Mapping[str, Value]) -> Value:
    """From the projections to just before the output's. `operands` are `DeltaNet`'s inputs."""
    g.label = "delta_net"
    make = partial(_op, shape._replace(depth=0), epsilon)  # every depth shares a plan
    return g.apply(make, {"y": (operands["gate"].shape, F32)}, **operands)[0]


def _op(shape: PassShape, epsilon: float, specs: Specs) -> DeltaNet:
    return DeltaNet(**specs, shape=shape, epsilon=epsilon)
