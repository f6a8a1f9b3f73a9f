"""Opening a data file, and choosing its columns."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from jbayes.data.columns import CellError, arrow_column, without_codes
from jbayes.data.files.paths import DataFile
from jbayes.data.formats.opening import open_source
from jbayes.data.formats.records import MISSING, TextOptions
from jbayes.data.formats.source import Wanted, is_position_name
from jbayes.data.formats.text import TextSource
from jbayes.data.header import Header
from jbayes.data.lists import element_type, list_width
from jbayes.data.screening import SCREENED_ROWS
from jbayes.support.faults import TemporaryError, is_temporary
from jbayes.support.labels import names_or_positions
from jbayes.support.stores import StorePath

_GLANCED_ROWS = 256


@contextmanager
def about(path: Path, *others: type[Exception]) -> Iterator[None]:
    """Make errors name the file."""
    try:
        yield
    except CellError as error:
        raise CellError(f"{path}: {error.problem}", error.row, error.remedy) from None
    except (ValueError, EOFError, pa.ArrowException, OSError) as error:
        if isinstance(path, StorePath) and (fault := path.store.fault(f"cannot read {path}", str(error))):
            raise fault from None
        if isinstance(error, OSError) and (OSError not in others or str(error).startswith(f"cannot read {path}")):
            raise
        raise (TemporaryError if is_temporary(error) else ValueError)(f"{path}: {error}") from None


class Table(Header):
    """A file's columns, and after them those of its partition.

    `features` and `others` are the columns that the caller will look for.
    """

    remedy = "leave out any others with `ignore=`"

    def __init__(self, file: DataFile, options: TextOptions, features: Sequence[str], others: Sequence[str]) -> None:
        self.path = file.path
        # The names that some positions stand for.
        self.aliases: dict[str, str] = {}
        expected = [name for name in features if name not in file.partitions]
        with about(file.path, OSError):
            # A worker has another working folder.
            source = open_source(file.path.absolute(), options, expected, names_among(others))
        partitions = {key: value for key, value in file.partitions.items() if key not in source.names}
        self.source, self.is_text = source, isinstance(source, TextSource)
        self.missing_codes = () if options.missing == MISSING else options.missing
        self.partitions = dict(enumerate(partitions.values(), len(source.names)))
        super().__init__([*source.names, *partitions])
        self.types = [*source.types, *(value.type for value in partitions.values())]
        self._no_features = [*source.index_names, *(key for key in file.spelled_keys() if key in partitions)]

    def holds_categories(self, position: int) -> bool:
        if position in self.partitions:
            return pa.types.is_string(self.types[position])
        return position not in self.elements and self.source.holds_categories(position)

    def type_of(self, position: int) -> pa.DataType:
        kind = self.types[self.column_of(position)]
        return element_type(kind) if position in self.elements else kind

    def list_width(self, position: int) -> int | None:
        if element_type(kind := self.types[position]) is None:
            return None
        if isinstance(kind, pa.FixedSizeListType):
            return kind.list_size
        wanted = Wanted([position], [], _GLANCED_ROWS)
        tables = (rows for segment in self.source.segments(1) for rows in self.source.read(segment, wanted))
        return next(filter(None, (list_width(rows.column(0), self.names[position]) for rows in tables)), 0)

    def positions(self, wanted: Sequence[str]) -> list[int]:
        """Columns given by name, or by position in the file: 0 first, -1 last."""
        known, width = set(self.names[: self.n_columns]), len(self.source.names)
        given = names_or_positions([self.aliases.get(text, text) for text in wanted], known)
        named = [each for each in dict.fromkeys(given) if isinstance(each, str)]
        if not self.source.named and (absent := [name for name in named if name not in known]):
            raise ValueError(
                f"it has no header, so there is no column {absent[0]!r}: give a position (0 first, -1 last), "
                "or pass `header=True`"
            )
        found = dict(zip(named, super().positions(named), strict=True))
        if beyond := [each for each in given if isinstance(each, int) and not -width <= each < width]:
            raise ValueError(f"there is no column {beyond[0]}: positions go from 0 to {width - 1}")
        return [found[each] if isinstance(each, str) else each % width for each in given]

    def samples(self, positions: Sequence[int]) -> dict[int, tuple[str, pa.ChunkedArray]]:
        """The name and first cells of those of these columns that the file stores; as numbers, where they all are."""
        source, stored = self.source, sorted(at for at in positions if at < len(self.source.names))
        if not stored:
            return {}
        numbers = [at for at in stored if not source.holds_categories(at)]
        # A short first segment is quick to read, but every segment takes time to find.
        first = source.first_segment(min(max(source.n_rows // 64, SCREENED_ROWS), 1 << 20))
        if (rows := next(source.read(first, Wanted(stored, numbers, SCREENED_ROWS)), None)) is None:
            return {}

        def typed(at: int, column: pa.ChunkedArray) -> pa.ChunkedArray:
            if self.is_text and not source.holds_categories(at):
                # A cell that is no number is reported later, with its line.
                with suppress(ValueError):
                    column = source.numbers({at: column}, first)[at]
            if not pa.types.is_floating(column.type):
                column = arrow_column(source.labels(column), self.names[at])
            return without_codes(column, self.missing_codes)

        return {
            at: (self.names[at], typed(at, own)) for at, own in zip(stored, rows[:SCREENED_ROWS].columns, strict=True)
        }

    def has(self, column: str) -> bool:
        with suppress(ValueError):
            return bool(self.positions([column]))
        return False

    def remaining(self, taken: Collection[int]) -> list[int]:
        return [at for at in super().remaining(taken) if self.names[at] not in self._no_features]

    def can_match(self, names: Sequence[str] | None) -> bool:
        """Whether a model's features are to be found by name: only if both sides have real names, or the same."""
        if names is None:
            return False
        return set(names) <= set(self.names) or (self.source.named and not is_position_name(names[0]))


def names_among(columns: Sequence[str]) -> list[str]:
    return [column for column in names_or_positions(columns, ()) if isinstance(column, str)]
