"""The reports' charts, as PNG data URLs. Class names stay out of them, since only the HTML can show every alphabet."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_POINTS = 4000  # a longer series is thinned out
_COLOURS = (
    "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf",
)  # fmt: skip
_DASHES = ("-", "--", ":", "-.")


def _axes(x_label: str, y_label: str, size: tuple[float, float] = (4.2, 2.8)) -> "Axes":
    from matplotlib.figure import Figure

    # The margins are fixed, since fitting them to the labels takes longer than drawing the chart.
    margins = {"left": 0.7 / size[0], "bottom": 0.5 / size[1], "right": 0.93, "top": 0.93}
    axes = Figure(figsize=size).subplots(gridspec_kw=margins)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _data_url(axes: "Axes") -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="png", dpi=150)  # type: ignore[union-attr]
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


class Line(NamedTuple):
    """One series in a line chart."""

    name: str  # shown in the legend, so it must not be a user's text
    x: Sequence[float]
    y: Sequence[float]
    style: int = 0  # chooses the colour, and the dashes once the colours run out
    band: tuple[tuple[float, float, float], ...] = ()  # the confidence interval, as points of x, low, high


def line_colour(style: int) -> str:
    """Return the colour of the lines with this `Line.style`, as "#rrggbb"."""
    return _COLOURS[style % len(_COLOURS)]


def _thinned(line: Line) -> Line:
    """Keep at most MAX_POINTS evenly spaced points. They become tuples, so that the line can be a cache key."""
    stride = len(line.x) // MAX_POINTS + 1
    return line._replace(x=tuple(line.x[::stride]), y=tuple(line.y[::stride]))


def line_chart(lines: Sequence[Line], x_label: str) -> str:
    """Draw the lines in one chart, and return it as a data URL."""
    return _draw_lines(tuple(map(_thinned, lines)), x_label)


@lru_cache(maxsize=16)  # a run rewrites its report often, and some of the charts have not changed
def _draw_lines(lines: tuple[Line, ...], x_label: str) -> str:
    axes = _axes(x_label, "")
    axes.ticklabel_format(axis="y", scilimits=(-3, 5))  # keeps the labels within the margin
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    for name, x, y, style, band in lines:
        dashes = _DASHES[style // len(_COLOURS) % len(_DASHES)]
        axes.plot(x, y, dashes, color=line_colour(style), marker="." * (len(x) < 40), label=name)
        if band:
            at, low, high = zip(*band)
            axes.fill_between(at, low, high, color=line_colour(style), alpha=0.15, linewidth=0, label="95%")
    axes.set_xlim(left=min(axes.get_xlim()[0], 0))
    axes.set_ylim(bottom=0)
    if len(lines) <= len(_COLOURS):  # a longer legend would hide the lines
        axes.legend(frameon=False, ncols=1 + len(lines) // 6)
    return _data_url(axes)


def _loss_by_epoch(rows: Sequence[Mapping[str, Any]]) -> Line:
    """Return the line of each epoch's mean training loss."""
    losses = defaultdict(list)
    for row in rows:
        if row.get("loss") is not None:
            losses[row["epoch"]].append(row["loss"])
    return Line("training", list(losses), [sum(of_epoch) / len(of_epoch) for of_epoch in losses.values()])


def curves(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Draw the charts of a training log, and return their data URLs by title. A chart without data is left out."""

    def line(key: str, x_key: str, style: int = 0, name: str = "") -> Line:
        points = [row for row in rows if row.get(key) is not None]
        return Line(name or key, [row[x_key] for row in points], [row[key] for row in points], style)

    band = tuple((row["epoch"], row["mAP_low"], row["mAP_high"]) for row in rows if "mAP_low" in row)
    charts = {
        "Validation": [line("mAP", "epoch")._replace(band=band), line("AP50", "epoch", 1)],
        "Validation loss": [_loss_by_epoch(rows), line("val_loss", "epoch", 1, "validation")],
        "Loss": [line("loss", "iteration")],
        "The loss's parts": [line("box_loss", "iteration"), line("class_loss", "iteration", 1)],
        "Learning rate": [line("lr", "iteration")],
    }
    by_epoch = ("Validation", "Validation loss")
    return {
        title: line_chart(lines, "epoch" if title in by_epoch else "step")
        for title, lines in charts.items()
        if lines[-1].x
    }


def box_sizes(sides: np.ndarray, anchors: np.ndarray) -> str:
    """Draw a log-log scatter plot of the boxes' and the anchors' sizes, and return it as a data URL.

    Both arguments are (n, 2): widths and heights in pixels of the network's input.
    """
    axes = _axes("width at the network's input (px)", "height (px)", (5.2, 4.2))
    shown = sides[:: len(sides) // MAX_POINTS + 1]
    axes.scatter(shown[:, 0], shown[:, 1], s=6, alpha=0.3, linewidths=0, label="boxes")
    axes.scatter(anchors[:, 0], anchors[:, 1], s=30, marker="x", color="black", linewidths=1, label="anchors")
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.legend(frameon=False)
    return _data_url(axes)
