"""Delimited text, read strictly and as text, and then converted by our own casts."""

import bisect
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jbayes.io.dialect import (
    MISSING,
    SPACES,
    TextOptions,
    decimal_mark,
    detect,
    is_blank,
    number_share,
    open_text,
    records,
)
from jbayes.io.source import Batch, Source, position_names

_BLOCK_BYTES = 4 << 20
_CELLS_PER_BATCH = 1 << 19

# Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first.
_FORMULA = r"'*(?:[\t\r]|\s*[-+=@].)"
_PLAIN_NUMBER = r"^[-+](?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"


def guard_formulas(text: pa.Array) -> pa.Array:
    risky = pc.and_not(
        pc.match_substring_regex(text, f"(?s)^{_FORMULA}"), pc.match_substring_regex(text, _PLAIN_NUMBER)
    )
    return pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text) if pc.any(risky).as_py() else text


def unguard_formulas(text: pa.Array) -> pa.Array:
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    return pc.replace_substring_regex(text, f"(?s)^'({_FORMULA})", r"\1")


class TextSource(Source):
    def __init__(self, path: Path, options: TextOptions, expected: Sequence[str]) -> None:
        self.path, self._options = path, options
        self._dialect = dialect = detect(path, options, expected)
        self.named = dialect.header is not None
        if dialect.header is not None:
            self.names = unguard_formulas(pa.array(dialect.header, pa.string())).to_pylist()
        else:
            # A delimiter at the end of every line makes no column.
            trailing = dialect.width > 1 and not any(row[-1] for row in dialect.sample)
            self.names = position_names(dialect.width - trailing)

    def batches(self, numbers: Sequence[int], others: Sequence[int]) -> Iterator[Batch]:
        mark = self._options.decimal or decimal_mark(self._dialect, numbers)
        blocks = self._aligned_blocks() if self._dialect.delimiter == SPACES else self._delimited_blocks()
        nothing = [pa.array([], pa.string())] * self._dialect.width
        for block in itertools.chain([next(blocks, nothing)], blocks):
            block = self._without_blank_rows(block)
            yield Batch(
                [self._numbers(block[i], i, mark) for i in numbers],
                [unguard_formulas(block[i]) for i in others],
            )

    def holds_categories(self, position: int) -> bool:
        # A column that is mostly numbers stays one, so that a stray word in it is reported.
        return number_share(self._dialect.sample, position, self._options) <= 0.5

    def labels(self, column: pa.Array) -> pa.Array:
        encoded = self._cleaned(column).dictionary_encode()
        # An accent may be stored with its letter or apart from it.
        composed = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
        return pa.array(composed, pa.string()).take(encoded.indices)

    def _cleaned(self, column: pa.Array) -> pa.Array:
        column = pc.utf8_trim_whitespace(column)
        return pc.if_else(pc.is_in(column, pa.array(["", *self._options.missing])), None, column)

    def _rows(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Line numbers and cells of the data, by the slow reader that knows both."""
        width, skip = self._dialect.width, self._dialect.skip_lines
        with open_text(self.path, self._options.encoding) as file:
            lines = ("\n" if number < skip else line for number, line in enumerate(file))
            for line, cells in itertools.islice(records(lines, self._dialect.delimiter, strict), skip, None):
                if len(cells) != width and not is_blank(cells):
                    raise ValueError(
                        f"line {line} has {len(cells)} cell(s), but the table starts with {width}: correct the file, "
                        f"or pass --delimiter if {self._dialect.delimiter!r} is not what separates its columns"
                    )
                yield line, cells if len(cells) == width else [""] * width

    def _aligned_blocks(self) -> Iterator[list[pa.Array]]:
        rows = (cells for _, cells in self._rows(strict=True))
        while block := list(itertools.islice(rows, _CELLS_PER_BATCH // self._dialect.width + 1)):
            yield [pa.array(column, pa.string()) for column in zip(*block, strict=True)]

    def _delimited_blocks(self) -> Iterator[list[pa.Array]]:
        dialect = self._dialect
        if not dialect.sample and next(self._rows(), None) is None:
            return

        def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.replace(dialect.delimiter, "").strip():
                return "error"
            self.n_blank += 1
            return "skip"

        names = position_names(dialect.width)
        read = pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=dialect.skip_lines,
            block_size=_BLOCK_BYTES,
            encoding=self._options.encoding,
        )
        parse = pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged,
        )
        convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        try:
            with pyarrow.csv.open_csv(self.path, read, parse, convert) as reader:
                checked = False
                for block in reader:
                    # A quote left open in the last column swallows rows, and leaves none of them ragged.
                    if not checked and pc.any(pc.match_substring_regex(block.columns[-1], r"[\r\n]")).as_py():
                        checked = self._check_rows()
                    yield block.columns
        except (pa.ArrowInvalid, UnicodeError):
            self._check_rows()
            raise

    def _check_rows(self) -> bool:
        """Raise for the first malformed row, with its line number."""
        return all(True for _ in self._rows(strict=True))

    def _without_blank_rows(self, block: list[pa.Array]) -> list[pa.Array]:
        blank = np.full(len(block[0]), True)
        for column in block:
            blank &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)
            if not blank.any():
                return block
        self.n_blank += int(blank.sum())
        return [column.filter(~blank) for column in block]

    def _numbers(self, column: pa.Array, position: int, mark: str) -> pa.Array:
        if mark == "." and self._options.missing == MISSING and (numbers := _parse(column)) is not None:
            return numbers
        text = self._cleaned(column)
        if mark == ",":
            # A point cannot be a decimal mark as well, so it is made unreadable.
            text = pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")
        if (numbers := _parse(text)) is not None:
            return numbers
        value = column[bisect.bisect(range(len(text)), False, key=lambda row: _parse(text[: row + 1]) is None)].as_py()
        line = next((line for line, cells in self._rows() if cells[position] == value), "?")
        name = repr(self.names[position]) if self.named else position
        if set(value) & set(";\t|"):
            remedy = "pass --delimiter if the columns are split wrongly"
        elif set(value) & set(".,"):
            remedy = f"write it with no units or thousands separators, or pass --decimal if the mark is not {mark!r}"
        elif self.holds_categories(position):
            remedy = "leave the column out with --ignore, or fit categories with --density naive"
        else:
            remedy = "correct it, or name it with --missing"
        raise ValueError(f"line {line}, column {name}: {value[:80]!r} is not a number: {remedy}")


def _parse(text: pa.Array) -> pa.Array | None:
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
