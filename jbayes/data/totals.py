"""The row of totals that ends many a spreadsheet, and would pass for one more case."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jbayes.data.columns import UNLABELLED, parse_numbers
from jbayes.engine.rows import Rows
from jbayes.support.labels import Label

_WORD = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totale?)\s*:?", re.IGNORECASE)
# The cells may be shown with fewer digits than were added.
_ROUNDING = 0.01


def may_be_totals(cells: Iterable[str]) -> bool:
    return any(_WORD.fullmatch(cell.strip()) for cell in cells)


def ends_with_totals(text: pa.Table, whole: bool) -> str | None:
    """The word that marks the last row as totals, if a number in it bears that out.

    `text` is the `whole` table, or only its last rows.
    """
    above, last = text[:-1], [column[-1].as_py().strip() for column in text.columns]
    words = [
        cell
        for cell, column in zip(last, above.columns, strict=True)
        if _WORD.fullmatch(cell) and not pc.any(pc.equal(pc.utf8_trim_whitespace(column), cell)).as_py()
    ]
    return words[0] if words and len(above) > 1 and any(_adds_up(column, whole) for column in text.columns) else None


def _adds_up(text: pa.ChunkedArray, whole: bool) -> bool:
    text = pc.replace_substring(pc.utf8_trim_whitespace(text), ",", ".")
    numbers = parse_numbers(pc.if_else(pc.match_substring_regex(text, r"\d"), text, None))
    return numbers is not None and _is_total(numbers.to_numpy(), whole)


def refuse_totals_class(numbers: Rows, codes: np.ndarray, classes: Sequence[Label]) -> None:
    """Raise if the last row's label marks it as totals, no other row has that label, and a number bears it out."""
    if len(codes) < 3 or codes[-1] == UNLABELLED or not _WORD.fullmatch(word := str(classes[codes[-1]]).strip()):
        return
    if (codes == codes[-1]).sum() == 1 and any(_is_total(column, True) for column in numbers[:].T):
        raise ValueError(f"the last row, {word!r}, holds the totals of the others: delete that row")


def _is_total(column: np.ndarray, whole: bool) -> bool:
    above, last = np.nan_to_num(column[:-1]), column[-1]
    total = above.sum()
    adds_up = abs(last - total) <= _ROUNDING * abs(total) if whole else abs(last) >= (1 - _ROUNDING) * abs(total)
    return bool(adds_up and abs(last) > np.abs(above).max())
