"""Which columns of a frame or a file are the features."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from jbayes.support import limits
from jbayes.support.labels import ELEMENT, listing, loosely


class Header:
    """The names of a table's columns.

    Each element of a column of lists can be a feature. Once one is asked for, they all get names and positions after
    those of the columns.
    """

    # How to leave a column out, for messages.
    remedy = "select the columns, or name them with model.replace(features=...)"

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.n_columns = list(names), len(names)
        # The positions of a column's elements, and the column of each of those.
        self.lists: dict[int, range] = {}
        self.elements: dict[int, int] = {}

    def list_width(self, position: int) -> int | None:
        """As `lists.list_width`."""
        raise NotImplementedError

    def positions(self, wanted: Sequence[str]) -> list[int]:
        return _find_columns(wanted, self.names[: self.n_columns]) if wanted else []

    def column_of(self, position: int) -> int:
        return self.elements.get(position, position)

    def remaining(self, taken: Collection[int]) -> list[int]:
        """The columns that may be features: all but an index and those that are `taken`."""
        taken = set(map(self.column_of, taken))
        return [at for at in range(self.n_columns) if at not in taken and not _is_index_name(self.names[at])]

    def new_features(self, names: Sequence[str] | None, taken: Collection[int]) -> list[int]:
        """Where the features of a model that is yet to be fitted are: those named, or else all that remain."""
        if not (columns := self.feature_positions(names) if names is not None else self.remaining(taken)):
            raise ValueError(f"no feature columns are left among {listing(self.names)}")
        return self.spread(columns)

    def model_features(
        self, names: Sequence[str] | None, count: int, taken: Collection[int], maybe_taken: Collection[int] = ()
    ) -> list[int]:
        """Where a model's features are: by name if it has `names`, and else the remaining columns in order."""
        if names is not None:
            # A model is often asked about one row at a time, in just its own columns.
            if self.names == list(names):
                return list(range(len(names)))
            return self.feature_positions(names, functools.partial(Header.positions, self))
        if len(columns := self.spread(self.remaining(taken), count)) > count:
            columns = [at for at in columns if at not in maybe_taken]
        if len(columns) != count:
            raise ValueError(
                f"the model has {count} feature(s), and they cannot be matched by name to these {len(columns)} "
                f"columns ({listing([self.names[at] for at in columns])}): {self.remedy}"
            )
        return columns

    def feature_positions(
        self, wanted: Sequence[str], find: Callable[[Sequence[str]], list[int]] | None = None
    ) -> list[int]:
        """`positions`, which finds the elements of lists too."""
        columns, found = set(self.names[: self.n_columns]), dict[str, int]()
        find = find or self.positions
        if columns.issuperset(wanted):
            return find(wanted)
        for name in wanted:
            if name not in found and name not in columns and (match := ELEMENT.fullmatch(name)):
                found.update(self._named_elements(match[1], int(match[3])))
        others = iter(find([name for name in wanted if name not in found]))
        return [found[name] if name in found else next(others) for name in wanted]

    def spread(self, positions: Sequence[int], count: int = 0) -> list[int]:
        """With its elements in place of each column of lists. Lists that are all null bring the total to `count`."""
        found: list[int] = []
        for at in positions:
            if at in self.elements or (width := self.list_width(at)) is None:
                found.append(at)
            elif (width := width or count - len(positions) + 1) > 0:
                found += self._open(at, width)
            else:
                raise ValueError(f"column {self.names[at]!r} holds only null or empty lists: leave it out")
        return found

    def _named_elements(self, column: str, width: int) -> dict[str, int]:
        try:
            (position,) = Header.positions(self, [column])
        except ValueError:
            return {}
        if (own := len(self.lists.get(position, ())) or self.list_width(position)) and own != width:
            raise ValueError(f"column {column!r} has {own:,} numbers in a list, but the features need {width:,}")
        positions = self._open(position, width)
        return dict(zip(_element_names(column, width), positions, strict=True))

    def _open(self, position: int, width: int) -> range:
        if position not in self.lists:
            limits.FEATURES.check(width, f"column {self.names[position]!r} holds lists of")
            self.lists[position] = range(len(self.names), len(self.names) + width)
            self.elements |= dict.fromkeys(self.lists[position], position)
            self.names += _element_names(self.names[position], width)
        return self.lists[position]


@functools.lru_cache(8)
def _element_names(column: str, width: int) -> tuple[str, ...]:
    # With the width in the name, a model cannot match an embedding of another size, whichever elements it uses.
    return tuple(f"{column}_{index}_of_{width}" for index in range(width))


def _is_index_name(name: str) -> bool:
    """Whether pandas or R wrote this for an index. That is no measurement, and in sorted data gives the class away."""
    return name in ("", "Unnamed: 0") or name.startswith("__index_level_")


def _find_columns(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """The position of each wanted name. If none is exact, case and outer spaces are ignored."""
    asked, places = set(wanted), dict(zip(names, range(len(names)), strict=True))
    if len(places) == len(names) and len(asked) == len(wanted) and asked <= places.keys():
        return [places[name] for name in wanted]
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        exact.setdefault(name, []).append(position)
        if name not in asked:
            loose.setdefault(loosely(name), []).append(position)
    found = [exact.get(name) or loose.get(loosely(name), []) for name in wanted]
    if absent := [name for name, positions in zip(wanted, found, strict=True) if not positions]:
        raise ValueError(f"missing column {listing(absent)}: the columns are {listing(names)}")
    claims = Counter(positions[0] for positions in found)
    for name, positions in zip(wanted, found, strict=True):
        if len(positions) > 1 or claims[positions[0]] > 1:
            raise ValueError(f"column {name!r} is ambiguous among {listing(names)}: give each its own name")
    return [positions[0] for positions in found]
