"""A search uses complete rows, so it sets aside the features that would cost it most of them."""

from collections.abc import Sequence

import numpy as np

from jbayes.data.moments import Moments


def scarce_features(marginals: Moments, include: Sequence[int], groups: Sequence[Sequence[int]]) -> list[int]:
    """Those that are measured in under half as many rows as the best is, unless every subset must have them."""
    measured = marginals.feature_counts.sum(0)
    forced = {*include, *(feature for group in groups if {*group} & {*include} for feature in group)}
    return [at for at in np.flatnonzero(measured < measured.max() / 2).tolist() if at not in forced]


def with_places(searched: Moments, kept: np.ndarray, names: tuple[str, ...] | None) -> Moments:
    """Widen the moments of the `kept` features to all, so that indices hold. The search must exclude the others."""
    return searched.subset(kept.cumsum() - 1).replace(features=names)
