"""From moments to normal densities whose covariances are usable.

A healthy covariance is left as the textbook has it. Every test and repair here is free of the features' units
and offsets, and works on concrete and traced moments alike.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.arrays import AnyArray, lift, matmul, namespace
from jbayes.densities.diagonal import DiagonalGaussian
from jbayes.densities.gaussian import Gaussian
from jbayes.fitting.moments import Moments

# A tiny ridge would leave a singular class certain of what a few rows happened to show.
AUTO_SHRINKAGE = 0.1
# A feature that is constant within each class gets this share of its classes' least gap as its deviation.
_SEPARATING_DEVIATION = 1e-3


class Estimated(NamedTuple):
    """Means and covariances, with the repairs that they needed."""

    means: AnyArray
    # (C, d) variances for naive Bayes, (1, d, d) for LDA, (C, d, d) for QDA.
    cov: AnyArray
    # For each covariance: how far it was shrunk, and whether it is still singular.
    shrinkage: AnyArray
    singular: AnyArray
    # For each feature: whether it was given the same law in every class.
    ignored: AnyArray


def estimate(moments: Moments, kind: str, ddof: float, shrinkage: float | str, pooling: float) -> Estimated:
    """`kind` is "lda", "qda" or "naive"."""
    xp, counts, means, scatter = lift(moments.counts, moments.means, moments.scatter)
    if kind == "naive" and not moments.diagonal:
        scatter = _diagonal(scatter)
    freedom = xp.maximum(counts - ddof, 0)
    pooled = _divide(scatter.sum(0), freedom.sum())
    if kind == "lda":
        cov = pooled[None]
    else:
        own = _divide(scatter, freedom.reshape(-1, *[1] * pooled.ndim))
        cov = (1 - pooling) * own + pooling * pooled if pooling else own
    within = pooled if kind == "naive" else _diagonal(pooled)
    centre, offsets = _grand_mean(counts, means)
    total = within + matmul(counts, offsets**2) / counts.sum()

    ignored = total == 0
    if shrinkage == 0:
        ignored = xp.zeros_like(ignored)
    elif kind != "naive":
        ignored |= _redundant(pooled, counts, offsets, ignored)
    common = xp.where(total > 0, total, xp.where(centre != 0, centre**2, 1))
    means = xp.where(ignored, centre, means)
    target = xp.where(ignored, common, xp.where(within > 0, within, _separating_variances(means, within)))

    if kind == "naive":
        cov = xp.where(ignored, common, cov)
        singular = cov <= 0
    else:
        cov = xp.where(ignored | ignored[:, None], xp.diag(common), cov)
        singular, target = _is_singular(cov)[:, None, None], xp.diag(target)
    amount = xp.where(singular, AUTO_SHRINKAGE, 0.0) if shrinkage == "auto" else xp.full(singular.shape, shrinkage)
    amount = amount.astype(cov.dtype)
    cov = (1 - amount) * cov + amount * target
    flat = (len(cov), -1)
    return Estimated(means, cov, amount.reshape(flat).max(1), (singular & (amount == 0)).reshape(flat).any(1), ignored)


def to_density(estimated: Estimated, kind: str) -> Gaussian | DiagonalGaussian:
    if kind == "naive":
        return DiagonalGaussian(estimated.means, estimated.cov)
    return Gaussian(estimated.means, estimated.cov[0] if kind == "lda" else estimated.cov)


def _diagonal(matrices: AnyArray) -> AnyArray:
    return namespace(matrices).diagonal(matrices, axis1=-2, axis2=-1)


def _divide(values: AnyArray, by: AnyArray) -> AnyArray:
    xp = namespace(values, by)
    return xp.where(by > 0, values / xp.where(by > 0, by, 1), 0)


def _grand_mean(counts: AnyArray, means: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The mean of all rows, and the class means less it: exactly 0 for a constant feature."""
    steps = means - means[0]
    shift = matmul(counts, steps) / counts.sum()
    return means[0] + shift, steps - shift


def _separating_variances(means: AnyArray, within: AnyArray) -> AnyArray:
    xp = namespace(means)
    gaps = xp.diff(xp.sort(means, axis=0), axis=0)
    least = xp.where(gaps > 0, gaps, xp.inf).min(0, initial=xp.inf)
    return (_SEPARATING_DEVIATION * xp.where((within == 0) & (least < xp.inf), least, 1)) ** 2


def _correlations(cov: AnyArray) -> AnyArray:
    """Correlations, to be tested and so not differentiated. A feature with no variance has a row of zeros."""
    xp = namespace(cov)
    cov = cov if xp is np else jax.lax.stop_gradient(cov)
    scales = _divide(1, xp.sqrt(_diagonal(cov)))
    return cov * scales[..., None] * scales[..., None, :]


def _negligible(eigenvalues: AnyArray) -> Any:
    """The eigenvalue of a correlation matrix below which it counts as 0."""
    noise = 10 * np.finfo(eigenvalues.dtype).eps * eigenvalues[..., -1]
    return namespace(eigenvalues).maximum(noise, 1e-12)


def _is_singular(cov: AnyArray) -> AnyArray:
    eigenvalues = namespace(cov).linalg.eigvalsh(_correlations(cov))
    return eigenvalues[..., 0] < _negligible(eigenvalues)


def _redundant(pooled: AnyArray, counts: AnyArray, offsets: AnyArray, constant: AnyArray) -> AnyArray:
    """The features that are linear combinations of earlier ones, over all rows."""
    xp = namespace(pooled, counts, offsets)
    stand_in = xp.diag(constant.astype(pooled.dtype))
    # With too few rows every feature is a combination of others, by accident.
    suspect = _is_singular((pooled + stand_in)[None])[0] & (counts.sum() > (~constant).sum())
    if xp is np and not suspect:
        return constant
    total = pooled + matmul(offsets.T * counts, offsets) / counts.sum()
    eigenvalues, vectors = xp.linalg.eigh(_correlations(total + stand_in))
    negligible = _negligible(eigenvalues)

    def unexplained_deviations(floor: AnyArray) -> AnyArray:
        roots = xp.sqrt(xp.where(eigenvalues < negligible, floor, eigenvalues))
        return abs(_diagonal(xp.linalg.qr((vectors * roots).T, mode="r")))

    # What earlier features leave unexplained of a redundant one is only the floor put under the eigenvalues.
    return suspect & (unexplained_deviations(negligible * 1e-2) > 3 * unexplained_deviations(negligible * 1e-4))
