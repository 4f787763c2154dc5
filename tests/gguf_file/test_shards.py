"""A split model opens whole from any shard, and a wrong set of shards is named."""

from pathlib import Path

import numpy as np
import pytest

from anygemm.core.errors import FormatError, MissingFileError
from anygemm.gguf_file import open_gguf
from tests.gguf_file.files import by_hand, integer_key, tensor, write_model


def split_model(folder: Path) -> tuple[list[Path], dict[str, np.ndarray]]:
    raws = write_model(folder / "model.gguf", split_max_tensors=3, small_first_shard=True)
    return [folder / f"model-0000{i}-of-00003.gguf" for i in (1, 2, 3)], raws


@pytest.mark.parametrize("opened", range(3))
def test_any_shard_opens_the_whole_model(tmp_path, opened):
    paths, raws = split_model(tmp_path)
    with open_gguf(paths[opened]) as file:
        assert file.metadata["llama.block_count"] == 1
        assert list(file.tensors) == list(raws)
        for name, raw in raws.items():
            np.testing.assert_array_equal(file.raw(name), raw)


def test_shards_may_be_links_to_files_with_other_names(tmp_path):
    paths, raws = split_model(tmp_path)
    for i, path in enumerate(paths):
        path.symlink_to(path.rename(tmp_path / f"blob{i}"))
    assert list(open_gguf(paths[1]).tensors) == list(raws)


@pytest.mark.parametrize("deleted", range(3))
def test_a_missing_shard_is_named(tmp_path, deleted):
    paths, _ = split_model(tmp_path)
    paths[deleted].unlink()
    with pytest.raises(MissingFileError, match=f"lacks {paths[deleted].name}"):
        open_gguf(paths[deleted - 1])


@pytest.mark.parametrize("opened", range(3))
def test_spaces_accents_and_another_letter_case(tmp_path, opened):
    (folder := tmp_path / "mes modèles").mkdir()
    paths, raws = split_model(folder)
    names = ["Été 1-00001-of-00003.gguf", "ÉTÉ 1-00002-OF-00003.GGUF", "été 1-00003-of-00003.gguf"]
    paths = [path.rename(folder / name) for path, name in zip(paths, names, strict=True)]
    assert list(open_gguf(paths[opened]).tensors) == list(raws)


def test_a_truncated_shard_is_named(tmp_path):
    paths, _ = split_model(tmp_path)
    paths[2].write_bytes(paths[2].read_bytes()[:-1])
    with pytest.raises(FormatError, match=f"{paths[2].name} is truncated"):
        open_gguf(paths[0])


def test_a_renamed_shard_is_told_its_name(tmp_path):
    paths, _ = split_model(tmp_path)
    with pytest.raises(FormatError, match=r"shard 2 of 3.*-00002-of-00003\.gguf"):
        open_gguf(paths[1].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("index", "name", "message"),
    [
        (1, "a", "says that it is shard 2 of 3"),
        (2, "blk.0.attn_q.weight", r"attn_q.weight' is in model-00002.* and model-00003"),
        (2, "a", "hold 4 tensors, and the first declares 6"),
    ],
)
def test_a_shard_of_another_model_is_refused(tmp_path, index, name, message):
    paths, _ = split_model(tmp_path)
    keys = [integer_key("split.no", index), integer_key("split.count", 3)]
    paths[2].write_bytes(by_hand(keys, [tensor(name, (8,))], bytes(32)))
    with pytest.raises(FormatError, match=message):
        open_gguf(paths[0])


def test_a_file_cut_short_while_open_is_an_error(tmp_path):
    paths, raws = split_model(tmp_path)
    with open_gguf(paths[0]) as file:
        paths[2].write_bytes(b"")
        for read in file.raw, lambda name: file.weight(name, "sim:minimal"):
            with pytest.raises(FormatError, match=r"00003.gguf is truncated.*has 0 bytes"):
                read("token_embd.weight")
        first = next(iter(raws))
        np.testing.assert_array_equal(file.raw(first), raws[first])
