"""Runs an unrolled row function as one Mosaic GPU kernel, with a few rows for each thread.

XLA would write the scores, and for QDA the whitened rows, to the card's memory and read them back. Here only the
rows and the results cross it. They pass through shared memory, so that neighbouring threads touch neighbouring
addresses.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector
from jax.extend.mlir.dialects import math as functions
from jax.interpreters.mlir import make_ir_context

from jbayes.engine.backends.scalars import Step, Unrolled

THREADS = 128
_LOAD_BYTES = 16

_ANY_TYPE: dict[str, Any] = {
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "select_n": lambda which, no, yes: arith.select(which, yes, no),
}
_INTEGER: dict[str, Any] = {
    "add": arith.addi,
    "sub": arith.subi,
    "mul": arith.muli,
    "max": arith.maxsi,
    "min": arith.minsi,
    "shift_left": arith.shli,
    "shift_right_logical": arith.shrui,
}
_FLOAT: dict[str, Any] = {
    "div": arith.divf,
    "neg": arith.negf,
    "max": arith.maximumf,
    "min": arith.minimumf,
    "abs": functions.absf,
    "exp": functions.exp,
    "log": functions.log,
    "log1p": functions.log1p,
    "sqrt": functions.sqrt,
}
_CONTRACTED = {"add": arith.addf, "sub": arith.subf, "mul": arith.mulf}
_COMPARISONS = {
    "eq": ("OEQ", "eq"),
    "ne": ("UNE", "ne"),
    "lt": ("OLT", "slt"),
    "le": ("OLE", "sle"),
    "gt": ("OGT", "sgt"),
    "ge": ("OGE", "sge"),
}
# By NumPy's kinds of the operand and the result.
_CONVERSIONS = {
    "bi": arith.extui,
    "bf": arith.uitofp,
    "if": arith.sitofp,
    "uf": arith.uitofp,
    "fi": arith.fptosi,
    "fu": arith.fptoui,
}


def run(program: Unrolled, params: jax.Array, x: jax.Array, each: int) -> jax.Array:
    """The results for at least `THREADS * each` rows, of which a thread takes `each`.

    `params` is (G, P), for G equal groups of consecutive rows. If there are several, each is of whole blocks.
    """
    (count, d), block, result = x.shape, THREADS * each, program.result
    # In the order of their use, so that one load fetches several.
    used = [step.detail for step in program.steps.values() if step.name == "parameter"]
    packed = params[:, np.resize(used, -(-len(used) // THREADS) * THREADS)]
    size = packed.shape[1]

    def body(context: Any, parameters: Any, rows: Any, results: Any, shared: Sequence[Any]) -> None:
        # The last block overlaps the one before, so every block is full.
        first = arith.minui(_index(mosaic.utils.block_idx(), block), _index(count - block))
        start = arith.muli(arith.divui(first, _index(count // len(params))), _index(size))
        _Window(parameters, shared[0], start if len(params) > 1 else _index(0), size, 1, 0, 1).fetch()

        def window(column: int) -> _Window:
            return _Window(rows, shared[1], first, block, d, column, min(program.run, d - column))

        values = _emit(program, _in_turn(shared[0]), window)
        # One number for each row needs no staging, and may be of another type.
        target = _Window(results, shared[1] if result.ndim else None, first, block, result.size, 0, result.size)
        target.write([values[number] for number in result.flat])

    given = jax.ShapeDtypeStruct((packed.size,), x.dtype), jax.ShapeDtypeStruct((x.size,), x.dtype)
    out = jax.ShapeDtypeStruct((count * result.size,), program.steps[result.flat[0]].dtype)
    scratch = jax.ShapeDtypeStruct((size,), x.dtype), jax.ShapeDtypeStruct((block * staged_width(program),), x.dtype)
    with make_ir_context(), ir.Location.unknown():
        kernel = mosaic.as_gpu_kernel(body, (-(-count // block), 1, 1), (THREADS, 1, 1), given, out, scratch)
    return kernel(packed.ravel(), x.ravel()).reshape(count, *result.shape)


def staged_width(program: Unrolled) -> int:
    """The numbers of shared memory for each row. An odd stride keeps the threads of a warp in different banks."""
    return max(program.run, program.result.size) | 1


class _Window:
    """In shared memory, `width` columns from `column` on, of `count` rows from `first` on, of a flat matrix."""

    def __init__(self, matrix: Any, shared: Any, first: Any, count: int, stride: int, column: int, width: int) -> None:
        self.matrix, self.shared, self.count, self.stride, self.width = matrix, shared, count, stride, width
        self.columns, self.thread = range(column, column + width), mosaic.thread_idx()
        self._corner = arith.addi(arith.muli(first, _index(stride)), _index(column))

    def fetch(self) -> None:
        loaded = [memref.load(self.matrix, place) for place in self._shares(self._corner, self.stride)]
        mosaic.warpgroup_barrier()
        for value, place in zip(loaded, self._shares(_index(0), self.width | 1), strict=True):
            memref.store(value, self.shared, place)
        mosaic.warpgroup_barrier()

    def read(self, column: int) -> list[Any]:
        return [memref.load(self.shared, place) for place in self._own(column - self.columns.start)]

    def write(self, columns: Sequence[Sequence[Any]]) -> None:
        values: Iterator[Any] = itertools.cycle(columns[0])
        if self.shared is not None:
            mosaic.warpgroup_barrier()
            for column, own in enumerate(columns):
                for value, place in zip(itertools.cycle(own), self._own(column)):
                    memref.store(value, self.shared, place)
            mosaic.warpgroup_barrier()
            values = (memref.load(self.shared, place) for place in self._shares(_index(0), self.width | 1))
        for place, value in zip(self._shares(self._corner, self.stride), values, strict=False):
            memref.store(value, self.matrix, place)

    def _own(self, column: int) -> Iterator[list[Any]]:
        """Where a column of this thread's rows lies in shared memory."""
        for row in range(0, self.count, THREADS):
            yield [arith.addi(_index(self.thread, self.width | 1), _index(row * (self.width | 1) + column))]

    def _shares(self, corner: Any, stride: int) -> Iterator[list[Any]]:
        """The places of the numbers that this thread moves, in a matrix with this stride. Threads take turns."""
        gap, integer = stride - self.width, functools.partial(mosaic.c, ty=self.thread.type)
        for offset in range(0, self.count * self.width, THREADS):
            rows, rest = divmod(offset, self.width)
            more_rows = arith.divui(arith.addi(self.thread, integer(rest)), integer(self.width))
            varying = _index(arith.addi(self.thread, arith.muli(more_rows, integer(gap))))
            yield [arith.addi(arith.addi(corner, varying), _index(offset + rows * gap))]


def _index(value: Any, factor: int = 1) -> Any:
    index = ir.IndexType.get()
    value = mosaic.c(value, index) if isinstance(value, int) else arith.index_castui(index, value)
    return value if factor == 1 else arith.muli(value, _index(factor))


def _in_turn(shared: Any) -> Iterator[Any]:
    lanes = 8 * _LOAD_BYTES // shared.type.element_type.width
    kind = ir.VectorType.get((lanes,), shared.type.element_type)
    for start in range(0, shared.type.shape[0], lanes):
        loaded = vector.load(kind, shared, [_index(start)], alignment=_LOAD_BYTES)
        yield from (vector.extract(loaded, [], [lane]) for lane in range(lanes))


def _emit(program: Unrolled, parameters: Iterator[Any], window: Callable[[int], _Window]) -> dict[int, Any]:
    """Each step's value for each of the thread's rows, or one value if they share it."""
    values: dict[int, list[Any]] = {}
    fetched = None
    for number, step in program.steps.items():
        if step.name == "constant":
            # MLIR's integers have no sign, and are given as signed ones.
            value = (
                int(np.array(step.detail, step.dtype).view(f"i{step.dtype.itemsize}"))
                if step.dtype.kind == "u"
                else step.detail + 0
            )
            values[number] = [mosaic.c(value, _type(step.dtype))]
        elif step.name == "parameter":
            values[number] = [next(parameters)]
        elif step.name == "cell":
            if fetched is None or step.detail not in fetched.columns:
                fetched = window(step.detail - step.detail % program.run)
                fetched.fetch()
            values[number] = fetched.read(step.detail)
        else:
            given = [values[operand] for operand in step.operands]
            operation = _operation(step, program.steps[step.operands[-1]].dtype)
            rows = range(max(map(len, given)))
            values[number] = [operation(*(value[row % len(value)] for value in given)) for row in rows]
    return values


def _operation(step: Step, given: np.dtype) -> Callable[..., Any]:
    name, floats = step.name, given.kind == "f"
    if given.kind in "ub" and name in ("lt", "le", "gt", "ge", "max", "min"):
        raise NotImplementedError(f"{name} of unsigned integers or booleans")
    if name in _COMPARISONS:
        if floats:
            return functools.partial(arith.cmpf, arith.CmpFPredicate[_COMPARISONS[name][0]])
        return functools.partial(arith.cmpi, arith.CmpIPredicate[_COMPARISONS[name][1]])
    if name == "convert":
        return functools.partial(_CONVERSIONS[given.kind + step.dtype.kind], _type(step.dtype))
    if name == "not":
        return lambda x: arith.xori(x, mosaic.c(1 if given.kind == "b" else -1, x.type))
    if name == "is_finite":
        return lambda x: arith.cmpf(arith.CmpFPredicate.OLT, functions.absf(x), mosaic.c(math.inf, x.type))
    if floats and name in _CONTRACTED:
        return functools.partial(_CONTRACTED[name], fastmath=arith.FastMathFlags.contract)
    return (_ANY_TYPE | (_FLOAT if floats else _INTEGER))[name]


def _type(dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return (ir.F32Type if dtype.itemsize == 4 else ir.F64Type).get()
    return ir.IntegerType.get_signless(1 if dtype.kind == "b" else 8 * dtype.itemsize)
