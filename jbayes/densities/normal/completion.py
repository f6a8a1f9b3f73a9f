"""The missing cells of rows that the features outnumber, at O(n² d) a step.

EM would add each row's conditional covariance to the scatter, which would then have full rank. So the holes are filled
with their conditional means until those agree with the covariance that they give, and only the conditional variances
are added. At that fixed point each column z of deviations has the least z' inv(K) z, where K is the (n, n) shrunk
Gram matrix of the rows. Solving that for a column's few holes takes a few steps, where EM's own would take hundreds.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jbayes.data.moments import KeptRows, Moments, is_wide, moments_of_rows
from jbayes.data.summary import Summary
from jbayes.densities.normal.covariances import Estimated, SampleSizes, pooled_amounts
from jbayes.densities.normal.spanned import Spanned
from jbayes.engine.workers import spans

_MOST_STEPS = 100
# As a share of the deviation that the other cells leave.
_CONVERGED = 0.02
# A ridge, as a share of the diagonal.
_STEADYING = 1e-9
_BLOCK_NUMBERS = 1 << 21


def completed_moments(
    summary: Summary, marginals: Moments, start: Estimated, amount: float | np.ndarray | None, weak: np.ndarray
) -> Moments | None:
    """The moments of all rows with their holes filled in, if the features outnumber them."""
    complete = summary.moments.rows
    if complete is None or not is_wide(len(complete.x) + summary.moments.n_incomplete, complete.x.shape[1]):
        return None
    x, weights, codes = map(np.concatenate, zip(complete, summary.incomplete_rows(), strict=True))
    if not Spanned.applies(marginals, len(x)):
        return None
    holes, varies, scales = np.isnan(x), marginals.squares > 0, np.sqrt(start.target)
    constant = ~varies & ((marginals.feature_counts > 0) | ~varies.any(0) | (np.bincount(codes) == 1)[:, None])
    unknown, rows = holes & ~constant[codes], SampleSizes.of(marginals, varies.any(0))
    z = start.means[codes]
    np.subtract(x, z, out=z)
    z /= scales
    z[holes] = 0

    def amounts(standard: np.ndarray) -> tuple[float, float]:
        return pooled_amounts(standard, rows, weak.all())[:2] if amount is None else (float(np.mean(amount)),) * 2

    if amount is None or np.any(amount):
        fill_holes(KeptRows(z, weights, codes), unknown, amounts)
    at, features = np.divmod(np.flatnonzero(holes), x.shape[1])
    x[at, features] = start.means[codes[at], features] + z[at, features] * scales[features]
    filled = moments_of_rows(KeptRows(x, weights, codes), marginals.classes, summary.moments.pooled)
    return filled.with_constants(constant).replace(resolution=marginals.resolution)


def with_hidden_variance(found: Estimated, marginals: Moments) -> Estimated:
    """Each hole varies about its conditional mean by the diagonal part of the covariance, which so adds to itself."""
    if not isinstance(found.cov, Spanned):
        return found
    lacking = 1 - marginals.feature_counts.sum(0) / marginals.counts.sum()
    kept = (1 - found.shrinkage.max()) * lacking * marginals.squares.any(0)
    return found._replace(cov=dataclasses.replace(found.cov, added=found.cov.added / (1 - kept)))


def fill_holes(deviations: KeptRows, unknown: np.ndarray, amounts: Callable[[np.ndarray], tuple[float, float]]) -> None:
    """Overwrite the `unknown` cells of standardised deviations from the class means. They start as 0.

    `amounts` gives the a and r in (1 - a) cov + r I, from a matrix that has the eigenvalues of cov.
    """
    z, weights, codes = deviations
    same = (codes == codes[:, None]) * weights
    # Filling moves the class means too.
    centring = np.sqrt(weights / weights.sum())[:, None] * (np.eye(len(z)) - same / same.sum(1, keepdims=True))
    columns, rows = np.divmod(np.flatnonzero(unknown.T), len(z))
    sizes = np.bincount(columns)[columns]
    # The holes of the columns that have equally many, as indices among all holes.
    groups = [np.flatnonzero(sizes == size).reshape(-1, size) for size in np.unique(sizes)]
    blocks = [own[span] for own in groups for span in spans(len(own), _BLOCK_NUMBERS // own.shape[1] ** 2 + 1)]
    for _ in range(_MOST_STEPS if blocks else 0):
        gram = centring @ (z @ z.T) @ centring.T
        amount, ridge = amounts(gram)
        precision = centring.T @ np.linalg.solve((1 - amount) * gram + ridge * np.eye(len(z)), centring)
        # The rows of a class that never measured a feature could all move together, and should not.
        steady = precision * (1 + _STEADYING * np.eye(len(z)))
        pulls, steps = (precision @ z)[rows, columns], np.empty(len(rows))
        for own in blocks:
            steps[own] = np.linalg.solve(steady[rows[own, None], rows[own][:, None]], pulls[own, None])[..., 0]
        z[rows, columns] -= steps
        if np.mean(steps**2) < _CONVERGED**2 * min(ridge, 1):
            return
