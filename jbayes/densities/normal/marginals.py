"""Tile kernels for normal log-densities when some features of a row were not measured."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jbayes.arrays import AnyArray, matmul, namespace
from jbayes.densities.kernel import Observed
from jbayes.densities.normal.kernels import Measured, NormalKernel, centred
from jbayes.engine.primitives import lower_product
from jbayes.pytree import Static
from jbayes.support.linalg import cholesky_and_inverse, log_volume

HALF_LOG_2PI = math.log(2 * math.pi) / 2
# The projection is unrolled, so its compile time grows with the number of missing features.
_MOST_PROJECTED = 32
# Up to this many features, a product picks a matrix's columns sooner than a gather.
_MOST_MULTIPLIED = 48


def measure_row(x: Float[Array, " d"], means: AnyArray, cov: AnyArray, observed: Any) -> tuple[Array, Array, Array]:
    """Over the observed features: each class's squared Mahalanobis distance and log normaliser, and their number."""
    x = jnp.asarray(x)
    observed, d = jnp.broadcast_to(observed, x.shape), x.shape[-1]
    # A missing feature is given unit variance, no covariance and no deviation, and so adds nothing.
    _, whitening = cholesky_and_inverse(jnp.where(observed[:, None] & observed, cov, np.eye(d, dtype=bool)))
    deviations = jnp.where(observed, x - means, 0).reshape(*cov.shape[:-2], -1, d)
    squared, count = (matmul(deviations, whitening.mT) ** 2).sum(-1).ravel(), observed.sum(dtype=whitening.dtype)
    return squared, log_volume(whitening) - count * HALF_LOG_2PI, count


def missing_places(absent: Bool[Array, "d T"], count: int) -> list[Array]:
    """The index of each row's first missing feature, of its second and so on; and d when there are no more."""
    features, found = np.arange(len(absent), dtype=np.int32)[:, None], [jnp.int32(-1)]
    for _ in range(count):
        found.append(jnp.where(absent & (features > found[-1]), features, len(absent)).min(0))
    return found[1:]


def full_marginal(
    means: AnyArray, cov: AnyArray, whitening: AnyArray, constants: AnyArray, dtype: np.dtype, missing: int
) -> NormalKernel:
    """The cheaper kernel for rows that lack at most `missing` features."""
    d = means.shape[1]
    if missing <= min(d // 2, _MOST_PROJECTED):
        return FewHoles(means, whitening.reshape(-1, d, d), constants, dtype, missing)
    return Refactored(*centred(means, dtype), cov.reshape(-1, d, d))


class FewHoles(NormalKernel):
    """For a few missing features.

    The marginal distance is the least distance over all values that they could take, so it is what remains of
    the whitened row after their columns of the whitening matrix are projected out. Those columns' volume
    corrects the determinant.
    """

    centre: AnyArray
    constants: AnyArray
    # (d, #C, d) and (d, C, 1). With the whitened feature first, neighbouring rows have as many zeros.
    whitening: AnyArray
    shifts: AnyArray
    missing: Static[int]

    def __init__(
        self, means: AnyArray, whitening: AnyArray, constants: AnyArray, dtype: np.dtype, missing: int
    ) -> None:
        self.centre, offsets = centred(means, dtype)
        self.constants, self.missing = constants, missing
        self.whitening, self.shifts = whitening.swapaxes(0, 1), matmul(whitening, offsets[..., None]).swapaxes(0, 1)

    @property
    def width(self) -> int:
        return self.shifts.size + self.missing * math.prod(self.whitening.shape[:2])

    def measure(self, x: Float[Array, "T d"], observed: Observed = None) -> Measured:
        assert observed is not None
        absent = ~observed.T
        residual = self._whitened(jnp.where(absent, 0, (x - self.centre).T)) - self.shifts
        directions, lengths = self._directions(absent, x.dtype), []
        for _ in range(self.missing):
            direction, directions = directions[:, :, 0], directions[:, :, 1:]
            length = (direction**2).sum(0)
            lengths.append(length := jnp.where(length > 0, length, 1))
            residual -= direction * ((direction * residual).sum(0) / length)
            directions -= direction[:, :, None] * ((direction[:, :, None] * directions).sum(0) / length[:, None])
        n_absent = absent.sum(0, dtype=x.dtype)
        constants = self.constants[:, None] + n_absent * HALF_LOG_2PI - 0.5 * jnp.log(jnp.stack(lengths)).sum(0)
        return Measured((residual**2).sum(0), constants, x.shape[1] - n_absent)

    def _whitened(self, columns: Float[Array, "d *rest"]) -> Float[Array, "d #C *rest"]:
        d, count, _ = self.whitening.shape
        white = lower_product(self.whitening.reshape(-1, d), columns.reshape(d, -1), np.arange(d).repeat(count) + 1)
        return white.reshape(d, count, *columns.shape[1:])

    def _directions(self, absent: Bool[Array, "d T"], dtype: np.dtype) -> Float[Array, "d #C missing T"]:
        """The whitening matrix's column for each of a row's missing features, and then zeros."""
        d = len(absent)
        features, places = np.arange(d, dtype=np.int32)[:, None], jnp.stack(missing_places(absent, self.missing))
        if d <= _MOST_MULTIPLIED:
            return self._whitened((features[..., None] == places).astype(dtype))
        return jnp.where(places < d, jnp.take(self.whitening, places, 2, mode="clip"), 0)


class Refactored(NormalKernel):
    """For any number of missing features: a Cholesky factor for each row, of the covariance that it sees."""

    centre: AnyArray
    offsets: AnyArray
    cov: AnyArray

    @property
    def width(self) -> int:
        return 2 * self.cov.size + self.offsets.size

    def measure(self, x: Float[Array, "T d"], observed: Observed = None) -> Measured:
        of_rows = jax.vmap(measure_row, (0, None, None, 0), -1)
        return Measured(*of_rows(x - self.centre, self.offsets, self.cov, observed))


class DiagonalMarginal(NormalKernel):
    """Independent features: a missing one's term is left out."""

    centre: AnyArray
    offsets: AnyArray
    scales: AnyArray
    log_scales: AnyArray

    def __init__(self, means: AnyArray, variances: AnyArray, dtype: np.dtype) -> None:
        centre, offsets = centred(means, dtype)
        log_scales = -0.5 * namespace(variances).log(variances) - HALF_LOG_2PI
        self.centre, self.offsets, self.scales = centre, offsets[..., None], variances[..., None] ** -0.5
        self.log_scales = log_scales

    @property
    def width(self) -> int:
        return 3 * sum(self.log_scales.shape)

    def measure(self, x: Float[Array, "T d"], observed: Observed = None) -> Measured:
        assert observed is not None
        seen = observed.T.astype(x.dtype)
        white = jnp.where(observed.T, (x - self.centre).T - self.offsets, 0) * self.scales
        return Measured((white**2).sum(1), matmul(self.log_scales, seen), seen.sum(0))
