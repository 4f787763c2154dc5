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


PARTS = tuple(
    Part(name, measure, model.rates_table, environment=environment)
    for name, measure, environment in (
        ("no-fragments", rates, {"ANYGEMM_DISABLE": "fragments"}),
        ("no-matrices", rates, NO_MATRICES),
        ("no-matrices-f16", prompt_in_f16, NO_MATRICES),
        ("webgpu", rates, NO_MATRICES | {"ANYGEMM_DEVICE": "webgpu"}),
    )
)
