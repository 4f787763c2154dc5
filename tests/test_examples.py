"""The programs in `examples/` run as a user would run them."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from anygemm.llm import Model
from tests.llm.anchors import write_anchor
from tests.onnx_models import graphs
from tests.ops.operands import attended

ROOT = Path(__file__).parent.parent


def run(*arguments):
    environment = {**os.environ, "ANYGEMM_DEVICE": "vulkan", "PYTHONUTF8": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_every_example_is_tested():
    names = {path.stem for path in (ROOT / "examples").glob("*.py")}
    assert names and all(f"test_{name}" in globals() for name in names)


def test_quantised_layer():
    lines = run("examples/quantised_layer.py").splitlines()
    assert [float(line.split()[-1]) < 2e-3 for line in lines] == [True, True]


def test_complete_prompts(tmp_path):
    path, prompts = write_anchor(tmp_path / "model.gguf", "llama"), ["Once", "def"]
    with Model(path, "vulkan") as model:
        endings = model.generate_batch(prompts, max_tokens=24, temperature=0)
    assert all(endings)
    printed = run("examples/complete_prompts.py", path, *prompts)
    assert printed == f"Once{endings[0]}\ndef{endings[1]}\n"


WITH_A_DEATH = """
import os, signal, sys
from distributed import Client, LocalCluster, WorkerPlugin
sys.path.insert(0, "examples")
import embed_corpus

class Saboteur(WorkerPlugin):
    '''Kills the first worker that has finished one batch and starts another.'''
    def __init__(self, marker):
        self.marker, self.done = marker, False

    def transition(self, key, start, finish, **_):
        if str(key).startswith("embed"):
            self.done |= finish == "memory"
            if self.done and finish == "executing" and not os.path.exists(self.marker):
                open(self.marker, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)

options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
with LocalCluster(n_workers=2, threads_per_worker=1, **options) as it, Client(it) as client:
    client.register_plugin(Saboteur(sys.argv[1]))
    embed_corpus.main(client, *sys.argv[2:])
"""


def test_a_corpus_in_another_encoding_is_refused(tmp_path):
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "t.json"))
    (tmp_path / "corpus.txt").write_text("a", "utf-16")
    tokenized = runpy.run_path(ROOT / "examples/embed_corpus.py")["tokenized"]
    with pytest.raises(SystemExit, match="is not UTF-8, at byte 0"):
        tokenized(tmp_path / "corpus.txt", tmp_path / "t.json")


def test_embed_corpus(tmp_path):
    model = onnx.ModelProto.FromString(graphs.encoder())
    for new, declared in zip(("input_ids", "attention_mask"), model.graph.input, strict=True):
        for node in model.graph.node:
            node.input[:] = [new if name == declared.name else name for name in node.input]
        declared.name = new
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    ids = np.random.default_rng(0).integers(50, size=(200, 5))
    files = [tmp_path / name for name in ("killed", "m.onnx", "t.json", "corpus.txt", "out.npy")]
    onnx.save(model, files[1])
    tokenizer.save(str(files[2]))
    lines = (" ".join(f"w{i}" for i in row) for row in ids)
    files[3].write_bytes("".join(f"{line}\r\n" for line in lines).encode())

    run("-c", WITH_A_DEATH, *files)

    assert files[0].exists()
    total = graphs.expected(graphs.encoder(), {"ids": ids, "mask": ids * 0 + 1})[0].sum(axis=1)
    expected = total / np.linalg.norm(total, axis=1, keepdims=True)
    np.testing.assert_allclose(np.load(files[4]), expected, atol=1e-5)


def test_transformer_block(monkeypatch):
    monkeypatch.setenv("ANYGEMM_DEVICE", "sim:minimal")
    it = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "transformer_block.py")))

    def linear(x, w):
        return x @ w.dequantize().T

    def norm(x, weight):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight.numpy()

    x = it.x.numpy().astype(float)
    qkv = linear(norm(x, it.norms[0]), it.w_qkv).reshape(24, 8, 32).swapaxes(0, 1)
    turned = (qkv[..., :16] + 1j * qkv[..., 16:]) * np.exp(1j * it.angles)
    qk = np.concatenate([turned.real, turned.imag], -1)
    heads = attended(qk[:4], qk[4:6], qkv[6:], causal=True)
    x = x + linear(heads.swapaxes(0, 1).reshape(24, -1), it.w_out)
    gate, up = np.split(linear(norm(x, it.norms[1]), it.w_gate_up), 2, -1)
    expected = x + linear(gate / (1 + np.exp(-gate)) * up, it.w_down)
    assert np.linalg.norm(it.y.numpy() - expected) < 2e-3 * np.linalg.norm(expected)
