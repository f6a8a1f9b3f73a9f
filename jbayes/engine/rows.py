"""Host data as rows that can be read a chunk at a time, whatever their layout."""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.engine.sparse import SparseRows, is_sparse

# JAX reads a NumPy buffer in place only if it starts at a multiple of this many bytes.
ALIGNMENT = 64
_thread = threading.local()


class Columns:
    """A matrix held as separate columns, as frames hold it."""

    def __init__(self, columns: Sequence[np.ndarray]) -> None:
        self.columns = columns
        self.shape = (len(columns[0]), len(columns))
        self.dtype = np.result_type(*{column.dtype for column in columns})

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.array([column[rows] for column in self.columns]).T

    @functools.cached_property
    def addresses(self) -> tuple[np.ndarray, list[int]]:
        """Where each column starts in memory, and the indices of those that cannot be read from there as `dtype`."""
        shape, columns = self.shape[:1], self.columns
        odd = [
            at
            for at, own in enumerate(columns)
            if (own.dtype, own.shape, own.flags.c_contiguous) != (self.dtype, shape, True)
        ]
        return np.array([column.ctypes.data for column in columns], np.intp), odd

    def __reduce__(self) -> tuple[Any, ...]:
        # Addresses mean nothing in a copy.
        return Columns, (self.columns,)


class Scattered:
    """An array whose leading axes cannot be merged into one without copying it all."""

    def __init__(self, array: np.ndarray, batch_ndim: int) -> None:
        self._array = array
        self._batch = array.shape[:batch_ndim]
        self.shape = (math.prod(self._batch), *array.shape[batch_ndim:])
        self.dtype = array.dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        flat = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        return self._array[np.unravel_index(flat, self._batch)]


class Combined:
    """Rows computed one by one from other rows, as they are read."""

    def __init__(self, function: Callable[..., np.ndarray], *sources: "Rows") -> None:
        self._function, self._sources = function, sources
        empty = self[slice(0, 0)]
        self.shape: tuple[int, ...] = (sources[0].shape[0], *empty.shape[1:])
        self.dtype = empty.dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self._function(*(source[rows] for source in self._sources))


Rows = np.ndarray | Columns | Scattered | Combined | SparseRows


def as_rows(array: Any, batch_ndim: int) -> Rows:
    """`array` with its first `batch_ndim` axes seen as one."""
    if is_sparse(array):
        return SparseRows(array)
    try:
        return array.reshape((math.prod(array.shape[:batch_ndim]), *array.shape[batch_ndim:]), copy=False)
    except ValueError:
        return Scattered(array, batch_ndim)


def is_column_major(rows: Rows) -> bool:
    if isinstance(rows, np.ndarray):
        return rows.ndim == 2 and rows.shape[0] > 1 and 0 < abs(rows.strides[0]) < abs(rows.strides[1])
    return isinstance(rows, Columns)


def take_rows(rows: Rows, indices: np.ndarray) -> np.ndarray:
    """`rows[indices]`, laid out by rows."""
    if isinstance(rows, np.ndarray) and rows.flags.c_contiguous:
        return rows.take(indices, axis=0)
    return np.ascontiguousarray(rows[indices])


def take_columns(rows: Rows, indices: np.ndarray) -> Rows:
    """`rows[:, indices]`, without copying all rows at once."""
    if isinstance(rows, Columns) and (chosen := Columns([rows.columns[at] for at in indices])).dtype == rows.dtype:
        return chosen
    return Combined(lambda chunk: chunk.take(indices, axis=1), rows)


def put_rows(array: np.ndarray, where: slice | np.ndarray, values: np.ndarray) -> None:
    """`array[where] = values`."""
    if isinstance(where, slice) or array.ndim == 1 or not array.flags.c_contiguous:
        array[where] = values
    else:
        # NumPy scatters a row much faster as one opaque item.
        row = np.dtype((np.void, array[:1].nbytes))
        array.reshape(-1).view(row)[where] = np.ascontiguousarray(values, array.dtype).reshape(-1).view(row)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype, order: Any = "C") -> np.ndarray:
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT, order=order)


def thread_buffer(name: Hashable, shape: tuple[int, ...], dtype: np.dtype, order: Any = "C") -> np.ndarray:
    """This thread's aligned array of that name. Its memory is kept, because fresh pages cost more than a copy."""
    buffers, needed = _thread.__dict__.setdefault("buffers", {}), math.prod(shape) * dtype.itemsize
    if name not in buffers or len(buffers[name]) < needed:
        buffers[name] = aligned_empty((needed,), np.dtype(np.uint8))
        buffers[name][:] = 0
    return np.ndarray(shape, dtype, buffers[name], order=order)


def copy_rows(rows: Rows, span: slice, out: np.ndarray) -> None:
    if isinstance(rows, Columns):
        for column, target in zip(rows.columns, out.T, strict=True):
            target[...] = column[span]
    else:
        out[...] = rows[span]


class Layout(NamedTuple):
    """How one input's rows lie in memory, and the `dtype` in which a row function takes them."""

    name: str
    row_shape: tuple[int, ...]
    dtype: np.dtype
    column_major: bool
    # The type in which code that converts as it reads can take the rows.
    source: np.dtype
    # Whether each column is an array of its own.
    separate: bool = False

    @classmethod
    def of(cls, name: str, rows: Rows, dtype: np.dtype) -> "Layout":
        readable = rows.dtype.isnative and (rows.dtype.kind in "iu" or rows.dtype.char in "fd")
        source = rows.dtype if readable else dtype
        return cls(name, rows.shape[1:], dtype, is_column_major(rows), source, isinstance(rows, Columns))

    @property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    def window_shape(self, chunk: int) -> tuple[int, ...]:
        if self.column_major:
            return self.row_size, chunk
        return (chunk * self.row_size + ALIGNMENT // self.dtype.itemsize,)
