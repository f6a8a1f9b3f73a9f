"""Normal classes with independent features: Gaussian naive Bayes."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, lift, namespace, parameter, require
from jbayes.densities.evidence import EvidenceKernel, Groups
from jbayes.densities.family import (
    Family,
    Location,
    ParameterTable,
    Positive,
    by_feature,
    check_not_stacked,
    class_table,
    sum_observed,
)
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.kernel import Kernel
from jbayes.densities.normal import kernels
from jbayes.densities.normal.conditionals import Complete
from jbayes.densities.normal.factored import Factored
from jbayes.densities.normal.marginals import HALF_LOG_2PI, DiagonalMarginal
from jbayes.densities.normal.sparse import reduce_normal
from jbayes.densities.reductions import Reduction
from jbayes.densities.registry import register
from jbayes.densities.sampling import draw_normal
from jbayes.pytree import is_traced


class DiagonalGaussian(Family):
    """Normal classes with independent features: Gaussian naive Bayes.

        log p(x|j) = -sum_i ((x_i - means[j, i])² / variances[j, i] + log(2 pi variances[j, i])) / 2

    Args:
        means: (C, d).
        variances: (C, d), all positive.

    Raises:
        ValueError: when the shapes differ, a number is not finite, or a variance is not positive.

    Examples:
        >>> import jbayes as jb
        >>> spreads = jb.DiagonalGaussian(means=[[0, 0], [0, 0]], variances=[[1, 1], [4, 4]])
        >>> jb.Classifier(spreads).posterior([0.0, 0.0]).round(3)
        array([0.8, 0.2])
    """

    name = "diagonal_gaussian"
    means: Location
    variances: Positive

    def __init__(self, means: Any, variances: Any) -> None:
        means, variances = class_table(means, "means"), parameter(variances, "variances")
        if variances.shape != means.shape:
            raise ValueError(f"variances has shape {variances.shape}, but must have that of means, {means.shape}")
        if not is_traced(variances):
            require(variances > 0, variances, "variances", "a variance must be positive")
        self.means, self.variances = means, variances

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        return -sum_observed((x - self.means) ** 2 / self.variances + jnp.log(2 * np.pi * self.variances), observed) / 2

    def log_prob_on_host(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "C n"]:
        (means, variances), holes = map(np.asarray, self._parameters()[1:]), np.isnan(x.T)
        gaps, z = means - means[0], x.T - means[0][:, None]
        z[holes], apart = 0, gaps**2 / variances
        if apart.max() < 1e6:
            # The terms of the expanded square are too small to cancel badly.
            squared = (1 / variances) @ (z * z) - (2 * gaps / variances) @ z
        else:
            apart, pairs = 0, zip(means, variances, strict=True)
            squared = np.array([np.where(holes.T, 0, x - mean) ** 2 @ (1 / own) for mean, own in pairs])
        constants = np.log(2 * np.pi * variances) + apart
        return (squared + (constants @ ~holes if holes.any() else constants.sum(1, keepdims=True))) / -2

    def as_gaussian(self) -> "DiagonalGaussian":
        return self

    def _parameters(self) -> tuple[Any, ...]:
        check_not_stacked(self.means, 2, "means")
        check_not_stacked(self.variances, 2, "variances")
        return lift(self.means, self.variances)

    def _log_normalisers(self) -> AnyArray:
        xp, _, variances = self._parameters()
        return -(0.5 * xp.log(variances) + HALF_LOG_2PI).sum(1)

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        _, means, variances = self._parameters()
        if missing:
            return DiagonalMarginal(means, variances, dtype)
        constants = self._log_normalisers()
        return kernels.Diagonal(means, variances, constants - constants.max() if relative else constants, dtype)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        _, means, variances = self._parameters()
        return Complete.of_independent(self.kernel(dtype, False, missing), means, variances, dtype, groups)

    def reduction(self, dtype: np.dtype, relative: bool) -> Reduction | None:
        precision = Factored.diagonal(1 / self._parameters()[2])
        return reduce_normal(self.means, precision, self._log_normalisers(), dtype, relative)

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        return draw_normal(key, self.means, self.deviations(), y)

    def marginal(self, indices: Int[AnyArray, " k"]) -> "DiagonalGaussian":
        xp = namespace(self, indices)
        return DiagonalGaussian(xp.asarray(self.means)[:, indices], xp.asarray(self.variances)[:, indices])

    def to_gaussian(self) -> Gaussian:
        """The same densities, with their covariances written out.

        Returns:
            A `Gaussian` whose `cov` is (C, d, d).
        """
        xp, means, variances = self._parameters()
        return Gaussian(means, variances[..., None] * xp.eye(self.n_features, dtype=variances.dtype))

    def deviations(self) -> Float[AnyArray, "C d"]:
        """Each feature's standard deviation in each class.

        Returns:
            (C, d).
        """
        return self._parameters()[2] ** 0.5

    roots = deviations

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        yield "DiagonalGaussian: mean (standard deviation)", by_feature(names, self.means, self.deviations())


register(DiagonalGaussian)
