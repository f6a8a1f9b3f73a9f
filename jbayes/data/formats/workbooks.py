"""A workbook's sheet as CSV, so that titles, headers, totals and missing cells are treated as they are in text."""

import csv
import functools
import io
from pathlib import Path
from typing import Any

from jbayes.support.extras import needs
from jbayes.support.labels import listing
from jbayes.support.transfers import local_copy, version

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def sheet_text(path: Path) -> bytes:
    return _converted(path, version(path))


@functools.lru_cache(1)
def _converted(path: Path, stamp: object) -> bytes:
    with needs("excel"):
        from python_calamine import CalamineError, CalamineWorkbook

    try:
        with local_copy(path) as local, CalamineWorkbook.from_path(local) as book:
            cells = (book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in book.sheet_names)
            sheets = {name: rows for name, rows in zip(book.sheet_names, cells, strict=True) if rows}
    except CalamineError as error:
        raise ValueError(f"it cannot be read as a workbook ({error})") from None
    # The longest sheet is no note: it may be text that was pasted without being split into columns.
    longest = max(map(len, sheets.values()), default=0)
    sheets = {name: rows for name, rows in sheets.items() if len(rows) == longest or not _is_note(rows)}
    if len(sheets) > 1:
        raise ValueError(f"it has cells on the sheets {listing(list(sheets))}: save the one with the data by itself")
    text = io.StringIO()
    # A workbook holds every number as a float.
    csv.writer(text).writerows(
        [int(cell) if type(cell) is float and cell.is_integer() else cell for cell in row]
        for row in next(iter(sheets.values()), [])
    )
    return text.getvalue().encode()


def _is_note(rows: list[list[Any]]) -> bool:
    return all(len(row) == 1 and isinstance(row[0], str) for row in rows)
