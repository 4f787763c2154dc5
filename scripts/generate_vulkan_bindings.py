"""Write the ctypes bindings for the part of Vulkan that the back end uses.

The back end's source is the list: `vk.BufferCreateInfo` asks for a structure, `vk.WHOLE_SIZE` for a
constant and `.vkCreateBuffer` for a command. Run this again after using a new name.
"""

import re
from pathlib import Path
from typing import Any

from vulkan_object import get_vulkan_object

PACKAGE = Path(__file__).resolve().parents[1] / "src" / "anygemm" / "backends" / "vulkan"
OUTPUT = PACKAGE / "_generated.py"

SCALARS = {
    "char": "c_char",
    "double": "c_double",
    "float": "c_float",
    "int32_t": "c_int32",
    "int64_t": "c_int64",
    "size_t": "c_size_t",
    "uint8_t": "c_uint8",
    "uint32_t": "c_uint32",
    "uint64_t": "c_uint64",
    "VkBool32": "c_uint32",
    "VkDeviceAddress": "c_uint64",
    "VkDeviceSize": "c_uint64",
}

UNCONVERTED = {
    "vkCmdBindDescriptorSets",
    "vkCmdBindPipeline",
    "vkCmdDispatch",
    "vkCmdExecuteCommands",
    "vkCmdPipelineBarrier",
    "vkCmdPushConstants",
}
"""Called for every dispatch, so declared without argument types: converting more than doubles
the cost of a call. A plain `int` then passes as 32 bits, and a handle must come as a C value."""

HEADER = '''\
# Written by scripts/generate_vulkan_bindings.py from Vulkan {version}. Do not edit.
# ruff: noqa: E501
# fmt: off
"""The part of Vulkan in use, under the specification's names less their `Vk` and `VK_`."""

import ctypes as c
from collections.abc import Callable
from typing import Any, ClassVar

Find = Callable[[bytes], int | None]
"""The address of a command, or None where the driver lacks it."""


class Tagged(c.Structure):
    """A structure that fills in its own `sType`."""

    __slots__ = ()  # so that a misspelt field is an error
    TAG: ClassVar[int]

    def __init__(self, **fields: Any) -> None:
        super().__init__(self.TAG, **fields)


def _command(find: Find, name: bytes, *types: Any) -> Any:
    address = find(name)
    return c.CFUNCTYPE(*types)(address) if address else None
'''


class Bindings:
    """Python source for constants, structures and commands, looked up under any of their names."""

    def __init__(self) -> None:
        self.registry = registry = get_vulkan_object()
        self.structures: dict[str, str] = {}  # in an order that defines each before its use
        self.values = {name: constant.value for name, constant in registry.constants.items()}
        named = [field for enum in registry.enums.values() for field in enum.fields]
        named += [flag for bitmask in registry.bitmasks.values() for flag in bitmask.flags]
        self.values |= {name: it.value for it in named for name in (it.name, *it.aliases)}
        self.layouts = {
            name: struct
            for struct in registry.structs.values()
            for name in (struct.name, *struct.aliases)
        }

    def structure(self, name: str) -> str:
        """Define a structure, and those it is made of; its name in Python."""
        short = name.removeprefix("Vk")
        if short not in self.structures:
            layout = self.layouts[name]
            base = "Tagged" if layout.sType else "c.Union" if layout.union else "c.Structure"
            lines = [f"class {short}({base}):", "    __slots__ = ()"]
            if layout.sType:
                lines.append(f"    TAG = {self.values[layout.sType]}")
            fields = [f'        ("{it.name}", {self._ctype(it)}),' for it in layout.members]
            self.structures[short] = "\n".join([*lines, "    _fields_ = (", *fields, "    )"])
        return short

    def commands(self, names: list[str]) -> list[str]:
        """One class for each way of finding a command's address."""
        tables: dict[str, list[str]] = {"Loader": [], "Instance": [], "Device": []}
        for name in names:
            command = self.registry.commands[name]
            owner = command.params[0].type
            table = "Instance" if owner in self.registry.handles else "Loader"
            if command.device and name != "vkGetDeviceProcAddr":
                table = "Device"
            returns_nothing = command.returnType == "void"
            types = ["None" if returns_nothing else self._named(command.returnType)]
            if name not in UNCONVERTED:
                types += [self._ctype(param) for param in command.params]
            tables[table].append(
                f"        self.{name}: Callable[..., {'None' if returns_nothing else 'int'}]"
                f' = _command(find, b"{name}", {", ".join(types)})'
            )
        opening = "class {}Calls:\n    def __init__(self, find: Find) -> None:"
        return ["\n".join([opening.format(table), *lines]) for table, lines in tables.items()]

    def result_names(self) -> str:
        results = [it for it in self.registry.enums["VkResult"].fields if not it.extending]
        lines = [f'    {result.value}: "{result.name}",' for result in results]
        return "\n".join(["RESULT_NAMES = {", *lines, "}"])

    def _ctype(self, declared: Any) -> str:
        depth = declared.fullType.count("*")
        if declared.type in ("void", "VkAllocationCallbacks"):
            ctype, depth = "c.c_void_p", depth - 1
        elif declared.type == "char" and depth:
            ctype, depth = "c.c_char_p", depth - 1
        else:
            ctype = self._named(declared.type)
        for _ in range(depth):
            ctype = f"c.POINTER({ctype})"
        for length in reversed(declared.fixedSizeArray):
            ctype = f"{ctype} * {self.values.get(length, length)}"
        return ctype

    def _named(self, name: str) -> str:
        registry = self.registry
        if name in SCALARS:
            return f"c.{SCALARS[name]}"
        if name in registry.handles:
            return "c.c_void_p" if registry.handles[name].dispatchable else "c.c_uint64"
        if name in registry.enums:
            return "c.c_int32"
        if masks := registry.flags.get(name) or registry.bitmasks.get(name):
            return f"c.c_uint{masks.bitWidth}"
        return "c.c_void_p" if name.startswith("PFN_") else self.structure(name)


def generate() -> str:
    """The text of the bindings."""
    source = "".join(path.read_text("utf-8") for path in PACKAGE.glob("*.py") if path != OUTPUT)
    bindings = Bindings()
    constants = []
    for name in sorted(set(re.findall(r"\bvk\.(\w+)", source))):
        if f"VK_{name}" in bindings.values:
            constants.append(f"{name} = {bindings.values[f'VK_{name}']}")
        elif f"Vk{name}" in bindings.layouts:
            bindings.structure(f"Vk{name}")
    commands = bindings.commands(sorted(set(re.findall(r"\.(vk[A-Z]\w+)", source))))
    header = HEADER.format(version=bindings.registry.headerVersionComplete).rstrip()
    parts = [header, "\n".join(constants), bindings.result_names()]
    return "\n\n\n".join([*parts, *bindings.structures.values(), *commands]) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(generate(), "utf-8", newline="\n")
