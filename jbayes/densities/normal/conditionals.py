"""The normal law of each feature given the others.

With P the precision and g = P (x - mean), leaving the variables B out lowers the squared distance by
g[B]' inv(P[B, B]) g[B], and the log normaliser by (log det P[B, B] - |B| log 2 pi) / 2.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, matmul, module_of, namespace
from jbayes.densities.evidence import Evidence, EvidenceKernel, Groups, by_group, where_observed
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.normal.kernels import centred
from jbayes.densities.normal.marginals import HALF_LOG_2PI, missing_places
from jbayes.densities.normal.woodbury import Precision
from jbayes.pytree import Static
from jbayes.support.linalg import cholesky_and_inverse

# The sweep is unrolled, so its compile time grows with the number of missing features.
_MOST_SWEPT = 8


class Shares(NamedTuple):
    """Each feature's share of the squared distances and of the log normalisers. They are 0 if it is not observed."""

    squared: Float[Array, "C g T"]
    constants: Float[Array, "#C g #T"]


class Conditionals(EvidenceKernel):
    """`whole` is the kernel of the same normal classes."""

    whole: Kernel
    centre: AnyArray
    groups: Static[Groups]

    def by_variable(self, x: Float[Array, "T d"], observed: Observed) -> Shares:
        """For rows from which the centre has been subtracted. What it gives for unobserved cells must be finite."""
        raise NotImplementedError

    def shares(self, x: Float[Array, "T d"], observed: Observed) -> Shares:
        found = self.by_variable(
            x - self.centre if observed is None else jnp.where(observed, x - self.centre, 0), observed
        )
        return Shares(*(by_group(where_observed(each, observed), self.groups) for each in found))

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Evidence:
        squared, constants = self.shares(x, observed)
        return Evidence.of_given(constants - squared / 2, self.whole(x, observed))


def conditionals(
    whole: Kernel, means: AnyArray, cov: AnyArray, whitening: AnyArray, dtype: np.dtype, missing: int, groups: Groups
) -> Conditionals:
    """The cheapest kernel for rows that lack at most `missing` variables."""
    d, (centre, offsets) = means.shape[1], centred(means, dtype)
    if missing and (groups or missing > min(d // 2, _MOST_SWEPT)):
        return Refactored(whole, centre, groups, offsets, cov.reshape(-1, d, d))
    precision = matmul(whitening.mT, whitening).reshape(-1, d, d)
    if missing:
        return Swept(whole, centre, None, offsets[..., None], precision, missing)
    weights, constants = _standardising(precision, groups)
    deviations = cov.reshape(-1, d, d).diagonal(0, 1, 2) ** 0.5
    reach = matmul(abs(weights), (abs(offsets) + deviations)[..., None]).max()
    return Complete(whole, centre, groups, weights, matmul(weights, offsets[..., None]), constants[..., None], reach)


def _standardising(precision: Float[AnyArray, "G d d"], groups: Groups) -> tuple[AnyArray, AnyArray]:
    """The matrix that makes each feature's residuals standard normal, and each variable's log normaliser."""
    xp = module_of(precision)
    if groups is None:
        scales = precision.diagonal(0, 1, 2) ** -0.5
        return precision * scales[..., None], -xp.log(scales) - HALF_LOG_2PI
    whitening = cholesky_and_inverse(xp.where(np.equal.outer(groups, groups), precision, 0))[1]
    return matmul(whitening, precision), -xp.log(whitening.diagonal(0, 1, 2)) - HALF_LOG_2PI


class Complete(Conditionals):
    """For complete rows; and with `weights` (C, d, 1), which are independent features' scales, for any."""

    weights: AnyArray
    shifts: AnyArray
    constants: AnyArray
    # The size of the terms that an ordinary row's residuals are summed from.
    reach: AnyArray

    @staticmethod
    def of_independent(
        whole: Kernel, means: AnyArray, variances: AnyArray, dtype: np.dtype, groups: Groups
    ) -> "Complete":
        (centre, offsets), scales = centred(means, dtype), variances[..., None] ** -0.5
        shifts, constants = offsets[..., None] * scales, namespace(scales).log(scales) - HALF_LOG_2PI
        return Complete(whole, centre, groups, scales, shifts, constants, abs(shifts).max() + 1)

    def _standardised(self, x: Float[Array, "T d"]) -> Float[Array, "#C d T"]:
        if self.weights.shape[2] == 1:
            return self.weights * x.T
        return matmul(self.weights.reshape(-1, x.shape[1]), x.T).reshape(len(self.weights), *x.T.shape)

    def by_variable(self, x: Float[Array, "T d"], observed: Observed) -> Shares:
        return Shares((self._standardised(x) - self.shifts) ** 2, self.constants)

    def contrast(self, x: Float[Array, "T d"], observed: Observed, signs: Float[Array, "C T"]) -> Float[Array, "g T"]:
        if observed is not None:
            return super().contrast(x, observed, signs)
        standard, shifts = self._standardised(x - self.centre), self.shifts[..., 0].T
        if len(standard) == 1:
            # The classes share the square of the row.
            return by_group(standard[0] * matmul(shifts, signs) - matmul(shifts**2 / 2, signs), self.groups)
        terms = self.constants - (standard - self.shifts) ** 2 / 2
        return by_group((terms * signs[:, None]).sum(0), self.groups)

    def usual_rounding(self) -> float:
        return float(self.reach) * (1 + 2 * float(abs(self.shifts).max()))


class Swept(Conditionals):
    """For a few missing features, which are swept out of the precision one by one."""

    offsets: AnyArray
    precision: AnyArray
    missing: Static[int]

    def by_variable(self, x: Float[Array, "T d"], observed: Observed) -> Shares:
        assert observed is not None
        precision, d = self.precision, x.shape[1]

        def times(columns: Array) -> Array:
            return matmul(precision.reshape(-1, d), columns).reshape(len(precision), *columns.shape)

        holes = [np.arange(d)[:, None] == place for place in missing_places(~observed.T, self.missing)]
        columns = [times(hole.astype(x.dtype)) for hole in holes]
        pulls, diagonal = (
            times(x.T) - matmul(precision, self.offsets),
            (precision * np.eye(d, dtype=bool)).sum(2)[..., None],
        )
        for hole in holes:
            column, *columns = columns

            def at_hole(values: Array, hole: Array = hole) -> Array:
                return jnp.where(hole, values, 0).sum(1, keepdims=True)

            slopes = column / jnp.where(hole.any(0), at_hole(column), 1)
            pulls, diagonal = pulls - slopes * at_hole(pulls), diagonal - slopes * column
            columns = [other - slopes * at_hole(other) for other in columns]
        return _of_pulls(pulls, diagonal, observed)


def _of_pulls(pulls: Array, diagonal: Array, observed: Observed) -> Shares:
    """From g and the diagonal of P."""
    diagonal = diagonal if observed is None else jnp.where(observed.T, diagonal, 1)
    return Shares(pulls**2 / diagonal, jnp.log(diagonal) / 2 - HALF_LOG_2PI)


class Refactored(Conditionals):
    """For any number of missing features: a precision for each row, of the covariance that it sees."""

    offsets: AnyArray
    cov: AnyArray

    def by_variable(self, x: Float[Array, "T d"], observed: Observed) -> Shares:
        def of_row(row: Array, seen: Any) -> Shares:
            _, whitening = cholesky_and_inverse(jnp.where(seen[:, None] & seen, self.cov, np.eye(len(row), dtype=bool)))
            weights, constants = _standardising(matmul(whitening.mT, whitening), self.groups)
            deviations = jnp.where(seen, row - self.offsets, 0).reshape(len(weights), -1, len(row))
            return Shares(matmul(deviations, weights.mT).reshape(-1, len(row)) ** 2, constants)

        return jax.vmap(of_row, out_axes=-1)(x, observed)


class LowRank(Conditionals):
    """For a covariance that is diagonal plus low rank, in d r steps for a complete row."""

    offsets: AnyArray
    precision: Precision

    def by_variable(self, x: Float[Array, "T d"], observed: Observed) -> Shares:
        scales, (count, d) = self.precision.scales, x.shape
        offsets = self.offsets.reshape(len(scales), -1, d)

        def diagonal_of(own: Precision) -> Array:
            return (1 - (own.axes() ** 2).sum(2)) * scales[:, 0] ** 2

        def of_row(row: Array, seen: Any) -> tuple[Array, Array]:
            own = Precision.scaled(self.precision.loadings, seen.astype(row.dtype)[None, None])
            return (own.split((row - offsets) * scales)[1] * scales).reshape(-1, d), diagonal_of(own)

        if observed is not None:
            return _of_pulls(*jax.vmap(of_row, out_axes=-1)(x, observed), observed)
        of_rows, of_means = (self.precision.split(each)[1] * scales for each in (x[None], offsets))
        pulls = (of_rows.mT[:, None] - of_means[..., None]).reshape(-1, d, count)
        return _of_pulls(pulls, diagonal_of(self.precision)[..., None], None)
