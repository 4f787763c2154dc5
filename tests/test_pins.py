"""The SPIR-V and dispatch lists of whole models, so that a reshaping is seen to change neither.

`python -m tests.test_pins` writes them again.
"""

import hashlib
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import anygemm as ag
from anygemm.lang.spirv import to_spirv
from anygemm.llm.network import Network
from anygemm.onnx import InferenceSession
from tests.llm.models import write_model
from tests.onnx_models import graphs
from tests.oracle import simulated

PINS = Path(__file__).with_name("pins.txt")


def dispatches(folder):
    device, lines = simulated("nvidia"), []
    digest = cache(lambda it: hashlib.sha1(to_spirv(it.program)).hexdigest()[:12])
    device._engine().backend.replay = lambda launches: lines.extend(
        f"{digest(pipeline)} {grid} {[it[1:] for it in bindings]} {params}"
        for pipeline, bindings, params, grid in launches
    )
    device._engine().backend.read = lambda _buffer, _offset, into: into.fill(0)
    sizes = {"layers": 1, "width": 256, "hidden": 512, "heads": 4, "head": 64}
    path = write_model(folder / "model.gguf", "qwen3", "Q4_K", {"attn_v": "Q6_K"}, **sizes)
    with ag.open_gguf(path) as file:
        network = Network(file, device)
    lines.append("prompt")
    network.prompt(np.arange(64))
    lines.append("step")
    network.step([1], [0], [64])
    for precision in ("f32", "f16"):
        lines.append(f"onnx {precision}")
        InferenceSession(graphs.encoder(), device, precision).run(None, graphs.tokens(2, 9))
        image = graphs.normal(2, 3, 12, 16)
        InferenceSession(graphs.detector(), device, precision).run(None, {"x": image})
    return lines


def test_shaders_and_dispatches_are_as_pinned(tmp_path):
    assert dispatches(tmp_path) == PINS.read_text().splitlines()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        PINS.write_text("\n".join(dispatches(Path(folder))) + "\n")
