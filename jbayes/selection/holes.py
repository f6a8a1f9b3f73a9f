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
    """The constraints of `select_features`, for rows with these diagonal moments."""
    names, count = marginals.features, marginals.means.shape[-1]
    wanted, barred, *blocks = (feature_indices(own, names, count) for own in (include, exclude, *listed_groups(groups)))
    scarce = [at for at in scarce_features(marginals, wanted, blocks) if at not in barred]
    named = listing([(names or range(count))[at] for at in scarce])
    notice = f"left out feature {named}, which most rows lack" if scarce else ""
    return Constraints(wanted, [*barred, *scarce], blocks, notice)


def moments_without(whole: Moments, exclude: Sequence[int], moments_of: Callable[[np.ndarray], Moments]) -> Moments:
    """`whole`, made again by `moments_of(indices)` so that a hole in an excluded feature costs no row."""
    kept = ~np.isin(np.arange(whole.means.shape[-1]), exclude)
    if kept.all() or not kept.any():
        return whole
    return with_places(moments_of(np.flatnonzero(kept)), kept, whole.features)


def scarce_features(marginals: Moments, include: Sequence[int], groups: Sequence[Sequence[int]]) -> list[int]:
    """Those that are measured in under half as many rows as the best is, unless every subset must have them."""
    measured = marginals.feature_counts.sum(0)
    forced = {*include, *(feature for group in groups if {*group} & {*include} for feature in group)}
    return [at for at in np.flatnonzero(measured < measured.max() / 2).tolist() if at not in forced]


def with_places(searched: Moments, kept: np.ndarray, names: tuple[str, ...] | None) -> Moments:
    """Widen the moments of the `kept` features to all, so that indices hold. The search must exclude the others."""
    return searched.subset(kept.cumsum() - 1).replace(features=names)
