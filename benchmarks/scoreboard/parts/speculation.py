"""Speculative decoding: what checking drafts costs, and what n-gram drafts gain.

The gain needs trained weights, since a random model falls into loops that flatter it. They are
INPUTS/smol-Q4_K_M.gguf: SmolLM2-135M-Instruct by `llama-quantize --token-embedding-type q5_0`.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median_low
from typing import NamedTuple

from anygemm.core.ops.sample import Draw
from anygemm.llm import Model
from anygemm.llm.answers import Answer, Usage
from anygemm.llm.kv_cache import Run
from anygemm.measure.timing import WARM_UP, median_seconds
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Options, Part, Reading, Readings
from benchmarks.scoreboard.parts.model import files, load

PLAIN = f"{OURS} without drafts"
CODE = '''import csv


def read_orders(path):
    """Return the orders in a file, as dictionaries."""
    with open(path, newline="") as file:
        return [row for row in csv.DictReader(file)]


def total_price(orders, tax=0.2):
    total = 0.0
    for order in orders:
        total += float(order["price"]) * int(order["count"])
    return round(total * (1 + tax), 2)


def by_customer(orders):
    groups = {}
    for order in orders:
        groups.setdefault(order["customer"], []).append(order)
    return groups


def report(path):
    for customer, orders in sorted(by_customer(read_orders(path)).items()):
        print(f"{customer}: {total_price(orders):.2f}")
'''
STORY = (
    "The town's old bridge closed in March, after inspectors found cracks in two of its five "
    "arches. Since then, drivers have had to go eleven miles round by the motorway, and shops on "
    "the east bank say that their takings have fallen by a third. The council first planned to "
    "repair the arches, but engineers warned that the river had also worn away the foundations. "
    "On Tuesday it voted to build a new bridge beside the old one, which will be kept for walkers "
    "and cyclists. The work should take two years, and a ferry will run every half hour until it "
    "is done. Some residents welcomed the plan, while others fear that a wider bridge will bring "
    "more lorries through the market square."
)
EXAMPLE = '''import math


def area(radius):
    """Of a circle."""
    return math.pi * radius**2


def show(radius, digits=2):
    print(round(area(radius), digits))
'''
EDITS = (
    "Change the default tax to 0.25.",
    "Rename total_price to order_total.",
    "Round the total to 3 digits.",
    'Change the key "count" to "quantity".',
)
EDIT = "```python\n{}```\n\n{} Change nothing else, and write out the whole file."
# Unless it has seen one edit done, so small a model often writes about the file instead.
SHOWN = (
    EDIT.format(EXAMPLE, "Change the default digits to 3."),
    f"```python\n{EXAMPLE.replace('=2', '=3')}```",
)
UNSHOWN = (
    "Change the default tax to 0.25 in this file, and write out the whole file."
    f"\n\n```python\n{CODE}```"
)
CHAT = "I have a free weekend and have never cooked before. What should I try, and why?"
TASKS = {  # the turns of each conversation, and a temperature
    "Editing a file, greedily": ([(*SHOWN, EDIT.format(CODE, it)) for it in EDITS], 0.0),
    "Asked to edit, with no example": ([(UNSHOWN,)] * 3, 0.8),
    "Summarising": ([(f"Summarise this article.\n\n{STORY}",)] * 5, 0.8),
    "Free chat": ([(CHAT,)] * 5, 0.8),
}


def messages(turns: Sequence[str]) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[at % 2], "content": it} for at, it in enumerate(turns)]


def measure_gain(options: Options) -> Iterator[Reading]:
    """Seconds a token, after the first. The sides take turns at each answer, with one seed."""
    answers, most, repeats = (1, 4, 1) if options.tiny else (None, 256, 3)
    with Model(options.inputs / "smol-Q4_K_M.gguf", context=1024) as model:
        if not options.tiny:
            model.prepare()
            list(model.generate(messages([CHAT]), max_tokens=most))  # for the clocks
        for task, (conversations, temperature) in TASKS.items():
            if not options.wants({"task": task}):
                continue
            runs: dict[str, list[Timed]] = {OURS: [], PLAIN: []}
            for seed, turns in enumerate(conversations[:answers]):
                ask = partial(model.generate, messages(turns), max_tokens=most, seed=seed)
                ask = partial(ask, temperature=temperature)
                pairs = [
                    [timed(ask(speculate=it)) for it in ("auto", "off")] for _ in range(repeats)
                ]
                for own, tries in zip(runs.values(), zip(*pairs, strict=True), strict=True):
                    own.append(median_low(tries))
            for side, own in runs.items():
                tokens = sum(it.usage.completion_tokens - 1 for it in own)
                yield Reading({"task": task}, side, sum(it.seconds for it in own) / tokens)
            for what in ("completion_tokens", "drafted_tokens", "accepted_tokens"):
                count = sum(getattr(it.usage, what) for it in runs[OURS])
                yield Reading({"task": task}, f"{OURS} {what}", count)


class Timed(NamedTuple):
    seconds: float
    usage: Usage


def timed(answer: Answer) -> Timed:
    pieces = answer.by_token()
    next(pieces)
    start = time.perf_counter()
    list(pieces)
    return Timed(time.perf_counter() - start, answer.usage)


def gain_table(readings: Readings) -> str:
    rows = []
    for task in readings.distinct("task"):
        own = readings.where(task=task)
        kinds = "completion", "drafted", "accepted"
        counts = (f"{own.value(f'{OURS} {it}_tokens') or 0:,.0f}" for it in kinds)
        rates = (f"{1 / own.value(it):,.0f}" for it in (OURS, PLAIN))
        rows.append([task, *counts, *rates, tables.ratio(own.ratios(OURS, PLAIN))])
    heading = ["", "Tokens", "Drafted", "Accepted", "Tokens a second", "Without drafts", "Ratio"]
    return tables.table(heading, rows)


def measure_checking(options: Options) -> Iterator[Reading]:
    """A pass after 250 tokens, with a draw for each of its own."""
    path, _ = files(options, "qwen3-8b")
    depth, counts = (4, (0, 3)) if options.tiny else (250, (0, 3, 7, 8, 15))
    network = load(path, depth + 16)
    network.prompt(range(depth))

    def check(drafts: int) -> float:
        start, own = time.perf_counter(), range(drafts + 1)
        network.sample(own, [Run(0, depth, len(own), drafts)], own, draws)
        network.cache.cut(0, depth)
        return time.perf_counter() - start

    def draws(rows):
        return [Draw(row, row, 0.8, 40, 0.95) for row in rows]

    timers = [partial(check, it) for it in counts]
    for timer in timers:
        timer()
    times = median_seconds(timers, *((0.0, 1) if options.tiny else (WARM_UP, 25)))
    for drafts, seconds in zip(counts, times, strict=True):
        yield Reading({"drafts": drafts}, OURS, seconds)


def checking_table(readings: Readings) -> str:
    counts = readings.distinct("drafts")
    times = [readings.where(drafts=it).value(OURS) for it in counts]
    rows = [
        ["ms", *(tables.time(it, 1e-3) for it in times)],
        ["Steps", *(f"{it / times[0]:.2f}" for it in times)],
    ]
    return tables.table(["Drafts checked", *counts], rows)


PARTS = (
    Part("speculation", measure_gain, gain_table),
    Part("drafts", measure_checking, checking_table),
)
