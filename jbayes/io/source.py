"""What every kind of data file offers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa


class Batch(NamedTuple):
    """Some rows of the columns that were asked for."""

    numbers: list[pa.Array]
    others: list[pa.Array]


class Source:
    """A table in a file, read a batch at a time."""

    path: Path
    names: list[str]
    # False if the file has no header, and `names` are made from positions.
    named: bool = True
    n_rows: int | None = None
    # Text rows with every cell empty, skipped so far.
    n_blank: int = 0

    def batches(self, numbers: Sequence[int], others: Sequence[int]) -> Iterator[Batch]:
        """At least one batch. Columns at the positions `others` come as they are stored."""
        raise NotImplementedError

    def holds_categories(self, position: int) -> bool:
        """Whether a column holds something other than numbers."""
        return False

    def labels(self, column: pa.Array) -> pa.Array:
        """One of `Batch.others` as labels, with nulls where there is none."""
        return column


def position_names(width: int) -> list[str]:
    # With the width in the name, a model cannot match the wrong columns of a file laid out differently.
    return [f"column_{position}_of_{width}" for position in range(width)]


def is_position_name(name: str) -> bool:
    match name.split("_"):
        case ["column", position, "of", width]:
            return position.isdecimal() and width.isdecimal()
    return False
