"""Which columns to read of a file and as what, and reading them a batch at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jbayes.arrays import host_dtype
from jbayes.data.batch import NO_LABELS, Batch, read_batch
from jbayes.data.columns import is_code, parse_numbers, relabelled, without_codes
from jbayes.data.files.table import Table, about
from jbayes.data.formats.source import Segment, Wanted, even_step
from jbayes.data.lists import list_matrix
from jbayes.data.schema import Schema
from jbayes.engine.workers import spans

_BATCH_BYTES = 32 << 20
_MOST_BATCH_ROWS = 1 << 20
_NARROW = (pa.float16(), pa.float32())


@dataclass(frozen=True)
class Roles:
    """The positions of a file's columns, by their use. `key`, `amounts` and `kept` are those of a `Schema`."""

    features: dict[str, int]
    label: int | None
    weights: int | None
    key: int | None = None
    amounts: dict[str, int] = field(default_factory=dict)
    kept: dict[str, int] = field(default_factory=dict)


class Place(NamedTuple):
    """Where a batch lies. Segments are numbered across all files, and batches and rows within a segment."""

    segment: int
    batch: int
    first_row: int
    n_rows: int
    is_last: bool
    # The empty rows of the whole segment, if this is its last batch.
    n_blank: int


@dataclass(frozen=True)
class Plan:
    table: Table
    columns: Roles
    schema: Schema
    # The features that are not read as numbers.
    categorical: Collection[str] = ()
    # The types that `with_common_types` chose, where the files differ.
    widen: bool = False
    kept_types: dict[str, pa.DataType] = field(default_factory=dict)
    relabel: dict[Any, Any] = field(default_factory=dict)

    def number_features(self) -> list[int]:
        return [position for name, position in self.columns.features.items() if name not in self.categorical]

    def _number_uses(self) -> list[int | None]:
        return [*self.number_features(), *self.columns.amounts.values(), self.columns.weights]

    def _other_uses(self) -> set[int | None]:
        own = self.columns
        return {*(own.features[name] for name in self.categorical), *own.kept.values(), own.label, own.key}

    def positions(self) -> list[int]:
        """The columns to read of the file itself. Its rows cannot be counted without one."""
        used = {self.table.column_of(at) for at in (*self._number_uses(), *self._other_uses()) if at is not None}
        return sorted(used - self.table.partitions.keys()) or [0]

    def batch_rows(self, made: int) -> int:
        """For a job that makes so many numbers for each row."""
        row_bytes = self.table.source.row_bytes(self.positions()) + 4 * len(self.table.elements) + 8 * made
        return min(max(int(_BATCH_BYTES / row_bytes), 1), _MOST_BATCH_ROWS)

    def read(self, number: int, segment: Segment, batch_rows: int) -> Iterator[tuple[Place, pa.Table]]:
        """At least one batch of the segment that has this number, as it is stored."""
        source, positions, first_row, n_blank = self.table.source, self.positions(), 0, 0
        numbers = sorted({*positions} - self._other_uses() - self.table.lists.keys())

        def on_blank(count: int) -> None:
            nonlocal n_blank
            n_blank += count

        with about(self.table.path, OSError):
            batches = _rebatched(source.read(segment, Wanted(positions, numbers, batch_rows, on_blank)), batch_rows)
            first = next(batches, None)
            if first is None:
                first = pa.schema((source.names[at], source.types[at]) for at in positions).empty_table()
            for index, (rows, following) in enumerate(itertools.pairwise(itertools.chain([first], batches, [None]))):
                assert rows is not None
                is_last = following is None
                yield Place(number, index, first_row, len(rows), is_last, n_blank * is_last), rows
                first_row += len(rows)

    def convert(self, rows: pa.Table, segment: Segment) -> Batch:
        """What `read` gave, as each use needs it."""
        table, source, partitions, own = self.table, self.table.source, self.table.partitions, self.columns
        stored = dict(zip(self.positions(), rows.columns, strict=True))
        numbers = source.numbers({at: stored[at] for at in self._number_uses() if at in stored}, segment)

        def read(position: int | None, convert: Callable[[Any], Any]) -> Any:
            if position in partitions:
                return pa.chunked_array([pa.repeat(partitions[position], len(rows))])
            return None if position is None else convert(stored[position])

        def labels_in(column: pa.ChunkedArray) -> pa.ChunkedArray:
            return without_codes(source.labels(column), self.table.missing_codes)

        def number(position: Any) -> Any:
            column = read(position, lambda _: without_codes(numbers[position], self.table.missing_codes))
            if position in partitions and (parsed := parse_numbers(column)) is not None:
                return parsed
            return column.cast(pa.float64()) if self.widen and column is not None and column.type in _NARROW else column

        def kept(name: str) -> Any:
            column = read(own.kept[name], labels_in if self.schema.grouped else source.values)
            return column.cast(self.kept_types[name]) if name in self.kept_types else column

        def lists(position: int) -> np.ndarray:
            matrix = list_matrix(stored[position], f"column {table.names[position]!r}", len(table.lists[position]))
            if table.missing_codes:
                matrix = np.where(is_code(matrix, table.missing_codes), np.nan, matrix.astype(host_dtype(matrix.dtype)))
            return matrix.astype(np.float64, copy=False) if self.widen else matrix

        # The elements of lists are found by their names in the file.
        listed = {table.elements[at] for at in own.features.values() if at in table.elements}
        names = {name: table.names[at] if listed else name for name, at in own.features.items()}
        features = {table.names[at]: lists(at) for at in listed} | {
            names[name]: read(at, labels_in) if name in self.categorical else number(at)
            for name, at in own.features.items()
            if at not in table.elements
        }
        labels = NO_LABELS if own.label is None else relabelled(read(own.label, labels_in), self.relabel)
        coded = [names[name] for name in self.categorical] or False
        # Missing features are judged over whole files.
        wanted = Schema(
            tuple(names.values()), self.schema.classes, self.schema.levels, coded, max_missing=1, screened=True
        )
        return dataclasses.replace(
            read_batch(features, wanted, labels, number(own.weights)),
            features=tuple(names),
            key=read(own.key, labels_in),
            amounts={name: number(at) for name, at in own.amounts.items()},
            kept={name: kept(name) for name in own.kept},
        )


def _rebatched(tables: Iterable[pa.Table], most: int) -> Iterator[pa.Table]:
    """The same rows, with large tables cut and small ones joined."""
    waiting: list[pa.Table] = []
    count = 0
    for table in tables:
        for span in spans(len(table), even_step(len(table), most)):
            if count + span.stop - span.start > most:
                yield pa.concat_tables(waiting)
                waiting, count = [], 0
            waiting.append(table[span])
            count += len(waiting[-1])
            # Waiting for the next table would hold one more in memory, and another of its size could not join.
            if 2 * count > most and len(waiting) == 1:
                yield waiting.pop()
                count = 0
    if waiting:
        yield pa.concat_tables(waiting)


def with_common_types(plans: Sequence[Plan]) -> list[Plan]:
    """Plans under which all files give scores of one precision, and kept columns of one name and type."""
    widen = not all(plan.table.type_of(at) in _NARROW for plan in plans for at in plan.number_features())
    names, kept_types = list(plans[0].columns.kept), {}
    for name, *positions in zip(names, *(plan.columns.kept.values() for plan in plans), strict=True):
        found = {plan.table.types[at]: plan.table.path for plan, at in zip(plans, positions, strict=True)}
        if len(found) > 1:
            plain = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in found]
            schemas = [pa.schema({name: pa.large_string() if kind == pa.string_view() else kind}) for kind in plain]
            try:
                kept_types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except pa.ArrowException:
                kinds = " and ".join(f"{kind} in {path}" for kind, path in found.items())
                raise ValueError(f"the kept column {name!r} is {kinds}: score those files apart") from None

    def common(plan: Plan) -> Plan:
        columns = dataclasses.replace(plan.columns, kept=dict(zip(names, plan.columns.kept.values(), strict=True)))
        return dataclasses.replace(plan, columns=columns, widen=widen, kept_types=kept_types)

    return list(map(common, plans))
