"""Token ids, perplexities and embeddings from llama.cpp's programs, on the CPU."""

import json
import re
import subprocess
import tempfile
from pathlib import Path


class LlamaTools:
    """`folder` holds llama-tokenize, llama-perplexity and llama-embedding."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def version(self) -> str:
        found = re.search(r"version: (.*)", self._run("llama-perplexity", "--version").stderr)
        return found[1] if found else "unknown"

    def tokenize(self, model: Path, text: str) -> list[int]:
        return json.loads(self._read("llama-tokenize", model, text, "--ids").stdout)

    def perplexity(self, model: Path, text: str, window: int, windows: int, *flags: str) -> float:
        sizes = ("-c", window, "-b", window, "--chunks", windows, "-ngl", 0)
        done = self._read("llama-perplexity", model, text, *sizes, *flags)
        found = re.search(r"Final estimate: PPL = (\S+)", done.stdout + done.stderr)
        if found is None:
            raise SystemExit(f"llama-perplexity gave no result:\n{done.stderr[-1000:]}")
        return float(found[1])

    def embeddings(self, model: Path, lines: list[str]) -> list[list[float]]:
        flags = "--embd-output-format", "array", "-ngl", 0
        return json.loads(self._read("llama-embedding", model, "\n".join(lines), *flags).stdout)

    def _read(self, program: str, model: Path, text: str, *flags: object):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "text")
            path.write_bytes(text.encode())
            return self._run(program, "-m", model, "-f", path, "--no-escape", *flags)

    def _run(self, program: str, *arguments: object):
        command = [str(each) for each in (self._folder / program, *arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stderr[-1000:]}")
        return done
