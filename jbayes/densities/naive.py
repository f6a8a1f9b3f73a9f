"""Naive Bayes for tables: normal densities for the numbers, and categorical ones for the rest."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jbayes.data.summary import Needs, Summary
from jbayes.densities.categorical import CategoricalFitter
from jbayes.densities.diagonal import DiagonalGaussian
from jbayes.densities.discriminant_analysis import NormalFitter
from jbayes.densities.fitter import CATEGORICAL, SMOOTHING, Fitted, fixed_amount
from jbayes.densities.independent import Independent
from jbayes.densities.normal.covariances import estimate
from jbayes.densities.registry import register


class Naive(NormalFitter):
    """Each feature by itself: a mean and a variance for a number, and smoothed counts for a category."""

    name = "naive"
    smoothing: float = SMOOTHING
    categorical: Iterable[Any] | None = CATEGORICAL

    @property
    def needs(self) -> Needs:
        return Needs(categorical=() if self.categorical is None else self.categorical)

    def fit(self, summary: Summary) -> Fitted:
        numbers = [at for at in range(summary.n_features) if at not in summary.level_counts]
        categories = summary.level_counts and CategoricalFitter(smoothing=self.smoothing).fit(summary)
        if not numbers:
            return Fitted(categories)
        estimated = estimate(summary.marginals, "naive", self.ddof, fixed_amount(self.shrinkage), self.pooling)
        normal = self._fitted(DiagonalGaussian, estimated, summary.marginals)
        if not categories:
            return normal
        ignored = np.full(summary.n_features, False)
        ignored[numbers] = normal.ignored
        density = Independent([normal.density, categories], [numbers, list(summary.level_counts)])
        return normal._replace(density=density, ignored=ignored)


register(Naive)
