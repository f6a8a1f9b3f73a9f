"""Which features of a model a picture shows, and over what range."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.decision.classifier import Classifier
from jbayes.engine.workers import in_float64
from jbayes.evaluation.problem import are_gaussian, check_models
from jbayes.plot import canvas
from jbayes.selection.search import select_features
from jbayes.support.labels import feature_indices, level_values

_SAMPLES_PER_CLASS = 1000
_SEARCH_SECONDS = 5.0
# With more classes, choosing the features would take longer than drawing them.
_MOST_SEARCHED = 100


class Scale(NamedTuple):
    """One feature along an axis. Named levels stand at 0, 1, 2 and so on."""

    name: str
    low: float
    high: float
    whole: bool
    levels: Sequence[Any] | None
    # For each class, the range that holds nearly all of it.
    class_ranges: np.ndarray

    def values(self, places: np.ndarray) -> np.ndarray:
        """What the feature is at these places along the axis."""
        if self.levels:
            return level_values(self.levels)[np.clip(np.rint(places), 0, len(self.levels) - 1).astype(int)]
        return np.rint(places) if self.whole else places

    def places(self, values: np.ndarray) -> np.ndarray:
        if not self.levels:
            return values
        matches = values[:, None] == level_values(self.levels)
        return np.where(matches.any(1), matches.argmax(1), np.nan)

    def mark(self, axis: Any) -> None:
        if self.levels:
            canvas.name_ticks(axis, self.levels)
        elif self.whole:
            axis.get_major_locator().set_params(integer=True)


def choose_features(model: Classifier, features: Sequence[Any] | None, count: int) -> list[int]:
    """Those given; by default the best for Gaussian classes, and else the first that the model uses."""
    check_models(model)
    if model.n_features < count:
        raise ValueError("regions need two features, and this model has one: plot its densities")
    if features is not None:
        indices = feature_indices(features, model.features, model.n_features)
        if len(indices) != count:
            raise ValueError(f"this plot shows {count} feature(s), and {len(indices)} were named")
        return indices
    normal = model.family.as_low_rank() or are_gaussian(model)
    if model.n_features == count or not (normal and 2 <= np.count_nonzero(model.priors) <= _MOST_SEARCHED):
        return sorted([*map(int, model.used), *model.ignored][:count])
    return select_features(model, count, criterion="pairwise_error", time_limit=_SEARCH_SECONDS).subsets[0].tolist()


def view(model: Classifier, indices: list[int], limits: Any, rows: Any = None) -> tuple[Classifier, list[Scale]]:
    """The model of some features, and their scales. Without `limits`, these cover the classes and any `rows`."""
    shown = model if indices == list(range(model.n_features)) else model.subset(indices)
    if not shown.family.offers("single_features"):
        raise ValueError("multinomial counts mean nothing apart from their total: plot the confusion matrix or a curve")
    if limits is None:
        ranges = _class_ranges(shown)
    else:
        ranges = np.broadcast_to(_checked_limits(limits, len(indices))[:, None], (len(indices), model.n_classes, 2))
    scales = []
    for place, (index, levels) in enumerate(zip(indices, shown.family.levels, strict=True)):
        low, high = ranges[place].min(), ranges[place].max()
        own = (shown.subset([place]) if shown.family.offers("marginal") else shown).family
        whole = own.offers("support")
        if limits is None and rows is not None:
            cells = rows[np.isfinite(rows[:, place]), place]
            low, high = cells.min(initial=low), cells.max(initial=high)
            low, high = low - 0.02 * (high - low), high + 0.02 * (high - low)
        if levels:
            low, high = -0.5, len(levels) - 0.5
        elif whole:
            possible = own.support()
            low, high = max(np.floor(low), possible.min()) - 0.5, min(np.ceil(high), possible.max()) + 0.5
        name = model.features[index] if model.features else f"feature {index}"
        scales.append(Scale(name, float(low), float(high), whole, levels, ranges[place]))
    return shown, scales


def _checked_limits(limits: Any, count: int) -> np.ndarray:
    try:
        ends = np.array(limits, float).reshape(count, 2)
    except (TypeError, ValueError):
        ends = np.zeros((count, 2))
    if not (np.isfinite(ends).all() and (ends[:, 0] < ends[:, 1]).all()):
        raise ValueError(f"limits is {limits!r}, but must be a low and a higher number for each of {count} feature(s)")
    return ends


def _class_ranges(model: Classifier) -> np.ndarray:
    """For each feature and class, a low and a high end. They come from samples, which any density can give."""
    if not model.family.offers("sample"):
        raise ValueError(f"{type(model.density).__name__} has no sample() to find its range with: pass limits=")
    draw = jax.jit(lambda: model.sample(jax.random.key(0), [_SAMPLES_PER_CLASS] * model.n_classes)[0])
    rows = in_float64(lambda: np.asarray(draw())).reshape(model.n_classes, _SAMPLES_PER_CLASS, -1)
    low, high = np.quantile(rows, [0.01, 0.99], axis=1)
    return np.stack([low - (high - low) / 4, high + (high - low) / 4]).T
