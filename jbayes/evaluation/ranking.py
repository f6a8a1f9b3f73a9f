"""The AUC (the Mann-Whitney statistic) with DeLong's variance, from quantile sketches that add in bounded memory."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jbayes.engine.workers import spans
from jbayes.evaluation.report import Estimate, bounded_interval

# Infinite scores could not be interpolated, and infinity marks a place that holds no score.
GREATEST_SCORE = 1e38
# Sets that add are thinned only at so many times their size, which saves time and rounding.
_SLACK = 4
# So many scores are sorted at a time, within the cache.
BLOCK_NUMBERS = 1 << 18


class Ranked(NamedTuple):
    """Several sets of scores and their weights, a set in each row. Shorter rows are filled with infinity, of weight 0.

    Past `most` scores, so many quantiles stand in for a set. They lie closer at the ends, where the AUC of a good
    classifier is decided. Sets add, row by row.
    """

    scores: np.ndarray
    weights: np.ndarray
    most: int

    @staticmethod
    def of(scores: np.ndarray, weights: np.ndarray | None, most: int) -> "Ranked":
        """In ascending order. `weights` broadcast to `scores`."""
        if weights is None:
            scores = np.sort(scores)
        else:
            order = np.argsort(scores)
            scores, weights = (np.take_along_axis(np.broadcast_to(a, order.shape), order, 1) for a in (scores, weights))
        held = scores < np.inf
        sizes = np.count_nonzero(held, axis=1)
        width = min(sizes.max(), most)
        weights = None if weights is None else weights * held
        first = (
            scores[:, :width].astype(np.float64),
            (held if weights is None else weights)[:, :width].astype(np.float64),
        )
        if (long := sizes > most).any():
            some = slice(None) if long.all() else long
            first[0][some], first[1][some] = _quantiles(
                scores[some], None if weights is None else weights[some], sizes[some, None], most
            )
        return Ranked(*first, most)

    @staticmethod
    def stacked(parts: Sequence["Ranked"]) -> "Ranked":
        """The sets of all the parts, one below another."""
        ends = np.cumsum([len(part.scores) for part in parts])
        shape = ends[-1], max(part.scores.shape[1] for part in parts)
        scores, weights = np.full(shape, np.inf), np.zeros(shape)
        for end, part in zip(ends, parts, strict=True):
            place = np.s_[end - len(part.scores) : end, : part.scores.shape[1]]
            scores[place], weights[place] = part.scores, part.weights
        return Ranked(scores, weights, parts[0].most)

    def __add__(self, other: Any) -> "Ranked":
        """The result is in no order."""
        both = Ranked(np.hstack([self.scores, other.scores]), np.hstack([self.weights, other.weights]), self.most)
        return both.in_order() if both.scores.shape[1] > _SLACK * self.most else both

    def in_order(self, sets: Any = slice(None)) -> "Ranked":
        scores, weights = self.scores[sets], self.weights[sets]
        blocks = spans(len(scores), BLOCK_NUMBERS // scores.shape[1] + 1)
        return Ranked.stacked([Ranked.of(scores[block], weights[block], self.most) for block in blocks])

    def below(self, cuts: np.ndarray, side: Literal["left", "right"] = "left") -> np.ndarray:
        """For sets in order, the weight under each of their row of cuts; on the "right" side, that at the cut too."""
        np.cumsum(self.weights, 1, out=(sums := np.zeros((len(cuts), self.scores.shape[1] + 1)))[:, 1:])
        if len(cuts) == 1:
            return sums[0, self.scores[0].searchsorted(cuts, side)]
        # Each row of sums is one longer than its scores.
        return sums.ravel()[np.searchsorted(_keys(self.scores).ravel(), _keys(cuts), side) + _row_numbers(cuts)]


def _row_numbers(values: np.ndarray) -> np.ndarray:
    return np.arange(len(values))[:, None]


def _keys(values: np.ndarray) -> np.ndarray:
    """Complex numbers sort by their real part first, so one search serves all rows."""
    keys = np.empty(values.shape, np.complex128)
    keys.real, keys.imag = _row_numbers(values), values
    return keys


def _quantiles(scores: np.ndarray, weights: np.ndarray | None, sizes: np.ndarray, most: int) -> tuple[Any, Any]:
    """`most` scores and weights for each row, whose first `sizes` scores are in order."""
    edges = np.sin(np.linspace(0, np.pi / 2, most + 1)) ** 2
    shares, rows = (edges[:-1] + edges[1:]) / 2, _row_numbers(scores)
    if weights is None:
        totals, places = sizes, shares * sizes - 0.5
    else:
        ends = np.cumsum(weights, 1)
        totals = ends[:, -1:]
        # Rows that lie apart on one axis are interpolated in one call.
        middles = (ends - weights / 2) / totals + 2 * rows
        places = np.interp(shares + 2 * rows, middles.ravel(), np.arange(scores.size)) - rows * scores.shape[1]
    places = np.clip(places, 0, sizes - 1)
    lower = np.minimum(places.astype(np.intp), sizes - 2)
    low, high = (scores[rows, at].astype(np.float64) for at in (lower, lower + 1))
    return np.minimum(low + (high - low) * (places - lower), high), totals * np.diff(edges)


def area_under_curve(lows: Ranked, highs: Ranked) -> Estimate:
    """The mean over pairs of sets of P(a row of `highs` outranks one of `lows`), where a tie counts half.

    The variance is DeLong's. A pair with an empty set is left out.
    """
    if not (judged := lows.weights.any(1) & highs.weights.any(1)).any():
        return Estimate(np.nan, np.nan, np.nan, np.nan)
    lows, highs, variances = lows.in_order(judged), highs.in_order(judged), 0.0
    for own, other in (lows, highs), (highs, lows):
        counts = own.weights.sum(1)
        places = (other.below(own.scores) + other.below(own.scores, "right")) / (2 * other.weights.sum(1)[:, None])
        areas = np.vecdot(places, own.weights) / counts
        variances += np.vecdot((places - areas[:, None]) ** 2, own.weights) / (counts * np.maximum(counts - 1, 1))
    # The areas are correlated, and the mean of their errors is the most that the error of their mean can be.
    area, stderr, fewest = areas.mean(), np.sqrt(variances).mean(), np.minimum(counts, lows.weights.sum(1)).mean()
    return area_estimate(area, stderr, fewest)


def area_estimate(area: float, stderr: float, fewest: float) -> Estimate:
    """An AUC with its interval, if the smaller set has `fewest` rows."""
    # The smaller set may not have shown its worst rows, so a good ranking is only as sure as that set is large.
    low, high = bounded_interval(area, fewest * stderr**2, fewest)
    return Estimate(area, stderr, float(low), float(high))
