"""Gaussian classes in standard units, and the exact merit of a subset of their features."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jbayes.arrays import AnyArray, namespace
from jbayes.data.moments import Moments
from jbayes.decision.classifier import Classifier
from jbayes.densities.normal.covariances import SINGULAR_SHRINKAGE, separating_variances
from jbayes.engine import plan
from jbayes.engine.workers import spans
from jbayes.selection.criteria import ERRORS, UNPOOLED, Criterion, resolved
from jbayes.selection.elimination import eliminate, inverse_root, whiten
from jbayes.selection.exact_errors import log_errors, one_feature_errors
from jbayes.selection.matrices import (
    Factored,
    blocks,
    depth,
    halfway,
    make_noise,
    ordered,
    rescaled,
    stacked,
    variances,
)
from jbayes.selection.sources import read_classes
from jbayes.support import limits

# A subset is singular if its features' variance inflation factors add up to more than this.
MOST_INFLATION = 1e12
_BATCH_NUMBERS = 1 << 17
# Factored covariances are written out up to so many numbers, unless a search for pairs would read each cell just once.
# A GPU's kernel needs that, and has the room.
_MOST_WRITTEN_OUT, _MOST_WRITTEN_OUT_FOR_GPU = 1 << 22, 1 << 27


class Problem:
    """The classes of a Gaussian classifier or of `Moments`, as a criterion sees them on k features.

    They may be traced.

    Attributes:
        gaps: (R, N), the differences between each pair's means.
        matrices: (M, N, N), the covariances that `Criterion` describes. They may be `Factored`, as may `own`.
        own: the classes' covariances, (C, N, N), where those are not taken to be equal; else None.
    """

    def __init__(self, source: Classifier | Moments, criterion: str, k: int) -> None:
        means, pooled, own, priors = read_classes(source, criterion in UNPOOLED, k)
        xp, criterion = namespace(means, pooled, priors), resolved(criterion, len(means))
        if criterion in ERRORS and xp is np:
            # A class that never occurs makes no errors.
            means, own, priors = (None if part is None else part[priors > 0] for part in (means, own, priors))
        if len(means) < 2 or (criterion == "error" and len(means) > 2):
            need = "two classes: for more, use 'pairwise_error'" if len(means) > 2 else "two classes that occur"
            raise ValueError(f"there are {len(means)} class(es), but criterion {criterion!r} needs {need}")
        shared = own is None or criterion not in UNPOOLED
        n_pairs, n = math.comb(len(means), 2), means.shape[1]
        n_matrices = 1 if shared else n_pairs + len(means)
        most = _MOST_WRITTEN_OUT_FOR_GPU if plan.for_gpu() else _MOST_WRITTEN_OUT
        if isinstance(pooled, Factored) and n_matrices * n * n <= most and (k > 2 or not shared):
            pooled, own = (each and each.written_out() for each in (pooled, own))
        # A model or moments of two classes already hold as much as their search does.
        if len(means) > 2:
            size = n_pairs * n + (
                0 if shared else n_matrices * n * (2 * depth(own) if isinstance(own, Factored) else n)
            )
            limits.SEARCH_NUMBERS.check(size, f"a search of {n:,} features for {len(means):,} classes would hold")
        first, second = np.triu_indices(len(means), 1)
        gaps, within = means[second] - means[first], variances(pooled)[0]
        # A feature that varies only between classes gets the small variance that `fit` gives it.
        separating = (within == 0) & (means != means[0]).any(0)
        added = xp.where(separating, SINGULAR_SHRINKAGE * separating_variances(means, within), 0)
        scale = inverse_root(xp, within + added)

        self.features: tuple[str, ...] | None = source.features
        self.traced: bool = xp is not np
        self.n_features: int = n
        self.criterion = Criterion(criterion, xp.stack([priors[first], priors[second]]), len(means), shared)
        gaps *= scale
        self.gaps, self.priors = gaps, priors
        self.own = None if own is None else rescaled(own, scale, added)
        self.matrices = (
            rescaled(pooled, scale, added) if shared else stacked(halfway(self.own, first, second), self.own)
        )

    @property
    def factored(self) -> bool:
        return isinstance(self.matrices, Factored)

    def merit_cost(self, k: int) -> float:
        """Rough nanoseconds for the merit of one subset of k features."""
        pair = 2e4 if self.criterion.integrated else 2 * k * k + 60 * self.criterion.summed
        return 50 + len(self.matrices) * k * k * (2 * k + depth(self.matrices)) + len(self.gaps) * pair

    def merits(self, subsets: np.ndarray) -> np.ndarray:
        """The merit of each row of ascending indices, and -inf for a singular subset."""
        merits, k = np.empty(len(subsets)), subsets.shape[1]
        step = max(_BATCH_NUMBERS // (len(self.matrices) * k * max(k, depth(self.matrices)) + len(self.gaps) * k), 1)
        for span in spans(len(subsets), step):
            merits[span] = self.batch_merits(subsets[span])
        return merits

    def batch_merits(self, subsets: AnyArray) -> AnyArray:
        """`merits` in one step, which traces."""
        xp = namespace(self.gaps, self.matrices, subsets)
        distance, spread, regular = self._separations(subsets)
        if self.criterion.integrated:
            return xp.where(regular, -log_errors(self.gaps[0], self.own, self.priors, subsets, regular), -np.inf)
        return xp.where(regular, self.criterion.merit(distance, spread), -np.inf)

    def plugin_errors(self, subsets: AnyArray, merits: AnyArray) -> Any:
        """p(e) of the minimum-error rule on each subset, if these classes were the truth; None if not exact.

        Integrals take longer to compile than most searches to run, so for those it is a function that gives p(e).
        """
        criterion, xp, single = self.criterion, namespace(merits), subsets.shape[1] == 1
        if criterion.integrated:
            return xp.exp(-merits)
        if criterion.n_classes > 2 or (single and xp is np):
            cov = self.matrices if self.own is None else self.own
            return one_feature_errors(self.gaps, cov, self.priors, subsets[:, 0]) if single else None
        if xp is np and not criterion.priors.all():
            return np.zeros(len(subsets))
        if self.own is None:
            return criterion.linear_error(merits)
        if xp is not np:
            return xp.exp(log_errors(self.gaps[0], self.own, self.priors, subsets, merits > -np.inf))
        used = np.unique(subsets)
        parts = self.gaps[0, used], ordered(self.own, used), self.priors, used.searchsorted(subsets), merits > -np.inf
        return lambda: np.exp(log_errors(*parts))

    def ratings_without(self, subset: np.ndarray) -> np.ndarray:
        """The rating of a regular subset without each of its features, from one inverse."""
        precision = np.linalg.inv(np.moveaxis(blocks(self.matrices, subset[:, None])[..., 0, 0], 2, 0))
        diagonal, (distance, spread, _) = precision.diagonal(0, 1, 2), self._separations(subset[None])

        def rating(span: slice, criterion: Criterion) -> np.ndarray:
            weights = (precision[criterion.of_pairs] @ self.gaps[span][:, subset, None])[..., 0]
            left = np.maximum(distance[span] - weights**2 / diagonal[criterion.of_pairs], 0)
            return criterion.rating(np, left, spread[span] + criterion.spread(np, diagonal))

        return self.criterion.joined(rating(*block) for block in self.criterion.blocks(len(subset)))

    def is_regular(self, features: Sequence[int]) -> bool:
        return bool(self._separations(np.array([features]))[2][0])

    def neutralise(self, features: Sequence[int]) -> None:
        """Replace by independent noise each of a group's `features` that those before it determine.

        The last of a full set of dummy variables is such a feature. It then adds nothing, and the group is regular.
        """
        kept: list[int] = []
        for feature in features:
            trial = [*kept, feature]
            gaps = self.gaps[:, trial]
            total = blocks(self.matrices, np.array(trial)[:, None]).mean((2, 3, 4)) + gaps.T @ gaps / (
                1 + (gaps**2).sum()
            )
            if _is_regular(np, total, eliminate(np, total[..., None, None, None]))[0]:
                kept = trial
                continue
            self.gaps[:, feature] = 0
            for cov in (self.matrices, *([] if self.own is None else [self.own])):
                make_noise(cov, feature)

    def _separations(self, subsets: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Each pair's distance and spread, (R, B), and whether each subset is regular."""
        xp, columns = namespace(self.gaps, self.matrices, subsets), subsets.T
        block = blocks(self.matrices, columns)
        gaps = xp.moveaxis(xp.asarray(self.gaps)[:, columns], 0, 1)[:, :, None]
        # A singular subset's numbers may overflow before it is set aside.
        with np.errstate(all="ignore"):
            steps = eliminate(xp, block)
            regular = _is_regular(xp, block, steps)
            distance = sum(row * row for row in whiten(steps, gaps, self.criterion.of_pairs))
            spread = sum(self.criterion.spread(xp, step.pivot) for step in steps)
        return xp.where(regular, distance, 1)[:, 0], xp.where(regular, spread + 0 * distance, 0)[:, 0], regular


def _is_regular(xp: Any, block: AnyArray, steps: list[Any]) -> AnyArray:
    """The test is free of units and of the features' order, and a set that fails it fails with more features."""
    k = len(steps)
    block = block.reshape(k, k, *steps[0].pivot.shape)
    deviations = xp.stack([block[i, i] * inverse_root(xp, block[i, i]) for i in range(k)])
    inverse = whiten(steps, deviations * xp.eye(k, dtype=block.dtype)[:, None, :, None])
    squares: AnyArray = sum(row * row for row in inverse)
    inflation: AnyArray = sum(squares.swapaxes(0, 1))
    regular = inflation < min(MOST_INFLATION, 0.01 / float(np.finfo(block.dtype).eps))
    for step in steps:
        regular &= step.pivot[:, 0] > 0
    return regular.all(0)
