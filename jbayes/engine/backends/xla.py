"""The back end that never declines: XLA, a tile at a time.

Host rows go in chunks of a fixed size, and the number of tiles to compute is an argument, so one compilation serves
every row count.
"""

import functools
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax

from jbayes.engine import compilation, plan
from jbayes.engine.backends.backend import Arrays, Backend, Program, RowFunction
from jbayes.engine.devices import Device, PerDevice, current_device, replicated
from jbayes.engine.rows import ALIGNMENT, Layout, Rows, copy_rows, thread_buffer
from jbayes.engine.tiles import map_tiles
from jbayes.engine.workers import CodeCache, core_count, in_float64, spans

# Each thread keeps the result buffers of so many programs, for their next calls to write over.
_MOST_SPARES = 4
_thread = threading.local()


class Xla(Backend):
    name = "xla"

    def for_trace(self, function: RowFunction, params: Any, rows: Arrays, width: int) -> RowFunction:
        return functools.partial(tiled, function, width)

    def for_groups(self, function: RowFunction, params: tuple[Any, Any], rows: Arrays) -> RowFunction:
        return grouped(function)

    def for_host(self, *arguments: Any) -> Program:
        return _Program(*arguments)


def tiled(function: RowFunction, width: int, params: Any, rows: Arrays) -> Any:
    return map_tiles(functools.partial(function, params), rows, width)


def grouped(function: RowFunction) -> RowFunction:
    return jax.vmap(function, ((None, 0), 0))


class _Program:
    order = "C"

    def __init__(
        self, function: RowFunction, params: Any, layouts: tuple[Layout, ...], tile: int, packed: bool
    ) -> None:
        leaves, structure = jax.tree.flatten(params)
        # NumPy converts the rows, so all their types share one compilation.
        layouts = tuple(layout._replace(source=layout.dtype, separate=False) for layout in layouts)
        self._layouts, self._tile, self._params = layouts, tile, replicated(leaves)
        shapes = tuple(
            jax.ShapeDtypeStruct(np.shape(leaf), np.result_type(getattr(leaf, "dtype", leaf))) for leaf in leaves
        )
        key = function, structure, shapes, layouts, tile, packed, plan.for_gpu()
        self._compiled, self.outputs, self._chunk = _built(*key)
        self._kind = repr((self._chunk, self.outputs))

    def spans(self, count: int, cores: int | None = None) -> Iterator[slice]:
        tiles_each = max(math.ceil(count / ((cores or core_count()) * self._tile)), 4)
        return spans(count, min(self._chunk, tiles_each * self._tile))

    def __call__(
        self, inputs: Mapping[str, Rows], span: slice, into: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        count = span.stop - span.start
        windows, offsets = zip(
            *(_window(inputs[layout.name], span, layout, self._chunk) for layout in self._layouts),
            strict=True,
        )
        # How many tiles to compute, and where the rows start in each window.
        control = np.array([math.ceil(count / self._tile), *offsets], np.int32)
        device, spares = current_device(), _thread.__dict__.setdefault("spares", {})
        kind = device, self._kind
        if device not in self._compiled.made:
            # On a worker, where none of the caller's settings can reach code that all callers share.
            in_float64(self._compiled.here)
        room = spares.pop(kind) if kind in spares else self._room(device)
        with jax.enable_x64(True), jax.disable_jit(False):
            results = self._compiled.here()(self._params.here(), windows, control, room)
        if self._chunk > self._tile:
            spares[kind] = results
            if len(spares) > _MOST_SPARES:
                del spares[next(iter(spares))]
        computed = {name: np.asarray(result)[:count] for name, result in results.items()}
        for name, whole in (into or {}).items():
            whole[span] = computed[name]
        return computed

    def _room(self, device: Device) -> dict[str, jax.Array]:
        """Arrays for the loop to write over. XLA would clear new ones at every call."""
        if self._chunk == self._tile:
            return {}
        zeros = {name: np.zeros((self._chunk, *out.shape[1:]), out.dtype) for name, out in self.outputs.items()}
        return in_float64(lambda: jax.device_put(zeros, device, may_alias=False))


def _build(
    function: RowFunction,
    structure: Any,
    shapes: tuple[Any, ...],
    layouts: tuple[Layout, ...],
    tile: int,
    packed: bool,
    gpu: bool,
) -> tuple[PerDevice[Any], dict[str, jax.ShapeDtypeStruct], int]:
    """The loop for each device, a tile's outputs, and the rows in a chunk. `gpu` only keeps the two plans apart."""
    tiles = {layout.name: jax.ShapeDtypeStruct((tile, *layout.row_shape), layout.dtype) for layout in layouts}
    # jit keeps the trace, for the loop below to use again.
    traced = jax.jit(lambda params, tiles: function(params, tiles))
    outputs = traced.eval_shape(structure.unflatten(shapes), tiles)
    tile_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves((tiles, outputs)))
    chunk = plan.chunk_rows(tile, tile_bytes // tile)

    def read(layout: Layout, window: jax.Array, offset: jax.Array, start: jax.Array) -> jax.Array:
        if layout.column_major:
            return lax.dynamic_slice_in_dim(window, start, tile, axis=1, allow_negative_indices=False).T
        size = layout.row_size
        flat = lax.dynamic_slice_in_dim(window, offset + start * size, tile * size, allow_negative_indices=False)
        return flat.reshape(tile, *layout.row_shape)

    def run(params: Any, windows: tuple[jax.Array, ...], control: jax.Array, room: Any) -> dict[str, jax.Array]:
        def of_tile(start: Any) -> dict[str, jax.Array]:
            tiles = {layout.name: read(layout, windows[i], control[i + 1], start) for i, layout in enumerate(layouts)}
            return traced(structure.unflatten(params), tiles)

        def step(index: jax.Array, results: dict[str, jax.Array]) -> dict[str, jax.Array]:
            start = index * tile
            return {
                name: lax.dynamic_update_slice_in_dim(results[name], rows, start, 0, allow_negative_indices=False)
                for name, rows in of_tile(start).items()
            }

        return of_tile(np.int32(0)) if chunk == tile else lax.fori_loop(np.int32(0), control[0], step, room)

    def compiled(device: Device) -> Any:
        """Compiled ahead, so that a caller's trace does not take it in."""
        if device.platform == "cpu":
            options: dict[str, Any] = {"compiler_options": compilation.compiler_options(packed)}
        else:
            # Results come back several times as fast through page-locked memory.
            options = {"out_shardings": jax.device_put(0, device).sharding.with_memory_kind("pinned_host")}
        windows = tuple(jax.ShapeDtypeStruct(layout.window_shape(chunk), layout.dtype) for layout in layouts)
        room = {name: out.update(shape=(chunk, *out.shape[1:])) for name, out in outputs.items() if chunk > tile}
        given = list(shapes), windows, np.zeros(len(layouts) + 1, np.int32), room
        return jax.jit(run, donate_argnums=3, **options).lower(*given).compile()

    return PerDevice(compiled), outputs, chunk


# A program takes about 2 MB. A model keeps its own, whatever falls out of here.
_built = CodeCache(_build, 64)


def _window(rows: Rows, span: slice, layout: Layout, chunk: int) -> tuple[np.ndarray, int]:
    """An aligned buffer that holds `rows[span]`, and where in it they start. Copies only if it must."""
    count, itemsize = span.stop - span.start, layout.dtype.itemsize
    size = math.prod(layout.window_shape(chunk))
    if layout.column_major:
        window = thread_buffer(layout.name, (size,), layout.dtype).reshape(-1, chunk)
        copy_rows(rows, span, window[:, :count].T)
        return window, 0
    if isinstance(rows, np.ndarray) and rows.dtype == layout.dtype and rows.flags.c_contiguous and rows.flags.aligned:
        first = span.start * layout.row_size
        offset = (rows.ctypes.data + first * itemsize) % ALIGNMENT // itemsize
        if 0 <= first - offset <= rows.size - size:
            return rows.reshape(-1)[first - offset : first - offset + size], offset
    window = thread_buffer(layout.name, (size,), layout.dtype)
    copy_rows(rows, span, window[: count * layout.row_size].reshape(count, *layout.row_shape))
    return window, 0
