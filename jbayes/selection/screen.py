"""Upper bounds on the merit of a prefix and one or two more features, from the prefix's factor.

Rounding acts as a small change to the covariance, and changes a distance by at most that much times the subset's
variance inflation. `Screen` enlarges every distance by that margin, so no bound is below the exact merit.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jbayes.arrays import AnyArray
from jbayes.selection.criteria import Criterion
from jbayes.selection.elimination import eliminate, inverse_root, whiten
from jbayes.selection.matrices import blocks

EPSILON = float(np.finfo(np.float64).eps)


class Screen(NamedTuple):
    """The positions' covariances (M, n, n) and gaps (R, n) given the included features, and what those score."""

    criterion: Criterion
    matrices: AnyArray
    gaps: AnyArray
    distance: AnyArray
    spread: AnyArray
    codes: AnyArray

    def blocks(self, numbers: int, least: int) -> list["Screen"]:
        """The screen of each of `Criterion.blocks`."""
        return [
            Screen(own, self.matrices, self.gaps[span], self.distance[span], self.spread[span], self.codes)
            for span, own in self.criterion.blocks(numbers, least)
        ]


class Extensions(NamedTuple):
    """Some features, given a prefix. The last axes are (M or R, features, prefixes)."""

    # One over the deviation that the prefix leaves; in that unit, the covariance with each whitened prefix feature.
    scale: AnyArray
    loadings: tuple[AnyArray, ...]
    # The feature's own part of the whitened gap.
    gap: AnyArray
    # Of the prefix with the feature. There is no spread where the classes share a covariance.
    distance: AnyArray
    spread: AnyArray = None
    added_spread: AnyArray = None


class Prefixes:
    """The factors of the prefixes in the (p, B) `columns`."""

    def __init__(self, xp: Any, screen: Screen, columns: AnyArray) -> None:
        self._xp, self._criterion = xp, screen.criterion
        self.steps = eliminate(xp, blocks(screen.matrices, columns))
        gaps = xp.moveaxis(screen.gaps[:, columns], 0, 1)[:, :, None]
        self.gaps = list(whiten(self.steps, gaps, screen.criterion.of_pairs))
        none = xp.zeros(columns.shape[1])
        self.distance = sum((row * row for row in self.gaps), screen.distance[:, None, None] + none)
        spreads = (screen.criterion.spread(xp, step.pivot) for step in self.steps)
        self.spread = sum(spreads, screen.spread[:, None, None] + none)

    def extend(self, cross: AnyArray, left: AnyArray, gaps: AnyArray) -> Extensions:
        """`cross` (p, M, n, B) holds the features' covariances with the prefix; `left`, their variances, and `gaps`
        are (M or R, n, 1)."""
        loadings = list(whiten(self.steps, cross))
        for row, gap in zip(loadings, self.gaps, strict=True):
            left, gaps = left - row * row, gaps - row[self._criterion.of_pairs] * gap
        left = self._xp.broadcast_to(left, cross.shape[1:])
        scale = inverse_root(self._xp, left)
        gaps = gaps * scale[self._criterion.of_pairs]
        added, spread = None, None
        if not self._criterion.shared:
            added = self._criterion.spread(self._xp, left)
            spread = self.spread + added
        return Extensions(scale, tuple(row * scale for row in loadings), gaps, self.distance + gaps**2, spread, added)


def close_pairs(
    xp: Any, criterion: Criterion, left: Extensions, right: Extensions, correlation: AnyArray, log: Any = None
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Distance, spread and whether both exist, for a prefix and two features with this partial correlation."""
    pairs, unexplained = criterion.of_pairs, 1 - correlation * correlation
    residual = right.gap - correlation[pairs] * left.gap
    distance = left.distance + residual * residual * (1 / unexplained[pairs])
    spread = 0.0 if criterion.shared else left.spread + right.added_spread + criterion.spread(xp, unexplained, log)
    return distance, spread, functools.reduce(xp.logical_and, list(unexplained > 0))
