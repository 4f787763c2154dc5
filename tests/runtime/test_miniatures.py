"""Every family's miniature runs the op's own shader, and passes only if that is right."""

from dataclasses import replace
from functools import cache
from math import prod

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.functions import FUNCTIONS
from anygemm.core.op import BOOL, F16, F32, I8, I32, U8, TensorSpec
from anygemm.core.ops import sample as sampling
from anygemm.core.ops.attention import Attention, Causal, Contiguous, PassShape
from anygemm.core.ops.delta_net import DeltaNet
from anygemm.core.ops.elementwise import (
    PLACES,
    REDUCTIONS,
    RESULT,
    Elementwise,
    Gather,
    Pool,
    Rowwise,
    Slide,
)
from anygemm.core.ops.embedding import Embedding
from anygemm.core.ops.experts import Route, RoutedMatmul
from anygemm.core.ops.integer_matmul import IntegerMatmul
from anygemm.core.ops.matmul import (
    Convolution,
    Dense,
    DenseMatmul,
    Glu,
    QuantizedMatmul,
    RmsNorm,
    Strided,
)
from anygemm.core.ops.ordering import Merge, Scatter, Suppress
from anygemm.core.terms import Call, Read
from anygemm.core.views import View
from anygemm.formats import FORMATS
from anygemm.llm.kv_cache import Recurrent
from anygemm.ops.patches import Sliding, describe_convolution
from anygemm.planner.families import FAMILIES
from anygemm.planner.storage import plan_storage
from anygemm.runtime.verification import fault
from tests.delta_net_oracle import Layer
from tests.oracle import Sample, simulated

SIZES = 1, 2, 3, 4, 7, 16, 17, 64, 130


@cache
def engine():
    return simulated("nvidia")._engine()


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def shape_of(rng, *last):
    return (*(pick(rng, *SIZES) for _ in range(rng.integers(4 - len(last)))), *last)


def spec(rng, shape, *dtypes, broadcasts=True):
    """Contiguous half of the time, or else permuted, sliced, reversed or broadcast."""
    dtype = pick(rng, *dtypes or (F32, F16))
    if rng.integers(2) or not shape:
        return TensorSpec(View.contiguous(shape), dtype)
    own = [1 if broadcasts and not rng.integers(4) else size for size in shape]
    order = pick(rng, rng.permutation(len(own)), np.arange(len(own)))
    whole = View.contiguous(tuple(own[axis] + pick(rng, 0, 0, 3, 4) for axis in order))
    view = whole.permuted(*np.argsort(order)).indexed(tuple(slice(-size, None) for size in own))
    view = view.indexed(tuple(slice(None, None, pick(rng, 1, 1, 1, -1)) for _ in own))
    return TensorSpec(view.broadcast(shape), dtype)


def result(rng, shape, *dtypes):
    return spec(rng, shape, *dtypes, broadcasts=False)


def elementwise(rng):
    shape = shape_of(rng)
    xs = spec(rng, shape, BOOL), spec(rng, shape), spec(rng, shape)
    term = Call("where", (Read(0), Call("multiply", (Read(1), Read(2))), Read(2)))
    return Elementwise(result(rng, shape), xs, term)


def rowwise(rng):
    kind = pick(rng, "softmax", "log_softmax", "norm", "rms", "cumprod", *REDUCTIONS)
    shape = shape_of(rng, pick(rng, *SIZES, 2049, 8192, 20000, 20001))
    dtypes = (I32,) if kind in ("sum", "max", "min") and not rng.integers(3) else ()
    x = spec(rng, shape, *dtypes)
    if kind in REDUCTIONS:
        view, dtype = result(rng, (*shape[:-1], 1), *((I32,) if kind in PLACES else dtypes))
        return Rowwise(TensorSpec(view.broadcast(shape), dtype), (x,), kind, Read(0), Read(RESULT))
    scaled = Call("multiply", (Read(RESULT), Read(1)))
    return Rowwise(result(rng, shape), (x, spec(rng, shape)), kind, Read(0), scaled, 1e-5)


def gather(rng):
    shape, dtype = shape_of(rng, pick(rng, *SIZES)), pick(rng, F32, F16, I32, BOOL)
    table = spec(rng, (*shape, pick(rng, 1, 5, 100)), dtype)
    return Gather(result(rng, shape, dtype), (table, spec(rng, shape, I32)))


def pool(rng):
    slides = [Slide(pick(rng, 2, 3, 9), *rng.integers(1, 3, 2).tolist(), 1, 0) for _ in range(2)]
    planes, sides = (pick(rng, 1, 3), pick(rng, 1, 64)), [pick(rng, 17, 18, 56) for _ in slides]
    outs = [
        (side + it.before - (it.taps - 1) * it.dilation - 1) // it.stride + 1
        for side, it in zip(sides, slides, strict=True)
    ]
    x, y = spec(rng, (*planes, *sides)), result(rng, (*planes, *outs))
    return Pool(y, (x,), tuple(slides), pick(rng, False, True), pick(rng, False, True))


def merge(rng):
    shape, run = (pick(rng, 1, 3), pick(rng, 2, 17, 130)), pick(rng, 1, 2, 64)
    xs = spec(rng, shape, F32, F16, I32, BOOL), result(rng, shape, I32)
    return Merge(result(rng, shape, I32), xs[: min(run, 2)], run, pick(rng, False, True))


def scatter(rng):
    entries, count, width = (pick(rng, *SIZES) for _ in range(3))
    dtype, function = pick(rng, F32, I32), pick(rng, None, "add", "maximum")
    xs = (
        spec(rng, (entries, width), dtype),
        spec(rng, (count,), I32),
        spec(rng, (count, width), dtype),
    )
    return Scatter(result(rng, (entries, width), dtype), xs, function)


def suppress(rng):
    shape = pick(rng, 1, 3), pick(rng, *SIZES)
    xs = spec(rng, (*shape, 4), F32), spec(rng, shape[:1], I32)
    return Suppress(result(rng, shape, I32), xs, 100, 0.5)


def stored(rng):
    format, k = FORMATS[pick(rng, "Q4_K", "Q8_0", "F16", "IQ2_S")], pick(rng, 256, 768)
    return plan_storage(format, pick(rng, 5, 100, 4096), k, None, engine().caps)


def matrix(rng, rows, columns):
    (_, strides, offset), dtype = result(rng, (rows, columns))
    return Strided("f32" if dtype == F32 else "f16", offset, *strides)


def embedding(rng):
    m, w = pick(rng, *SIZES), stored(rng)
    return Embedding(m, w, Strided("f32", 3, pick(rng, 1, 2), 1), matrix(rng, m, w.k))


def quantized(rng):
    m, w = pick(rng, 1, 4, 16), stored(rng)
    prologue = pick(rng, None, RmsNorm(1e-5), Glu("silu", w.k), Glu("gelu", w.k + 1))
    x = matrix(rng, m, 2 * w.k + 4 if isinstance(prologue, Glu) else w.k)
    if isinstance(prologue, Glu):
        prologue = prologue._replace(up=prologue.up * x.column_stride)
    y, residual = matrix(rng, m, w.n)._replace(dtype="f32"), pick(rng, None, matrix(rng, m, w.n))
    return QuantizedMatmul(m, w, x, y, residual=residual, prologue=prologue)


def dense(rng):
    m, n, k = (pick(rng, *SIZES) for _ in range(3))
    return DenseMatmul(m, Dense(n, k, matrix(rng, n, k)), matrix(rng, m, k), matrix(rng, m, n))


def convolution(rng):
    x = spec(rng, (2, 3, pick(rng, 7, 40), pick(rng, 8, 41)))
    w, sliding = TensorSpec(View.contiguous((8, 3, 3, 3)), x.dtype), Sliding(*[(1, 1)] * 4, 1)
    return describe_convolution(w, x, None, None, sliding, 1 << 30, None, None).problems[0]


def attention(rng):
    tokens, size, dtype = pick(rng, 1, 40), pick(rng, 32, 64), pick(rng, F32, F16)
    q, y = (result(rng, (1, tokens, 2, size), dtype) for _ in "qy")
    k, v = (spec(rng, (1, 200, 1, size), dtype) for _ in "kv")
    return Attention(q, k, v, y, Contiguous(200 - tokens), pick(rng, None, Causal()))


def delta_net(rng):
    shape = pick(rng, PassShape(1, 0, 1, 0), PassShape(600, 2, 0, 0))
    layer = Layer(2, 1, 8, odd=pick(rng, False, True))
    return layer.op(shape, Recurrent(2, 8, 4).spec(3))


def sample(rng):
    logits = TensorSpec(View.contiguous((3, pick(rng, 80, 5003))), F32)
    return sampling.Sample(logits, 3, 3 * sampling.HEADER)


def integer(rng):
    m, n, k = pick(rng, 1, 9, 100), pick(rng, 5, 70), pick(rng, 16, 96)
    x, w = (TensorSpec(View.contiguous((2, it, k)), pick(rng, I8, U8)) for it in (m, n))
    return IntegerMatmul(TensorSpec(View.contiguous((2, m, n)), I32), (x, w))


def routed(rng):
    m, n, k = pick(rng, 1, 3, 40), pick(rng, 16, 48), pick(rng, 32, 256)
    stack = ag.weight(
        Sample.random("Q8_0", 4 * n, k).raw.reshape(4, n, -1), "Q8_0", (4, n, k), "sim:nvidia"
    )
    return ag.explain(np.ones((m, k), F32), stack, experts=np.zeros((m, 2), I32)).problem


def route(rng):
    m, experts = pick(rng, 1, 40), pick(rng, 8, 130)
    return Route(m, experts, pick(rng, 1, 4), Strided("f32", 0, experts, 1), pick(rng, False, True))


DRAWS = {
    RoutedMatmul: routed,
    Route: route,
    IntegerMatmul: integer,
    DeltaNet: delta_net,
    sampling.Sample: sample,
    Attention: attention,
    Elementwise: elementwise,
    Rowwise: rowwise,
    Gather: gather,
    Pool: pool,
    Merge: merge,
    Scatter: scatter,
    Suppress: suppress,
    Embedding: embedding,
    QuantizedMatmul: quantized,
    DenseMatmul: dense,
    Convolution: convolution,
}


def plans(family, count):
    return (engine().plan(DRAWS[family](np.random.default_rng(seed))) for seed in range(count))


def main_shader(plan):
    return next(it.shader for it in plan.dispatches if it.shader.name == plan.kernel)


@pytest.fixture
def bound(monkeypatch):
    """The dispatches that a check binds."""
    seen, bind = [], engine().bind
    monkeypatch.setattr(engine(), "bind", lambda its, memory: seen.extend(its) or bind(its, memory))
    return seen


@pytest.mark.parametrize("family", FAMILIES, ids=lambda it: it.__name__)
def test_the_same_shader_passes(family, bound):
    for plan in plans(family, 25):
        bound.clear()
        assert fault(engine(), plan) is None, plan.problem
        assert main_shader(plan) in [it.shader for it in bound], plan.problem


@pytest.mark.parametrize("family", [Elementwise, Rowwise, Gather, Pool, Embedding])
def test_any_layout_keeps_its_shader_and_is_small(family):
    for plan in plans(family, 300):
        small = plan.problem.miniature(plan.chosen)
        assert main_shader(engine().plan(small)) == main_shader(plan), plan.problem
        assert prod(small.outputs["y"].view.shape) < 1 << 18


def with_relu(shader):
    return {"operands": replace(shader.operands, y=replace(shader.operands.y, activation="relu"))}


def is_trivial(op):
    first = next(iter(op.inputs.values())).view
    return op.work < 4096 or first.shape[-1] < 4 or 0 in first.strides[-2:]


SABOTAGE = {
    DeltaNet: lambda it: {"config": replace(it.config, chunk=4)},
    Attention: lambda it: {"form": replace(it.form, factor=1.0)},
    Elementwise: lambda it: {"term": Call("where", (Read(0), Read(1), Read(2)))},
    Rowwise: lambda it: {"before": Call("abs", (Read(0),))},
    Gather: lambda it: {"indices": replace(it.indices, dtype="bool")},
    Pool: lambda it: {"slides": tuple(slide._replace(before=0) for slide in it.slides)},
    Embedding: lambda it: {"y": replace(it.y, activation="relu")},
    **dict.fromkeys([QuantizedMatmul, DenseMatmul, Convolution], with_relu),
}


@pytest.mark.parametrize("family", SABOTAGE, ids=lambda it: it.__name__)
def test_a_sabotaged_shader_fails(family, monkeypatch):
    plan = next(it for it in plans(family, 20) if it.splits == 1 and not is_trivial(it.problem))
    right, build = main_shader(plan), engine().compile
    wrong = replace(right, **SABOTAGE[family](right))
    monkeypatch.setattr(engine(), "compile", lambda it: build(wrong if it == right else it))
    assert "results were wrong" in fault(engine(), plan)


ONLY_INTEGERS = "left_shift", "right_shift", "hash"
ARITY = {"where": 3} | dict.fromkeys(
    [
        *("add", "subtract", "multiply", "divide", "remainder", "modulo", "power", "maximum"),
        *("minimum", "equal", "less", "less_equal", "greater", "greater_equal", "and", "or", "xor"),
        *ONLY_INTEGERS,
    ],
    2,
)
LOGIC = "and", "or", "xor", "not"
TESTS = "equal", "less", "less_equal", "greater", "greater_equal", "is_nan", "to_bool"
CASTS = {"to_i32": I32, "to_f32": F32, "to_i8": I8, "to_u8": U8}
ON_FLOATS = sorted(FUNCTIONS.keys() - {*ONLY_INTEGERS})
ON_INTEGERS = (
    *("add", "multiply", "divide", "remainder", "modulo", "negative", "less", "to_f32", "power"),
    *ONLY_INTEGERS,
)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((it, F32) for it in ON_FLOATS), *((it, I32) for it in ON_INTEGERS)]
)
def test_every_function_agrees_with_its_reference(name, dtype):
    view, count = View.contiguous((601,)), ARITY.get(name, 1)
    dtypes = [BOOL if name in LOGIC else dtype] * count
    dtypes[0] = BOOL if name == "where" else dtypes[0]
    gives = BOOL if name in LOGIC + TESTS else CASTS.get(name, dtype)
    xs, term = (
        tuple(TensorSpec(view, it) for it in dtypes),
        Call(name, tuple(map(Read, range(count)))),
    )
    assert fault(engine(), engine().plan(Elementwise(TensorSpec(view, gives), xs, term))) is None
