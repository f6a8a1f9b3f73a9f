"""Writing a table a batch at a time, as Parquet, Arrow IPC or delimited text."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from jbayes.io.atomic import replacing
from jbayes.io.text import guard_formulas
from jbayes.labels import listing

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
TABLE_SUFFIXES = (".parquet", ".arrow", ".feather", *_DELIMITERS)


def write_tables(tables: Iterable[pa.Table], path: Path) -> None:
    """Write one or more tables with the same columns, in the format that the suffix names."""
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise ValueError(f"cannot tell what format to write {path} in: end it with one of {listing(TABLE_SUFFIXES)}")
    with replacing(path) as temporary:
        tables = map(_as_text, tables) if suffix in _DELIMITERS else iter(tables)
        first = next(tables)
        with _writer(temporary, suffix, first.schema) as writer:
            for table in itertools.chain([first], tables):
                if table.schema != first.schema:
                    differing = [
                        f"{a.name} ({a.type}, {b.type})"
                        for a, b in zip(first.schema, table.schema, strict=True)
                        if a != b
                    ]
                    raise ValueError(f"the inputs give different types for {listing(differing)}: score them apart")
                writer.write_table(table)


def _writer(path: Path, suffix: str, schema: pa.Schema) -> Any:
    if suffix in _DELIMITERS:
        return pyarrow.csv.CSVWriter(
            path, schema, write_options=pyarrow.csv.WriteOptions(delimiter=_DELIMITERS[suffix])
        )
    if suffix == ".parquet":
        # Floats rarely repeat, and trying a dictionary on them takes most of the time.
        repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
        return pq.ParquetWriter(path, schema, use_dictionary=repeating)
    return pa.ipc.new_file(path, schema)


def _as_text(table: pa.Table) -> pa.Table:
    def safe(column: pa.ChunkedArray) -> pa.ChunkedArray:
        kind = column.type
        if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
            # A lone null would make an empty line, which readers skip.
            return column if table.num_columns > 1 else column.cast(pa.string()).fill_null("")
        text = guard_formulas(column.cast(pa.string()))
        return text if table.num_columns > 1 else text.fill_null("")

    names = guard_formulas(pa.array(table.column_names)).to_pylist()
    return pa.table(list(map(safe, table.columns)), names=names)
