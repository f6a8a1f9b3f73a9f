"""What makes one subset better than another.

Each criterion is a function of two numbers for each pair of classes: the squared Mahalanobis `distance` between
their means, and the `spread`, which is the Bhattacharyya distance that their covariances alone would give. Adding a
feature lowers neither, and every criterion improves with both, so bounds on them bound the criterion.

Subsets are ranked by *merit*: the score on a scale where more is better and nothing rounds to a limit.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import scipy

from jbayes.arrays import AnyArray, namespace
from jbayes.engine.workers import spans
from jbayes.evaluation.exact.pairs import log_linear_error
from jbayes.pytree import Pytree, Static
from jbayes.selection.tails import least_pair_error

CRITERIA = ("auto", "snr", "pairwise_error", "bhattacharyya", "jeffries_matusita", "error")
# These use each class's own covariance, and the rest the pooled one.
UNPOOLED = ("bhattacharyya", "jeffries_matusita", "error")
ERRORS = ("pairwise_error", "error")

# Covers the rounding of a sum of exponentials or normal tails.
_SUM_ROUNDING = 1e-13
# Rating takes a dozen temporary arrays, so many pairs are taken in blocks of about this many numbers.
BLOCK_NUMBERS = 1 << 17


def resolved(criterion: str, n_classes: int) -> str:
    """What "auto" stands for. With several classes, the worst pair's SNR says little of their errors."""
    return criterion if criterion != "auto" else "snr" if n_classes <= 2 else "pairwise_error"


class Criterion(Pytree):
    """A criterion over R pairs of classes. `priors` is (2, R): those of each pair's first and second class.

    Arrays have the R pairs or the M covariances on their first axis. M is 1 if the classes share one; if not, there
    is the mean covariance of each pair and then that of each class.
    """

    name: Static[str]
    priors: AnyArray
    n_classes: Static[int]
    shared: Static[bool]

    @property
    def of_pairs(self) -> slice:
        """The covariances that measure the pairs' distances. A shared one broadcasts."""
        return slice(self.priors.shape[-1])

    @property
    def summed(self) -> bool:
        """Whether all pairs count, and not only the worst. With one pair, its distance ranks the subsets."""
        return self.n_classes > 2 and self.name in ("pairwise_error", "jeffries_matusita")

    @property
    def integrated(self) -> bool:
        """Whether the merit is an integral, of which distance and spread give only a bound."""
        return self.name == "error" and not self.shared

    def spread(self, xp: Any, variances: AnyArray, log: Any = None) -> AnyArray:
        """What a feature adds to each pair's spread, from what is left of its variance in each covariance."""
        if self.shared:
            return 0.0
        if len(variances) == 3:
            mean, first, second = variances[:1], variances[1:2], variances[2:]
        else:
            own = variances[self.of_pairs.stop :]
            mean, (first, second) = variances[self.of_pairs], (own[i] for i in np.triu_indices(len(own), 1))
        positive = (mean > 0) & (first > 0) & (second > 0)
        return (log or xp.log)(xp.where(positive, mean * mean, 1) / xp.where(positive, first * second, 1)) / 4

    def terms(self, xp: Any, distance: AnyArray, spread: AnyArray) -> AnyArray:
        """Each pair's part in a subset's *rating*, which is a cheap form of its merit, in the same order."""
        if self.name == "pairwise_error" and self.summed:
            return -least_pair_error(xp, distance, self.priors)
        separation = self._separation(distance, spread)
        return -xp.exp(-separation) if self.summed else separation

    def rating(self, xp: Any, distance: AnyArray, spread: AnyArray) -> AnyArray:
        terms = self.terms(xp, distance, spread)
        return terms.sum(0) if self.summed else terms.min(0)

    def blocks(self, numbers: int, least: int = 1) -> list[tuple[slice, "Criterion"]]:
        """Runs of pairs and their criteria, for work on so many `numbers` of each pair. A run has `least` or more.

        Pairs with covariances of their own stay together, since those outweigh the work's arrays.
        """
        count, step = self.priors.shape[-1], max(BLOCK_NUMBERS // max(numbers, 1), least, 1)
        if count <= step or not self.shared:
            return [(slice(None), self)]
        return [(span, Criterion(self.name, self.priors[:, span], self.n_classes, True)) for span in spans(count, step)]

    def joined(self, ratings: Iterable[np.ndarray]) -> np.ndarray:
        """The rating over all pairs, from those of the `blocks`."""
        return functools.reduce(np.add if self.summed else np.minimum, ratings)

    def merit_bound(self, rating: np.ndarray) -> np.ndarray:
        """The most merit that a subset of this rating can have. -inf stays, and NaN bounds nothing."""
        rating = np.where(np.isnan(rating), np.inf, rating)
        if self.summed:
            count = self.priors.shape[-1] if self.name == "jeffries_matusita" else 1
            with np.errstate(divide="ignore"):
                bound = -np.log(np.maximum(-rating, 0) / count)
        elif self.integrated:
            # Kailath's lower bound on p(e).
            log_overlap = np.minimum(np.log(4 * self.priors.prod()) - 2 * rating, 0)
            bound = np.log(2 + 2 * np.sqrt(-np.expm1(log_overlap - _SUM_ROUNDING))) - log_overlap
        else:
            return rating
        return np.where(rating == -np.inf, rating, bound * (1 + np.sign(bound) * _SUM_ROUNDING) + _SUM_ROUNDING)

    def merit(self, distance: AnyArray, spread: AnyArray) -> AnyArray:
        """The merit, unless the criterion is `integrated`."""
        xp = namespace(distance, self)
        if not self.summed:
            return self._separation(distance, spread).min(0)
        logsumexp = (scipy.special if xp is np else jax.scipy.special).logsumexp
        if self.name == "pairwise_error":
            blocks = self.blocks(1) if xp is np else [(slice(None), self)]
            errors = (log_linear_error(distance[span], own.priors[..., None]) for span, own in blocks)
            return -functools.reduce(xp.logaddexp, (logsumexp(own, axis=0) for own in errors))
        return math.log(len(distance)) - logsumexp(-self._separation(distance, spread), axis=0)

    def score(self, merit: AnyArray) -> AnyArray:
        """The criterion's value, as users see it."""
        xp = namespace(merit, self)
        if self.name == "snr":
            return xp.sqrt(merit) / 2
        if self.name in ERRORS:
            return xp.exp(-merit) if self.summed or self.integrated else self.linear_error(merit)
        distance = xp.maximum(merit, 0) / (8 if self.shared and not self.summed else 1)
        return distance if self.name == "bhattacharyya" else -2 * xp.expm1(-distance)

    def linear_error(self, distance: AnyArray) -> AnyArray:
        """p(e) of two classes that share a covariance."""
        return namespace(distance, self).exp(log_linear_error(distance, self.priors))

    def _separation(self, distance: AnyArray, spread: AnyArray) -> AnyArray:
        return distance if self.shared and not self.summed else distance * 0.125 + spread
