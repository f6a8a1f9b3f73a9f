"""Runs a row-wise function on JAX arrays, in the fastest way that the caller's transformations allow."""

import functools
import math
from typing import Any

import jax
from jax import Array
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from jbayes.engine.backends.backend import Arrays, RowFunction
from jbayes.engine.backends.choice import first_compiled
from jbayes.engine.backends.xla import tiled
from jbayes.engine.devices import PerDevice
from jbayes.engine.plan import for_gpu
from jbayes.engine.tiles import map_tiles
from jbayes.pytree import is_traced
from jbayes.support.meshes import explicit_mesh, with_auto_axes


def over_rows(
    function: RowFunction, quick: RowFunction | None, params: Any, kept: PerDevice[Any], inputs: Arrays, width: int
) -> Array:
    """`function` over the leading axes of inputs["x"], (..., d), which the other inputs share.

    `quick` gives the same values, but need not have derivatives. `kept` holds copies of their `params`. The work on one
    row touches `width` numbers. A `function` whose `takes_tiles` is false is differentiated on all rows at once.
    """
    x, mesh = inputs["x"], explicit_mesh(params, inputs)
    traced = isinstance(x, jax.core.Tracer)
    if not (traced or mesh) and len(x.devices()) == 1:
        with jax.default_device(next(iter(x.devices()))):
            return _compiled(function, quick, width, params if is_traced(params) else kept.here(), inputs)
    sharding = jax.typeof(x).sharding if traced or mesh else x.sharding
    if isinstance(sharding, NamedSharding) and any(rows := sharding.spec[: x.ndim - 1]):
        return _by_shard(function, quick, width, NamedSharding(sharding.mesh, PartitionSpec(*rows)), params, inputs)
    # A trace need not tell whether its rows are sharded, and a loop over them would gather them.
    takes_tiles = jax.device_count() == 1 or _is_symbolic(x)
    return with_auto_axes(functools.partial(_compiled, function, quick, width if takes_tiles else None), params, inputs)


def _is_symbolic(x: Array) -> bool:
    return any(map(jax.export.is_symbolic_dim, x.shape))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _by_shard(function: Any, quick: Any, width: int, rows: NamedSharding, params: Any, inputs: Arrays) -> Array:
    local, specs = functools.partial(_compiled, function, quick, width), (PartitionSpec(), rows.spec)
    mesh = None if explicit_mesh(params, inputs) else rows.mesh
    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=rows.spec, check_vma=False)
    return with_auto_axes(mapped, params, inputs, spec=rows.spec)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(function: Any, quick: Any, width: int | None, params: Any, inputs: Arrays) -> Array:
    batch = inputs["x"].shape[:-1]
    rows = {name: array.reshape(math.prod(batch), *array.shape[len(batch) :]) for name, array in inputs.items()}
    if width is None:
        result = function(params, rows)
    elif quick is None:
        result = tiled(function, width, params, rows)
    else:
        result = _quick_unless_differentiated(function, quick, width)(params, rows)
    return result.reshape((*batch, *result.shape[1:]))


def _quick_unless_differentiated(function: RowFunction, quick: RowFunction, width: int) -> RowFunction:
    """`custom_vmap` breaks reverse mode, so it is hidden from it behind a derivative of the plain `function`."""
    tile_width = width * getattr(function, "takes_tiles", True)

    @custom_vmap
    def values(params: Any, rows: Arrays) -> Array:
        if not for_gpu():
            return map_tiles(functools.partial(quick, params), rows, width, differentiable=False)
        if _is_symbolic(rows["x"]):
            return tiled(quick, width, params, rows)
        return first_compiled(lambda backend: backend.for_trace(quick, params, rows, width))(params, rows)

    @values.def_vmap
    def mapped(size: int, batched: Any, params: Any, rows: Arrays) -> tuple[Array, bool]:
        if any(jax.tree.leaves(batched[0])) or not all(batched[1].values()):
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
            return jax.vmap(functools.partial(tiled, quick, width), axes)(params, rows), True
        # A map over rows is just more rows.
        count = rows["x"].shape[1]
        result = values(params, {name: array.reshape(size * count, *array.shape[2:]) for name, array in rows.items()})
        return result.reshape(size, count, *result.shape[1:]), True

    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        leaves = jax.tree.leaves(primals)
        moving = {i: each for i, each in enumerate(jax.tree.leaves(tangents)) if not isinstance(each, SymbolicZero)}

        def of_moving(moved: dict[int, Array]) -> Array:
            changed = [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
            # Computing a tile again on the way back is quicker than keeping every tile's intermediate values.
            again = jax.checkpoint(function, prevent_cse=False) if tile_width else function
            return tiled(again, tile_width, *jax.tree.unflatten(jax.tree.structure(primals), changed))

        return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))

    wrapped = jax.custom_jvp(values.__call__)
    wrapped.defjvp(derivative, symbolic_zeros=True)
    return wrapped
