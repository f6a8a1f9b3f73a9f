"""A column of a text file's cells, as labels or as numbers."""

import re
import unicodedata
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from jbayes.data.columns import first_non_number, parse_numbers
from jbayes.data.formats.formulas import unguard_formulas
from jbayes.data.formats.records import MISSING


def text_labels(column: pa.ChunkedArray, missing: Sequence[str]) -> pa.ChunkedArray:
    coded = column.combine_chunks().dictionary_encode()
    texts = map(str.strip, unguard_formulas(coded.dictionary).to_pylist())
    # An accent may be stored with its letter or apart from it.
    labels = pa.array([None if text in missing else unicodedata.normalize("NFC", text) for text in texts], pa.string())
    return pa.chunked_array([pa.DictionaryArray.from_arrays(coded.indices, labels, safe=False)])


def text_numbers(column: pa.ChunkedArray, mark: str, missing: Sequence[str]) -> pa.ChunkedArray | str:
    """The cells as float64, with this decimal mark; or else the first that is no number."""
    if mark == "." and missing == MISSING and (numbers := parse_numbers(column)) is not None:
        return numbers
    text = pc.utf8_trim_whitespace(column)
    text = pc.if_else(pc.is_in(text, pa.array(missing)), None, text)
    if pc.all(pc.is_in(lowered := pc.ascii_lower(text), pa.array(["true", "false", None]))).as_py():
        return pc.equal(lowered, "true").cast(pa.float64())
    if mark == ",":
        # A point cannot be a decimal mark as well, so it is made unreadable.
        text = pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")
    return column[first_non_number(text)].as_py() if (numbers := parse_numbers(text)) is None else numbers


def remedy_for(cell: str, mark: str, among_words: bool) -> str:
    """What to do about a cell that is no number."""
    if re.search(r"[;\t|]|\d +-?\d+$", cell) and not re.fullmatch(r"-?\d{1,3}( \d{3})+", cell):
        return "pass `delimiter=` if the columns are split wrongly"
    if set(cell) & set(".,%$€£¥"):
        return f"write a plain number, with no units or thousands separators, or pass `decimal=` if {mark!r} is wrong"
    if among_words:
        return "leave the column out with `ignore=`, or take it as categories by fitting with `density='naive'`"
    return "correct it, name it with `missing=`, or fit it with `categorical=`"
