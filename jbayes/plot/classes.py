"""A model's classes and decisions, over one feature or two."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import ndimage

from jbayes.data.batch import Batch, read_batch
from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import REJECT
from jbayes.evaluation.report import wrong_cells
from jbayes.plot import canvas
from jbayes.plot.view import Scale, choose_features, view
from jbayes.support.labels import Label

MOST_POINTS = 2000
_GRID = 600
_MOST_BARS = 60
_MOST_CONTOURED = 12
_MARKERS = "os^DvP"
_ERROR_AREA: dict[str, Any] = {"facecolor": "#00000030", "edgecolor": "#00000090", "hatch": "xxxx", "linewidth": 0}
# The strip of actions under the densities, as a share of their height.
_STRIP = 0.05
_STRIP_TINT = 0.7


def densities(model: Classifier, feature: Any = None, *, limits: Any = None, ax: Axes | None = None) -> Axes:
    """Draw `P(j) p(x|j)` along one feature, with the error area shaded and the actions in a strip below.

    The other features are integrated out, so the rule is the one for this feature alone.

    Args:
        model: the classifier.
        feature: its name or index. By default it is the best for Gaussian classes, and else the first.
        limits: the range to draw, as (low, high). By default it covers the classes.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: when the model has no such feature or is multinomial, or `limits` is not a range.

    Examples:
        >>> import jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> ax = jb.plot.densities(fish.replace(reject_cost=0.1), ax=Figure().subplots())
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['salmon', 'bass', 'reject', 'error']
    """
    shown, (scale,) = view(model, choose_features(model, None if feature is None else [feature], 1), limits)
    ax = canvas.axes_or_new(ax)
    x = _places(scale)
    rows = scale.values(x)[:, None]
    heights, decisions = np.nan_to_num(np.exp(shown.log_likelihood(rows))) * shown.priors, shown.decide(rows)
    wrong = wrong_cells(shown)
    errors = np.zeros(heights.shape, bool) if wrong is None else wrong[decisions] & (decisions >= 0)[:, None]
    bars = scale.whole and len(x) <= _MOST_BARS
    curves = (_draw_bars if bars else _draw_curves)(ax, x, heights, errors)
    top = heights.max() or 1
    edges = np.concatenate([[scale.low], (x[1:] + x[:-1]) / 2, [scale.high]])
    _draw_strip(ax, shown, edges, decisions, _STRIP * top)
    marks = _marks(shown.classes)
    _mark_peaks(ax, x, heights, marks)
    ax.set(xlim=(scale.low, scale.high), ylim=(-_STRIP * top, 1.08 * top))
    scale.mark(ax.xaxis)
    canvas.set_labels(ax, scale.name, "P(class) p(x | class)")
    canvas.set_title(ax, "Classes and actions" + (", for this feature alone" if model.n_features > 1 else ""))
    others = [index for index, named in enumerate(shown.action_classes) if named is None]
    entries = _entries(curves, shown.classes, marks)
    entries += [
        (Patch(**_action_style(shown, index, _STRIP_TINT)), canvas.shortened(shown.actions[index])) for index in others
    ]
    entries += [] if wrong is None else [(Patch(**_ERROR_AREA), "error")]
    canvas.add_legend(ax, entries, beside=True)
    return ax


def _places(scale: Scale) -> np.ndarray:
    if scale.whole:
        return np.unique(np.rint(np.linspace(scale.low + 0.5, scale.high - 0.5, 4 * _GRID)))
    # A narrow class gets as many points as a wide one.
    own = np.linspace(scale.class_ranges[:, 0], scale.class_ranges[:, 1], _GRID // 4).ravel()
    return np.unique(np.concatenate([np.linspace(scale.low, scale.high, 4 * _GRID), own]))


def _draw_curves(ax: Axes, x: np.ndarray, heights: np.ndarray, errors: np.ndarray) -> list[Artist]:
    for own, wrong in zip(heights.T, errors.T, strict=True):
        ax.fill_between(x, own, where=wrong, **_ERROR_AREA)
    return [ax.plot(x, own, **canvas.line_style(index))[0] for index, own in enumerate(heights.T)]


def _draw_bars(ax: Axes, x: np.ndarray, heights: np.ndarray, errors: np.ndarray) -> list[Artist]:
    width, handles = 0.8 / heights.shape[1], []
    for index, (own, wrong) in enumerate(zip(heights.T, errors.T, strict=True)):
        places = x - 0.4 + width * (index + 0.5)
        handles.append(ax.bar(places, own, width, color=canvas.colour(index))[0])
        ax.bar(places[wrong], own[wrong], width, **_ERROR_AREA)
    return handles


def _mark_peaks(ax: Axes, x: np.ndarray, heights: np.ndarray, marks: list[str]) -> None:
    """Write each class's mark on its peak, unless it would cover an earlier one."""
    room, taken = np.array([np.ptp(x), heights.max()]) / 22, np.empty((0, 2))
    for mark, own in zip(marks, heights.T, strict=True):
        peak = x[own.argmax()], own.max()
        if mark and (abs(taken - peak) > room).any(1).all():
            _put_mark(ax, *peak, mark, "bottom")
            taken = np.vstack([taken, peak])


def _draw_strip(ax: Axes, model: Classifier, edges: np.ndarray, decisions: np.ndarray, depth: float) -> None:
    starts = np.flatnonzero(np.diff(decisions, prepend=-2)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(decisions)], strict=True):
        if decisions[start] >= 0:
            ax.fill_between(edges[[start, stop]], -depth, 0, **_action_style(model, decisions[start], _STRIP_TINT))
    if len(starts) <= 12:
        for edge in edges[starts[1:]]:
            ax.axvline(edge, color=canvas.GREY, linewidth=0.6, linestyle=":")


def regions(
    model: Classifier,
    features: Sequence[Any] | None = None,
    *,
    data: Any = None,
    y: Any = None,
    limits: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw where each action is taken over two features, with the classes' contours or with labelled rows.

    The other features are integrated out, so the rule is the one for these two alone.

    Args:
        model: the classifier.
        features: two names or indices. By default they are the best pair for Gaussian classes, and else the first.
        data: labelled rows to draw in place of the classes' contours, as for `jb.evaluate`. At most 2,000 are drawn.
        y: the label of each row, or the name of the label column.
        limits: the ranges to draw, as ((low, high), (low, high)). By default they cover the classes and the rows.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: when the model has one feature or is multinomial, or only one of `data` and `y` is given.

    Examples:
        >>> import jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> model = jb.Classifier(jb.Gaussian([[0, 0, 0], [6, 0, 8]], [[1, 0, 0], [0, 1, 0], [0, 0, 1]]))
        >>> ax = jb.plot.regions(model, ax=Figure().subplots())
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('feature 0', 'feature 2')
    """
    indices = choose_features(model, features, 2)
    batch = some_labelled_rows(model, data, y)
    rows = None if batch is None else batch.rows[:][:, indices].astype(float)
    shown, scales = view(model, indices, limits, rows)
    ax = canvas.axes_or_new(ax)
    # The outer half-steps of a whole-numbered axis must not round to a value beyond it.
    lines = [np.linspace(scale.low, scale.high, 2 * _GRID + 1)[1::2] for scale in scales]
    grid = np.stack(np.meshgrid(*(scale.values(line) for scale, line in zip(scales, lines, strict=True))), -1)
    decisions, marks = shown.decide(grid), _marks(shown.actions)
    for index in np.unique(decisions[decisions >= 0]):
        words = "" if shown.actions[index] == REJECT else marks[index] or canvas.shortened(shown.actions[index], 14)
        _draw_region(ax, lines, decisions == index, _action_style(shown, index), words)
    patches = [Patch(**_action_style(shown, index)) for index in range(len(shown.actions))]
    if batch is not None:
        keys = _draw_points(ax, scales, rows, batch.codes, shown.n_classes)
    else:
        smooth = shown.n_classes <= _MOST_CONTOURED and not any(scale.whole for scale in scales)
        keys = _draw_contours(ax, lines, shown.log_likelihood(grid)) if smooth else []
    # A class and the action that names it share an entry.
    named = shown.action_classes
    handles: list[Any] = [p if j is None or not keys else (p, keys[j]) for p, j in zip(patches, named, strict=True)]
    entries = _entries(handles, shown.actions, marks)
    if apart := [j for j in range(len(keys)) if j not in named]:
        entries += _entries([keys[j] for j in apart], [shown.classes[j] for j in apart], [""] * len(apart))
    canvas.add_legend(ax, entries, beside=True)
    ax.set(xlim=(scales[0].low, scales[0].high), ylim=(scales[1].low, scales[1].high))
    scales[0].mark(ax.xaxis)
    scales[1].mark(ax.yaxis)
    canvas.set_labels(ax, scales[0].name, scales[1].name)
    canvas.set_title(ax, "Decision regions" + (", for these features alone" if model.n_features > 2 else ""))
    return ax


def some_labelled_rows(model: Classifier, data: Any, y: Any) -> Batch | None:
    """A random sample of the rows, as large as a plot draws."""
    if data is None and y is None:
        return None
    if data is None or y is None:
        raise ValueError("rows are drawn by their class: pass both data= and y=")
    batch = read_batch(data, model.schema, y)
    if len(kept := np.flatnonzero(batch.usable())) > MOST_POINTS:
        kept = np.sort(np.random.default_rng(0).choice(kept, MOST_POINTS, replace=False))
    return batch.take(kept)


def _draw_region(ax: Axes, lines: list[np.ndarray], inside: np.ndarray, style: dict[str, Any], words: str) -> None:
    levels = inside.astype(float)
    area = ax.contourf(*lines, levels, [0.5, 1.5], colors=[style["facecolor"]], hatches=[style["hatch"]], zorder=0)
    area.set(edgecolor=style["edgecolor"], linewidth=0)
    if not inside.all():
        ax.contour(*lines, levels, [0.5], colors=canvas.GREY, linewidths=0.6)
    # Pale colours alone are hard to tell apart, so a region is named where it is widest, if the name fits there.
    depths = ndimage.distance_transform_edt(np.pad(inside[::4, ::4], 1))[1:-1, 1:-1]
    row, column = np.unravel_index(depths.argmax(), depths.shape)
    if words and depths.max() > 1 + len(words):
        _put_mark(ax, lines[0][4 * column], lines[1][4 * row], words, "center")


def _draw_points(ax: Axes, scales: list[Scale], rows: Any, codes: np.ndarray, count: int) -> list[Artist]:
    # Rows with the same whole number would hide each other.
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, rows.shape) * [scale.whole for scale in scales]
    places = np.column_stack([scale.places(cells) for scale, cells in zip(scales, rows.T, strict=True)]) + jitter
    style: dict[str, Any] = {"markersize": 3.5, "markeredgecolor": "white", "markeredgewidth": 0.3}
    return [
        ax.plot(*places[codes == j].T, _MARKERS[j % len(_MARKERS)], color=canvas.colour(j), **style)[0]
        for j in range(count)
    ]


def _draw_contours(ax: Axes, lines: list[np.ndarray], log_likelihoods: np.ndarray) -> list[Artist]:
    classes = np.moveaxis(log_likelihoods, -1, 0)
    # For a normal class these lie one and two deviations out.
    drops = np.array([2.0, 0.5] if len(classes) <= len(canvas.COLOURS) else [0.5])
    for index, own in enumerate(classes):
        if np.isfinite(own).any() and len(levels := (tops := np.nanmax(own) - drops)[tops > np.nanmin(own)]):
            ax.contour(*lines, own, levels, colors=canvas.colour(index), linewidths=1, linestyles="solid")
    return [Line2D([], [], color=canvas.colour(index), linewidth=1) for index in range(len(classes))]


def _action_style(model: Classifier, action: int, strength: float = 0.25) -> dict[str, Any]:
    """An action has the colour of the class that it names. The others take the colours after the classes'."""
    named = model.action_classes[action]
    if named is None and model.actions[action] == REJECT:
        return {"facecolor": "#F2F2F2", "edgecolor": "#999999", "hatch": "////", "linewidth": 0}
    index = model.n_classes + model.action_classes[:action].count(None) if named is None else named
    tint = tuple(1 - strength * (1 - part) for part in to_rgb(canvas.colour(index)))
    return {"facecolor": tint, "edgecolor": tint, "hatch": None, "linewidth": 0}


def _marks(names: Sequence[Label]) -> list[str]:
    """What to write in the picture once colours repeat: short names, or else their indices."""
    if sum(name != REJECT for name in names) <= len(canvas.COLOURS):
        return [""] * len(names)
    short = all(len(str(name)) <= 4 or name == REJECT for name in names)
    return ["" if name == REJECT else str(name if short else index) for index, name in enumerate(names)]


def _put_mark(ax: Axes, x: float, y: float, mark: str, align: str) -> None:
    halo = [patheffects.withStroke(linewidth=2.5, foreground="white")]
    canvas.write(ax.text(x, y, "", ha="center", va=align, fontsize="small", path_effects=halo, clip_on=True), mark)


def _entries(handles: Sequence[Any], names: Sequence[Label], marks: Sequence[str]) -> list[tuple[Any, str]]:
    """The legend's entries, for as many names as it can hold."""
    if len(names) > canvas.MOST_LEGEND_ENTRIES:
        return [(handle, REJECT) for handle, name in zip(handles, names, strict=True) if name == REJECT]
    most = 26 if len(names) <= 20 else 16
    return [
        (handle, ("" if mark in ("", str(name)) else f"{mark}: ") + canvas.shortened(name, most))
        for handle, name, mark in zip(handles, names, marks, strict=True)
    ]
