"""What `make compilers` compiles. A case runs or plans ops on a device that only compiles."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product as product_of
from pathlib import Path

import numpy as np

import anygemm as ag
from anygemm.bench.dry_run import Setup, plan_product
from anygemm.core.errors import KernelError
from anygemm.core.op import F32, I8, I32, U8, DType, TensorSpec
from anygemm.core.ops.attention import (
    Attention,
    Causal,
    HeadNorm,
    Paged,
    PassShape,
    Rope,
    cache_spec,
)
from anygemm.core.ops.delta_net import state_spec
from anygemm.core.ops.elementwise import Pool, Slide
from anygemm.core.ops.integer_matmul import IntegerMatmul
from anygemm.core.ops.ordering import Merge, Scatter, Suppress
from anygemm.core.ops.sample import Draw
from anygemm.core.views import View
from anygemm.formats import FORMATS
from anygemm.graph.builder import Builder
from anygemm.graph.experts import Stack, routed_feed_forward
from anygemm.graph.memory import Workspace
from anygemm.llm.kv_cache import Run
from anygemm.llm.network import Network
from anygemm.runtime.internals import engine_of
from tests.delta_net_oracle import Layer
from tests.llm.families import CASES, write_family
from tests.llm.models import write_model

Case = Callable[[ag.Device], object]

# Formats that decode in different ways, and the numbers of tokens that each meets.
PRODUCTS = {
    "Q4_K": (1, 4, 8, 16, 64, 512),
    "Q6_K": (1, 4, 512),
    "Q8_0": (1, 32),
    "IQ2_XS": (1, 512),
    "MXFP4": (2,),
    "F16": (1, 512),
}


def product(device: ag.Device, format: str, m: int, n=4096, k=14336, **options) -> None:
    plan_product(format, m, n, k, Setup(device, **options))


def dense(
    device: ag.Device, dtype: str, m: int, n: int, k: int, transposed=False, **options
) -> None:
    a, b = (
        np.empty((m, k), dtype),
        np.empty((n, k), dtype).T if transposed else np.empty((k, n), dtype),
    )
    ag.explain(ag.matmul, a, b, device=device, **options)


def pipelined(device: ag.Device) -> None:
    """No rule chooses it off Hopper, and only some element orders allow it."""
    with suppress(KernelError):
        for k in (64, 1000):
            dense(device, "float16", 1000, 1000, k, kernel="pipelined")
        large = ag.empty((4096, 4096), np.float16, device)  # an array is cut too small for bands
        ag.explain(large, large, kernel="pipelined")


def convolution(device: ag.Device, dtype: str, groups: int) -> None:
    x, w = np.empty((1, 128, 80, 80), dtype), np.empty((128, 128 // groups, 3, 3), dtype)
    ag.explain(ag.conv2d, x, w, padding=1, groups=groups, device=device)


def model(device: ag.Device, architecture: str) -> None:
    """A prompt, a token, and a step of several sequences, deep enough that attention is split."""
    sizes = {"layers": 1, "width": 512, "hidden": 512, "heads": 8, "kv_heads": 2, "head": 128}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        if architecture in CASES:
            write_family(path, architecture, CASES[architecture] | {"context_length": 4096})
        else:
            write_model(path, architecture, "Q4_K", context=4096, **sizes)
        with ag.open_gguf(path) as file:
            network = Network(file, device, progress=False)
            network.prompt(np.zeros(2048, int))
            network.step([0], [0], [2048])
            draws = [Draw(0, 1, temperature=0), Draw(0, 1, top_k=40, top_p=0.9, logprobs=2)]
            for slot, draw in enumerate(draws, 8):
                network.sample([0], [Run(slot, 0, 1)], [0], lambda _, draw=draw: [draw])
            network.step([0] * 8, range(8), [2049, *[0] * 7])


def attention(device: ag.Device, heads: int, kv_heads: int, size: int, format: str) -> None:
    """A prompt beside single tokens, a shallow step, a deep one of several, and drafts."""

    def floats(*shape: int) -> TensorSpec:
        return TensorSpec(View.contiguous(shape), F32)

    options = {
        "norm": HeadNorm(floats(size), floats(size), 1e-6),
        "rope": Rope(floats(4096, size), False),
    }
    shapes = (512, 2, 4, 4096), (1, 0, 1, 256), (8, 0, 8, 4096), (12, 2, 0, 512)
    for shape in (PassShape(*it) for it in shapes):
        q, k = (floats(shape.tokens, count, size) for count in (heads, kv_heads))
        kv = Paged(cache_spec(64, kv_heads, size, format), shape.table_spec, shape)
        engine_of(device).plan(Attention(q, k, k, q, kv, Causal(), **options))


def image_operations(device: ag.Device) -> None:
    """As an ONNX graph lays them out: filters last, and heads along their tokens."""
    for size, stride, side, filters in product_of((1, 3), (1, 2), (20, 80), (16, 128)):
        x = ag.empty((1, 64, side * stride, side * stride), "float32", device)
        w = ag.empty((64, size, size, filters), "float32", device).transpose(3, 0, 1, 2)
        ag.explain(ag.conv2d, x, w, stride=stride, padding=size // 2)
    w = ag.empty((64, 1, 7, 7), "float32", device)
    ag.explain(ag.conv2d, x, w, padding=3, groups=64)
    heads = ag.empty((8, 32, 400), "float32", device).transpose(0, 2, 1)
    ag.attention(heads, heads, heads)


def tensor_operations(device: ag.Device, dtype: str) -> None:
    q, k = (ag.empty((heads, 512, 128), dtype, device) for heads in (8, 2))
    ag.layer_norm(q * 2, k[0, 0])[..., 1:].argmax(-1)
    ag.attention(q, k, k, ag.empty((512, 512), bool, device), causal=True)
    ag.attention(q[:, :1], k, k)


def pool(device: ag.Device) -> None:
    x, y = (TensorSpec(View.contiguous((1, 64, side, side)), F32) for side in (80, 40))
    engine_of(device).plan(Pool(y, (x,), (Slide(3, 2, 1, 1, 1),) * 2, False, False))


def integer_product(device: ag.Device) -> None:
    x, w = (TensorSpec(View.contiguous((1, 512, 384)), it) for it in (U8, I8))
    engine_of(device).plan(IntegerMatmul(TensorSpec(View.contiguous((1, 512, 512)), I32), (x, w)))


def ordering(device: ag.Device) -> None:
    def spec(dtype: DType, *shape: int) -> TensorSpec:
        return TensorSpec(View.contiguous(shape), dtype)

    scores, order = spec(F32, 80, 8400), spec(I32, 80, 8400)
    for op in (
        Merge(order, (scores, order), 64, True),
        Scatter(scores, (scores, spec(I32, 9), spec(F32, 9, 8400)), "add"),
        Suppress(order, (spec(F32, 80, 8400, 4), spec(I32, 80)), 300, 0.5),
    ):
        engine_of(device).plan(op)


def delta_net(device: ag.Device) -> None:
    """Qwen3.5-9B's: a prompt beside single tokens, and a step."""
    for shape in (PassShape(512, 2, 4, 0), PassShape(8, 0, 8, 0)):
        engine_of(device).plan(Layer(32, 16, 128).op(shape, state_spec(8, 32, 128, 4)))


def experts(device: ag.Device, m: int, precision=None) -> None:
    """A routed feed-forward in which 8 of 32 experts are chosen."""
    g, stacks = Builder(Workspace(engine_of(device)), precision=precision), []
    for format, n, k in (("Q4_K", 512, 2048), ("Q6_K", 2048, 256)):
        raw = np.zeros((32, n, FORMATS[format].row_bytes(k)), np.uint8)
        stacks.append(Stack(ag.weight(raw, format, (32, n, k), device)))
    h, logits = g.input("h", (m, 2048), F32), g.input("logits", (m, 32), F32)
    x = g.rms_norm(h, np.ones(2048, F32), 1e-6)
    g.compile({"y": routed_feed_forward(g, x, logits, 8, stacks[:1], stacks[1], residual=h)})


def cases() -> dict[str, Case]:
    found: dict[str, Case] = {
        f"product {format} M={m}": partial(product, format=format, m=m)
        for format, ms in PRODUCTS.items()
        for m in ms
    }
    for format, m in (("Q4_K", 1), ("Q6_K", 1), ("Q4_K", 8), ("Q4_K", 512), ("Q6_K", 512)):
        found[f"product {format} M={m} int8"] = partial(
            product, format=format, m=m, precision="int8"
        )
    for dtype in ("float16", "float32"):
        for m, n, k, transposed in (
            (4096, 4096, 4096, False),
            (384, 1280, 2560, True),
            (513, 1025, 67, False),
            (4, 4096, 4096, False),
            (1, 1, 1 << 24, False),
        ):
            own = partial(dense, dtype=dtype, m=m, n=n, k=k, transposed=transposed)
            found[f"product {dtype} {m}x{n}x{k}"] = own
        found[f"convolution {dtype}"] = partial(convolution, dtype=dtype, groups=1)
    for precision in ("split", "f16"):
        own = partial(dense, dtype="float32", m=4096, n=4096, k=4096, precision=precision)
        found[f"product float32 as {precision}"] = own
    found["product float16 pipelined"] = pipelined
    found["convolution depthwise"] = partial(convolution, dtype="float32", groups=128)
    for size, format in ((64, "f16"), (128, "f16"), (128, "q8_0"), (256, "f16"), (512, "f16")):
        own = partial(attention, heads=4096 // size, kv_heads=1024 // size, size=size)
        found[f"attention {size} {format}"] = partial(own, format=format)
    for dtype in ("float16", "bfloat16"):
        found[f"tensors {dtype}"] = partial(tensor_operations, dtype=dtype)
    found["images"] = image_operations
    found["pool"], found["ordering"] = pool, ordering
    found["integer product"] = integer_product
    found["delta-net"] = delta_net
    found["experts M=2"] = partial(experts, m=2)
    for m in (1, 8, 32, 128):
        found[f"experts M={m}"] = partial(experts, m=m)
        found[f"experts M={m} int8"] = partial(experts, m=m, precision="int8")
    # The other families have no kernel that these lack.
    for name in ("llama", "qwen2", "qwen3", "qwen35moe fused", "gemma4", "gpt-oss", "mistral3"):
        found[f"model {name.split()[0]}"] = partial(model, architecture=name)
    return found
