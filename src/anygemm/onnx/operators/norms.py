"""Instance, group, RMS and Lp normalisation."""

from anygemm.graph.builder import Builder
from anygemm.graph.values import Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value, axis_of, one_of, require_within
from anygemm.onnx.operators.elementwise import cast, compute
from anygemm.onnx.operators.formulas import Formula, in_f32
from anygemm.onnx.operators.reductions import over_last_axes, reduced


def _group_norm(g: Builder, node: Node, x: Value, *affine: Value) -> Value:
    """Before opset 21, the scale and bias had one number for each group."""
    batch, channels = x.shape[:2]
    groups = node.get("num_groups", channels)
    if (
        groups < 1
        or channels % groups
        or any(it.shape not in ((channels,), (groups,)) for it in affine)
    ):
        raise ValueError(f"its channels, scale and bias do not fit {groups} groups")
    if not x.size:
        return x
    rows = g.reshape(x, (batch, groups, x.size // (batch * groups)))
    y = g.along_rows("norm", rows, 2, node.get("epsilon", 1e-5))
    for function, numbers in zip(("multiply", "add"), affine, strict=True):
        parts = (
            y
            if numbers.size == groups
            else g.reshape(y, (batch, channels, x.size // (batch * channels)))
        )
        y = g.lazy(compute(g, function, parts, g.reshape(numbers, (numbers.size, 1))))
    return g.reshape(y, x.shape)


def _rms_norm(g: Builder, node: Node, x: Value, gain: Value) -> Value:
    require_within(x, scale=gain)
    y = over_last_axes(
        g, "rms", x, axis_of(node.get("axis", -1), x.ndim), node.get("epsilon", 1e-5)
    )
    return compute(g, "multiply", cast(g, y, gain.dtype), gain)


def _length(g: Builder, x: Value, p: float, axes: list[int]) -> Formula:
    powers = abs(in_f32(g, x)).call("power", p)
    total = Formula(g, reduced(g, "sum", powers.value, axes))
    return total.call("sqrt") if p == 2 else total.call("power", 1 / p)


def _lp_norm(g: Builder, node: Node, x: Value) -> Value:
    length = _length(g, x, node.get("p", 2), [axis_of(node.get("axis", -1), x.ndim)])
    return (in_f32(g, x) / length.like(1).where(length.equals(0), length)).to(x.dtype).value


def _lp_pool(g: Builder, node: Node, x: Value) -> Value:
    return _length(g, x, node.get("p", 2), list(range(2, x.ndim))).to(x.dtype).value


_IN_F32 = {"epsilon": None, "stash_type": one_of(1)}

OPERATORS = {
    "InstanceNormalization": Operator(_group_norm, any_value("epsilon"), "f"),
    "GroupNormalization": Operator(_group_norm, _IN_F32 | any_value("num_groups"), "f"),
    "RMSNormalization": Operator(_rms_norm, _IN_F32 | any_value("axis"), "f"),
    "LpNormalization": Operator(_lp_norm, {"axis": None, "p": one_of(1, 2)}, "f"),
    "GlobalLpPool": Operator(_lp_pool, any_value("p"), "f"),
}
