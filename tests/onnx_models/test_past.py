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


def decoder(body):
    inputs = "int64[1, T] input_ids, int64[1, S] attention_mask, int64[1, T] position_ids"
    inputs += ", float[1, 1, P, 16] pk, float[1, 1, P, 16] pv"
    signature = f"({inputs}) => (float[] logits, float[] present_k, float[] present_v)"
    constants = {"table": normal(70, 16, scale=0.3), "one": [1], "zero": 0.0, "lowest": -3e38}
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
    ("body", "place", "recordings"),
    [
        (WRITTEN_OUT.format(unseen="lowest"), np.asarray, 3),  # the trial's, and two lengths
        (GROUPED, np.asarray, 3),
        (GROUPED, lambda it: ag.asarray(it, "sim:minimal"), 3),
        (WRITTEN_OUT.format(unseen="zero"), np.asarray, 8),  # it ignores its mask
    ],
    ids=["written out", "grouped", "on the device", "not maskable"],
)
def test_a_growing_past_shares_recordings(body, place, recordings):
    data, pasts = decoder(body), normal(2, 1, 1, 60, 16)
    session = InferenceSession(data, "sim:minimal")
    for at in range(60, 68):
        feeds = {"input_ids": np.array([[at % 7]]), "position_ids": np.array([[at]])}
        feeds |= {
            "attention_mask": np.ones((1, at + 1), int),
            **dict(zip(PASTS, pasts, strict=True)),
        }
        wanted = expected(data, feeds)
        results = session.run(None, feeds | {name: place(feeds[name]) for name in PASTS})
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
        pasts = results[1:]
    assert len(session._recordings) == recordings
