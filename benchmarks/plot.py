"""The comparison as one picture."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.results import number
from benchmarks.targets import CPU, FANOUT, FEW, IDLE, MANY, REPLAY

PANELS = [
    (FEW, CPU, "less"),
    (MANY, CPU, "less"),
    (FANOUT, CPU, "less"),
    (FEW, "p99 ms", "less"),
    (REPLAY, "frames/s", "more"),
    (IDLE, "KiB/reader", "less"),
]


def draw(results, path):
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    for axes, (work, measure, better) in zip(figure.subplots(2, 3).flat, PANELS, strict=True):
        if work not in results.values:
            axes.remove()
            continue
        systems = sorted(results.values[work], key=lambda name: not name.startswith("relay"))
        for name in systems:
            values, median = results.values[work][name][measure], results.median(work, name, measure)
            color = "#2563eb" if name.startswith("relay") else "#9ca3af"
            bar = axes.barh(name, median, xerr=[[median - min(values)], [max(values) - median]], color=color)
            axes.bar_label(bar, [number(median)], padding=3)
        axes.set_title(f"{work}\n{measure}; {better} is better", loc="left", fontsize=10)
        axes.margins(x=0.25)
        axes.invert_yaxis()
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "relay"}):
        figure.savefig(path, metadata={"Date": None})
