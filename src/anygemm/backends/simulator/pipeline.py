"""A program turned into closures over numbered registers, and the running of them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from anygemm.backends.base import Bytes
from anygemm.backends.simulator import control
from anygemm.backends.simulator.arithmetic import guarded, lower_arithmetic, may_be_undefined
from anygemm.backends.simulator.control import DISCARD, GROUPS, MEMORY, Registers, Step
from anygemm.backends.simulator.errors import SimulationError
from anygemm.backends.simulator.floats import EXACT_HALVES, FLUSHING_HALVES
from anygemm.backends.simulator.matrices import MatrixCores
from anygemm.backends.simulator.memory import Memory, lower_access, store_grains
from anygemm.backends.simulator.profile import Profile
from anygemm.backends.simulator.races import StoreHistory
from anygemm.backends.simulator.subgroups import lower_subgroup
from anygemm.backends.simulator.workgroups import Function, Seating, Workgroups, type_of, uniform
from anygemm.core.interrupts import safe_point
from anygemm.lang import MatrixType, Program
from anygemm.lang.ir import Op

# Enough invocations at once to hide the cost of a NumPy call, and few enough to stay in cache.
_INVOCATIONS_AT_ONCE = 16384
_SHARED_BYTES_AT_ONCE = 8 << 20


class Pipeline:
    """A program that is ready to run under one profile."""

    def __init__(self, program: Program, profile: Profile) -> None:
        self.program = program
        lanes = program.subgroup_size or profile.caps.subgroup_size or program.invocations
        self._seating = Seating(program.invocations, lanes)
        self._store_grains = store_grains(program)
        lowering = _Lowering(program, MatrixCores(profile.tiles_at(lanes), lanes))
        with np.errstate(all="ignore"):
            self._steps = lowering.block(program.body)
        self._initial, self._inputs = lowering.initial, lowering.inputs

    def dispatch(
        self, bindings: Sequence[Bytes], params: Sequence[int], grid: tuple[int, int, int]
    ) -> None:
        program, seating, total = self.program, self._seating, math.prod(grid)
        stores = {
            binding: StoreHistory(len(bindings[binding]), grain)
            for binding, grain in self._store_grains.items()
        }
        by_seats = _INVOCATIONS_AT_ONCE // (seating.subgroups * seating.lanes)
        at_once = max(1, min(by_seats, _SHARED_BYTES_AT_ONCE // max(1, program.shared_bytes)))
        for first in range(0, total, at_once):
            safe_point()
            groups = Workgroups(seating, first, min(at_once, total - first))
            builtins = groups.builtins(grid)
            registers = self._initial.copy()
            registers[GROUPS] = groups
            registers[MEMORY] = Memory(groups, program.shared, bindings, stores)
            for key, register in self._inputs.items():
                registers[register] = (
                    builtins[key] if isinstance(key, str) else uniform(params[key])
                )
            with np.errstate(all="ignore"):  # a GPU overflows in silence
                for step in self._steps:
                    step(registers)


class _Lowering:
    """Turns operations into steps. A register is reused after its last use, freeing the value."""

    def __init__(self, program: Program, cores: MatrixCores) -> None:
        self.initial: Registers = [None] * (DISCARD + 1)
        self.inputs: dict[str | int, int] = {}  # a builtin's name or a param's index, to a register
        self._cores = cores
        self._halves = EXACT_HALVES if program.f16_subnormals else FLUSHING_HALVES
        self._constants: dict[tuple[str, str], int] = {}
        self._visible: dict[Op, int] = {}
        self._spare: list[int] = []

    def block(self, ops: list[Op]) -> list[Step]:
        steps, last_uses = [], _last_uses(ops)
        preset = set()
        for op in ops:
            if (register := self._preset(op)) is not None:
                self._visible[op] = register
                preset.add(op)
            else:
                steps.append(self._step(op))
            for finished in last_uses[op]:
                register = self._visible.pop(finished)
                if finished not in preset:
                    self._spare.append(register)
        return steps

    def _preset(self, op: Op) -> int | None:
        """The register of a value that is known before the program starts."""
        if op.name in ("param", "builtin"):
            if op.attr not in self.inputs:
                self.inputs[op.attr] = self._new_register()
            return self.inputs[op.attr]
        if op.name not in ("const", "matrix_length"):
            return None
        number = op.attr if op.name == "const" else self._cores.length(op.attr)
        kind = type_of(op).kind
        key = kind, repr(number)  # by its text, since 0.0 == -0.0
        if key not in self._constants:
            self._constants[key] = self._new_register(uniform(number, kind))
        return self._constants[key]

    def _new_register(self, value: object = None) -> int:
        self.initial.append(value)
        return len(self.initial) - 1

    def _step(self, op: Op) -> Step:
        try:
            args = [self._visible[arg] for arg in op.args]
        except KeyError:
            raise SimulationError(f"`{op.name}` uses a value outside its block") from None
        result = DISCARD
        if op.type is not None:
            result = self._visible[op] = self._spare.pop() if self._spare else self._new_register()
        if op.block is None:
            function, context = self._function(op)
            return _call(function, [*context, *args], result)
        body = self.block(op.block)
        if op.name == "if":
            return control.branch(args[0], body)
        self._spare.append(self._visible.pop(op))
        return control.loop(args, result, body)

    def _function(self, op: Op) -> tuple[Function, list[int]]:
        """What an operation computes, and the registers that it takes before its arguments."""
        name = op.name
        if name in ("var", "get", "set"):
            return control.lower_variable(op), [GROUPS]
        if name == "barrier":
            return Memory.barrier, [MEMORY]
        if name in ("load", "store", "atomic_and", "atomic_or", "arrive"):
            return lower_access(op), [MEMORY]
        if name.startswith("subgroup_"):
            return lower_subgroup(op, self._halves), [GROUPS]
        if name.startswith("matrix_") or isinstance(op.args[0].type, MatrixType):
            return self._cores.lower(op), [MEMORY]
        function = lower_arithmetic(op, self._halves)
        return (guarded(op, function), [GROUPS]) if may_be_undefined(op) else (function, [])


def _last_uses(ops: list[Op]) -> defaultdict[Op, list[Op]]:
    """For each operation of a block, the block's values that nothing needs once it is done."""
    last_user: dict[Op, Op] = {}

    def note_uses(op: Op, user: Op) -> None:
        for arg in op.args:
            if arg in last_user:
                last_user[arg] = user
        for inner in op.block or ():
            note_uses(inner, user)

    for op in ops:
        note_uses(op, op)
        if op.type is not None and op.block is None:  # a counter belongs to its loop's block
            last_user[op] = op
    finished = defaultdict(list)
    for value, user in last_user.items():
        finished[user].append(value)
    return finished


def _call(function: Function, args: list[int], result: int) -> Step:
    # The usual numbers of arguments are spelled out, since this is the innermost code.
    if len(args) == 1:
        (only,) = args

        def step(registers: Registers) -> None:
            registers[result] = function(registers[only])

    elif len(args) == 2:
        first, second = args

        def step(registers: Registers) -> None:
            registers[result] = function(registers[first], registers[second])

    else:

        def step(registers: Registers) -> None:
            registers[result] = function(*[registers[arg] for arg in args])

    return step
