"""Delimited text, read strictly. No column's type is guessed."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jbayes.data.formats.dialect import decimal_mark, detect
from jbayes.data.formats.formulas import unguard_formulas
from jbayes.data.formats.records import (
    COMPRESSIONS,
    SPACES,
    LineError,
    TextOptions,
    is_blank,
    open_bytes,
    open_text,
    records,
)
from jbayes.data.formats.source import Segment, Source, Wanted, position_names
from jbayes.data.formats.text_cells import remedy_for, text_labels, text_numbers
from jbayes.data.formats.workbooks import WORKBOOKS
from jbayes.data.totals import ends_with_totals, may_be_totals
from jbayes.engine.workers import spans
from jbayes.support.transfers import is_remote, map_requests

_BLOCK_BYTES, _CACHED_BYTES = 4 << 20, 1 << 16
_ALIGNED_CELLS = 1 << 17
# A file is cut only where this much text, and this many lines, are plain rows.
_PLAIN_BYTES, _PLAIN_LINES = 1 << 14, 32
_USUAL_COMPRESSION = 3


class TextSource(Source):
    """A segment is a range of bytes, or the empty range for all of a file that cannot be cut."""

    def __init__(self, path: Path, options: TextOptions, features: Sequence[str], others: Sequence[str]) -> None:
        self.path, self._options, self._size = path, options, path.stat().st_size
        self._dialect = dialect = detect(path, options, features, others)
        self.named, self._is_aligned = dialect.header is not None, dialect.delimiter == SPACES
        if dialect.header is not None:
            self.names = unguard_formulas(pa.array(dialect.header, pa.string())).to_pylist()
        else:
            self.names = position_names(dialect.width - dialect.trailing)
        self.types = [pa.string()] * len(self.names)
        compressed = path.suffix.lower() in (*COMPRESSIONS, *WORKBOOKS)
        self._can_cut = options.encoding == "utf-8" and not compressed
        unpacked = self._size * (_USUAL_COMPRESSION if compressed else 1)
        self.n_rows = max(round(unpacked / dialect.line_length), 1) * dialect.has_rows

    def row_bytes(self, positions: Sequence[int]) -> float:
        return self._dialect.line_length + 4 * self._dialect.width + 8 * len(positions)

    def holds_categories(self, position: int) -> bool:
        # A column that is mostly numbers stays one, so that a stray word in it is reported.
        return self._dialect.number_shares[position] <= 0.5

    def segments(self, batch_rows: int, most: int | None = None) -> list[Segment]:
        if not self._can_cut:
            return [Segment(range(0), True)]
        # A little short of a batch, since later lines may be shorter.
        step = max(int(0.9 * batch_rows * self._dialect.line_length), 1)
        offsets = range(self._dialect.skip_length + step, self._size, step)[:most]
        found = map_requests(self._cut_after, offsets, is_remote(self.path))
        cuts = sorted({0, self._size, *filter(None, found)})
        return [Segment(range(start, stop), stop - start > 1.5 * step) for start, stop in itertools.pairwise(cuts)]

    def first_segment(self, batch_rows: int) -> Segment:
        return self.segments(2 * batch_rows, 1)[0]

    def _cut_after(self, offset: int) -> int | None:
        """The start of the next line, unless that may lie inside a quoted cell."""
        width, quoting = self._dialect.width, self._dialect.quoting
        with self.path.open("rb") as file:
            file.seek(offset)
            text = file.read(max(_PLAIN_BYTES, int(_PLAIN_LINES * self._dialect.line_length)))
        passed, *lines = text.split(b"\n")[:-1] or [b""]
        mark = quoting.mark.encode()
        open_quote = any((line.count(mark) - line.count(b"\\" + mark) * bool(quoting.escape)) % 2 for line in lines)
        if len(lines) < 2 or open_quote or (width == 1 and self.holds_categories(0)):
            return None
        try:
            rows = records((line.decode("latin-1") for line in lines), self._dialect.delimiter, quoting, True)
            widths = {len(cells) for _, cells in rows if not is_blank(cells)}
        except LineError:
            return None
        return offset + len(passed) + 1 if widths == {width} else None

    def read(self, segment: Segment, wanted: Wanted) -> Iterator[pa.Table]:
        where, last, n_rows = segment.where, None, 0
        with self._numbering(where):
            if (clean := self._read_clean(segment, wanted)) is not None:
                yield clean
                return
            blocks = self._aligned_blocks(where) if self._is_aligned else self._delimited_blocks(where, wanted.on_blank)
            for block in self._without_gaps(blocks, where, wanted.on_blank):
                last, n_rows = block if len(block) else last, n_rows + len(block)
                yield block.select(wanted.positions)
        if last is not None and where.stop in (0, self._size):
            whole = not where.start and n_rows == len(last)
            if word := ends_with_totals(last, whole):
                raise ValueError(f"its last row, {word!r}, holds the totals of the others: delete that row")

    def _without_gaps(self, blocks: Iterator[pa.Table], where: range, on_blank: Any) -> Iterator[pa.Table]:
        """Leaves out empty lines, and empty rows at the file's end. A row of empty cells amid the data is a row."""
        width, waiting = self._dialect.width, list[pa.Table]()
        # Arrow gives an empty line as a row of empty cells, so the slow reader must tell them apart, if it is asked.
        sizes = (len(cells) for _, cells in self._rows(where, padded=False) if is_blank(cells))
        has_cells = (size == width or width == 1 for size in sizes if size in (0, width) or self._is_aligned)

        def settled(rows: pa.Table) -> pa.Table:
            if not (blank := _blank_rows(rows)).any():
                return rows
            blank[blank] = [not next(has_cells, False) for _ in range(blank.sum())]
            on_blank(int(blank.sum()))
            return rows.filter(~blank)

        for block in blocks:
            if end := len(block) - int(np.argmin(np.append(_blank_rows(block)[::-1], False))):
                yield from map(settled, [*waiting, block[:end]])
                waiting = []
            waiting.append(block[end:])
        if where.stop in (0, self._size):
            on_blank(sum(map(len, waiting)))
        else:
            yield from map(settled, waiting)

    def _read_clean(self, segment: Segment, wanted: Wanted) -> pa.Table | None:
        """A segment with its numbers converted as it is parsed, which is quicker; None if it needs a closer look."""
        dialect, where = self._dialect, segment.where
        mark = self._options.decimal or ("," if any(dialect.commas[at] for at in wanted.numbers) else ".")
        # Arrow would take a code such as -9,9 for a number, if spaces stood around it.
        if segment.long or (mark == "," and "," in "".join(self._options.missing)):
            return None
        with open_bytes(self.path, where) as file:
            # Without a size, Arrow joins it from small pieces.
            text = file.read(len(where))
        # Only a quote or an escape can hide a line break, and looking for them takes a fifth of the time.
        quoted = any(each.encode() in text for each in dialect.quoting if each)
        if (text := _singly_spaced(text, quoted) if self._is_aligned else text) is None:
            return None
        if where.stop == self._size:
            line = text[max(text.rfind(end, 0, -2) for end in (b"\n", b"\r")) + 1 :].decode(errors="replace")
            if line.count(dialect.quoting.mark) % 2:
                # Arrow would close a quote that a file cut short leaves open.
                self._check_rows(where)
            if may_be_totals(cell.strip("\"' ") for cell in line.strip().split(dialect.delimiter)):
                return None
        names, (read, parse) = position_names(dialect.width), self._csv_options(where)
        parse.newlines_in_values = quoted
        convert = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()) | {names[at]: pa.float64() for at in wanted.numbers},
            null_values=self._options.missing,
            include_columns=[names[at] for at in wanted.positions],
            decimal_point=mark,
        )
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(text), read, parse, convert)
        except pa.ArrowInvalid:
            return None
        spans_lines = quoted and text.count(b"\n") + (not text.endswith(b"\n")) != read.skip_rows + len(table)
        return None if spans_lines or _blank_rows(table).any() else table

    def labels(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        return text_labels(column, self._options.missing)

    def values(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        return unguard_formulas(column)

    def numbers(self, columns: dict[int, pa.ChunkedArray], segment: Segment) -> dict[int, pa.ChunkedArray]:
        mark = self._options.decimal or decimal_mark(self._dialect, list(columns))
        with self._numbering(segment.where):
            texts = {at: column for at, column in columns.items() if pa.types.is_string(column.type)}
            return columns | {at: self._numbers(text, at, mark, segment.where) for at, text in texts.items()}

    @contextmanager
    def _numbering(self, where: range) -> Iterator[None]:
        """Make errors count lines from the start of the file."""
        try:
            yield
        except LineError as error:
            with self.path.open("rb") as file:
                blocks = (file.read(span.stop - span.start) for span in spans(where.start, _BLOCK_BYTES))
                error.line += sum(block.count(b"\n") for block in blocks)
            raise ValueError(str(error)) from None

    def _rows(self, where: range, strict: bool = False, padded: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Line numbers and cells of the data, by the slow reader that knows both."""
        width, skip = self._dialect.width, 0 if where.start else self._dialect.skip_lines
        with open_text(self.path, self._options.encoding, where) as file:
            lines = ("\n" if number < skip else line for number, line in enumerate(file))
            for line, cells in itertools.islice(
                records(lines, self._dialect.delimiter, self._dialect.quoting, strict), skip, None
            ):
                if len(cells) != width and not is_blank(cells):
                    raise LineError(
                        line,
                        f" has {len(cells)} cell(s), but the table starts with {width}: correct the file, "
                        f"or pass `delimiter=` if {self._dialect.delimiter!r} is not what separates its columns",
                    )
                yield line, cells if len(cells) == width or not padded else [""] * width

    def _aligned_blocks(self, where: range) -> Iterator[pa.Table]:
        rows, names = (cells for _, cells in self._rows(where, strict=True)), position_names(self._dialect.width)
        while block := list(itertools.islice(rows, _ALIGNED_CELLS // len(names) + 1)):
            yield pa.table([pa.array(column, pa.string()) for column in zip(*block, strict=True)], names=names)

    def _csv_options(self, where: range) -> tuple[pyarrow.csv.ReadOptions, pyarrow.csv.ParseOptions]:
        dialect = self._dialect
        read = pyarrow.csv.ReadOptions(
            column_names=position_names(dialect.width),
            skip_rows=0 if where.start else dialect.skip_lines,
            block_size=max(_BLOCK_BYTES, int(4 * dialect.line_length)),
            encoding=self._options.encoding,
            use_threads=False,
        )
        parse = pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True, ignore_empty_lines=False)
        parse.quote_char, parse.escape_char = dialect.quoting.mark, dialect.quoting.escape or False
        return read, parse

    def _delimited_blocks(self, where: range, on_blank: Callable[[int], None]) -> Iterator[pa.Table]:
        dialect = self._dialect
        if not dialect.has_rows and next(self._rows(where), None) is None:
            return

        def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.replace(dialect.delimiter, "").strip():
                return "error"
            on_blank(1)
            return "skip"

        read, parse = self._csv_options(where)
        parse.invalid_row_handler = on_ragged
        convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(read.column_names, pa.string()))
        try:
            with open_bytes(self.path, where) as file, pyarrow.csv.open_csv(file, read, parse, convert) as reader:
                checked = False
                for block in reader:
                    if not checked and any(map(_spans_lines, block.columns)):
                        self._check_rows(where)
                        checked = True
                    yield pa.table(block)
        except (pa.ArrowInvalid, UnicodeError):
            self._check_rows(where)
            raise

    def _check_rows(self, where: range) -> None:
        """Raise for the first malformed row, with its line number."""
        deque(self._rows(where, strict=True), 0)

    def _numbers(self, column: pa.ChunkedArray, position: int, mark: str, where: range) -> pa.ChunkedArray:
        if not isinstance(value := text_numbers(column, mark, self._options.missing), str):
            return value
        name = repr(self.names[position]) if self.named else position
        remedy = remedy_for(value, mark, self.holds_categories(position))
        problem = f"column {name}: {value[:80]!r} is not a number: {remedy}"
        line = next((line for line, cells in self._rows(where) if cells[position] == value), None)
        raise ValueError(problem) if line is None else LineError(line, f", {problem}")


def _spans_lines(column: pa.Array) -> bool:
    """A quote left open swallows the rows up to the next one, and may leave none of them ragged."""
    text = bytes(column.buffers()[2] or b"")
    return b"\n" in text or b"\r" in text


def _singly_spaced(text: bytes, quoted: bool) -> bytes | None:
    """Aligned text with one space between cells. None if some of its spaces may lie within quotes."""
    codes = np.frombuffer(text, np.uint8)
    pieces = (codes[span.start : span.stop + 1] for span in spans(len(codes), _CACHED_BYTES))
    # The greater of two neighbours is a space only if the other is a space or a line break.
    padded = any((np.maximum(piece[:-1], piece[1:]) == ord(" ")).any() for piece in pieces)
    if not (padded or b"\t" in text or b" " in (text[:1], text[-1:])):
        return text
    return None if quoted else b"\n".join([*(b" ".join(line.split()) for line in text.splitlines()), b""])


def _blank_rows(block: pa.Table) -> np.ndarray:
    """The rows with nothing in any of these columns, of text or of numbers."""
    blank = np.full(len(block), True)
    for column in sorted(block.columns, key=lambda column: column.type == pa.string()):
        if blank.any():
            is_text = column.type == pa.string()
            blank &= (pc.equal(pc.utf8_trim_whitespace(column), "") if is_text else column.is_null()).to_numpy()
    return blank
