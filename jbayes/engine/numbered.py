"""Runs a row function that makes its rows from their numbers, as a counter-based sampler does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbayes.engine import plan
from jbayes.engine.backends.backend import Arrays, Program, RowFunction
from jbayes.engine.backends.choice import first_compiled
from jbayes.engine.devices import current_device
from jbayes.engine.rows import Layout, aligned_empty, put_rows
from jbayes.engine.tiles import map_tiles
from jbayes.engine.workers import core_count, run_units, spans
from jbayes.pytree import is_traced

# A group's rows are worth a call of their own from this many on, and chunks are cut to give it this many.
_FEWEST_GROUP_ROWS, _GROUP_ROWS = 64, 8192


def host_program(function: RowFunction, params: Any, columns: Arrays, width: int) -> Program:
    """`function`, compiled for NumPy `columns` of these types, if the work on one row touches `width` numbers."""
    layouts = tuple(Layout.of(name, column, column.dtype) for name, column in columns.items())
    tile = plan.tile_rows(width, np.dtype(np.float32))
    return first_compiled(lambda backend: backend.for_host(function, params, layouts, tile, False))


def map_numbered(
    function: RowFunction,
    params: Any,
    count: int,
    width: int,
    groups: Any = None,
    of_group: Callable[[int], Any] | None = None,
) -> Array:
    """The result "rows" of `function(params, tile)` for `count` rows, which is the same in a trace up to rounding.

    Args:
        width: about how many numbers the work on one row touches.
        groups: an int32 for each row. A tile holds these as "group", and the rows' uint32 numbers as "number".
        of_group: gives parameters that serve the rows of one group only, if sorting the rows by group repays.
    """
    if count > 1 << 32:
        raise ValueError(f"{count:,} rows cannot be numbered in 32 bits: make them in batches")
    columns = {} if groups is None else {"group": groups}
    if is_traced(params, groups) or plan.for_gpu() or not count:
        return _in_trace(function, count, width, params, columns)
    params, columns = jax.device_get(params), {name: np.asarray(own, np.int32) for name, own in columns.items()}
    columns["number"] = np.arange(count, dtype=np.uint32)
    n_groups = int(columns["group"].max()) + 1 if of_group and columns["group"].min() >= 0 else 0
    each = map(of_group, range(n_groups)) if of_group and 0 < n_groups <= count // _FEWEST_GROUP_ROWS else [params]
    programs = [host_program(function, own, columns, width) for own in each]
    out = programs[0].outputs["rows"]
    rows = aligned_empty((count, *out.shape[1:]), out.dtype)

    def by_group(span: slice) -> None:
        own = columns["group"][span]
        order = np.argsort(own.astype(np.min_scalar_type(n_groups)), kind="stable") + span.start
        for program, members in zip(programs, np.split(order, np.bincount(own).cumsum()[:-1]), strict=False):
            # A group's own parameters serve whatever "group" says, so that column need not be sorted.
            tile = {"number": members.astype(np.uint32), "group": columns["group"][: len(members)]}
            for part in program.spans(len(members), cores=1):
                put_rows(rows, members[part], program(tile, part)["rows"])

    if len(programs) > 1:
        step = min(_GROUP_ROWS * n_groups, max(-(-count // core_count()), _GROUP_ROWS))
        run_units(by_group, list(spans(count, step)))
    else:
        run_units(functools.partial(programs[0], columns, into={"rows": rows}), list(programs[0].spans(count)))
    with jax.default_device(current_device()):
        return jax.device_put(rows)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _in_trace(function: RowFunction, count: int, width: int, params: Any, columns: Arrays) -> Array:
    columns = columns | {"number": jnp.arange(count, dtype=np.uint32)}
    return map_tiles(functools.partial(function, params), columns, width)["rows"]
