"""Names of classes, actions and features, and finding one among them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from jbayes.support.addresses import without_credentials

Label = str | int | float | bool
# For each feature, the names of its categories, or None if it is a number.
Levels = tuple[tuple[Label, ...] | None, ...]
# The name of an element of a column of lists: the column, the index and the length.
ELEMENT = re.compile(r"(.*)_(\d+)_of_(\d+)", re.DOTALL)
# The quotes and dashes that a word processor puts in, and what was typed.
_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def as_labels(values: Iterable[Any], name: str, count: int | None = None) -> tuple[Label, ...]:
    """Distinct labels as plain Python values."""
    if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, not {values!r}")
    labels = tuple(value.item() if hasattr(value, "item") else value for value in values)
    for label in labels:
        if not isinstance(label, Label) or label != label:
            raise ValueError(f"{name} must be text, numbers or booleans, but one is {label!r}")
    if count is not None and len(labels) != count:
        raise ValueError(f"{name} has {len(labels)} names ({listing(labels)}) where {count} are needed")
    # Labels also name output columns, so 1 and "1" clash as 1 and True do.
    for keys in (labels, tuple(map(str, labels))):
        if len(set(keys)) < len(keys):
            label, times = next(each for each in Counter(keys).items() if each[1] > 1)
            raise ValueError(f"{name} has {label!r} {times} times: each must be different")
    return labels


def as_names(values: Iterable[Any], name: str, count: int | None = None) -> tuple[str, ...]:
    # Hashed words may have a million names, which are checked again whenever their model is changed.
    plain = isinstance(values, tuple | list) and count in (None, len(values)) and {*map(type, values)} == {str}
    if plain and len(set(names := tuple(values))) == len(names):
        return names
    return tuple(map(str, as_labels(values, name, count)))


def find_labels(wanted: Iterable[Any], labels: Sequence[Label], loose: bool = False) -> list[int | None]:
    """The position of each wanted value among `labels`.

    Text also finds the number or boolean that it spells, and the reverse: text files and TOML keys have no
    other way to name one. If `loose`, a word also finds the only label that differs from it just in case or spacing.
    """
    wanted = list(wanted)
    exact: dict[Any, int] = {label: index for index, label in enumerate(labels)}
    if None not in (places := [exact.get(value) for value in wanted]):
        return places
    spelled = {_composed(label): index for index, label in enumerate(labels)}
    typed = {label: index for label, index in exact.items() if not isinstance(label, str)}

    def find(value: Any) -> int | None:
        if value in exact:
            return exact[value]
        if (text := _composed(value)) in spelled or not isinstance(value, str):
            return spelled.get(text)
        return typed.get(spelled_value(value))

    found = [(value, find(value)) for value in wanted]
    if not loose or all(index is not None for _, index in found):
        return [index for _, index in found]
    times = Counter(map(loosely, labels))
    # Single letters may well be meant to differ.
    alike = {key: index for index, key in enumerate(map(loosely, labels)) if times[key] == 1 and len(key) > 1}
    return [alike.get(loosely(value)) if index is None else index for value, index in found]


def _composed(label: Any) -> str:
    # An accent may be stored with its letter or apart from it.
    return without_zero_fraction(unicodedata.normalize("NFC", str(label)))


def without_zero_fraction(text: str) -> str:
    """1 for 1.0, which is how pandas writes whole numbers once one is null."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def loosely(label: Any) -> str:
    """What is left of a name without its case, outer spaces, last full stop, Unicode form and curly quotes."""
    text = unicodedata.normalize("NFKC", str(label)).translate(_TYPED)
    return text.rstrip("\0").strip().removesuffix(".").casefold()


def spelled_value(text: str) -> Any:
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.lower())


def level_values(levels: Sequence[Label]) -> np.ndarray:
    """What stands for each level in an array: itself if all are numbers that float64 holds, else its index."""
    numeric = all(not isinstance(level, str) and abs(level) <= 2**53 for level in levels)
    return np.array(levels if numeric else range(len(levels)), np.float64)


def _elements(names: Sequence[str]) -> dict[str, list[int]]:
    """For each column of lists, the indices of its elements among `names`."""
    found: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if match := ELEMENT.fullmatch(name):
            found.setdefault(match[1], []).append(index)
    return found


def feature_indices(wanted: Iterable[Any], names: Sequence[str] | None, count: int) -> list[int]:
    """The indices of features given by name or by index, negative ones counting from the end.

    The name of a column of lists stands for its elements.
    """
    if isinstance(wanted, str) or not isinstance(wanted, Iterable):
        raise ValueError(f"features must be a list of names or indices, not {wanted!r}")
    indices, named = [], {name: index for index, name in enumerate(names or ())}
    elements = None
    for feature in (value.item() if hasattr(value, "item") else value for value in wanted):
        if isinstance(feature, str) and feature in named:
            indices.append(named[feature])
        elif type(feature) is int and -count <= feature < count:
            indices.append(feature % count)
        elif isinstance(feature, str) and feature in (elements := elements or _elements(names or ())):
            indices += elements[feature]
        else:
            known = f", or {listing(names)}" if names else ""
            raise ValueError(f"there is no feature {feature!r}: the features are 0 to {count - 1}{known}")
    return indices


def names_or_positions(texts: Iterable[str], names: Collection[str] | None) -> list[str | int]:
    """Text that spells a whole number is a position, unless it is one of `names`."""
    return [int(text) if text not in (names or ()) and re.fullmatch(r"-?\d+", text) else text for text in texts]


def listing(values: Sequence[Any], most: int = 12) -> str:
    """A few values for a message. An address may have been given for a name, as a label image's for a column."""
    shown = ", ".join(without_credentials(repr(value)) for value in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most} more"


def as_list(columns: Any) -> list[str]:
    """Names or positions of columns as text, from one, several or None."""
    return [] if columns is None else [str(columns)] if isinstance(columns, str | int) else list(map(str, columns))
