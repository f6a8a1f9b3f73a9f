"""The charts of studies."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import ScalarFormatter

from jbayes.decision.classifier import Classifier
from jbayes.evaluation.bounds import snr
from jbayes.evaluation.exact.analysis import bayes_error
from jbayes.evaluation.simulation.units import check_run
from jbayes.plot import canvas
from jbayes.studies.base import Chart, Context, Series, Sweep
from jbayes.studies.sweeps import SnrSweep

_MOST_ENTRIES_WITHIN = 7
_SNR_POINTS = 21
# Past this SNR, p(e) underflows.
_MOST_SNR = 37.0


def chart(chart: Chart, title: str = "", *, ax: Axes | None = None) -> Axes:
    """Draw the chart of a study's results.

    Args:
        chart: the `chart` of what `jb.run_study` returns.
        title: the title.
        ax: the axes to draw on; by default those of a new pyplot figure. A chart with panels replaces them.

    Returns:
        The axes, or those of the first panel.

    Raises:
        ValueError: when `chart` is not a study's chart, or it has panels and `ax` did not come from `subplots`.

    Examples:
        >>> import tempfile, pathlib, jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     config = pathlib.Path(folder, "study.toml")
        ...     _ = config.write_text('kind = "snr"\\nn = 1000\\nsnr = {start = 0, stop = 2, points = 3}')
        ...     results = jb.run_study(config)
        >>> jb.plot.chart(results.chart, ax=Figure().subplots()).lines[0].get_ydata().round(4).tolist()
        [0.5, 0.1587, 0.0228]
    """
    canvas.require(chart, Chart, "jb.run_study(config).chart")
    own_figure, ax = ax is None, canvas.axes_or_new(ax)
    if chart.panels:
        return _draw_panels(ax, chart.panels, title, own_figure)
    entries = _draw_panel(ax, chart, title, {})
    canvas.add_legend(ax, entries[: canvas.MOST_LEGEND_ENTRIES], beside=len(entries) > _MOST_ENTRIES_WITHIN)
    return ax


def _draw_panels(ax: Axes, panels: Sequence[Chart], title: str, own_figure: bool) -> Axes:
    columns = len(panels) if len(panels) <= 3 else math.ceil(math.sqrt(len(panels)))
    rows, figure, spec = -(-len(panels) // columns), ax.figure, ax.get_subplotspec()
    if spec is None:
        raise ValueError("a chart with panels needs axes that came from subplots")
    places = spec.subgridspec(rows, columns)
    ax.remove()
    axes = [figure.add_subplot(places[index]) for index in range(len(panels))]
    styles: dict[str, int] = {}
    entries: dict[str, Line2D] = {}
    for own, panel in zip(axes, panels, strict=True):
        entries |= {label: line for line, label in _draw_panel(own, panel, panel.heading, styles)}
    # The panels share their styles, and so one legend.
    shown = [(line, label) for label, line in entries.items()][: canvas.MOST_LEGEND_ENTRIES]
    canvas.add_legend(axes[columns - 1], shown, beside=True)
    canvas.write(figure.suptitle(""), canvas.shortened(title, 100))
    if own_figure:
        figure.figure.set_size_inches(1.5 + 4 * columns, 1 + 3.2 * rows)
    return axes[0]


def _draw_panel(ax: Axes, chart: Chart, title: str, styles: dict[str, int]) -> list[tuple[Line2D, str]]:
    """The entries for a legend. `styles` keeps the style of each label."""
    entries = [(draw_series(ax, each, styles.setdefault(each.label, len(styles))), each.label) for each in chart.series]
    ax.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    if chart.y_range:
        ax.set_ylim(*chart.y_range)
    ax.grid(alpha=0.3)
    if chart.log_x:
        ax.xaxis.set_major_formatter(ScalarFormatter())
    if chart.x_ticks is not None:
        canvas.name_ticks(ax.xaxis, chart.x_ticks)
        ax.set_xlim(-0.5, len(chart.x_ticks) - 0.5)
    canvas.set_title(ax, title)
    canvas.set_labels(ax, chart.x_label, chart.y_label)
    return entries


def draw(study_chart: Chart, title: str = "") -> Figure:
    """Draw the chart of a study's results on a figure of its own, which needs no display.

    Args:
        study_chart: the `chart` of what `jb.run_study` returns.
        title: the title.

    Returns:
        The figure, which is sized for its panels. pyplot does not keep it.

    Raises:
        ValueError: when `study_chart` is not a study's chart.

    Examples:
        >>> import tempfile, pathlib, jbayes as jb
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     config = pathlib.Path(folder, "study.toml")
        ...     _ = config.write_text('kind = "snr"\\nn = 1000\\nsnr = {start = 0, stop = 2, points = 3}')
        ...     results = jb.run_study(config)
        >>> jb.plot.draw(results.chart, "Two classes").axes[0].get_title()
        'Two classes'
    """
    canvas.require(study_chart, Chart, "jb.run_study(config).chart")
    ax = canvas.offscreen_axes()
    panels = study_chart.panels
    figure: Any = (_draw_panels(ax, panels, title, True) if panels else chart(study_chart, title, ax=ax)).figure
    return figure


def draw_series(ax: Axes, series: Series, index: int) -> Line2D:
    x, y, colour = np.asarray(series.x, float), np.asarray(series.y, float), canvas.colour(index)
    if not series.line:
        if series.low is not None:
            ax.vlines(x, series.low, series.high, color=colour)
        return ax.plot(x, y, "o", color=colour, markersize=4, zorder=3)[0]
    order = np.argsort(x, kind="stable")
    if series.low is not None:
        low, high = np.asarray(series.low)[order], np.asarray(series.high)[order]
        ax.fill_between(x[order], low, high, color=colour, alpha=0.15, linewidth=0)
    return ax.plot(x[order], y[order], marker="_" if len(x) == 1 else "", **canvas.line_style(index))[0]


def error_against_snr(
    model: Classifier | None = None, *, n: float = 1e5, seed: int = 0, method: Any = "auto", ax: Axes | None = None
) -> Axes:
    """Draw p(e) against SNR for two normal classes with one covariance, both exact and simulated.

    With equal priors the exact curve is `p(e) = Q(SNR)`, where Q is the upper tail of the standard normal.

    Args:
        model: a Gaussian model of two classes. It gives the priors, and is marked at its own SNR and Bayes error.
        n: the number of samples for each point.
        seed: the seed of the samples.
        method: as for `jb.simulate`.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: when the model does not have two Gaussian classes, or `n` is not a count.

    Examples:
        >>> import jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> ax = jb.plot.error_against_snr(fish, n=1000, ax=Figure().subplots())
        >>> ax.lines[-1].get_xydata().round(4).tolist()
        [[1.5, 0.0668]]
    """
    count = check_run(jax.random.key(0), n)
    own = [] if model is None else [Series("this model", [snr(model)], [bayes_error(model)], line=False)]
    reach = Sweep(start=0, stop=float(np.clip(1.25 * own[0].x[0] if own else 0, 5, _MOST_SNR)), points=_SNR_POINTS)
    priors = None if model is None else np.asarray(model.priors).tolist()
    study = SnrSweep(kind="snr", snr=reach, priors=priors, n=count, seed=seed, method=method)
    swept = study.run(Context(Path(), lambda share: None)).chart
    ax = chart(swept._replace(series=[*swept.series, *own]), "p(e) against SNR, for a shared covariance", ax=ax)
    for handle in (ax.lines[-1], ax.get_legend().legend_handles[-1]) if own else ():  # type: ignore[union-attr]
        handle.set(marker="*", markersize=13)  # type: ignore[union-attr]
    return ax
