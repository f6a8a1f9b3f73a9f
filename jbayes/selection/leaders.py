"""The best subsets so far, the tie rule, and where a search stands."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jbayes.arrays import AnyArray, namespace

# Merits that agree in this many bits, about 10 digits, tie. Otherwise rounding would order equal subsets.
_TIE_BITS = 33


def rounded(merits: AnyArray) -> AnyArray:
    xp = namespace(merits)
    bits = min(_TIE_BITS, np.finfo(merits.dtype).nmant - 4)
    fraction, exponent = xp.frexp(merits)
    return xp.ldexp(xp.round(fraction * 2.0**bits), exponent - bits)


class Leaders(NamedTuple):
    """At most `top` different subsets, best first; among ties, in dictionary order. Merging is associative."""

    top: int
    subsets: np.ndarray
    merits: np.ndarray

    @classmethod
    def none(cls, top: int, k: int) -> "Leaders":
        return cls(top, np.empty((0, k), np.intp), np.empty(0))

    @property
    def bar(self) -> float:
        """No subset of less merit can place, even by a tie."""
        return (last := self._last()) - abs(last) * 2.0 ** (2 - _TIE_BITS)

    def merge(self, subsets: np.ndarray, merits: np.ndarray) -> "Leaders":
        wanted = (merits > -np.inf) & (rounded(merits) >= self._last())
        if not wanted.any():
            return self
        subsets = np.concatenate([self.subsets, subsets[wanted]])
        merits = np.concatenate([self.merits, merits[wanted]])
        order = np.lexsort([*subsets.T[::-1], -rounded(merits)])
        order = order[np.append(True, np.diff(subsets[order], axis=0).any(1))][: self.top]
        return Leaders(self.top, subsets[order], merits[order])

    def join(self, other: "Leaders") -> "Leaders":
        if np.array_equal(self.subsets, other.subsets):
            return self
        return self.merge(other.subsets, other.merits)

    def admits(self, bounds: np.ndarray, earliest: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Which families of subsets could hold a new leader, given a bound on the merit in each.

        `earliest(indices)` gives the first subset, in dictionary order, of some families. It settles ties, without
        which a model of interchangeable features would have every subset scored.
        """
        last, admitted = self._last(), np.zeros(len(bounds), bool)
        near = np.flatnonzero(bounds >= self.bar)
        keys = rounded(bounds[near])
        admitted[near] = keys > last
        if last > -np.inf and len(tied := near[keys == last]):
            difference = earliest(tied) - self.subsets[-1]
            admitted[tied] = difference[np.arange(len(tied)), (difference != 0).argmax(1)] < 0
        return admitted

    def _last(self) -> float:
        return rounded(self.merits[-1]) if len(self.merits) == self.top else -np.inf


def best_first(
    leaders: Leaders,
    bounds: np.ndarray,
    earliest: Callable[[np.ndarray], np.ndarray],
    score: Callable[[Leaders, np.ndarray], Leaders],
    step: int,
    most: int | None,
) -> Leaders:
    """`score` the admitted families in growing batches, the likeliest first: those often shut out the rest."""

    def earliest_waiting(indices: np.ndarray) -> np.ndarray:
        return earliest(waiting[indices])

    waiting = np.flatnonzero(leaders.admits(bounds, earliest))
    waiting = waiting[np.argsort(-bounds[waiting], kind="stable")]
    while len(waiting):
        before, leaders, waiting = leaders, score(leaders, waiting[:step]), waiting[step:]
        if leaders is not before:
            waiting = waiting[leaders.admits(bounds[waiting], earliest_waiting)]
        step = 2 * step if most is None else min(2 * step, most)
    return leaders


class SharedLeaders:
    """The leaders that the threads of one process share, so that each gains from what the others find."""

    def __init__(self, leaders: Leaders) -> None:
        self.leaders, self.lock = leaders, threading.RLock()

    def add(self, leaders: Leaders) -> None:
        with self.lock:
            self.leaders = self.leaders.join(leaders)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedLeaders, (self.leaders,)


class State(NamedTuple):
    """The search for one k.

    Attributes:
        method: "enumerate" or "prune"; "auto" until one is chosen; or a heuristic.
        evaluated: how many subsets have been scored or bounded one by one.
        done: the share of all subsets that is settled.
        cursor: for "enumerate", the rank of the next prefix.
        prefix_length: the positions in those prefixes, which differ between a CPU and a GPU.
        nodes: for "prune", the branches still open; None before the first step.
    """

    method: str
    leaders: Leaders
    evaluated: int = 0
    done: float = 0.0
    finished: bool = False
    cursor: int = 0
    prefix_length: int = 0
    nodes: np.ndarray | None = None
