"""Finds the other shards of a split model from any one, and checks that they belong together."""

import re
from collections import Counter
from pathlib import Path

from anygemm.core.errors import FormatError, MissingFileError
from anygemm.core.paths import in_any_case
from anygemm.gguf_file.container import Container, read_container
from anygemm.gguf_file.cursor import damaged

_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})(-of-([0-9]{5})\.gguf)", re.IGNORECASE)


def read_shards(path: Path) -> list[Container]:
    """Every file of the model at `path`, in order. The first holds the model's metadata."""
    totals = Counter[str]()
    opened = read_container(path, totals)
    number, count = _place(opened)
    if count <= 1:
        return [opened]
    paths = _shard_paths(path, number, count)
    _require_present(path, paths)
    shards = [opened if each == path else read_container(each, totals) for each in paths]
    _check_one_model(shards)
    return shards


def shard_names(name: str) -> list[str]:
    """Every file of a model, going only by the name of one."""
    parts = _SHARD_NAME.fullmatch(name)
    if parts is None:
        return [name]
    return [f"{parts[1]}-{i + 1:05}{parts[3]}" for i in range(int(parts[4]))]


def _integer(shard: Container, key: str) -> int:
    value = shard.metadata.get(key, 0)
    if type(value) is not int or value < 0:
        raise damaged(shard.path, f"{key} is {value!r:.40}, not a count")
    return value


def _place(shard: Container) -> tuple[int, int]:
    """The shard's number, from 1 as in its name, and the number of shards."""
    number, count = _integer(shard, "split.no") + 1, _integer(shard, "split.count") or 1
    if count > 1 and number > count:
        raise damaged(shard.path, f"it says that it is shard {number} of {count}")
    return number, count


def _shard_paths(path: Path, number: int, count: int) -> list[Path]:
    # The path is not resolved: in a Hugging Face cache, only the links have these names.
    name = _SHARD_NAME.fullmatch(path.name)
    if name is None or (int(name[2]), int(name[4])) != (number, count):
        raise FormatError(
            f"{path} is shard {number} of {count}, and the others are found by name. Rename the "
            f"shards so that this one ends in -{number:05}-of-{count:05}.gguf."
        )
    return in_any_case([path.with_name(each) for each in shard_names(path.name)])


def _require_present(path: Path, paths: list[Path]) -> None:
    missing = [each.name for each in paths if not each.exists()]
    if missing:
        names = ", ".join(missing[:3]) + (f" and {len(missing) - 3} more" if missing[3:] else "")
        raise MissingFileError(
            f"{path} is one of {len(paths)} shards, and its folder lacks {names}. "
            "Download every shard into the same folder."
        )


def _check_one_model(shards: list[Container]) -> None:
    def mismatch(problem: str) -> FormatError:
        return FormatError(
            f"The shards of {shards[0].path} do not belong together: {problem}. "
            "Download them all again from one source."
        )

    owners: dict[str, str] = {}
    for expected, shard in enumerate(shards, 1):
        number, count = _place(shard)
        if (number, count) != (expected, len(shards)):
            raise mismatch(f"{shard.path.name} says that it is shard {number} of {count}")
        for name in shard.entries:
            if name in owners:
                raise mismatch(f"the tensor {name!r} is in {owners[name]} and {shard.path.name}")
            owners[name] = shard.path.name
    declared = _integer(shards[0], "split.tensors.count")
    if declared and declared != len(owners):
        raise mismatch(f"they hold {len(owners)} tensors, and the first declares {declared}")
