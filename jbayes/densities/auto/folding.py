"""The folds on which candidates are judged."""

from collections.abc import Iterator

import numpy as np

from jbayes.data.patches import numbered

FOLDS = 5
# Folds are held out until this many rows have been. A table of fewer than `_FEW_ROWS` is split twice over.
_ENOUGH_HELD_OUT, _FEW_ROWS = 2000, 300
# A rare class makes it go on, up to the first number of rows in all, until the second of its own are held out.
_MOST_HELD_OUT, _ENOUGH_OF_A_CLASS = 8000, 100


def separable(y: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """`numbered`, with a group that has all the rows of a class split into rows, so that the class can be judged."""
    groups = numbered(groups)
    n = groups.max() + 1
    classes, members = np.divmod(np.unique(y.astype(np.int64) * n + groups), n)
    sole = members[np.bincount(classes)[classes] == 1]
    return numbered(np.where(np.isin(groups, sole), n + np.arange(len(y)), groups))


def _strata(y: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The rarest class in each group."""
    by_rarity = np.argsort(np.bincount(y))
    ranks = np.full(groups.max() + 1, len(by_rarity))
    np.minimum.at(ranks, groups, np.argsort(by_rarity)[y])
    return by_rarity[ranks]


def dealt(y: np.ndarray, groups: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """A mask of the held-out rows of each stratified fold. Numbered groups are dealt out in order, and stay whole."""
    fold_of = (np.argsort(np.argsort(_strata(y, groups), kind="stable")) % count)[groups]
    sizes = np.bincount(y)
    for fold in range(count):
        held = fold_of == fold
        # No fit could do without all the rows of a class.
        if (lost := np.bincount(y[held], minlength=len(sizes)) == sizes).any():
            held &= ~np.isin(groups, groups[lost[y]])
        if held.any():
            yield held


def folds(y: np.ndarray, groups: np.ndarray | None, n_draws: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and held-out rows of enough folds of shuffled rows. Any group counts as one row."""
    units = np.arange(len(y)) if groups is None else separable(y, groups)
    n = units.max() + 1
    few = (n_draws if groups is None else n) < _FEW_ROWS
    orders = [units, np.random.default_rng(0).permutation(n)[units]][: 1 + int(few)]
    splits = [(np.flatnonzero(~held), np.flatnonzero(held)) for own in orders for held in dealt(y, own, FOLDS)]
    rarest = max(np.bincount(_strata(y, units)).min(), 1)
    share = max(_ENOUGH_HELD_OUT / n, min(_ENOUGH_OF_A_CLASS / rarest, _MOST_HELD_OUT / n))
    return splits[: int(np.ceil(share * FOLDS))]
