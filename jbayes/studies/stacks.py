"""The moments of many resamples, the factors of many small covariances and the errors of many rules, in NumPy."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from jbayes.data.scatter import numpy_sums
from jbayes.engine.workers import spans
from jbayes.studies.draws import MomentStack, Rows
from jbayes.support.linalg import cholesky_and_inverse

# One step works on about this many numbers.
BLOCK_NUMBERS = 1 << 19
# A resample's sum of squares is a difference. If it is a smaller share of the terms, it is found again from the rows.
_LEAST_REMAINDER = 1e-4
_MOST_PRODUCTS = 1 << 23
_MOST_STACKED_FEATURES = 48


def weighted_moments(rows: Rows, weights: Float[np.ndarray, "B R n"]) -> MomentStack:
    """(B, R) moments, in each of which a row counts as often as its weight says."""
    (n_sets, n_resamples, _), n_classes, d = weights.shape, rows.counts.shape[1], rows.x.shape[2]
    centres, weights, ends = _class_means(rows), weights.astype(float), rows.counts.cumsum(1)
    # With a 1 after each row, one product gives the count, the sums and the sums of products.
    sums = np.empty((n_sets, n_resamples, n_classes, d + 1, d + 1))
    for j in range(n_classes):
        span = slice((ends[:, j] - rows.counts[:, j]).min(), ends[:, j].max())
        z = np.pad(rows.x[:, span] - centres[:, j, None], ((0, 0), (0, 0), (0, 1)), constant_values=1)
        z *= (rows.y[:, span] == j)[..., None]
        if n_resamples > d and z.size * d <= _MOST_PRODUCTS:
            products = weights[..., span] @ np.einsum("bni,bnj->bnij", z, z).reshape(*z.shape[:2], -1)
        else:
            products = np.stack([z.mT * own[:, None] @ z for own in weights[..., span].swapaxes(0, 1)], 1)
        sums[:, :, j] = products.reshape(n_sets, n_resamples, d + 1, d + 1)
    counts, raw = sums[..., d, d], sums[..., :d, :d]
    offsets = sums[..., d, :d] / counts[..., None]
    scatter = raw - np.einsum("...i,...j->...ij", offsets, sums[..., d, :d])
    moments = MomentStack(counts, centres[:, None] + offsets, scatter)
    return _recomputed(moments, raw.diagonal(0, -2, -1), rows, lambda b, r: weights[b, r])


def left_out_moments(rows: Rows) -> Iterator[tuple[slice, MomentStack]]:
    """For spans of the rows, the (B, span) moments without each of them."""
    n_sets, n = rows.y.shape
    whole, sets = weighted_moments(rows, np.ones((n_sets, 1, n))), np.arange(n_sets)[:, None]
    for span in spans(n, BLOCK_NUMBERS // whole.scatter.size + 1):
        y = rows.y[:, span]
        counts, means, scatter = (np.repeat(each, y.shape[1], 1) for each in whole)
        own = sets, np.arange(y.shape[1]), y
        removed, left = rows.x[:, span] - means[own], counts[own][..., None] - 1
        counts[own] -= 1
        means[own] -= removed / left
        scatter[own] -= np.einsum("...i,...j->...ij", removed, removed * (1 + 1 / left))

        def weights(b: int, r: int, first: int = span.start) -> np.ndarray:
            return (np.arange(n) != first + r).astype(float)

        yield span, _recomputed(MomentStack(counts, means, scatter), whole.scatter.diagonal(0, -2, -1), rows, weights)


def _class_means(rows: Rows) -> Float[np.ndarray, "B C d"]:
    counts = rows.counts.ravel()
    totals = np.add.reduceat(rows.x.reshape(-1, rows.x.shape[2]), counts.cumsum() - counts)
    return (totals / counts[:, None]).reshape(*rows.counts.shape, -1)


def _recomputed(moments: MomentStack, terms: np.ndarray, rows: Rows, weights: Callable[[int, int], Any]) -> MomentStack:
    """Where a scatter cancelled, as when a resample makes a feature constant or drops an outlier, sum it again."""
    doubtful = (moments.scatter.diagonal(0, -2, -1) < _LEAST_REMAINDER * terms).any((2, 3))
    for b, r in np.argwhere(doubtful):
        sums = numpy_sums(rows.x[b], rows.y[b], weights(b, r), rows.counts.shape[1], diagonal=False, holes=False)
        moments.means[b, r], moments.scatter[b, r] = sums.means, sums.scatter
    return moments


def whiten(cov: Float[np.ndarray, "... d d"]) -> tuple[Float[np.ndarray, "... d d"], Float[np.ndarray, "..."]]:
    """The inverse of each Cholesky factor, and the least share of a variance that earlier features leave unexplained.

    LAPACK would take small matrices one at a time, and raise for all if one is singular. Here that one gets a share
    that is not clearly above 0, and the others are unharmed.
    """
    if (d := cov.shape[-1]) > _MOST_STACKED_FEATURES:
        return _whiten_each(cov)
    matrices = np.ascontiguousarray(cov.reshape(-1, d * d).T).reshape(d, d, -1)
    inverse, least = np.zeros_like(matrices), np.ones(matrices.shape[2])
    with np.errstate(all="ignore"):
        for j in range(d):
            row = np.einsum("ikb,kb->ib", inverse[:j, :j], matrices[j, :j])
            pivot = matrices[j, j] - np.einsum("ib,ib->b", row, row)
            least = np.minimum(least, pivot / matrices[j, j])
            inverse[j, j] = scale = 1 / np.sqrt(pivot)
            inverse[j, :j] = np.einsum("ib,ikb->kb", -scale * row, inverse[:j, :j])
    inverse[..., ~(least > 0)] = np.eye(d)[..., None]
    return np.ascontiguousarray(inverse.reshape(d * d, -1).T).reshape(cov.shape), least.reshape(cov.shape[:-2])


def _whiten_each(cov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inverse, least = np.broadcast_to(np.eye(cov.shape[-1]), cov.shape).copy(), np.zeros(cov.shape[:-2])
    for at in np.ndindex(cov.shape[:-2]):
        with suppress(np.linalg.LinAlgError):
            root, inverse[at] = cholesky_and_inverse(cov[at])
            least[at] = (root.diagonal() ** 2 / cov[at].diagonal()).min()
    return inverse, least


def linear_errors(
    slopes: Float[np.ndarray, "B d"],
    offsets: Float[np.ndarray, " B"],
    priors: Float[np.ndarray, "#B 2"],
    means: Float[np.ndarray, "#B 2 d"],
    cov: Float[np.ndarray, "#B #2 d d"],
) -> Float[np.ndarray, " B"]:
    """The error on two normal classes of each rule that takes the second where slopes . x + offset > 0."""
    variances = np.einsum("bcij,bj->bci", cov, slopes) @ slopes[..., None]
    with np.errstate(all="ignore"):
        margins = ((means @ slopes[..., None] + offsets[:, None, None]) / np.sqrt(variances))[..., 0]
    return (priors * ndtr(margins * [1, -1])).sum(1)
