"""What every kind of data file offers."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa


class Segment(NamedTuple):
    """Rows of a file that can be read without reading the others."""

    # In the source's own units, such as row groups or bytes.
    where: range
    # It holds several batches, which can only be read one after another.
    long: bool


class Wanted(NamedTuple):
    positions: list[int]
    # Those that are needed only as numbers, and may come as such. The others come as they are stored.
    numbers: list[int]
    batch_rows: int
    # Told how many empty rows were left out.
    on_blank: Callable[[int], None] = lambda count: None


class Source:
    """A table in a file. It holds no open file and no rows, so it can be sent to a worker."""

    path: Path
    names: list[str]
    # As the columns are stored.
    types: list[pa.DataType]
    # An estimate, for some formats.
    n_rows: int
    # False if the file has no header, and `names` are made from positions.
    named: bool = True
    # The columns that the file says were a frame's index.
    index_names: Sequence[Any] = ()

    def row_bytes(self, positions: Sequence[int]) -> float:
        """About how much memory reading these columns takes for one row."""
        return 8 * len(positions)

    def segments(self, batch_rows: int) -> list[Segment]:
        """At least one, and of about a batch each where the format allows."""
        raise NotImplementedError

    def first_segment(self, batch_rows: int) -> Segment:
        return self.segments(batch_rows)[0]

    def read(self, segment: Segment, wanted: Wanted) -> Iterator[pa.Table]:
        """The wanted columns, in tables of any size."""
        raise NotImplementedError

    def holds_categories(self, position: int) -> bool:
        """Whether a column holds something other than numbers."""
        return False

    def numbers(self, columns: dict[int, pa.ChunkedArray], segment: Segment) -> dict[int, pa.ChunkedArray]:
        """Columns that were read, by their position, as numbers."""
        return columns

    def labels(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """A column that was read as labels, with nulls where there is none."""
        return column

    def values(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """A column that was read, to be copied to an output."""
        return column


def position_names(width: int) -> list[str]:
    # With the width in the name, a model cannot match the wrong columns of a file laid out differently.
    return [f"column_{position}_of_{width}" for position in range(width)]


def is_position_name(name: str) -> bool:
    match name.split("_"):
        case ["column", position, "of", width]:
            return position.isdecimal() and width.isdecimal()
    return False


def even_step(count: int, most: int) -> int:
    """The size of equal parts of `count` that are no larger than `most`."""
    return max(-(-count // max(-(-count // most), 1)), 1)
