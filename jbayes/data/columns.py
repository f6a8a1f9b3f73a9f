"""One column of any library as numbers or as label codes, and labels back."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jbayes.arrays import as_numbers, is_float
from jbayes.support.labels import Label, as_labels, find_labels, listing, spelled_value
from jbayes.support.limits import Limit

# The code of a row that has no label.
UNLABELLED = -1
_FIRST_LABELS = 4096
# Every batch of a file stores its dictionary whole.
_MOST_IN_DICTIONARY = 1000
_BINARY = {kind.id for kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1))}
_TEXT = {kind.id for kind in (pa.string(), pa.large_string(), pa.string_view())}
_CATEGORICAL = _BINARY | _TEXT | {pa.bool_().id, pa.dictionary(pa.int8(), pa.string()).id}


class CellError(ValueError):
    """A bad value in a row. A reader of batches adds its own offset to `row`."""

    def __init__(self, problem: str, row: int, remedy: str) -> None:
        super().__init__(problem, row, remedy)
        self.problem, self.row, self.remedy = problem, row, remedy

    def __str__(self) -> str:
        return f"{self.problem} in row {self.row} (counting from 0): {self.remedy}"


def is_categorical(kind: pa.DataType) -> bool:
    return kind.id in _CATEGORICAL or getattr(kind, "extension_name", None) == "arrow.uuid"


def arrow_column(values: Any, name: str, decode: bool = True) -> pa.ChunkedArray:
    """A column of any library. With `decode` a dictionary's values are written out. `name` is for messages."""
    values = np.asarray(values, np.float32) if _is_bfloat16(values) else values
    kind = getattr(values, "dtype", None)
    # NumPy would turn pandas' integers into floats as soon as one is null.
    from_pandas = type(values).__module__.startswith("pandas")
    if from_pandas and hasattr(getattr(kind, "categories", None), "left"):
        # The bins of pandas.cut are named by their text.
        values = getattr(values, "cat", values).rename_categories(str)
    try:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            column = values
        elif hasattr(values, "__arrow_c_stream__") and not from_pandas:
            column = pa.chunked_array(values)
        else:
            plain = from_pandas or not hasattr(values, "__array__")
            column = pa.array(values if plain else np.asanyarray(values), from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(f"{name} must hold numbers, text or booleans, all of one type: {error}") from None
    column = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
    if decode and pa.types.is_dictionary(column.type):
        chunks = column.chunks or [pa.nulls(0, column.type)]
        return pa.chunked_array([_plain_text(chunk.dictionary).take(chunk.indices) for chunk in chunks])
    return _plain_text(column)


def _is_bfloat16(values: Any) -> bool:
    """Or another of JAX's small floats, which Arrow lacks and NumPy cannot mix with float16."""
    return isinstance(kind := getattr(values, "dtype", None), np.dtype) and kind.kind == "V" and is_float(values)


def _plain_text(column: Any) -> Any:
    """Text in a type that Arrow's kernels take. Polars exports string views, and databases bytes and UUIDs."""
    kind = column.type
    if getattr(kind, "extension_name", None) == "arrow.uuid":
        text = pa.array([value and str(value) for value in column.to_pylist()], pa.large_string())
    elif kind.id in _BINARY:
        text = pa.array(
            [value and value.decode(errors="backslashreplace") for value in column.to_pylist()], pa.large_string()
        )
    else:
        return column.cast(pa.large_string()) if pa.types.is_string_view(kind) else column
    return pa.chunked_array([text]) if isinstance(column, pa.ChunkedArray) else text


def number_column(values: Any, name: str) -> np.ndarray:
    """Numbers with NaN for nulls."""
    if _is_bfloat16(values):
        return np.asarray(values, np.float32)
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind in "biuf":
        if values.ndim > 1:
            raise ValueError(f"{name} has shape {values.shape}, but must hold one number in each row")
        return as_numbers(values, name)
    column = arrow_column(values, name)
    kind = column.type
    if not pa.types.is_floating(kind):
        checks = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
        if column.null_count == len(column):
            return np.full(len(column), np.nan)
        if not any(check(kind) for check in checks):
            raise _not_numbers(column, name)
        column = column.cast(pa.float64(), safe=False)
    return (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()).to_numpy(zero_copy_only=False)


def parse_numbers(text: Any) -> Any:
    """Text as float64, or None if a cell is not a number."""
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def first_non_number(text: Any) -> int:
    """The first row that `parse_numbers` fails on, or the number of rows."""
    return bisect.bisect(range(len(text)), False, key=lambda row: parse_numbers(text[: row + 1]) is None)


def _not_numbers(column: pa.ChunkedArray, name: str) -> ValueError:
    example = column.drop_null()[0].as_py()
    if isinstance(example, str) and (row := first_non_number(column)) < len(column):
        problem = f"{name} holds text, not numbers, such as {column[row].as_py()[:80]!r}"
        return CellError(problem, row, "convert it or leave it out")
    return ValueError(f"{name} holds {column.type} values such as {example!r}, not numbers: convert it or leave it out")


def encode_labels(
    y: Any, classes: Sequence[Label] | None, name: str = "y", limit: Limit | None = None
) -> tuple[np.ndarray, tuple[Label, ...]]:
    """Each label's index in `classes`, and the classes, which default to the sorted labels."""
    seen, positions = _distinct(y, name, limit)
    # 0.0 and -0.0 are one label.
    present = as_labels(dict.fromkeys(label for label in seen if label == label), f"the values of {name}")
    classes = tuple(sorted(present) if classes is None else classes)
    indices = dict(zip(present, find_labels(present, classes, loose=True), strict=True))
    if unknown := [label for label, index in indices.items() if index is None]:
        raise ValueError(
            f"label {listing(unknown)} is not among the classes {listing(classes)}: rename it, for files with "
            "`relabel=`"
        )
    codes = np.array([*(indices.get(label, UNLABELLED) for label in seen), UNLABELLED], np.int32)
    same = codes[:-1].tolist() == list(range(len(seen))) and positions.max(initial=0) < len(seen)
    return positions.astype(np.int32, copy=False) if same else codes.take(positions), classes


def _distinct(y: Any, name: str, limit: Limit | None) -> tuple[list[Any], np.ndarray]:
    """The different values, and each row's index among them, which for a null is their number."""
    if type(y) is np.ndarray and y.dtype.kind == "i" and y.ndim == 1 and y.min(initial=0) == 0:
        # Labels 0 to C - 1 are their own indices, and the first rows usually show all of them.
        first = y[:_FIRST_LABELS]
        if (top := int(y.max(initial=-1))) < len(first) and np.count_nonzero(np.bincount(first)) == top + 1 > 0:
            return list(range(top + 1)), y
    column = arrow_column(y, name, decode=False)
    if pa.types.is_dictionary(column.type) and column.num_chunks == 1:
        # Hashing indices is quicker than hashing text. A dictionary may hold repeats, nulls and values that no row has.
        used, rows = _hashed(pa.chunked_array([column.chunk(0).indices]))
        seen, positions = _distinct(_plain_text(column.chunk(0).dictionary).take(used), name, limit)
        return seen, np.append(positions, np.int32(len(seen))).take(rows)
    column = arrow_column(column, name) if pa.types.is_dictionary(column.type) else column
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64() if column.type.scale > 0 else pa.int64())
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        raise ValueError(f"{name} must hold numbers, text or booleans, not {column.type}")
    values, positions = _hashed(column)
    if limit is not None:
        limit.check(len(values), f"{name} has at least")
    return values.to_pylist(), positions


def _hashed(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    # With no rows there is no chunk, and an older Arrow cannot make an empty dictionary of every type.
    coded = column.dictionary_encode().combine_chunks() if len(column) else column.combine_chunks().dictionary_encode()
    positions = coded.indices.fill_null(len(coded.dictionary)) if coded.null_count else coded.indices
    return coded.dictionary, positions.to_numpy()


def cross_table(rows: np.ndarray, columns: np.ndarray, weights: Any, sizes: tuple[int, int]) -> np.ndarray:
    """The count or weight of each pair of codes, with one more row and column for the code -1."""
    shape = (sizes[0] + 1, sizes[1] + 1)
    cells = np.ravel_multi_index((rows, columns), shape, mode="wrap")
    return np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape)


def label_array(labels: Sequence[Label | None]) -> pa.Array:
    """Labels in their own type, or as text if they have several."""
    if len({type(label) for label in labels if label is not None}) == 1:
        for kind in (None, pa.uint64()):
            try:
                return pa.array(labels, kind)
            except OverflowError:
                continue
    return pa.array([None if label is None else str(label) for label in labels], pa.string())


def labels_at(labels: Sequence[Label | None], indices: np.ndarray, dictionary: bool = False) -> pa.Array:
    """The label at each index, and a null for -1. With `dictionary`, a few texts are not written out for each row."""
    values = label_array(labels)
    if dictionary and pa.types.is_string(values.type) and len(values) <= _MOST_IN_DICTIONARY:
        values = values.dictionary_encode()
    # Without nulls Arrow takes them several times as fast.
    return values.take(pa.array(indices, mask=indices < 0 if indices.min(initial=0) < 0 else None))


def without_codes(column: pa.ChunkedArray, codes: Sequence[str]) -> pa.ChunkedArray:
    """Nulls in place of the codes for a missing cell. A number matches by value, however it is written or stored."""
    if not codes or pa.types.is_temporal(column.type):
        return column
    column, values = arrow_column(column, "the column"), {*_numbers_among(codes)}
    if is_categorical(column.type):
        texts = (each for each in column.unique().to_pylist() if isinstance(each, str))
        marked = [text for text in texts if text in codes or values.intersection(_numbers_among([text]))]
        found = pc.is_in(column, pa.array(marked, column.type))
    else:
        found = pa.array(is_code(number_column(column, "the column"), codes))
    return pc.if_else(found, None, column)


def is_code(cells: np.ndarray, codes: Sequence[str]) -> np.ndarray:
    """Whether each number is one of the codes, as its type would store that."""
    with np.errstate(over="ignore"):
        return np.isin(cells, np.array(_numbers_among(codes), cells.dtype if is_float(cells) else np.float64))


def _numbers_among(codes: Sequence[str]) -> list[float]:
    return [value for value in map(spelled_value, codes) if type(value) in (int, float)]


def relabelled(column: pa.ChunkedArray, names: dict[Any, Any]) -> pa.ChunkedArray:
    """As text, with new names for some labels. None or "" is no label."""
    if not names:
        return column
    (codes, seen), new = encode_labels(column, None), [None if name == "" else name for name in names.values()]
    found = find_labels(seen, list(names), loose=True)
    renamed = [label if index is None else new[index] for label, index in zip(seen, found, strict=True)]
    texts = pa.array([None if label is None else str(label) for label in renamed], pa.string())
    return pa.chunked_array([texts.take(pa.array(codes, mask=codes == UNLABELLED))])
