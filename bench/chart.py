"""Draws the benchmark's ratios as a bar chart."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

SERIES = {"against its defaults": "#2b6cb0", "against its best flags": "#ed8936"}


def draw(ratios: dict[str, tuple[float, float]], path: Path) -> None:
    """Write an SVG with two bars for each workload: against llama-server's defaults, and against its best flags."""
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "corral"})
    figure = Figure(figsize=(7, 1 + 0.42 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for series, (label, color) in enumerate(SERIES.items()):
        values = [pair[series] for pair in ratios.values()]
        places = [row - 0.2 + 0.4 * series for row in range(len(ratios))]
        bars = axes.barh(places, [value - 1 for value in values], 0.38, left=1, color=color, label=label)
        axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3, fontsize=8)
    axes.set_xscale("log")
    axes.set_xlim(0.6, 1.4 * max(2, *map(max, ratios.values())))
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick < axes.get_xlim()[1]]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("llama-server's time over Corral's (above 1, Corral is faster)")
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None})
