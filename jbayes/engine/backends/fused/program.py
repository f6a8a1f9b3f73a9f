"""When the fused kernel applies, and how host rows reach it."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.engine import plan
from jbayes.engine.backends.backend import Backend, Program, RowFunction
from jbayes.engine.backends.fused import machine
from jbayes.engine.backends.fused.graph import DeclinedError, Node
from jbayes.engine.backends.fused.loops import Kernel, Port, Tiling
from jbayes.engine.backends.fused.schedule import Schedule
from jbayes.engine.backends.fused.tracing import Tracer
from jbayes.engine.rows import Columns, Layout, Rows, aligned_empty, copy_rows, thread_buffer
from jbayes.engine.workers import CodeCache, core_count, spans

# Wider results are written by rows, even for a frame: so many streams would crowd the cache.
_MOST_COLUMNS = 64
# A chunk takes at least so many cycles, to repay a thread, and at most so many, to let an interrupt in.
_FEWEST_CYCLES, _MOST_CYCLES = 400_000, 100_000_000
# About a third of the L1 cache, and the whole of the L2 cache.
_WIDEST_BYTES, _CACHED_PARAMETER_BYTES = 12 << 10, 1 << 20
_MOST_SCRATCH_BYTES = 64 << 20
# A gather's offsets have 32 bits.
_LARGEST_ARRAY_BYTES = 1 << 31
_MOST_INSTRUCTIONS, _LONGEST_GATHERED_RUN = 40_000, 40
_log = logging.getLogger("jbayes")


class Fused(Backend):
    """Compiles a row function from its trace for a tile of one row.

    It takes the primitives in `operations.OPERATIONS`, reductions, products, gathers, scans and changes of shape.
    """

    name = "fused"

    def for_host(
        self, function: RowFunction, params: Any, layouts: tuple[Layout, ...], tile: int, packed: bool
    ) -> Program | None:
        if plan.for_gpu():
            return None
        leaves, structure = jax.tree.flatten(params)
        arrays = list(map(np.asarray, leaves))
        key = function, structure, tuple((array.shape, array.dtype) for array in arrays), layouts
        compiled = _compiled(*key, _host())
        return compiled and _Program(compiled, arrays, layouts)


def _host() -> machine.Machine | None:
    try:
        return machine.host()
    except (ImportError, OSError, RuntimeError):
        return None


class Written(NamedTuple):
    """A row function as LLVM source."""

    kernel: Kernel
    constants: list[np.ndarray]
    outputs: dict[str, jax.ShapeDtypeStruct]
    by_columns: bool
    tile: int
    # For one row.
    cycles: float
    row_bytes: int


class _Compiled(NamedTuple):
    written: Written
    library: machine.Library
    prepare: Any
    run: Any


def _build(
    function: RowFunction, structure: Any, shapes: Any, layouts: tuple[Layout, ...], target: machine.Machine | None
) -> _Compiled | None:
    if target is None:
        _log.debug("XLA is used, because llvmlite cannot be loaded")
        return None
    traced = trace(function, structure.unflatten([jax.ShapeDtypeStruct(*each) for each in shapes]), layouts)
    try:
        written = write(*traced, layouts, target)
        library = machine.Library(written.kernel.source, target)
    except DeclinedError as reason:
        _log.debug("XLA is used, and not the fused kernel: %s", reason)
        return None
    except Exception as error:
        # A new JAX may trace to forms that are not foreseen here.
        _log.warning("the fused CPU kernel failed, so XLA is used: %r", error)
        return None
    n_ports = len(layouts) + len(written.outputs)
    return _Compiled(written, library, library.function("prepare", 2), library.function("run", 3 + n_ports))


_compiled = CodeCache(_build, 256)


def trace(function: RowFunction, params: Any, layouts: tuple[Layout, ...]) -> tuple[Any, dict[str, Any]]:
    """The jaxpr for one row, and the shapes of its results."""
    row = [jax.ShapeDtypeStruct((1, *layout.row_shape), layout.dtype) for layout in layouts]

    def of_row(params: Any, row: list[jax.Array]) -> Any:
        return function(params, {layout.name: cells for layout, cells in zip(layouts, row, strict=True)})

    staged = jax.jit(of_row).trace(params, row)
    # Newer versions of JAX keep some functions whole, until they are asked for the primitives.
    return getattr(staged, "lojax", staged).jaxpr, staged.out_info


def write(jaxpr: Any, outputs: dict[str, Any], layouts: tuple[Layout, ...], target: machine.Machine) -> Written:
    """Raises `DeclinedError` for what XLA must do, or would do sooner."""
    parameters = jaxpr.in_avals[: -len(layouts)]
    graph = Tracer(len(parameters))
    arguments = [graph.node("array", each.shape, each.dtype, detail=at) for at, each in enumerate(parameters)]
    inputs = [graph.node("input", [each.row_size], each.source, detail=at) for at, each in enumerate(layouts)]
    for node, layout in zip(inputs, layouts, strict=True):
        arguments.append(graph.reshape(graph.convert(node, layout.dtype), (1, *layout.row_shape)))
    results = [graph.reshape(node, (node.size,)) for node in graph.run(jaxpr, arguments)]
    schedule = Schedule(graph.nodes.values(), results)
    held = [node for node in schedule.nodes if node.op == "array" or node in schedule.stored]
    if jaxpr.effects or any(node.size * node.dtype.itemsize >= _LARGEST_ARRAY_BYTES for node in held):
        raise DeclinedError("it has side effects, or an array is too large")
    if any(_run_of(node) > _LONGEST_GATHERED_RUN for node in schedule.nodes if node.op == "gather"):
        raise DeclinedError("it looks up long runs of numbers, which XLA copies whole")
    by_columns = layouts[0].separate and all(out.ndim <= 2 and out.size <= _MOST_COLUMNS for out in outputs.values())
    lanes = target.vector_bytes // max(layouts[0].dtype.itemsize, 4)
    tiling = _tiling(schedule, lanes, target.registers)
    ports = [Port(node, layout.column_major) for node, layout in zip(inputs, layouts, strict=True)]
    kernel = Kernel(schedule, ports, [Port(node, by_columns and node.size > 1) for node in results], tiling)
    if kernel.length > _MOST_INSTRUCTIONS or kernel.bytes["%scratch"] > _MOST_SCRATCH_BYTES:
        raise DeclinedError("it is too long, or a row needs too much memory")
    row_bytes = sum(node.size * node.dtype.itemsize for node in (*inputs, *results))
    # About three instructions a cycle, and eight bytes of memory.
    cycles = schedule.work / (3 * lanes) + row_bytes / 8
    return Written(kernel, graph.constants, dict(sorted(outputs.items())), by_columns, tiling.rows, cycles, row_bytes)


def _run_of(gather: Node) -> int:
    """How many neighbouring numbers it takes for each index."""
    return math.prod(gather.shape[axis] for axis, _ in gather.detail[-1].steps)


def _tiling(schedule: Schedule, lanes: int, registers: int) -> Tiling:
    """More groups of rows share each load of a parameter, and fewer keep a tile's values in the nearest cache."""
    groups = registers // 8
    sizes = [node.size * node.dtype.itemsize * lanes * groups for node in schedule.stored if node.by_row]
    parameters = sum(node.size * node.dtype.itemsize for node in schedule.nodes if node.op == "array")
    crowded = max(sizes, default=0) > _WIDEST_BYTES and parameters < _CACHED_PARAMETER_BYTES
    return Tiling(lanes, max(groups // 2, 2) if crowded else groups, registers * 3 // 4)


class _Program:
    def __init__(self, compiled: _Compiled, parameters: list[np.ndarray], layouts: tuple[Layout, ...]) -> None:
        self._compiled, self._layouts, self._written = compiled, layouts, compiled.written
        self.outputs, self.order = self._written.outputs, "F" if self._written.by_columns else "C"
        # The code reads these by their addresses, so they are held for as long as it can run.
        self._arrays = [np.asarray(each, order="C") for each in (*parameters, *self._written.constants)]
        self._pointers = np.array([each.ctypes.data for each in self._arrays], np.uintp)
        self._table = aligned_empty((self._written.kernel.bytes["%table"],), np.dtype(np.uint8))
        self._shared = self._pointers.ctypes.data, self._table.ctypes.data
        compiled.prepare(*self._shared, 0)

    def spans(self, count: int, cores: int | None = None) -> Iterator[slice]:
        tile, cycles, cores = self._written.tile, self._written.cycles, cores or core_count()
        most = min(plan.chunk_rows(tile, self._written.row_bytes), _MOST_CYCLES / cycles)
        parts = max(min(cores, int(count * cycles / _FEWEST_CYCLES)), 1)
        if count > most * parts:
            # Equal chunks, and as many for each core.
            parts = cores * math.ceil(count / most / cores)
        return spans(count, max(math.ceil(count / parts / tile), 1) * tile)

    def __call__(
        self, inputs: Mapping[str, Rows], span: slice, into: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        count = span.stop - span.start
        # The code computes whole tiles, so fewer rows go through buffers of that size.
        size = max(count, self._written.tile)
        places = [_place_of(inputs[layout.name], span, layout, size) for layout in self._layouts]
        results, copied = {}, []
        for name, out in self.outputs.items():
            result = into[name][span] if into and name in into else None
            if result is None or size > count or not self._can_write(result, (count, *out.shape[1:]), out.dtype):
                buffer = thread_buffer(("result", name), (size, *out.shape[1:]), out.dtype, self.order)
                copied += [] if result is None else [(result, buffer[:count])]
                result = buffer
            places.append(_columns_of(result) if self.order == "F" and out.size > 1 else result)
            results[name] = result[:count]
        scratch = thread_buffer("scratch", (self._written.kernel.bytes["%scratch"],), np.dtype(np.uint8))
        self._compiled.run(*self._shared, *[each.ctypes.data for each in (scratch, *places)], size)
        for result, computed in copied:
            np.copyto(result, computed)
        return results

    def _can_write(self, result: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> bool:
        laid_out = result.flags.c_contiguous if self.order == "C" else result.strides[0] == result.itemsize
        return laid_out and result.flags.writeable and (result.shape, result.dtype) == (shape, dtype)


def _columns_of(matrix: np.ndarray) -> np.ndarray:
    return matrix.ctypes.data + matrix.strides[1] * np.arange(matrix.shape[1], dtype=np.intp)


def _place_of(rows: Rows, span: slice, layout: Layout, size: int) -> np.ndarray:
    """An array of `size` rows that starts with `rows[span]`, or its columns' addresses. Copies only if it must."""
    count, dtype = span.stop - span.start, layout.source
    if not 0 <= span.start <= span.stop <= rows.shape[0] or rows.shape[1:] != layout.row_shape:
        raise ValueError(f"{layout.name} has shape {rows.shape}, and so not the rows that this code would read")
    if count == size and rows.dtype == dtype:
        if isinstance(rows, Columns) and layout.column_major:
            addresses, odd = rows.addresses[0] + span.start * dtype.itemsize, rows.addresses[1]
            if odd:
                copies = thread_buffer(layout.name, (size, len(odd)), dtype, "F")
                copy_rows(Columns([rows.columns[at] for at in odd]), span, copies)
                addresses[odd] = _columns_of(copies)
            return addresses
        if isinstance(rows, np.ndarray):
            own = rows[span]
            if own.strides[0] == dtype.itemsize if layout.column_major else own.flags.c_contiguous:
                return _columns_of(own) if layout.column_major else own
    window = thread_buffer(layout.name, (size, *layout.row_shape), dtype, "F" if layout.column_major else "C")
    copy_rows(rows, span, window[:count])
    window[count:] = 0
    return _columns_of(window) if layout.column_major else window
