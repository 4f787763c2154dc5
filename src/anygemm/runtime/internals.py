"""What the layers above need of the public classes, and users do not."""

from collections.abc import Mapping

from anygemm.core.caps import Caps
from anygemm.core.op import Stored, TensorSpec
from anygemm.planner.table import Table
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation
from anygemm.runtime.recipes import Recipe
from anygemm.runtime.recording import Recording
from anygemm.runtime.tensor import BaseTensor
from anygemm.runtime.weight import Weight


def engine_of(it: Device | BaseTensor | Weight) -> Engine:
    """A device opens if it must. A tensor or weight keeps the engine that it was made on."""
    return it._engine() if type(it) is Device else it._engine  # quicker than `isinstance`


def caps_of(device: Device) -> Caps:
    """Without opening it, and so without what the probes add to its engine's `caps`."""
    return device._caps


def compiling_twin(device: Device) -> Device:
    """A device that plans and compiles as this one does, and executes nothing."""
    from anygemm.backends.compile_only import compile_only  # kept out of `import anygemm`

    return Device(compile_only(device._adapter), device._disabled)


def adopt_table(device: Device, found: Table) -> None:
    """Plan by these tuning results from now on."""
    device._adopt(found)


def spec_of(tensor: BaseTensor) -> TensorSpec:
    return tensor._spec


def memory_of(tensor: BaseTensor) -> Allocation:
    return tensor._memory


def stored_of(weight: Weight) -> Stored:
    return weight._stored


def stack_of(weight: Weight) -> tuple[int, ...]:
    """The axes before N and K."""
    return weight._batch


def slabs_of(weight: Weight, matrix: tuple[int, ...] = ()) -> Mapping[str, Allocation]:
    """The buffers "w0" and on, of the whole or of one matrix of a stack."""
    return weight._slabs[matrix]


def pickle_as(weight: Weight, recipe: Recipe) -> None:
    """In place of its bytes."""
    weight._in_file = recipe


def timed_run(recording: Recording) -> float:
    """Run, wait, and return the seconds taken by the device's clock."""
    return recording._time()
