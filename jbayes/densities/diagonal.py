"""Normal classes with independent features: Gaussian naive Bayes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, cast, lift, namespace, parameter, require, traced_dtype
from jbayes.densities import normal_kernels
from jbayes.densities.base import Kernel, check_not_stacked, log_prob_by_kernel
from jbayes.densities.gaussian import Discriminants, Gaussian, class_means, describe
from jbayes.pytree import Pytree, is_traced


class DiagonalGaussian(Pytree):
    """Normal densities with independent features; `means` and `variances` are both (C, d)."""

    leaf_names = ("means", "variances")
    means: AnyArray
    variances: AnyArray

    def __init__(self, means: Any, variances: Any) -> None:
        means, variances = class_means(means), parameter(variances, "variances")
        if variances.shape != means.shape:
            raise ValueError(f"variances has shape {variances.shape}, but must have that of means, {means.shape}")
        if not is_traced(variances):
            require(variances > 0, variances, "variances", "a variance must be positive")
        self._set(means=means, variances=variances)

    @property
    def n_classes(self) -> int:
        return self.means.shape[-2]

    @property
    def n_features(self) -> int:
        return self.means.shape[-1]

    def _parameters(self) -> tuple[Any, ...]:
        check_not_stacked(self.means, 2, "means")
        check_not_stacked(self.variances, 2, "variances")
        return lift(self.means, self.variances)

    def log_prob(self, x: Float[AnyArray, "... d"]) -> Float[Array, "... C"]:
        return log_prob_by_kernel(self, x)

    def kernel(self, dtype: np.dtype, relative: bool) -> Kernel:
        def derive() -> Kernel:
            xp, means, variances = self._parameters()
            constants = -0.5 * (xp.log(variances) + math.log(2 * math.pi)).sum(1)
            constants = constants - constants.max() if relative else constants
            return cast(normal_kernels.Diagonal(means, variances, constants, dtype), dtype)

        return self.derived((dtype, relative), derive)

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        _, means, variances = self._parameters()
        noise = jax.random.normal(key, (len(y), self.n_features), traced_dtype(means))
        return jnp.asarray(means)[y] + noise * jnp.asarray(variances**0.5)[y]

    def marginal(self, indices: Int[AnyArray, " k"]) -> "DiagonalGaussian":
        xp = namespace(self, indices)
        return DiagonalGaussian(xp.asarray(self.means)[:, indices], xp.asarray(self.variances)[:, indices])

    def to_gaussian(self) -> Gaussian:
        """The same densities, with their covariances written out."""
        xp, means, variances = self._parameters()
        return Gaussian(means, variances[..., None] * xp.eye(self.n_features, dtype=variances.dtype))

    def discriminants(self) -> Discriminants:
        """The terms of log p(x|j)."""
        return self.to_gaussian().discriminants()

    def __repr__(self) -> str:
        return describe(self)
