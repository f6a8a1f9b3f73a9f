"""Rows that come one by one: a list of dicts, or one row of a pandas table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def from_records(data: Any, features: Sequence[str] | None) -> Any:
    """Such rows as a dict of columns, and other data as they are. A key that a record lacks is a missing cell."""
    if hasattr(data, "iloc") and data.ndim == 1 and not set(features or ()).isdisjoint(map(str, data.index)):
        return {name: [value] for name, value in data.items()}
    if not (isinstance(data, list | tuple | np.ndarray) or hasattr(data, "to_list")) or getattr(data, "ndim", 1) != 1:
        return data
    first = next(iter(data), None)
    if isinstance(first, str):
        raise ValueError(
            "x is one column of text, but must be (rows, features): count its words with a vectoriser, such as "
            "scikit-learn's CountVectorizer, or pass categories as the columns of a table"
        )
    if not isinstance(first, Mapping):
        return data
    if not all(isinstance(record, Mapping) for record in data):
        raise ValueError("the first row is a dict, so every row must be one")
    names = dict.fromkeys(name for record in data for name in record)
    return {name: [record.get(name) for record in data] for name in names}
