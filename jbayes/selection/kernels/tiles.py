"""The enumeration kernel for a CPU: for many prefixes, the best rating over all pairs of earlier positions.

Prefixes lie on the last axis, one to a vector lane. Pairs are taken in square tiles, and only the tiles below a
batch's prefixes are visited, so the compiled code does not grow with the number of features.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbayes.arrays import AnyArray, matmul
from jbayes.pytree import T
from jbayes.selection.counting import next_place
from jbayes.selection.criteria import Criterion
from jbayes.selection.matrices import Factored, variances
from jbayes.selection.screen import Extensions, Prefixes, Screen, close_pairs

SIDE = 8
MOST_BATCHES = 256
# Pairs of classes that share a covariance are rated this many at a time: fewer if each needs an exponential.
_MOST_UNROLLED_PAIRS = 48
_MOST_UNROLLED_TERMS = 15


def lanes(criterion: Criterion) -> int:
    """The prefixes in a batch: few enough that two tiles stay in cache."""
    # An odd number of cache lines, so that the rows of a tile do not compete for the same cache sets.
    return 72 if criterion.priors.shape[1] <= 10 else 24


class Tiled(NamedTuple):
    """A screen whose positions are padded to whole tiles, and its tables by tile."""

    screen: Screen
    # (tiles, M + R + 1, SIDE): variances, gaps and codes.
    singles: AnyArray
    # (tiles, tiles, M + 1, SIDE, SIDE): covariances, and the column's code, which is NaN unless it precedes the row.
    # If the covariances are factored, their roots as (M, r, N) instead.
    pairs: AnyArray


def tile_screen(screen: Screen) -> Tiled:
    extra = (0, -len(screen.codes) % SIDE)
    gaps, codes, matrices = np.pad(screen.gaps, ((0, 0), extra)), np.pad(screen.codes, extra), screen.matrices
    count = len(codes) // SIDE
    singles = np.vstack([np.pad(variances(matrices), ((0, 0), extra)), gaps, codes]).reshape(-1, count, SIDE)
    if isinstance(matrices, Factored):
        roots = np.pad(matrices.roots, ((0, 0), extra, (0, 0)))
        matrices, pairs = Factored(roots, matrices.signs, np.pad(matrices.added, ((0, 0), extra))), roots.mT
    else:
        matrices = np.pad(matrices, ((0, 0), extra, extra))
        pairs = np.concatenate([matrices, np.where(np.tri(len(codes), k=-1, dtype=bool), codes, np.nan)[None]])
        pairs = pairs.reshape(-1, count, SIDE, count, SIDE).transpose(1, 3, 0, 2, 4)
    return Tiled(
        screen._replace(matrices=matrices, gaps=gaps, codes=codes), singles.swapaxes(0, 1).copy(), pairs.copy()
    )


def _window(problem: Tiled, row: Array) -> Array:
    """(M, SIDE, N), a row of tiles of the covariances. Its cells on their diagonals are never used."""
    matrices = problem.screen.matrices
    if isinstance(matrices, Factored):
        return matmul(_side(matrices.roots, row, 1) * matrices.signs, problem.pairs)
    return _side(matrices, row, 1)


def _tile(problem: Tiled, window: Array, row: Array, column: Array) -> Array:
    """One tile of `Tiled.pairs`."""
    if not isinstance(problem.screen.matrices, Factored):
        return _pick(problem.pairs, row, column)
    precedes = (column < row) | np.tri(SIDE, k=-1, dtype=bool)
    codes = jnp.where(precedes, _side(problem.screen.codes, column, 0), jnp.nan)
    return jnp.concatenate([_side(window, column, 2), codes[None]])


def _side(array: Array, tile: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(array, tile * SIDE, SIDE, axis, allow_negative_indices=False)


def _apart(index: Array, work: Callable[..., T], *operands: Any) -> T:
    """`work(*operands)`, compiled apart from what makes its operands and uses its result.

    XLA would fuse a loop's indexing into the arithmetic, which then runs without vector instructions. It drops
    optimisation barriers before it fuses, but not a branch on the loop's `index`, which is never negative.
    """
    shapes = jax.eval_shape(work, *operands)
    return lax.cond(index >= 0, work, lambda *_: jax.tree.map(jnp.zeros_like, shapes), *operands)


def _pick(array: Array, *indices: Array) -> Array:
    rest = array.shape[len(indices) :]
    corner = [*indices, *[jnp.zeros_like(indices[0])] * len(rest)]
    return lax.dynamic_slice(array, corner, [1] * len(indices) + [*rest], allow_negative_indices=False).reshape(rest)


def _put(array: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def _log_bound(x: Array) -> Array:
    """No less than log x, and within 1e-4 of it from 1/2 to 2. XLA calls the C library for each true logarithm."""
    root = jnp.sqrt(jnp.sqrt(x))
    return 2 * (root - 1) * (root + 5) / (2 * root + 1)


class _Rounds:
    """Splits the pairs of classes into rounds that are few enough to unroll."""

    def __init__(self, criterion: Criterion) -> None:
        self.criterion, n_pairs = criterion, criterion.priors.shape[1]
        most = _MOST_UNROLLED_TERMS if criterion.summed else _MOST_UNROLLED_PAIRS
        self.count = -(-n_pairs // most) if criterion.shared else n_pairs
        slots = np.arange(self.count * -(-n_pairs // self.count)).reshape(self.count, -1)
        # The last round is filled with repeats, which a sum must not count.
        self.pairs, self.counted = slots % n_pairs, slots < n_pairs
        first, second = np.triu_indices(criterion.n_classes, 1)
        separate = np.column_stack([np.arange(n_pairs), n_pairs + first, n_pairs + second])
        self.matrices = np.zeros((self.count, 1), int) if criterion.shared else separate

    def by_matrix(self, values: Array) -> Array:
        return values[None] if self.count == 1 else values[self.matrices]

    def by_pair(self, values: Array) -> Array:
        return values[None] if self.count == 1 else values[self.pairs]

    def pack(self, singles: Extensions) -> Array:
        """(rounds, rows, SIDE, B): one array is indexed far faster than several."""
        parts = [*map(self.by_matrix, jax.tree.leaves(singles[:2])), *map(self.by_pair, jax.tree.leaves(singles[2:]))]
        return jnp.concatenate(parts, 1)

    def unpack(self, packed: Array, pair: int) -> Extensions:
        """One pair's rows of one round."""
        depth, width = self.matrices.shape[1], self.pairs.shape[1]
        end = len(packed) - width * (2 if self.criterion.shared else 4)
        scale, *loadings = (packed[start : start + depth] for start in range(0, end, depth))
        own = (packed[start : start + 1] for start in range(end + pair, len(packed), width))
        return Extensions(scale, tuple(loadings), *own)

    def rate(self, left: Array, right: Array, cov: Array, priors: Array, counted: Array) -> Array:
        """The (SIDE, SIDE, B) ratings of a tile over one round's pairs."""
        left, right, criterion = left[:, :, None], right[:, None], self.criterion
        rows, columns = self.unpack(left, 0), self.unpack(right, 0)
        correlation = cov[..., None] * rows.scale * columns.scale
        for row, column in zip(rows.loadings, columns.loadings, strict=True):
            correlation -= row * column
        ratings = []
        for pair in range(len(priors)):
            own = Criterion(criterion.name, priors[pair, :, None], criterion.n_classes, criterion.shared)
            sides = self.unpack(left, pair), self.unpack(right, pair)
            distance, spread, exists = close_pairs(jnp, own, *sides, correlation, _log_bound)
            terms = own.terms(jnp, distance, spread)[0]
            ratings.append(jnp.where(counted[pair], terms, 0) if criterion.summed else terms)
        return jnp.where(exists, functools.reduce(self.combine, ratings), -jnp.inf)

    def combine(self, a: Array, b: Array) -> Array:
        # `minimum` takes several instructions to keep a NaN, and dropping one only raises the bound.
        return a + b if self.criterion.summed else jnp.where(a < b, a, b)

    def rate_all(self, left: Array, right: Array, cov: Array) -> Array:
        priors = self.by_pair(self.criterion.priors.T)
        parts = left, right, self.by_matrix(cov), priors, jnp.asarray(self.counted)
        if self.count == 1:
            return self.rate(*(part[0] for part in parts))

        def add(index: Array, so_far: Array) -> Array:
            return _apart(index, lambda *own: self.combine(so_far, self.rate(*own)), *(_pick(p, index) for p in parts))

        nothing = jnp.full((SIDE, *left.shape[2:]), 0.0 if self.criterion.summed else jnp.inf)
        return lax.fori_loop(0, self.count, add, nothing)


def _rate_batch(problem: Tiled, columns: Array, store: Array) -> tuple[Array, Array]:
    """The best rating of each of the (p, B) prefixes. `store` is room for the extensions of every tile."""
    screen, depth = problem.screen, len(problem.screen.matrices)
    rounds, prefixes = _Rounds(screen.criterion), Prefixes(jnp, screen, columns)
    prefix_codes = screen.codes[columns].sum(0)

    def extend(cross: Array, singles: Array) -> Extensions:
        return prefixes.extend(cross, singles[:depth, :, None], singles[depth:-1, :, None])

    def tile_row(row: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        window, singles = _window(problem, row), _pick(problem.singles, row)
        cross = _apart(row, lambda window: jnp.moveaxis(window[:, :, columns], 2, 0), window)
        left = rounds.pack(_apart(row, extend, cross, singles))
        earlier = row * SIDE + jnp.arange(SIDE)[:, None] < columns[0]
        needed = jnp.where(earlier, -prefix_codes - singles[-1, :, None], jnp.nan)
        best, store = state[0], _put(state[1], row, left)

        def rate(right: Array, pairs: Array, best: Array) -> Array:
            rating = rounds.rate_all(left, right, pairs[:-1])
            return jnp.maximum(best, jnp.where(needed[:, None] == pairs[-1, ..., None], rating, -jnp.inf))

        def tile(column: Array, best: Array) -> Array:
            return _apart(column, rate, _pick(store, column), _tile(problem, window, row, column), best)

        return lax.fori_loop(0, row + 1, tile, best), store

    best = jnp.full((SIDE, SIDE, columns.shape[1]), -jnp.inf)
    best, store = lax.fori_loop(0, (columns[0].max() + SIDE - 1) // SIDE, tile_row, (best, store))
    return functools.reduce(jnp.maximum, list(best)).max(0), store


def rate_prefixes(problem: Tiled, ends: Array, before: Array, ranks: Array, lanes: int) -> Array:
    """The best rating of each prefix from `ranks[0]` up to `ranks[1]`. `ends` and `before` are of `Combinations`.

    The kernel lists the prefixes itself. Listing them in NumPy would pass the GIL between the threads a hundred times
    in each unit.
    """

    def place(state: Any, before: Array) -> tuple[Any, Array]:
        left, last = next_place(jnp, ends, before, *state)
        return (left, last), last.astype(np.int32)

    def rate(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # The last prefix fills the last batch.
        own = jnp.minimum(ranks[0] + index * lanes + np.arange(lanes), ranks[1] - 1)
        ratings, store = _rate_batch(problem, lax.scan(place, (own, np.full(lanes, -1)), before)[1], state[1])
        return _put(state[0], index, ratings), store

    rounds = _Rounds(problem.screen.criterion)
    rows = (len(before) + 1) * rounds.matrices.shape[1] + rounds.pairs.shape[1] * (2 if rounds.criterion.shared else 4)
    store = jnp.zeros((len(problem.singles), rounds.count, rows, SIDE, lanes))
    count = (ranks[1] - ranks[0] + lanes - 1) // lanes
    return lax.fori_loop(0, count, rate, (jnp.zeros((MOST_BATCHES, lanes)), store))[0]
