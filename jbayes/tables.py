"""Frames and label columns to arrays, and labels back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.arrays import as_numbers, require
from jbayes.engine.rows import Columns
from jbayes.labels import Label, as_labels, find_labels, level_values, listing, loosely

# The code of a row that has no label.
UNLABELLED = -1


def is_frame(data: Any) -> bool:
    # A single column (a Series, a ChunkedArray) speaks Arrow too, but has one type.
    speaks_arrow = hasattr(data, "__arrow_c_stream__")
    return isinstance(data, Mapping) or (speaks_arrow and not {"dtype", "type"} & set(dir(type(data))))


class Frame:
    """A pandas, Polars or Arrow table, or a dict of columns. Only the columns that are used get converted."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, Mapping) or hasattr(data, "iloc"):
            pairs = list(data.items())
        else:
            table = pa.table(data)
            pairs = list(zip(table.column_names, table.columns, strict=True))
        self.names = [str(name) for name, _ in pairs]
        self._columns = [column for _, column in pairs]
        if len(lengths := {len(column) for column in self._columns}) > 1:
            raise ValueError(f"the columns have different lengths: {listing(sorted(lengths))}")

    def column(self, name: str) -> Any:
        return self._columns[find_columns([name], self.names)[0]]

    def numbers(self, positions: Sequence[int], levels: Sequence[Sequence[Label] | None] = ()) -> Columns:
        """These columns as an array would hold them. A null is NaN, and so is a category not among its `levels`."""
        return Columns(
            [
                _level_column(self._columns[i], self.names[i], own)
                if own
                else _number_column(self._columns[i], f"column {self.names[i]!r}")
                for i, own in zip(positions, levels or [None] * len(positions), strict=True)
            ]
        )

    def categories(self, position: int) -> tuple[np.ndarray, tuple[Label, ...]]:
        """Each row's index among a column's sorted values, and those values."""
        return encode_labels(self._columns[position], None, f"column {self.names[position]!r}")

    def holds_categories(self, position: int) -> bool:
        column = self._columns[position]
        if isinstance(getattr(column, "dtype", None), np.dtype) and column.dtype.kind in "iuf":
            return False
        return is_categorical(_arrow_column(column, f"column {self.names[position]!r}", decode=False).type)

    def feature_positions(self, features: Sequence[str] | None, others: Sequence[Any]) -> list[int]:
        """Where `features` are; without them, all columns but those that `others` names."""
        taken = find_columns([name for name in others if isinstance(name, str)], self.names)
        if features is not None:
            return find_columns(features, self.names)
        if len(taken) == len(self.names):
            raise ValueError(f"no feature columns are left among {listing(self.names)}")
        return [i for i in range(len(self.names)) if i not in taken]

    def __len__(self) -> int:
        return len(self._columns[0])


def is_categorical(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) or kind in (pa.bool_(), pa.string(), pa.large_string(), pa.string_view())


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """The position of each wanted name. If none is exact, case and outer spaces are ignored."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        exact.setdefault(name, []).append(position)
        if name not in wanted:
            loose.setdefault(loosely(name), []).append(position)
    found = [exact.get(name) or loose.get(loosely(name), []) for name in wanted]
    if absent := [name for name, positions in zip(wanted, found, strict=True) if not positions]:
        raise ValueError(f"missing column {listing(absent)}: the columns are {listing(names)}")
    for name, positions in zip(wanted, found, strict=True):
        if len(positions) > 1 or found.count(positions) > 1:
            raise ValueError(f"column {name!r} is ambiguous among {listing(names)}: give each its own name")
    return [positions[0] for positions in found]


def as_matrix(data: Any) -> np.ndarray:
    rows = as_numbers(data, "x")
    _check_matrix(rows)
    return rows


def _check_matrix(rows: np.ndarray) -> None:
    if rows.ndim != 2 or not rows.shape[1]:
        raise ValueError(f"x has shape {rows.shape}, but must be (rows, features); one feature is x[:, None]")


def array_frame(data: Any) -> Frame:
    """An array's columns, of any type, named by position."""
    rows = np.asanyarray(data) if hasattr(data, "__array__") else np.array(data, object)
    _check_matrix(rows)
    return Frame(dict(enumerate(rows.T)))


def open_data(data: Any) -> Any:
    """A `Frame` for a table; anything else as it is."""
    return Frame(data) if is_frame(data) else data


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
    values = _number_column(per_row(data, weights, "weights", count), "weights").astype(np.float64, copy=False)
    require(np.isfinite(values) & (values >= 0), values, "weights", "a weight must be finite and not negative")
    return values


def _arrow_column(values: Any, name: str, decode: bool = True) -> pa.ChunkedArray:
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
        column = pa.chunked_array(values)
    else:
        if hasattr(values, "__array__") and not hasattr(values, "iloc") and not isinstance(values, pa.Array):
            values = np.asanyarray(values)
        try:
            column = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(f"{name} must hold values of one type: {error}") from None
        column = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
    if decode and pa.types.is_dictionary(column.type):
        plain = column.type.value_type
        parts = [_plain_text(part.dictionary).take(part.indices) for part in column.chunks]
        return pa.chunked_array(parts, pa.large_string() if pa.types.is_string_view(plain) else plain)
    return _plain_text(column)


def _plain_text(column: Any) -> Any:
    # Polars exports string views, which few Arrow kernels take.
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def _number_column(values: Any, name: str) -> np.ndarray:
    """Numbers with NaN for nulls."""
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind in "biuf":
        return as_numbers(values, name)
    column = _arrow_column(values, name)
    kind = column.type
    if not pa.types.is_floating(kind):
        checks = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
        if not any(check(kind) for check in checks):
            example = listing(column.drop_null()[:1].to_pylist())
            raise ValueError(f"{name} holds {kind} values such as {example}, not numbers: convert it or leave it out")
        column = column.cast(pa.float64(), safe=False)
    return column.chunk(0).to_numpy(zero_copy_only=False) if column.num_chunks == 1 else column.to_numpy()


def _level_column(values: Any, name: str, levels: Sequence[Label]) -> np.ndarray:
    codes, seen = encode_labels(values, None, f"column {name!r}")
    indices = find_labels(seen, levels)
    known = np.append(level_values(levels), np.nan)
    if np.array_equal(known[:-1], np.arange(len(levels))) and not any(isinstance(value, str) for value in seen):
        # Numbers where the levels are text are their indices, as in the array methods.
        indices = find_labels(seen, range(len(levels))) if set(indices) == {None} else indices
    return known[[*(-1 if index is None else index for index in indices), -1]][codes]


def encode_labels(y: Any, classes: Sequence[Label] | None, name: str = "y") -> tuple[np.ndarray, tuple[Label, ...]]:
    """Each label's index in `classes`, and the classes, which default to the sorted labels."""
    column = _arrow_column(y, name)
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    encoded = column.dictionary_encode().combine_chunks()
    seen = encoded.dictionary.to_pylist()
    # 0.0 and -0.0 are one label.
    present = as_labels(dict.fromkeys(label for label in seen if label == label), f"the values of {name}")
    classes = tuple(sorted(present) if classes is None else classes)
    indices = dict(zip(present, find_labels(present, classes), strict=True))
    if unknown := [label for label, index in indices.items() if index is None]:
        raise ValueError(f"label {listing(unknown)} is not among the classes {listing(classes)}")
    codes = np.array([*(indices.get(label, UNLABELLED) for label in seen), UNLABELLED], np.int32)
    positions = encoded.indices.fill_null(len(seen)) if encoded.null_count else encoded.indices
    return pa.array(codes).take(positions).to_numpy(), classes


def label_array(labels: Sequence[Label | None]) -> pa.Array:
    """Labels in their own type, or as text if they have several."""
    if len({type(label) for label in labels if label is not None}) == 1:
        for kind in (None, pa.uint64()):
            try:
                return pa.array(labels, kind)
            except OverflowError:
                continue
    return pa.array([None if label is None else str(label) for label in labels], pa.string())
