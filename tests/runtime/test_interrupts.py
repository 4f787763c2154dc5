"""Ctrl-C, always as a real signal."""

import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from inspect import CO_GENERATOR
from itertools import count

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.interrupts import PROTECTED
from anygemm.runtime.internals import engine_of
from benchmarks import interrupts

DRIVEN = pytest.mark.parametrize("device", ["vulkan", "webgpu"])
A = np.arange(17 * 16, dtype=np.float32).reshape(17, 16)


@pytest.fixture(autouse=True)
def _usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, before)
    assert sys.getprofile() is None


@pytest.fixture
def signalling(monkeypatch):
    """A Tensor whose reads get Ctrl-C half-way, and the reads that went on to their end."""
    t, finished = ag.asarray(A, "sim"), []
    read = engine_of(t).backend.read

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        finished.append(read(*args))

    monkeypatch.setattr(engine_of(t).backend, "read", interrupted)
    return t, finished


def test_the_protected_modules_exist():
    assert all(map(find_spec, PROTECTED))


@DRIVEN
def test_at_random_times(device):
    faults, delays, _ = interrupts.run(device, 18)
    assert not +faults and sum(map(len, delays.values())) == 18


@DRIVEN
def test_at_the_start_of_every_function(device):
    eye, t = (ag.asarray(it, device) for it in (np.eye(16, dtype=np.float32), A))

    def work():
        returned.append(t @ eye @ eye)
        with t.device.record() as step:
            y = t @ eye
        step.run()
        returned.append(y)
        returned.append(y.numpy())

    def trace(frame, *_):
        if (
            not frame.f_code.co_flags & CO_GENERATOR and next(calls) == moment
        ):  # which may be closing
            signal.raise_signal(signal.SIGINT)

    returned = []
    work()
    for moment in count():
        returned, calls, arrived = [], count(), False
        try:
            sys.settrace(trace)
            work()
            sys.settrace(None)
        except KeyboardInterrupt:
            sys.settrace(None)
            arrived = True
        assert arrived == (next(calls) > moment)
        assert all(np.array_equal(it, A) for it in returned), moment
        assert not engine_of(t).captures and not engine_of(t)._lock._is_owned()
        if not arrived:
            break
    assert moment > 100


def test_a_later_handler_waits_too_and_is_called_once(signalling):
    (t, finished), seen = signalling, []
    signal.signal(signal.SIGINT, lambda number, _: seen.append((number, len(finished))))
    assert np.array_equal(t.numpy(), A) and seen == [(signal.SIGINT, 1)]


def test_a_handler_may_pass_it_on_to_the_one_before(signalling):
    t, finished = signalling
    before = signal.signal(signal.SIGINT, lambda *args: before(*args))
    with pytest.raises(KeyboardInterrupt):
        t.numpy()
    assert finished


def test_an_ignored_signal_stays_ignored(signalling):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert np.array_equal(signalling[0].numpy(), A)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_a_finaliser_does_not_swallow_it():
    device, finished = ag.device("sim"), []

    class Tidy:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)
            finished.append(device.synchronize())

    device.synchronize()
    with pytest.raises(KeyboardInterrupt):
        Tidy()
        gc.isenabled()
    assert finished


def test_it_ends_a_wait_for_another_thread_which_goes_on():
    t, holding, ended = ag.asarray(A, "sim"), threading.Event(), threading.Event()

    def hold():
        with engine_of(t):
            holding.set()
            while (
                sys._current_frames()[threading.main_thread().ident].f_code.co_name != "__enter__"
            ):
                pass
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return t.numpy(), ended.wait(20)

    with ThreadPoolExecutor() as pool:
        held = pool.submit(hold)
        holding.wait()
        with pytest.raises(KeyboardInterrupt):
            t.numpy()
        ended.set()
        values, was_prompt = held.result()
    assert np.array_equal(values, A) and was_prompt


def test_it_ends_a_wait_for_the_device(monkeypatch):
    t, slices = ag.asarray(A, "vulkan"), count()

    def never_done(*_):
        assert next(slices) == 0
        signal.raise_signal(signal.SIGINT)
        return 2  # VK_TIMEOUT

    calls = engine_of(t).backend._device.calls
    for waiting in t.numpy, t.device.close:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(calls, "vkGetSemaphoreCounterValue", lambda *_: 0)
            patch.setattr(calls, "vkWaitSemaphores", never_done)
            slices = count()
            waiting()
    assert np.array_equal(t.numpy(), A)
