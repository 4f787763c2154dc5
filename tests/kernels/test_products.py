"""Every kernel × format × layout, on shapes that fill no block evenly."""

import subprocess
from itertools import cycle, product

import numpy as np
import pytest

import anygemm as ag
from anygemm.formats import FORMATS
from anygemm.kernels import KERNELS
from anygemm.lang.spirv import to_spirv
from anygemm.layouts import LAYOUTS
from tests import oracle
from tests.oracle import Sample, check, gaussian, guarded, kernels_on, quick, ragged_k

ROTATION = list(zip(FORMATS, cycle(LAYOUTS)))  # each format in one of the layouts
SIBLINGS = ("packed_f16", "one_pass_int8")  # they load weights as the other int8 kernels do
EVERY = [
    case
    for case in product(KERNELS, FORMATS, LAYOUTS)
    if oracle.takes(*case[:2]) and (case[0] not in SIBLINGS or case[1:] in ROTATION)
]


def validate(program):
    command = ["spirv-val", "--target-env", "vulkan1.2", "-"]
    done = subprocess.run(command, input=to_spirv(program), capture_output=True)
    assert done.returncode == 0, f"{program.name}: {done.stderr.decode()}"


def watched(profile):
    """A device of its own, and the programs that it has really run."""
    device, programs = oracle.simulated(profile), []
    backend = device._engine().backend
    run = backend.run

    def watch(launches):
        run(launches)
        programs.extend(launch.pipeline.program for launch in launches)

    backend.run = watch
    return device, programs


@pytest.mark.parametrize(("kernel", "format", "layout"), EVERY)
def test_every_kernel_format_and_layout(kernel, format, layout):
    """On the least device that has the kernel. One that no device has fails here."""
    hosts = [name for name in ("minimal", "nvidia") if kernel in kernels_on(f"sim:{name}")]
    assert hosts, f"no simulated device runs {kernel}"
    device, programs = watched(hosts[0])
    k = ragged_k(format)
    check(gaussian(11, k), Sample.random(format, 37, k), device, kernel, layout)
    assert kernel in [program.name for program in programs]
    for program in programs:
        validate(program)


@pytest.mark.parametrize(("format", "layout"), ROTATION)
@pytest.mark.parametrize("kernel", oracle.ON_CORES)
def test_matrix_kernels_in_another_element_order(kernel, format, layout):
    k = ragged_k(format)
    check(gaussian(3, k), Sample.random(format, 37, k), "sim:rdna3", kernel, layout)


def driver_cases():
    kernels = kernels_on("vulkan")
    if ag.device("vulkan").kind != "cpu":
        return [case for case in EVERY if case[0] in kernels]
    layouts = list(LAYOUTS)  # compiling is slow there, so the kernels share the layouts out
    return [
        (kernel, format, layouts[(i + j) % len(layouts)])
        for i, kernel in enumerate(kernels)
        for j, format in enumerate(FORMATS)
        if oracle.takes(kernel, format) and (kernel not in SIBLINGS or j % 5 == 0)
    ]


@pytest.mark.parametrize(("kernel", "format", "layout"), driver_cases())
def test_on_vulkan(kernel, format, layout):
    k = ragged_k(format)
    check(gaussian(11, k), Sample.random(format, 37, k), "vulkan", quick(kernel, "vulkan"), layout)


def test_the_kernels_that_vulkan_must_run():
    caps, wanted = oracle.caps_of("vulkan"), {"matvec", "packed", "matvec_int8", "packed_int8"}
    if caps.tiles or caps.kind == "cpu":
        wanted.add("staged")
    if caps.tiles and caps.vendor == "nvidia":
        wanted = set(KERNELS)
    assert wanted <= set(kernels_on("vulkan"))


def test_the_least_device_has_kernels_for_few_tokens_and_for_many():
    assert {"matvec", "packed"} <= set(kernels_on("sim:minimal"))


def test_default_plans_on_vulkan():
    on_cpu = ag.device("vulkan").kind == "cpu"
    format, n, k = ("Q4_0", 80, 160) if on_cpu else ("Q4_K", 1040, 4352)
    sample = Sample.random(format, n, k)
    for m in (1, 19) if on_cpu else (1, 2, 3, 4, 7, 9, 17, 33, 65, 129, 515):
        check(gaussian(m, k), sample, "vulkan")


@pytest.mark.parametrize("profile", ["nvidia", "rdna3", "arc", "apple", "minimal"])
@pytest.mark.parametrize("m", [1, 2, 4, 7, 17, 33, 131])
def test_default_plans(profile, m):
    check(gaussian(m, 96), Sample.random("Q5_1", 144, 96), f"sim:{profile}")


@pytest.mark.parametrize(("device", "kernel"), oracle.targets())
class TestEveryKernel:
    @pytest.mark.parametrize(
        ("m", "n", "k"), [(1, 1, 1), (2, 15, 7), (5, 17, 33), (33, 65, 63), (131, 259, 9)]
    )
    def test_ragged_shapes(self, device, kernel, m, n, k):
        check(gaussian(m, k), Sample.random("BF16", n, k), device, quick(kernel, device), "k_major")

    def test_long_rows(self, device, kernel):
        """Long enough that every subgroup takes several turns, and K is split."""
        sample = Sample.random("Q8_0", 18, 32 * 141)
        check(gaussian(3, 32 * 141), sample, device, quick(kernel, device), "fragment")

    def test_equal_bits_from_run_to_run(self, device, kernel):
        x, sample = gaussian(5, 1056), Sample.random("Q8_0", 40, 1056)
        results = set()
        for turn in range(3):
            w = sample.on(device, "fragment")
            guarded(x * -(9.0**turn), w, quick(kernel, device))  # leaves other scratch behind
            results.add(guarded(x, w, quick(kernel, device))[0].tobytes())
        assert len(results) == 1

    def test_memory_past_the_operands_is_not_read(self, device, kernel):
        for k in (32, 96):
            frame = np.full((7, k + 8), np.nan, np.float32)
            frame[1:-1, 4:-4] = gaussian(5, k)
            x = ag.asarray(frame, device)[1:-1, 4:-4]
            check(x, Sample.random("Q8_0", 19, k), device, quick(kernel, device), "fragment")

    @pytest.mark.parametrize(
        "view",
        [
            lambda t: t[:40, :5].mT,
            lambda t: t[4::-1, 39::-1],
            lambda t: t[1:11:2, 3:83:2],
            lambda t: t[2, None, 1:41],
        ],
        ids=["transposed", "reversed", "stepped", "odd-offset"],
    )
    def test_strided_activations(self, device, kernel, view):
        x = view(ag.asarray(gaussian(41, 85), device))
        np.testing.assert_array_equal(x.numpy(), view(gaussian(41, 85)))
        check(x, Sample.random("BF16", 19, 40), device, quick(kernel, device), "k_major")


@pytest.mark.parametrize("profile", ["nvidia", "rdna3", "arc", "minimal"])
def test_every_other_shader_is_valid(profile):
    """The probe, split sums, activations, and f16 operands with each way of storing them."""
    device = oracle.simulated(profile)
    w = Sample.random("Q8_0", 5, 256).on(device, "fragment")
    x, bias = gaussian(3, 256, dtype=np.float16), gaussian(5, dtype=np.float16)
    activations = cycle(oracle.ACTIVATIONS)
    for kernel, splits in product(kernels_on(f"sim:{profile}"), (1, 2)):
        guarded(x, w, oracle.configured(kernel, device, splits), bias, next(activations))
    shaders = device._engine().compiled
    assert {"add_splits", "repack", "matvec"} <= {shader.name for shader in shaders}
    for shader in shaders:
        validate(shader.program())
