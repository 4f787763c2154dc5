"""Clients of a server on loopback, and a random model with a vocabulary for it to serve."""

import http.client
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import gguf
import numpy as np

from benchmarks import random_weights
from tests.llm.vocabularies import spelt

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0}


@cache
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


def model_file(folder: Path, tiny: bool) -> tuple[Path, list[str]]:
    """The shape of Qwen3-8B, written unless it is there, and words that are one token each."""
    shape = random_weights.SHAPES["qwen3-8b"]
    keys = shape.keys(tiny=True) | {"vocab_size": 8192} if tiny else shape.keys()
    path = folder / f"qwen3-8b{'-tiny' * tiny}-Q4_K_M-vocabulary.gguf"
    if not path.exists():
        random_weights.write(path, shape.architecture, keys, vocabulary(keys["vocab_size"]))
    return path, words(keys["vocab_size"])


class Clients:
    """They stream sampled completions. Equal seeds give every server the same prompts."""

    def __init__(self, port: int, listed: list[str]) -> None:
        self._port, self._words = port, listed

    def is_ready(self) -> bool:
        with suppress(OSError), self._connect() as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def text(self, rng: np.random.Generator, tokens: int) -> str:
        return "".join(self._words[it] for it in rng.integers(len(self._words), size=tokens))

    def run(self, seed: int, prompt: int, answers: Sequence[Sequence[int]]) -> tuple[float, int]:
        """Seconds, and tokens generated. `answers` has the lengths that each client asks for."""
        rng = np.random.default_rng(seed)
        bodies = [[body(rng, self.text(rng, prompt), it) for it in own] for own in answers]
        with ThreadPoolExecutor(len(answers)) as pool:
            start = time.perf_counter()
            streams = list(pool.map(lambda own: list(map(self.post, own)), bodies))
            seconds = time.perf_counter() - start
        pairs = zip(streams, answers, strict=True)
        asked = (it for own in pairs for it in zip(*own, strict=True))
        return seconds, sum(generated(stream, prompt, most) for stream, most in asked)

    def post(self, body: str, patience: int | None = None) -> str:
        """The stream. With `patience`, the client leaves after so many bytes of it."""
        with self._connect() as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", body.encode(), headers)
            if patience == 0:
                return ""
            with connection.getresponse() as response:
                return response.read(patience).decode()

    def _connect(self) -> "closing[http.client.HTTPConnection]":
        return closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=120))


def body(rng: np.random.Generator, prompt: str, most: int, **more: Any) -> str:
    asked = {"prompt": prompt, "max_tokens": most, "seed": int(rng.integers(1 << 31))}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(asked | streamed | SAMPLING | more)


def generated(stream: str, prompt: int, most: int) -> int:
    """The usage must agree with the request and with the text, in which most tokens are a word."""
    chunks = [json.loads(it[6:]) for it in stream.split("\n\n") if it.startswith("data: {")]
    usage = chunks[-1].get("usage") if chunks else None
    if not usage or usage["prompt_tokens"] != prompt or not stream.endswith("[DONE]\n\n"):
        raise SystemExit(f"A request of {prompt} tokens failed: {stream[-500:]}")
    choices, tokens = [it for own in chunks for it in own["choices"]], usage["completion_tokens"]
    if tokens != most and choices[-1]["finish_reason"] != "stop":
        raise SystemExit(f"An answer of {most} tokens ended after {tokens}: {stream[-500:]}")
    text = "".join(it["text"] for it in choices)
    if not tokens // 2 - 2 <= text.count(" ") <= tokens:
        raise SystemExit(f"This is not {tokens} tokens: {text!r}")
    return tokens
