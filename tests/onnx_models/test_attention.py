"""Attention written out, and the operators of ONNX Runtime's optimisers, against ONNX Runtime."""

import numpy as np
import pytest

from anygemm.core.errors import UnsupportedModelError
from anygemm.onnx import InferenceSession
from anygemm.planner.attention import Attentions
from tests.onnx_models.graphs import agrees, encoder, model, normal, tokens

TYPES = {"float32": "float", "int32": "int32", "int64": "int64", "bool": "bool"}


def check(body, feeds, outputs="y", device="sim:minimal", precision=None, **constants):
    inputs = ", ".join(f"{TYPES[it.dtype.name]}[] {name}" for name, it in feeds.items())
    results = ", ".join(it if " " in it else f"float[] {it}" for it in outputs.split(", "))
    data = model(f"({inputs}) => ({results})", body.replace("ms.", "com.microsoft."), **constants)
    return agrees(data, feeds, device, precision)


def some(**shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(("device", "precision"), [("sim:nvidia", "f16"), ("sim:minimal", None)])
def test_an_encoders_attention_is_one_step(device, precision):
    kinds = agrees(encoder(), tokens(2, 20), device, precision)
    assert (kinds.count("attention"), kinds.count("rows")) == (1, 1)


@pytest.mark.parametrize(
    ("scores", "is_one_step"),
    [
        ("m = Mul(s, half)", True),
        ("m = Add(s, bias)", True),
        ("m = Where(seen, s, lowest)", True),
        ("h = Where(seen, s, lowest)  m = Add(h, bias)", True),
        ("m = Where(seen, s, half)", False),
        ("m = Abs(s)", False),
        ("m = Transpose<perm=[0, 2, 1]>(s)", False),
    ],
)
def test_only_attention_is_taken_for_attention(scores, is_one_step):
    body = f"n = Softmax(k)  t = Transpose<perm=[0, 2, 1]>(n)  s = MatMul(q, t)  {scores}"
    feeds = some(q=(2, 5, 8), k=(1, 5, 8), v=(2, 5, 4)) | {"seen": np.tri(5, k=-1, dtype=bool)}
    constants = {"half": 0.5, "lowest": -3e38, "bias": normal(5, 5)}
    body += "  p = Softmax(m)  y = MatMul(p, v)"
    assert ("attention" in check(body, feeds, **constants)) == is_one_step


@pytest.mark.parametrize("device", ["sim:nvidia", "sim:minimal"])
def test_attention_over_an_images_pixels_is_one_step(device, monkeypatch):
    planned, own = [], Attentions.schedule
    monkeypatch.setattr(Attentions, "schedule", lambda *it: planned.append(it[3]) or own(*it))
    body = """t = Transpose<perm=[0, 1, 3, 2]>(q)  s = MatMul(t, k)  m = Add(s, bias)
        p = Softmax(m)  u = Transpose<perm=[0, 1, 3, 2]>(p)  y = MatMul(v, u)"""
    feeds = some(q=(2, 2, 4, 20), k=(2, 2, 4, 140), v=(2, 2, 6, 140))
    kinds = check(body, feeds, device=device, bias=normal(140))
    assert kinds.count("attention") == 1 and "rows" not in kinds
    assert planned[0].kernel.name == "attend_sliced"


@pytest.mark.parametrize("mask", [[5, 3], [5, 4, 0, 1], [[1, 1, 1, 0, 1], [1, 0, 1, 1, 0]]])
def test_attention_with_its_projection(mask):
    feeds = some(x=(2, 3, 6), past=(2, 2, 2, 2, 4), added=(1, 2, 3, 5)) | {"mask": np.int32(mask)}
    body = "y, present = ms.Attention<num_heads=2, unidirectional=1>(x, w, b, mask, past)"
    check(body, feeds, "y, present", w=normal(6, 24), b=normal(24))


@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention(causal):
    feeds = some(q=(2, 3, 8), k=(2, 3, 8), v=(2, 3, 8), pk=(2, 2, 2, 4), pv=(2, 2, 2, 4))
    feeds |= some(added=(1, 2, 3, 5)) | {"mask": np.int32([[1, 1, 1, 1, 0], [1, 0, 1, 1, 1]])}
    node = f"ms.MultiHeadAttention<num_heads=2, unidirectional={causal}>"
    check(f"y, a, c = {node}(q, k, v, b, mask, added, pk, pv)", feeds, "y, a, c", b=normal(24))


def test_inputs_for_beam_search_are_refused_at_load():
    body = "y = com.microsoft.MultiHeadAttention<num_heads=1>(x, x, x, , , , , , n)"
    with pytest.raises(UnsupportedModelError, match="more than 8 inputs"):
        InferenceSession(model("(float[] x, int32[] n) => (float[] y)", body), "sim:minimal")


def test_cross_attention_takes_keys_by_head():
    feeds = some(q=(2, 3, 8), k=(2, 2, 5, 4), v=(2, 2, 5, 4))
    check("y = ms.MultiHeadAttention<num_heads=2, scale=0.3>(q, k, v, b)", feeds, b=normal(24))


@pytest.mark.parametrize(
    ("held", "count", "last", "more"),
    [
        (0, 4, [3, 3], ""),
        (0, 4, [3, 3], ", local_window_size=2, softcap=2.0"),
        (4, 1, [4, 2], ", local_window_size=3, rotary_interleaved=1"),
        (3, 2, [4], ", smooth_softmax=1"),
    ],
)
def test_group_query_attention(held, count, last, more):
    batch = len(last)
    feeds = some(x=(batch, count, 128), pk=(batch, 2, held, 16), pv=(batch, 2, held, 16))
    feeds |= {"last": np.int32(last), "total": np.array(held + count, np.int32)}
    node = f"ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1{more}>"
    body, turns = f"y, k, v = {node}(x, , , pk, pv, last, total, cos, sin)", normal(9, 8)
    check(body, feeds, "y, k, v", cos=np.cos(turns), sin=np.sin(turns))


@pytest.mark.parametrize("positions", [[2], [[0, 4, 1], [3, 3, 8]]])
def test_rope(positions):
    body = "y = ms.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, at, cos, sin)"
    feeds, turns = some(x=(2, 3, 16)) | {"at": np.int64(positions)}, normal(9, 2)
    check(body, feeds, cos=np.cos(turns), sin=np.sin(turns))


@pytest.mark.parametrize(
    "body",
    [
        "n, , , t = ms.SkipLayerNormalization(x, z, g, b, g)  y = Mul(n, t)",
        "n, , , t = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, z, g, b)  y = Mul(n, t)",
        "y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)",
        "a = ms.BiasGelu(x, b)  c = ms.FastGelu(a, b)  d = ms.QuickGelu(c)  y = ms.Gelu(d)",
        "y = ms.FusedMatMul<alpha=0.5, transB=1>(x, z)",
        "y = ms.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, z)",
        'y = ms.FusedGemm<transB=1, activation="LeakyRelu", activation_alpha=0.3>(t0, t0)',
        'y = ms.FusedConv<activation="Clip", activation_params=[0.0, 1.0]>(x, w)',
        "y, count = ms.EmbedLayerNormalization(ids, ids, t0, t0, t0, g, b, ids)",
    ],
)
def test_a_fused_operator(body):
    feeds = some(x=(2, 3, 8), z=(2, 3, 8)) | {"ids": np.int32([[1, 1, 0], [1, 0, 0]])}
    constants = some(g=(8,), b=(8,), t0=(4, 8), w=(2, 3, 2))
    check(body, feeds, "y, int32[] count" if "count" in body else "y", **constants)


def test_a_constant_mask_over_a_whole_row_stays_finite_in_f16():
    mask = np.where(np.tri(4, k=-1), 0, np.finfo(np.float32).min).astype(np.float32)
    body = "s = MatMul(x, w)  m = Add(s, mask)  y = Softmax(m)"
    check(body, some(x=(4, 4)), precision="f16", w=normal(4, 4), mask=mask)


def test_an_rms_norm_written_out_in_f16_may_pass_its_range():
    body = "h = Cast<to=10>(x)  s = Mul(h, h)  m = ReduceMean(s, last)  e = Add(m, tiny)"
    body += "  r = Sqrt(e)  n = Div(h, r)  y = Cast<to=1>(n)"
    feeds, constants = {"x": normal(2, 8, scale=900)}, {"last": [-1], "tiny": np.float16(1e-4)}
    assert check(body, feeds, precision="f16", **constants)[0] == "rows"
