"""Frames and label columns to arrays, and labels back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jbayes.arrays import as_numbers, require
from jbayes.engine.rows import Columns, Rows
from jbayes.labels import Label, as_labels, find_labels, listing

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

    def numbers(self, positions: Sequence[int]) -> Columns:
        if not positions:
            raise ValueError(f"no feature columns are left among {listing(self.names)}")
        return Columns([_number_column(self._columns[i], f"column {self.names[i]!r}") for i in positions])


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """The position of each wanted name. If none is exact, case and outer spaces are ignored."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        exact.setdefault(name, []).append(position)
        if name not in wanted:
            loose.setdefault(name.strip().casefold(), []).append(position)
    found = [exact.get(name) or loose.get(name.strip().casefold(), []) for name in wanted]
    if absent := [name for name, positions in zip(wanted, found, strict=True) if not positions]:
        raise ValueError(f"missing column {listing(absent)}: the columns are {listing(names)}")
    for name, positions in zip(wanted, found, strict=True):
        if len(positions) > 1 or found.count(positions) > 1:
            raise ValueError(f"column {name!r} is ambiguous among {listing(names)}: give each its own name")
    return [positions[0] for positions in found]


def feature_rows(
    data: Any, features: Sequence[str] | None, others: Sequence[Any] = ()
) -> tuple[Rows, tuple[str, ...] | None]:
    """The (n, d) features of an array or `Frame`, and their names if they have any.

    Without `features`, they are all of a frame's columns but those that `others` names.
    """
    if not isinstance(data, Frame):
        rows = as_numbers(data, "x")
        if rows.ndim != 2 or not rows.shape[1]:
            raise ValueError(f"x has shape {rows.shape}, but must be (rows, features); one feature is x[:, None]")
        return rows, None if features is None else tuple(features)
    if features is not None:
        return data.numbers(find_columns(features, data.names)), tuple(features)
    taken = find_columns([name for name in others if isinstance(name, str)], data.names)
    positions = [i for i in range(len(data.names)) if i not in taken]
    return data.numbers(positions), tuple(data.names[i] for i in positions)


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


def _arrow_column(values: Any, name: str) -> pa.ChunkedArray:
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
    if pa.types.is_dictionary(column.type):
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


def encode_labels(y: Any, classes: Sequence[Label] | None) -> tuple[np.ndarray, tuple[Label, ...]]:
    """Each label's index in `classes`, and the classes, which default to the sorted labels."""
    column = _arrow_column(y, "y")
    seen = [label for label in pc.unique(column).to_pylist() if label is not None and label == label]
    as_labels(seen, "the labels")
    classes = tuple(sorted(seen) if classes is None else classes)
    indices = find_labels(seen, classes)
    if unknown := [label for label, index in zip(seen, indices, strict=True) if index is None]:
        raise ValueError(f"label {listing(unknown)} is not among the classes {listing(classes)}")
    positions = pc.index_in(column, value_set=pa.array(seen, column.type)).fill_null(len(seen))
    return np.array([*indices, UNLABELLED], np.int32)[positions.to_numpy()], classes


def label_array(labels: Sequence[Label | None]) -> pa.Array:
    """Labels in their own type, or as text if they have several."""
    if len({type(label) for label in labels if label is not None}) == 1:
        for kind in (None, pa.uint64()):
            try:
                return pa.array(labels, kind)
            except OverflowError:
                continue
    return pa.array([None if label is None else str(label) for label in labels], pa.string())
