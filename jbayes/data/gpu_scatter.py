"""Per-class counts, means and scatter on a GPU: those of tiles of one class each, and then of the tiles' means."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbayes.arrays import divide, matmul
from jbayes.data.columns import UNLABELLED
from jbayes.data.scatter import ClassSums, scatter_about, traced_sums

_TILE_ROWS = (16, 2048)
# A thread can keep the products of so many features in its registers, which spares writing out the deviations.
_MOST_UNROLLED_FEATURES = 6
# Such narrow rows are sooner read once for each of so many classes than sorted.
_MOST_UNSORTED_CLASSES = 4
# A matrix product wastes most of its work on fewer columns, so several rows are laid side by side.
_PRODUCT_COLUMNS = 32


class _Tiles(NamedTuple):
    """Each tile's class, (G,); its rows, (G, T); and which of those belong to it."""

    owners: Array
    rows: Array
    live: Array


def _take(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="clip", wrap_negative_indices=False)


def _sorted_tiles(keys: Array, n_classes: int, size: int) -> _Tiles:
    """Sorted by class, so that the work does not grow with the classes."""
    keys, order = lax.sort_key_val(keys, lax.iota(np.int32, len(keys)))
    edges = jnp.searchsorted(keys, np.arange(n_classes + 1, dtype=keys.dtype), method="scan_unrolled").astype(np.int32)
    n_tiles, tiles = -(-jnp.diff(edges) // size), lax.iota(np.int32, len(keys) // size + n_classes)
    ends = jnp.cumsum(n_tiles)
    owners = (tiles[:, None] >= ends[:-1]).sum(1)
    places = (edges[owners] + (tiles - (ends - n_tiles)[owners]) * size)[:, None] + lax.iota(np.int32, size)
    return _Tiles(owners, _take(order, places), places < edges[owners + 1, None])


def _masked_tiles(keys: Array, n_classes: int, size: int) -> _Tiles:
    """Each run of rows, once for each class."""
    runs, owners = jnp.divmod(lax.iota(np.int32, -(-len(keys) // size) * n_classes), np.int32(n_classes))
    rows = runs[:, None] * size + lax.iota(np.int32, size)
    return _Tiles(owners, rows, (rows < len(keys)) & (_take(keys, rows) == owners[:, None]))


def _sums_and_products(deviations: Array, shares: Array) -> tuple[Array, Array]:
    """Over the rows of each tile, (G, T, d), the weighted sums of the deviations and of their products."""
    n_tiles, size, d = deviations.shape
    if d <= _MOST_UNROLLED_FEATURES:
        lower, places = np.tril_indices(d), np.zeros((d, d), int)
        places[lower] = places.T[lower] = d + np.arange(len(lower[0]))
        terms = [shares * deviations[..., i] for i in range(d)]
        terms += [terms[i] * deviations[..., j] for i, j in zip(*lower, strict=True)]
        sums = lax.reduce(terms, [np.float64(0)] * len(terms), lambda a, b: list(map(lax.add, a, b)), [1])
        return jnp.stack(sums[:d], 1), jnp.stack(sums, 1)[:, places]
    roots, side = jnp.sqrt(shares)[..., None], 1 << max(_PRODUCT_COLUMNS // d, 1).bit_length() - 1
    wide = (deviations * roots).reshape(n_tiles, size // side, side * d)
    products = matmul(wide.mT, wide).reshape(n_tiles, side, d, side, d)
    return (wide.reshape(deviations.shape) * roots).sum(1), jnp.trace(products, axis1=1, axis2=3)


def _tile_scatters(x: Array, tiles: _Tiles, shares: Array) -> tuple[Array, Array]:
    """The means and scatters of tiles of complete rows, in one pass.

    Deviations are from a tile's heaviest row. So a constant column has exactly no scatter, and moving to the mean
    cancels no more than a factor of the tile's size.
    """
    heaviest = jnp.take_along_axis(tiles.rows, shares.argmax(1)[:, None], 1)
    counts = shares.sum(1, keepdims=True)
    pivots = jnp.where(counts[..., None] > 0, _take(x, heaviest), 0).astype(np.float64)
    deviations = jnp.where(tiles.live[..., None], _take(x, tiles.rows) - pivots, 0)
    sums, products = _sums_and_products(deviations, shares)
    offsets = divide(sums, counts)
    return pivots[:, 0] + offsets, products - counts[..., None] * (offsets[:, None] * offsets[..., None])


def _merged(members: Array, owners: Array, counts: Array, means: Array, scatters: Array) -> tuple[Array, ...]:
    """The classes' counts, means and scatters from their tiles': the scatter within those, and that of their means."""

    def by_class(values: Array) -> Array:
        return matmul(members, values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def about(origins: Array) -> tuple[Array, Array]:
        steps = jnp.where(counts > 0, means - origins[owners], 0)
        return steps, divide(by_class(counts * steps), totals)

    def products(steps: Array, weights: Array) -> Array:
        return weights * steps**2 if scatters.ndim == 2 else weights[..., None] * (steps[:, None] * steps[..., None])

    totals, numbers = by_class(counts), lax.broadcasted_iota(np.int32, counts.shape, 0)
    # Measured from one of its tiles, a constant column has exactly no scatter.
    last = jnp.zeros(totals.shape, np.int32).at[owners].max(jnp.where(counts > 0, numbers, 0))
    pivots = jnp.where(totals > 0, jnp.take_along_axis(means, last, 0), 0)
    steps, offsets = about(origins := pivots + about(pivots)[1])
    scatter = by_class(scatters + products(steps, counts)) - products(offsets, totals)
    return jnp.broadcast_to(totals, origins.shape), origins + offsets, scatter


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def gpu_sums(
    x: Array, codes: Array, weights: Array | None, n_classes: int, diagonal: bool, pooled: bool = False
) -> ClassSums:
    """Needs x64. An infinite cell spoils the means, even in a row that is left out for a missing one."""
    counted = jnp.ones(len(x), bool) if weights is None else weights > 0
    labelled = counted & (codes != UNLABELLED)
    used = labelled if diagonal else labelled & ~jnp.isnan(x).any(1)
    keys = jnp.where(used, codes, n_classes).astype(np.min_scalar_type(n_classes))
    size = 1 << int(np.clip(len(x) // (4 * n_classes), *_TILE_ROWS)).bit_length() - 1
    narrow = not (diagonal or pooled) and x.shape[1] <= _MOST_UNROLLED_FEATURES and n_classes <= _MOST_UNSORTED_CLASSES
    tiles = (_masked_tiles if narrow else _sorted_tiles)(keys, n_classes, size)
    shares = jnp.where(tiles.live, np.float64(1) if weights is None else _take(weights, tiles.rows), 0)
    counts, squares_only = shares.sum(1), diagonal or pooled
    if squares_only:
        of_tile = jax.vmap(lambda x, shares: traced_sums(x.astype(np.float64), shares[None] > 0, shares, True))
        parts = of_tile(_take(x, tiles.rows), shares)
        measured, means, scatters = parts.feature_counts[:, 0], parts.means[:, 0], parts.scatter[:, 0]
    else:
        measured, (means, scatters) = counts[:, None], _tile_scatters(x, tiles, shares)
    members = (tiles.owners == np.arange(n_classes)[:, None]).astype(np.float64)
    measured, means, scatters = _merged(members, tiles.owners, measured, means, scatters)
    total = scatter_about(x, means[codes], used * (np.float64(1) if weights is None else weights)) if pooled else None
    means += jnp.where((labelled & jnp.isinf(x).any(1)).any(), jnp.nan, 0)
    totals = (members * counts).sum(1), (members * (shares**2).sum(1)).sum(1)
    left_out = (labelled & ~used).sum(), (counted & ~labelled).sum()
    return ClassSums(*totals, measured, means, scatters, *left_out, total)
