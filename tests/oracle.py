"""What a product should give, by float64 on `gguf.dequantize`, and a guarded way to run it."""

import math
from dataclasses import replace
from functools import cache, partial

import gguf
import numpy as np

import anygemm as ag
from anygemm import planner
from anygemm.backends.base import Adapter
from anygemm.backends.simulator import Simulator, load_profile
from anygemm.core.errors import KernelError
from anygemm.core.op import Stored
from anygemm.core.ops.matmul import QuantizedMatmul, Strided
from anygemm.formats import FORMATS
from anygemm.kernels import KERNELS, STORED_KERNELS
from anygemm.kernels.matmul.base import OnMatrixCores
from anygemm.planner.choose import plan_choice
from anygemm.planner.family import Choice
from anygemm.planner.matmul.quantized_rules import candidates
from anygemm.planner.storage import plan_storage

NORM_BOUND = {"f32": 1e-5, "split": 2e-6, "f16": 1e-3, "int8": 1e-2}
ELEMENT_BOUND = {"f32": 4e-6, "split": 4e-6, "f16": 1.5e-3, "int8": 1e-2}  # times |x| @ |w|.T
ON_CORES = [name for name, kernel in KERNELS.items() if issubclass(kernel, OnMatrixCores)]
GUARD = -777.0


def _sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z / 2 * np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)),
    "gelu_tanh": lambda z: z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
    "silu": lambda z: z * _sigmoid(z),
    "sigmoid": _sigmoid,
}


def gaussian(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


class Sample:
    """A weight's bytes as a file holds them, [..., n, row bytes], and the values they stand for."""

    def __init__(self, raw, format):
        self.raw, self.format = raw, format
        with np.errstate(all="ignore"):
            self.values = gguf.dequantize(raw, gguf.GGMLQuantizationType[format]).astype(float)

    @staticmethod
    def encoding(values, format):
        kind = gguf.GGMLQuantizationType[format]
        return Sample(gguf.quantize(np.array(values, np.float32), kind).view(np.uint8), format)

    @staticmethod
    def random(format, n, k):
        try:
            return Sample.encoding(gaussian(n, k, seed=1) / math.sqrt(k), format)
        except NotImplementedError:  # `gguf` only decodes the K-quants
            return Sample(FORMATS[format].random_rows(np.random.default_rng(1), n, k), format)

    def on(self, device, layout=None):
        return ag.weight(self.raw, self.format, self.values.shape, device=device, layout=layout)


def ragged_k(format):
    """Whole blocks that end inside a kernel's span; where rows may, they end inside a block."""
    block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][0]
    return {1: 171, 32: 160}.get(block, 3 * block)


def assert_close(y, x, w, precision, bias=None, activation=None, norm=True):
    """Bound every element of `y`, and the norm. `w` holds the weight's values."""
    x, w = np.asarray(x, float), np.swapaxes(w, -1, -2)
    shift = 0.0 if bias is None else np.asarray(bias, float)
    sums = x @ w + shift
    want = ACTIVATIONS[activation](sums)
    assert y.shape == want.shape
    rounding = np.zeros(want.shape)
    if activation:
        rounding += 1e-6 * np.minimum(1 + abs(sums), 10 + abs(want))
    if y.dtype == np.float16:
        rounding += 2.0**-11 * abs(want) + 2.0**-25
    error = abs(y - want)
    allowed = ELEMENT_BOUND[precision] * (abs(x) @ abs(w) + abs(shift)) + rounding
    wrong = np.argwhere(~(error <= allowed))
    assert not len(wrong), (
        f"{len(wrong)} of {y.size} elements are wrong; {wrong[0]} is {y[tuple(wrong[0])]}, "
        f"not {want[tuple(wrong[0])]}"
    )
    if norm and y.size >= 16:  # a few sums may all cancel by chance
        size = np.linalg.norm
        assert size(error) <= NORM_BOUND[precision] * size(sums) + size(rounding)


def simulated(profile, **limits):
    """A device of its own, from a profile with some of its caps changed."""
    loaded = load_profile(profile)
    changed = replace(loaded, caps=replace(loaded.caps, **limits))
    return ag.Device(Adapter(f"sim:{profile}", changed.caps, partial(Simulator, changed)))


def caps_of(device):
    """With the element orders probed."""
    return ag.device(device)._engine().caps


def problem_of(m, format, n, k, caps, layout=None, **more):
    """Contiguous f32 operands, described without any memory."""
    stored = plan_storage(FORMATS[format], n, k, layout, caps)
    return QuantizedMatmul(m, stored, Strided("f32", 0, k, 1), Strided("f32", 0, n, 1), **more)


@cache
def kernels_on(device):
    """The names of the kernels that a device can run."""
    caps, found = caps_of(device), []
    for name in KERNELS:
        try:
            planner.plan(problem_of(4, "Q8_0", 64, 256, caps, kernel=name, precision="int8"), caps)
        except KernelError:
            continue
        found.append(name)
    return found


def takes(kernel, format):
    return precision_of(kernel) != "int8" or not FORMATS[format].element_bytes


def precision_of(kernel):
    """The tightest that a kernel, by name, promises."""
    return STORED_KERNELS[kernel].precision


def configured(name, device, splits=1, **fields):
    """One of the planner's configs for a kernel, with the given fields changed."""
    caps, operand = caps_of(device), Strided("f32", 0, 256, 1)
    problem = QuantizedMatmul(8, Stored("Q8_0", "rows", 64, 256, (64,)), operand, operand)
    kernels = [replace(choice.kernel, **fields) for choice in candidates(name, problem, caps)]
    fitting = [kernel for kernel in kernels if kernel.refusal(caps) is None]
    assert fitting, [kernel.refusal(caps) for kernel in kernels]
    return Choice(fitting[0], splits)


# A software driver takes seconds to compile a full-sized config, and these a fraction of that.
_LEAN = {
    "matvec": {"block_m": 1, "block_n": 8, "rows": 1, "k_groups": 2},
    "packed": {"block_m": 8, "block_n": 16, "tokens": 2, "rows": 2},
    "matvec_int8": {"block_m": 1, "block_n": 8, "rows": 1, "k_groups": 2},
    "packed_int8": {"block_m": 4, "block_n": 8, "tokens": 2},
    "one_pass_int8": {"block_m": 1, "block_n": 8, "rows": 1, "k_groups": 2},
    "packed_f16": {"block_m": 2, "block_n": 8, "tokens": 1, "rows": 2},
    "staged": {"block_m": 8, "block_n": 8, "block_k": 16, "subgroups": 1, "subgroups_m": 1},
}


def quick(name, device):
    """A kernel's name, which leaves its config to the planner; on a CPU driver a lean config."""
    if ag.device(device).kind == "cpu" and name in _LEAN:
        return configured(name, device, **_LEAN[name])
    return name


def guarded(x, w, kernel=None, bias=None, activation=None, precision=None):
    """Multiply into NaNs with guard elements on all sides; return the result and the plan.

    `kernel` is a name, a `Choice` or None.
    """
    x = ag.asarray(x, w.device)
    bias = None if bias is None else ag.asarray(bias, w.device)
    frame = np.full((x.shape[0] + 2, w.shape[0] + 8), GUARD, x.dtype)
    inside = np.s_[1:-1, 4:-4] if w.shape[0] % 4 == 0 else np.s_[1:-1, 1:-7]  # wide stores, or not
    frame[inside] = np.nan
    framed = ag.asarray(frame, w.device)
    name = kernel.kernel.name if isinstance(kernel, Choice) else kernel
    precision = precision or (precision_of(name) if name else None)
    options = {"out": framed[inside], "kernel": name, "precision": precision}
    plan = ag.explain(x, w, bias, activation, **options)
    if isinstance(kernel, Choice):
        engine = w._engine
        plan = plan_choice(plan.problem, engine.caps, kernel, "under test", {})
        tensors = {"x": x, "y": framed, "bias": bias}
        memory = {name: it._memory for name, it in tensors.items() if it is not None}
        memory |= {**w._slabs[()], "scratch": engine.allocate(plan.scratch_bytes)}
        with engine:
            engine.backend.run(engine.bind(plan.dispatches, memory))
    else:
        ag.linear(x, w, bias, activation, **options)
    frame = framed.numpy()
    y = frame[inside].copy()
    frame[inside] = GUARD
    assert (frame == GUARD).all(), f"written outside the result, at {np.argwhere(frame != GUARD)}"
    return y, plan


def check(x, sample, device, kernel=None, layout=None, bias=None, activation=None, norm=True):
    """Run a guarded product and hold it to the precision of its kernel; return the plan."""
    y, plan = guarded(x, sample.on(device, layout), kernel, bias, activation)
    assert_close(y, x, sample.values, precision_of(plan.kernel), bias, activation, norm)
    return plan


def targets():
    """Every kernel that takes all formats, on each kind of device that changes its program."""
    pairs = [
        (device, name)
        for device in ("sim:nvidia", "sim:minimal", "vulkan")
        for name in kernels_on(device)
        if precision_of(name) != "int8"
    ]
    on_cores = [name for name in kernels_on("sim:rdna3") if name in ON_CORES]
    return pairs + [("sim:rdna3", name) for name in on_cores]
