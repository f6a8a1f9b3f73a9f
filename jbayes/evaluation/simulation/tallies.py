"""The sums of the samples' weights in each cell of the confusion matrix, as dense tables or as lists of rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jbayes.evaluation.counts import Counts
from jbayes.pytree import Pytree, Static

MOST_UNIT_ROWS = 1 << 17


class Tally(NamedTuple):
    """The sums of the rows' weights and of their squares, as (A, C) tables or as `Counts` of the same cells."""

    first: Any
    second: Any

    def add(self, actions: Int[Array, "*B T"], source: Int[Array, "*B"], weights: Array, live: Array) -> "Tally":
        """With the `live` rows of one tile or of several. Each tile is of one class, its `source`."""

        # A tile is summed apart, since float32 would round each of its rows against the total.
        def column(actions: Array, values: Array) -> Array:
            return jnp.zeros(len(self.first), values.dtype).at[actions].add(values)

        weights, columns = jnp.where(live, weights, 0), jnp.vectorize(column, signature="(t),(t)->(a)")
        terms = zip(self, (weights, lax.stop_gradient(weights) ** 2), strict=True)
        return Tally(*(table.at[:, source].add(columns(actions, values).T) for table, values in terms))

    def filled(self) -> tuple[Counts, np.ndarray]:
        """The cells that have any weight, and their sums of squares."""
        if isinstance(self.first, Counts):
            return self.first, self.second.weights
        cells = Counts.of_table(self.first)
        return cells, self.second[cells.actions, cells.classes]


class Listed(Pytree):
    """Each row's cell and weight. It stands in for a `Tally` that would have more cells than a unit has rows."""

    places: Int[Array, " rows"]
    weights: Float[Array, " rows"]
    count: Int[Array, ""]
    shape: Static[tuple[int, int]]

    def add(self, actions: Array, source: Array, weights: Array, live: Bool[Array, "*B T"]) -> "Listed":
        ends = self.count + jnp.cumsum(live.ravel(), dtype=np.int32)
        spots = jnp.where(live.ravel(), ends - 1, MOST_UNIT_ROWS)
        places = self.places.at[spots].set((actions * self.shape[1] + source[..., None]).ravel(), mode="drop")
        return Listed(places, self.weights.at[spots].set(weights.ravel(), mode="drop"), ends[-1], self.shape)

    def tallies(self) -> Tally:
        """On the host, from the lists of several units: arrays that hold each unit's `Counts`."""
        first, second = np.empty((2, len(self.count)), object)
        for unit, (places, weights) in enumerate(zip(self.places, self.weights, strict=True)):
            kept = np.flatnonzero(weights)
            (actions, classes), weights = np.divmod(places[kept], self.shape[1]), np.asarray(weights[kept])
            # A square that underflowed would lose its cell.
            squares = np.maximum(weights**2, np.finfo(float).tiny)
            first[unit], second[unit] = (Counts.of(self.shape, actions, classes, own) for own in (weights, squares))
        return Tally(first, second)


def is_large(shape: tuple[int, int]) -> bool:
    return shape[0] * shape[1] > MOST_UNIT_ROWS


def no_rows(shape: tuple[int, int], dtype: np.dtype, listed: bool) -> Tally | Listed:
    if listed:
        return Listed(jnp.zeros(MOST_UNIT_ROWS, np.int32), jnp.zeros(MOST_UNIT_ROWS, dtype), jnp.int32(0), shape)
    return Tally(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def condensed(stacked: Any) -> Any:
    """Units' stacked sums, with tallies in place of lists."""

    def is_listed(node: Any) -> bool:
        return isinstance(node, Listed)

    return jax.tree.map(lambda node: node.tallies() if is_listed(node) else node, stacked, is_leaf=is_listed)


def all_finite(sums: Any) -> bool:
    return all(np.isfinite(leaf.weights if isinstance(leaf, Counts) else leaf).all() for leaf in jax.tree.leaves(sums))
