"""The README's plot: time against M, beside llama.cpp. It needs the `plot` extra."""

from pathlib import Path

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from anygemm.bench.report.plots import COLOURS, STYLE, label_times, label_tokens
from benchmarks.llama_cpp import LLAMA
from benchmarks.scoreboard.part import OURS, Readings


def draw_format(panel: Axes, readings: Readings) -> None:
    ms = readings.distinct("m")
    ours, theirs = ([readings.where(m=m).value(side) * 1e6 for m in ms] for side in (OURS, LLAMA))
    panel.plot(ms, theirs, "s-", color=COLOURS[1], label="llama.cpp, Vulkan")
    panel.plot(ms, ours, "o-", color=COLOURS[0], label="anygemm (numbers: how many times faster)")
    for m, our, their in zip(ms, ours, theirs, strict=True):
        place = {"xytext": (2, -12), "textcoords": "offset points", "ha": "center"}
        panel.annotate(f"{their / our:.1f}", (m, our), color=COLOURS[0], fontsize=7.5, **place)
    label_tokens(panel, ms)


def plot(readings: Readings, card: str, path: Path) -> None:
    formats, case = readings.distinct("format"), readings.cases()[0]
    with style.context(["default", STYLE]):
        figure = Figure(figsize=(3.1 * len(formats), 3.3), layout="constrained")
        (panels,) = figure.subplots(1, len(formats), sharey=True, squeeze=False)
        for panel, format in zip(panels, formats, strict=True):
            draw_format(panel, readings.where(format=format))
            panel.set_title(format, loc="left", fontweight="bold")
        label_times(panels[0])
        panels[0].set_ylim(bottom=panels[0].get_ylim()[0] / 1.4)  # room for the speed-ups
        panels[0].set_ylabel("time, µs (lower is better)")
        key = panels[0].get_legend_handles_labels()
        figure.legend(*key, loc="outside lower center", ncols=2, frameon=False)
        figure.suptitle(f"N = {case['n']}, K = {case['k']}; {card}", fontsize=10)
        figure.savefig(path, dpi=130)
