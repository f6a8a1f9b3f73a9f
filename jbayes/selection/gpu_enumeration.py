"""The enumeration in units that fill a GPU."""

import math
from typing import Any

import numpy as np

from jbayes.engine import compilation, plan
from jbayes.engine.plan import turn
from jbayes.selection.enumeration import LONGEST_COMPILED_PREFIX, Enumeration
from jbayes.selection.kernels import completions
from jbayes.selection.leaders import Leaders, best_first
from jbayes.selection.pairs import PairEnumeration
from jbayes.selection.pruning import GPU_CORES
from jbayes.selection.scorer import SubsetScorer

# The lengths of completion to choose from. Longer ones take long to compile.
_TAILS = range(2, 9)
_TILE = 1024
_STEP_TILES = 1 << 14
_UNIT_STEPS = 16
_MOST_PREFIXES = 1 << 14
_MOST_LENGTHENED = 1 << 16
# For a unit's tables, and as much again for a step.
_MEMORY_SHARE = 1 / 64
# Rough nanoseconds of a GPU for a cell of a prefix's table, and of the host for each of its positions.
_CELL_COST = 5e-3
_POSITION_COST = 10


def enumeration_for_device(scorer: SubsetScorer, k: int) -> Enumeration:
    """NumPy does a small enumeration on any device."""
    paired, wanted = Enumeration(scorer, k), k - len(scorer.space.included)
    if wanted == 2 and paired.outgrows_numpy:
        return PairEnumeration(scorer, k)
    if not plan.for_gpu() or not paired.outgrows_numpy or scorer.problem.factored:
        return paired
    room = plan.device_bytes() * _MEMORY_SHARE

    def fits(tail: int) -> bool:
        if not 0 < wanted - tail <= LONGEST_COMPILED_PREFIX or scorer.n_positions**2 > np.iinfo(np.int32).max:
            return False
        return tail == 2 or math.comb(scorer.n_positions - wanted + tail, tail) * tail / completions.RUN < room

    tails = filter(fits, _TAILS)
    return min((GpuEnumeration(scorer, k, tail) for tail in tails), key=lambda each: each.cost, default=paired)


class GpuEnumeration(Enumeration):
    """A unit is one call of the kernel. Only the tiles that could place a subset are looked at by the host."""

    def __init__(self, scorer: SubsetScorer, k: int, tail: int) -> None:
        super().__init__(scorer, k, tail)
        n, numbers = scorer.n_positions, plan.device_bytes() * _MEMORY_SHARE / 8
        self.compiled = True
        self._tiles_before = -(-completions.runs_before(n - self.length, tail) // _TILE)
        table = n * (len(scorer.problem.matrices) * (n + self.length) + 2 * len(scorer.problem.gaps))
        # The kernel's shapes leave groups aside, so that other groups compile nothing.
        counts = [math.comb(n - 1 - first, self.length - 1) for first in range(tail, len(self._tiles_before))]
        n_tiles = float(self._tiles_before[tail:] @ np.array(counts, float))
        self._most_prefixes = int(max(min(numbers / table, _MOST_PREFIXES, sum(counts)), 1))
        self._n_tiles = n_tiles * self._n_prefixes / sum(counts)
        # With several covariances or pairs of classes, the factors pass through memory.
        kept = 1 if scorer.depth == 1 else completions.RUN * (scorer.depth + len(scorer.problem.matrices) * tail)
        step = math.ceil(min(numbers / kept / _TILE, _STEP_TILES, n_tiles))
        steps = max(_UNIT_STEPS, -(-int(self._tiles_before[-1]) // step))
        self._shape = completions.Shape(steps, step, scorer.space.grouped)

    @property
    def cost(self) -> float:
        """In the unit of the pruning's costs."""
        problem, n = self.scorer.problem, self.scorer.n_positions
        matrices, pairs = len(problem.matrices), len(problem.gaps)
        run = (matrices * self.tail**2 / 2 + pairs * self.tail) * _CELL_COST / 3
        prefix = matrices * n * n * _CELL_COST + self.length * _POSITION_COST
        listing = int(self._tiles_before[-1]) * _TILE * self.tail
        return (self._n_prefixes * prefix + self._n_tiles * _TILE * run + listing) * GPU_CORES

    def _make_tables(self) -> Any:
        runs = completions.tiled_runs(self.scorer.n_positions - self.length, self.tail, _TILE)
        return self.scorer.screen(self.k), runs

    def _unit_size(self, start: int) -> int:
        size, room = self._most_prefixes, self._shape.steps * self._shape.tiles
        while size * self._tiles_before[self.prefixes.first(min(start + size, self.prefixes.count) - 1)] > room:
            size = size * 3 // 4
        return size

    def _complete(self, ranks: range) -> None:
        first = (prefixes := self.prefixes.rows(ranks))[:, 0]
        bound, counts = self.scorer.problem.criterion.merit_bound, self._tiles_before[first]
        ends, padded = np.cumsum(counts, dtype=np.int32), np.minimum(np.arange(self._most_prefixes), len(first) - 1)
        kernel = compilation.compiled(completions.rate_tiles, static_argnums=4)
        columns = prefixes.T[:, padded].astype(np.int32)
        with turn():
            on_device, best = kernel(*self._tables.here(), columns, ends[padded], self._shape)
            best = np.asarray(best)
        if bound(best) < self._known.leaders.bar:
            return
        ratings, starts = np.asarray(on_device)[: ends[-1]], ends - counts

        def earliest(indices: np.ndarray) -> np.ndarray:
            free = np.arange(self.scorer.n_positions) < first[indices, None]
            return self.scorer.earliest(self.scorer.marks(prefixes[indices]), free, self.k)

        def score(leaders: Leaders, indices: np.ndarray) -> Leaders:
            parts = [self._lengthened(prefixes[i], ratings[starts[i] : ends[i]]) for i in np.sort(indices)]
            longer, best = map(np.concatenate, zip(*parts, strict=True))
            return self._with_pairs(leaders, longer, bound(best))

        most = max(_MOST_LENGTHENED // math.comb(first[-1] - 2, self.tail - 2), 1)
        bounds = bound(np.maximum.reduceat(ratings, starts))
        # Units end almost together. Taking turns, each starts from the bar that the others have raised.
        with self._known.lock:
            leaders = self._known.leaders
            self._known.add(best_first(leaders, bounds, earliest, score, min(leaders.top, most), most))

    def _lengthened(self, prefix: np.ndarray, ratings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ways to extend a prefix until it lacks a pair, and the best rating in the tiles that hold those pairs."""
        heads = completions.listed(prefix[0] - 2, self.tail - 2).T.astype(np.intp) + 2
        longer = np.hstack([heads, np.broadcast_to(prefix, (len(heads), len(prefix)))])
        runs = completions.runs_before(prefix[0], 2)[longer[:, 0]]
        ends = np.cumsum(runs)
        return longer, np.maximum(np.maximum.reduceat(ratings, (ends - runs) // _TILE), ratings[(ends - 1) // _TILE])
