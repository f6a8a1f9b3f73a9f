"""Tables and arrays in memory, of any library."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.arrays import as_numbers, host_dtype
from jbayes.data.columns import CellError, arrow_column, encode_labels, is_categorical, number_column
from jbayes.data.header import Header
from jbayes.data.libraries import stored
from jbayes.data.lists import list_matrix, list_width, side_by_side
from jbayes.data.screening import SCREENED_ROWS, may_identify
from jbayes.engine.rows import Columns, Combined, Rows, take_columns
from jbayes.engine.sparse import SparseRows, is_sparse
from jbayes.support.labels import Label
from jbayes.support.limits import Limit


def is_frame(data: Any) -> bool:
    # A single column (a Series, a ChunkedArray) speaks Arrow too, but has one type.
    speaks_arrow = hasattr(data, "__arrow_c_stream__") and (
        hasattr(type(data), "columns") or not {"dtype", "type"} & set(dir(type(data)))
    )
    return (isinstance(data, Mapping) and not is_sparse(data)) or speaks_arrow or hasattr(data, "collect_schema")


def refuse_named(value: Any, name: str, order: str) -> None:
    """Raise for a table or Series where values are taken by position, so that its names are not ignored."""
    if is_frame(value) or hasattr(value, "iloc"):
        raise ValueError(
            f"{name} is a {type(value).__name__}, whose names would be lost: pass an array ordered as the {order}"
        )


class Frame(Header):
    """A pandas, Polars or Arrow table, or a dict of columns. Only the columns that are used get converted."""

    def __init__(self, data: Any) -> None:
        self._table = stored(data)
        super().__init__(self._table.names)
        self._number_types = {kind: self._table.number_type(kind) for kind in set(self._table.kinds)}
        self._columns: dict[int, Any] = {}
        self._matrices: dict[int, np.ndarray] = {}

    def column(self, name: str) -> Any:
        return self._column(self.positions([name])[0])

    def _column(self, position: int) -> Any:
        if (column := self.elements.get(position)) is None:
            if position not in self._columns:
                self._columns[position] = self._table.column(position)
            return self._columns[position]
        return self._lists(column)[:, position - self.lists[column].start]

    def _subject(self, position: int) -> str:
        return f"column {self.names[position]!r}"

    def _lists(self, position: int) -> np.ndarray:
        if position not in self._matrices:
            width = len(self.lists[position])
            self._matrices[position] = list_matrix(self._column(position), self._subject(position), width)
        return self._matrices[position]

    def _holds_numbers(self, position: int) -> bool:
        """Whether its type alone says so."""
        return position in self.elements or self._number_types[self._table.kinds[position]] is not None

    def list_width(self, position: int) -> int | None:
        return None if self._holds_numbers(position) else list_width(self._column(position), self._subject(position))

    def numbers(self, position: int) -> np.ndarray:
        """A column, with NaN for nulls."""
        column = self._column(position)
        if position not in self.elements and (dtype := self._number_types[self._table.kinds[position]]) is not None:
            return self._table.numbers(column, dtype)
        return number_column(column, self._subject(position))

    def matrix(self, positions: Sequence[int]) -> Rows:
        """Columns as numbers. Few rows are copied, which is quicker than asking the library for each column."""
        if self.elements and self.elements.keys() & positions:
            return self._with_lists(positions)
        if not positions:
            return np.empty((len(self), 0))
        if not (blocks := self._blocks(positions, len(self))):
            return Columns([self.numbers(at) for at in positions])
        if len(blocks[0][0]) == len(positions):
            return blocks[0][1]
        rest = set(range(len(positions))).difference(*(indices for indices, _ in blocks))
        blocks += [([index], self.numbers(positions[index])[:, None]) for index in sorted(rest)]
        if len(self) > self._table.most_copied:
            columns = {index: own for indices, block in blocks for index, own in zip(indices, block.T, strict=True)}
            return Columns([columns[index] for index in range(len(positions))])
        rows = np.empty((len(self), len(positions)), np.result_type(*{block.dtype for _, block in blocks}), "F")
        for indices, block in blocks:
            rows[:, indices] = block
        return rows

    def _blocks(self, positions: Sequence[int], n_rows: int) -> list[tuple[list[int], np.ndarray]]:
        """The first rows of the columns that the library can read together, each with their indices in `positions`."""
        groups, kinds, blocks = defaultdict(list), self._table.kinds, []
        for index, at in enumerate(positions):
            groups[kinds[at]].append(index)
        for kind, indices in groups.items():
            if n_rows and (dtype := self._number_types[kind]) is not None:
                blocks.append((indices, self._table.block([positions[index] for index in indices], n_rows, dtype)))
        return [(indices, block) for indices, block in blocks if block is not None]

    def _with_lists(self, positions: Sequence[int]) -> Rows:
        """A lone column of lists is its own matrix. With others it is copied a chunk at a time."""
        blocks: list[Rows] = []
        for column, run in itertools.groupby(positions, self.elements.get):
            if column is None:
                blocks.append(self.matrix(list(run)))
            elif (wanted := list(run)) == list(own := self.lists[column]):
                blocks.append(self._lists(column))
            else:
                blocks.append(take_columns(self._lists(column), np.subtract(wanted, own.start)))
        if len(blocks) == 1:
            return blocks[0]
        dtype = np.result_type(*(host_dtype(block.dtype) for block in blocks))
        return Combined(functools.partial(side_by_side, dtype), *blocks)

    def categories(self, position: int, limit: Limit | None) -> tuple[np.ndarray, tuple[Label, ...]]:
        """Each row's index among a column's sorted values, and those values."""
        return encode_labels(self._column(position), None, self._subject(position), limit)

    def samples(self, positions: Sequence[int]) -> dict[int, tuple[str, pa.ChunkedArray]]:
        """The name and first cells of those of these columns that may be identifiers."""
        columns, plain = [at for at in positions if at not in self.elements], set()
        for indices, block in self._blocks(columns, len(self) if len(self) <= SCREENED_ROWS else 2):
            for index, first, second in zip(indices, block[0].tolist(), block[:2][-1].tolist(), strict=True):
                if not may_identify(self.names[columns[index]], first, second):
                    plain.add(columns[index])

        def head(at: int) -> pa.ChunkedArray:
            column = self._column(at)
            if len(self) > SCREENED_ROWS and hasattr(column, "__getitem__"):
                column = getattr(column, "iloc", column)[:SCREENED_ROWS]
            return arrow_column(column, self._subject(at))

        return {at: (self.names[at], head(at)) for at in columns if at not in plain}

    def taken_by(self, others: Sequence[Any]) -> list[int]:
        """The columns that `others` name, or are."""
        taken = self.positions([other for other in others if isinstance(other, str)])
        for other in others:
            if (name := str(getattr(other, "name", None))) in self.names:
                own = self.column(name)
                taken += [self.names.index(name)] if type(other) is type(own) and other.equals(own) else []
        return taken

    def holds_categories(self, position: int) -> bool:
        if self._holds_numbers(position):
            return False
        column = self._column(position)
        if isinstance(getattr(column, "dtype", None), np.dtype) and column.dtype.kind in "iufV":
            return False
        return is_categorical(arrow_column(column, self._subject(position), decode=False).type)

    def __len__(self) -> int:
        return self._table.n_rows


def as_matrix(data: Any) -> Rows:
    if is_sparse(data):
        return SparseRows(data)
    rows = as_numbers(data, "x")
    _check_matrix(rows)
    return rows


def _check_matrix(rows: np.ndarray) -> None:
    if rows.ndim != 2 or not rows.shape[1]:
        raise ValueError(f"x has shape {rows.shape}, but must be (rows, features); one feature is x[:, None]")


def array_frame(data: Any) -> Frame:
    """An array's columns, of any type, named by position."""
    data = SparseRows(data)[:] if is_sparse(data) else data
    rows = np.asanyarray(data) if hasattr(data, "__array__") else np.array(data, object)
    _check_matrix(rows)
    return Frame(dict(enumerate(rows.T)))


def per_row(data: Any, values: Any, name: str, count: int) -> Any:
    """One value for each row: `values`, or the column of `data` that it names."""
    if isinstance(values, str):
        if not isinstance(data, Frame):
            raise ValueError(f"{name}={values!r} names a column, but the data are an array: pass the values")
        return data.column(values)
    shape = values.shape if hasattr(values, "shape") else (len(values),) if hasattr(values, "__len__") else ()
    if shape != (count,):
        raise ValueError(f"{name} has shape {shape}, but must hold one value for each of the {count} rows")
    return values


def row_weights(data: Any, weights: Any, count: int) -> np.ndarray | None:
    if weights is None:
        return None
    values = number_column(per_row(data, weights, "weights", count), "weights").astype(np.float64, copy=False)
    if not (allowed := np.isfinite(values) & (values >= 0)).all():
        row = int(allowed.argmin())
        raise CellError(f"the weight is {values[row]:g}", row, "weights must be finite and not negative")
    return values


def check_feature_count(shape: tuple[int, ...], n_features: int) -> None:
    if shape[-1:] != (n_features,):
        hint = "; for many rows of one feature pass x[:, None]" if n_features == 1 else ""
        raise ValueError(f"x has shape {shape}, but its last axis must hold the model's {n_features} feature(s){hint}")
