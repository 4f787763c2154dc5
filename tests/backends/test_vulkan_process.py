"""The Vulkan back end over the life of a process: import, missing drivers, leaks and exit."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
BENCH = "from tests.backends.vulkan_bench import Bench\n"


def python(source, **environment):
    done = subprocess.run(
        [sys.executable, "-c", source],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")  # validation messages go there too
    return done.stdout


def test_importing_loads_no_library():
    source = """
        import sys
        loaded = []
        sys.addaudithook(lambda event, args: event == "ctypes.dlopen" and loaded.append(args[0]))
        import anygemm.backends.vulkan
        print(loaded)
    """
    assert "vulkan" not in python(dedent(source))


def test_no_driver_is_an_error_with_a_remedy(tmp_path):
    source = """
        from anygemm.backends.vulkan import adapters
        from anygemm.core.errors import DeviceError
        try:
            adapters()
        except DeviceError as error:
            print(error)
    """
    message = python(dedent(source), VK_DRIVER_FILES=str(tmp_path / "absent.json"))
    assert "No Vulkan driver" in message
    assert "Install" in message


def test_exit_is_clean_with_work_pending_and_objects_alive():
    source = """
        import threading
        from anygemm.core.errors import DeviceError
        from tests.backends.vulkan_bench import affine_program

        bench = Bench()
        cycle = [bench.launch(bench.filled(1), bench.filled(0))]
        cycle += [bench.backend.record([cycle[:1]]), cycle]

        def keep_on(work, started):
            try:
                while True:
                    work()
                    started.set()
            except DeviceError:
                pass

        for work in (
            lambda: bench.backend.replay(cycle[1]),
            lambda: bench.backend.compile(affine_program()),
        ):
            started = threading.Event()
            threading.Thread(target=keep_on, args=(work, started), daemon=True).start()
            started.wait()
    """
    python(BENCH + dedent(source))


def test_opening_and_closing_keeps_memory_flat():
    source = """
        import resource, sys
        unit = 1 if sys.platform == "darwin" else 1024
        for turn in range(200):
            bench = Bench()
            target = bench.filled(0)
            bench.backend.run([bench.launch(bench.filled(turn), target)])
            assert bench.word(target) == 3 * turn + 1
            bench.backend.close()
            if turn in (49, 199):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)
    """
    early, late = map(int, python(BENCH + dedent(source), VK_INSTANCE_LAYERS="").split())
    assert late - early < 16 << 20
