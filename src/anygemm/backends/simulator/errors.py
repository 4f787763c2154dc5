"""The error for whatever a real device would leave undefined."""

from collections.abc import Iterator
from contextlib import contextmanager

from anygemm.core.errors import DeviceError
from anygemm.lang import Program


class SimulationError(DeviceError):
    """A program or a call breaks a rule of the device."""


@contextmanager
def blaming(program: Program) -> Iterator[None]:
    """Put the program's name on any `SimulationError` from inside."""
    try:
        yield
    except SimulationError as error:
        error.args = (f"program `{program.name}`: {error}",)
        raise
