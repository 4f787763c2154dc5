"""Decoding with a past, token by token, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import anygemm as ag
from anygemm.onnx import InferenceSession
from tests.onnx_models.graphs import expected, model, normal

PASTS = "past_key_values.0.key", "past_key_values.0.value"
WRITTEN_OUT = """
    e = Gather(table, input_ids)  at = Gather(table, position_ids)  x = Add(e, at)
    q = Unsqueeze(x, one)  w = Tanh(q)
    present_k = Concat<axis=2>(pk, q)  present_v = Concat<axis=2>(pv, w)
    seen = Cast<to=9>(attention_mask)  penalty = Where(seen, zero, {unseen})
    t = Transpose<perm=[0, 1, 3, 2]>(present_k)  s = MatMul(q, t)  m = Add(s, penalty)
    p = Softmax(m)  logits = MatMul(p, present_v)
"""
GROUPED = """
    x = Gather(table, input_ids)  w = Tanh(x)
    ones = ReduceSum<keepdims=0>(attention_mask, one)  less = Sub(ones, one)
    last = Cast<to=6>(less)
    length = Shape<start=1>(attention_mask)  total = Cast<to=6>(length)
    logits, present_k, present_v = com.microsoft.GroupQueryAttention
        <num_heads=1, kv_num_heads=1, do_rotary=1>(x, x, w, pk, pv, last, total, cos, sin)
"""

UNTOLD = """
    length = Shape<start=2, end=3>(pk)  total = Add(length, one)  first = Sub(one, one)
    at = {positions}  e = Gather(table, input_ids)  x = Add(e, at)
    q = Unsqueeze(x, one)  w = Tanh(q)
    present_k = Concat<axis=2>(pk, q)  present_v = Concat<axis=2>(pv, w)
    a = Squeeze(first)  b = Squeeze(total)  c = Squeeze(one)  keys = Range(a, b, c)
    back = Sub(length, keys)  bias = Gather(cos, back)  sums = ReduceSum<keepdims=0>(bias, one)
    t = Transpose<perm=[0, 1, 3, 2]>(present_k)  s = MatMul(q, t)  m = Add(s, sums)
    p = Softmax(m)  logits = MatMul(p, present_v)
"""
FUSED = """
    length = Shape<start=2, end=3>(pk)  at = Gather(table, length)  e = Gather(table, input_ids)
    x = Add(e, at)  w = Tanh(x)
    logits, present_k, present_v = com.microsoft.MultiHeadAttention<num_heads=1>
        (x, x, w, , , , pk, pv)
"""
TOLD = {"attention_mask": "int64[1, S]", "position_ids": "int64[1, T]"}


def decoder(body, told):
    inputs = ", ".join(["int64[1, T] input_ids", *(f"{it} {name}" for name, it in told.items())])
    inputs += ", float[1, 1, P, 16] pk, float[1, 1, P, 16] pv"
    signature = f"({inputs}) => (float[] logits, float[] present_k, float[] present_v)"
    constants = {"table": normal(128, 16, scale=0.3), "one": [1], "zero": 0.0, "lowest": -3e38}
    turns = normal(128, 8)
    proto = onnx.load_from_string(
        model(signature, body, cos=np.cos(turns), sin=np.sin(turns), **constants)
    )
    names = dict(zip(("pk", "pv"), PASTS, strict=True))
    for it in proto.graph.input:
        it.name = names.get(it.name, it.name)
    for node in proto.graph.node:
        node.input[:] = [names.get(it, it) for it in node.input]
    return proto.SerializeToString()


@pytest.mark.parametrize(
    ("body", "told", "place", "recordings"),
    [
        (WRITTEN_OUT.format(unseen="lowest"), TOLD, np.asarray, 3),  # the trial's, and two lengths
        (GROUPED, TOLD, np.asarray, 3),
        (GROUPED, TOLD, lambda it: ag.asarray(it, "sim:minimal"), 3),
        (WRITTEN_OUT.format(unseen="zero"), TOLD, np.asarray, 8),  # it ignores its mask
        (UNTOLD.format(positions="Slice(table, length, total)"), {}, np.asarray, 3),
        (
            UNTOLD.format(positions="Gather(table, cache_position)"),
            {"cache_position": "int64[T]"},
            np.asarray,
            3,
        ),
        (FUSED, {}, np.asarray, 3),
    ],
    ids=["written out", "grouped", "on the device", "not maskable", "untold", "counted", "fused"],
)
def test_a_growing_past_shares_recordings(body, told, place, recordings):
    data, pasts = decoder(body, told), normal(2, 1, 1, 60, 16)
    session = InferenceSession(data, "sim:minimal")
    for at in range(60, 68):
        known = {"position_ids": [[at]], "cache_position": [at], "attention_mask": [[1] * (at + 1)]}
        feeds = {"input_ids": np.array([[at % 7]]), **{it: np.array(known[it]) for it in told}}
        feeds |= dict(zip(PASTS, pasts, strict=True))
        wanted = expected(data, feeds)
        results = session.run(None, feeds | {name: place(feeds[name]) for name in PASTS})
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
        pasts = results[1:]
    assert len(session._recordings) == recordings
