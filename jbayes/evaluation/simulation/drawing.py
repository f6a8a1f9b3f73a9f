"""Draws the rows of a work unit, and adds up what an experiment wants of them.

The rows are shared out among the sources first. Each tile then has one source, and needs no gathering. A CPU takes
the tiles one by one, and a GPU as many at once as it has room for.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jbayes.densities import random_numbers
from jbayes.engine import plan
from jbayes.engine.backends.choice import first_compiled
from jbayes.evaluation.simulation.counting import is_fusable
from jbayes.evaluation.simulation.sources import DensitySources, Sources, Stream

# No rows stream in from memory, so tiles can be larger than for scoring.
_TILE_GROWTH = 8
# A density's own sampler draws a tile at a time, so this is part of what a key draws.
_SAMPLED_TILE = 1040
_GPU_TILE = 1024
# Small, since the caller may batch thousands of runs.
_TRACED_GPU_BYTES = 16 << 20

Sums = Any


class Experiment(Protocol):
    """A pytree that says where rows come from, and what to add up about them."""

    @property
    def sources(self) -> Sources: ...

    @property
    def width(self) -> int:
        """About how many numbers the work on one row touches."""

    def no_sums(self) -> Sums: ...

    def add(self, sums: Sums, x: Float[Array, "rows d"], source: Int[Array, "*B"], live: Bool[Array, "*B T"]) -> Sums:
        """`sums`, with those of the `live` rows of one tile or of several. Each tile has one source."""


def _tiles(experiment: Experiment, most: int) -> tuple[int, int]:
    """The rows in a tile, and the most tiles in a unit of `most` rows."""
    sources = experiment.sources
    # Each source's last tile is partly empty, so tiles stay well under a source's share.
    limit = 16 * (most // (64 * len(sources.shares)) | 1)
    if isinstance(sources, DensitySources):
        tile = min(_SAMPLED_TILE, limit)
    elif plan.for_gpu():
        tile = min(_GPU_TILE, 1 << limit.bit_length() - 1)
    else:
        tile = min(plan.tile_rows(-(-experiment.width // _TILE_GROWTH), sources.shares.dtype), limit)
    return tile, most // tile + len(sources.shares)


def unit_bytes(experiment: Experiment, most: int) -> int:
    """About the memory that a unit takes when all its tiles are drawn at once, each with its source's factor."""
    tile, count = _tiles(experiment, most)
    sources = experiment.sources
    return 2 * count * (tile * experiment.width + sources.n_features**2) * sources.shares.dtype.itemsize


class _Unit(NamedTuple):
    """A unit's randomness, and where each source's tiles and rows lie in it."""

    stream: Stream
    first_tiles: Int[Array, " K"]
    tile_ends: Int[Array, " K"]
    first_rows: Int[Array, " K"]
    row_ends: Int[Array, " K"]

    @staticmethod
    def of(sources: Sources, key: Array, index: Array, count: Array, most: int, tile: int) -> "_Unit":
        stream = Stream.of(key, index)
        counts = random_numbers.multinomial(stream.seed, lax.stop_gradient(sources.shares), count, most)
        tile_ends, row_ends = jnp.cumsum(-(-counts // tile)), jnp.cumsum(counts)
        return _Unit(stream, tile_ends + (-counts // tile), tile_ends, row_ends - counts, row_ends)

    def locate(self, number: Array, tile: int) -> tuple[Array, Int[Array, " T"], Bool[Array, " T"]]:
        """A tile's source, its rows, and which of those exist."""
        source = (number >= self.tile_ends[:-1]).sum(dtype=np.int32)
        rows = self.first_rows[source] + (number - self.first_tiles[source]) * tile + lax.iota(np.int32, tile)
        return source, rows, rows < self.row_ends[source]

    def draw(self, sources: Sources, number: Array, tile: int) -> Float[Array, "d T"]:
        return sources.draw(self.stream, *self.locate(number, tile)[:2]).T


def unit_sums(experiment: Experiment, key: Array, index: Array, count: Array, most: int, fixed: bool = True) -> Sums:
    """The sums over the `count` rows of unit `index`. A `fixed` loop, sized for `most` rows, can be differentiated."""
    if plan.for_gpu():
        return jax.tree.map(
            lambda sums: sums[0], _at_once(experiment, key, index[None], count[None], most, _TRACED_GPU_BYTES)
        )
    sources, (tile, n_tiles) = experiment.sources, _tiles(experiment, most)
    unit = _Unit.of(sources, key, index, count, most, tile)

    # Each step draws the next one's rows. Otherwise XLA would draw them again for each of their uses.
    def add_tile(number: Array, state: tuple[Sums, Array]) -> tuple[Sums, Array]:
        source, _, live = unit.locate(number, tile)
        return experiment.add(state[0], state[1].T, source, live), unit.draw(sources, number + 1, tile)

    start = experiment.no_sums(), unit.draw(sources, jnp.int32(0), tile)
    if fixed:
        return lax.fori_loop(0, n_tiles, jax.checkpoint(add_tile, prevent_cse=False), start)[0]
    return lax.fori_loop(0, unit.tile_ends[-1], add_tile, start)[0]


def _at_once(
    experiment: Experiment, key: Array, indices: Array, counts: Array, most: int, room: int, fused: bool = False
) -> Sums:
    """The stacked sums of several units, side by side. Each takes its tiles in as few steps as `room` bytes allow."""
    sources, (tile, n_tiles) = experiment.sources, _tiles(experiment, most)
    units = jax.vmap(lambda index, count: _Unit.of(sources, key, index, count, most, tile))(indices, counts)
    steps = min(-(-unit_bytes(experiment, most) // room), n_tiles)

    def add_tiles(sums: Sums, numbers: Array) -> tuple[Sums, None]:
        source, rows, live = jax.vmap(lambda unit: jax.vmap(lambda number: unit.locate(number, tile))(numbers))(units)
        if fused:
            return _add_fused(experiment, sums, units.stream.seed, source, rows, live), None
        # With the features first, all units' rows make one matrix.
        x = jax.vmap(lambda unit: jax.vmap(lambda number: unit.draw(sources, number, tile), 0, 1)(numbers), 0, 1)(units)
        x = x.reshape(*x.shape[:2], -1)
        add = jax.vmap(lambda sums, x, *rest: experiment.add(sums, x.T, *rest), (0, 1, 0, 0))
        return add(sums, x, source, live), None

    numbers = np.arange(steps * -(-n_tiles // steps), dtype=np.int32).reshape(steps, -1)
    return lax.scan(jax.checkpoint(add_tiles, prevent_cse=False), _no_sums(experiment, counts.shape), numbers)[0]


def _add_fused(counting: Any, sums: Sums, seeds: Array, source: Array, rows: Array, live: Array) -> Sums:
    """Counts the tiles of several units, (U, G, T), by a kernel that keeps the drawn rows in its registers."""
    sources, labels = counting.sources, source.reshape(-1, 1)
    laws = jax.tree.map(lambda table: table[labels * (len(table) > 1)], sources)
    # The kernel takes numbers of one type, and float64 holds these integers exactly.
    own = laws, jnp.repeat(seeds, source.shape[1], 0).astype(np.float64), labels.astype(np.float64)
    given = (counting, own), {"x": rows.reshape(len(labels), -1, 1).astype(np.float64)}
    cells = first_compiled(lambda backend: backend.for_groups(_tile_cells, *given))(*given)
    return jax.vmap(counting.add_cells)(sums, cells.reshape(live.shape), source, live)


def _tile_cells(params: Any, tile: dict[str, Array]) -> Int[Array, " T"]:
    counting, (law, seed, label) = params
    rows = tile["x"][:, 0].astype(np.uint32)
    return counting.drawn_cells(law, seed.astype(np.uint32), 0, label[0].astype(np.int32), rows)


def _no_sums(experiment: Experiment, shape: tuple[int, ...]) -> Sums:
    return jax.tree.map(lambda sums: lax.broadcast(sums, shape), experiment.no_sums())


def batch_sums(experiment: Experiment, key: Array, first: Array, counts: Array, most: int, room: int) -> Sums:
    """The stacked sums of the units from `first` on, a row of `counts` at a time, until one is empty."""
    indices = first + lax.iota(np.int32, counts.size).reshape(counts.shape)

    def step(row: Array, stacked: Sums) -> Sums:
        if plan.for_gpu():
            sums = _at_once(experiment, key, indices[row], counts[row], most, room, is_fusable(experiment))
        else:
            sums = unit_sums(experiment, key, indices[row, 0], counts[row, 0], most, fixed=False)
        return jax.tree.map(lambda old, new: old.at[row].set(new), stacked, sums)

    stacked = lax.fori_loop(0, (counts[:, 0] > 0).sum(), step, _no_sums(experiment, counts.shape))
    return jax.tree.map(lambda sums: lax.collapse(sums, 0, 2), stacked)
