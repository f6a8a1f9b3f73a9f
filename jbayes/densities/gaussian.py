"""Normal classes with full covariances."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, lift, matmul, namespace, parameter, require
from jbayes.densities.evidence import Groups
from jbayes.densities.family import (
    Covariance,
    Family,
    Location,
    ParameterTable,
    by_feature,
    check_not_stacked,
    class_table,
)
from jbayes.densities.kernel import Kernel
from jbayes.densities.normal import kernels
from jbayes.densities.normal.conditionals import Conditionals, conditionals
from jbayes.densities.normal.em import measure_rows
from jbayes.densities.normal.factored import Factored
from jbayes.densities.normal.marginals import HALF_LOG_2PI, full_marginal, measure_row
from jbayes.densities.normal.sparse import reduce_normal
from jbayes.densities.reductions import Reduction
from jbayes.densities.registry import register
from jbayes.densities.sampling import draw_normal
from jbayes.pytree import Static, is_traced
from jbayes.support.linalg import cholesky_and_inverse, log_volume
from jbayes.support.reprs import brief

# Wide enough for a covariance that was computed in float32.
_SYMMETRY_TOLERANCE = 1e-5
# A feature that the others explain this well is their combination, up to rounding.
_LEAST_UNEXPLAINED_SHARE = 1e-14
# The linear form's terms grow as the squared distance between the means, and cancel between two classes
# that lie together far from a third. Past this rounding error the distances are computed instead.
_MOST_LINEAR_ROUNDING = {4: 1e-2, 8: 1e-11}
# NumPy whitens an incomplete row again for each class, where the kernel of a shared covariance does so once.
_MOST_WHITENED_CLASSES = 10


@brief
class Discriminants(NamedTuple):
    """The terms of the discriminant functions of normal classes.

        g_j(x) = x' quadratic[j] x + linear[j]' x + constant[j] = log p(x|j) + log P(j)

    A classifier's include the priors P(j). A density's leave them out.

    Attributes:
        quadratic: (C, d, d), minus half of each inverse covariance.
        linear: (C, d), each inverse covariance times its mean.
        constant: (C,).

    Examples:
        >>> import jbayes as jb
        >>> terms = jb.Gaussian([[4.0], [7.0]], [[1.0]]).discriminants()
        >>> terms.quadratic.ravel(), terms.linear.ravel()
        (array([-0.5, -0.5]), array([4., 7.]))
    """

    quadratic: Float[AnyArray, "C d d"]
    linear: Float[AnyArray, "C d"]
    constant: Float[AnyArray, " C"]


class Gaussian(Family):
    """Normal classes with full covariances: those of LDA and QDA.

        log p(x|j) = -((x - means[j])' inv(cov[j]) (x - means[j]) + log det(2 pi cov[j])) / 2

    Args:
        means: (C, d).
        cov: (d, d) if the classes share it, or (C, d, d). It must be symmetric and positive definite, by a test that
            does not depend on the features' units.

    Attributes:
        shared: whether `cov` is one matrix for all classes, which makes the boundaries linear.

    Raises:
        ValueError: when the shapes do not match, a number is not finite, or `cov` is not symmetric and positive
            definite.

    Examples:
        >>> import jbayes as jb
        >>> fish = jb.Gaussian(means=[[4.0], [7.0]], cov=[[1.0]])
        >>> fish
        Gaussian(2 classes, 1 feature, shared covariance)
        >>> jb.Classifier(fish).posterior([5.0]).round(3)
        array([0.818, 0.182])
    """

    name = "gaussian"
    means: Location
    cov: Covariance
    shared: Static[bool]

    def __init__(self, means: Any, cov: Any) -> None:
        means, cov = class_table(means, "means"), parameter(cov, "cov")
        n_classes, d = means.shape
        if cov.shape not in ((d, d), (n_classes, d, d)):
            raise ValueError(
                f"cov has shape {cov.shape}, but means of shape {means.shape} need {(d, d)} for a shared "
                f"covariance or {(n_classes, d, d)} for one per class"
            )
        self.means = means
        self.cov = cov if is_traced(cov) else _symmetric(cov)
        self.shared = cov.ndim == 2
        if not is_traced(cov):
            factors = _checked_factors(self.cov)
            self.derived("factors", lambda: factors)

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        squared, log_normaliser, _ = measure_row(x, self.means, self.cov, observed)
        return log_normaliser - squared / 2

    def log_prob_on_host(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "C n"] | None:
        means, whitening = np.asarray(self.means, np.float64), np.asarray(self.factors()[1])
        if np.isnan(x).any():
            if self.shared and self.n_classes > _MOST_WHITENED_CLASSES:
                return None
            cov = np.asarray(self.cov, np.float64).reshape(-1, *self.cov.shape[-2:])
            squared, log_normalisers = measure_rows(x, means, cov)
            return log_normalisers - squared / 2
        if self.shared:
            white = whitening @ (x - means[0]).T
            gaps = (white - mean[:, None] for mean in (means - means[0]) @ whitening.T)
        else:
            gaps = (own @ (x - mean).T for mean, own in zip(means, whitening, strict=True))
        return np.asarray(self._log_normalisers())[:, None] - np.array([(own * own).sum(0) for own in gaps]) / 2

    def as_gaussian(self) -> "Gaussian":
        return self

    to_gaussian = as_gaussian

    def roots(self) -> AnyArray:
        """Square roots of the covariances, in their most compact form.

        Returns:
            (G, d, d) Cholesky factors, or (G, d) deviations if the covariances are known to be diagonal. G is 1 for a
            shared covariance, and else C.
        """
        roots = self.factors()[0].reshape(-1, self.n_features, self.n_features)
        return roots if is_traced(roots) or np.tril(roots, -1).any() else np.diagonal(roots, 0, 1, 2)

    def factors(self) -> tuple[AnyArray, AnyArray]:
        """The Cholesky factor L of `cov` = L L', and the whitening matrix, its inverse.

        Returns:
            Both, lower triangular and in the shape of `cov`.
        """
        check_not_stacked(self.means, 2, "means")
        check_not_stacked(self.cov, 2 if self.shared else 3, "cov")
        return self.derived("factors", lambda: cholesky_and_inverse(lift(self.cov)[1]))

    def _log_normalisers(self) -> AnyArray:
        xp, _, whitening = lift(self.means, self.factors()[1])
        return xp.broadcast_to(log_volume(whitening) - self.n_features * HALF_LOG_2PI, (self.n_classes,))

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        if self.shared and relative and not missing:
            _, means, whitening = lift(self.means, self.factors()[1])
            linear = kernels.Linear(means, whitening, dtype)
            if self.traced or linear.floor * np.finfo(dtype).eps < _MOST_LINEAR_ROUNDING[dtype.itemsize]:
                return linear
        return distance_kernel(self, dtype, relative, missing)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> Conditionals:
        _, means, cov, whitening = lift(self.means, self.cov, self.factors()[1])
        return conditionals(distance_kernel(self, dtype, False, missing), means, cov, whitening, dtype, missing, groups)

    def reduction(self, dtype: np.dtype, relative: bool) -> Reduction | None:
        if not self.shared:
            return None
        precision = Factored.of(self.factors()[1].T[None])
        return reduce_normal(self.means, precision, self._log_normalisers(), dtype, relative)

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        return draw_normal(key, self.means, self.roots(), y)

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Gaussian":
        xp = namespace(self, indices)
        return Gaussian(xp.asarray(self.means)[:, indices], xp.asarray(self.cov)[..., indices[:, None], indices])

    def discriminants(self) -> Discriminants:
        """log p(x|j) as a quadratic function of x.

        Returns:
            Its `Discriminants`, without the priors.
        """
        xp, means, whitening = lift(self.means, self.factors()[1])
        whitening = xp.broadcast_to(whitening, (*means.shape, self.n_features))
        white_means = matmul(whitening, means[..., None])
        return Discriminants(
            quadratic=-0.5 * matmul(whitening.mT, whitening),
            linear=matmul(whitening.mT, white_means)[..., 0],
            constant=self._log_normalisers() - 0.5 * (white_means**2).sum((1, 2)),
        )

    def deviations(self) -> Float[AnyArray, "C d"]:
        """Each feature's standard deviation in each class.

        Returns:
            (C, d).
        """
        xp, means, cov = lift(self.means, self.cov)
        return xp.broadcast_to(xp.sqrt(xp.diagonal(cov, axis1=-2, axis2=-1)), means.shape)

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        yield "Gaussian: mean (standard deviation)", by_feature(names, self.means, self.deviations())

    def _details(self) -> tuple[str, ...]:
        return ("shared covariance" if self.shared else "a covariance per class",)


def distance_kernel(normal: Gaussian, dtype: np.dtype, relative: bool, missing: int) -> kernels.NormalKernel:
    """A kernel that measures distances, for the densities that are built on them. It is not yet cast."""
    _, means, cov, whitening = lift(normal.means, normal.cov, normal.factors()[1])
    constants = normal._log_normalisers()
    if missing:
        return full_marginal(means, cov, whitening, constants, dtype, missing)
    kind = kernels.Shared if normal.shared else kernels.Quadratic
    return kind(means, cov, whitening, constants - constants.max() if relative else constants, dtype)


def _symmetric(cov: np.ndarray) -> np.ndarray:
    if (cov == cov.mT).all() and (cov.diagonal(0, -2, -1) > 0).all():
        return cov
    diagonal = np.eye(cov.shape[-1], dtype=bool)
    require((cov > 0) | ~diagonal, cov, "cov", "a variance must be positive")
    deviations = np.sqrt(np.diagonal(cov, axis1=-2, axis2=-1))
    scale = deviations[..., None] * deviations[..., None, :]
    close = abs(cov - cov.mT) <= _SYMMETRY_TOLERANCE * scale
    require(close, cov, "cov", "it differs from its mirror entry, and a covariance must be symmetric")
    return parameter(cov / 2 + cov.mT / 2, "cov")


def _checked_factors(cov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors of `cov`, if it is positive definite. The test does not depend on the features' units."""
    deviations = np.sqrt(np.diagonal(cov, axis1=-2, axis2=-1))
    try:
        root, whitening = cholesky_and_inverse(cov)
        if ((whitening * deviations[..., None, :]) ** 2).sum(-2).max() * _LEAST_UNEXPLAINED_SHARE < 1:
            return root, whitening
    except np.linalg.LinAlgError:
        pass
    least = np.linalg.eigvalsh(cov / deviations[..., None] / deviations[..., None, :])[..., 0]
    which = f"[{least.argmin()}]" if least.ndim else ""
    raise ValueError(
        f"cov{which} is not positive definite: the least eigenvalue of its correlations is {least.min():.3g}. "
        "Correct it, or drop a feature that repeats or sums others"
    )


register(Gaussian)
