"""Tile kernels for normal log-densities.

Each subtracts a centre from the rows first. The centre is exact in the working precision and everything
else is derived relative to it, so a column's offset costs no digits.
"""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, matmul, namespace
from jbayes.densities.kernel import CheckedKernel, Kernel, Observed
from jbayes.densities.normal.tails import chi_square_tail
from jbayes.engine.primitives import MOST_TRANSPOSED_FEATURES, lower_product, transposing_pays

# A whitening matrix is cut into bands of at least this many rows, to skip its zero half.
_BAND_ROWS = 32
_MOST_BANDS = 8


def centred(means: AnyArray, dtype: np.dtype) -> tuple[AnyArray, AnyArray]:
    """A point amid the classes that `dtype` holds exactly, and the means as seen from it."""
    xp = namespace(means)
    largest = min(float(np.finfo(dtype).max), float(np.finfo(means.dtype).max))
    centre = xp.clip(means[0] + (means - means[0]).mean(0), -largest, largest).astype(dtype)
    centre = centre if xp is np else lax.stop_gradient(centre)
    return centre, means - centre


def _growth(n_features: int) -> float:
    """How rounding errors add up along a sum over the features."""
    return math.sqrt(n_features + 6) / 4


def _underflow(dtype: np.dtype) -> float:
    """The size below which flushing to zero loses more than rounding does."""
    return float(np.finfo(dtype).tiny / np.finfo(dtype).eps)


def _transposed(x: Float[Array, "T d"]) -> Float[Array, "d T"]:
    # Without the barrier XLA folds the transpose into the product that follows, which is slower.
    return lax.optimization_barrier(x.T)


class Linear(CheckedKernel):
    """A shared covariance, without the quadratic term that the classes share."""

    centre: AnyArray
    weights: AnyArray
    constants: AnyArray
    sensitivity: AnyArray
    floor: AnyArray

    def __init__(self, means: AnyArray, whitening: AnyArray, dtype: np.dtype) -> None:
        centre, offsets = centred(means, dtype)
        white_means = matmul(offsets, whitening.T)
        weights = matmul(white_means, whitening)
        constants = -0.5 * (white_means**2).sum(1)
        # Two classes need only one vector, with either sign.
        weights = (weights[1:] - weights[0]) / 2 if len(means) == 2 else weights
        sensitivity = _growth(len(centre)) * (abs(weights).max(0) + _underflow(dtype))
        floor = abs(constants).max() + _underflow(dtype) * sensitivity.sum()
        self.centre, self.weights, self.constants = centre, weights, constants
        self.sensitivity, self.floor = sensitivity, floor

    @property
    def width(self) -> int:
        # A product is slow to start, so wide rows get larger tiles than their size alone would give.
        return (
            sum(self.weights.shape) // 2 if len(self.centre) > MOST_TRANSPOSED_FEATURES else 2 * sum(self.weights.shape)
        )

    @property
    def untransposed(self) -> bool:
        return len(self.centre) >= MOST_TRANSPOSED_FEATURES or len(self.weights) == 1

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        x = x - self.centre
        if len(self.weights) == 3 and x.shape[1] > MOST_TRANSPOSED_FEATURES and len(x) > 1:
            # Too thin a product to be worth packing.
            gains = jnp.concatenate([(x * weights).sum(1)[None] for weights in self.weights])
        else:
            gains = matmul(self.weights, x.T if self.untransposed else _transposed(x))
        return self._signs(x.dtype)[:, None] * gains + self.constants[:, None]

    def _signs(self, dtype: np.dtype) -> np.ndarray:
        return np.array([-1, 1] if len(self.constants) == 2 else [1], dtype)

    def rounding(self, x: Float[Array, "T d"], scores: Float[Array, "C T"]) -> Float[Array, "1 T"]:
        return (abs(x - self.centre) * self.sensitivity).sum(1)[None] + self.floor


class Measured(NamedTuple):
    """Over a row's observed features: its squared Mahalanobis distances, the log normalisers, and their number."""

    squared: Float[Array, "C T"]
    constants: Float[Array, "#C #T"]
    n_observed: AnyArray


class NormalKernel(Kernel):
    """A constant minus half the squared Mahalanobis distance, for each class."""

    def measure(self, x: Float[Array, "T d"], observed: Observed = None) -> Measured:
        raise NotImplementedError

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        squared, constants, _ = self.measure(x, observed)
        return constants - 0.5 * squared

    def tails(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        squared, _, n_observed = self.measure(x, observed)
        return chi_square_tail(squared, n_observed, n_observed if isinstance(n_observed, int) else x.shape[1])


class Distance(NormalKernel, CheckedKernel):
    """For complete rows."""

    centre: AnyArray
    constants: AnyArray
    # The rounding error at squared distance q is about spread * q + reach * sqrt(q).
    spread: AnyArray
    reach: AnyArray
    whitening: AnyArray
    shifts: AnyArray

    def squared_distances(self, x: Float[Array, "T d"]) -> Float[Array, "C T"]:
        """For rows from which the centre has been subtracted."""
        raise NotImplementedError

    def measure(self, x: Float[Array, "T d"], observed: Observed = None) -> Measured:
        return Measured(self.squared_distances(x - self.centre), self.constants[:, None], x.shape[1])

    def rounding(self, x: Float[Array, "T d"], scores: Float[Array, "C T"]) -> Float[Array, "C T"]:
        return self.rounding_at(2 * abs(self.constants[:, None] - scores)) + abs(scores)

    def usual_rounding(self) -> float:
        # A row's squared distance from its own class is about the number of features.
        return _growth(len(self.centre)) * float(self.spread.min()) * len(self.centre)

    def rounding_at(self, squared: Float[Array, "C T"]) -> Float[Array, "C T"]:
        """The rounding error of half these squared distances."""
        error = self.spread[:, None] * squared + self.reach[:, None] * jnp.sqrt(squared + 1)
        return _growth(len(self.centre)) * error

    def _set_full(
        self, means: AnyArray, cov: AnyArray, whitening: AnyArray, constants: AnyArray, dtype: np.dtype
    ) -> None:
        """Set all but `whitening`, for full covariances."""
        xp = namespace(means, cov)
        centre, offsets = centred(means, dtype)
        deviations = xp.sqrt(xp.diagonal(cov, axis1=-2, axis2=-1))
        sizes = abs(whitening) + _underflow(dtype)
        spread = xp.sqrt(((sizes * deviations[..., None, :]) ** 2).sum(-1).max(-1))
        self.centre, self.constants, self.spread = centre, constants, xp.broadcast_to(spread, constants.shape)
        self.reach = matmul(sizes, abs(offsets)[..., None] + _underflow(dtype)).max((1, 2))
        self.shifts = matmul(whitening, offsets[..., None])


class Diagonal(Distance):
    """Independent features. Differences are squared directly: expanding the square would cancel."""

    def __init__(self, means: AnyArray, variances: AnyArray, constants: AnyArray, dtype: np.dtype) -> None:
        centre, offsets = centred(means, dtype)
        scales = variances**-0.5
        self.centre, self.constants, self.spread = centre, constants, 1 + _underflow(dtype) / scales.min(1)
        self.reach = 2 * ((abs(offsets) + _underflow(dtype)) * scales).max(1)
        self.whitening, self.shifts = scales[..., None], (offsets * scales)[..., None]

    @property
    def width(self) -> int:
        return 2 * sum(self.shifts.shape[:2])

    def squared_distances(self, x: Float[Array, "T d"]) -> Float[Array, "C T"]:
        if transposing_pays(x):
            return ((_transposed(x) * self.whitening - self.shifts) ** 2).sum(1)
        # The loop makes XLA lay the tile out by rows once, whatever the layout of the input.
        return lax.map(lambda each: ((x * each[1].T - each[0].T) ** 2).sum(1), (self.shifts, self.whitening))


class Shared(Distance):
    """One full covariance: whiten once, then measure the distance to each whitened mean."""

    def __init__(
        self, means: AnyArray, cov: AnyArray, whitening: AnyArray, constants: AnyArray, dtype: np.dtype
    ) -> None:
        self._set_full(means, cov, whitening, constants, dtype)
        self.whitening = whitening

    @property
    def width(self) -> int:
        return 3 * sum(self.shifts.shape[:2])

    def squared_distances(self, x: Float[Array, "T d"]) -> Float[Array, "C T"]:
        white = lower_product(self.whitening, _transposed(x), np.arange(x.shape[1]) + 1)
        return ((white - self.shifts) ** 2).sum(1)


class Quadratic(Distance):
    """A full covariance for each class. One product whitens a band of features for all classes."""

    def __init__(
        self, means: AnyArray, cov: AnyArray, whitening: AnyArray, constants: AnyArray, dtype: np.dtype
    ) -> None:
        self._set_full(means, cov, whitening, constants, dtype)
        d = means.shape[1]
        count = min(max(d // _BAND_ROWS, 1), _MOST_BANDS)
        edges = itertools.pairwise(d * band // count for band in range(count + 1))
        self.whitening = tuple(whitening[:, start:stop, :stop].reshape(-1, stop) for start, stop in edges)

    @property
    def width(self) -> int:
        return len(self.whitening[0]) + 2 * sum(self.shifts.shape[:2])

    def squared_distances(self, x: Float[Array, "T d"]) -> Float[Array, "C T"]:
        columns = _transposed(x)
        n_classes, total, start = len(self.shifts), jnp.zeros((), x.dtype), 0
        for band in self.whitening:
            stop = band.shape[1]
            white = lower_product(band, columns[:stop], np.tile(np.arange(start, stop) + 1, n_classes))
            white = white.reshape(n_classes, stop - start, columns.shape[1])
            total += ((white - self.shifts[:, start:stop]) ** 2).sum(1)
            start = stop
        return total
