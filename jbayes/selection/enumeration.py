"""Every subset, as a prefix and a few earlier positions: mostly a pair.

A unit of work is a range of prefix ranks. Units are independent, and their leaders merge in any order.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from jbayes.engine import compilation
from jbayes.engine.blas import one_blas_thread
from jbayes.engine.cluster import Executor, map_job
from jbayes.engine.devices import PerDevice, replicated
from jbayes.selection.counting import Combinations, completions_before
from jbayes.selection.kernels import tiles, worth_compiling
from jbayes.selection.leaders import Leaders, SharedLeaders, State
from jbayes.selection.scorer import SubsetScorer

# Costs are rough nanoseconds of one core. Only their ratios matter.
_UNIT_COST = 1e7
# Below this NumPy is quick enough, however often the search is repeated.
LEAST_COMPILED_COST = 4e7
# For each subset, though most need no integral: the Bhattacharyya distance rules them out.
_EXACT_ERROR_COST = 2e3
# The kernel unrolls over the prefix, and a longer one would take long to compile.
LONGEST_COMPILED_PREFIX = 18
# The kernel extends each lane's prefix by every position for every pair of classes. This many fit in memory.
_MOST_EXTENSIONS = 1 << 23
# A cluster spends milliseconds on each task, about as long as a unit takes.
_UNITS_PER_TASK = 16


class PrefixRanges(NamedTuple):
    """Consecutive units, by the ranks at which they start and end."""

    edges: list[int]
    # The best known when the task was made. They only save work.
    leaders: Leaders


class Enumeration:
    """Each prefix is completed by `tail` earlier positions."""

    def __init__(self, scorer: SubsetScorer, k: int, tail: int = 2) -> None:
        self.scorer, self.k, self.tail, space = scorer, k, tail, scorer.space
        self.total, self.length = space.count(k), k - len(space.included) - tail
        self._completions = completions_before(space.starts, tail)
        room = _MOST_EXTENSIONS // (len(scorer.problem.gaps) * max(scorer.n_positions, 1))
        self._lanes = min(tiles.lanes(scorer.problem.criterion), max(room, 1))
        self.prefixes = Combinations(space.starts, max(self.length, 0), self._completions[:-1] > 0)
        # As floats for the costs, which need no more than to be huge.
        self._n_prefixes = float(min(self.prefixes.count, 10**200))
        # The root mean square of the first position in a prefix, which is the number of positions to pair.
        self._width = (scorer.n_positions + 1) * math.sqrt(2 / (max(self.length, 0) + 1) / (max(self.length, 0) + 2))
        self._numpy_cost = self._n_prefixes * self._prefix_cost(self._width, False)
        self.outgrows_numpy = not scorer.problem.criterion.integrated and self._numpy_cost > LEAST_COMPILED_COST
        fits = room > 0 and 0 < self.length <= LONGEST_COMPILED_PREFIX and self.prefixes.before.dtype != object
        self.compiled = self.outgrows_numpy and fits

    @property
    def cost(self) -> float:
        return self._n_prefixes * self._prefix_cost(self._width, self.compiled)

    def steps(self, state: State, executor: Executor = None) -> Iterator[State]:
        if self.length < 0:
            leaders = self.scorer.score_all(state.leaders)
            yield state._replace(leaders=leaders, evaluated=self.total, done=1.0, finished=True)
            return
        if state.prefix_length != self.length:
            # The ranks are those of another kind of device, so only the leaders carry over.
            state = State(state.method, state.leaders, prefix_length=self.length)
        # Made here, once, and not by several workers at a time.
        screen = self.scorer.screen(self.k)
        shape = screen.criterion.name, screen.criterion.shared, screen.gaps.shape, self.length
        self.compiled = self.compiled and worth_compiling(shape, self._numpy_cost)
        self._tables: PerDevice[Any] = replicated(self._make_tables() if self.compiled else None)
        self._known = SharedLeaders(state.leaders)

        def tasks(start: int) -> Iterator[PrefixRanges]:
            while start < self.prefixes.count:
                edges = [start]
                while start < self.prefixes.count and len(edges) <= (1 if executor is None else _UNITS_PER_TASK):
                    edges.append(start := min(start + self._unit_size(start), self.prefixes.count))
                yield PrefixRanges(edges, state.leaders)

        with closing(map_job(self.run, tasks(state.cursor), executor)) as results:
            for stop, leaders, count in results:
                evaluated = state.evaluated + count
                state = state._replace(
                    leaders=state.leaders.join(leaders),
                    evaluated=evaluated,
                    done=evaluated / self.total,
                    finished=stop == self.prefixes.count,
                    cursor=stop,
                )
                yield state

    def run(self, task: PrefixRanges) -> tuple[int, Leaders, int]:
        """The task's end, the leaders of this process after it, and how many subsets it has."""
        self._known.add(task.leaders)
        with one_blas_thread():
            for start, stop in itertools.pairwise(task.edges):
                self._complete(range(start, stop))
        return task.edges[-1], self._known.leaders, self._count(task.edges[0], task.edges[-1])

    def _count(self, start: int, stop: int) -> int:
        """The subsets that complete the prefixes of these ranks."""
        if not self.length:
            return self.total
        firsts = slice(self.prefixes.first(start), self.prefixes.first(stop - 1) + 2)
        edges = [start, *self.prefixes.before[0, firsts][1:-1].tolist(), stop]
        ways = self._completions[firsts].tolist()
        return sum((high - low) * each for (low, high), each in zip(itertools.pairwise(edges), ways, strict=False))

    def _make_tables(self) -> Any:
        return tiles.tile_screen(self.scorer.screen(self.k)), self.prefixes.ends, self.prefixes.before

    def _complete(self, ranks: range) -> None:
        bounds, bound = np.broadcast_to(np.inf, len(ranks)), self.scorer.problem.criterion.merit_bound
        if self.compiled:
            kernel = compilation.compiled(tiles.rate_prefixes, static_argnums=4)
            batches = kernel(*self._tables.here(), np.array([ranks.start, ranks.stop]), self._lanes)
            ratings = np.asarray(batches).ravel()[: len(ranks)]
            if bound(ratings.max()) < self._known.leaders.bar:
                return
            bounds = bound(ratings)
        near = np.flatnonzero(bounds >= self._known.leaders.bar)
        self._known.add(self._with_pairs(self._known.leaders, self.prefixes.rows(ranks, near), bounds[near]))

    def _with_pairs(self, leaders: Leaders, prefixes: np.ndarray, bounds: np.ndarray) -> Leaders:
        """The leaders once these prefixes have been tried with every pair of earlier positions."""
        positions = np.arange(self.scorer.n_positions)
        first = prefixes[:, :1] if self.length else np.array([[len(positions)]])
        return self.scorer.complete(leaders, prefixes, lambda chosen: positions < first[chosen], bounds)

    def _unit_size(self, start: int) -> int:
        lanes, size = self._lanes if self.compiled else 1, tiles.MOST_BATCHES * self._lanes
        # Later prefixes have more pairs, so the unit's last one sets its cost.
        while self.length and size > lanes:
            width = self.prefixes.first(min(start + size, self.prefixes.count) - 1)
            if size * self._prefix_cost(width, self.compiled) <= _UNIT_COST:
                break
            size //= 2
        return size

    def _prefix_cost(self, width: float, compiled: bool) -> float:
        problem, p = self.scorer.problem, max(self.length, 0)
        criterion, n_pairs = problem.criterion, len(problem.gaps)
        factor = len(problem.matrices) * p * p * (width + p / 3)
        if criterion.integrated:
            return factor + width * width / 2 * _EXACT_ERROR_COST
        per_pair = 4 if not criterion.shared else 2 if criterion.summed else 0.35
        if compiled:
            return (
                50 * p * len(problem.matrices) ** 0.5
                + factor / 4
                + (width + tiles.SIDE) ** 2 / 2 * (per_pair * n_pairs + 0.3 + p / 25)
            )
        return 2 * factor + width * width * (10 + 10 * per_pair * n_pairs)
