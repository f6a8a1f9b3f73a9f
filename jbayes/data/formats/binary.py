"""Parquet, Arrow IPC and .npy files."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jbayes.data.columns import is_categorical
from jbayes.data.formats.records import REQUEST_BYTES, open_stream
from jbayes.data.formats.source import Segment, Source, Wanted, even_step, position_names
from jbayes.engine.workers import spans
from jbayes.support import limits
from jbayes.support.transfers import is_remote, map_requests, open_native

# From an object store, a row group's columns are fetched side by side if they are no larger than this.
_MOST_FETCHED_BYTES = 256 << 20


class TypedSource(Source):
    """A file with an Arrow schema."""

    def __init__(self, path: Path, schema: pa.Schema, n_rows: int, cell_bytes: Sequence[float]) -> None:
        limits.COLUMNS.check(len(schema), "it has")
        self.path, self.names, self.types, self.n_rows = path, schema.names, schema.types, n_rows
        self.index_names = (schema.pandas_metadata or {}).get("index_columns", [])
        self._cell_bytes = np.maximum(cell_bytes, 8)

    def row_bytes(self, positions: Sequence[int]) -> float:
        return float(self._cell_bytes[list(positions)].sum())

    def holds_categories(self, position: int) -> bool:
        return is_categorical(self.types[position])


def _grouped(sizes: Sequence[int], batch_rows: int) -> list[Segment]:
    """Segments of the groups of rows that a file is stored in."""
    segments, start, rows = [], 0, 0
    for index, size in enumerate(sizes):
        if rows and rows + size > batch_rows:
            segments.append(Segment(range(start, index), rows > batch_rows))
            start, rows = index, 0
        rows += size
    return [*segments, Segment(range(start, len(sizes)), rows > batch_rows)]


class ParquetSource(TypedSource):
    def __init__(self, path: Path) -> None:
        with open_native(path) as opened, pq.ParquetFile(opened) as file:
            schema, metadata = file.schema_arrow, file.metadata
        self._sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        stored: Counter[str] = Counter()
        if any(self._sizes):
            group = metadata.row_group(int(np.argmax(self._sizes)))
            for column in map(group.column, range(group.num_columns)):
                stored[column.path_in_schema.partition(".")[0]] += column.total_uncompressed_size // group.num_rows
        super().__init__(path, schema, metadata.num_rows, [stored[name] for name in schema.names])

    def segments(self, batch_rows: int) -> list[Segment]:
        return _grouped(self._sizes, batch_rows)

    def read(self, segment: Segment, wanted: Wanted) -> Iterator[pa.Table]:
        names = [self.names[position] for position in wanted.positions]
        if count := sum(self._sizes[group] for group in segment.where):
            remote = is_remote(self.path)
            whole = remote and count * self.row_bytes(wanted.positions) <= _MOST_FETCHED_BYTES
            options = {"buffer_size": 0 if whole else REQUEST_BYTES if remote else 1 << 16, "pre_buffer": whole}
            with open_native(self.path) as opened, pq.ParquetFile(opened, **options) as file:
                for batch in file.iter_batches(even_step(count, wanted.batch_rows), segment.where, names, segment.long):
                    yield pa.table(batch).select(names)


class ArrowSource(TypedSource):
    """An IPC file. Only its first record batch is measured, since the others would have to be read."""

    def __init__(self, path: Path) -> None:
        with open_native(path) as file:
            reader = pa.ipc.open_file(file)
            self._n_batches = reader.num_record_batches
            first = reader.get_batch(0) if self._n_batches else reader.schema.empty_table()
        self._size = max(len(first), 1)
        super().__init__(path, reader.schema, len(first) * self._n_batches, _cell_bytes(first))

    def segments(self, batch_rows: int) -> list[Segment]:
        return _grouped([self._size] * self._n_batches, batch_rows)

    def read(self, segment: Segment, wanted: Wanted) -> Iterator[pa.Table]:
        with open_native(self.path) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=wanted.positions))
            yield from (pa.table(reader.get_batch(index)) for index in segment.where)


class ArrowStreamSource(TypedSource):
    def __init__(self, path: Path) -> None:
        with open_native(path) as file:
            reader = pa.ipc.open_stream(file)
            first = next(iter(reader), reader.schema.empty_table())
            super().__init__(path, reader.schema, len(first) * file.size() // file.tell(), _cell_bytes(first))

    def segments(self, batch_rows: int) -> list[Segment]:
        return [Segment(range(0), True)]

    def read(self, segment: Segment, wanted: Wanted) -> Iterator[pa.Table]:
        with open_stream(self.path) as file:
            options = pa.ipc.IpcReadOptions(included_fields=wanted.positions)
            yield from map(pa.table, pa.ipc.open_stream(file, options=options))


def _cell_bytes(rows: pa.RecordBatch | pa.Table) -> list[float]:
    return [column.nbytes // max(len(rows), 1) for column in rows.columns]


class NpySource(Source):
    named = False

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            is_first = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
            shape, self._by_column, self._dtype = read_header(file)
            self._start = file.tell()
        if len(shape) not in (1, 2) or self._dtype.kind not in "biuf":
            raise ValueError(f"it holds {self._dtype} of shape {shape}, but must be a matrix of numbers")
        limits.COLUMNS.check(width := math.prod(shape[1:]), "it has")
        if self._start + math.prod(shape) * self._dtype.itemsize > path.stat().st_size:
            raise ValueError(f"it is too short for its matrix of shape {shape}: copy it again")
        self.path, self.names, self.n_rows = path, position_names(width), shape[0]
        self.types = [pa.from_numpy_dtype(self._dtype)] * width

    def row_bytes(self, positions: Sequence[int]) -> float:
        return 8 * len(self.names)

    def segments(self, batch_rows: int) -> list[Segment]:
        return [Segment(range(span.start, span.stop), False) for span in spans(max(self.n_rows, 1), batch_rows)]

    def read(self, segment: Segment, wanted: Wanted) -> Iterator[pa.Table]:
        width, size, start = len(self.names), self._dtype.itemsize, segment.where.start
        count = min(segment.where.stop, self.n_rows) - start
        with open_native(self.path) as file:

            def cells(first: int, count: int) -> np.ndarray:
                return np.frombuffer(file.read_at(count * size, self._start + first * size), self._dtype)

            if self._by_column:
                firsts = [at * self.n_rows + start for at in wanted.positions]
                columns = np.stack(map_requests(lambda first: cells(first, count), firsts, is_remote(self.path)))
            else:
                columns = cells(start * width, count * width).reshape(count, width).T[wanted.positions]
        columns = columns.astype(columns.dtype.newbyteorder("="), order="C", copy=False)
        yield pa.table(list(columns), names=[self.names[position] for position in wanted.positions])
