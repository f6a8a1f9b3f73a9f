"""What the fitters share that need every row: Student, mixtures and kernels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jbayes.data.batch import Batch
from jbayes.data.batch_moments import batch_moments
from jbayes.data.moments import Moments
from jbayes.data.summary import Needs, Summary
from jbayes.densities.diagonal import DiagonalGaussian
from jbayes.densities.fitter import SHRINKAGE, SHRINKAGE_GRID, Fitted, Fitter, fixed_amount
from jbayes.densities.normal.climbing import Prior
from jbayes.densities.normal.covariances import SINGULAR_SHRINKAGE, Estimated, estimate
from jbayes.densities.normal.em import Components, WeightedRows
from jbayes.densities.normal.rank import refuse_singular
from jbayes.engine.blas import map_numpy

# In deviations, as a root mean square over the features.
_FAR = 3.0


class RowFitter(Fitter):
    """Fits the features that are not ignored, and gives the others one law in all classes."""

    @property
    def needs(self) -> Needs:
        return Needs(rows="all", categorical=(), indicators=True)

    def fit(self, summary: Summary) -> Fitted:
        marginals = summary.marginals
        naive = estimate(marginals, "naive", getattr(self, "ddof", 0), None, 0)
        if naive.ignored.all():
            return Fitted(DiagonalGaussian(naive.means, naive.cov), ignored=naive.ignored)
        pairs = zip(summary.class_rows(), marginals.row_weights, strict=True)
        return self.fit_rows([(x, weights / unit) for (x, weights), unit in pairs], naive, marginals)

    def fit_rows(self, rows: list[tuple[np.ndarray, np.ndarray]], naive: Estimated, marginals: Moments) -> Fitted:
        """From each class's rows with their weights, which sum to its number of rows, and the naive Bayes estimate."""
        raise NotImplementedError


class Start(NamedTuple):
    """Where a class's EM starts, for each feature. `ridges` are variances that "auto" adds at every step."""

    means: np.ndarray
    variances: np.ndarray
    ridges: np.ndarray


class EllipticalFitter(RowFitter):
    """Fits each class by EM. "auto" shrinks it as far as it would shrink QDA, and more if it collapses."""

    grid = SHRINKAGE_GRID
    shrinkage: float | str = SHRINKAGE

    def fit_classes(
        self,
        rows: list[tuple[np.ndarray, np.ndarray]],
        starts: list[Start],
        naive: Estimated,
        marginals: Moments,
        attempt: Callable[[int, WeightedRows, Start, Prior], Components | None],
    ) -> Fitted:
        """`attempt` for each class, on all cores. The result's `density` is a list of `Components` of all features."""
        amount = fixed_amount(self.shrinkage)
        variances = np.average([start.variances for start in starts], 0, marginals.counts)
        pilot = _pilot(rows, starts, variances, naive.ignored, marginals)
        ignored = naive.ignored if amount == 0 else pilot.ignored
        kept = np.flatnonzero(~ignored)
        target = (pilot.target if amount is None else np.diag(variances))[np.ix_(kept, kept)]

        def fit_class(j: int) -> tuple[Components | None, float, bool]:
            own, start = WeightedRows(rows[j][0].take(kept, 1), rows[j][1]), Start(*(each[kept] for each in starts[j]))
            if amount is not None:
                return attempt(j, own, start, Prior(amount, amount * target, not amount)), amount, False
            for share, strict in ((pilot.shrinkage[j], True), (max(pilot.shrinkage[j], SINGULAR_SHRINKAGE), False)):
                if found := attempt(j, own, start, Prior(share, share * target + np.diag(start.ridges), strict)):
                    break
            return found, share, pilot.singular[j] or not strict

        fitted = map_numpy(fit_class, range(len(rows)), sum(x.size for x, _ in rows))
        found, amounts, singular = zip(*fitted, strict=True)
        refuse_singular(marginals.classes, np.array([each is None for each in found]))

        def widened(own: Components) -> Components:
            means, cov = (np.repeat(each, len(own.means), 0) for each in (pilot.means[:1], pilot.cov[:1]))
            means[:, kept], cov[:, kept[:, None], kept] = own.means, own.cov
            return own._replace(means=means, cov=cov)

        return Fitted(list(map(widened, found)), np.array(amounts), ignored, singular=np.array(singular))


def _pilot(
    rows: list[tuple[np.ndarray, np.ndarray]],
    starts: list[Start],
    pooled: np.ndarray,
    ignore: np.ndarray,
    marginals: Moments,
) -> Estimated:
    """A rough QDA fit, with holes filled from the `starts`, and the rows that lie far from those discounted."""
    filled, trusted = [], []
    for (x, weights), start in zip(rows, starts, strict=True):
        filled.append(np.where(np.isnan(x), start.means, x))
        squared = (filled[-1] - start.means) ** 2 @ (~ignore / np.maximum(start.variances, pooled)) / (~ignore).sum()
        trust = weights / np.maximum(squared / _FAR**2, 1)
        trusted.append(trust * (weights.sum() / trust.sum()))
    codes = np.repeat(np.arange(len(rows)), list(map(len, filled)))
    moments = batch_moments(Batch(np.concatenate(filled), codes, marginals.classes, np.concatenate(trusted)), False)
    moments = moments.written_out().replace(squared_weights=moments.counts, resolution=marginals.resolution)
    measured = marginals.feature_counts / marginals.row_weights[:, None]
    return estimate(moments, "qda", 0, None, 0, ignore, marginals=moments.diagonals().replace(feature_counts=measured))
