"""How far `shrinkage="auto"` moves a covariance, from the moments alone.

The pooled covariance moves toward its variances, and each class's covariance toward the pooled one. Either target
counts as k rows beside the m that were seen, so the amount is k / (k + m). k is estimated, and the amount then fades
to 0 as the rows become ample. Nothing here iterates or branches on the data, so it all traces.
"""

import numpy as np

from jbayes.arrays import AnyArray, divide, namespace

# In rows a feature: where shrinkage starts to fade, and the soonest and the latest that it is gone.
_FADE_START, _SOONEST_END, _LATEST_END = 2.0, 4.0, 10.0
# The ridges that are weighed, for a correlation matrix. Spectra need the smallest.
_LOG_RIDGES = np.linspace(-25, 3, 57)
# A classifier applies inverse covariances to noisy means, so it does best with a stronger prior than the one that
# best describes the rows. These factors were read from learning curves, which are flat around them.
_RIDGE_FACTOR = 10.0
_POOLING_FLOOR, _POOLING_FACTOR = 0.5, 0.1
_LEAST_EXCESS = 0.01


def ample_rows(d: AnyArray) -> AnyArray:
    """From so many rows on, a covariance of d features is not shrunk: 4 d up to 10 features, and 10 d from 25.

    What its noise costs in log-likelihood goes as d² / rows, so between those the rows grow as d².
    """
    return namespace(d).clip(2 * d * d / 5, _SOONEST_END * d, _LATEST_END * d)


def _step_down(rows: AnyArray, start: AnyArray, end: AnyArray) -> AnyArray:
    """A smooth step from 1 at `start` to exactly 0 at `end`."""
    left = namespace(rows, end).clip((end - rows) / (end - start), 0, 1)
    return left**2 * (3 - 2 * left)


def fade(rows: AnyArray, d: AnyArray) -> AnyArray:
    """The share of the estimated amount that is applied."""
    return _step_down(rows, _FADE_START * d, ample_rows(d))


def fade_together(rows: AnyArray, d: AnyArray) -> AnyArray:
    """`fade` for each class. The smallest sets the pace, since a class that alone is shrunk wins the others' rows.

    A class is shrunk for the sake of a smaller one only until it has ten rows a feature itself.
    """
    return namespace(rows, d).minimum(fade(rows.min(), d), _step_down(rows, _SOONEST_END * d, _LATEST_END * d))


def ridge_prior(eigenvalues: AnyArray, rows: AnyArray, d: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The strength k, in rows, and the scale t of a prior t I for a standardised covariance, by empirical Bayes.

    The prior is inverse-Wishart, with k + d - 1 degrees of freedom and the scale matrix k t I. For each ridge
    k t / m, the k at which the marginal likelihood of the scatter is stationary has a closed form. The ridges are
    averaged by that likelihood, tempered so that the average moves smoothly from one to the next.

    Args:
        eigenvalues: exactly 0 for the null directions and for any features that are not among the d. Concrete ones
            may leave those out.
        rows: m, the degrees of freedom.
    """
    xp = namespace(eigenvalues, rows, d)
    rank = (eigenvalues > 0).sum()
    # Repeated rows are no evidence that the directions which they all miss have no variance.
    rows = xp.maximum(xp.where(rank < d, xp.minimum(rows, rank), rows), 1)
    # The sum of log Gammas below telescopes, so that a whole number of rows may change places with d.
    terms, step = (rows, d) if xp is np and rows < d and not rows % 1 else (d, rows)
    eigenvalues, index = eigenvalues[:, None], xp.arange(terms if xp is np else len(eigenvalues))[:, None]

    def strength(ridge: AnyArray) -> AnyArray:
        spanned = xp.maximum((eigenvalues / (eigenvalues + ridge)).sum(0), 1e-6)
        return xp.maximum(rows * (d - spanned) / spanned - d + 1, 1)

    log_ridges = xp.asarray(_LOG_RIDGES, eigenvalues.dtype)
    ridges = xp.exp(log_ridges)
    k = strength(ridges)
    # Stirling's form of log Gamma(a + m / 2) - log Gamma(a), two terms that would cancel in float32.
    a, half = (k + index) / 2, step / 2
    gammas = xp.where(index < terms, (a - 0.5) * xp.log1p(half / a) + half * (xp.log(a + half) - log_ridges), 0)
    evidence = (gammas.sum(0) - (rows + k + d - 1) / 2 * xp.log1p(eigenvalues / ridges).sum(0)) / xp.sqrt(rows)
    odds = xp.exp(evidence - evidence.max())
    ridge = _RIDGE_FACTOR * xp.exp((odds * log_ridges).sum() / odds.sum())
    k = strength(ridge)[0]
    return k, xp.where(rank > 0, ridge * rows / k, 1)


def pooling_strength(white: AnyArray, rows: AnyArray, d: AnyArray) -> AnyArray:
    """The rows that the pooled covariance is worth to each class: more the less the classes differ.

    If the classes' covariances scatter about a common one as estimates from k rows do, then estimates of them from
    m rows scatter 1 + m / k times as much as sampling explains. What a noisy covariance costs grows with d.

    Args:
        white: (C, d, d), the classes' covariances, in coordinates where the pooled one is about I.
        rows: (C,), their degrees of freedom.
    """
    xp = namespace(white, rows, d)
    n_classes = xp.minimum(rows, 1).sum()
    common = divide((rows[:, None, None] * white).sum(0), rows.sum())
    seen = (rows * ((white - common) ** 2).sum((1, 2))).sum()
    excess = divide(seen, (n_classes - 1) * (xp.trace(common) ** 2 + (common**2).sum())) - 1
    return d * (_POOLING_FLOOR + _POOLING_FACTOR * divide(rows.sum(), n_classes) / xp.maximum(excess, _LEAST_EXCESS))
