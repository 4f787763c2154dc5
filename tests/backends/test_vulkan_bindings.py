"""The checked-in bindings are what the generator writes for the source as it stands."""

import ctypes
import runpy
from pathlib import Path

import pytest

from anygemm.backends.vulkan import _generated as vk

SCRIPT = Path(__file__).parents[2] / "scripts" / "generate_vulkan_bindings.py"


def shape(ctype):
    """A C type without its names, which change when an extension is promoted."""
    if ctype is None:
        return None
    if hasattr(ctype, "_fields_"):
        return getattr(ctype, "TAG", None), ctypes.sizeof(ctype), [*map(shape, members(ctype))]
    element = ctype._type_
    return ctypes.sizeof(ctype), element if isinstance(element, str) else shape(element)


def members(structure):
    return [ctype for _, ctype in structure._fields_]


def binary_interface(names):
    constants = {name: value for name, value in names.items() if isinstance(value, int)}
    types = [value for value in names.values() if isinstance(value, type)]
    structures = {str(shape(it)) for it in types if hasattr(it, "_fields_")}
    commands = {
        name: [shape(ctype) for ctype in (command.restype, *(command.argtypes or ()))]
        for table in ("LoaderCalls", "InstanceCalls", "DeviceCalls")
        for name, command in vars(names[table](lambda _name: 1)).items()
    }
    return constants, structures, commands


def test_the_bindings_are_up_to_date():
    fresh, names = runpy.run_path(str(SCRIPT))["generate"](), {}
    exec(fresh, names)
    assert binary_interface(names) == binary_interface(vars(vk)), f"run {SCRIPT.name}"
    checked_in = Path(vk.__file__).read_text("utf-8")
    if fresh.splitlines()[0] == checked_in.splitlines()[0]:  # from the same release of Vulkan
        assert fresh == checked_in, f"run {SCRIPT.name}"


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError):
        vk.BufferCreateInfo(sise=16)
