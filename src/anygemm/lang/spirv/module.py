"""A SPIR-V module under construction: its ids, declarations and binary layout."""

import struct
from array import array

from anygemm.lang.spirv import spec
from anygemm.lang.spirv.spec import Capability, Code, Decoration, Mode, Scope, Storage
from anygemm.lang.types import MatrixType, Type

_EXTENSIONS = {
    Capability.DotProduct: "SPV_KHR_integer_dot_product",
    Capability.CooperativeMatrixKHR: "SPV_KHR_cooperative_matrix",
}
_SCALARS = {
    "bool": (Code.TypeBool,),
    "u32": (Code.TypeInt, 32, 0),
    "i32": (Code.TypeInt, 32, 1),
    "f32": (Code.TypeFloat, 32),
    "f16": (Code.TypeFloat, 16),
}


class Section(list[int]):
    """A run of instructions, as words."""

    def add(self, code: int, *operands: int) -> None:
        self.append((len(operands) + 1) << 16 | code)
        self.extend(operands)


class Module:
    """One compute entry point. Types and constants are declared on first use, once each."""

    def __init__(self) -> None:
        self.capabilities = {Capability.Shader}
        self.body = Section()
        self._modes, self._names, self._decorations = Section(), Section(), Section()
        self._declarations, self._locals = Section(), Section()
        self._declared: dict[tuple[int, ...], int] = {}
        self._types: dict[Type | MatrixType, int] = {}
        self._globals: list[int] = []
        self._last_id = 0
        self.glsl, self._main = self.new_id(), self.new_id()

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def mode(self, mode: Mode, *operands: int) -> None:
        self._modes.add(Code.ExecutionMode, self._main, mode, *operands)

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self._decorations.add(Code.Decorate, target, decoration, *operands)

    def declare_type(self, code: int, *operands: int) -> int:
        key = code, *operands
        if key not in self._declared:
            self._declared[key] = self.new_id()
            self._declarations.add(code, self._declared[key], *operands)
        return self._declared[key]

    def type(self, of: Type | MatrixType) -> int:
        found = self._types.get(of)
        if found is None:
            found = self._types[of] = self._new_type(of)
        return found

    def _new_type(self, of: Type | MatrixType) -> int:
        if isinstance(of, MatrixType):
            self.capabilities.add(Capability.CooperativeMatrixKHR)
            shape = Scope.Subgroup, of.rows, of.columns, spec.MATRIX_USES[of.use]
            return self.declare_type(
                Code.TypeCooperativeMatrixKHR, self.type(of.scalar), *map(self.uint, shape)
            )
        if of.width > 1:
            return self.declare_type(Code.TypeVector, self.type(of.scalar), of.width)
        if of.kind == "f16":
            self.capabilities.add(Capability.Float16)
        return self.declare_type(*_SCALARS[of.kind])

    def pointer(self, storage: Storage, pointee: int) -> int:
        return self.declare_type(Code.TypePointer, storage, pointee)

    def runtime_array(self, element: Type) -> int:
        result = self.new_id()
        self._declarations.add(Code.TypeRuntimeArray, result, self.type(element))
        self.decorate(result, Decoration.ArrayStride, element.nbytes)
        return result

    def block(self, members: list[int], *, read_only: bool = False) -> int:
        """A new structure for a buffer or the push constants, with its members a word apart."""
        result = self.new_id()
        self._declarations.add(Code.TypeStruct, result, *members)
        self.decorate(result, Decoration.Block)
        for index in range(len(members)):
            self._decorations.add(Code.MemberDecorate, result, index, Decoration.Offset, 4 * index)
            if read_only:
                self._decorations.add(Code.MemberDecorate, result, index, Decoration.NonWritable)
        return result

    def declare_constant(self, code: Code, of: int, *operands: int) -> int:
        key = code, of, *operands
        if key not in self._declared:
            self._declared[key] = self.new_id()
            self._declarations.add(code, of, self._declared[key], *operands)
        return self._declared[key]

    def constant(self, of: Type, number: float) -> int:
        """Constants are told apart by their bits, since -0.0 == 0.0."""
        if of.kind == "bool":
            code = Code.ConstantTrue if number else Code.ConstantFalse
            return self.declare_constant(code, self.type(of))
        if of.is_float:
            bits = int.from_bytes(struct.pack("<e" if of.kind == "f16" else "<f", number), "little")
        else:
            bits = int(number) & 0xFFFFFFFF
        return self.declare_constant(Code.Constant, self.type(of), bits)

    def uint(self, number: int) -> int:
        return self.declare_constant(Code.Constant, self.declare_type(*_SCALARS["u32"]), number)

    def global_variable(self, name: str, storage: Storage, pointee: int) -> int:
        result = self.new_id()
        self._declarations.add(Code.Variable, self.pointer(storage, pointee), result, storage)
        self._names.add(Code.Name, result, *_string(name))
        self._globals.append(result)
        return result

    def local_variable(self, pointee: int) -> int:
        """A variable of the function, which must be declared in its first block."""
        result, storage = self.new_id(), Storage.Function
        self._locals.add(Code.Variable, self.pointer(storage, pointee), result, storage)
        return result

    def assemble(self) -> bytes:
        """The binary, with its sections in the order that the specification sets."""
        void = self.declare_type(Code.TypeVoid)
        signature = self.declare_type(Code.TypeFunction, void)
        entry = self.new_id()
        vulkan_model = Capability.VulkanMemoryModel in self.capabilities
        model = spec.VULKAN_MODEL if vulkan_model else spec.GLSL450_MODEL
        physical = Capability.PhysicalStorageBufferAddresses in self.capabilities
        addressing = spec.PHYSICAL_ADDRESSING if physical else spec.LOGICAL_ADDRESSING

        words = Section([spec.MAGIC, spec.VERSION_1_5, 0, self._last_id + 1, 0])
        for capability in sorted(self.capabilities):
            words.add(Code.Capability, capability)
        for capability, extension in _EXTENSIONS.items():
            if capability in self.capabilities:
                words.add(Code.Extension, *_string(extension))
        words.add(Code.ExtInstImport, self.glsl, *_string("GLSL.std.450"))
        words.add(Code.MemoryModel, addressing, model)
        words.add(Code.EntryPoint, spec.GL_COMPUTE, self._main, *_string("main"), *self._globals)
        words.extend(self._modes + self._names + self._decorations + self._declarations)
        words.add(Code.Function, void, self._main, spec.NO_CONTROL, signature)
        words.add(Code.Label, entry)
        words.extend(self._locals + self.body)
        words.add(Code.Return)
        words.add(Code.FunctionEnd)
        return array("I", words).tobytes()


def _string(text: str) -> tuple[int, ...]:
    """Text as words, ended by at least one zero byte."""
    encoded = text.encode()
    count = len(encoded) // 4 + 1
    return struct.unpack(f"<{count}I", encoded.ljust(4 * count, b"\0"))
