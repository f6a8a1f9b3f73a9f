"""Runs a row-wise function over JAX arrays a tile at a time, inside the caller's trace."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jbayes.engine import plan

Function = Callable[[Any], Any]

_MIN_TILES = 4
# A batch of unknown size is filled up to a whole tile. On a CPU, so few rows are quicker one by one.
_MOST_SYMBOLIC_TILE, _MOST_SINGLE_ROWS = 1 << 15, 8


def map_tiles(function: Function, rows: Any, width: int, differentiable: bool = True) -> Any:
    """`function(rows)` for a pytree of arrays with rows first, keeping the intermediates of one tile only.

    The work on one row touches `width` numbers. 0 asks for no tiles. A map that need not be `differentiable` reads
    and writes its tiles in place, which reverse mode would take quadratic time to undo.
    """
    if not width:
        return function(rows)
    count, most = _count(rows), plan.tile_rows(width, jnp.result_type(*jax.tree.leaves(rows)))
    if jax.export.is_symbolic_dim(count):
        loop = functools.partial(_map_filled if differentiable else _map_in_place, function, rows)
        if plan.for_gpu():
            return loop(min(most, _MOST_SYMBOLIC_TILE))
        # The count is known when the export is compiled, and only one branch is kept.
        return lax.cond(jnp.asarray(count) <= _MOST_SINGLE_ROWS, lambda: loop(1), lambda: loop(most))
    if count < _MIN_TILES * most:
        return function(rows)
    if not differentiable:
        return _map_in_place(function, rows, most)
    # A tile size that divides the rows saves copying the input and the output.
    tile = next((size for size in range(most, most // 2, -1) if count % size == 0), most)
    whole = count - count % tile
    tiles = jax.tree.map(lambda leaf: leaf[:whole].reshape(-1, tile, *leaf.shape[1:]), rows)
    head = jax.tree.map(lambda leaf: leaf.reshape(whole, *leaf.shape[2:]), lax.map(function, tiles))
    if whole == count:
        return head
    tail = function(jax.tree.map(lambda leaf: leaf[whole:], rows))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), head, tail)


def _count(rows: Any) -> Any:
    return jax.tree.leaves(rows)[0].shape[0]


def _resized(rows: Any, count: Any) -> Any:
    """Cut off, or filled up with zeros. A slice would need proof that a symbolic count is within bounds."""

    def resize(leaf: jax.Array) -> jax.Array:
        ends = [(0, count - leaf.shape[0], 0), *[(0, 0, 0)] * (leaf.ndim - 1)]
        return lax.pad(leaf, jnp.zeros((), leaf.dtype), ends)

    return jax.tree.map(resize, rows)


def _map_in_place(function: Function, rows: Any, tile: int) -> Any:
    """Slices are clamped to their array, so the last tile overlaps the one before it."""
    count = _count(rows)
    size = jax.core.max_dim(count, tile)
    rows, function = _resized(rows, size), jax.jit(function)

    def of_tile(start: Any) -> Any:
        return function(jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, tile), rows))

    def step(index: jax.Array, results: Any) -> Any:
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=index * tile, axis=0)
        return jax.tree.map(write, results, of_tile(index * tile))

    # Made like the rows, so that inside `shard_map` it varies over the same axes.
    like = functools.partial(lax.full_like, jax.tree.leaves(rows)[0], 0)
    room = jax.tree.map(lambda out: like(out.dtype, (size, *out.shape[1:])), jax.eval_shape(of_tile, 0))
    return _resized(lax.fori_loop(0, (size - 1) // tile + 1, step, room), count)


def _map_filled(function: Function, rows: Any, tile: int) -> Any:
    """The last row is repeated to fill the last tile. Rows of zeros might have NaN gradients."""
    count = _count(rows)
    n_tiles = (count - 1) // tile + 1
    places = jnp.minimum(jnp.arange(n_tiles * tile), count - 1).reshape(n_tiles, tile)
    results = lax.map(function, jax.tree.map(lambda leaf: jnp.take(leaf, places, 0, mode="clip"), rows))
    return _resized(jax.tree.map(lambda leaf: leaf.reshape(n_tiles * tile, *leaf.shape[2:]), results), count)
