"""Ctrl-C on WebGPU loses no work that was queued, and repeats none."""

import signal
import sys
from contextlib import closing
from itertools import count

import pytest

from tests.backends.test_webgpu_work import Bench


def interrupted(action, moment):
    """Whether `action` got as far as its `moment`th call or return, where it gets Ctrl-C."""
    moments = count()

    def profile(frame, event, _):
        handles_signals = event in ("call", "return", "c_return")
        if (
            handles_signals
            and frame.f_code.co_name not in ("__del__", "interrupted")
            and next(moments) == moment
        ):
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    return next(moments) > moment


@pytest.mark.parametrize("during", ["read", "write", "run"])
def test_at_every_moment(during):
    bench = Bench()
    with closing(bench.backend) as backend:
        a, b, other = bench.filled(0), bench.filled(0), bench.filled(0)
        step, aside = [bench.launch(a, b, 1), bench.launch(b, a, 1)], [bench.launch(a, other)]
        actions = {
            "read": lambda: bench.value(a),
            "write": lambda: bench.filled(1),
            "run": lambda: (backend.run(aside), backend.flush()),
        }
        expected = 0
        for moment in count():
            backend.run(step)
            expected = (9 * expected + 4) % 2**32
            reached = interrupted(actions[during], moment)
            assert bench.value(a) == expected, moment
            if not reached:
                break
        assert moment > 10
