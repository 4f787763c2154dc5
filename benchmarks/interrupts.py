"""Real Ctrl-Cs, at seeded random times, in eager calls, recordings, generation and ONNX runs.

    python -m benchmarks.interrupts [--device webgpu] [--interrupts 10000]

It exits with 1 on a wrong result, a held lock, an interrupt that was lost, or a leak.
"""

import argparse
import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx

import anygemm as ag
from anygemm.llm import Model
from anygemm.onnx import InferenceSession
from anygemm.runtime.internals import engine_of
from benchmarks.soak import MOST_GROWTH_BYTES, error_of, random_weight, resident_bytes
from tests.llm import anchors

LOST_AFTER_SECONDS = 20

# A process, since a thread could send only when the main one lets go of the GIL.
SENDER = """
import os, signal, sys, time
for line in sys.stdin:
    time.sleep(float(line))
    sent = time.monotonic()
    os.kill(os.getppid(), signal.SIGINT)
    print(sent, flush=True)
"""


class Work:
    """Each kind leaves in `returned` a way to check what it was given, then or later."""

    def __init__(self, device, folder, rng):
        self.device, self.rng, self.returned = device, rng, deque(maxlen=8)
        self.w, self.values = random_weight("Q8_0", 48, 64, device, rng)
        self.eye = ag.asarray(np.eye(16, dtype=np.float32), device)
        self.large = rng.integers(1 << 30, size=5 << 18, dtype=np.int32)  # copied by threads

        path = anchors.write_anchor(Path(folder, "model.gguf"), next(iter(anchors.MODELS)))
        self.model = Model(path, device, context=128, progress=False)
        start = rng.integers(200, size=70).tolist()  # a page to share, and one to copy
        self.prompts = [start + rng.integers(200, size=3).tolist() for _ in range(3)]
        self.answers = [self._answered([it])[0] for it in self.prompts]

        text = """<ir_version: 9, opset_import: ["" : 18]>
            g (float[M, 16] x, float[16, 16] w) => (float[M, 16] y) {
                p = MatMul(x, w)  r = Relu(p)  y = MatMul(r, w)
            }"""
        self.session = InferenceSession(onnx.parser.parse_model(text).SerializeToString(), device)

    def _whole_numbers(self, rows):
        return self.rng.integers(-9, 10, (rows, 16)).astype(np.float32)

    def _expect(self, found, expected):
        self.returned.append(lambda: np.array_equal(np.asarray(found), expected))

    def eager(self):
        a = self._whole_numbers(self.rng.integers(17, 33))
        t = ag.asarray(a, self.device)
        for _ in range(4):
            t = t @ self.eye
            self._expect(t, a)
        self._expect(t.numpy(), a)
        x = self.rng.standard_normal((1, 64), np.float32)
        y = ag.linear(x, self.w)
        self.returned.append(lambda: error_of(y, x, self.values) < 1e-2)

    def transfer(self):
        self._expect(ag.asarray(self.large, self.device).numpy(), self.large)

    def recording(self):
        a = self._whole_numbers(17)
        t = ag.asarray(a, self.device)
        with self.device.record() as step:
            y = t @ self.eye @ self.eye
        for _ in range(3):
            step.run()
            self._expect(y, a)
        self.device.synchronize()

    def generation(self):
        chosen = self.rng.permutation(len(self.prompts))[:2]
        for at, found in zip(
            chosen, self._answered([self.prompts[at] for at in chosen]), strict=True
        ):
            self.returned.append(lambda at=at, found=found: agree(found, self.answers[at]))

    def _answered(self, prompts):
        options = {"max_tokens": 3, "temperature": 0, "logprobs": 0, "speculate": "off"}
        answers = [self.model.generate(it, **options) for it in prompts]
        for answer in answers:
            answer.start()  # so that they share passes
        for answer in answers:
            "".join(answer)
        return [answer.logprobs for answer in answers]

    def onnx(self):
        x = self._whole_numbers(self.rng.integers(17, 37))  # more shapes than a session keeps
        w = self._whole_numbers(16)
        (y,) = self.session.run(None, {"x": x, "w": w})
        self._expect(y, np.maximum(x @ w, 0) @ w)

    def is_right(self):
        checks = [self.returned.pop() for _ in range(len(self.returned))]
        return all(check() for check in checks)

    def locks_are_free(self):
        """Asked by another thread, since they are re-entrant."""
        engine, scheduler = engine_of(self.eye), self.model.scheduler
        for it in engine, engine.backend, scheduler, scheduler.network, self.session:
            if not it._lock.acquire(timeout=1):
                return False
            it._lock.release()
        return not engine.captures


def agree(found, expected):
    """Passes of other shapes round otherwise, so two answers may part at a near tie."""
    for a, b in zip(found, expected, strict=False):
        if abs(a.logprob - b.logprob) > 0.05 or a.id != b.id:
            return abs(a.logprob - b.logprob) <= 0.05
    return len(found) == len(expected)


@contextmanager
def live_buffers(backend):
    live, allocate, free = set(), backend.allocate, backend.free

    def allocated(nbytes):
        buffer = allocate(nbytes)
        live.add(id(buffer))
        return buffer

    def freed(buffer):
        free(buffer)
        live.discard(id(buffer))

    with patch.multiple(backend, allocate=allocated, free=freed):
        yield live


def interrupt(action, after, sender):
    """The seconds from the signal to its `KeyboardInterrupt`."""
    deadline = time.monotonic() + after + LOST_AFTER_SECONDS
    try:
        os.write(sender.stdin.fileno(), f"{after}\n".encode())
        while time.monotonic() < deadline:
            action()
    except KeyboardInterrupt:
        return time.monotonic() - float(sender.stdout.readline())
    sender.stdout.readline()
    return np.inf


def usual_seconds(action):
    seconds = []
    for _ in range(3):  # the first compiles
        start = time.monotonic()
        action()
        seconds.append(time.monotonic() - start)
    return min(seconds)


def interrupted(work, count, faults, seed):
    """The delays by the kind of work, and the host's growth in the second half."""
    kinds = [work.eager, work.recording, work.generation, work.onnx] * 2 + [work.transfer]
    spans = {it: 2 * usual_seconds(it) for it in dict.fromkeys(kinds)}
    delays, halfway = {it.__name__: [] for it in spans}, resident_bytes()
    command, pipe = [sys.executable, "-Sc", SENDER], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe) as sender,
        ThreadPoolExecutor() as other,
    ):
        for turn, share in enumerate(np.random.default_rng(seed).random(count)):
            action = kinds[turn % len(kinds)]
            delays[action.__name__].append(
                delay := interrupt(action, share * spans[action], sender)
            )
            faults["lost interrupts"] += delay == np.inf
            faults["held locks"] += not other.submit(work.locks_are_free).result()
            faults["wrong earlier results"] += not work.is_right()
            action()
            faults["wrong later results"] += not work.is_right()
            if turn == count // 2:
                halfway = resident_bytes()
    return delays, resident_bytes() - halfway


def run(name, count, seed=0):
    """The faults, the delays and the host's growth."""
    device, faults = ag.device(name), Counter()
    engine, usual = engine_of(device), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:  # that is for a background job, which ignores the signal
        with (
            tempfile.TemporaryDirectory() as folder,
            live_buffers(engine.backend) as live,
            patch("sys.unraisablehook", lambda it: faults.update([f"swallowed {it.exc_value!r}"])),
        ):
            work = Work(device, folder, np.random.default_rng(seed))
            delays, growth = interrupted(work, count, faults, seed)
            gc.collect()
            work.model.scheduler.forget()
            faults["leaked pages of the cache"] = work.model.scheduler.network.cache.pages_in_use
            del work
            gc.collect()
            engine.release_idle()
            faults["leaked buffers"] = len(live)
    finally:
        signal.signal(signal.SIGINT, usual)
    return faults, delays, growth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--interrupts", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options, start = parser.parse_args(), time.monotonic()
    faults, delays, growth = run(options.device, options.interrupts, options.seed)
    print(f"{ag.device(options.device)}, {time.monotonic() - start:.0f} s")
    for kind, own in delays.items():
        median, worst = 1e3 * np.median(own), 1e3 * max(own)
        print(f"{kind}: {len(own):,} interrupts, delayed {median:.2f} ms, at worst {worst:.1f} ms")
    print(", ".join(f"{count} {what}" for what, count in faults.items()))
    print(f"The host's memory grew by {growth / 2**20:.1f} MiB in the second half")
    sys.exit(faults.total() > 0 or growth > MOST_GROWTH_BYTES)


if __name__ == "__main__":
    main()
