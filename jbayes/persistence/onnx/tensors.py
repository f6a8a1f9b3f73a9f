"""One row's arrays, held for a whole tile of rows.

A tensor has the rows on its last axis, so that ONNX Runtime's loops are long however few the classes and features.
Changes of shape cost nothing until an operation needs them, and broadcasting is left to that operation.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.persistence.onnx.graph import Graph, ints, type_code

Shape = tuple[int, ...]
# The length of the axis of rows, as Reshape takes it.
ROWS = -1


class Value(NamedTuple):
    """An array of `shape`, of which only `dims` is stored: that has a 1 along each axis that is only repeated.

    `data` is a constant of shape `dims`, or names a tensor of shape `held`.
    """

    data: Any
    dtype: np.dtype
    shape: Shape
    dims: Shape
    held: Shape = ()

    @staticmethod
    def constant(array: Any, dtype: Any = None) -> "Value":
        array = np.asarray(array, dtype)
        return Value(array, array.dtype, array.shape, array.shape)

    @staticmethod
    def stored(name: str, dtype: Any, shape: Sequence[int], by_row: bool) -> "Value":
        return Value(name, np.dtype(dtype), tuple(shape), tuple(shape), (*shape, ROWS if by_row else 1))

    @property
    def known(self) -> bool:
        return not isinstance(self.data, str)

    @property
    def by_row(self) -> bool:
        return ROWS in self.held

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def seen_as(self, shape: Sequence[int], dims: Sequence[int]) -> "Value":
        return self._replace(data=self.data.reshape(dims) if self.known else self.data, shape=(*shape,), dims=(*dims,))

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> "Value":
        """Its own axes become the increasing `axes` of `shape`."""
        own = dict(zip(axes, self.dims, strict=True))
        return self.seen_as(shape, [own.get(axis, 1) for axis in range(len(shape))])


def _long(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


class Tensors(Graph):
    # Names the number of rows in the tile at hand.
    rows = ""

    def node(self, op: str, dtype: Any, shape: Sequence[int], by_row: bool, *inputs: Any, **attributes: Any) -> Value:
        name = self.add(op, *inputs, size=math.prod(shape) * by_row, **attributes)
        return Value.stored(name, dtype, shape, by_row)

    def permuted(self, tensor: str, order: Shape, dtype: Any, shape: Sequence[int], by_row: bool = True) -> Value:
        """A Transpose, whose result has `shape` and then the rows.

        The idle Reshape keeps ONNX Runtime from moving it to wider numbers, and from fusing it into a product that
        older releases lack for float64.
        """
        moved = self.add("Transpose", tensor, perm=order)
        return self.node("Reshape", dtype, shape, by_row, moved, ints(*shape, ROWS if by_row else 1))

    def tensor(self, x: Value, held: Sequence[int]) -> Any:
        """What is stored of x, in this shape."""
        if x.known:
            return x.data.reshape(held)
        return x.data if x.held == tuple(held) else self.add("Reshape", x.data, ints(*held))

    def lanes(self, x: Value, dims: Sequence[int]) -> Any:
        """What is stored of x, as `dims` and then the rows, or 1 if all rows share it."""
        return self.tensor(x, (*dims, ROWS if x.by_row else 1))

    def filled(self, x: Value, by_row: bool = False) -> Value:
        """With every element stored, and if `by_row`, for each row."""
        if x.dims == x.shape and x.by_row >= by_row:
            return x
        if x.known and not by_row:
            return Value.constant(np.broadcast_to(x.data, x.shape))
        target = self.add("Concat", ints(*x.shape), self.rows, axis=0) if by_row else ints(*x.shape, 1)
        return self.node("Expand", x.dtype, x.shape, by_row or x.by_row, self.lanes(x, x.dims), target)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if _long(shape) != _long(x.shape):
            return x.seen_as(shape, [1] * len(shape)) if not _long(x.dims) else self.filled(x).seen_as(shape, shape)
        kept = (own for own, size in zip(x.dims, x.shape, strict=True) if size != 1)
        return x.seen_as(shape, [1 if size == 1 else next(kept) for size in shape])

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        shape, dims = [x.shape[axis] for axis in order], [x.dims[axis] for axis in order]
        if x.known:
            return x._replace(data=x.data.transpose(order)).seen_as(shape, dims)
        if (moved := [axis for axis in order if x.dims[axis] != 1]) != sorted(moved):
            perm = (*map(sorted(moved).index, moved), len(moved))
            x = self.permuted(self.lanes(x, _long(x.dims)), perm, x.dtype, _long(dims), x.by_row)
        return x.seen_as(shape, dims)

    def slice(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        shape = (*x.shape[:axis], count := len(range(start, stop, step)), *x.shape[axis + 1 :])
        dims = (*x.dims[:axis], min(count, x.dims[axis]), *x.dims[axis + 1 :])
        if dims != x.dims and x.known:
            x = x._replace(data=x.data[(slice(None),) * axis + (slice(start, stop, step),)])
        elif dims != x.dims:
            bounds = map(ints, (start, stop, len(_long(x.dims[:axis])), step))
            sizes = [new for new, old in zip(dims, x.dims, strict=True) if old != 1]
            x = self.node("Slice", x.dtype, sizes, x.by_row, self.lanes(x, _long(x.dims)), *bounds)
        return x.seen_as(shape, dims)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts := [part for part in parts if part.size]) == 1:
            return parts[0]
        if all(part.known for part in parts):
            return Value.constant(np.concatenate([self.filled(part).data for part in parts], axis))
        first, by_row = parts[0], any(part.by_row for part in parts)
        shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
        tensors = [self.lanes(self.filled(part, by_row), part.shape) for part in parts]
        return self.node("Concat", first.dtype, shape, by_row, *tensors, axis=axis)

    def map(self, op: str, dtype: Any, *operands: Value, **attributes: Any) -> Value:
        """An elementwise operation, of arrays that have one rank or none."""
        shape, dims = (np.broadcast_shapes(*(getattr(x, name) for x in operands)) for name in ("shape", "dims"))
        tensors = []
        for x in operands:
            own = [length for length, whole in zip(x.dims, dims, strict=False) if whole != 1]
            own = own[next((at for at, length in enumerate(own) if length != 1), len(own)) :]
            tensors.append(self.tensor(x, ()) if x.known and not own else self.lanes(x, own))
        result = self.node(op, dtype, _long(dims), any(x.by_row for x in operands), *tensors, **attributes)
        return result.seen_as(shape, dims)

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.known:
            return x._replace(data=x.data.astype(dtype), dtype=np.dtype(dtype))
        return x if x.dtype == dtype else self.map("Cast", dtype, x, to=type_code(dtype))

    def product(self, a: Value, b: Value) -> Value:
        """(B, M, K) times (B, K, N)."""
        (count, m, k), n = a.shape, b.shape[2]
        if k == 1:
            return self.map("Mul", a.dtype, a, b)
        if a.by_row and not b.by_row:
            flipped = self.product(self.transpose(b, (0, 2, 1)), self.transpose(a, (0, 2, 1)))
            return self.transpose(flipped, (0, 2, 1))
        if a.by_row and min(m, n) == 1:
            terms = self.map("Mul", a.dtype, self.reshape(a, (count, m, k, 1)), self.reshape(b, (count, 1, k, n)))
            return self.reduce("ReduceSum", terms, 2)
        if a.by_row:
            moved = [self.add("Transpose", self.lanes(self.filled(x), x.shape), perm=(3, 0, 1, 2)) for x in (a, b)]
            stacks = (
                self.add("Reshape", moved[0], ints(ROWS, count, m, k)),
                self.add("Reshape", moved[1], ints(ROWS, count, k, n)),
            )
            return self.permuted(self.add("MatMul", *stacks), (1, 2, 3, 0), a.dtype, (count, m, n))
        # A matrix that the whole batch shares is stored once.
        a, b = (self.filled(x.seen_as((x.dims[0], *x.shape[1:]), x.dims)) for x in (a, b))
        dims, last = (max(a.shape[0], b.shape[0]), m, n), ROWS if b.by_row else n
        left, right = self.tensor(a, (*_long(a.shape[:1]), m, k)), self.tensor(b, (*_long(b.shape[:1]), k, last))
        name, held = self.add("MatMul", left, right, size=math.prod(dims) * b.by_row), (*_long(dims[:1]), m, last)
        if b.by_row and n > 1:
            name = self.add("Reshape", name, ints(*(held := (*_long(dims), ROWS))))
        return Value(name, a.dtype, (count, m, n), dims, held)

    def reduce(self, op: str, x: Value, axis: int) -> Value:
        """ReduceSum, ReduceProd, ReduceMax, ReduceMin, ArgMax or ArgMin, of numbers."""
        shape, dims = (*x.shape[:axis], *x.shape[axis + 1 :]), (*x.dims[:axis], *x.dims[axis + 1 :])
        count, before, after = x.shape[axis], math.prod(dims[:axis]), math.prod(dims[axis:])
        if count == 1 and op.startswith("Reduce"):
            return x.seen_as(shape, dims)
        x = self.reshape(self.filled(x.seen_as((*dims[:axis], count, *dims[axis:]), x.dims)), (before, count, after))
        if op == "ReduceSum" and x.dtype.kind == "f":
            # ONNX Runtime sums a short axis several times as fast in a product.
            ones = Value.constant(np.ones(count, x.dtype)).broadcast((before, 1, count), [2])
            return self.product(ones, x).seen_as(shape, dims)
        operands, at = [self.lanes(x, (*_long([before]), count, *_long([after])))], int(before > 1)
        options = {"axis": at} if op.startswith("Arg") else {} if op == "ReduceSum" else {"axes": (at,)}
        operands += [ints(at)] * (not options)
        dtype = np.int64 if op.startswith("Arg") else x.dtype
        result = self.node(op, dtype, _long([before, after]), x.by_row, *operands, keepdims=0, **options)
        return result.seen_as(shape, dims)

    def take(self, table: Value, index: Value) -> Value:
        """`table[index]`, for indices that are in range."""
        (count, *rest), index_dims = table.shape, _long(index.dims)
        shape, dims = (*index.shape, *rest), (*index.dims, *table.dims[1:])
        if table.dims[0] == 1:
            return table.seen_as(shape, (*[1] * len(index.shape), *table.dims[1:]))
        if index.known and np.array_equal(index.data.ravel(), np.arange(count)):
            return table.seen_as(shape, dims)
        width, n = math.prod(table.dims[1:]), math.prod(index_dims)
        if not index.by_row:
            cells = self.lanes(table, (count, *_long(table.dims[1:])))
            found = self.node("Gather", table.dtype, _long(dims), table.by_row, cells, self.tensor(index, index_dims))
        elif table.by_row:
            places = self.filled(index.seen_as((n, width), (n, 1)))
            cells, places = self.lanes(table, (count, *_long([width]))), self.lanes(places, (n, *_long([width])))
            found = self.node("GatherElements", table.dtype, (n, *_long([width])), True, cells, places, axis=0)
        elif width == 1:
            # For single numbers this is five times as fast as Gather.
            name = self.add("GatherElements", self.tensor(table, (count,)), self.tensor(index, (ROWS,)))
            found = self.node("Reshape", table.dtype, index_dims, True, name, ints(*index_dims, ROWS))
        else:
            taken = self.add("Gather", self.tensor(table, (count, width)), self.lanes(index, _long([n])))
            perm = (0, 2, 1) if n > 1 else (1, 0)
            found = self.permuted(taken, perm, table.dtype, _long([n, width]))
        return found.seen_as(shape, dims)
