"""The means and covariances of LDA and QDA, by EM if rows are incomplete."""

import dataclasses

import numpy as np

from jbayes.data.moments import Moments
from jbayes.data.summary import Summary
from jbayes.densities.fitter import fixed_amount
from jbayes.densities.normal.completion import completed_moments, with_hidden_variance
from jbayes.densities.normal.covariances import Estimated, estimate
from jbayes.densities.normal.expected_moments import ExpectedMoments
from jbayes.densities.normal.ledoit_wolf import ledoit_wolf
from jbayes.densities.normal.rank import CollapseWatch, too_few_rows
from jbayes.pytree import is_traced

LEDOIT_WOLF = "ledoit-wolf"
_CONVERGED = 1e-9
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
    e_step = ExpectedMoments(summary, marginals, start.means, pooled=kind == "lda")
    means, cov = start.means, np.diag(start.target)[None] if kind == "lda" else start.cov[:, :, None] * np.eye(d)
    for _ in range(_MOST_STEPS):
        filled = e_step(means, cov)
        new = estimate(filled, kind, 0, amount, pooling, ignore, weak, marginals)
        if new.unusable.any():
            break
        scale = np.sqrt(np.diagonal(new.cov, axis1=1, axis2=2))
        moves = abs(new.means - means) / scale, abs(new.cov - cov) / scale[:, None] / scale[..., None]
        collapsing = ~weak & watch(new.cov)
        means, cov, weak = new.means, new.cov, weak | collapsing
        if max(map(np.max, moves)) < _CONVERGED and not collapsing.any():
            break
    return estimate(filled, kind, ddof, amount, pooling, ignore, weak, marginals)


def _redundant_in(complete: Moments) -> np.ndarray:
    """The features that repeat or sum others in the complete rows, if there are enough of those to tell."""
    n_classes, d = complete.means.shape
    if (complete.counts / complete.row_weights).sum() <= 2 * d + n_classes:
        return np.full(d, False)
    return estimate(complete, "lda", 0, None, 0).ignored & ~estimate(complete, "naive", 0, None, 0).ignored
