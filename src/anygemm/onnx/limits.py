"""What a model may ask for. Each is far above any real one, so a small file cannot ask for much."""

from collections.abc import Iterable

from anygemm.core.op import Array
from anygemm.graph.values import owner

MOST_NODES = 100_000  # the largest exports have some tens of thousands
MOST_AXES = 16
MOST_ELEMENTS = 1 << 32  # in one value
MOST_READ = 1024  # numbers of one value, at a stop
MOST_TURNS = 1024  # branches and stops in one run
MOST_RECURRENT_STEPS = 1 << 14  # each is recorded
MOST_POOL_TAPS = 1 << 16  # in a window that is larger than the image

_SPARE_HOST_BYTES = 1 << 30
_COPIES_OF_CONSTANTS = 4  # as by a cast, a transpose and a reshape


def check_shape(shape: tuple[int, ...], size: int) -> None:
    if len(shape) > MOST_AXES or max((size, *shape)) > MOST_ELEMENTS:
        raise ValueError(
            f"a result of shape {list(shape)} passes the limit of {MOST_AXES} axes and "
            f"{MOST_ELEMENTS:,} elements"
        )


class HostBudget:
    """Counts the arrays that the host computes while it traces a model."""

    def __init__(self, constants: Iterable[Array]) -> None:
        self._counted = {id(it): it for it in map(owner, constants)}
        own = sum(it.nbytes for it in self._counted.values())
        self._most = self._left = _SPARE_HOST_BYTES + _COPIES_OF_CONSTANTS * own

    def count(self, array: Array) -> None:
        whole = owner(array)
        if id(whole) not in self._counted:
            self._counted[id(whole)] = whole
            self.spend(whole.nbytes)

    def spend(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise ValueError(f"the constants that it computes pass {self._most:,} bytes")
