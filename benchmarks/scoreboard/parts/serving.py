"""`anygemm serve` beside `llama-server`, as clients on loopback see them.

Each client streams sampled completions of new prompts, one after another. Speculation is off.
"""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import count, islice, product
from pathlib import Path
from statistics import median
from string import ascii_lowercase
from typing import Any

import gguf
import numpy as np

import anygemm as ag
from benchmarks import random_weights
from benchmarks.llama_cpp import LLAMA, fair_peer
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Options, Part, Reading, Readings
from tests.llm.vocabularies import spelt

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0}
WAIT = {"what": "longest wait"}


def words(size: int) -> list[str]:
    """What a vocabulary holds between the bytes and its last token."""
    spellings = (it for length in count(1) for it in product(ascii_lowercase, repeat=length))
    return [" " + "".join(it) for it in islice(spellings, size - 257)]


def vocabulary(size: int) -> dict[str, Any]:
    """Bytes that are part of a character are marked unused, so that random text is valid."""
    space, kinds = spelt(b" "), gguf.TokenType
    listed = [it.replace(" ", space) for it in words(size)]
    types = [kinds.NORMAL] * 128 + [kinds.UNUSED] * 128 + [kinds.NORMAL] * len(listed)
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*spelt(bytes(range(256))), *listed, "<|endoftext|>"],
        "token_type": [*map(int, types), int(kinds.CONTROL)],
        "merges": [f"{it[:-1]} {it[-1]}" for it in listed],
        "bos_token_id": size - 1,
        "eos_token_id": size - 1,
        "add_bos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


class Served:
    """A server's process, and its clients. Every server gets the same prompts in the same order."""

    def __init__(self, command: Sequence[object], listed: list[str], stack: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        command = [*map(str, command), "--host", "127.0.0.1", "--port", str(self._port)]
        self._process = subprocess.Popen(command, stdout=self._log, stderr=self._log)
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self._words = listed

    def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with suppress(OSError), self._connect() as connection:
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.1)
        self._log.seek(0)
        raise SystemExit(f"{self._process.args[0]} failed:\n{self._log.read()[-2000:]}")

    def run(self, seed: int, prompt: int, answers: Sequence[Sequence[int]]) -> tuple[float, int]:
        """Seconds, and tokens generated. `answers` has the lengths that each client asks for."""
        rng = np.random.default_rng(seed)

        def body(length: int) -> str:
            text = "".join(self._words[it] for it in rng.integers(len(self._words), size=prompt))
            asked = {"prompt": text, "max_tokens": length, "seed": int(rng.integers(1 << 31))}
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            return json.dumps(asked | streamed | SAMPLING)

        bodies = [list(map(body, own)) for own in answers]
        with ThreadPoolExecutor(len(answers)) as pool:
            start = time.perf_counter()
            streams = list(pool.map(lambda own: list(map(self._post, own)), bodies))
            seconds = time.perf_counter() - start
        return seconds, sum(_generated(it, prompt) for own in streams for it in own)

    def _post(self, body: str) -> str:
        with self._connect() as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", body.encode(), headers)
            return connection.getresponse().read().decode()

    def _connect(self) -> "closing[http.client.HTTPConnection]":
        return closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=600))


def _generated(stream: str, prompt: int) -> int:
    """The usage must agree with the prompt and with the text, in which most tokens are a word."""
    chunks = [json.loads(it[6:]) for it in stream.split("\n\n") if it.startswith("data: {")]
    usage = chunks[-1].get("usage") if chunks else None
    if not usage or usage["prompt_tokens"] != prompt or not stream.endswith("[DONE]\n\n"):
        raise SystemExit(f"A request of {prompt} tokens failed: {stream[-500:]}")
    text = "".join(it["text"] for chunk in chunks for it in chunk["choices"])
    if not (tokens := usage["completion_tokens"]) // 2 - 2 <= text.count(" ") <= tokens:
        raise SystemExit(f"This is not {tokens} tokens: {text!r}")
    return tokens


def longest_wait(served: Served, lengths: Sequence[int], crowds: Sequence[int]) -> float:
    """The most by which the first request of a shape takes longer than the median of the next."""
    shapes = [(it, [[2]]) for it in lengths] + [(lengths[2], [[4]] * it) for it in crowds]
    seeds, waits = count(100), []
    for prompt, answers in shapes:
        first, *later = (served.run(next(seeds), prompt, answers)[0] for _ in range(3))
        waits.append(first - median(later))
    return max(*waits, 1e-6)


def measure(options: Options) -> Iterator[Reading]:
    shape = random_weights.SHAPES["qwen3-8b"]
    keys = shape.keys(tiny=True) | {"vocab_size": 8192} if options.tiny else shape.keys()
    path: Path = options.inputs / f"qwen3-8b{'-tiny' * options.tiny}-Q4_K_M-vocabulary.gguf"
    if not path.exists():
        random_weights.write(path, shape.architecture, keys, vocabulary(keys["vocab_size"]))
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
        listed = words(keys["vocab_size"])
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
            served.run(2, prompt, [[answer]])
            for clients, requests in ((1, 4), (most, 2)):
                seconds, tokens = served.run(2 + clients, prompt, [[answer] * requests] * clients)
                version = peer.version if peer and side == LLAMA else ""
                yield Reading({"clients": clients}, side, seconds / tokens, version=version)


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


PARTS = (Part("serving", measure, table),)
