"""Makes GGUF files for the tests: valid ones with the `gguf` package, odd ones by hand."""

import struct
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

# A "Q4_K_M" model whose rows no K-quant block divides holds such a mixture.
TENSORS = {
    "blk.0.ffn_down.weight": ("Q4_K", (3, 512)),
    "blk.0.attn_q.weight": ("Q5_0", (2, 896)),
    "blk.0.attn_k.weight": ("IQ4_NL", (2, 896)),
    "blk.0.ffn_up_exps.weight": ("Q6_K", (2, 3, 256)),
    "output_norm.weight": ("F32", (7,)),
    "token_embd.weight": ("Q8_0", (5, 896)),
}


def write_model(path: Path, alignment: int | None = None, **options) -> dict[str, np.ndarray]:
    """Writes `TENSORS` with random bytes, and returns those."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_block_count(1)
    writer.add_token_list(["a", "", "naïve", "🙂"])
    writer.add_token_scores([0.5, -1.0, 2.0, 0.0])
    writer.add_array("nested", [[1, 2], [3]])
    rng, raws = np.random.default_rng(0), {}
    for name, (format, shape) in TENSORS.items():
        kind = gguf.GGMLQuantizationType[format]
        raws[name] = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
        writer.add_tensor(name, raws[name], raw_dtype=kind)
    finish(writer)
    return raws


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def string(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def key(name: str, value_type: int, value: bytes) -> bytes:
    return string(name.encode()) + struct.pack("<I", value_type) + value


def integer_key(name: str, value: int) -> bytes:
    return key(name, gguf.GGUFValueType.INT64, struct.pack("<q", value))


def array(value_type: int, count: int, items: bytes = b"") -> bytes:
    return struct.pack("<IQ", value_type, count) + items


def tensor(name: str, shape: Sequence[int], type_number: int = 0, offset: int = 0) -> bytes:
    fields = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_number, offset)
    return string(name.encode()) + fields


def by_hand(keys: Sequence[bytes] = (), tensors: Sequence[bytes] = (), data: bytes = b"") -> bytes:
    header = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys)), *keys, *tensors])
    return header + bytes(-len(header) % 32) + data
