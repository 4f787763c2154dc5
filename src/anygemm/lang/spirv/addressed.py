"""Programs that find their buffers by addresses in the push constants, with no descriptors."""

from anygemm.lang.ir import NO_WRAP, Array, Op
from anygemm.lang.spirv.printer import Printer
from anygemm.lang.spirv.spec import Capability, Code, MemoryAccess, Storage
from anygemm.lang.types import u32x2


class AddressedPrinter(Printer):
    """After the parameters come two words for each buffer, the low one first."""

    addressed = True

    def buffer_element(self, array: Array, binding: int, index: int) -> int:
        module, storage = self.module, Storage.PhysicalStorageBuffer
        if array not in self.arrays:
            self.require(Capability.PhysicalStorageBufferAddresses)
            self.arrays[array] = module.pointer(storage, self.buffer_block(array, binding))
        first = len(self.program.params) + 2 * binding
        words = self.pushed(first), self.pushed(first + 1)
        address, buffer = self.value(Code.CompositeConstruct, u32x2, *words), module.new_id()
        self.add(Code.Bitcast, self.arrays[array], buffer, address)
        return self.address(storage, array.element, buffer, module.uint(0), index)

    def _op_load(self, op: Op, index: int) -> int:
        if op.attr.binding is None:
            return super()._op_load(op, index)
        operands = self.memory_operands(op.attr, MemoryAccess.MakePointerVisible)
        return self.value(Code.Load, op.type, self._pointer(op.attr, op.args[0]), *operands)

    def _pointer(self, array: Array, index: Op) -> int:
        if (index.name, index.attr) != ("add", NO_WRAP):
            return self.element(array, self.ids[index])
        nearer, buffer = self._pointer(array, index.args[0]), self.module.new_id()
        self.add(Code.Bitcast, self.arrays[array], buffer, nearer)
        path = buffer, self.module.uint(0), self.ids[index.args[1]]
        return self.address(Storage.PhysicalStorageBuffer, array.element, *path)

    def decorate_buffers(self) -> None:
        """They have no variables."""

    def memory_operands(self, array: Array, access: MemoryAccess) -> tuple[int, ...]:
        if array.binding is None:
            return super().memory_operands(array, access)
        mask, *scope = super().memory_operands(array, access) or (0,)
        return mask | MemoryAccess.Aligned, array.element.nbytes, *scope
