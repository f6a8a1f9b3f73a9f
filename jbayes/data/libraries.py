"""What differs between the tables of pandas, Polars and Arrow, and a dict of columns."""

from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.arrays import FLOAT64
from jbayes.support.labels import listing

_FLOATS = {f"float{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)}
# What each type of number is read as. An integer may be null.
_NUMBERS = _FLOATS | {f"{sign}int{bits}": FLOAT64 for sign in ("", "u") for bits in (8, 16, 32, 64)}
_ARROW_NUMBERS = {pa.from_numpy_dtype(np.dtype(name)).id: dtype for name, dtype in _NUMBERS.items()}


class Stored:
    """A table in its library's own form. No column is touched until it is asked for."""

    names: list[str]
    n_rows: int
    # Equal for columns that `block` can read together.
    kinds: Sequence[Hashable]
    # Copying so many rows of a column takes as long as asking the library for that column.
    most_copied = 2048

    def column(self, position: int) -> Any:
        raise NotImplementedError

    def number_type(self, kind: Any) -> np.dtype | None:
        """The type that this kind of column is read as, or None unless it surely holds numbers."""
        raise NotImplementedError

    def numbers(self, column: Any, dtype: np.dtype) -> np.ndarray:
        """A `column` that has this `number_type`, with NaN for nulls."""
        return column

    def block(self, positions: list[int], n_rows: int, dtype: np.dtype) -> np.ndarray | None:
        """The first rows of columns of one kind, in one call. None if they are better read singly."""
        raise NotImplementedError


def stored(data: Any) -> Stored:
    if isinstance(data, Mapping):
        return _Dict(data)
    if hasattr(type(data), "iloc"):
        return _Pandas(data)
    data = data.collect() if hasattr(data, "collect_schema") and hasattr(data, "collect") else data
    if hasattr(data, "get_columns"):
        return _Polars(data)
    return _Arrow(data if isinstance(data, pa.Table | pa.RecordBatch) else pa.table(data))


class _Dict(Stored):
    def __init__(self, data: Mapping[Any, Any]) -> None:
        self.names, self._columns = list(map(str, data)), list(data.values())
        self.kinds = [own.dtype if type(own) is np.ndarray and own.ndim == 1 else None for own in self._columns]
        for name, column in data.items():
            if isinstance(column, str) or not isinstance(column, Sized):
                raise ValueError(f"column {name!r} is {column!r}, but must be a list: one row is [{column!r}]")
        if len(lengths := set(map(len, self._columns))) > 1:
            raise ValueError(f"the columns have different lengths: {listing(sorted(lengths))}")
        self.n_rows = max(lengths, default=0)

    def column(self, position: int) -> Any:
        return self._columns[position]

    def number_type(self, kind: Any) -> np.dtype | None:
        return kind if kind is not None and kind.kind in "iuf" else None

    def block(self, positions: list[int], n_rows: int, dtype: np.dtype) -> np.ndarray | None:
        return None if n_rows > self.most_copied else np.array([self._columns[at][:n_rows] for at in positions]).T


class _Pandas(Stored):
    most_copied = 16384

    def __init__(self, data: Any) -> None:
        self._data, self._labels, self.n_rows = data, data.columns.tolist(), len(data)
        self.names = list(map(str, self._labels))
        self._by_label = {*map(type, self._labels)} == {str} and data.columns.is_unique
        # Comparing categorical types would compare their categories.
        self.kinds = [kind if kind.kind in "biuf" else None for kind in data.dtypes.tolist()]

    def column(self, position: int) -> Any:
        # By its label, pandas finds it three times as fast.
        return self._data[self._labels[position]] if self._by_label else self._data.iloc[:, position]

    def number_type(self, kind: Any) -> np.dtype | None:
        if isinstance(kind, np.dtype):
            return kind if kind.kind != "b" else None
        return _NUMBERS.get(str(getattr(kind, "numpy_dtype", None)))

    def numbers(self, column: Any, dtype: np.dtype) -> np.ndarray:
        return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.to_numpy(dtype, na_value=np.nan)

    def block(self, positions: list[int], n_rows: int, dtype: np.dtype) -> np.ndarray | None:
        rows = self._data if n_rows == self.n_rows else self._data.iloc[:n_rows]
        is_run = positions == list(range(positions[0], positions[-1] + 1))
        if n_rows > self.most_copied and not (
            is_run and _is_one_array(rows.iloc[:1, positions[0] : positions[-1] + 1])
        ):
            return None
        if not is_run:
            rows = rows.take(positions, axis=1)
        elif len(positions) < len(self.names):
            rows = rows.iloc[:, positions[0] : positions[-1] + 1]
        nulls = {} if isinstance(self.kinds[positions[0]], np.dtype) else {"na_value": np.nan}
        return rows.to_numpy(dtype, **nulls)


def _is_one_array(frame: Any) -> bool:
    """Whether pandas can give these columns as a matrix without copying them."""
    return np.may_share_memory(frame.to_numpy(), frame.to_numpy())


class _Polars(Stored):
    def __init__(self, data: Any) -> None:
        self._data, self.names, self.n_rows = data, data.columns, len(data)
        self.kinds = list(map(type, data.dtypes))

    def column(self, position: int) -> Any:
        return self._data.to_series(position)

    def number_type(self, kind: Any) -> np.dtype | None:
        return _NUMBERS.get(kind.__name__.lower())

    def numbers(self, column: Any, dtype: np.dtype) -> np.ndarray:
        return column.to_numpy().astype(dtype, copy=False)

    def block(self, positions: list[int], n_rows: int, dtype: np.dtype) -> np.ndarray | None:
        if n_rows > self.most_copied:
            return None
        rows = self._data if n_rows == self.n_rows else self._data.head(n_rows)
        rows = rows if positions == list(range(len(self.names))) else rows[[self.names[at] for at in positions]]
        return rows.to_numpy().astype(dtype, copy=False)


class _Arrow(Stored):
    def __init__(self, data: pa.Table | pa.RecordBatch) -> None:
        self._data, self.names, self.n_rows = data, data.column_names, len(data)
        self.kinds = [kind.id for kind in data.schema.types]

    def column(self, position: int) -> Any:
        column = self._data.column(position)
        return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])

    def number_type(self, kind: Any) -> np.dtype | None:
        return _ARROW_NUMBERS.get(kind)

    def numbers(self, column: Any, dtype: np.dtype) -> np.ndarray:
        whole = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return whole.to_numpy(zero_copy_only=False).astype(dtype, copy=False)

    def block(self, positions: list[int], n_rows: int, dtype: np.dtype) -> np.ndarray | None:
        if n_rows > self.most_copied:
            return None
        rows = self._data if positions == list(range(len(self.names))) else self._data.select(positions)
        rows = rows if n_rows == self.n_rows else rows.slice(0, n_rows)
        if isinstance(rows, pa.Table):
            rows = batches[0] if len(batches := rows.to_batches()) == 1 else rows.combine_chunks().to_batches()[0]
        try:
            # Arrow would round integers to float32 to make room for NaN.
            tensor = rows.to_tensor(null_to_nan=pa.types.is_floating(rows.schema.field(0).type), row_major=False)
        except (pa.ArrowTypeError, pa.ArrowNotImplementedError):
            return None
        return tensor.to_numpy().astype(dtype, copy=False)
