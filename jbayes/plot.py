"""Figures, with matplotlib."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jbayes.io.atomic import replacing
from jbayes.labels import listing
from jbayes.studies.base import Chart, Series

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import ScalarFormatter
except ImportError as error:
    raise ImportError("plots need matplotlib: pip install 'jbayes[plot]'") from error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SUFFIXES = (".png", ".svg", ".pdf")


def draw(chart: Chart, title: str = "") -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    handles = [_draw_series(axes, series, f"C{index}") for index, series in enumerate(chart.series)]
    axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    axes.grid(alpha=0.3)
    if chart.log_x:
        axes.xaxis.set_major_formatter(ScalarFormatter())
    texts = [axes.set_title(title), axes.set_xlabel(chart.x_label), axes.set_ylabel(chart.y_label)]
    if chart.x_ticks is not None:
        axes.set_xticks(range(len(chart.x_ticks)), chart.x_ticks)
        axes.set_xlim(-0.5, len(chart.x_ticks) - 0.5)
        texts += axes.get_xticklabels()
    texts += axes.legend(handles, [series.label for series in chart.series]).get_texts()
    for text in texts:
        # A pair of dollar signs would start a formula, and control codes would make an SVG file unreadable.
        text.set(parse_math=False, usetex=False, text="".join(c if c.isprintable() else " " for c in text.get_text()))
    return figure


def _draw_series(axes: "Axes", series: Series, colour: str) -> "matplotlib.artist.Artist":
    x, y = np.asarray(series.x, float), np.asarray(series.y, float)
    if not series.line:
        if series.low is not None:
            axes.vlines(x, series.low, series.high, color=colour)
        return axes.plot(x, y, "o", color=colour, markersize=4, zorder=3)[0]
    order = np.argsort(x)
    if series.low is not None:
        low, high = np.asarray(series.low)[order], np.asarray(series.high)[order]
        axes.fill_between(x[order], low, high, color=colour, alpha=0.15, linewidth=0)
    return axes.plot(x[order], y[order], color=colour, marker="_" if len(x) == 1 else "")[0]


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure in the format that the suffix names. The file appears whole or not at all."""
    path = Path(path)
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"cannot tell what format to draw {path} in: end it with one of {listing(SUFFIXES)}")
    with replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=150)
