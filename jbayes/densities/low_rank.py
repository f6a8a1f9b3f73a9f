"""Normal classes of very many features, whose covariances are diagonal plus low rank."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, lift, matmul, namespace, parameter, require, traced_dtype
from jbayes.densities.evidence import EvidenceKernel, Groups
from jbayes.densities.family import (
    Family,
    Location,
    ParameterTable,
    Positive,
    by_feature,
    check_not_stacked,
    class_table,
)
from jbayes.densities.gaussian import Discriminants, Gaussian
from jbayes.densities.kernel import Kernel
from jbayes.densities.normal import woodbury
from jbayes.densities.normal.conditionals import LowRank
from jbayes.densities.normal.factored import Factored
from jbayes.densities.normal.kernels import centred
from jbayes.densities.normal.sparse import reduce_normal
from jbayes.densities.reductions import Reduction
from jbayes.densities.registry import register
from jbayes.densities.sampling import standard_normals
from jbayes.pytree import Static, is_traced
from jbayes.support import limits

# Callers of `as_gaussian` work on the (d, d) covariance.
_MOST_WRITTEN_OUT = 2000


class LowRankGaussian(Family):
    """Normal classes of very many features, whose covariances are diagonal plus low rank.

        p(x|j) = N(x; means[j], factors[j] factors[j]' + diag(variances[j]))

    For the rank r, memory and time grow as d r, where a `Gaussian`'s grow as d². Fits give it when features outnumber
    rows.

    Args:
        means: (C, d).
        factors: (d, r) if the classes share a covariance, or (C, d, r).
        variances: (d,) or (C, d), to match `factors`; all positive.

    Attributes:
        shared: whether the classes share a covariance.

    Raises:
        ValueError: when the shapes do not match, a number is not finite, or a variance is not positive.

    Examples:
        >>> import jbayes as jb
        >>> jb.LowRankGaussian([[0, 0], [1, 1]], factors=[[1], [2]], variances=[1, 1]).cov
        array([[2., 2.],
               [2., 5.]])
    """

    name = "low_rank_gaussian"
    means: Location
    factors: AnyArray
    variances: Positive
    shared: Static[bool]

    def __init__(self, means: Any, factors: Any, variances: Any) -> None:
        self.means = class_table(means, "means")
        self.factors, self.variances = parameter(factors, "factors"), parameter(variances, "variances")
        d, self.shared = self.n_features, self.factors.ndim == 2
        shape = (d,) if self.shared else self.means.shape
        if self.factors.shape[:-1] != shape or not self.factors.size or self.variances.shape != shape:
            raise ValueError(
                f"factors and variances have shapes {self.factors.shape} and {self.variances.shape}, but means of "
                f"shape {self.means.shape} need ({d}, rank) and ({d},), or one of each for every class"
            )
        if not is_traced(self.variances):
            require(self.variances > 0, self.variances, "variances", "a variance must be positive")

    @property
    def cov(self) -> Float[AnyArray, "... d d"]:
        """The covariance, (d, d) or (C, d, d), formed each time that it is read."""
        limits.MODEL_BYTES.check(8 * self.variances.size * self.n_features, "the covariances would take")
        cov = Factored.covariances(self).written_out()
        return cov[0] if self.shared else cov

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        kernel = self.kernel(x.dtype, False, 0 if observed is True else self.n_features)
        return kernel(x[None], jnp.broadcast_to(observed, x.shape)[None])[:, 0]

    def log_prob_on_host(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "C n"] | None:
        # The kernels are quicker for complete rows, and keep more digits for those that lack most features.
        if not 0 < np.isnan(x).sum(1).max(initial=0) <= self.n_features / 2:
            return None
        return woodbury.log_densities(x, np.asarray(self.means, np.float64), self.precision())

    def as_gaussian(self) -> Gaussian | None:
        small = self.n_features <= _MOST_WRITTEN_OUT
        return self.derived("gaussian", lambda: Gaussian(self.means, self.cov)) if small else None

    def as_low_rank(self) -> "LowRankGaussian":
        return self

    def precision(self) -> woodbury.Precision:
        # For the package's own use: it solves with each covariance, or with the shared one.
        check_not_stacked(self.means, 2, "means")
        check_not_stacked(self.factors, 2 if self.shared else 3, "factors")
        _, factors, variances = lift(self.factors, self.variances, self.means)[:3]
        d, rank = factors.shape[-2:]
        return self.derived(
            "precision", lambda: woodbury.Precision.of(factors.reshape(-1, d, rank), variances.reshape(-1, d))
        )

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        means, precision = lift(self.means, self.factors)[1], self.precision()
        if 2 * missing > self.n_features:
            return woodbury.Masked(means, precision, dtype)
        if missing:
            # Room for more holes costs less than compiling for each number of them.
            room = min(4 ** max(math.ceil(math.log(missing, 4)), 2), self.n_features)
            return self.derived((room, dtype), lambda: woodbury.FewHoles(means, precision, dtype, room))
        return (woodbury.Linear if self.shared and relative else woodbury.Complete)(means, precision, dtype)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        if groups is not None:
            return None
        centre, offsets = centred(lift(self.means, self.factors)[1], dtype)
        return LowRank(self.kernel(dtype, False, missing), centre, None, offsets, self.precision())

    def reduction(self, dtype: np.dtype, relative: bool) -> Reduction | None:
        if not self.shared:
            return None
        precision = self.precision()
        return reduce_normal(self.means, precision.factored(), precision.log_normalisers(), dtype, relative)

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        d, rank = self.factors.shape[-2:]
        noise = standard_normals(key, len(y), d + rank, traced_dtype(self.means))
        scores, deviations = noise[:, d:], jnp.sqrt(self.variances)
        if self.shared:
            return jnp.asarray(self.means)[y] + noise[:, :d] * deviations + matmul(scores, self.factors.T)
        scores = jax.nn.one_hot(y, self.n_classes, dtype=scores.dtype)[..., None] * scores[:, None]
        common = jnp.einsum("ncr,cdr->nd", scores, self.factors, precision=jax.lax.Precision.HIGHEST)
        return jnp.asarray(self.means)[y] + noise[:, :d] * deviations[y] + common

    def marginal(self, indices: Int[AnyArray, " k"]) -> "LowRankGaussian":
        means, factors, variances = map(namespace(self, indices).asarray, (self.means, self.factors, self.variances))
        return LowRankGaussian(means[:, indices], factors[..., indices, :], variances[..., indices])

    def discriminants(self) -> Discriminants:
        """log p(x|j) as a quadratic function of x.

        Returns:
            Its `Discriminants`, without the priors. The quadratic term takes d² numbers.

        Raises:
            ValueError: when that term would pass the limit on the size of a model.
        """
        limits.MODEL_BYTES.check(8 * self.variances.size * self.n_features, "the quadratic terms would take")
        (xp, means), precision, d = lift(self.means, self.factors)[:2], self.precision(), self.n_features
        scores, rest = precision.split(means[None] if self.shared else means[:, None])
        quadratic = precision.factored().written_out()
        quadratic *= -0.5
        squared = ((scores**2).sum(-1) + (rest**2).sum(-1)).ravel()
        return Discriminants(
            quadratic=xp.broadcast_to(quadratic, (self.n_classes, d, d)),
            linear=(rest * precision.scales).reshape(means.shape),
            constant=precision.log_normalisers() - squared / 2,
        )

    def deviations(self) -> Float[AnyArray, "C d"]:
        """Each feature's standard deviation in each class.

        Returns:
            (C, d).
        """
        return namespace(self).broadcast_to(((self.factors**2).sum(-1) + self.variances) ** 0.5, self.means.shape)

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        yield "LowRankGaussian: mean (standard deviation)", by_feature(names, self.means, self.deviations())

    def _details(self) -> tuple[str, ...]:
        return (f"rank {self.factors.shape[-1]}{' for each class' * (not self.shared)}",)


register(LowRankGaussian)
