"""The README's program runs as printed."""

import re
from pathlib import Path

import gguf
import numpy as np

from anygemm.formats import FORMATS


def test_the_first_example(tmp_path, monkeypatch, capsys):
    raw, kind = (
        FORMATS["Q4_K"].random_rows(np.random.default_rng(1), 32, 256),
        gguf.GGMLQuantizationType.Q4_K,
    )
    writer = gguf.GGUFWriter(tmp_path / "model-Q4_K_M.gguf", "llama")
    writer.add_tensor("blk.0.ffn_down.weight", raw, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    readme = (Path(__file__).parent.parent / "README.md").read_text("utf8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANYGEMM_DEVICE", "sim")

    names = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)

    y = names["x"].astype(np.float64) @ gguf.dequantize(raw, kind).T
    assert np.linalg.norm(names["y"] - y) < 1e-3 * np.linalg.norm(y)
    assert np.linalg.norm(names["z"] - y @ y.T) < 2e-3 * np.linalg.norm(y @ y.T)
    assert "kernel" in capsys.readouterr().out
