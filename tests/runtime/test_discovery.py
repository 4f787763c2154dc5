"""Choosing a device, the environment's settings, and the life of a process."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import permutations
from textwrap import dedent

import pytest

import anygemm as ag
from anygemm.backends import simulator
from anygemm.core.errors import ArgumentError, KernelError
from anygemm.layouts import LAYOUTS
from anygemm.runtime import discovery
from tests import oracle
from tests.oracle import Sample, gaussian

SAMPLE = Sample.random("Q8_0", 32, 64)
PRODUCT = """
import numpy as np
import anygemm as ag

def product(device=None):
    w = ag.weight(np.ones((3, 4), "f4"), "F32", (3, 4), device=device)
    return ag.linear(ag.asarray(np.ones(4, "f4"), device), w)
"""


def python(source, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRODUCT + dedent(source)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    "found", list(permutations([("cpu", 64), ("integrated", 32), ("discrete", 8), ("discrete", 4)]))
)
def test_the_largest_discrete_gpu_comes_first(found, monkeypatch):
    model = simulator.adapters()[0]
    adapters = [
        replace(
            model,
            id=f"vulkan:{i}",
            caps=replace(model.caps, name=f"{kind} {gib}", kind=kind, memory_bytes=gib << 30),
        )
        for i, (kind, gib) in enumerate(found)
    ]
    monkeypatch.setattr(discovery, "_known", {})
    monkeypatch.setattr(
        discovery, "_adapters", {"vulkan": adapters, "webgpu": "none", "sim": [model]}.get
    )
    listed = ag.devices()
    assert [one.name for one in listed[:4]] == [
        "discrete 8",
        "discrete 4",
        "integrated 32",
        "cpu 64",
    ]
    assert listed[4].kind == "simulated"
    assert ag.device() is ag.device("vulkan") is listed[0]
    assert [ag.device(one.id).name for one in adapters] == [one.caps.name for one in adapters]
    assert all(one._opened is None for one in listed)


@pytest.mark.parametrize("kind", ["integrated", "discrete"])
@pytest.mark.parametrize(("driver", "best"), [("MoltenVK 1.4", "webgpu:0"), ("Mesa", "vulkan:0")])
def test_metal_comes_before_moltenvk_and_both_keep_to_256(kind, driver, best, monkeypatch):
    model = simulator.adapters()[0]
    found = {
        name: [replace(model, id=f"{name}:0", caps=replace(model.caps, kind=kind, driver=own))]
        for name, own in (("vulkan", driver), ("webgpu", "wgpu on Metal"))
    }
    monkeypatch.setattr(discovery, "_known", {})
    monkeypatch.setattr(discovery, "_adapters", (found | {"sim": [model]}).get)
    assert ag.device().id == best
    limits = [ag.device(name)._caps.max_invocations for name in found]
    assert limits == [256 if best == "webgpu:0" else 1024, 256]


def test_names():
    assert ag.device(" SIM:RDNA3 ") is ag.device("sim:rdna3") is ag.device(ag.device("sim:rdna3"))
    assert ag.device("sim").kind == "simulated"
    assert ag.device().id.startswith("vulkan:")
    assert "sim:arc" in repr(ag.device("sim:arc"))


@pytest.mark.parametrize("name", ["cuda", "vulkan:99", "sim:", "sim:voodoo", "vulkan:-1"])
def test_an_unknown_device_lists_the_known(name):
    with pytest.raises(ArgumentError, match=r"vulkan:0.*sim:minimal"):
        ag.device(name)


def test_a_device_is_not_a_number():
    with pytest.raises(ArgumentError, match="name"):
        ag.device(0)


def test_the_environment_names_the_default_device(monkeypatch):
    monkeypatch.setenv("ANYGEMM_DEVICE", "sim:arc")
    assert ag.device().id == ag.asarray(gaussian(2)).device.id == SAMPLE.on(None).device.id
    assert (ag.device().id, ag.device("sim:apple").id) == ("sim:arc", "sim:apple")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_environment_names_the_default_layout(layout, monkeypatch):
    monkeypatch.setenv("ANYGEMM_LAYOUT", layout.upper())
    assert SAMPLE.on("sim:nvidia").layout == layout
    assert SAMPLE.on("sim:nvidia", "k_major").layout == "k_major"
    assert Sample(SAMPLE.raw.reshape(2, 16, -1), "Q8_0").on("sim:nvidia").layout == layout


@pytest.mark.parametrize("features", ["coopmat", "subgroups", "f16", "int8, F16,subgroups"])
@pytest.mark.parametrize("device", ["sim:nvidia", "vulkan"])
def test_disabled_features_are_not_used(device, features, monkeypatch):
    monkeypatch.setenv("ANYGEMM_DISABLE", features)
    ag.device(device).close()  # drops the shaders of other tests
    x = gaussian(1, 64, dtype="f2")
    oracle.check(x, SAMPLE, device)
    with pytest.raises(KernelError, match="disabled"):
        ag.linear(x, SAMPLE.on(device), kernel="staged")
    for program in (shader.program() for shader in ag.device(device)._engine().compiled):
        assert program.subgroup_size is None
        if "f16" in features.lower():
            assert not any(op.type and op.type.kind == "f16" for op in program.walk())
    ag.device(device).close()


def test_without_fragments_the_matrices_stay_and_their_order_is_unknown(monkeypatch):
    usual = oracle.caps_of("sim:nvidia")
    monkeypatch.setenv("ANYGEMM_DISABLE", "fragments")
    caps, x = oracle.caps_of("sim:nvidia"), gaussian(40, 64)
    assert caps.tiles == tuple(replace(tile, orders=None) for tile in usual.tiles)
    assert caps.features != usual.features  # so that its tuning goes to another table
    assert ag.explain(x, SAMPLE.on("sim:nvidia")).kernel == "staged"
    oracle.check(x, SAMPLE, "sim:nvidia")
    with pytest.raises(KernelError, match="disabled"):
        ag.linear(x, SAMPLE.on("sim:nvidia"), kernel="direct")


def test_disabling_int8_keeps_the_rest(monkeypatch):
    whole = oracle.caps_of("sim:nvidia")
    monkeypatch.setenv("ANYGEMM_DISABLE", "int8")
    assert oracle.caps_of("sim:nvidia") == replace(whole, int8_dot=False)


@pytest.mark.parametrize("name", ["ANYGEMM_DEVICE", "ANYGEMM_LAYOUT", "ANYGEMM_DISABLE"])
def test_a_bad_setting_is_named_and_an_empty_one_ignored(name, monkeypatch):
    monkeypatch.setenv(name, "nonsense")
    with pytest.raises(ArgumentError, match=name) as caught:
        SAMPLE.on(None)
    assert "nonsense" in str(caught.value)
    monkeypatch.setenv(name, " ")
    assert SAMPLE.on(None).shape == (32, 64)


def test_importing_opens_no_device():
    source = """
        import sys
        print([name for name in sys.modules if name.startswith("anygemm.backends.")])
    """
    assert python(source).strip() == "['anygemm.backends.base']"


def test_importing_loads_no_slow_package():
    source = """
        import sys
        slow = {"gguf", "wgpu", "rich", "typer", "onnx", "torch", "matplotlib", "numpy.random"}
        print(slow & set(sys.modules))
    """
    assert python(source).strip() == "set()"


def test_with_no_driver_the_simulator_serves_with_one_warning(tmp_path):
    source = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(product().numpy(), product().numpy(), ag.device().kind, len(caught))
        print(caught[0].message)
        try:
            ag.device("vulkan")
        except ag.Error as error:
            print(error)
    """
    results, warning, error = python(source, VK_DRIVER_FILES=str(tmp_path / "none")).splitlines()
    assert results == "[4. 4. 4.] [4. 4. 4.] simulated 1"
    assert "Install" in warning and "simulator" in warning
    assert "Install" in error


def test_exit_is_clean_on_vulkan_with_tensors_held():
    source = """
        import threading
        held = product()
        cycle = [product()]
        cycle.append(cycle)
        started = threading.Event()

        def keep_on():
            try:
                while True:
                    product().numpy()
                    started.set()
            except ag.Error:
                pass

        threading.Thread(target=keep_on, daemon=True).start()
        started.wait()
        print(held.numpy())
    """
    assert python(source) == "[4. 4. 4.]\n"


def test_opening_multiplying_and_closing_keeps_memory_flat():
    source = """
        import gc
        for turn in range(200):
            assert product("sim:minimal").numpy().sum() == 12
            ag.device("sim:minimal").close()
            if turn in (19, 199):
                gc.collect()
                print(len(gc.get_objects()))
    """
    early, late = map(int, python(source).split())
    assert late - early < 180
