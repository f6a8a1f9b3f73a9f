"""The rows that the automatic choice works on."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from jbayes.data.sample import smallest_keys
from jbayes.densities.auto.folding import FOLDS, folds
from jbayes.densities.transforms import PiecewiseLinear
from jbayes.support.labels import Label

# A repeated row is taken as so many separate draws if chance alone would repeat it this often.
_LEAST_CHANCE_OF_A_COPY = 0.1
# So is one that is this many times as common as the usual row of its class.
_OUTSTANDING = 20
# Numbers are as good as levels if there are at most so many, and each occurs this often on average.
_MOST_GRADES, _ROWS_PER_GRADE = 32, 10
# Past so many distinct rows, a table that leaves many cells empty must have this share of single rows, or else all its
# rows were copied or weighted.
_FEW_PATTERNS, _FILLED, _LEAST_SINGLE = 50, 0.6, 0.05
# More would change no choice, and could overflow float32.
_MOST_DRAWS = 1e7


class Table(NamedTuple):
    # (n, d), with NaN in the holes.
    numbers: np.ndarray
    # (n, t) indices of levels, with -1 in the holes, and each of these columns' levels.
    codes: np.ndarray
    levels: tuple[tuple[Label, ...], ...]
    y: np.ndarray
    weights: np.ndarray
    n_classes: int
    # As in a `Batch`.
    groups: np.ndarray | None = None
    # For an image's pixels without groups.
    patches: np.ndarray | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.levels))

    def members(self) -> "scipy.sparse.csc_array":
        """(C, n): each row's weight, in its class's row."""
        return weighted_members(self.y, self.weights, self.n_classes)

    def take(self, rows: np.ndarray) -> "Table":
        numbers, codes, y, weights = (own[rows] for own in (self.numbers, self.codes, self.y, self.weights))
        groups, patches = (None if own is None else own[rows] for own in (self.groups, self.patches))
        return Table(numbers, codes, self.levels, y, weights, self.n_classes, groups, patches)

    def n_groups(self) -> int:
        """Without groups, the number of rows."""
        return len(self.y if self.groups is None else np.unique(self.groups))

    def folds(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return folds(self.y, self.groups, self.weights.sum())

    def columns(self, kept: np.ndarray) -> "Table":
        """`kept` ascends, and counts the numbers and then the categories."""
        d = self.numbers.shape[1]
        if len(kept) == d + len(self.levels):
            return self
        texts = kept[kept >= d] - d
        levels = tuple(self.levels[at] for at in texts)
        return self._replace(numbers=self.numbers[:, kept[kept < d]], codes=self.codes[:, texts], levels=levels)

    def class_weights(self) -> np.ndarray:
        return np.bincount(self.y, self.weights, self.n_classes)


class View(NamedTuple):
    """Numbers after any transform, less `centre` and over `scale`."""

    transform: PiecewiseLinear | None
    centre: np.ndarray
    scale: np.ndarray

    @staticmethod
    def of(table: Table, transform: PiecewiseLinear | None = None) -> "View":
        z = table.numbers if transform is None else transform.forward(table.numbers.T).T
        return View(transform, np.nanmean(z, 0), np.nanstd(z, 0))

    def __call__(self, table: Table) -> Table:
        z = table.numbers if self.transform is None else self.transform.forward(table.numbers.T).T
        return table._replace(numbers=(z - self.centre) / self.scale)


class Built(NamedTuple):
    """A candidate's density, of a table's numbers and then its categories, and the calibration that gives it the
    posteriors by which the candidate was judged: the softmax of `sharpness` * log p(x|j) + `offsets` + log priors.
    """

    density: Any
    sharpness: float
    offsets: np.ndarray
    # The features that the density covers, if not all.
    features: np.ndarray | None = None


def weighted_members(labels: np.ndarray, weights: np.ndarray, count: int) -> "scipy.sparse.csc_array":
    return scipy.sparse.csc_array((weights, labels, np.arange(len(labels) + 1)), (count, len(labels)))


def one_hot(codes: np.ndarray, sizes: tuple[int, ...]) -> "scipy.sparse.csr_array":
    """A column for each level of each feature. A hole sets none."""
    starts = np.cumsum([0, *sizes], dtype=np.int32)
    columns = (np.maximum(codes, 0) + starts[:-1]).astype(np.int32).ravel()
    ends = np.arange(len(codes) + 1, dtype=np.int32) * len(sizes)
    return scipy.sparse.csr_array(((codes >= 0).astype(np.float32).ravel(), columns, ends), (len(codes), starts[-1]))


def as_draws(table: Table) -> Table:
    """The same data as independent draws, in a shuffled order that does not depend on the order they came in.

    A weight of 2 and a repeated row give the same table. Copies of a row become one row, since a copy that is held out
    would reward a model for remembering its twin. Copies that arise by chance are separate draws, so there the weight
    is split again, into a piece for each fold. The weights sum to the number of draws.
    """
    table, copies = _merge_copies(table)
    separate = _separate_draws(table, copies)
    pieces = np.minimum(separate, FOLDS).astype(int)
    table = table._replace(weights=table.weights / pieces * (min(separate.sum(), _MOST_DRAWS) / table.weights.sum()))
    return table.take(np.repeat(np.arange(len(pieces)), pieces))


def _merge_copies(table: Table) -> tuple[Table, np.ndarray]:
    """The distinct rows of each group, and how often each occurs. Only whole weights count as repeats."""
    rng = np.random.default_rng(0)
    # A random projection brings copies together, whatever the units.
    key = np.zeros(len(table.y))
    for cells in table.numbers, table.codes:
        low, high = np.fmin.reduce(cells), np.fmax.reduce(cells)
        scaled = (cells - low) * (rng.random(len(low)) / np.where(high > low, high - low, 1))
        key += np.nan_to_num(scaled, copy=False, nan=-1).sum(1)
    keys = [table.y, key] if table.groups is None else [table.groups, table.y, key]
    order = np.lexsort(keys)
    tied = np.flatnonzero(np.all([np.diff(own[order]) == 0 for own in keys], 0))
    before, after = (np.c_[table.numbers[rows], table.codes[rows]] for rows in (order[tied], order[tied + 1]))
    copies = tied[((before == after) | (np.isnan(before) & np.isnan(after))).all(1)] + 1
    firsts = np.delete(np.arange(len(order)), copies)
    shuffled = rng.permutation(len(firsts))
    weights = np.add.reduceat(table.weights[order], firsts)[shuffled]
    times = np.diff(firsts, append=len(order))[shuffled] if (table.weights % 1).any() else weights
    return table.take(order[firsts[shuffled]])._replace(weights=weights), times


def _separate_draws(table: Table, copies: np.ndarray) -> np.ndarray:
    """How many independent draws each of these distinct rows stands for."""
    if copies.max() < 2:
        return np.ones(len(copies))
    expected = _expected_copies(table, copies)
    if len(copies) > _FEW_PATTERNS and np.median(expected) < _FILLED and (copies < 2).mean() < _LEAST_SINGLE:
        copies = copies / np.median(copies)
    usual = np.array([np.median(copies[table.y == j]) for j in range(table.y.max() + 1)])[table.y]
    real = (expected >= _LEAST_CHANCE_OF_A_COPY) | (copies >= _OUTSTANDING * usual)
    return np.where(real, np.maximum(np.floor(copies), 1), 1)


def _expected_copies(table: Table, copies: np.ndarray) -> np.ndarray:
    """How often each of these distinct rows would occur if their columns were shuffled."""
    n = len(table.y)
    expected = np.full(n, float(n))
    for columns, are_levels in ((table.numbers, False), (table.codes, True)):
        for column in columns.T:
            if expected.max() < _LEAST_CHANCE_OF_A_COPY:
                break
            _, which, counts = np.unique(column, return_inverse=True, return_counts=True)
            # A measurement that occurs once is not expected again, where a level is.
            graded = are_levels or len(counts) <= min(_MOST_GRADES, copies.sum() / _ROWS_PER_GRADE)
            expected *= (counts[which] - (not graded)) / n
    return expected


def thinned(table: Table, most: int) -> Table:
    """About `most` rows of a shuffled table, with all those of the small classes."""
    return table if len(table.y) <= most else table.take(smallest_keys(table.y, np.arange(len(table.y)), most))
