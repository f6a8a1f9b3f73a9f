"""Parquet, Arrow IPC and .npy files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jbayes.engine.workers import spans
from jbayes.io.source import Batch, Source, position_names
from jbayes.tables import is_categorical

_CELLS_PER_BATCH = 1 << 22


def _batch_rows(n_columns: int) -> int:
    return int(np.clip(_CELLS_PER_BATCH // max(n_columns, 1), 1024, 1 << 19))


class ParquetSource(Source):
    def __init__(self, path: Path) -> None:
        self.path = path
        with pq.ParquetFile(path) as file:
            self._schema, self.n_rows = file.schema_arrow, file.metadata.num_rows
        self.names = self._schema.names

    def holds_categories(self, position: int) -> bool:
        return is_categorical(self._schema.types[position])

    def batches(self, numbers: Sequence[int], others: Sequence[int]) -> Iterator[Batch]:
        needed = list(dict.fromkeys(self.names[i] for i in (*numbers, *others)))
        with pq.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file:
            batches = file.iter_batches(_batch_rows(len(needed)), columns=needed)
            for batch in batches if self.n_rows else [pa.RecordBatch.from_pylist([], self._schema)]:
                yield Batch(*([batch[self.names[i]] for i in wanted] for wanted in (numbers, others)))


class ArrowSource(Source):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = pa.ipc.open_file(pa.memory_map(str(path)))
        self.names = self._file.schema.names

    def holds_categories(self, position: int) -> bool:
        return is_categorical(self._file.schema.types[position])

    def batches(self, numbers: Sequence[int], others: Sequence[int]) -> Iterator[Batch]:
        stored = map(self._file.get_batch, range(self._file.num_record_batches))
        for batch in stored if self._file.num_record_batches else [pa.RecordBatch.from_pylist([], self._file.schema)]:
            for span in spans(max(len(batch), 1), _batch_rows(len(numbers))):
                yield Batch(*([batch.column(i)[span] for i in wanted] for wanted in (numbers, others)))


class NpySource(Source):
    named = False

    def __init__(self, path: Path) -> None:
        self.path = path
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
            raise ValueError(f"it holds {array.dtype} of shape {array.shape}, but must be a matrix of numbers")
        self._array = array if array.ndim == 2 else array[:, None]
        self.names, self.n_rows = position_names(self._array.shape[1]), len(array)

    def batches(self, numbers: Sequence[int], others: Sequence[int]) -> Iterator[Batch]:
        for span in spans(max(len(self._array), 1), _batch_rows(len(self.names))):
            columns = self._array[span].T.astype(self._array.dtype.newbyteorder("="), order="C")
            yield Batch(*([pa.array(columns[i]) for i in wanted] for wanted in (numbers, others)))
