"""A problem in the plane that holds all that its rule can see."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jbayes.arrays import AnyArray, matmul
from jbayes.evaluation.derivatives import no_second_derivative
from jbayes.evaluation.problem import NormalProblem, Normals
from jbayes.support.linalg import cholesky_and_inverse

# Means that leave a plane by fewer roundings than this lie in it.
_ROUNDINGS = 64
# Beyond this many deviations from a class no mass that float64 can hold is left.
REACH = 40


class Plane(NamedTuple):
    """The rule's and the truth's classes in two coordinates u. A shared covariance of the rule has become I.

    `nan_if_invalid` is 0, or NaN if the rule's means span more than a plane. `off_plane` is how far they are from it,
    which is 0 but has a derivative. Its product with a row adds to a class's log density. In each true class, the mean
    of the rows at u is `regressions` times (u, 1).
    """

    rule: Normals
    truth: Normals
    nan_if_invalid: Array | float = 0.0
    off_plane: Float[Array, "C d"] | None = None
    regressions: Float[Array, "J d 3"] | None = None


def contenders(means: Float[Array, "C d"], heights: Float[Array, " C"]) -> Bool[Array, " C"]:
    """The classes that have a prior, and lose to none with the same whitened mean. Ties go to the first."""
    order = jnp.arange(len(heights))
    beaten = (heights > heights[:, None]) | ((heights == heights[:, None]) & (order < order[:, None]))
    # The square of a smaller gap would lose digits to underflow.
    same = ((means - means[:, None]) ** 2).sum(2) < jnp.finfo(means.dtype).tiny / jnp.finfo(means.dtype).eps
    return (heights != -jnp.inf) & ~(beaten & same).any(1)


def _span(xp: Any, means: AnyArray, whitening: AnyArray) -> tuple[Float[AnyArray, "d 2"], Bool[AnyArray, ""]]:
    """Two orthonormal axes for the whitened means, and whether they hold them all."""
    axes: list[AnyArray] = []
    rest = matmul(means - means[0], whitening.T)
    sizes = matmul(abs(means) + abs(means[0]), abs(whitening).T)
    eps = xp.finfo(rest.dtype).eps
    # However large the means are, only a small share of a deviation may pass for rounding.
    noise = xp.minimum((_ROUNDINGS * eps) ** 2 * (sizes**2).sum(1).max(), eps ** (2 / 3))
    for _ in range(2):
        squares = (rest**2).sum(1)
        # Means on a line leave an axis free.
        free = xp.arange(rest.shape[1]) == (abs(axes[0]).argmin() if axes else 0)
        axis = xp.where(squares.max() > noise, rest[squares.argmax()], free)
        for earlier in axes:
            axis = axis - (axis * earlier).sum() * earlier
        axes.append(axis / xp.sqrt((axis**2).sum()))
        rest = rest - matmul(rest, axes[-1])[:, None] * axes[-1]
    return xp.stack(axes, 1), (rest**2).sum(1).max() <= noise


def spans_a_plane(rule: Normals) -> bool:
    """Whether concrete means with a shared covariance lie in a plane, but for rounding."""
    return len(rule.means) <= 3 or bool(_span(np, rule.means, cholesky_and_inverse(rule.cov)[1])[1])


def _widened(normals: Normals) -> Normals:
    """With a second feature that is noise."""
    cov = normals.cov * np.diag([1, 0]).astype(np.int8) + np.diag([0, 1]).astype(np.int8)
    return Normals(jnp.pad(normals.means, ((0, 0), (0, 1))), cov)


def plane_of(problem: NormalProblem) -> Plane:
    """For two features, or for a rule with a shared covariance."""
    rule, truth = problem.rule, problem.truth
    if rule.means.shape[1] == 1:
        rule, truth = _widened(rule), truth and _widened(truth)
    centre, identity = lax.stop_gradient(rule.means[0]), jnp.eye(2, dtype=rule.means.dtype)
    if rule.cov.ndim == 3:
        own, true = (each._replace(means=each.means - centre) for each in (rule, truth or rule))
        return Plane(own, true)
    whitening = cholesky_and_inverse(rule.cov)[1]
    white = matmul(rule.means - rule.means[0], whitening.T)
    if truth is not None:
        true_means = matmul(truth.means - rule.means[0], whitening.T)
        roots = matmul(whitening, cholesky_and_inverse(truth.cov)[0])
    if white.shape[1] == 2:
        own = Normals(white, identity)
        return Plane(own, own if truth is None else Normals(true_means, matmul(roots, roots.mT)))
    axes, flat = _span(jnp, *lax.stop_gradient((rule.means, whitening)))
    own = Normals(matmul(white, axes), identity)
    # What the plane leaves out is of the second order, but for `off_plane`.
    nan_if_invalid = jnp.where(flat | (len(white) <= 3), 0, jnp.nan) + no_second_derivative(white)
    if truth is None:
        return Plane(own, own, nan_if_invalid)
    seen = matmul(axes.T, roots)
    true = Normals(matmul(true_means, axes), matmul(seen, seen.mT))
    rest, inverse = white - matmul(own.means, axes.T), cholesky_and_inverse(true.cov)[1]
    slopes = matmul(matmul(roots, seen.mT), matmul(inverse.mT, inverse))
    constants = true_means[..., None] - matmul(slopes, true.means[..., None])
    regressions = jnp.concatenate([jnp.broadcast_to(slopes, (*true_means.shape, 2)), constants], 2)
    return Plane(own, true, nan_if_invalid, rest - lax.stop_gradient(rest), regressions)
