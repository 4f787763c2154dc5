"""The SPIR-V printer: valid for every operation, and asking no more of a device than it must."""

import os
import re
import subprocess
import sys
from contextlib import closing
from typing import get_args

import pytest

from anygemm import lang
from anygemm.backends import simulator
from anygemm.lang import Builder, Matrix, MatrixType, Program, f16, f32, ir, u32, u32x4
from anygemm.lang.spirv import FloatControls, to_spirv
from tests.lang.cases import CASES, Case, Runner

# The SPIR-V capabilities that each field of `Caps` allows.
ALLOWED = {
    "f16": {"Float16", "StorageBuffer16BitAccess"},
    "f16_subnormals": {"DenormPreserve"},
    "int8_dot": {"DotProduct", "DotProductInput4x8BitPacked"},
    "subgroup_size": {"GroupNonUniform", "GroupNonUniformArithmetic", "GroupNonUniformShuffle"},
    "pinnable_sizes": set(),
}
ALLOWED["tiles"] = {"CooperativeMatrixKHR", "VulkanMemoryModel", "GroupNonUniform", *ALLOWED["f16"]}


def tool(*command: str, program: Program, floats: FloatControls | None = None) -> str:
    result = subprocess.run([*command, "-"], input=to_spirv(program, floats), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def disassemble(program: Program) -> str:
    return tool("spirv-dis", program=program)


@pytest.fixture(scope="module")
def programs() -> dict[str, list[Program]]:
    """What each case traces for a device that has every feature."""
    adapter = next(adapter for adapter in simulator.adapters() if adapter.id == "sim:nvidia")
    with closing(adapter.open()) as backend:
        runners = {case.name: Runner(backend) for case in CASES}
        for case in CASES:
            case.check(runners[case.name])
    return {name: runner.programs for name, runner in runners.items()}


def test_the_cases_cover_the_specification(programs: dict[str, list[Program]]) -> None:
    assert ir.__doc__ is not None
    rows = re.findall(r"^  (\w+(?: \w+)*)", ir.__doc__, re.MULTILINE)
    ops = [op for traced in programs.values() for program in traced for op in program.walk()]
    assert {op.name for op in ops} == {name for row in rows for name in row.split()}
    assert {op.attr for op in ops if op.name == "builtin"} == set(get_args(ir.Builtin))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_valid_with_only_the_features_used(programs: dict[str, list[Program]], case: Case) -> None:
    allowed = {"Shader"}.union(*(ALLOWED[feature] for feature in case.needs))
    for program in programs[case.name]:
        tool("spirv-val", "--target-env", "vulkan1.2", program=program)
        assert set(re.findall(r"OpCapability (\w+)", disassemble(program))) <= allowed


def test_an_empty_program_is_valid() -> None:
    tool("spirv-val", "--target-env", "vulkan1.2", program=Builder("empty", 1).program)


def test_only_written_buffers_with_several_views_are_aliased() -> None:
    with Builder("views", 1) as b:
        read = b.buffer("read", u32)
        one, two = b.buffer("one", u32, writable=True), b.buffer("two", u32, writable=True)
        one[0] = two[0] = read[0] + read.view(u32x4)[0][1]
        two.view(f32)[1] = 0
    pattern = r"OpDecorate %(\w+) (NonWritable|Restrict|Aliased)"
    assert set(re.findall(pattern, disassemble(b.program))) == {
        ("read_u32", "NonWritable"),
        ("read_u32", "Restrict"),
        ("read_u32x4", "NonWritable"),
        ("read_u32x4", "Restrict"),
        ("two_u32", "Aliased"),
        ("two_f32", "Aliased"),
    }


def test_barriers_order_shared_memory_in_the_vulkan_memory_model() -> None:
    """No software driver would notice these operands missing, and a GPU's might."""
    of = MatrixType("f32", 16, 16, "sum")
    with Builder("shared", 32, subgroup_size=32) as b:
        tile = b.shared("tile", f32, 256)
        tile.store_matrix(Matrix.splat(of, 0), 0, 16)
        lang.barrier()
        tile[0] = tile[1] + tile.load_matrix(of, 0, 16)[0]
    text = disassemble(b.program)
    assert "OpControlBarrier %uint_2 %uint_2 %uint_264" in text
    assert dict(re.findall(r"(Op\w+) .* MakePointer(\w+)\|NonPrivatePointer %uint_2", text)) == {
        "OpLoad": "Visible",
        "OpStore": "Available",
        "OpCooperativeMatrixLoadKHR": "Visible",
        "OpCooperativeMatrixStoreKHR": "Available",
    }


def test_loops_are_not_unrolled() -> None:
    with Builder("loop", 1) as b, lang.loop(0, 4):
        pass
    assert "DontUnroll" in disassemble(b.program)


@pytest.mark.parametrize("preserve", [False, True])
def test_subnormals_are_preserved_on_request(preserve: bool) -> None:
    with Builder("halves", 1, f16_subnormals=preserve) as b:
        lang.pack_half(lang.unpack_half(b.invocation))
    text = disassemble(b.program)
    assert ("DenormPreserve 16" in text) == preserve
    assert text.count("OpFConvert" if preserve else "Half2x16") == 2


def test_modes_can_be_set_for_a_width_that_is_not_used() -> None:
    with Builder("halves", 1, f16_subnormals=True) as b:
        lang.pack_half(lang.unpack_half(b.invocation))
    floats = FloatControls(nearest=(16, 64), subnormal=(16, 64))
    tool("spirv-val", "--target-env", "vulkan1.2", program=b.program, floats=floats)
    text = tool("spirv-dis", program=b.program, floats=floats)
    assert "DenormPreserve 64" in text and "RoundingModeRTE 64" in text


def test_float_controls_are_printed_only_on_request() -> None:
    with Builder("floats", 1) as b:
        for of in (u32, f16, f32):
            b.invocation.to(of) * 3
    floats = FloatControls(nearest=(16, 32), non_finite=(32,), ordered_products=True)
    tool("spirv-val", "--target-env", "vulkan1.2", program=b.program, floats=floats)
    pattern = r"RoundingModeRTE \d+|SignedZeroInfNanPreserve \d+|NoContraction"
    assert not re.findall(pattern, disassemble(b.program))
    assert re.findall(pattern, tool("spirv-dis", program=b.program, floats=floats)) == [
        "RoundingModeRTE 16",
        "RoundingModeRTE 32",
        "SignedZeroInfNanPreserve 32",
        "NoContraction",
    ]


def test_constants_are_shared_only_when_type_and_bits_agree() -> None:
    with Builder("constants", 1) as b:
        for of in (f32, f16, f32, f16):
            for number in (0.0, -0.0, 1.0, 1.0 + 2**-30):
                lang.typed(number, of)
    assert sorted(re.findall(r"OpConstant %(\w+ \S+)", disassemble(b.program))) == [
        "float -0",
        "float 0",
        "float 1",
        "half -0x0p+0",
        "half 0x0p+0",
        "half 0x1p+0",
    ]


PRINT_A_PROGRAM = """
from anygemm.lang import *
from anygemm.lang.spirv import to_spirv
with Builder("same", 32, f16_subnormals=True) as b:
    for name in "abcd":
        data = b.buffer(name, u32, writable=True)
        data.view(f16)[b.lane] = subgroup_add(dot4(data[0], b.param(name))).to(f16)
print(to_spirv(b.program).hex())
"""


def test_every_process_prints_the_same_bytes() -> None:
    """Drivers key their pipeline caches on the bytes."""
    command = [sys.executable, "-c", PRINT_A_PROGRAM]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second
