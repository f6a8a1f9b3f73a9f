"""Tile kernels for normal densities whose covariance is diagonal plus low rank, by Woodbury's identity.

In units of the diagonal part's deviations the covariance is I + W W', and its inverse is I - W inv(I + W'W) W'.
The leading axis G of an array is 1 if the classes share a covariance, and else C.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, matmul, safe_log
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.normal.factored import Factored
from jbayes.densities.normal.kernels import Measured, NormalKernel, centred
from jbayes.densities.normal.marginals import HALF_LOG_2PI
from jbayes.pytree import Static
from jbayes.support.linalg import cholesky_and_inverse, log_volume, map_matrices


class Precision(NamedTuple):
    """The factorisation that solves with such covariances.

    `whitening` is the inverse of the Cholesky factor of I + W'W, for W the `loadings`.
    """

    scales: Float[AnyArray, "G 1 d"]
    loadings: Float[AnyArray, "G d r"]
    whitening: Float[AnyArray, "G r r"]

    @staticmethod
    def of(factors: Float[AnyArray, "G d r"], variances: Float[AnyArray, "G d"]) -> "Precision":
        return Precision.scaled(factors, variances[:, None] ** -0.5)

    @staticmethod
    def scaled(factors: AnyArray, scales: AnyArray) -> "Precision":
        loadings = factors * scales.mT
        gram = matmul(loadings.mT, loadings) + np.eye(factors.shape[-1], dtype=factors.dtype)
        return Precision(scales, loadings, cholesky_and_inverse(gram)[1])

    def split(self, deviations: Float[AnyArray, "#G n d"]) -> tuple[AnyArray, AnyArray]:
        """The likeliest factor scores, and the scaled deviations that they leave, which `scales` makes inv(cov) x."""
        scaled = deviations * self.scales
        scores = matmul(matmul(matmul(scaled, self.loadings), self.whitening.mT), self.whitening)
        return scores, scaled - matmul(scores, self.loadings.mT)

    def axes(self) -> Float[AnyArray, "G d r"]:
        """The Q for which the scaled precision is I - Q Q'."""
        return matmul(self.loadings, self.whitening.mT)

    def factored(self) -> Factored:
        return Factored.of(self.axes() * self.scales.mT, self.scales[:, 0] ** 2, sign=-1)

    def log_normalisers(self) -> Float[AnyArray, " G"]:
        """-log det(2 pi cov) / 2."""
        return log_volume(self.whitening) + (safe_log(self.scales) - HALF_LOG_2PI).sum((1, 2))


def _squared(parts: tuple[AnyArray, AnyArray]) -> AnyArray:
    """The squared distance from `split`. Unlike Woodbury's difference, this sum does not cancel."""
    return sum((part**2).sum(-1) for part in parts)


def log_densities(x: Float[np.ndarray, "n d"], means: np.ndarray, precision: Precision) -> Float[np.ndarray, "C n"]:
    """In NumPy, for rows with NaN. Without the features h, the scaled precision is I - Q inv(I - Q[h]' Q[h]) Q'."""
    absent, found = np.isnan(x), []
    groups = means.reshape(len(precision.scales), -1, x.shape[1]), precision.scales[:, 0], precision.axes()
    for own_means, scales, axes, constant in zip(*groups, precision.log_normalisers(), strict=True):
        offsets, z = (own_means - own_means[0]) * scales, x - own_means[0]
        z *= scales
        z[absent] = 0
        along = (z @ axes)[:, None] - offsets @ axes
        squared = np.einsum("ij,ij->i", z, z)[:, None] - 2 * (z @ offsets.T) + (offsets**2).sum(1)
        for row in np.flatnonzero(absent.any(1)):
            holes = np.flatnonzero(absent[row])
            lost, gaps = axes[holes], offsets[:, holes]
            root = np.linalg.cholesky(np.eye(axes.shape[1]) - lost.T @ lost)
            along[row] = np.linalg.solve(root, (along[row] + gaps @ lost).T).T
            squared[row] += 2 * (log_volume(root) + (np.log(scales[holes]) - HALF_LOG_2PI).sum()) - (gaps**2).sum(1)
        found.append(constant - (squared - (along**2).sum(2)).T / 2)
    return np.concatenate(found)


class Linear(Kernel):
    """A shared covariance, without the quadratic term that the classes share."""

    centre: AnyArray
    weights: AnyArray
    constants: AnyArray

    def __init__(self, means: AnyArray, precision: Precision, dtype: np.dtype) -> None:
        self.centre, offsets = centred(means, dtype)
        parts = precision.split(offsets[None])
        self.weights, self.constants = (parts[1] * precision.scales)[0], -_squared(parts).T / 2

    @property
    def width(self) -> int:
        return sum(self.weights.shape)

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        return matmul(x - self.centre, self.weights.T).T + self.constants


class _Expanded(NormalKernel):
    """(x - m)' P (x - m) as x' P x - 2 x' P m + m' P m, with both measured from the centre."""

    centre: AnyArray
    constants: AnyArray
    # The residuals that `split` leaves of the means, and their squared distances: (G, C / G, ...).
    residuals: AnyArray
    lengths: AnyArray

    def __init__(self, means: AnyArray, precision: Precision, dtype: np.dtype) -> None:
        self.centre, offsets = centred(means, dtype)
        parts = precision.split(offsets.reshape(len(precision.scales), -1, means.shape[1]))
        self.residuals, self.lengths = parts[1], _squared(parts)
        self.constants = precision.log_normalisers()[:, None]

    @property
    def width(self) -> int:
        return 3 * len(self.residuals) * len(self.centre) + self.lengths.size

    def _distances(self, scaled: Float[Array, "G T d"], own: Float[Array, "G T"]) -> Float[Array, "C T"]:
        squared = own[..., None] - 2 * matmul(scaled, self.residuals.mT) + self.lengths[:, None]
        return squared.mT.reshape(-1, own.shape[1])


class Complete(_Expanded):
    """For complete rows."""

    precision: Precision

    def __init__(self, means: AnyArray, precision: Precision, dtype: np.dtype) -> None:
        super().__init__(means, precision, dtype)
        self.precision = precision

    def measure(self, x: Float[Array, "T d"], observed: Observed = None) -> Measured:
        x = (x - self.centre)[None]
        squared = self._distances(x * self.precision.scales, _squared(self.precision.split(x)))
        return Measured(jnp.maximum(squared, 0), self.constants, len(self.centre))


class FewHoles(_Expanded):
    """For host rows that lack at most `missing` features. It has no derivatives.

    The holes are first filled with the centre. With P the precision and g = P (x - mean) at the holes, their likeliest
    values would lower the squared distance by g' inv(P[holes, holes]) g, and that block corrects the determinant.
    """

    scales: AnyArray
    axes: AnyArray
    missing: Static[int]

    def __init__(self, means: AnyArray, precision: Precision, dtype: np.dtype, missing: int) -> None:
        super().__init__(means, precision, dtype)
        self.scales, self.axes, self.missing = precision.scales, precision.axes(), missing

    @property
    def width(self) -> int:
        # Few rows have the same number of holes, so a tile need only be long enough to repay reading the axes.
        return super().width + self.axes.size // 4

    def measure(self, x: Float[Array, "T d"], observed: Observed = None) -> Measured:
        assert observed is not None
        scaled = jnp.where(observed, x - self.centre, 0) * self.scales
        along = matmul(scaled, self.axes)
        lacking, holes = jax.lax.top_k((~observed).astype(np.float32), self.missing)

        def of_row(row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            of_groups = jax.vmap(_hole_terms, (0, 0, 0, 0, None, None))
            terms = functools.partial(of_groups, self.scales, self.axes, self.residuals, *row)
            # The rows that fill a tile have no holes.
            return jax.lax.cond(row[2][0], terms, lambda: (0 * self.lengths, 0 * self.constants[:, 0]))

        gains, corrections = jax.lax.map(of_row, (along.swapaxes(0, 1), holes, lacking > 0))
        squared = self._distances(scaled, (scaled**2).sum(2) - (along**2).sum(2)) - gains.reshape(len(x), -1).T
        count = x.shape[1] - lacking.sum(1, dtype=x.dtype)
        return Measured(jnp.maximum(squared, 0), self.constants + corrections.T, count)


def _hole_terms(
    scales: Array, axes: Array, residuals: Array, along: Array, holes: Array, real: Array
) -> tuple[Array, Array]:
    """What a row's holes take off its squared distances, and add to its log normaliser, for one covariance."""
    axes = jnp.where(real[:, None], axes[holes], 0)
    pulls = matmul(axes, along) + jnp.where(real, residuals[:, holes], 0)
    # The block is I - axes axes'. With more holes than factors, I - axes' axes is the smaller way to invert it.
    few = len(holes) <= axes.shape[1]
    gram = matmul(axes, axes.T) if few else matmul(axes.T, axes)
    block = np.eye(len(gram), dtype=gram.dtype) - gram
    gains, root_volume = map_matrices(_solved, jnp.concatenate([block, pulls if few else matmul(pulls, axes)]))
    volume = jnp.where(real, jnp.log(scales[0, holes]) - HALF_LOG_2PI, 0).sum()
    return gains if few else gains + (pulls**2).sum(1), -root_volume - volume


def _solved(stacked: Array) -> tuple[Array, Array]:
    """For a matrix A with some rows g below it: each g' inv(A) g, and half of log det A."""
    root = jnp.linalg.cholesky(stacked[: stacked.shape[1]])
    return (solve_triangular(root, stacked[len(root) :].T, lower=True) ** 2).sum(0), log_volume(root)


class Masked(NormalKernel):
    """For any number of missing features: a `Precision` for each row, of the features that it has."""

    centre: AnyArray
    offsets: AnyArray
    precision: Precision

    def __init__(self, means: AnyArray, precision: Precision, dtype: np.dtype) -> None:
        self.centre, offsets = centred(means, dtype)
        self.offsets, self.precision = offsets.reshape(len(precision.scales), -1, means.shape[1]), precision

    @property
    def width(self) -> int:
        return 2 * (self.precision.loadings.size + self.offsets.size)

    def measure(self, x: Float[Array, "T d"], observed: Observed = None) -> Measured:
        def of_row(row: Array, seen: AnyArray) -> tuple[Array, Array, Array]:
            own = Precision.scaled(self.precision.loadings, seen.astype(row.dtype)[None, None])
            squared = _squared(own.split(jnp.where(seen, row - self.offsets, 0) * self.precision.scales))
            terms = jnp.where(seen, jnp.log(self.precision.scales) - HALF_LOG_2PI, 0)
            return squared.ravel(), log_volume(own.whitening) + terms.sum((1, 2)), seen.sum(dtype=row.dtype)

        return Measured(*jax.vmap(of_row, out_axes=-1)(x - self.centre, observed))
