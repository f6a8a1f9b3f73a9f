"""How a text table is written: its delimiter, where it starts, whether it has a header, its decimal mark."""

import csv
import io
import itertools
import re
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

import pyarrow as pa

from jbayes.labels import listing

# This delimiter stands for any run of spaces and tabs.
SPACES = " "
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")

_SAMPLE_CHARACTERS = 1 << 18
_LEAST_SAMPLE_LINES = 20
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)", re.IGNORECASE)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


@dataclass(frozen=True)
class TextOptions:
    """What the user says about a text table. None leaves it to be detected."""

    delimiter: str | None = None
    header: bool | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    missing: tuple[str, ...] = MISSING


class Dialect(NamedTuple):
    delimiter: str
    width: int
    # The lines before the first row of data.
    skip_lines: int
    header: list[str] | None
    # The first rows of data.
    sample: list[list[str]]


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        codec = "utf-8-sig" if encoding == "utf-8" else encoding
        with io.TextIOWrapper(pa.input_stream(path), codec, newline="") as file:
            yield file
    except UnicodeError as error:
        raise ValueError(
            f"it is not {encoding} text ({error}): name its encoding with --encoding, such as cp1252 or utf-16"
        ) from None


def records(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, after the number of the line on which the row ends."""
    if delimiter == SPACES:
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter == SPACES, strict=strict)
    done = 0
    try:
        for cells in reader:
            done = reader.line_num
            yield done, cells
    except csv.Error as error:
        raise ValueError(f"the row that starts on line {done + 1} has a misplaced quote ({error})") from None


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def detect(path: Path, options: TextOptions, expected: Sequence[str]) -> Dialect:
    """`expected` are names that the caller will look for, and so are signs of a header."""
    with open_text(path, options.encoding) as file:
        lines = file.readlines(_SAMPLE_CHARACTERS)
        lines += itertools.islice(file, max(_LEAST_SAMPLE_LINES - len(lines), 0))

    def split(delimiter: str) -> tuple[list[tuple[int, list[str]]], int]:
        rows = [(end, [cell.strip() for cell in cells]) for end, cells in records(lines, delimiter)]
        rows = [row for row in rows if not is_blank(row[1])]
        if not rows:
            raise ValueError("the file is empty")
        return rows, max(statistics.multimode(len(cells) for _, cells in rows))

    delimiter = options.delimiter or _sniff_delimiter(lines)
    rows, width = split(delimiter)
    if width == 1 and options.delimiter is None and split(SPACES)[1] > 1 and len(rows) > 1:
        delimiter = SPACES
        rows, width = split(delimiter)

    table = [cells for _, cells in rows]
    start = next((i for i, cells in enumerate(table) if not _looks_like_title(cells, width)), 0)
    # Only what stands above a clear header is a title; anything else there is data, and must not be dropped.
    if options.header is False or (start and not _has_header(table[start:], options, expected)):
        start = 0
    has_header = _has_header(table[start:], options, expected)
    data = [cells for cells in table[start + has_header :] if len(cells) == width]
    if has_header:
        return Dialect(delimiter, len(table[start]), rows[start][0], table[start], data)
    return Dialect(delimiter, len(table[start]), 0, None, data)


def _sniff_delimiter(lines: list[str]) -> str:
    # DuckDB is slow to import, and only text files need it.
    import duckdb

    # It reads a copy, because it would expand glob characters in the real path. Its own reader is not used:
    # that drops rows and rounds values without saying so.
    query = """select Delimiter from sniff_csv(?, comment = '', quote = '"', escape = '"', all_varchar = true,
        null_padding = true, ignore_errors = true)"""
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        sample = Path(folder, "sample.csv")
        # A line with an open quote would rule out the true delimiter.
        whole = (line.rstrip("\r\n") for line in lines if line.count('"') % 2 == 0)
        sample.write_text("\n".join(whole) + "\n", encoding="utf-8")
        try:
            return database.execute(query, [str(sample)]).fetchall()[0][0]
        except duckdb.Error:
            raise ValueError("cannot tell how its columns are separated: pass --delimiter") from None


def _looks_like_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    if len(cells) == width:
        return width > 1 and filled == cells[:1] and not _NUMBER.fullmatch(cells[0])
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in filled) < len(filled)


def _has_header(table: list[list[str]], options: TextOptions, expected: Sequence[str]) -> bool:
    if options.header is not None:
        return options.header
    first, below = table[0], [cells for cells in table[1:50] if len(cells) == len(table[0])]
    names, wanted = {cell.casefold() for cell in first}, {name.strip().casefold() for name in expected}
    if any(not _NUMBER.fullmatch(name) for name in names & wanted) or (len(wanted) > 2 and wanted <= names):
        return True

    tops = [
        cell
        for column, cell in enumerate(first)
        if cell not in options.missing and (not below or number_share(below, column, options) > 0.5)
    ]
    numbers = [cell for cell in tops if _NUMBER.fullmatch(cell)]
    counts_up = len(numbers) > 2 and numbers == [str(index) for index in range(len(numbers))]
    if counts_up or (below and 0 < len(numbers) < len(tops)):
        raise ValueError(f"its first row ({listing(first)}) could be names or data: pass --header or --no-header")
    if not tops:
        return not any(cell in options.missing or _NUMBER.fullmatch(cell) for cell in first)
    return not numbers


def number_share(rows: list[list[str]], column: int, options: TextOptions) -> float:
    """The share of a column's filled cells that are numbers; NaN if none is filled."""
    cells = [row[column] for row in rows if column < len(row) and row[column] not in options.missing]
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) / len(cells) if cells else float("nan")


def decimal_mark(dialect: Dialect, columns: Sequence[int]) -> str:
    """The decimal mark in these number columns. If it is wrong for a later cell, that cell is an error."""
    cells = [row[c] for row in dialect.sample for c in columns if c < len(row) and "," in row[c]]
    with_comma = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    if with_comma and all(map(_MAY_BE_THOUSANDS.fullmatch, with_comma)):
        raise ValueError(
            f"the comma in {with_comma[0]!r} could mark decimals or thousands: pass --decimal , or save the "
            "numbers without thousands separators"
        )
    return "," if with_comma else "."
