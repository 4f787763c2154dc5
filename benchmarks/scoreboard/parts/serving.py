"""`anygemm serve` beside `llama-server`, as clients on loopback see them.

Each client streams a sampled completion of a new prompt. Speculation is off.
"""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from statistics import median

import anygemm as ag
from benchmarks.clients import Clients, model_file
from benchmarks.llama_cpp import LLAMA, fair_peer
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Headline, Options, Part, Reading, Readings

WAIT = {"what": "longest wait"}


class Served(Clients):
    """A server's process, and its clients."""

    def __init__(self, command: Sequence[object], listed: list[str], stack: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        super().__init__(port, listed)
        self._log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self._process = subprocess.Popen(command, stdout=self._log, stderr=self._log)
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + 300
        while self._process.poll() is None and time.monotonic() < deadline:
            if self.is_ready():
                return
            time.sleep(0.1)
        self._log.seek(0)
        raise SystemExit(f"{self._process.args[0]} failed:\n{self._log.read()[-2000:]}")


def longest_wait(served: Served, lengths: Sequence[int], crowds: Sequence[int]) -> float:
    """The most by which the first request of a shape takes longer than the median of the next."""
    shapes = [(it, [[2]]) for it in lengths] + [(lengths[2], [[4]] * it) for it in crowds]
    seeds, waits = count(100), []
    for prompt, answers in shapes:
        first, *later = (served.run(next(seeds), prompt, answers)[0] for _ in range(3))
        waits.append(first - median(later))
    return max(*waits, 1e-6)


def measure(options: Options) -> Iterator[Reading]:
    path, listed = model_file(options.inputs, options.tiny)
    prompt, answer, most, context = (6, 4, 2, 32) if options.tiny else (250, 128, 16, 4096)
    lengths = [it for it in (1, 3, 10, 27, 70, 190, 511, 700, 1300, 2600, 4000) if it < context]
    peer = None if options.ours else fair_peer(options.llama_folder("lib"), ag.device())
    ours = [sys.executable, "-m", "anygemm", "serve", path, "--speculate", "off"]
    commands = {OURS: [*ours, "--parallel", most, "--context", context]}
    if options.precision:
        commands[OURS] += ["--precision", options.precision]
    if peer:  # without --cache-ram 0, it copies each ended request's cache to the host
        theirs = [options.llama_folder("bin") / "llama-server", "-m", path, "-ngl", 99, "-fa", "on"]
        commands = {LLAMA: [*theirs, "-np", most, "-c", 512 * most, "--cache-ram", 0], **commands}

    with ExitStack() as stack:
        sides = {side: Served(it, listed, stack) for side, it in commands.items()}
        for side, served in sides.items():
            served.wait_until_ready()
            if side == LLAMA:  # it compiles as it meets each size of batch
                served.run(0, prompt, [[it + 2, 2] for it in range(most)])
                served.run(1, prompt, [[answer]])
        for side, served in sides.items():
            if side == OURS:  # its first requests; the peer has left the clocks warm
                crowds = [it for it in (2, 3, 5, 9, 16) if it <= most]
                yield Reading(WAIT, OURS, longest_wait(served, lengths, crowds))
            seeds, version = count(2), peer.version if peer and side == LLAMA else ""
            for clients, repeats in ((1, 5), (most, 3)):
                runs = [
                    served.run(next(seeds), prompt, [[answer]] * clients) for _ in range(repeats)
                ]
                each = median(seconds / tokens for seconds, tokens in runs)
                yield Reading({"clients": clients}, side, each, version=version)


def table(readings: Readings) -> str:
    rows = []
    for clients in readings.distinct("clients"):
        own = readings.where(clients=clients)
        rates = (f"{1 / it:,.0f}" if (it := own.value(side)) else "" for side in (OURS, LLAMA))
        rows.append([clients, *rates, tables.ratio(own.ratios(OURS, LLAMA))])
    wait = tables.time(readings.where(**WAIT).value(OURS), 1e-3)
    return (
        tables.table(["Clients", "Tokens a second", "llama-server", "Ratio"], rows)
        + f"\n\nA first request of any length or crowd took at most {wait} ms more than later ones."
    )


def headline(readings: Readings) -> Headline:
    work = f"Serving the 8B model: {' and '.join(map(str, readings.distinct('clients')))} clients"
    speed = ", ".join(f"{it:.1f}×" for it in readings.ratios(OURS, LLAMA))
    return Headline(work, speed, "llama-server Vulkan")


PARTS = (Part("serving", measure, table, headline),)
