"""Each operation of the IR as SPIR-V instructions.

Where there is a choice this prints what glslang prints for the same GLSL, because that is what
drivers are tested on.
"""

from collections import Counter
from collections.abc import Callable

from anygemm.lang.ir import Array, MatrixAccess, Op, Program
from anygemm.lang.spirv import spec
from anygemm.lang.spirv.floats import FloatControls
from anygemm.lang.spirv.module import Module
from anygemm.lang.spirv.spec import (
    BuiltIn,
    Capability,
    Code,
    Decoration,
    Glsl,
    MemoryAccess,
    Mode,
    Scope,
    Storage,
)
from anygemm.lang.types import MatrixType, Type, boolean, f16x2, u32

Instruction = Code | Glsl


def _by_kind(
    unsigned: Instruction, signed: Instruction, real: Instruction
) -> dict[str, Instruction]:
    return {"u32": unsigned, "i32": signed, "f32": real, "f16": real}


# Operations that are one instruction, chosen by the kind of their first argument.
_ARITHMETIC: dict[str, dict[str, Instruction]] = {
    "add": _by_kind(Code.IAdd, Code.IAdd, Code.FAdd),
    "sub": _by_kind(Code.ISub, Code.ISub, Code.FSub),
    "mul": _by_kind(Code.IMul, Code.IMul, Code.FMul),
    "div": {"u32": Code.UDiv, "f32": Code.FDiv, "f16": Code.FDiv},
    "mod": {"u32": Code.UMod},
    "min": _by_kind(Glsl.UMin, Glsl.SMin, Glsl.FMin),
    "max": _by_kind(Glsl.UMax, Glsl.SMax, Glsl.FMax),
    "and": {"u32": Code.BitwiseAnd, "i32": Code.BitwiseAnd, "bool": Code.LogicalAnd},
    "or": {"u32": Code.BitwiseOr, "i32": Code.BitwiseOr, "bool": Code.LogicalOr},
    "xor": {"u32": Code.BitwiseXor, "i32": Code.BitwiseXor, "bool": Code.LogicalNotEqual},
    "shl": {"u32": Code.ShiftLeftLogical, "i32": Code.ShiftLeftLogical},
    "shr": {"u32": Code.ShiftRightLogical, "i32": Code.ShiftRightArithmetic},
    "eq": _by_kind(Code.IEqual, Code.IEqual, Code.FOrdEqual),
    "ne": _by_kind(Code.INotEqual, Code.INotEqual, Code.FUnordNotEqual),
    "lt": _by_kind(Code.ULessThan, Code.SLessThan, Code.FOrdLessThan),
    "le": _by_kind(Code.ULessThanEqual, Code.SLessThanEqual, Code.FOrdLessThanEqual),
}
# Those that are the same instruction for every type.
_PLAIN: dict[str, Instruction] = {
    "count_ones": Code.BitCount,
    "neg": Code.FNegate,
    "abs": Glsl.FAbs,
    "exp": Glsl.Exp,
    "exp2": Glsl.Exp2,
    "inverse_sqrt": Glsl.InverseSqrt,
    "fma": Glsl.Fma,
    "select": Code.Select,
    "bitcast": Code.Bitcast,
    "get": Code.Load,
    "matrix_mul": Code.FMul,
    "matrix_muladd": Code.CooperativeMatrixMulAddKHR,
}
_REDUCTIONS = {
    "subgroup_add": _by_kind(
        Code.GroupNonUniformIAdd, Code.GroupNonUniformIAdd, Code.GroupNonUniformFAdd
    ),
    "subgroup_max": _by_kind(
        Code.GroupNonUniformUMax, Code.GroupNonUniformSMax, Code.GroupNonUniformFMax
    ),
}
# By the kind of the result, then of the argument.
_CONVERSIONS = {
    "u32": _by_kind(Code.Bitcast, Code.Bitcast, Code.ConvertFToU),
    "i32": _by_kind(Code.Bitcast, Code.Bitcast, Code.ConvertFToS),
    "f32": _by_kind(Code.ConvertUToF, Code.ConvertSToF, Code.FConvert),
    "f16": _by_kind(Code.ConvertUToF, Code.ConvertSToF, Code.FConvert),
}
# The variable, and the axis to take from it if it has three.
_BUILTINS = {
    "invocation": (BuiltIn.LocalInvocationId, 0),
    "workgroup_x": (BuiltIn.WorkgroupId, 0),
    "workgroup_y": (BuiltIn.WorkgroupId, 1),
    "workgroup_z": (BuiltIn.WorkgroupId, 2),
    "subgroup": (BuiltIn.SubgroupId, None),
    "lane": (BuiltIn.SubgroupLocalInvocationId, None),
    "subgroup_size": (BuiltIn.SubgroupSize, None),
}


def pushed_words(program: Program, addressed: bool) -> int:
    """The length of a program's push constants."""
    return len(program.params) + (2 * len(program.buffers) if addressed else 0)


class Printer:
    """Operations outside the tables have a method `_op_<name>`, given their arguments' ids."""

    addressed = False

    def __init__(self, program: Program, floats: FloatControls) -> None:
        self.program, self.floats = program, floats
        self.module = Module()
        self.add = self.module.body.add
        self.ids: dict[Op, int] = {}
        self.arrays: dict[Array, int] = {}
        self.builtins: dict[BuiltIn, int] = {}
        self.params: int | None = None
        # Cooperative matrices require Vulkan's memory model, which other programs do without.
        self.vulkan_model = any(op.name.startswith("matrix_") for op in program.walk())

    def print(self) -> bytes:
        self.module.mode(Mode.LocalSize, self.program.invocations, 1, 1)
        for width in self.floats.subnormal if self.program.f16_subnormals else ():
            self.require(Capability.DenormPreserve)
            self.module.mode(Mode.DenormPreserve, width)
        for width in self.floats.nearest:
            self.require(Capability.RoundingModeRTE)
            self.module.mode(Mode.RoundingModeRTE, width)
        for width in self.floats.non_finite:
            self.require(Capability.SignedZeroInfNanPreserve)
            self.module.mode(Mode.SignedZeroInfNanPreserve, width)
        if self.vulkan_model:
            self.require(Capability.VulkanMemoryModel)
        self.block(self.program.body)
        self.decorate_buffers()
        return self.module.assemble()

    def block(self, ops: list[Op] | None) -> None:
        for op in ops or ():
            args = [self.ids[arg] for arg in op.args]
            if op.name in _ARITHMETIC:
                self.ids[op] = self.value(_ARITHMETIC[op.name][_first_kind(op)], op.type, *args)
                if self.keeps_its_place(op):
                    self.module.decorate(self.ids[op], Decoration.NoContraction)
            elif op.name in _PLAIN:
                self.ids[op] = self.value(_PLAIN[op.name], op.type, *args)
            else:
                method: Callable[..., int | None] = getattr(self, f"_op_{op.name}")
                if result := method(op, *args):
                    self.ids[op] = result

    def keeps_its_place(self, op: Op) -> bool:
        """Whether a driver must not regroup it. Decoding relies on exact differences."""
        if op.name == "mul":
            return self.floats.ordered_products and _first_kind(op) == "f32"
        return op.name in ("add", "sub") and _first_kind(op) in ("f32", "f16")

    def require(self, *capabilities: Capability) -> None:
        self.module.capabilities.update(capabilities)

    def type(self, of: Type | MatrixType | None) -> int:
        assert of is not None
        return self.module.type(of)

    def value(self, instruction: Instruction, of: Type | MatrixType | None, *operands: int) -> int:
        """Print an instruction that has a result."""
        result = self.module.new_id()
        if isinstance(instruction, Glsl):
            self.add(Code.ExtInst, self.type(of), result, self.module.glsl, instruction, *operands)
        else:
            self.add(instruction, self.type(of), result, *operands)
        return result

    def address(self, storage: Storage, of: Type | MatrixType | None, *path: int) -> int:
        result = self.module.new_id()
        self.add(Code.AccessChain, self.module.pointer(storage, self.type(of)), result, *path)
        return result

    # Values

    def _op_const(self, op: Op) -> int:
        assert isinstance(op.type, Type)
        return self.module.constant(op.type, op.attr)

    def _op_param(self, op: Op) -> int:
        return self.pushed(op.attr)

    def pushed(self, number: int) -> int:
        """A word of the push constants."""
        module, storage = self.module, Storage.PushConstant
        if self.params is None:
            block = module.block([module.type(u32)] * pushed_words(self.program, self.addressed))
            self.params = module.global_variable("params", storage, block)
        address = self.address(storage, u32, self.params, module.uint(number))
        return self.value(Code.Load, u32, address)

    def _op_builtin(self, op: Op) -> int:
        module, (builtin, axis) = self.module, _BUILTINS[op.attr]
        if builtin not in self.builtins:
            of = module.type(u32 if axis is None else Type("u32", 3))
            self.builtins[builtin] = module.global_variable(builtin.name, Storage.Input, of)
            module.decorate(self.builtins[builtin], Decoration.BuiltIn, builtin)
        address = self.builtins[builtin]
        if axis is None:
            self.require(Capability.GroupNonUniform)
        else:
            address = self.address(Storage.Input, u32, address, module.uint(axis))
        return self.value(Code.Load, u32, address)

    def _op_convert(self, op: Op, source: int) -> int:
        assert op.type is not None
        return self.value(_CONVERSIONS[op.type.kind][_first_kind(op)], op.type, source)

    def _op_unpack_half(self, op: Op, word: int) -> int:
        if self.program.f16_subnormals:  # DenormPreserve surely covers a conversion
            return self.value(Code.FConvert, op.type, self.value(Code.Bitcast, f16x2, word))
        return self.value(Glsl.UnpackHalf2x16, op.type, word)

    def _op_pack_half(self, op: Op, pair: int) -> int:
        if self.program.f16_subnormals:
            return self.value(Code.Bitcast, u32, self.value(Code.FConvert, f16x2, pair))
        return self.value(Glsl.PackHalf2x16, u32, pair)

    def _op_vector(self, op: Op, *scalars: int) -> int:
        if all(arg.name == "const" for arg in op.args):
            of = self.type(op.type)
            return self.module.declare_constant(Code.ConstantComposite, of, *scalars)
        return self.value(Code.CompositeConstruct, op.type, *scalars)

    def _op_extract(self, op: Op, composite: int) -> int:
        return self.value(Code.CompositeExtract, op.type, composite, op.attr)

    def _op_dot4(self, op: Op, a: int, b: int) -> int:
        self.require(Capability.DotProduct, Capability.DotProductInput4x8BitPacked)
        return self.value(Code.SDot, op.type, a, b, spec.PACKED_4X8_BIT)

    def _op_subgroup_add(self, op: Op, source: int) -> int:
        self.require(Capability.GroupNonUniform, Capability.GroupNonUniformArithmetic)
        code = _REDUCTIONS[op.name][_first_kind(op)]
        return self.value(code, op.type, self.module.uint(Scope.Subgroup), spec.REDUCE, source)

    _op_subgroup_max = _op_subgroup_add

    def _op_subgroup_shuffle(self, op: Op, source: int, lane: int) -> int:
        self.require(Capability.GroupNonUniform, Capability.GroupNonUniformShuffle)
        scope = self.module.uint(Scope.Subgroup)
        return self.value(Code.GroupNonUniformShuffle, op.type, scope, source, lane)

    # Memory

    def buffer_block(self, array: Array, binding: int) -> int:
        if array.element.kind == "f16":
            self.require(Capability.StorageBuffer16BitAccess)
        read_only = not self.program.buffers[binding].writable
        return self.module.block([self.module.runtime_array(array.element)], read_only=read_only)

    def buffer_element(self, array: Array, binding: int, index: int) -> int:
        module, storage = self.module, Storage.StorageBuffer
        if array not in self.arrays:
            name, of = f"{array.name}_{array.element}", self.buffer_block(array, binding)
            self.arrays[array] = module.global_variable(name, storage, of)
        return self.address(storage, array.element, self.arrays[array], module.uint(0), index)

    def decorate_buffers(self) -> None:
        views = Counter(array.binding for array in self.arrays)
        for array, variable in self.arrays.items():
            if array.binding is None:
                continue
            self.module.decorate(variable, Decoration.DescriptorSet, 0)
            self.module.decorate(variable, Decoration.Binding, array.binding)
            if not self.program.buffers[array.binding].writable:
                # Together these allow loads through a read-only cache. Views that are only read
                # may overlap and still be restricted.
                self.module.decorate(variable, Decoration.NonWritable)
                self.module.decorate(variable, Decoration.Restrict)
            elif views[array.binding] > 1:
                self.module.decorate(variable, Decoration.Aliased)

    def element(self, array: Array, index: int) -> int:
        if array.binding is not None:
            return self.buffer_element(array, array.binding, index)
        module, storage = self.module, Storage.Workgroup
        if array not in self.arrays:
            element, length = module.type(array.element), module.uint(array.length)
            of = module.declare_type(Code.TypeArray, element, length)
            self.arrays[array] = module.global_variable(array.name, storage, of)
        return self.address(storage, array.element, self.arrays[array], index)

    def memory_operands(self, array: Array, access: MemoryAccess) -> tuple[int, ...]:
        """In Vulkan's model a barrier orders only the accesses that carry these."""
        if array.coherent:
            assert self.vulkan_model
            return access | MemoryAccess.NonPrivatePointer, self.module.uint(Scope.QueueFamily)
        if self.vulkan_model and array.binding is None:
            return access | MemoryAccess.NonPrivatePointer, self.module.uint(Scope.Workgroup)
        return ()

    def _op_var(self, op: Op, first: int) -> int:
        variable = self.module.local_variable(self.type(op.args[0].type))
        self.add(Code.Store, variable, first)
        return variable

    def _op_set(self, op: Op, variable: int, new: int) -> None:
        self.add(Code.Store, variable, new)

    def _op_load(self, op: Op, index: int) -> int:
        operands = self.memory_operands(op.attr, MemoryAccess.MakePointerVisible)
        return self.value(Code.Load, op.type, self.element(op.attr, index), *operands)

    def _op_store(self, op: Op, index: int, new: int) -> None:
        operands = self.memory_operands(op.attr, MemoryAccess.MakePointerAvailable)
        self.add(Code.Store, self.element(op.attr, index), new, *operands)

    def _op_atomic_and(self, op: Op, index: int, bits: int) -> None:
        code = Code.AtomicAnd if op.name == "atomic_and" else Code.AtomicOr
        # In Vulkan's model, device scope is a further feature; one queue needs no more than this.
        scope = self.module.uint(Scope.QueueFamily if self.vulkan_model else Scope.Device)
        order = self.module.uint(spec.RELAXED)
        self.value(code, u32, self.element(op.attr, index), scope, order, bits)

    _op_atomic_or = _op_atomic_and

    def _op_arrive(self, op: Op, index: int) -> int:
        assert self.vulkan_model
        uint, counter = self.module.uint, self.element(op.attr, index)
        order = uint(spec.ACQUIRE_RELEASE | spec.UNIFORM_MEMORY)
        return self.value(Code.AtomicIAdd, u32, counter, uint(Scope.QueueFamily), order, uint(1))

    # Control

    def _op_loop(self, op: Op, start: int, stop: int, step: int) -> None:
        header, test, body, advance, end = (self.module.new_id() for _ in range(5))
        counter = self._op_var(op, start)
        self.fall_into(header)
        self.add(Code.LoopMerge, end, advance, spec.DONT_UNROLL)
        self.fall_into(test)
        count = self.ids[op] = self.value(Code.Load, u32, counter)
        self.add(
            Code.BranchConditional, self.value(Code.ULessThan, boolean, count, stop), body, end
        )
        self.add(Code.Label, body)
        self.block(op.block)
        self.fall_into(advance)
        self.add(Code.Store, counter, self.value(Code.IAdd, u32, count, step))
        self.add(Code.Branch, header)
        self.add(Code.Label, end)

    def _op_if(self, op: Op, condition: int) -> None:
        body, end = self.module.new_id(), self.module.new_id()
        self.add(Code.SelectionMerge, end, spec.NO_CONTROL)
        self.add(Code.BranchConditional, condition, body, end)
        self.add(Code.Label, body)
        self.block(op.block)
        self.fall_into(end)

    def fall_into(self, label: int) -> None:
        self.add(Code.Branch, label)
        self.add(Code.Label, label)

    def _op_barrier(self, op: Op) -> None:
        scope = self.module.uint(Scope.Workgroup)
        buffers = spec.UNIFORM_MEMORY if op.attr else 0
        order = self.module.uint(spec.ACQUIRE_RELEASE | spec.WORKGROUP_MEMORY | buffers)
        self.add(Code.ControlBarrier, scope, scope, order)

    # Cooperative matrices

    _op_matrix_splat = _op_vector  # a matrix is constructed from one scalar

    def _op_matrix_build(self, op: Op, *scalars: int) -> int:
        variable = self.module.local_variable(self.type(op.type))
        of = op.args[0].type
        for index, scalar in enumerate(scalars):
            address = self.address(Storage.Function, of, variable, self.module.uint(index))
            self.add(Code.Store, address, scalar)
        return self.value(Code.Load, op.type, variable)

    def _op_matrix_length(self, op: Op) -> int:
        return self.value(Code.CooperativeMatrixLengthKHR, u32, self.type(op.attr))

    def _op_matrix_element(self, op: Op, matrix: int, index: int) -> int:
        address = self.address(Storage.Function, op.type, self._op_var(op, matrix), index)
        return self.value(Code.Load, op.type, address)

    def _op_matrix_load(self, op: Op, index: int, stride: int) -> int:
        array, code = op.attr.array, Code.CooperativeMatrixLoadKHR
        address, layout = self.element(array, index), self.layout(op.attr)
        operands = self.memory_operands(array, MemoryAccess.MakePointerVisible) or (0,)
        return self.value(code, op.type, address, layout, stride, *operands)

    def _op_matrix_store(self, op: Op, index: int, stride: int, matrix: int) -> None:
        array = op.attr.array
        address, layout = self.element(array, index), self.layout(op.attr)
        operands = self.memory_operands(array, MemoryAccess.MakePointerAvailable) or (0,)
        self.add(Code.CooperativeMatrixStoreKHR, address, matrix, layout, stride, *operands)

    def layout(self, access: MatrixAccess) -> int:
        return self.module.uint(spec.COLUMN_MAJOR if access.column_major else spec.ROW_MAJOR)


def _first_kind(op: Op) -> str:
    of = op.args[0].type
    assert of is not None
    return of.kind
