"""The Bayes error of two normal classes, and measures of how far apart they are.

Every function is pure JAX, for `jit`, `vmap` and `grad`. It takes `means` (2, d), `cov`, either (d, d) and
shared or (2, d, d), and `priors` (2,), which need not sum to 1.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, matmul, namespace, safe_log
from jbayes.evaluation.exact import quadratic_forms
from jbayes.evaluation.exact.logspace import log_sum, normal_tails, safe_sqrt
from jbayes.evaluation.exact.quadratic_forms import QuadraticForm
from jbayes.evaluation.exact.roots import as_roots
from jbayes.support.linalg import as_eigensystem, cholesky_and_inverse, log_volume, map_matrices

Means = Float[Array, "2 d"]
Covariances = Float[Array, "... d d"]
Priors = Float[Array, " 2"]


def squared_distance(means: Means, whitening: Array) -> Array:
    return (matmul(whitening, means[1] - means[0]) ** 2).sum()


def ratio_form(means: Means, roots: Float[Array, "2 d d"], whitening: Float[Array, "2 d d"]) -> QuadraticForm:
    """log p(x|1) - log p(x|0) when x is of class 0, from the covariances' Cholesky factors and their inverses."""
    d = means.shape[1]
    excess, gap, ratio = (matmul(whitening[1], each) for each in (roots[0] - roots[1], means[1] - means[0], roots[0]))
    identity = jnp.eye(d, dtype=gap.dtype)
    # Nearly equal covariances keep their digits in the difference, and very unequal ones in the singular values.
    close = abs(lax.stop_gradient(excess)).max() < 1e-3 / d
    matrix = jnp.where(close, excess + excess.T + matmul(excess, excess.T), matmul(ratio, ratio.T) - identity)
    scale = lax.stop_gradient(2 * d * abs(matrix).max())
    basis, values, _ = map_matrices(jnp.linalg.svd, jnp.where(close, matrix + scale * identity, ratio))
    slopes = jnp.where(close, values - scale, (values - 1) * (values + 1))
    near_one = jnp.log1p(jnp.where(close, jnp.diagonal(excess), 0)).sum()
    drift = jnp.where(close, near_one, log_volume(ratio))
    return QuadraticForm(matrix, gap, drift, jnp.ones_like(drift), *as_eigensystem(matrix, slopes, basis))


def log_bayes_error(means: Means, cov: Covariances, priors: Priors) -> Array:
    """The logarithm of the integral of min(priors[0] p(x|0), priors[1] p(x|1))."""
    certain = (priors == 0).any()
    priors, (roots, whitening) = jnp.where(certain, 1, priors), cholesky_and_inverse(cov)
    if cov.ndim == 2:
        return jnp.where(certain, -jnp.inf, log_linear_error(squared_distance(means, whitening), priors))
    form = ratio_form(means, roots, whitening).plus(jnp.log(priors[1]) - jnp.log(priors[0]))
    return jnp.where(certain, -jnp.inf, jnp.log(priors[0]) + quadratic_forms.log_capped_mean(form))


def log_linear_error(squared: AnyArray, priors: Float[AnyArray, "2 ..."]) -> AnyArray:
    """log(P(0) Q(cuts[0]) + P(1) Q(cuts[1])) for a shared covariance, at these squared distances. NumPy gives NumPy."""
    xp = namespace(squared, priors)
    log_priors, cuts = xp.log(priors), xp.stack(threshold_distances(xp, xp.where(squared == 0, 1, squared), priors))
    if xp is np:
        total = np.logaddexp(*(log_priors + scipy.special.log_ndtr(-cuts)))
    else:
        total = log_sum(log_priors + normal_tails(cuts)[1], 0)
    return xp.where(squared == 0, log_priors.min(0), total)


def threshold_distances(xp: Any, squared: AnyArray, priors: Any) -> tuple[AnyArray, AnyArray]:
    """The deviations from each class's mean to the Bayes threshold, for a shared covariance."""
    distance = xp.sqrt(squared)
    shift = (xp.log(priors[0]) - xp.log(priors[1])) / distance
    return distance / 2 + shift, distance / 2 - shift


def chernoff_exponent(means: Means, cov: Covariances, s: Array | float) -> Array:
    """Minus the logarithm of the integral of p(x|0)^(1 - s) p(x|1)^s."""
    if cov.ndim == 2:
        return s * (1 - s) / 2 * squared_distance(means, cholesky_and_inverse(cov)[1])
    roots, whitening = cholesky_and_inverse(jnp.stack([cov[0], cov[1], s * cov[0] + (1 - s) * cov[1]]))
    volumes = log_volume(roots)
    spread = s * (volumes[2] - volumes[0]) + (1 - s) * (volumes[2] - volumes[1])
    return jnp.maximum(s * (1 - s) / 2 * squared_distance(means, whitening[2]) + spread, 0)


def chernoff_s(means: Means, cov: Covariances, priors: Priors) -> Array:
    """The s that minimises the integral of (priors[0] p(x|0))^(1 - s) (priors[1] p(x|1))^s, for positive priors."""
    found, eps = _least_s(means, cov, priors), jnp.finfo(means.dtype).eps
    # The minimum's second derivatives need those of s.
    slope = jax.grad(lambda s: chernoff_exponent(means, cov, s) - s * (jnp.log(priors[1]) - jnp.log(priors[0])))
    return jnp.where((found > eps) & (found < 1 - eps), as_roots(slope, found), found)


def _least_s(means: Means, cov: Covariances, priors: Priors) -> Array:
    means, cov, log_priors = lax.stop_gradient((means, cov, safe_log(priors)))
    (roots, whitening), odds = cholesky_and_inverse(cov), jnp.nan_to_num(log_priors[1] - log_priors[0])
    if cov.ndim == 2:
        return jnp.clip(0.5 - jnp.nan_to_num(odds / squared_distance(means, whitening)), 0, 1)
    spectrum = ratio_form(means, roots, whitening).plus(odds).spectrum()
    return quadratic_forms.saddle(spectrum, poles=0, most=1.0, tolerance=0.0)[0].s


def mahalanobis(means: Means, cov: Covariances, priors: Priors) -> Array:
    """The distance between the means. Unequal covariances are pooled by the priors."""
    if cov.ndim == 3:
        weights = jnp.where(priors.sum() == 0, 1, priors)
        cov = (weights[0] * cov[0] + weights[1] * cov[1]) / weights.sum()
    return safe_sqrt(squared_distance(means, cholesky_and_inverse(cov)[1]))


def snr(means: Means, cov: Covariances, priors: Priors) -> Array:
    return mahalanobis(means, cov, priors) / 2


def bhattacharyya(means: Means, cov: Covariances, priors: Priors) -> Array:
    return chernoff_exponent(means, cov, 0.5)


def chernoff(means: Means, cov: Covariances, priors: Priors) -> Array:
    """The Chernoff information: the largest exponent, whatever the priors."""
    return chernoff_exponent(means, cov, chernoff_s(means, cov, jnp.ones_like(priors)))


def jeffries_matusita(means: Means, cov: Covariances, priors: Priors) -> Array:
    """2 (1 - exp(-Bhattacharyya distance)), from 0 to 2."""
    return -2 * jnp.expm1(-bhattacharyya(means, cov, priors))


def kullback_leibler(means: Means, cov: Covariances, priors: Priors) -> Array:
    """The mean of log p(x|0) - log p(x|1) in class 0."""
    roots, whitening = cholesky_and_inverse(cov)
    if cov.ndim == 2:
        return squared_distance(means, whitening) / 2
    excess = matmul(whitening[1], roots[0] - roots[1])
    spread = (excess**2).sum() / 2 + jnp.trace(excess) - (log_volume(roots[0]) - log_volume(roots[1]))
    return squared_distance(means, whitening[1]) / 2 + jnp.maximum(spread, 0)


def divergence(means: Means, cov: Covariances, priors: Priors) -> Array:
    """The sum of the Kullback-Leibler divergences in both directions."""
    swapped = cov if cov.ndim == 2 else cov[::-1]
    return kullback_leibler(means, cov, priors) + kullback_leibler(means[::-1], swapped, priors)


def transformed_divergence(means: Means, cov: Covariances, priors: Priors) -> Array:
    """2 (1 - exp(-divergence / 8)), from 0 to 2."""
    return -2 * jnp.expm1(-divergence(means, cov, priors) / 8)


# All grow as the classes part.
SEPARABILITIES: dict[str, Callable[[Means, Covariances, Priors], Array]] = {
    measure.__name__: measure
    for measure in (
        snr,
        mahalanobis,
        bhattacharyya,
        chernoff,
        jeffries_matusita,
        kullback_leibler,
        divergence,
        transformed_divergence,
    )
}
