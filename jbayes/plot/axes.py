"""The classes along a model's first axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jbayes.decision import axes
from jbayes.decision.classifier import Classifier
from jbayes.evaluation.problem import check_models
from jbayes.plot import canvas
from jbayes.plot.classes import densities, regions, some_labelled_rows


def projection(model: Classifier, *, data: Any = None, y: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the decision regions over the first two axes of `model.transform`.

    The rule is the one for these two axes alone. If there is only one axis, the classes' densities are drawn along it,
    with a tick for each row.

    Args:
        model: a classifier with Gaussian classes, or one from `jb.project`.
        data: labelled rows to draw in place of the classes' contours, as for `jb.evaluate`. At most 2,000 are drawn.
        y: the label of each row, or the name of the label column.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: when the model has no axes, or only one of `data` and `y` is given.

    Examples:
        >>> import jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> model = jb.Classifier(jb.Gaussian([[0, 0, 0], [6, 0, 8]], [[1, 0, 0], [0, 1, 0], [0, 0, 1]]))
        >>> jb.plot.projection(model, ax=Figure().subplots()).get_title()
        'Classes along their axis'
    """
    check_models(model)
    own, batch = axes.Axes.of(model), some_labelled_rows(model, data, y)
    names = [name.replace("_", " ") for name in own.projected.axis_names]
    shown = model.replace(density=own.projected.on_axes(), features=names, ignored=(), missing_shares=None)
    places, codes = (None, np.empty(0, int)) if batch is None else (own.of_batch(batch), batch.codes)
    if len(names) > 1:
        ax = regions(shown, [0, 1], data=places, y=None if batch is None else [model.classes[j] for j in codes], ax=ax)
    else:
        ax = densities(shown, ax=ax)
        for j in np.unique(codes):
            ticks = np.asarray(places)[codes == j, 0]
            ax.plot(ticks, np.zeros(len(ticks)), "|", color=canvas.colour(j), alpha=0.6, scalex=False, scaley=False)
    canvas.set_title(
        ax, "Classes along " + ("their axis", "their two axes", "the first two axes")[min(len(names), 3) - 1]
    )
    return ax
