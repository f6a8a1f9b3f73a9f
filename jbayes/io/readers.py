"""Opening a data file, and choosing its columns."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from jbayes.classifier import Classifier
from jbayes.io.binary import ArrowSource, NpySource, ParquetSource
from jbayes.io.dialect import TextOptions
from jbayes.io.source import Source, is_position_name
from jbayes.io.text import TextSource
from jbayes.labels import listing
from jbayes.tables import find_columns, is_index_name

_BINARY = (
    (ParquetSource, b"PAR1", (".parquet", ".pq")),
    (ArrowSource, b"ARROW1", (".arrow", ".feather", ".ipc")),
    (NpySource, b"\x93NUMPY", (".npy",)),
)
_POSITION = re.compile(r"-?\d+")
_ARCHIVES = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"\xfd7zXZ": "compressed with xz"}


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Make errors name the file."""
    try:
        yield
    except (ValueError, EOFError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from None


def open_source(path: Path, options: TextOptions, features: Sequence[str] = (), others: Sequence[str] = ()) -> Source:
    """`features` and `others` are column names that the caller will look for."""
    if not path.is_file():
        raise ValueError("it is not a regular file" if path.exists() else "there is no such file")
    with path.open("rb") as file:
        start = file.read(8)
    for kind, magic, suffixes in _BINARY:
        if start.startswith(magic) or path.suffix.lower() in suffixes:
            return kind(path)
    for magic, what in _ARCHIVES.items():
        if start.startswith(magic):
            raise ValueError(f"it is {what}: unpack it, or save it as CSV")
    return TextSource(path, options, features, others)


def names_among(columns: Sequence[str]) -> list[str]:
    """Those that cannot be positions."""
    return [column for column in columns if not _POSITION.fullmatch(column)]


def positions(source: Source, wanted: Sequence[str]) -> list[int]:
    """Columns given by name, or by position: 0 first, -1 last."""

    def position(text: str) -> int:
        if text in source.names or not _POSITION.fullmatch(text):
            if not source.named and text not in source.names:
                raise ValueError(
                    f"it has no header, so there is no column {text!r}: give a position (0 first, -1 last), "
                    "or pass --header"
                )
            return find_columns([text], source.names)[0]
        if not -len(source.names) <= int(text) < len(source.names):
            raise ValueError(f"there is no column {text}: positions go from 0 to {len(source.names) - 1}")
        return int(text) % len(source.names)

    return list(map(position, wanted))


def remaining(source: Source, taken: Sequence[int]) -> list[int]:
    return [
        i
        for i, name in enumerate(source.names)
        if i not in taken and not is_index_name(name) and name not in source.index_names
    ]


def model_columns(source: Source, model: Classifier, taken: Sequence[int]) -> list[int]:
    """Where the model's features are: by name if both sides have real names, else the other columns in order."""
    names = model.features
    if names is not None and (set(names) <= set(source.names) or (source.named and not is_position_name(names[0]))):
        return find_columns(names, source.names)
    columns = remaining(source, taken)
    if len(columns) != model.n_features:
        shown = listing([source.names[i] for i in columns] if source.named else columns)
        raise ValueError(
            f"the model has {model.n_features} feature(s), and they cannot be matched by name to these "
            f"{len(columns)} columns: {shown}. Leave out any others with --ignore"
        )
    return columns
