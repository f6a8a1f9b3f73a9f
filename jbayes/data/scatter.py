"""Per-class counts, means and scatter of some rows: on the host, and inside a trace."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbayes.arrays import AnyArray, matmul
from jbayes.data.columns import UNLABELLED
from jbayes.engine.rows import take_rows

_ORIGIN_ROWS = 64
# Small classes share one product until they have this many rows.
_PRODUCT_ROWS = 4096
_MOST_NARROW_COLUMNS = 8


class ClassSums(NamedTuple):
    """The fields of `Moments` that rows decide."""

    counts: AnyArray
    squared_weights: AnyArray
    feature_counts: AnyArray
    means: AnyArray
    scatter: AnyArray
    n_incomplete: AnyArray
    n_unlabelled: AnyArray
    # The sum of the classes' scatters, if `scatter` has only their diagonals for that reason.
    total: AnyArray | None = None


def class_sums(xp: Any, x: AnyArray, weights: AnyArray | None, diagonal: bool) -> tuple[AnyArray, ...]:
    """The count of each feature, the mean and the scatter of rows. NumPy rows are overwritten.

    `weights` are (n, 1), or (n, d) if `diagonal`.
    """
    count, ones = (len(x), np.ones(len(x))) if weights is None else (weights.sum(0), np.ones(0))

    def mean(rows: AnyArray) -> AnyArray:
        if weights is None:
            return ones[: len(rows)] @ rows / len(rows)
        total = np.einsum("ij,ij->j", rows, weights) if xp is np else (rows * weights).sum(0)
        return total / xp.where(count > 0, count, 1)

    # Measured from one of the rows, a constant column has exactly no scatter.
    pivot = x[0] if weights is None else xp.take_along_axis(x, weights.argmax(0)[None], 0)[0]
    # A few rows give an origin so near the mean that correcting for the difference loses nothing.
    origin = pivot + mean((x[:_ORIGIN_ROWS] if weights is None else x) - pivot)
    x -= origin
    offset, weighted = mean(x), x if weights is None else x * weights
    if diagonal:
        exact = {"precision": jax.lax.Precision.HIGHEST} if xp is jnp else {}
        scatter = xp.einsum("ij,ij->j", weighted, x, **exact) - count * offset**2
    else:
        scatter = matmul(weighted.T, x) - count * (offset[:, None] * offset)
    if weights is None:
        return count, origin + offset, scatter
    return xp.broadcast_to(count, origin.shape), xp.where(count > 0, origin + offset, 0), scatter


class _Pool:
    """The sum of the scatters of classes, which come one at a time."""

    def __init__(self, d: int) -> None:
        self._total, self._waiting, self._n_waiting = np.zeros((d, d)), np.empty((_PRODUCT_ROWS + d, d)), 0

    def add(self, x: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """The class's diagonal `class_sums`. The rows may be overwritten."""
        if len(x) >= x.shape[1]:
            count, mean, scatter = class_sums(np, x.astype(np.float64, copy=False), weights, diagonal=False)
            self._total += scatter
            return count, mean, scatter.diagonal()
        # For so few rows, writing out a product of their own would cost more than computing it.
        deviations, shares = (
            self._waiting[self._n_waiting :][: len(x)],
            np.ones(len(x)) if weights is None else weights[:, 0],
        )
        np.subtract(x, x[0], out=deviations, dtype=np.float64)
        deviations -= (offset := shares @ deviations / shares.sum())
        if weights is not None:
            deviations *= np.sqrt(weights)
        sums = shares.sum(), x[0] + offset, np.einsum("ij,ij->j", deviations, deviations)
        self._n_waiting += len(x)
        if self._n_waiting >= _PRODUCT_ROWS:
            self.sum()
        return sums

    def sum(self) -> np.ndarray:
        deviations, self._n_waiting = self._waiting[: self._n_waiting], 0
        self._total += deviations.T @ deviations
        return self._total


def class_members(codes: np.ndarray, wanted: np.ndarray | bool, n_classes: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each class that has `wanted` rows, and their indices."""
    groups = np.where(wanted, codes, n_classes).astype(np.min_scalar_type(n_classes))
    order, ends = groups.argsort(kind="stable"), np.bincount(groups, minlength=n_classes + 1).cumsum().tolist()
    return ((j, order[start:end]) for j, (start, end) in enumerate(pairwise([0, *ends[:-1]])) if start < end)


def _picked(x: np.ndarray, rows: np.ndarray, dtype: Any) -> np.ndarray:
    """A copy of some rows. Columns stay columns, and narrow rows become them, since NumPy's inner loop must be long."""
    picked = x.T.take(rows, 1).T if x.flags.f_contiguous else take_rows(x, rows)
    return picked.astype(dtype, "F" if x.shape[1] <= _MOST_NARROW_COLUMNS else "K", copy=False)


def numpy_sums(
    x: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray | None,
    n_classes: int,
    diagonal: bool,
    holes: bool,
    pooled: bool = False,
) -> ClassSums:
    """The sums of host rows. NaN is a missing cell if there are `holes`, and else spoils its class's mean."""
    counted = np.ones(len(x), bool) if weights is None else weights > 0
    wanted, d = counted & (codes != UNLABELLED), x.shape[1]
    n_wanted = np.count_nonzero(wanted)
    if holes and not diagonal:
        wanted &= ~np.isnan(x).any(1)
    (counts, squared), (measured, means) = np.zeros((2, n_classes)), np.zeros((2, n_classes, d))
    scatter = np.zeros((n_classes, d) if diagonal or pooled else (n_classes, d, d))
    pool = _Pool(d if pooled else 0)
    for index, own in class_members(codes, wanted, n_classes):
        picked = _picked(x, own, x.dtype if pooled else np.float64)
        shares = None if weights is None else weights[own, None]
        counts[index], squared[index] = [len(own)] * 2 if shares is None else (shares.sum(), (shares**2).sum())
        if holes and diagonal:
            absent = np.isnan(picked)
            shares, picked[absent] = ~absent * (1.0 if shares is None else shares), 0
        measured[index], means[index], sums = (
            pool.add(picked, shares) if pooled else class_sums(np, picked, shares, diagonal)
        )
        scatter[index] = sums
    left_out = int(n_wanted - np.count_nonzero(wanted)), int(np.count_nonzero(counted) - n_wanted)
    return ClassSums(counts, squared, measured, means, scatter, *left_out, pool.sum() if pooled else None)


def is_modest(values: Array) -> Array:
    """Whether a value is small enough for a weight of 0 to cancel it. A larger one's powers might overflow first."""
    return abs(values) < float(jnp.finfo(values.dtype).max) ** 0.25


def traced_sums(x: Array, members: Array, weights: AnyArray, diagonal: bool, pooled: bool = False) -> ClassSums:
    """`members`, (C, n), marks each class's rows."""
    known = ~jnp.isnan(x) if diagonal else ~jnp.isnan(x).any(1, keepdims=True)
    used, labelled = diagonal | known.all(1), members.any(0)
    # A row of no weight is kept if it can be, since the derivative to its weight depends on it.
    kept = (labelled & (weights != 0)) | (is_modest(x) | ~known).all(1)
    shares = (members & used & kept) * jnp.asarray(weights, x.dtype)
    x = jnp.where(known & kept[:, None], x, 0)
    squares_only = diagonal or pooled
    measured, means, scatter = jax.vmap(lambda own: class_sums(jnp, x, own[:, None] * known, squares_only))(shares)
    left_out = (labelled & ~used).sum(), (~labelled).sum()
    total = scatter_about(x, means[members.argmax(0)], shares.sum(0)) if pooled else None
    return ClassSums(shares.sum(1), (shares**2).sum(1), measured, means, scatter, *left_out, total)


def scatter_about(x: Array, means: Array, weights: Array) -> Array:
    """The scatter of rows about a mean for each."""
    deviations = jnp.where((weights[:, None] > 0) | is_modest(x), x - means, 0)
    return matmul(deviations.T * weights, deviations)
