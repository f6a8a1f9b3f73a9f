"""How a text table is written: its delimiter, where it starts, whether it has a header, its decimal mark."""

import dataclasses
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jbayes.data.formats.records import SPACES, Quoting, TextOptions, open_text, records
from jbayes.data.formats.source import position_names
from jbayes.support import limits
from jbayes.support.labels import listing, loosely

_SAMPLE_CHARACTERS = 1 << 18
_LEAST_SAMPLE_LINES = 20
_SNIFFED_LINES = 200
_DELIMITERS = ",;\t|"
# Between any two delimiters, with inner quotes doubled or after a backslash.
_QUOTED_CELL = re.compile(r'(?<![^,;\t|\r\n]) ?"(?:\\"(?![,;\t|\r\n])|""|[^"])*+"(?![^,;\t|\r\n])')
_COMMENT = re.compile(r"[#%]|;;|//")
_LEAST_JUDGED_CELLS, _JUDGED_CELLS = 10, 200
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)", re.IGNORECASE)
# Most columns are these, and one match for all their cells is quicker.
_PLAIN_NUMBERS = re.compile(r"(?:-?[0-9]++[.,]?+[0-9]*+\0)++")
# A number as a spreadsheet shows it. Such a column is an error, where categories would be a silent misreading.
_SHOWN_NUMBER = re.compile(
    rf"{_NUMBER.pattern}|[-+\u2212(]?[$€£¥]? ?(\d{{1,3}}([.,'\s]\d{{3}})+|\d+)([.,\uff0e]\d+)?\s?[-)%$€£¥]?",
    re.IGNORECASE,
)
_POINT_AND_THREE = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Dialect(NamedTuple):
    delimiter: str
    quoting: Quoting
    width: int
    # The lines before the first row of data, and at most how many bytes they take.
    skip_lines: int
    skip_length: int
    header: list[str] | None
    # The rest describes the first rows of data.
    has_rows: bool
    line_length: float
    # Every line ends in a delimiter, which makes no column.
    trailing: bool
    # For each column, the share of numbers, and the number with a comma that tells most about the decimal mark.
    number_shares: list[float]
    commas: list[str | None]
    # For each column, a number whose point seems to mark thousands.
    points: list[str | None]


def detect(path: Path, options: TextOptions, features: Sequence[str], others: Sequence[str]) -> Dialect:
    """`features` and `others` are names that the caller will look for, and so are signs of a header."""
    with open_text(path, options.encoding) as file:
        lines = file.readlines(_SAMPLE_CHARACTERS)
        lines += itertools.islice(file, max(_LEAST_SAMPLE_LINES - len(lines), 0))
    for line in lines[:_LEAST_SAMPLE_LINES]:
        limits.COLUMNS.check(max(map(line.count, _DELIMITERS)) + 1, "it has")

    def split(delimiter: str) -> tuple[list[tuple[int, list[str]]], int]:
        rows = [(end, list(map(str.strip, cells))) for end, cells in records(lines, delimiter, quoting)]
        if not (rows := [row for row in rows if any(row[1])]):
            raise ValueError("the file is empty")
        return rows, max(statistics.multimode(len(cells) for _, cells in rows))

    head, quoting = lines[:_SNIFFED_LINES], _quoting("".join(lines))
    delimiter = options.delimiter or _beside_decimal_commas(head) or _sniff_delimiter(head)
    rows, width = split(delimiter)
    if width == 1 and options.delimiter is None and split(SPACES)[1] > 1 and len(rows) > 1:
        delimiter = SPACES
        rows, width = split(delimiter)
    limits.COLUMNS.check(width, "it has")

    table = [cells for _, cells in rows]
    start, header = _find_header(table, width, options, features, others)
    # Quotes after a space are not quotes to a CSV reader.
    header = header and [re.sub(r'^"(.*)"$', r"\1", name) for name in header]
    n_columns, skip = len(header or table[start]), rows[start - 1][0] if start else 0
    data = [cells for cells in table[start:] if len(cells) == width]
    columns = [*zip(*data, strict=True), *[()] * n_columns][:n_columns]
    return Dialect(
        delimiter,
        quoting,
        n_columns,
        skip,
        4 * sum(map(len, lines[:skip])),
        header,
        has_rows=bool(data),
        line_length=statistics.fmean(map(len, lines[skip:] or lines)),
        trailing=n_columns > 1 and not any(row[-1] for row in data),
        number_shares=[_number_share(cells, options) for cells in columns],
        commas=list(map(_telling_comma, columns)),
        points=[_telling_point(cells, options) for cells in columns],
    )


def _quoting(text: str) -> Quoting:
    """Spark puts a backslash before an inner quote, and Weka puts single quotes around a cell."""
    if "\\" in text and any('\\"' in cell[1:-1].replace('\\""', "") for cell in _QUOTED_CELL.findall(text)):
        return Quoting(escape="\\")
    if "'" not in text or '"' in text:
        return Quoting()
    opened = re.findall(r"(?<![^,;\t|\r\n])'(?:([^'\r\n]|'')*+('(?![^,;\t|\r\n]))?)", text)
    return Quoting("'") if opened and all(closed for _, closed in opened) else Quoting()


def _find_header(
    table: list[list[str]], width: int, options: TextOptions, features: Sequence[str], others: Sequence[str]
) -> tuple[int, list[str] | None]:
    """The first row of data, and the columns' names if a row above it has them."""
    comments = next((i for i, cells in enumerate(table) if len(cells) == width or not _COMMENT.match(cells[0])), 0)
    if options.header is False:
        return comments, None
    start = next((i for i, cells in enumerate(table) if not _looks_like_title(cells, width)), 0)
    above = table[start - 1] if start > comments else []
    # A header may end in a delimiter that no other line has.
    if len(above) == width + 1 and not above[-1] and all(above[1:-1]):
        return start, above[:-1]
    short = len(above) == width - 1 > 1 and all(above) and len(set(above)) == len(above)
    if short and not _has_header(table[start:], dataclasses.replace(options, header=None), features, others):
        return start, _completed(above, [cells for cells in table[start:] if len(cells) == width], options)
    # Only what stands above a clear header is a title; anything else there is data, and must not be dropped.
    if start and not _has_header(table[start:], options, features, others):
        marked = comments and table[comments - 1][0] == "#" and len(table[comments - 1]) == width + 1
        start = comments - bool(marked)
    if table[start][0].startswith("#"):
        table[start] = _uncommented(table[start], width)
    return (start + 1, table[start]) if _has_header(table[start:], options, features, others) else (start, None)


def _completed(names: list[str], data: list[list[str]], options: TextOptions) -> list[str]:
    """A header with one name too few. R leaves the row names without one, and some files the label."""
    firsts, lasts, width = [cells[0] for cells in data], [cells[-1] for cells in data], len(names) + 1
    first_is_text, last_is_text = (_number_share(cells, options) <= 0.5 for cells in (firsts, lasts))
    if not any(lasts):
        return [*names, ""]
    if len(set(firsts)) == len(firsts) and (first_is_text or all(map(str.isdecimal, firsts))):
        return ["", *names]
    if first_is_text == last_is_text:
        raise ValueError(f"its header ({listing(names)}) has one name too few: name every column")
    return [position_names(width)[0], *names] if first_is_text else [*names, position_names(width)[-1]]


def _sniff_delimiter(lines: list[str]) -> str:
    """The delimiter that splits the most lines alike, and among those the one that makes the most columns."""
    text = "".join(lines)
    plain = (_QUOTED_CELL.sub("q", text) if '"' in text else text).splitlines()

    def evidence(delimiter: str) -> tuple[int, int]:
        widths = Counter(line.count(delimiter) + 1 for line in plain if line.strip())
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 1))
        return (count, width) if width > 1 else (0, 1)

    return max((each for each in _DELIMITERS if each == "," or each in text), key=evidence)


def _beside_decimal_commas(lines: list[str]) -> str | None:
    """A semicolon or tab that splits all lines but a title alike, and leaves commas only in numbers."""
    filled = [line for line in lines if line.strip()]
    for delimiter in ";\t":
        start = next((at for at, line in enumerate(filled[: len(filled) // 2 + 1]) if delimiter in line), None)
        rows = [] if start is None else [cells for _, cells in records(filled[start:], delimiter)]
        with_comma = [cell.strip() for cells in rows for cell in cells if "," in cell]
        alike = all(len(cells) == len(rows[0]) > 1 for cells in rows)
        if with_comma and alike and all(map(_NUMBER.fullmatch, with_comma)):
            return delimiter
    return None


def _uncommented(cells: list[str], width: int) -> list[str]:
    """A header without the mark that numpy.savetxt puts before it."""
    return cells[1:] if cells[0] == "#" and len(cells) > width else [cells[0].removeprefix("# "), *cells[1:]]


def _looks_like_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    if cells[0] == "#" and len(cells) == width:
        return False
    if cells[0].partition(" ")[0] == "#":
        return True
    if len(cells) == width:
        return width > 1 and filled == cells[:1] and not _NUMBER.fullmatch(cells[0])
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in filled) < len(filled)


def _has_header(table: list[list[str]], options: TextOptions, features: Sequence[str], others: Sequence[str]) -> bool:
    if options.header is not None:
        return options.header
    first, below = table[0], [cells for cells in table[1:1000] if len(cells) == len(table[0])]
    names, wanted = set(map(loosely, first)), set(map(loosely, features))
    if wanted and wanted <= names:
        return True
    if any(not _NUMBER.fullmatch(name) for name in names & (wanted | set(map(loosely, others)))):
        return True

    filled = [column for column, cell in enumerate(first) if cell not in options.missing]
    columns = list(zip(*below, strict=True))
    # The first cells of the columns of numbers.
    tops = [first[at] for at in filled if not below or _number_share(columns[at][:50], options) > 0.5]
    numbers = [cell for cell in tops if _NUMBER.fullmatch(cell)]
    if tops and not numbers:
        return True
    # A name does not come up again in its column, as a category or a small count does.
    recurring = sum(first[at] in columns[at] for at in filled) if below else 0
    if not tops and (len(filled) < len(first) or 2 * recurring >= len(filled) or any(map(_NUMBER.fullmatch, first))):
        return False
    if not tops and not recurring:
        return True
    if tops and len(tops) < len(filled) and not recurring and _unlike_their_columns(first, below):
        return True
    counts_up = len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))) and recurring < len(filled)
    if not tops or counts_up or (below and len(numbers) < len(tops)):
        raise ValueError(
            f"its first row ({listing(first)}) could be names or data: pass `header=True` or `header=False`"
        )
    return False


def _unlike_their_columns(first: list[str], below: list[list[str]]) -> bool:
    """Whether most numbers of a first row lie far outside their columns, as wavelengths over a spectrum do."""
    outside = []
    for top, *cells in zip(first, *below[:_JUDGED_CELLS], strict=True):
        values = [float(cell.replace(",", ".")) for cell in (top, *cells) if _NUMBER.fullmatch(cell)]
        if _NUMBER.fullmatch(top) and len(values) > _LEAST_JUDGED_CELLS:
            low, high = min(values[1:]), max(values[1:])
            outside.append(not low - (high - low) <= values[0] <= high + (high - low))
    return 2 * sum(outside) > len(first) - 1


def _first_filled(column: Sequence[str], options: TextOptions) -> list[str]:
    return list(itertools.islice(itertools.filterfalse(set(options.missing).__contains__, column), _JUDGED_CELLS))


def _number_share(column: Sequence[str], options: TextOptions) -> float:
    """The share of a column's first filled cells that are numbers; NaN if none is filled."""
    if not (cells := _first_filled(column, options)):
        return float("nan")
    if _PLAIN_NUMBERS.fullmatch("\0".join([*cells, ""])):
        return 1.0
    return sum(n for cell, n in Counter(cells).items() if _SHOWN_NUMBER.fullmatch(cell)) / len(cells)


def _telling_comma(column: Sequence[str]) -> str | None:
    """A number whose comma cannot mark thousands, or else any with a comma."""
    if "," not in "".join(column):
        return None
    numbers = filter(_NUMBER.fullmatch, (cell for cell in column if "," in cell))
    first = next(numbers, None)
    return first and next(itertools.filterfalse(_MAY_BE_THOUSANDS.fullmatch, itertools.chain([first], numbers)), first)


def _telling_point(column: Sequence[str], options: TextOptions) -> str | None:
    """1.680 beside 818: every point has three digits after it, and the numbers without one are far larger."""
    cells = _first_filled(column[:_JUDGED_CELLS], options)
    if not ((pointed := [cell for cell in cells if "." in cell]) and all(map(_POINT_AND_THREE.fullmatch, pointed))):
        return None
    if not (whole := [float(cell) for cell in cells if cell.isdecimal()]) or max(whole) >= 1000:
        return None
    return pointed[0] if statistics.median(whole) > 10 * statistics.median(map(float, pointed)) else None


def decimal_mark(dialect: Dialect, columns: Sequence[int]) -> str:
    """The decimal mark in these number columns. If it is wrong for a later cell, that cell is an error."""
    with_comma = [cell for column in columns if (cell := dialect.commas[column])]
    if with_comma and all(map(_MAY_BE_THOUSANDS.fullmatch, with_comma)):
        raise ValueError(
            f"the comma in {with_comma[0]!r} could mark decimals or thousands: pass `decimal=','` or save the "
            "numbers without thousands separators"
        )
    if with_point := [cell for column in columns if (cell := dialect.points[column])]:
        raise ValueError(
            f"the point in {with_point[0]!r} could mark decimals or thousands, beside much larger whole numbers: pass "
            "`decimal='.'` or save the numbers without thousands separators"
        )
    return "," if with_comma else "."
