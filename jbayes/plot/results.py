"""Curves, confusion matrices and feature searches that are already computed."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jbayes.decision.classifier import Classifier
from jbayes.evaluation.curves import ErrorReject, Roc
from jbayes.evaluation.measured import Evaluation
from jbayes.evaluation.probabilities import Reliability
from jbayes.evaluation.report import Estimate, Report
from jbayes.plot import canvas
from jbayes.plot.charts import draw_series
from jbayes.selection.criteria import ERRORS
from jbayes.selection.result import Selection
from jbayes.studies.base import Series

_CRITERION_NAMES = {
    "snr": "SNR",
    "pairwise_error": "sum of pairwise p(e)",
    "bhattacharyya": "Bhattacharyya distance",
    "jeffries_matusita": "Jeffries-Matusita distance",
    "error": "p(e)",
}
_MOST_NUMBERED_CELLS = 27
# Marks the lines that earlier calls drew on the same axes.
_CURVE = "curve"


def roc(curve: Roc, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the detection rate against the false-alarm rate, with a band for any 95% intervals.

    Args:
        curve: the result of `jb.roc`, or the point of `jb.neyman_pearson`.
        label: the curve's name in a legend. Curves on the same axes take different colours.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: when `curve` is not a `Roc`.

    Examples:
        >>> import jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> ax = jb.plot.roc(jb.neyman_pearson(fish, 0.05), ax=Figure().subplots())
        >>> ax.lines[0].get_xydata().round(3).tolist()
        [[0.05, 0.912]]
    """
    canvas.require(curve, Roc, "jb.roc(model)")
    ax = canvas.axes_or_new(ax)
    _add_curve(ax, curve.false_alarm, curve.detection, label)
    ax.plot([0, 1], [0, 1], ":", color=canvas.GREY, linewidth=0.8)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    canvas.set_labels(ax, "false-alarm rate", "detection rate")
    return ax


def error_reject(curve: ErrorReject, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw p(e) against the reject rate, with a band for a simulation's 95% intervals.

    Args:
        curve: the result of `jb.error_reject`.
        label: the curve's name in a legend. Curves on the same axes take different colours.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: when `curve` is not an `ErrorReject`.

    Examples:
        >>> import jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> ax = jb.plot.error_reject(jb.error_reject(fish), ax=Figure().subplots())
        >>> print(ax.lines[0].get_xydata()[0].round(4))  # With no rejection, the Bayes error.
        [0.     0.0668]
    """
    canvas.require(curve, ErrorReject, "jb.error_reject(model)")
    ax = canvas.axes_or_new(ax)
    # A cost of 0 rejects every row, and a straight line to that far point would overstate the error.
    if (kept := np.asarray(curve.reject_cost) > 0).any():
        curve = jax.tree.map(lambda values: values[kept], curve)
    _add_curve(ax, curve.reject_rate, curve.error, label)
    ax.update_datalim([(0, 0)])
    ax.autoscale_view()
    canvas.set_labels(ax, "reject rate", "p(e)")
    return ax


def reliability(report: Evaluation, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw how often events of each predicted probability came true, with 95% intervals.

    Args:
        report: the result of `jb.evaluate` or `jb.cross_validate`.
        label: the curve's name in a legend. Curves on the same axes take different colours.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: when the report has no `reliability`, as with `probabilities=False`.

    Examples:
        >>> import jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> report = jb.evaluate(fish, [[6.0]] * 4, ["bass", "bass", "bass", "salmon"])
        >>> jb.plot.reliability(report, ax=Figure().subplots()).lines[0].get_xydata().round(2).tolist()
        [[0.82, 0.75]]
    """
    canvas.require(getattr(report, "reliability", None), Reliability, "jb.evaluate(model, data, y)")
    ax, table = canvas.axes_or_new(ax), report.reliability
    filled = jax.tree.map(lambda values: values[table.n > 0], table)  # type: ignore[union-attr]
    _add_curve(ax, filled.predicted, filled.observed, label).set(marker="o", markersize=4)
    ax.plot([0, 1], [0, 1], ":", color=canvas.GREY, linewidth=0.8)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    canvas.set_labels(ax, "predicted probability", "observed frequency")
    return ax


def best_against_k(selections: Sequence[Selection], *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the best score for each number of features, k. Hollow points are not proven best.

    Args:
        selections: the results of `jb.select_features` for several k.
        label: the curve's name in a legend. Curves on the same axes take different colours.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: when one of them is not a `Selection`.

    Examples:
        >>> import jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> model = jb.Classifier(jb.Gaussian([[0, 0, 0], [6, 0, 8]], [[1, 0, 0], [0, 1, 0], [0, 0, 1]]))
        >>> ax = jb.plot.best_against_k(jb.select_features(model, [1, 2, 3]), ax=Figure().subplots())
        >>> ax.lines[0].get_ydata().round(3).tolist()
        [4.0, 5.0, 5.0]
    """
    selections = selections if isinstance(selections, list | tuple) and selections else [selections]  # type: ignore[list-item]
    for selection in selections:
        canvas.require(selection, Selection, "jb.select_features(source, range(1, 6))")
    ax, criterion = canvas.axes_or_new(ax), selections[0].criterion
    ks, scores, proven = map(np.array, zip(*((s.k, s.scores[0], s.optimal) for s in selections), strict=True))
    line = _add_curve(ax, ks, scores, label)
    for shown, face in ((proven, line.get_color()), (~proven, "white")):
        ax.plot(ks[shown], scores[shown], "o", color=line.get_color(), markerfacecolor=face)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if criterion in ERRORS and (scores > 0).all():
        ax.set_yscale("log")
    canvas.set_labels(ax, "number of features, k", f"best {_CRITERION_NAMES[criterion]}")
    return ax


def confusion(model: Classifier, report: Report[Any], *, ax: Axes | None = None) -> Axes:
    """Draw `P(action | class)` as a matrix, with a row for each action.

    Args:
        model: the classifier, which gives the names.
        report: the result of its `jb.analyze`, `jb.simulate` or `jb.evaluate`. The last shows counts in the cells.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: when the report is of a model with other numbers of classes or actions.

    Examples:
        >>> import jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> jb.plot.confusion(fish, jb.analyze(fish), ax=Figure().subplots()).get_title()
        'p(e) = 0.0668'
    """
    canvas.require(model, Classifier, "jb.fit or jb.load")
    canvas.require(report, Report, "jb.analyze, jb.simulate or jb.evaluate")
    shares: Any = _value(report.confusion)
    if shares.shape != (len(model.actions), model.n_classes):
        raise ValueError(f"the report's confusion has shape {shares.shape}, so it is not this model's: pass its own")
    ax = canvas.axes_or_new(ax)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="P(action | class)")
    counts, size = getattr(report, "counts", None), max(shares.shape)
    for cell in np.ndindex(shares.shape) if size <= _MOST_NUMBERED_CELLS else ():
        words = _share_text(shares[cell], size) if counts is None else _count_text(counts[cell], size)
        style: Any = {"color": "white" if shares[cell] > 0.55 else "black", "fontsize": min(11, 100 / size + 1.5)}
        ax.text(cell[1], cell[0], words, ha="center", va="center", **style)
    canvas.name_ticks(ax.xaxis, model.classes, _MOST_NUMBERED_CELLS)
    canvas.name_ticks(ax.yaxis, model.actions, _MOST_NUMBERED_CELLS)
    canvas.set_labels(ax, "true class", "action")
    name, figure = ("risk", report.risk) if report.error is None else ("p(e)", report.error)
    canvas.set_title(ax, f"{name} = {_value(figure)[0]:.3g}")
    return ax


def _share_text(share: float, size: int) -> str:
    if size <= 8:
        return f"{share:.3g}" if share >= 1e-3 or share == 0 else f"{share:.0e}"
    return f"{share:.2f}".removeprefix("0") if share >= 0.005 else ""


def _count_text(count: float, size: int) -> str:
    if size <= 8:
        return f"{count:,.0f}" if count % 1 == 0 else f"{count:,.1f}"
    return "" if not count else f"{count:.0f}" if count < 1e4 else f"{count:.0e}".replace("+0", "")


def _value(figure: Any) -> np.ndarray:
    return np.atleast_1d(figure.value if isinstance(figure, Estimate) else figure)


def _add_curve(ax: Axes, x: Any, y: Any, label: str | None) -> Line2D:
    """Draw in the next colour, and list all labelled curves of the axes in its legend."""
    earlier = [line for line in ax.lines if str(line.get_gid()).startswith(_CURVE)]
    low, high = np.atleast_1d(y.low, y.high) if isinstance(y, Estimate) else (None, None)
    line = draw_series(ax, Series("", _value(x), _value(y), low, high, line=len(_value(x)) > 1), len(earlier))
    line.set(gid=f"{_CURVE}{len(earlier)}{'' if label is None else '-named'}", label=label)
    ax.grid(True, alpha=0.3)
    if named := [each for each in (*earlier, line) if str(each.get_gid()).endswith("-named")]:
        canvas.add_legend(ax, [(each, canvas.shortened(each.get_label(), 40)) for each in named])
    return line
