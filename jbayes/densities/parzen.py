"""Parzen windows: a normal bump on every training row."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, lift, matmul, namespace, parameter, probabilities, require, safe_log
from jbayes.data.moments import Moments
from jbayes.densities.diagonal import DiagonalGaussian
from jbayes.densities.discrete import gather
from jbayes.densities.family import Family, Positive, check_not_stacked, sum_observed
from jbayes.densities.fitter import DDOF, Fitted, option
from jbayes.densities.general_mixture import Mixture
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.normal.covariances import Estimated
from jbayes.densities.normal.kernels import centred
from jbayes.densities.normal.marginals import HALF_LOG_2PI
from jbayes.densities.registry import register
from jbayes.densities.row_fitter import RowFitter
from jbayes.engine.workers import spans
from jbayes.pytree import is_traced

_BLOCK_POINTS = 64
_MOST_DONORS = 256


class KernelDensity(Family):
    """Parzen windows: a normal kernel on every point.

        p(x|j) = sum_n weights[j][n] N(x; points[j][n], diag(bandwidth[j]²))

    Every point is summed, so the cost of a row grows with their number.

    Args:
        points: for each class, its (n, d) rows. Classes may have different numbers of them.
        bandwidth: the kernels' standard deviation: one positive number, (d,) or (C, d).
        weights: for each class, its points' shares; equal by default.

    Raises:
        ValueError: when the shapes do not match, a bandwidth is not positive, or the weights are not probabilities.

    Examples:
        >>> import jbayes as jb
        >>> windows = jb.KernelDensity([[[0.0], [4.0]], [[2.0]]], bandwidth=1.0)
        >>> jb.Classifier(windows).posterior([2.0]).round(3)
        array([0.119, 0.881])
    """

    name = "kernel_density"
    bandwidth: Positive
    points: tuple[AnyArray, ...]
    weights: tuple[AnyArray, ...]

    def __init__(self, points: Iterable[Any], bandwidth: Any, weights: Iterable[Any] | None = None) -> None:
        points = tuple(parameter(own, f"points[{index}]") for index, own in enumerate(points))
        shapes = [own.shape for own in points]
        if len({shape[1:] for shape in shapes}) != 1 or not all(len(shape) == 2 and all(shape) for shape in shapes):
            raise ValueError(f"points have shapes {shapes}, but each class's must be (rows, features)")
        shares = [np.full(len(own), 1 / len(own)) for own in points] if weights is None else weights
        shares = [parameter(own, f"weights[{index}]") for index, own in enumerate(shares)]
        if [own.shape for own in shares] != [shape[:1] for shape in shapes]:
            raise ValueError(f"weights have shapes {[own.shape for own in shares]}, but the points have {shapes}")
        bandwidth, full = parameter(bandwidth, "bandwidth"), (len(points), shapes[0][1])
        if bandwidth.shape not in ((), full[1:], full):
            raise ValueError(f"bandwidth has shape {bandwidth.shape}, but must be one number, {full[1:]} or {full}")
        if not is_traced(bandwidth):
            require(bandwidth > 0, bandwidth, "bandwidth", "it must be positive")
        self.bandwidth = parameter(namespace(bandwidth).broadcast_to(bandwidth, full), "bandwidth")
        self.points = points
        self.weights = tuple(probabilities(own, f"weights[{index}]") for index, own in enumerate(shares))

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        def of_class(points: AnyArray, weights: AnyArray, bandwidth: AnyArray) -> Array:
            terms = sum_observed(jax.scipy.stats.norm.logpdf(x, points, bandwidth), observed)
            return jax.nn.logsumexp(terms + safe_log(weights))

        return jnp.stack(list(map(of_class, self.points, self.weights, self.bandwidth)))

    def as_mixture(self) -> Mixture:
        xp, bandwidth, *points = lift(self.bandwidth, *self.points)
        variances = xp.repeat(bandwidth**2, np.array([len(own) for own in points]), 0)
        return Mixture(self.weights, DiagonalGaussian(xp.concatenate(points), variances))

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        # The points come in equal blocks, each of one class, and filled up at weight 0.
        check_not_stacked(self.bandwidth, 2, "bandwidth")
        xp, bandwidth, *lifted = lift(self.bandwidth, *self.points, *self.weights)
        spare = [-len(own) % _BLOCK_POINTS for own in self.points]
        points = xp.concatenate([xp.pad(own, ((0, n), (0, 0)), "edge") for own, n in zip(lifted, spare, strict=False)])
        weights = xp.concatenate([xp.pad(own, (0, n)) for own, n in zip(lifted[len(spare) :], spare, strict=True)])
        n_blocks = [math.ceil(len(own) / _BLOCK_POINTS) for own in self.points]
        owners, shape = np.repeat(np.arange(len(spare), dtype=np.int32), n_blocks), (sum(n_blocks), _BLOCK_POINTS)
        return _ParzenKernel(points.reshape(*shape, -1), safe_log(weights.reshape(shape)), owners, bandwidth, dtype)

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        return self.derived("mixture", self.as_mixture).sample(key, y)

    def marginal(self, indices: Int[AnyArray, " k"]) -> "KernelDensity":
        xp = namespace(self, indices)
        points = [xp.asarray(own)[:, indices] for own in self.points]
        return KernelDensity(points, xp.asarray(self.bandwidth)[:, indices], self.weights)

    def _details(self) -> tuple[str, ...]:
        return (f"{sum(own.shape[-2] for own in self.points):,} points",)


class _ParzenKernel(Kernel):
    centre: AnyArray
    # Centred, and in units of their class's bandwidth.
    points: AnyArray
    log_weights: AnyArray
    # Each block's class, and whether it is that class's first; and each class's last block.
    owners: AnyArray
    firsts: AnyArray
    lasts: AnyArray
    scales: AnyArray

    def __init__(
        self, points: AnyArray, log_weights: AnyArray, owners: np.ndarray, bandwidth: AnyArray, dtype: np.dtype
    ) -> None:
        centre, offsets = centred(points.reshape(-1, points.shape[-1]), dtype)
        scaled = offsets.reshape(points.shape) / bandwidth[owners][:, None]
        self.centre, self.points, self.log_weights = centre, scaled, log_weights
        self.owners, self.scales = owners, 1 / bandwidth
        self.firsts, self.lasts = np.diff(owners, prepend=-1) > 0, (np.bincount(owners).cumsum() - 1).astype(np.int32)

    @property
    def width(self) -> int:
        return _BLOCK_POINTS + 2 * sum(self.scales.shape) + len(self.owners)

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        columns, scales = (x - self.centre).T, jnp.asarray(self.scales)
        # A finite floor in place of -inf, so that no step of the running sum has a NaN gradient.
        lowest = np.finfo(x.dtype).min / 4

        @jax.checkpoint
        def add_block(total: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            points, log_weights, owner, first = block
            steps = columns * scales[owner][:, None] - points[..., None]
            steps = steps if observed is None else jnp.where(observed.T, steps, 0)
            terms = jnp.maximum(log_weights[:, None] - 0.5 * (steps**2).sum(1), lowest)
            total = jnp.logaddexp(jnp.where(first, lowest, total), jax.nn.logsumexp(terms, axis=0))
            return total, total

        blocks = self.points, self.log_weights, self.owners, self.firsts
        totals = gather(lax.scan(add_block, jnp.full(len(x), lowest, x.dtype), blocks)[1], self.lasts)
        log_scales = jnp.log(scales) - HALF_LOG_2PI
        seen = np.ones((x.shape[1], 1), x.dtype) if observed is None else observed.T.astype(x.dtype)
        return jnp.where(totals > lowest, totals + matmul(log_scales, seen), -jnp.inf)


class ParzenFitter(RowFitter):
    """A bump on every row. A missing cell is copied from a similar row of the same class."""

    name = "kernel"
    ddof: float = DDOF
    bandwidth: Any = option(None, "Of the kernels; by default Scott's rule.")

    def fit_rows(self, rows: list[tuple[np.ndarray, np.ndarray]], naive: Estimated, marginals: Moments) -> Fitted:
        bandwidth = self.bandwidth
        if bandwidth is None:
            # Scott's rule.
            measured = np.maximum(marginals.feature_counts / marginals.row_weights[:, None], 1)
            bandwidth = np.sqrt(naive.cov) * measured ** (-1 / (np.count_nonzero(~naive.ignored) + 4))
        scales = np.sqrt(naive.cov)
        points = [
            _filled(np.where(naive.ignored, mean, x), mean, scale)
            for (x, _), mean, scale in zip(rows, naive.means, scales, strict=True)
        ]
        density = KernelDensity(points, bandwidth, [weights / weights.sum() for _, weights in rows])
        if naive.ignored.any():
            density = KernelDensity(points, np.where(naive.ignored, scales, density.bandwidth), density.weights)
        return Fitted(density, naive.shrinkage, naive.ignored, singular=naive.singular)


def _filled(x: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Each hole takes the value of the nearest among some rows that have it, or the mean if none has."""
    absent = np.isnan(x)
    filled = np.where(absent, mean, x)
    standard = (filled - mean) / scale
    for feature in np.flatnonzero(absent.any(0) & ~absent.all(0)):
        takers, donors = np.flatnonzero(absent[:, feature]), np.flatnonzero(~absent[:, feature])
        donors = donors[:: len(donors) // _MOST_DONORS + 1]
        others = standard[donors] * (np.arange(len(mean)) != feature)
        for span in spans(len(takers), 16 * _MOST_DONORS):
            own = takers[span]
            distances = ~absent[own] @ (others**2).T - 2 * standard[own] @ others.T
            filled[own, feature] = x[donors[distances.argmin(1)], feature]
    return filled


register(KernelDensity, ParzenFitter)
