"""The one cross-validator: labelled rows in folds, and the summary of the rows outside each."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jbayes.data.batch import Batch
from jbayes.data.columns import UNLABELLED
from jbayes.data.summary import Needs, Summarizing, Summary

# The fits share most of their rows, so held-out errors are not independent. Against the true error of the fit to all
# rows, simulations on skewed, heavy-tailed and pure-noise data gave 1.1 to 2.3 times the variance of independent ones.
OVERLAP = 2.0
# Past this many numbers in all folds' summaries, they are made again from the rows when they are needed.
_MOST_KEPT_NUMBERS = 1 << 25
_MOST_PLACED = 500


def stratified_folds(codes: np.ndarray, folds: int, seed: Any) -> np.ndarray:
    """A fold for each row, dealing each class out evenly."""
    shuffled = np.random.default_rng(seed).permutation(len(codes))
    assigned = np.empty(len(codes), int)
    assigned[shuffled[np.argsort(codes[shuffled], kind="stable")]] = np.arange(len(codes)) % folds
    return assigned


def group_folds(codes: np.ndarray, groups: np.ndarray, folds: int, seed: Any) -> np.ndarray:
    """A fold for each row that keeps groups whole. Each group goes where its classes are scarcest so far."""
    n_groups, labelled = groups.max() + 1, codes != UNLABELLED
    shares = np.zeros((n_groups, codes.max() + 1))
    np.add.at(shares, (groups[labelled], codes[labelled]), 1)
    shares /= np.maximum(shares.sum(0), 1)
    # Large groups go first, while small ones can still even the folds out. Jitter makes each seed deal differently.
    order = np.argsort(-shares.max(1) * np.random.default_rng(seed).uniform(0.5, 1, n_groups))
    filled, assigned = np.zeros((folds, shares.shape[1])), np.empty(n_groups, int)
    # Past the first, groups are so many and so small that dealing them out by their main class will do.
    rest = order[_MOST_PLACED:]
    assigned[rest[np.argsort(shares[rest].argmax(1), kind="stable")]] = np.arange(len(rest)) % folds
    np.add.at(filled, assigned[rest], shares[rest])
    for group in order[:_MOST_PLACED]:
        assigned[group] = fold = np.lexsort((filled.sum(1), filled @ shares[group]))[0]
        filled[fold] += shares[group]
    return assigned[groups]


class Folds:
    """`folds` is a number of stratified random folds, which keep any `groups` whole, or a fold for each row.

    Attributes:
        members: the indices of each fold's rows.
    """

    def __init__(self, batch: Batch, folds: Any, seed: Any = 0, groups: np.ndarray | None = None) -> None:
        if isinstance(folds, int | np.integer) and folds >= 2:
            codes = np.where(batch.usable(), batch.codes, UNLABELLED)
            dealt = min(int(folds), len(codes)), seed
            folds = stratified_folds(codes, *dealt) if groups is None else group_folds(codes, groups, *dealt)
        elif np.shape(folds) != batch.codes.shape:
            shown = repr(folds) if np.ndim(folds) == 0 else f"of shape {np.shape(folds)}"
            raise ValueError(f"folds is {shown}, but must be 2 or more, 'loo', 'bootstrap', or a fold for each row")
        _, fold_of, sizes = np.unique(folds, return_inverse=True, return_counts=True)
        self.batch, self.members = batch, np.split(np.argsort(fold_of, kind="stable"), np.cumsum(sizes)[:-1])
        self._in_every_fit: np.ndarray | None = None

    @classmethod
    def of_members(cls, batch: Batch, members: list[np.ndarray], in_every_fit: np.ndarray) -> "Folds":
        """Folds that need not hold all rows. `in_every_fit` is the weight of each row that no fold takes away."""
        folds = cls.__new__(cls)
        folds.batch, folds.members, folds._in_every_fit = batch, members, in_every_fit
        return folds

    @property
    def count(self) -> int:
        return len(self.members)

    def splits(self, needs: Needs) -> Iterator[tuple[Summary, Batch]]:
        """For each fold, the summary of all other rows, and its own rows."""
        return zip(self._training(needs), map(self.batch.take, self.members), strict=True)

    def _training(self, needs: Needs) -> Iterator[Summary]:
        job, batch, staying, d = Summarizing(needs), self.batch, self._in_every_fit, self.batch.numbers.shape[1]

        def summary_of(first: int, end: int) -> Summary:
            """What these folds take away."""
            own = batch.take(rows := np.concatenate(self.members[first:end]))
            return job.run(
                own if staying is None else dataclasses.replace(own, weights=own.frequencies - staying[rows])
            )

        def without(fold: int) -> Summary:
            weights = np.zeros(len(batch)) if staying is None else staying.copy()
            for rows in itertools.chain(self.members[:fold], self.members[fold + 1 :]):
                weights[rows] = frequencies[rows]
            own = batch.take(rows := np.flatnonzero(weights))
            unweighted = batch.weights is None and (weights[rows] == 1).all()
            return job.run(dataclasses.replace(own, weights=None if unweighted else weights[rows]))

        frequencies = batch.frequencies
        if needs.rows in ("all", "sample", "table") or self.count < 2:
            # Adding summaries that hold every row would save nothing, and would reorder the rows.
            return map(without, range(self.count))
        outside = 0 if staying is None else job.run(dataclasses.replace(batch, weights=staying))
        scatters = needs.products * (1 if needs.pooled else len(batch.classes))
        if self.count * (len(batch.classes) + scatters * d) * d > _MOST_KEPT_NUMBERS:
            return _sums_of_others(summary_of, 0, self.count, outside)
        parts: list[Any] = [summary_of(fold, fold + 1) for fold in range(self.count)]
        return _sums_of_others(lambda first, end: sum(parts[first:end]), 0, self.count, outside)


def _sums_of_others(total: Callable[[int, int], Any], first: int, end: int, outside: Any) -> Iterator[Any]:
    """For each part in a range, `outside` plus all the others. Halving takes k log k steps, and subtracting cancels."""
    if end - first == 1:
        yield outside
        return
    middle = (first + end) // 2
    yield from _sums_of_others(total, first, middle, outside + total(middle, end))
    yield from _sums_of_others(total, middle, end, outside + total(first, middle))


def single_rows(batch: Batch, rows: np.ndarray) -> Folds:
    """A fold for each of these rows. Of a row with a whole-number weight only one copy is held out."""
    staying = batch.frequencies.astype(np.float64)
    staying[rows] = 0 if (staying % 1).any() else np.maximum(staying[rows] - 1, 0)
    return Folds.of_members(batch, list(rows[:, None]), staying)


def resample(batch: Batch, seed: Any, groups: np.ndarray | None = None) -> Folds:
    """One bootstrap sample, and as its only fold the rows that it missed.

    Rows are drawn within each class. Groups are drawn within the class that is rarest among their own rows.
    """
    rng, usable = np.random.default_rng(seed), batch.usable()
    units = np.arange(len(batch)) if groups is None else groups
    rarity = np.argsort(np.argsort(np.bincount(batch.codes[usable])))
    strata, times = np.full(units.max() + 1, len(rarity)), np.zeros(units.max() + 1)
    np.minimum.at(strata, units[usable], rarity[batch.codes[usable]])
    for stratum in range(len(rarity)):
        if len(own := np.flatnonzero(strata == stratum)):
            times[own] = np.bincount(rng.integers(len(own), size=len(own)), minlength=len(own))
    return Folds.of_members(batch, [np.flatnonzero(times[units] == 0)], times[units] * batch.frequencies)
