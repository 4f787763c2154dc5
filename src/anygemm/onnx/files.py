"""Feeds and results as .npy and .npz files."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from anygemm.core.errors import (
    ArgumentError,
    FormatError,
    MissingFileError,
    UnreadableFileError,
    UnwritableFileError,
)
from anygemm.core.op import Array


def read_feeds(sources: Iterable[str], inputs: Sequence[str]) -> dict[str, Array]:
    """Each source is FILE.npz, NAME=FILE.npy, or FILE.npy for a model with one input."""
    feeds: dict[str, Array] = {}
    for source in sources:
        name = next((it for it in inputs if source.startswith(f"{it}=")), None)
        if name is None and "=" in source and not Path(source).exists():
            raise ArgumentError(f"{source} names none of the model's inputs, {list(inputs)}.")
        found = _read(source if name is None else source[len(name) + 1 :])
        if not isinstance(found, dict):
            if name is None and len(inputs) != 1:
                raise ArgumentError(
                    f"The model has the inputs {list(inputs)}. Say which this is: NAME={source}."
                )
            found = {name or inputs[0]: found}
        elif name is not None:
            raise ArgumentError(f"A .npz file names its own arrays. Leave out {name}=.")
        if twice := feeds.keys() & found.keys():
            raise ArgumentError(f"The input {twice.pop()!r} is given twice. Give it once.")
        feeds |= found
    return feeds


def _read(path: str) -> Array | dict[str, Array]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except FileNotFoundError:
        raise MissingFileError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise UnreadableFileError(f"{path} cannot be read: {error.strerror or error}.") from error
    except MemoryError as error:
        raise FormatError(f"{path} is damaged, or too large for memory: {error}.") from error
    except Exception as error:  # NumPy passes on those of zipfile, zlib and Python's own parser
        raise FormatError(
            f"{path} is not a .npy or .npz file of numbers. Write it with `numpy.save`."
        ) from error


def check_destination(path: str, outputs: Sequence[str]) -> None:
    suffix = Path(path).suffix
    if suffix != ".npz" and (suffix != ".npy" or len(outputs) != 1):
        fitting = "a .npy or .npz" if len(outputs) == 1 else "a .npz"
        raise ArgumentError(f"The outputs {list(outputs)} need {fitting} file, not {path}.")


def write_results(path: str, results: Mapping[str, Array]) -> None:
    try:
        if Path(path).suffix == ".npy":
            np.save(path, next(iter(results.values())))
            return
        # `numpy.savez` would take an output named "file" for its own argument.
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise UnwritableFileError(f"{path} cannot be written: {error.strerror}.") from error
