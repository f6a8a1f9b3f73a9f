"""The means and covariances of LDA and QDA, by EM if rows are incomplete."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jbayes.data.moments import Moments
from jbayes.data.summary import Summary
from jbayes.densities.fitter import fixed_amount
from jbayes.densities.normal.anderson import fixed_point
from jbayes.densities.normal.completion import completed_moments, with_hidden_variance
from jbayes.densities.normal.covariances import Estimated, estimate
from jbayes.densities.normal.expected_moments import ExpectedMoments
from jbayes.densities.normal.ledoit_wolf import ledoit_wolf
from jbayes.densities.normal.rank import COLLAPSING, CollapseWatch, clearly_regular, too_few_rows
from jbayes.pytree import is_traced

LEDOIT_WOLF = "ledoit-wolf"
# A step's greatest move in standard units: from which EM is accelerated, and at which it stops.
_CLOSE, _CONVERGED = 0.1, 1e-9
_MOST_STEPS = 1100


def estimate_normal(summary: Summary, kind: str, ddof: float, shrinkage: float | str, pooling: float) -> Estimated:
    """`kind` is "lda" or "qda"."""
    marginals = summary.marginals
    if is_traced(shrinkage, pooling) and not summary.moments.traced:
        if summary.holds != "none" and summary.moments.n_incomplete:
            raise ValueError(
                f"{summary.moments.n_incomplete:,} row(s) lack a feature, and EM over them cannot take a traced "
                "shrinkage or pooling: fit jb.moments(x, y), which leaves them out"
            )
        # The factors of a `Spanned` covariance are found in NumPy.
        summary = dataclasses.replace(summary, moments=summary.moments.written_out())
    complete = summary.moments
    amount = ledoit_wolf(summary, kind, pooling) if shrinkage == LEDOIT_WOLF else fixed_amount(shrinkage)
    if summary.holds == "none" or not complete.n_incomplete:
        return estimate(complete, kind, ddof, amount, pooling)

    n_classes, d = complete.means.shape
    marginals = marginals.without_rounding() if amount is None or np.any(amount) else marginals
    start = estimate(marginals, "naive", 0, None, 0)
    counts = np.stack([complete.counts, marginals.counts]) / marginals.row_weights
    n_complete, n_rows = counts.sum(1, keepdims=True) - n_classes + 1 if kind == "lda" else counts
    weak = too_few_rows(n_complete, n_rows, d) & (pooling == 0)
    if completed := completed_moments(summary, marginals, start, amount, weak):
        found = estimate(completed, kind, ddof, amount, pooling, start.ignored, weak, marginals)
        return with_hidden_variance(found, marginals)

    ignore, watch = start.ignored | _redundant_in(complete), CollapseWatch()
    e_step, filled = ExpectedMoments(summary, marginals, start.means, pooled=kind == "lda"), complete

    def em_step(means: np.ndarray, cov: np.ndarray) -> Estimated:
        nonlocal filled
        return estimate(filled := e_step(means, cov), kind, 0, amount, pooling, ignore, weak, marginals)

    means, cov = start.means, np.diag(start.target)[None] if kind == "lda" else start.cov[:, :, None] * np.eye(d)
    may_accelerate = True
    for _ in range(_MOST_STEPS):
        if (new := em_step(means, cov)).unusable.any():
            break
        scale = np.sqrt(np.diagonal(new.cov, axis1=1, axis2=2))
        moves = abs(new.means - means) / scale, abs(new.cov - cov) / scale[:, None] / scale[..., None]
        collapsing, move = ~weak & watch(new.cov), max(map(np.max, moves))
        means, cov, weak = new.means, new.cov, weak | collapsing
        if move < _CONVERGED and not collapsing.any():
            break
        if may_accelerate and move < _CLOSE:
            if _converges_accelerated(em_step, means, cov):
                break
            may_accelerate = False
    return estimate(filled, kind, ddof, amount, pooling, ignore, weak, marginals)


def _converges_accelerated(
    em_step: Callable[[np.ndarray, np.ndarray], Estimated], means: np.ndarray, cov: np.ndarray
) -> bool:
    """It gives up near a singular covariance, where only plain steps tell a maximum from a slow collapse."""
    scale = np.sqrt(cov.diagonal(0, 1, 2))
    units = scale[:, None] * scale[..., None]

    def step(point: np.ndarray) -> np.ndarray | None:
        own = point[means.size :].reshape(cov.shape) * units
        if not clearly_regular(own, COLLAPSING):
            return None
        new = em_step(means + point[: means.size].reshape(means.shape) * scale, own)
        return None if new.unusable.any() else np.append((new.means - means) / scale, new.cov / units)

    return fixed_point(step, np.append(0 * means, cov / units), _CONVERGED)


def _redundant_in(complete: Moments) -> np.ndarray:
    """The features that repeat or sum others in the complete rows, if there are enough of those to tell."""
    n_classes, d = complete.means.shape
    if (complete.counts / complete.row_weights).sum() <= 2 * d + n_classes:
        return np.full(d, False)
    return estimate(complete, "lda", 0, None, 0).ignored & ~estimate(complete, "naive", 0, None, 0).ignored
