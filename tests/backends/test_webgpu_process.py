"""The WebGPU back end over the life of a process: import, missing parts, memory and exit."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

PRELUDE = """
import numpy as np
from anygemm.core.errors import *
from tests.backends.test_webgpu_work import Bench, affine_program

def status(field):
    lines = dict(line.split(":", 1) for line in open("/proc/self/status"))
    return int(lines[field].split()[0]) << 10
"""
LISTING = """
from anygemm.backends.webgpu import adapters
from anygemm.core.errors import DeviceError
try:
    adapters()
except DeviceError as error:
    print(error)
"""


def python(*sources, **environment):
    done = subprocess.run(
        [sys.executable, "-c", "".join(map(dedent, sources))],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Validation" not in done.stdout  # where Vulkan's layer prints, with no one listening
    return done.stdout


def test_importing_leaves_wgpu_alone():
    assert python("import sys, anygemm.backends.webgpu; print('wgpu' in sys.modules)") == "False\n"


def test_no_package_is_an_error_with_a_remedy():
    assert "pip install" in python("import sys; sys.modules['wgpu'] = None", LISTING)


def test_no_driver_is_an_error_with_a_remedy(tmp_path):
    message = python(LISTING, VK_DRIVER_FILES=str(tmp_path / "absent.json"))
    assert "no device" in message
    assert "Install" in message


def test_exit_is_clean_with_work_pending_and_objects_alive():
    source = """
        import threading
        bench, started = Bench(), threading.Barrier(3)
        cycle = [bench.launch(bench.filled(1), bench.filled(0))]
        cycle += [bench.backend.record([cycle[:1]]), cycle]

        def forever(work):
            started.wait()
            try:
                while True:
                    work()
            except DeviceError:
                pass

        for work in (
            lambda: bench.backend.run(cycle[:1]),
            lambda: bench.backend.compile(affine_program()),
        ):
            threading.Thread(target=forever, args=[work], daemon=True).start()
        started.wait()
        bench.backend.replay(cycle[1])
    """
    python(PRELUDE, source)


def test_memory_is_flat_over_many_rounds():
    source = """
        kept = []
        for round in range(220):
            if round == 20:
                before = status("VmRSS")
            bench = Bench()
            launch = bench.launch(bench.filled(1, 1 << 16), out := bench.filled(0))
            bench.backend.run([launch])
            assert bench.value(out) == 3
            bench.backend.close()
            kept.append(launch)
        print(status("VmRSS") - before)
    """
    # The validation layer would take most of the time, and has a heap of its own.
    assert int(python(PRELUDE, source, VK_INSTANCE_LAYERS="")) < 16 << 20


def test_a_large_transfer_needs_little_staging():
    source = """
        bench, size = Bench(), 256 << 20
        data = np.arange(size // 4, dtype=np.uint32).view(np.uint8)
        buffer, total = bench.backend.allocate(size), data.view(np.uint64).sum()
        before = status("VmRSS")
        bench.backend.write(buffer, 0, data)
        data[:] = 0
        bench.backend.read(buffer, 0, data)
        assert data.view(np.uint64).sum() == total
        print(status("VmHWM") - before - size)  # a software driver's buffers count too
    """
    assert int(python(PRELUDE, source)) < 96 << 20


def test_the_memory_of_a_tensor_that_died_in_a_cycle_is_used_again():
    source = """
        import gc, numpy as np, anygemm as ag
        x = np.arange(64, dtype=np.float32)
        cycle = [ag.asarray(x, "webgpu")]
        cycle.append(cycle)
        del cycle
        gc.collect()
        ag.device("webgpu").synchronize()
        print(np.asarray(ag.asarray(x, "webgpu")).sum())
    """
    assert python(source) == "2016.0\n"
