"""What Python and NumPy users do without thinking gives NumPy's answer or a clear error."""

import subprocess
import sys

import numpy as np
import pytest

import anygemm as ag
from tests.oracle import Sample, gaussian


def test_tensors_answer_for_their_values():
    values = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    t = ag.asarray(values, "sim")
    assert (len(t), bool(t[0, 0, 0]), bool(t[0, 0, 1]), float(t[0, 1, 2])) == (1, False, True, 5.0)
    assert np.array_equal(t.T.numpy(), values.T)
    assert np.array_equal(t == ag.asarray(values % 2, "sim"), values < 2)
    assert np.array_equal(t != values % 2, values >= 2)


def test_operators_that_cannot_work_name_what_does():
    t = ag.asarray(np.eye(32, dtype=np.float32), "sim")
    with pytest.raises(ag.Error, match="t = t @ u"):
        t @= t
    with pytest.raises(ag.Error, match="linear"):
        t.numpy() @ Sample.random("Q4_0", 32, 32).on("sim")


def test_a_number_as_c_can_be_recorded():
    t = ag.asarray(np.ones((2, 2), np.float16), "sim")
    with t.device.record() as step:
        y = ag.gemm(t, t, 3.0, alpha=np.array(2.0))
    step.run()
    assert y.dtype == np.float16
    assert (y.numpy() == 7).all()


@pytest.mark.parametrize("format", ["Q8_0", "Q4_1"])
def test_matvec_on_tiny_activations_on_vulkan(format):
    """A real driver flushes subnormal intermediates, which the simulator keeps."""
    w, x = Sample.random(format, 8, 64).on("vulkan"), gaussian(1, 64) * np.float32(1e-33)
    expected = x.astype(np.float64) @ w.dequantize().T
    error = np.linalg.norm(ag.linear(x, w, kernel="matvec") - expected)
    assert error < 1e-3 * np.linalg.norm(expected)


PARENT = """
import atexit, ctypes, os, sys, numpy as np, anygemm as ag
libc = ctypes.CDLL(None)
if hasattr(libc, "on_exit"):  # a handler that only the parent may run, as a driver's is
    libc.__cxa_atexit(libc.putchar, ord("!"), None)
if ag.device(sys.argv[1])._caps.vendor != "nvidia":
    ag.runtime.forks._vendors.add("nvidia")
"""
FORK = """
t = ag.asarray(np.ones((2, 2), np.float32), sys.argv[1])
if os.fork() == 0:
    atexit.register(print, "ended")
    for attempt in (t.numpy, lambda: ag.asarray([True], sys.argv[1])):
        try:
            attempt()
        except ag.Error as error:
            print("spawn" in str(error), flush=True)
    t.device.close()
    sys.exit(3)  # with every finaliser
print(os.waitstatus_to_exitcode(os.wait()[1]), (t @ t).numpy().sum())
"""
FORK_AFTER_LISTING = """
device = ag.device(sys.argv[1])
def refuse():
    raise ag.core.errors.DeviceError("as NVIDIA's driver does")
if os.fork() == 0:
    device._adapter = type(device._adapter)(device.id, device._caps, refuse)
    try:
        device.synchronize()
    except ag.Error as error:
        print("spawn" in str(error))
    sys.exit()
print(os.wait()[1], ag.asarray(np.ones(3, np.float32), device).numpy().sum())
"""


@pytest.mark.parametrize("device", ["vulkan", "webgpu"])
@pytest.mark.parametrize(
    ("source", "printed"),
    [(FORK, "True True ended 3 8.0"), (FORK_AFTER_LISTING, "True 0 3.0")],
    ids=["opened", "listed"],
)
def test_a_forked_child_is_told_to_spawn(device, source, printed, monkeypatch):
    # With the validation layer loaded, a forked child never finishes exiting.
    monkeypatch.delenv("VK_INSTANCE_LAYERS", raising=False)
    command = [sys.executable, "-W", "ignore", "-c", PARENT + source, device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout.removesuffix("!").split() == printed.split()


def test_every_result_on_a_device_is_a_tensor():
    ones, w = np.ones((2, 32), np.float32), Sample.random("Q8_0", 4, 32).on("sim")
    t, ids = ag.asarray(ones, "sim"), ag.asarray([1], "sim")
    filters = ag.asarray(np.ones((1, 2, 2, 4), np.float32), "sim")[..., :2]
    products = t @ t.T, ones @ t.mT, ag.gemm(ones, ones.T, t[:, :2]), ag.linear(t, w)
    others = ag.embedding(ids, w), ag.conv2d(np.ones((1, 2, 3, 3), np.float32), filters)
    assert {type(it) for it in (*products, *others)} == {ag.Tensor}
