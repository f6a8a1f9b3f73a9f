"""A coarse histogram of each feature, from which no row can be read."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbayes.engine.workers import spans
from jbayes.support.labels import Label, Levels, level_values

# No bin or level holds fewer rows, unless it is empty.
LEAST_ROWS = 5
_QUANTILES = np.array([0.02, *np.arange(1, 10) / 10, 0.98])
# The quantiles, and an edge beyond each end.
N_MARKS = len(_QUANTILES) + 2
_LEAST_LEVEL_SHARE = 0.01
# Rounding a value to float32 moves it by less than this share, and must not move it to another bin.
_FLOAT32_SLACK, _MOST_SLACK_OF_THE_RANGE = 2.0**-22, 1e-5
_CHUNK_CELLS, _MOST_CHUNK_ROWS, _EDGED_CELLS = 1 << 15, 1 << 13, 1 << 16
# From so many features on, rows are counted in chunks whose sums fit a byte.
_WIDE, _WIDE_CHUNK_ROWS = 200, 64
# The outer edges lie in these intervals, in units of the range, beyond the least and the greatest but four values.
_BEYOND = np.array([[-1, 0.25], [-0.25, 1]])


class Histograms(NamedTuple):
    """Each feature's share of the rows in each of K + 2 cells. The last cell is that of missing values.

    Attributes:
        marks: (d, K). For a number they are round edges, which may repeat, and cell k is the bin that ends at edge k.
            The two outer bins are empty: their rows, four at most, count in the next. For a category they are its
            commonest levels, as arrays hold them, and cell K has all the others. Infinity stands for no mark.
        shares: (d, K + 2). They are all 0 for a feature that is left out.
        n: how many rows of equal weight would give shares as precise.
    """

    marks: np.ndarray
    shares: np.ndarray
    n: float

    @staticmethod
    def of(
        x: np.ndarray, weights: np.ndarray | None, levels: Levels, missing_shares: np.ndarray | None
    ) -> "Histograms":
        """Of some rows as a model takes them. `missing_shares` are those that it expects of new rows."""
        columns = np.array(x.T, np.float64, order="C")
        columns.sort(1)
        marks, counts = np.empty((len(columns), N_MARKS)), np.empty((len(columns), N_MARKS + 2))
        for span in spans(len(columns), _EDGED_CELLS // len(x) + 1):
            marks[span], counts[span] = _bins(columns[span])
        found = Histograms(marks, counts / len(x), effective_count(weights, len(x)))
        if weights is None and not any(levels):
            return found
        once = np.zeros(len(columns))
        for at in itertools.compress(itertools.count(), levels):
            values, times = np.unique(columns[at, np.isfinite(columns[at])], return_counts=True)
            marks[at], once[at] = _common_levels(values, times), (times == 1).sum() / len(x)
        counts = Binning(marks, levels).count(x, weights)
        shares = found.folded(counts / counts.sum(1, keepdims=True), levels, 1)
        if missing_shares is not None:
            # New rows hold unseen levels, which count as missing, where these rows hold levels that come once.
            unseen = np.clip(missing_shares - shares[:, -1], 0, np.minimum(shares[:, -2], once))
            shares[:, -2:] += unseen[:, None] * [-1, 1]
        return found._replace(shares=shares)

    def folded(self, shares: np.ndarray, levels: Levels, most: float | None = None) -> np.ndarray:
        """Other rows' shares, with as much moved in from each outer bin as these rows may have had there."""
        most = (LEAST_ROWS - 1) / self.n if most is None else most
        shares, numbers = shares.copy(), np.flatnonzero([not own for own in levels])
        for outer, inner in (0, (self.shares[numbers, :-1] > 0).argmax(1)), (N_MARKS, N_MARKS - 1):
            moved = np.minimum(shares[numbers, outer], most)
            shares[numbers, outer] -= moved
            shares[numbers, inner] += moved
        return shares


def effective_count(weights: np.ndarray | None, count: int) -> float:
    """Kish's, for so many rows."""
    return float(count if weights is None else 1 / ((weights / weights.sum()) ** 2).sum())


def _common_levels(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    order = np.argsort(-counts, kind="stable")[:N_MARKS]
    common = values[order[counts[order] >= max(LEAST_ROWS, _LEAST_LEVEL_SHARE * counts.sum())]]
    return np.append(common, [np.inf] * (N_MARKS - len(common)))


@np.errstate(all="ignore")
def _bins(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The marks of sorted columns of numbers, and how many rows are in each cell."""
    (d, n), totals = columns.shape, _totals(columns)
    ends = columns[np.arange(d)[:, None], totals * [0, 1] + [LEAST_ROWS - 1, -LEAST_ROWS]]
    edges, below = _edges(columns, totals, ends), np.zeros((d, N_MARKS + 3), int)
    inner = below[:, 1:-2]
    inner[:] = [column.searchsorted(cuts, "right") for column, cuts in zip(columns, _cuts(edges), strict=True)]
    inner[edges < ends[:, :1]], below[:, -3:-1], below[:, -1] = 0, totals, n
    counts = below[:, 1:] - below[:, :-1]
    if (small := (counts[:, 1:-2] > 0) & (counts[:, 1:-2] < LEAST_ROWS)).any():
        for at in np.flatnonzero(small.any(1)).tolist():
            edges[at], inner[at] = _apart(edges[at].tolist(), inner[at].tolist())
        counts = below[:, 1:] - below[:, :-1]
    return edges, counts


def _totals(columns: np.ndarray) -> np.ndarray:
    """How many numbers each sorted column has before its NaN: (d, 1), or (1, 1) if there is none."""
    return (
        (columns == columns).sum(1, keepdims=True) if np.isnan(columns[:, -1].max()) else np.array([columns.shape[1:]])
    )


def _apart(edges: list[float], below: list[int]) -> tuple[list[float], list[int]]:
    """An edge that would leave a bin too few rows repeats the one before. `below` counts the rows up to each."""
    for at in range(1, N_MARKS - 1):
        if 0 < below[at] - below[at - 1] < LEAST_ROWS or below[-1] - below[at] < LEAST_ROWS:
            edges[at], below[at] = edges[at - 1], below[at - 1]
    return edges, below


def _edges(columns: np.ndarray, totals: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Round numbers near the quantiles, and well beyond both `ends`."""
    each, low, high = np.arange(len(columns))[:, None], ends[:, :1], ends[:, 1:]
    thinned, counts, above = columns, totals, None
    if (columns[:, 2:] == columns[:, :-2]).any():
        thinned, above = _thinned(columns, totals)
        counts = _totals(thinned)
    places = counts * _QUANTILES + np.maximum(counts / 100, LEAST_ROWS / 2) * np.array([[[-1]], [[1]]])
    places = np.minimum(np.maximum(places, 0), counts - 1).astype(int)
    intervals = np.empty((2, len(columns), N_MARKS))
    intervals[..., 1:-1] = thinned[each, places]
    if above is not None:
        intervals[1, :, 1:-1] = np.fmax(intervals[1, :, 1:-1], above[each, places[0]])
    size = abs(high) + (high == 0)
    intervals[..., :: N_MARKS - 1] = ends + _BEYOND[:, None] * np.where(
        high - low > 1e-12 * abs(high), high - low, size
    )
    edges = _roundest(*intervals)
    # An edge past the ends would tell of the few rows there.
    (inner := edges[:, 1:-1])[(inner < low) | (inner >= high)] = np.nan
    usable = np.isfinite(edges[:, -1:] - edges[:, :1]) & (totals >= 2 * LEAST_ROWS)
    return np.where(usable, np.fmax.accumulate(edges, 1), np.inf)


def _thinned(columns: np.ndarray, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted columns with fewer copies of any value that many rows share, as 0 often is; and each cell's next value.

    Such a value must leave bins for the others.
    """
    places = np.arange(columns.shape[1])
    copies = places - np.maximum.accumulate(places * (columns != np.roll(columns, 1, 1)), 1)
    most = np.maximum((totals - copies.max(1, keepdims=True) - 1) / 10, LEAST_ROWS)
    thinned = np.sort(np.where(copies < most, columns, np.nan), 1)
    following = np.roll(thinned, -1, 1)
    return thinned, np.fmin.accumulate(np.where(following > thinned, following, np.nan)[:, ::-1], 1)[:, ::-1]


def _roundest(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Near the middle of each interval and strictly within it, a number with few digits. NaN if it is empty."""
    powers = np.floor(np.log10(0.99 * (ends - starts)))
    # Dividing by 10 gives the float nearest to 0.3, and multiplying by 0.1 does not.
    up, down = 10 ** np.maximum(powers, 0), 10 ** np.maximum(-powers, 0)
    return np.rint((starts + ends) / 2 * down / up) * up / down + 0.0


@np.errstate(all="ignore")
def _cuts(edges: np.ndarray) -> np.ndarray:
    """The greatest value that each edge's bin takes."""
    return edges + np.fmin(abs(edges) * _FLOAT32_SLACK, (edges[:, -1:] - edges[:, :1]) * _MOST_SLACK_OF_THE_RANGE)


class Binning:
    """Counts rows in the cells of `Histograms`, for features with these levels."""

    def __init__(self, marks: np.ndarray, levels: Levels) -> None:
        self._coded = np.array(list(map(bool, levels)))
        # A last cut at infinity counts the values that are not missing.
        cuts = np.append(np.where(self._coded[:, None], np.inf, _cuts(marks)), np.full((len(marks), 1), np.inf), 1)
        self._cuts, self._levels = np.asfortranarray(cuts)[..., None], marks[self._coded, :, None]

    def count(self, x: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """(d, K + 2), the number or the weight of the rows in each cell."""
        (n, d), coded = x.shape, self._coded
        # NumPy is quick along a long inner axis, which for wide rows is that of the features.
        by_rows = d >= _WIDE and weights is None

        def total(marked: np.ndarray, span: slice) -> np.ndarray:
            if weights is not None:
                return marked @ weights[span]
            if by_rows:
                return marked.view(np.uint8).sum(-1, dtype=np.uint8)
            return np.bitwise_count(np.packbits(marked, -1)).sum(-1, dtype=np.uint16)

        below, equal = np.zeros((d, N_MARKS + 3), order="F"), np.zeros(self._levels.shape[:2])
        for span in spans(n, _WIDE_CHUNK_ROWS if by_rows else min(_CHUNK_CELLS // d + 16, _MOST_CHUNK_ROWS)):
            columns = np.asarray(x[span].T, np.float64, order="F" if by_rows else "C")[:, None]
            below[:, 1:-1] += total(np.less_equal(columns, self._cuts, order="K" if by_rows else "C"), span)
            if len(equal):
                equal += total(columns[coded] == self._levels, span)
        below[coded, 1:-2], below[:, -1] = equal.cumsum(1), n if weights is None else weights.sum()
        return (below[:, 1:] - below[:, :-1]).clip(0)


def largest_change(marks: np.ndarray, old: np.ndarray, new: np.ndarray, levels: Sequence[Label] | None) -> str:
    """In words, the set of one feature's values whose share differs most between `old` and `new`."""
    count = np.isfinite(marks).sum()
    if levels:
        sets = np.array([old, new])[:, [-1, -2, *range(count)]]
    else:
        below = np.cumsum([old[:-1], new[:-1]], 1)
        sets = np.hstack([[old[-1:], new[-1:]], below[:, :count], below[:, -1:] - below[:, :count]])
    # Where rows have gone says more than where they have left.
    at = np.maximum(2 * (sets[1] - sets[0]), sets[0] - sets[1]).argmax()
    if not levels:
        said = f"are {'above' if at > count else 'at most'} {marks[(at - 1) % count]:,.15g}" if at else "lack it"
    elif at < 2:
        said = "hold a rare level" if at else "lack it or hold an unseen level"
    else:
        said = f"hold {levels[(level_values(levels) == marks[at - 2]).argmax()]!r}"
    return f"{sets[1, at]:.1%} of the rows {said}, against {sets[0, at]:.1%} in training"
