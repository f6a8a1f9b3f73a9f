"""Ledoit and Wolf's amount of shrinkage: the covariance's sampling noise, over its distance from the target."""

import numpy as np

from jbayes.arrays import AnyArray, divide, matmul, namespace
from jbayes.data.summary import Summary
from jbayes.densities.normal.covariances import SINGULAR_SHRINKAGE, estimate
from jbayes.densities.normal.spanned import Spanned


def ledoit_wolf(summary: Summary, kind: str, pooling: AnyArray) -> AnyArray:
    """The amount for each covariance, in units of the pooled deviations, from the complete rows.

    Traced moments must have kept their `rows`.
    """
    xp = namespace(complete := summary.moments)
    if xp is np and not complete.counts.all():
        raise ValueError("Ledoit-Wolf shrinkage needs complete rows of every class: give shrinkage as a number")
    plain = estimate(complete, kind, 0, SINGULAR_SHRINKAGE, pooling)
    wide = isinstance(plain.target, Spanned)
    scale = xp.where(plain.ignored, 0, (plain.target.added[0] if wide else plain.target.diagonal()) ** -0.5)
    counts, rows = complete.counts, complete.counts / complete.row_weights
    fourth, traces = _fourth_powers(summary, scale), matmul(complete.squares, scale**2)
    if kind == "lda":
        traces, counts, rows, fourth = (each.sum(0, keepdims=True) for each in (traces, counts, rows, fourth))
    # The sum of the squares of each standardised covariance. The rows' Gram matrix has the same.
    if wide and complete.rows:
        members = (complete.rows.codes == np.arange(len(counts))[:, None]) | (kind == "lda")
        norms = (members @ plain.target.gram(scale) ** 2 * members).sum(1) / counts**2
    else:
        scatter = complete.pooled_scatter[None] if kind == "lda" else complete.scatter
        norms = ((scatter * scale * scale[:, None]) ** 2).sum((1, 2)) / counts**2
    distance, noise = norms - 2 * traces / counts + (~plain.ignored).sum(), (fourth / counts - norms) / rows
    amount, xp = xp.clip(divide(noise, distance), 0, 1), namespace(noise, plain.singular)
    # Two rows give an estimate of 0 for a covariance that is singular.
    return xp.maximum(amount, xp.where(plain.singular, SINGULAR_SHRINKAGE, np.finfo(float).tiny))


def _fourth_powers(summary: Summary, scale: AnyArray) -> AnyArray:
    """For each class, the weighted sum of the fourth powers of its rows' scaled distances from its mean."""
    means = summary.moments.means

    def powers(x: AnyArray, centres: AnyArray) -> AnyArray:
        return (((x - centres) * scale) ** 2).sum(1) ** 2

    if not summary.moments.traced:
        pairs = zip(summary.class_rows(), means, strict=True)
        return np.array([np.nansum(weights * powers(x, mean)) for (x, weights), mean in pairs])
    assert summary.moments.rows is not None
    x, weights, codes = summary.moments.rows
    return ((codes == np.arange(len(means))[:, None]) * weights * powers(x, means[codes])).sum(1)
