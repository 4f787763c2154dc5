"""Weights in blocks of a few bits. They stay so on the device, as one of our formats."""

from dataclasses import replace

import numpy as np

from anygemm.core.op import F16, F32, I32, U8, Array
from anygemm.core.terms import Read
from anygemm.formats.nbits import name_of
from anygemm.graph.builder import Builder
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value, one_of
from anygemm.onnx.operators.products import product
from anygemm.onnx.operators.shapes import padded
from anygemm.planner.devices import builds_fragments

_BLOCK = 32


def _unpacked(data: Array, rows: int, bits: int) -> Array:
    """A byte for each code. The first of two lies in the low nibble."""
    data = data.reshape(rows, -1)
    return data if bits == 8 else np.stack([data & 15, data >> 4], axis=-1).reshape(rows, -1)


def _repacked(
    node: Node, data: Array, scales: Array, zeros: Array | None
) -> tuple[Array, str, int]:
    """The rows, format and K of a weight with exactly these values. K is filled up to a block."""
    n, bits, size = node.get("N"), node.get("bits", 4), node.get("block_size")
    count, centre = -(-node.get("K") // size), 1 << bits - 1
    if data.dtype != U8 or (data.size * 8, scales.size) != (n * count * size * bits, n * count):
        raise ValueError("its codes and scales do not fit K, N, bits and block_size")
    k, group = -(-node.get("K") // _BLOCK) * _BLOCK, min(size, _BLOCK)
    numbers = [scales.reshape(n, count)]
    if zeros is not None:
        zeros = (_unpacked(zeros, n, bits) if zeros.dtype == U8 else zeros).reshape(n, -1)
        if (zeros[:, :count] != centre).any():
            numbers.append((centre - zeros[:, :count].astype(F32)) * numbers[0])

    def in_blocks(array: Array, each: int) -> Array:
        array = array[:, : k // each]
        return np.pad(array, ((0, 0), (0, k // each - array.shape[1]))).reshape(n, k // _BLOCK, -1)

    is_gguf = scales.dtype == F16 and group == _BLOCK and len(numbers) == 1
    head = np.concatenate([in_blocks(it.repeat(size // group, 1), group) for it in numbers], -1)
    head = np.ascontiguousarray(head, F16 if is_gguf else F32).view(U8)
    codes = in_blocks(_unpacked(data, n, bits), 1)
    codes = codes[..., :16] | codes[..., 16:] << 4 if bits == 4 else codes ^ 0x80
    format = f"Q{bits}_0" if is_gguf else name_of(bits, group, len(numbers) > 1)
    return np.concatenate([head, codes], axis=-1).reshape(n, -1), format, k


def _is_worth_decoding(g: Builder, tokens: int, rows: int) -> bool:
    """So many tokens would each decode it again. The decoded copy is no larger than a few of x."""
    return g.caps.kind != "cpu" and tokens >= max(rows // 4, 256)


def _product(
    g: Builder,
    node: Node,
    x: Value,
    data: Array,
    scales: Array,
    zeros: Array | None = None,
    order: Array | None = None,
    bias: Value | None = None,
) -> Value:
    if x.shape[-1] != node.get("K") or (bias is not None and bias.shape != (node.get("N"),)):
        raise ValueError("its input or its bias does not fit K and N")
    if (
        order is not None
        and (order != np.arange(order.size, dtype=I32) // node.get("block_size")).any()
    ):
        raise ValueError("its g_idx reorders the blocks, which anygemm does not")
    settings = tuple(node.get(it) for it in ("K", "N", "bits", "block_size"))
    arrays = [it for it in (data, scales, zeros) if it is not None]
    weight = g.stored(settings, arrays, lambda: _repacked(node, data, scales, zeros))
    x = padded(g, x, x.ndim - 1, 0, weight.shape[1] - x.shape[-1], 0)
    if _is_worth_decoding(g, x.size // weight.shape[1], weight.shape[0]):
        rows = g.embedding(np.arange(weight.shape[0], dtype=I32), weight, g.held(x.dtype, True))
        columns = g.transpose(replace(rows, dtype=x.dtype), [1, 0])
        # Few-bit weights lose nothing that matters to `split`, unless the node insists on f32.
        splits = builds_fragments(g.caps) and node.get("accuracy_level", 0) != 1
        precision = g.precision or ("split" if splits else "f32")
        if g.held(x.dtype, True) == F32 and precision == "f32":  # `packed` gains a tenth by it
            columns = Lazy(columns.shape, x.dtype, Read(g.copy(columns, F32)))
        return product(g, x, columns, bias, precision=precision)
    may_round = g.halved or x.dtype == F16 or node.get("accuracy_level", 0) > 1
    return g.linear(x, weight, bias, precision="f16" if may_round else "f32")


OPERATORS = {
    "com.microsoft.MatMulNBits": Operator(
        _product,
        {
            **any_value("K", "N", "accuracy_level"),
            "bits": one_of(4, 8),
            "block_size": one_of(16, 32, 64, 128, 256),
            "weight_prepacked": one_of(0),
        },
        "f",
        on_host=[1, 2, 3, 4],
    ),
}
