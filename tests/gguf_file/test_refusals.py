"""A file that cannot be read raises one of anygemm's errors, which says why."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Value

from anygemm.core import errors
from anygemm.gguf_file import limits, open_gguf
from tests.gguf_file.files import array, by_hand, integer_key, key, string, tensor, write_model


@pytest.fixture
def path(tmp_path: Path) -> Path:
    return tmp_path / "model.gguf"


def nested(depth: int) -> bytes:
    return array(Value.ARRAY, 1) * (depth - 1) + array(Value.UINT8, 0)


def with_array(value: bytes) -> bytes:
    return by_hand([key("a", Value.ARRAY, value)])


HUGE = struct.pack("<Q", 2**63)
REFUSALS = {
    "empty.*again": b"",
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "HTML page.*/resolve/": b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "safetensors.*Convert": string(b'{"a":{"dtype":"F32"}}'),
    "zip archive": b"PK\x03\x04" + bytes(30),
    "GGML format": b"tjgg" + bytes(30),
    "starts with b'RIFF'": b"RIFF" + bytes(30),
    "version 1,.*newer conversion": b"GGUF" + struct.pack("<IQQ", 1, 0, 0),
    "version 99,.*Upgrade": b"GGUF" + struct.pack("<IQQ", 99, 0, 0),
    "number of tensors.*limit": b"GGUF" + struct.pack("<IQQ", 3, limits.MAX_TENSORS + 1, 0),
    "number of metadata keys.*limit": b"GGUF" + struct.pack("<IQQ", 3, 0, limits.MAX_KEYS + 1),
    "length of a metadata key.*limit": by_hand([HUGE]),
    "length of a tensor's name.*limit": by_hand([], [HUGE]),
    "length of the value of 's'.*limit": by_hand([key("s", Value.STRING, HUGE)]),
    "length of the value of 'a'.*limit": with_array(array(Value.UINT8, 2**40)),
    "length of a string in.*limit": with_array(array(Value.STRING, 1, HUGE)),
    "nesting.*limit": with_array(nested(limits.MAX_NESTING + 1)),
    "number of inner arrays.*limit": with_array(array(Value.ARRAY, limits.MAX_INNER_ARRAYS + 1)),
    "'a' has the unknown type 13": by_hand([key("a", 13, b"")]),
    "'a' has the unknown type 14": with_array(array(14, 0)),
    "key 'a' appears twice": by_hand([integer_key("a", 1)] * 2),
    "tensor 't' appears twice": by_hand([], [tensor("t", (8,))] * 2, bytes(32)),
    "rank of 't'.*limit": by_hand([], [tensor("t", (1,) * 9)], bytes(32)),
    "elements of 't'.*limit": by_hand([], [tensor("t", (0, 2**32, 2**32))]),
    "rows of 100, but Q4_K has blocks of 256": by_hand([], [tensor("t", (1, 100), 12)]),
    "offset of 't', 4,": by_hand([], [tensor("t", (1,), offset=4)], bytes(32)),
    "alignment is 0": by_hand([integer_key("general.alignment", 0)]),
    "alignment is 'x'": by_hand([key("general.alignment", Value.STRING, string(b"x"))]),
    "alignment.*limit": by_hand([integer_key("general.alignment", 2**40)]),
    "split.count is -1": by_hand([integer_key("split.count", -1)]),
    "is shard 6 of 2": by_hand([integer_key("split.no", 5), integer_key("split.count", 2)]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_the_error_says_what_is_wrong(path, message):
    path.write_bytes(REFUSALS[message])
    with pytest.raises(errors.FormatError, match=rf"model\.gguf .*{message}"):
        open_gguf(path)


def write_sparse(path, keys):
    """`keys` are pairs of a key's first bytes and the number of zeros that end it."""
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys)))
        for start, zeros in keys:
            file.write(start)
            file.seek(zeros, os.SEEK_CUR)
        file.truncate()


LONG = struct.pack("<Q", 2**28)


@pytest.mark.parametrize(
    ("value_type", "start", "zeros", "message"),
    [
        (Value.STRING, LONG, 2**28, "size of the header"),
        (Value.ARRAY, array(Value.STRING, 1, LONG), 2**28, "size of the header"),
        (Value.ARRAY, array(Value.UINT64, 2**24), 2**27, "number of items"),
    ],
)
def test_large_values_are_refused_under_a_cap(path, value_type, start, zeros, message):
    write_sparse(path, [(key(f"k{i}", value_type, start), zeros) for i in range(64)])
    source = """
import resource, sys
import anygemm as ag
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
try:
    ag.open_gguf(sys.argv[1])
except ag.Error as error:
    print(error)
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread's buffer would count
    command = [sys.executable, "-c", source, path]
    assert message in subprocess.check_output(command, env=environment, text=True)


def test_shards_share_the_limits(tmp_path):
    items = limits.MAX_ITEMS // 2 + 1
    for number in (0, 1):
        place = [(integer_key("split.no", number), 0), (integer_key("split.count", 2), 0)]
        shard = tmp_path / f"m-0000{number + 1}-of-00002.gguf"
        write_sparse(shard, [*place, (key("a", Value.ARRAY, array(Value.UINT8, items)), items)])
    with pytest.raises(errors.FormatError, match="number of items"):
        open_gguf(shard)


def test_nesting_at_the_limit_is_read(path):
    path.write_bytes(with_array(nested(limits.MAX_NESTING)))
    assert repr(open_gguf(path).metadata["a"]).count("[") == limits.MAX_NESTING


def test_the_other_byte_order_is_named(path):
    write_model(path, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(errors.FormatError, match="big-endian byte order"):
        open_gguf(path)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(errors.MissingFileError, match=r"absent\.gguf"):
        open_gguf(tmp_path / "absent.gguf")
    with pytest.raises(errors.UnreadableFileError, match="is a folder"):
        open_gguf(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(errors.UnreadableFileError, match="not a regular file"):
        open_gguf(tmp_path / "pipe")
    with pytest.raises(errors.UnreadableFileError, match="too long"):
        open_gguf(tmp_path / ("a" * 300))
    for wrong in None, 0, b"GGUF", "a\0b":
        with pytest.raises(errors.ArgumentError, match="takes the path"):
            open_gguf(wrong)


def test_a_cut_anywhere_gives_the_expected_and_actual_size(path):
    write_model(path)
    whole, data_start = path.stat().st_size, int(gguf.GGUFReader(path).data_offset)
    for size in whole - 1, whole - 100, *range(data_start, 0, -1):
        os.truncate(path, size)
        expected = f"{whole:,} bytes" if size >= data_start else r"(at least )?[\d,]+ bytes"
        with pytest.raises(errors.FormatError, match=f"truncated: expected {expected}.* {size:,} "):
            open_gguf(path)


def test_a_mutated_header_raises_only_anygemm_errors(tmp_path):
    write_model(tmp_path / "model.gguf", alignment=32)
    original = (tmp_path / "model.gguf").read_bytes()
    header_size = gguf.GGUFReader(tmp_path / "model.gguf").data_offset
    rng, refused, rounds = np.random.default_rng(0), 0, 1500
    for i in range(rounds):
        data = bytearray(original)
        for at in rng.integers(0, header_size, rng.integers(1, 4)):
            width = rng.choice([1, 1, 4, 8])
            data[at : at + width] = bytes([rng.choice([0, 1, 9, 255, rng.integers(256)])]) * width
        path = tmp_path / f"{i}.gguf"
        path.write_bytes(data)
        try:
            with open_gguf(path) as file:
                dict(file.metadata)
                for name, info in file.tensors.items():
                    assert file.raw(name).nbytes == info.nbytes
        except errors.Error:
            refused += 1
        path.unlink()
    assert 0 < refused < rounds  # the mutations reach both outcomes
