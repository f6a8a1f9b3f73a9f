"""Counting on a CPU, where one row function draws normal rows and sorts them. They are the rows of `drawing`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jbayes.densities import random_numbers
from jbayes.engine import compilation
from jbayes.engine.numbered import host_program
from jbayes.engine.primitives import search_sorted
from jbayes.evaluation.simulation.counting import Counting
from jbayes.evaluation.simulation.sources import Stream

# `bincount` waits for each sum before it adds to it, and most rows fall in one cell.
_MOST_COMPARED_CELLS = 12
# Seeds are made so many at a time, so that few shapes are compiled.
_SEEDS = 64


def _cells(params: tuple[Counting, Array], tile: dict[str, Array]) -> dict[str, Array]:
    (experiment, source), rows = params, tile["number"]
    # The seed comes with the rows, so that one program serves every unit.
    seed = tile["first"], tile["second"]
    return {"cells": experiment.drawn_cells(experiment.sources, seed, source, source, rows)}


def _places(edges: Array, tile: dict[str, Array]) -> dict[str, Array]:
    """Among the ascending shares, the places of the two rows that `multinomial` draws from each number."""
    spots = random_numbers.uniforms((tile["first"], tile["second"]), tile["number"], edges.dtype)
    return {"places": jnp.stack([search_sorted(edges, each, "right") for each in spots], 1)}


def _seeds_and_edges(key: Array, indices: Array, shares: Array) -> tuple[Array, ...]:
    return jax.vmap(lambda index: Stream.of(key, index).seed)(indices), *random_numbers.ascending_edges(shares)


def _histogram(cells: np.ndarray, size: int) -> Any:
    if size > _MOST_COMPARED_CELLS:
        return np.bincount(cells, minlength=size)
    return [np.count_nonzero(cells == cell) for cell in range(size)]


def unit_counts(experiment: Any, key: Array, units: range, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """The stacked sums of these units of a `Counting`, which have `sizes` rows."""
    experiment = jax.device_get(experiment)
    shares, indices = experiment.sources.shares, np.arange(units.start, units.start + _SEEDS * -(-len(units) // _SEEDS))
    seeds, order, edges = jax.device_get(compilation.compiled(_seeds_and_edges)(key, indices.astype(np.int32), shares))
    words = np.empty((2, sizes.max()), np.uint32)
    columns = {"number": np.arange(sizes.max(), dtype=np.uint32), "first": words[0], "second": words[1]}
    sharing = host_program(_places, edges, columns, len(shares))
    programs = [host_program(_cells, (experiment, np.int32(j)), columns, experiment.width) for j in range(len(shares))]
    table = np.zeros((len(units), experiment.n_cells + 1, len(shares)))
    for sums, seed, size in zip(table, seeds, sizes.tolist(), strict=False):
        words[:], counts = seed[:, None], np.zeros(len(shares), int)
        for span in sharing.spans((size + 1) // 2, cores=1):
            counts[order] += _histogram(sharing(columns, span)["places"].ravel()[: size - 2 * span.start], len(shares))
        for own, program, end, count in zip(sums.T, programs, counts.cumsum(), counts.tolist(), strict=True):
            rows = {name: column[end - count : end] for name, column in columns.items()}
            for span in program.spans(count, cores=1):
                own += _histogram(program(rows, span)["cells"], len(own))
    return table[:, :-1], table[:, -1].sum(1)
