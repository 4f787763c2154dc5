"""The 8B model with both sides held to the features of lesser GPUs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.scoreboard.part import Options, Part, Reading
from benchmarks.scoreboard.parts import model

NO_MATRICES = {"ANYGEMM_DISABLE": "coopmat"}
rates = partial(model.measure, "qwen3-8b", 4, rates_alone=True)


def prompt_in_f16(options: Options) -> Iterator[Reading]:
    return model.measure("qwen3-8b", 1, replace(options, precision="f16"), rates_alone=True)


def part(name: str, path: str, beside: str, environment: dict[str, str]) -> Part:
    headline = partial(model.headline, f"The same, {path}", f"llama.cpp Vulkan {beside}")
    return Part(name, rates, model.rates_table, headline, environment)


PARTS = (
    part(
        "no-fragments",
        "on the path of Intel's Xe2",
        "without coopmat2",
        {"ANYGEMM_DISABLE": "fragments"},
    ),
    part("no-matrices", "without matrix cores, in int8", "without them", NO_MATRICES),
    Part("no-matrices-f16", prompt_in_f16, model.rates_table, environment=NO_MATRICES),
    part(
        "webgpu",
        "on WebGPU, in int8",
        "without matrix cores",
        NO_MATRICES | {"ANYGEMM_DEVICE": "webgpu"},
    ),
)
