"""A search uses complete rows, so it sets aside the features that would cost it most of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.data.moments import Moments
from jbayes.selection.space import listed_groups
from jbayes.support.labels import feature_indices, listing


class Constraints(NamedTuple):
    """Features by index. `exclude` takes in the scarce ones, and `notice` names those; it is empty if none is."""

    include: list[int]
    exclude: list[int]
    groups: list[list[int]]
    notice: str


def excluding_scarce(marginals: Moments, include: Iterable[Any], exclude: Iterable[Any], groups: Any) -> Constraints:
    """The constraints of `select_features`, for rows with these diagonal moments.

    A feature is scarce if it is measured in under half as many rows as the best is, unless every subset must have it.
    """
    names, count = marginals.features, marginals.means.shape[-1]
    wanted, barred, *blocks = (feature_indices(own, names, count) for own in (include, exclude, *listed_groups(groups)))
    measured = marginals.feature_counts.sum(0)
    settled = {*barred, *wanted, *(feature for block in blocks if {*block} & {*wanted} for feature in block)}
    scarce = [at for at in np.flatnonzero(measured < measured.max() / 2).tolist() if at not in settled]
    named = listing([(names or range(count))[at] for at in scarce])
    notice = f"left out feature {named}, which most rows lack" if scarce else ""
    return Constraints(wanted, [*barred, *scarce], blocks, notice)


def moments_without(whole: Moments, exclude: Sequence[int], moments_of: Callable[[np.ndarray], Moments]) -> Moments:
    """`whole`, made again by `moments_of(indices)` so that a hole in an excluded feature costs no row."""
    kept = ~np.isin(np.arange(whole.means.shape[-1]), exclude)
    if kept.all() or not kept.any():
        return whole
    # Excluded features get a neighbour's numbers, which the search never reads, so that indices hold.
    return moments_of(np.flatnonzero(kept)).subset(kept.cumsum() - 1).replace(features=whole.features)
