"""Ten times the header costs about ten times as much, in lines run and in memory."""

import sys
import tracemalloc

import pytest
from gguf import GGUFValueType as Value

from anygemm.gguf_file import open_gguf
from tests.gguf_file.files import array, by_hand, key, string, tensor


def tensors(count):
    return by_hand(
        tensors=[tensor(f"t{i}", (8,), 0, 32 * i) for i in range(count)], data=bytes(32 * count)
    )


def vocabulary(count):
    tokens = b"".join(string(b"token%d" % i) for i in range(count))
    return by_hand([key("tokenizer.ggml.tokens", Value.ARRAY, array(Value.STRING, count, tokens))])


def cost(path):
    lines, before = 0, sys.gettrace()

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        dict(open_gguf(path).metadata)
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(before)
        tracemalloc.stop()


@pytest.mark.parametrize("make", [tensors, vocabulary])
def test_opening_grows_in_proportion(make, tmp_path):
    for count in (500, 5000):
        (tmp_path / f"{count}").write_bytes(make(count))
    open_gguf(tmp_path / "500")  # imports what it needs
    for small, large in zip(cost(tmp_path / "500"), cost(tmp_path / "5000"), strict=True):
        assert 2 * small < large < 13 * small
