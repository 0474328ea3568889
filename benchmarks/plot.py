"""The comparison as one picture."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.results import number
from benchmarks.targets import CHATS, CPU, FANOUT, FEW, FEW_CHATS, IDLE, JOINING, LONE, MANY, REPLAY, TURN_CPU

WHOLE_CHATS = [(CHATS, TURN_CPU, "less"), (LONE, "ms", "less"), (FEW_CHATS, TURN_CPU, "less")]
PANELS = [
    *WHOLE_CHATS,
    (FEW, CPU, "less"),
    (MANY, CPU, "less"),
    (FANOUT, CPU, "less"),
    (FEW, "p99 ms", "less"),
    (REPLAY, "frames/s", "more"),
    (IDLE, "KiB/reader", "less"),
]


def draw(results, path):
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    for axes, (work, measure, better) in zip(figure.subplots(3, 3).flat, PANELS, strict=True):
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
    if any(work in results.values for work, *_ in WHOLE_CHATS):
        figure.suptitle(JOINING.replace("`", ""), x=0.005, ha="left", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "relay"}):
        figure.savefig(path, metadata={"Date": None})
