"""The features that boosting uses, coded as cells: a number by its bin, and a category by its level's rank."""

import numpy as np

from jbayes.densities.auto.table import Table, View, one_hot
from jbayes.densities.normal_scores import steps_up

MOST_FEATURES = 128
# The outer bins reach past the least and greatest values by this share of their width, or by room for so many rows.
_OVERHANG, _OVERHANG_ROWS = 0.1, 3


def _edges(column: np.ndarray, bins: int) -> np.ndarray:
    """Between the values of a sorted column, at its quantiles. Bins that ties would waste go to the other values."""
    column = column[~np.isnan(column)]
    firsts = np.flatnonzero(steps_up(column, column[-1] - column[0])) if len(column) else np.zeros(0, int)
    above = np.arange(1, len(firsts))
    if len(firsts) > bins:
        above = np.unique(np.searchsorted(firsts, np.arange(1, bins) * len(column) // bins, "right") - 1)
        spare = bins - len(above)
        above = np.setdiff1d(np.r_[above, np.arange(1, spare) * len(firsts) // spare], 0)
    low, high = column[firsts[above] - 1], column[firsts[above]]
    return np.maximum(low / 2 + high / 2, np.nextafter(low, high))


def _relevant(table: Table, view: View) -> np.ndarray:
    """The features whose classes differ most, in mean or spread, or in their levels."""
    n_features = table.numbers.shape[1] + len(table.sizes)
    if n_features <= MOST_FEATURES:
        return np.arange(n_features)
    members = table.members()
    shares = table.class_weights()[:, None] / table.weights.sum()

    def chi_squared(sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
        spread = squares - sums.sum(0) ** 2 / table.weights.sum()
        return ((sums - shares * sums.sum(0)) ** 2 / shares).sum(0) / (spread + 1e-6)

    x = np.clip(np.nan_to_num(view(table).numbers), -3, 3)
    gains = [np.maximum(*(chi_squared(members @ own, table.weights @ own**2) for own in (x, abs(x))))]
    if table.sizes:
        counts = (members @ one_hot(table.codes, table.sizes)).toarray()
        gains.append(np.maximum.reduceat(chi_squared(counts, counts.sum(0)), np.cumsum([0, *table.sizes[:-1]])))
    return np.sort(np.argsort(-np.concatenate(gains), kind="stable")[:MOST_FEATURES])


class Cells:
    """Codes the relevant features, numbers first: each value by its bin or its level's rank, and a hole as `size`."""

    def __init__(self, table: Table, view: View, size: int) -> None:
        d, self.size, self.features = table.numbers.shape[1], size, _relevant(table, view)
        self.numbers, self.texts = self.features[self.features < d], self.features[self.features >= d] - d
        self.edges = [_edges(column, size) for column in np.sort(table.numbers.T[self.numbers])]
        self.ranks = []
        for i in self.texts:
            counts = np.bincount(table.codes[:, i] + 1, table.weights, table.sizes[i] + 1)[1:]
            self.ranks.append(np.minimum(np.argsort(np.argsort(-counts, kind="stable")), size - 1))

    def __call__(self, table: Table) -> np.ndarray:
        cells = np.empty((len(self.features), len(table.y)), np.int32)
        for out, edges, column in zip(cells, self.edges, table.numbers.T[self.numbers], strict=False):
            out[:] = np.where(np.isnan(column), self.size, np.searchsorted(edges, column, "right"))
        for out, ranks, column in zip(cells[len(self.edges) :], self.ranks, table.codes.T[self.texts], strict=True):
            out[:] = np.append(ranks, self.size)[column]
        return cells.T


def with_outer_edges(inner: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The edges between bins, and one beyond each end of the `values`, which a density needs."""
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    first, last = inner[[0, -1]] if len(inner) else (high + (low == high), low - (low == high))
    counts = np.maximum([(values < first).sum(), (values >= last).sum()], 1)
    below, above = np.maximum(_OVERHANG, _OVERHANG_ROWS / counts)
    outer = np.nextafter([low - below * (first - low), high + above * (high - last)], [-np.inf, np.inf])
    return np.r_[outer[0], inner, outer[1]]
