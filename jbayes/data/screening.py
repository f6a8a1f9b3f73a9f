"""What a fit should not take as it stands: identifiers among the columns, and numbers that are codes for missing."""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.data.columns import is_categorical
from jbayes.support.labels import Label, listing, spelled_value

# So many rows are looked at, and fewer than the least tell nothing.
SCREENED_ROWS, _LEAST_ROWS = 2000, 20
# Wider data are counts or spectra, and a sample of them would be large.
MOST_SCREENED = 2000
_SCREENED_CELLS = 1 << 16
_MOSTLY = 0.9
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|index|row|rownames?|row.?(names?|num|number|no)))|.*[a-z](Id|ID)")
_TEXT_KINDS = {
    "e-mail addresses": re.compile(r"[^@\s]++@[^@\s]+\.\w++"),
    "timestamps": re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*"),
}
_NUMBER = re.compile(r"[-+]?(\d++\.?\d*+|\.\d+)([eE][-+]?\d+)?")
_DIGITS = re.compile(r"\W*+\d[\d.,\s]*+\W*+")
_AMOUNT = re.compile(r"\s*+[-+]?(?P<before>[$€£¥₹]?)\s*[-+]?\d[\d.,]*\s*(?P<after>([^\d\s.,][^\d]{0,11})?)")
_VECTOR = re.compile(r"\[\s*+[-+.eE\d]++([,\s]++[-+.eE\d]++)++[,\s]*+\]")
_LEAST_AMOUNTS, _MANY_LEVELS = 13, 20
_CODES = np.array([9, 99, 999, 9999, 99999, 999999, 99.9, 999.9, 9999.9, 99.99, 999.99])
# A 9 or a 99 may well be the top of a scale.
_LEAST_HIGH_CODE = 900
_DITTO = {'"', "''", '-"-', "\u3003", "\u201d", "\u201e", "ditto"}
# A label with more different fractions than this is a measurement.
_MOST_FRACTIONS = 50


class FitWarning(UserWarning):
    """Says what a fit left out, regularised or found suspicious.

    The model is still made. To make such a fit fail, use `warnings.simplefilter("error", jb.FitWarning)`.

    Examples:
        >>> import warnings
        >>> import jbayes as jb
        >>> with warnings.catch_warnings(record=True, action="always", category=jb.FitWarning) as caught:
        ...     model = jb.fit([[3.0], [5.0], [6.0], [8.0], [7.0]], ["a", "a", "b", "b", None], "lda")
        >>> print(caught[0].message)
        left out 1 row(s) with no label: an empty cell, or one read as missing, such as NA
    """


def may_identify(name: str, first: float, second: float) -> bool:
    """Whether a column of numbers with this name and these first cells needs a closer look. Few do."""
    if first != first or (first in (0, 1) and second not in (0, first)):
        return True
    return not first % 1 and bool(_ID_NAME.fullmatch(name))


def without_identifiers(positions: Sequence[int], samples: dict[int, tuple[str, pa.ChunkedArray]]) -> list[int]:
    """The `positions` of the columns that can be features. It warns of the rest.

    `samples` has the name and first cells of those that are in doubt.
    """
    reasons = {at: why for at, (name, cells) in samples.items() if (why := _identifies(name, cells))}
    if len(reasons) in (0, len(positions)):
        return list(positions)
    named = ", ".join(f"{samples[at][0]!r} ({why})" for at, why in itertools.islice(reasons.items(), 12))
    warnings.warn(f"left out column {named}: to fit one, name it in `features=`", FitWarning, stacklevel=2)
    return [at for at in positions if at not in reasons]


def _identifies(name: str, cells: pa.ChunkedArray) -> str | None:
    """What a column holds, if that is no feature."""
    if pa.types.is_timestamp(kind := cells.type) or pa.types.is_date(kind):
        return "timestamps"
    cells = cells.drop_null() if cells.null_count else cells
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return _numbers_identify(name, cells.to_numpy()) if len(cells) >= _LEAST_ROWS else None
    if not is_categorical(kind) or pa.types.is_boolean(kind):
        return None
    _refuse_units(name, seen := cells.unique().to_pylist())
    return _texts_identify(name, seen, len(cells)) if len(cells) >= _LEAST_ROWS else None


def _numbers_identify(name: str, values: np.ndarray) -> str | None:
    if values[0] in (0, 1) and (np.diff(values) == 1).all():
        return "row numbers"
    whole = _ID_NAME.fullmatch(name) and (values == values.round()).all()
    return "identifiers" if whole and len(np.unique(values)) > _MOSTLY * len(values) else None


def _texts_identify(name: str, seen: list[str], n_rows: int) -> str | None:
    def mostly(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(map(bool, map(pattern.fullmatch, seen))) > len(seen)

    if kind := next((kind for kind, pattern in _TEXT_KINDS.items() if mostly(pattern)), None):
        return kind
    if len(seen) <= _MOSTLY * n_rows:
        return None
    if mostly(_VECTOR):
        raise ValueError(
            f"column {name!r} holds lists of numbers that were written as text: keep them as lists, as Parquet does, "
            "give each number a column, or leave the column out"
        )
    # Numbers that a stray word has turned into text must be reported, and not dropped.
    return "identifiers or free text" if _ID_NAME.fullmatch(name) or not mostly(_DIGITS) else None


def _refuse_units(name: str, seen: list[str]) -> None:
    """As categories, many different amounts would lose their order."""
    amounts = list(filter(None, map(_AMOUNT.fullmatch, seen))) if len(seen) >= _LEAST_AMOUNTS else []
    for unit, count in Counter(match["before"] + match["after"] for match in amounts).most_common(1):
        if unit and count > _MOSTLY * len(seen):
            raise ValueError(
                f"column {name!r} holds numbers with a unit, such as {amounts[0][0]!r}: write them without it, "
                "or to fit them as categories name the column in `features=`"
            )


def are_spoilt_numbers(levels: Sequence[Label]) -> bool:
    """Whether they are many numbers that a stray word has turned into text."""
    if len(levels) < _MANY_LEVELS or not isinstance(levels[0], str):
        return False
    return 0 < sum(not _NUMBER.fullmatch(str(level)) for level in levels) <= len(levels) // _MANY_LEVELS


def screened_rows(n_features: int) -> int:
    """Fewer for wide data, where looking at them would take as long as the fit."""
    return min(max(_SCREENED_CELLS // max(n_features, 1), SCREENED_ROWS // 10), SCREENED_ROWS)


def point_out_codes(x: np.ndarray, names: Sequence[Any]) -> None:
    """Warn of a number such as -999 that lies far outside the rest of its column."""
    if len(x) < _LEAST_ROWS or x.dtype.kind not in "fi":
        return
    if not x.size or (np.fmin.reduce(x, None) > -_CODES[0] and np.fmax.reduce(x, None) < _LEAST_HIGH_CODE):
        return
    found = []
    for sign, ends in (-1, np.fmin.reduce(x, 0)), (1, np.fmax.reduce(x, 0)):
        codes = _CODES[(0 if sign < 0 else _LEAST_HIGH_CODE) < _CODES]
        codes = codes[codes <= np.finfo(x.dtype).max] if x.dtype.kind == "f" else codes
        suspects = (sign * ends[:, None] == (codes.astype(x.dtype) if x.dtype.kind == "f" else codes)).any(1)
        for column in np.flatnonzero(suspects).tolist():
            cells, code = sign * x[:, column].astype(float), sign * float(ends[column])
            rest = cells[(cells < code) & np.isfinite(cells)]
            if len(rest) and (code - rest.max() > np.ptp(rest) or (sign < 0 and rest.max() <= 0)):
                found.append(f"{ends[column]:g} in {names[column]!r}")
    if found:
        warnings.warn(
            f"{', '.join(found[:12])} looks like a code for a missing value, and is taken as a number: make it NaN, "
            "or for files name it with `missing=`",
            FitWarning,
            stacklevel=2,
        )


def refuse_false_classes(classes: Sequence[Label], n_rows: int) -> None:
    """Raise for labels that are ditto marks, or a measurement."""
    if marks := [label for label in classes if isinstance(label, str) and label.strip().lower() in _DITTO]:
        raise ValueError(f"the label {marks[0]!r} is a ditto mark: write the class in every row")
    if len(classes) < _LEAST_ROWS:
        return
    values = (spelled_value(label) if isinstance(label, str) else label for label in classes)
    count = sum(isinstance(value, float) and not value.is_integer() for value in values)
    if count > min(_MOST_FRACTIONS, n_rows / 2):
        raise ValueError(
            f"the label has {count:,} different fractions, such as {listing(classes[:3])}, so it is a measurement and "
            "not a class: name the class column, or cut this one into classes"
        )
