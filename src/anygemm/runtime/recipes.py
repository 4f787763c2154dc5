"""Pickling what lives on a device, as a recipe that another process follows on its own device."""

import threading
import zlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from anygemm.core.errors import FormatError

_SAMPLES, _SAMPLE_BYTES = 32, 256


class Recipe(NamedTuple):
    make: Callable[[], "Reopens"]
    """It can be pickled, and uses the default device."""
    path: str = ""
    fingerprint: int = 0

    def follow(self) -> "Reopens":
        made = self.make()
        if self.path and made.__getstate__().fingerprint != self.fingerprint:
            raise FormatError(
                f"{self.path} is not the file that it was where this {type(made).__name__} was "
                "pickled. Give every worker the same file at that path."
            )
        return made


def fingerprint(arrays: Iterable[NDArray[Any]]) -> int:
    """Of sizes and a spread of bytes: it tells two models apart without reading either whole."""
    digest = 0
    for array in arrays:
        data = array.ravel().view(np.uint8)
        digest = zlib.crc32(str(data.size).encode(), digest)
        for at in range(0, data.size, max(data.size // _SAMPLES, _SAMPLE_BYTES)):
            digest = zlib.crc32(data[at : at + _SAMPLE_BYTES].tobytes(), digest)
    return digest


class _Waiting(NamedTuple):
    recipe: Recipe
    lock: "threading.Lock"


class Reopens:
    """It is made again at its first use, since a scheduler unpickles what it only passes on."""

    def _recipe(self) -> Recipe:
        raise NotImplementedError

    def _describe(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        state = "not yet opened in this process" if "_waiting" in vars(self) else self._describe()
        return f"<{type(self).__name__} {state}>"

    def __getstate__(self) -> Recipe:
        waiting: _Waiting | None = vars(self).get("_waiting")
        return waiting.recipe if waiting else self._recipe()

    def __setstate__(self, recipe: Recipe) -> None:
        vars(self)["_waiting"] = _Waiting(recipe, threading.Lock())

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self  # what it computes never changes, and threads may share it

    if not TYPE_CHECKING:  # where it would hide every misspelt attribute

        def __getattr__(self, name: str) -> Any:
            state = vars(self)
            # Libraries probe for protocols such as `__array__` and `_repr_html_`.
            if name.startswith("_") and not name.endswith("_") and (it := state.get("_waiting")):
                with it.lock:
                    if "_waiting" in state:
                        state.update(vars(it.recipe.follow()))
                        del state["_waiting"]
            return object.__getattribute__(self, name)
