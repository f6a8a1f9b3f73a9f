"""Numbering the ways to choose positions, so that any stretch of the list can be made without the rest."""

import bisect
from typing import Any

import numpy as np

from jbayes.arrays import AnyArray


class Combinations:
    """The ascending rows of `length` positions that never leave a block unfinished, in lexicographic order.

    A block is a run of positions that come together; `starts` marks the first of each. `leads` marks the positions
    that may come first in a row. Counts that would overflow int64 are Python integers.

    Attributes:
        ends: marks the last position of each block.
        before: for each place in a row and each position, the ways to finish a row that open an earlier block there.

    >>> starts = np.array([True, True, False, True])
    >>> pairs = Combinations(starts, 2, starts)
    >>> pairs.count, pairs.rows(range(2)).tolist()
    (2, [[0, 3], [1, 2]])
    """

    def __init__(self, starts: np.ndarray, length: int, leads: np.ndarray) -> None:
        self.ends, self.count = np.append(starts[1:], True)[: len(starts)], 1
        ways, before = self.ends.astype(int).astype(object), np.zeros((length, len(starts) + 1), object)
        for place in reversed(range(length)):
            before[place, 1:] = np.cumsum(np.where(starts if place else leads, ways, 0))
            self.count = int(before[place, -1])
            ways = np.where(self.ends, self.count - before[place, 1:], np.roll(ways, -1))
        self.before = before.astype(np.int64) if before[:, -1].max(initial=0) < 2**62 else before

    def first(self, rank: int) -> int:
        """The first position in the row of this rank."""
        return bisect.bisect_right(self.before[0], rank) - 1

    def rows(self, ranks: range, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The rows of these ranks, or the `chosen` ones of them."""
        left = np.arange(len(ranks))[chosen].astype(self.before.dtype) + ranks.start
        columns, last = np.empty((len(self.before), len(left)), np.intp), np.full(len(left), -1)
        for column, before in zip(columns, self.before, strict=True):
            left, last = next_place(np, self.ends, before, left, last)
            column[:] = last
        return columns.T


def next_place(xp: Any, ends: AnyArray, before: AnyArray, ranks: AnyArray, last: AnyArray) -> tuple[AnyArray, AnyArray]:
    """One step of unranking: the position after the `last`, and the ranks among the rows that agree so far."""
    shifted = ranks + before[last + 1]
    # For one batch of a kernel, comparing with all compiles sooner than a search, and runs no slower.
    opened = (before.searchsorted(shifted, "right") if xp is np else (before[:, None] <= shifted).sum(0)) - 1
    return xp.where(ends[last], shifted - before[opened], ranks), xp.where(ends[last], opened, last + 1)


def completions_before(starts: np.ndarray, length: int) -> np.ndarray:
    """For each position and for the end: how many choices of `length` earlier positions make whole blocks with it."""
    positions, opens = np.arange(len(starts) + 1), np.append(starts, True)
    firsts = np.flatnonzero(opens)
    # ways[m, b]: the choices of m positions that are whole blocks before block b.
    sizes, ways = np.diff(firsts), np.zeros((length + 1, len(firsts)), np.int64)
    ways[0] = 1
    for m in range(1, length + 1):
        ways[m, 1:] = np.cumsum(np.where(sizes <= m, ways[np.maximum(m - sizes, 0), np.arange(len(sizes))], 0))
    block = np.cumsum(opens) - 1
    left = length - (positions - firsts[block])
    return np.where(left >= 0, ways[np.maximum(left, 0), block], 0)
