"""What a device is and what it can do."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

MAX_PARAMS = 32  # the 128 bytes of push constants that Vulkan guarantees

DeviceKind = Literal["discrete", "integrated", "virtual", "cpu", "simulated"]
Place = tuple[int, int]
"""A row and a column of a matrix."""


@dataclass(frozen=True)
class ElementOrder:
    """Which elements of a cooperative matrix each lane holds.

    Element `e` of a lane is at `elements[e]`, plus `lane_bits[b]` for every bit `b` set in the
    lane's id. A bit that adds (0, 0) makes its lanes copies of others.
    """

    lane_bits: tuple[Place, ...]
    elements: tuple[Place, ...]

    def place(self, lane: int, element: int) -> Place:
        """The row and column of one element of one lane."""
        steps = [step for bit, step in enumerate(self.lane_bits) if lane >> bit & 1]
        steps.append(self.elements[element])
        return sum(row for row, _ in steps), sum(column for _, column in steps)


@dataclass(frozen=True)
class FragmentOrders:
    """The element orders of the three matrices in `sum += a @ b`."""

    a: ElementOrder
    b: ElementOrder
    sum: ElementOrder


@dataclass(frozen=True)
class MatrixTile:
    """A shape the matrix cores multiply: f16 [m, k] by f16 [k, n], into f32 sums."""

    m: int
    n: int
    k: int
    orders: FragmentOrders | None = None
    """Back ends leave this empty; the runtime fills it in by probing."""


class Lead(NamedTuple):
    """How calibration found it fastest to plan one kind of op, over a range of M."""

    op: str  # the name of its class
    precision: str
    least: int
    most: int
    kernel: str | None  # it ranks first; None leaves the order to the rules
    registers: int | None  # the budget, and so the largest tile
    lanes: int | None


@dataclass(frozen=True)
class Traits:
    """What no driver tells: from the file of the GPU's family, and then from calibration.

    The defaults are for a GPU that we know nothing about. Registers are of 32 bits.
    """

    family: str | None = None
    timed: bool = False  # the planner's costs were measured on it
    lanes: int | None = None  # the subgroup size to pin, if not the usual one
    invocations: int | None = None  # the most that a workgroup can safely have
    registers: int | None = 128  # in one lane; with None, there is no budget
    subgroup_registers: int | None = None  # that the lanes of a subgroup share
    workgroup_registers: int | None = None
    matrices: bool = True  # those that the driver offers can be trusted
    matrix_lanes: int | None = None  # the only subgroup size at which they can
    fragments: bool = True  # kernels that build fragments are defaults, where the order allows
    layout: str | None = None  # for weights, if not the one that suits those kernels
    favoured: tuple[str, ...] = ()  # kernels, by title, that rules may prefer here alone
    avoided: tuple[str, ...] = ()  # and those that rank last
    int8: bool | None = None  # whether it is a model's default precision; None leaves it to a rule
    leads: tuple[Lead, ...] = ()
    calibrated: bool = False
    addresses: bool = False  # buffers are passed as addresses, not by descriptors
    imports_pages: bool = False  # the driver is lent host pages, at no cost to other submissions


@dataclass(frozen=True)
class Caps:
    """A device's identity, limits and features. The defaults are what Vulkan guarantees."""

    name: str
    interface: str  # "vulkan", "webgpu" or "sim"
    kind: DeviceKind
    vendor: str  # "nvidia", "amd", "intel", "apple" or "other"
    driver: str
    memory_bytes: int  # 0 where the interface does not tell
    multiprocessors: int | None = None  # None where the driver does not tell
    host_bytes: int = 0  # of other memory, across a bus, that kernels can read too

    max_buffer_bytes: int = 1 << 30
    max_binding_bytes: int = 128 << 20
    binding_alignment: int = 256
    max_bindings: int = 4
    max_shared_bytes: int = 16 << 10
    max_invocations: int = 128  # in one workgroup, all along x
    max_grid: int = 65535  # workgroups along any one axis

    subgroup_size: int | None = None
    """The usual number of lanes; None without subgroup arithmetic and shuffles.

    The runtime makes it the one that kernels should pin, which `at` changes.
    """
    pinnable_sizes: tuple[int, ...] = ()
    """The sizes a program may require, and then gets in full subgroups."""
    max_subgroups: int = 0
    """The most subgroups in a workgroup whose program requires a size."""
    f16: bool = False  # arithmetic, and 16-bit values in buffers
    f16_subnormals: bool = False  # a program may ask that they are not flushed
    int8_dot: bool = False
    tiles: tuple[MatrixTile, ...] = ()
    """Cooperative-matrix shapes, which need `f16` and `subgroup_size` in `pinnable_sizes`."""
    tiles_by_size: tuple[tuple[int, tuple[MatrixTile, ...]], ...] = ()
    """`tiles` at each pinnable size, since their element orders differ. The runtime fills it in."""
    probes_orders: bool = True
    """If not, the tiles' element orders stay unknown."""
    set_aside: tuple[tuple[str, str], ...] = ()
    """Kernels that failed their check on this driver, and why. The runtime fills it in."""
    traits: Traits = field(default_factory=Traits)
    spilled: tuple[tuple[Any, int], ...] = ()
    """Configs that spilled registers for the op being planned, and how many."""
    executes: bool = True  # or else it only compiles

    def at(self, lanes: int | None) -> "Caps":
        """The device as a kernel sees it that pins this subgroup size, if it can be pinned."""
        if lanes == self.subgroup_size or lanes not in self.pinnable_sizes:
            return self
        tiles = dict(self.tiles_by_size).get(lanes, self.tiles) if self.tiles else ()
        return replace(self, subgroup_size=lanes, tiles=tiles)

    @property
    def is_translated(self) -> bool:
        """MoltenVK turns Vulkan into Metal, and exact arithmetic into unoptimised calls."""
        return self.driver.startswith("MoltenVK")

    @property
    def features(self) -> tuple[str, ...]:
        """Those that it has, by the names that ANYGEMM_DISABLE takes."""
        offered = {
            "coopmat": self.tiles,
            "no fragments": self.tiles and not self.probes_orders,  # the usual list names tables
            "subgroups": self.subgroup_size,
            "f16": self.f16,
            "int8": self.int8_dot,
        }
        return tuple(name for name, present in offered.items() if present)
