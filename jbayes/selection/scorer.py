"""Bounding subsets in NumPy, and scoring exactly those that could place."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbayes.engine.workers import spans
from jbayes.selection.criteria import BLOCK_NUMBERS
from jbayes.selection.elimination import inverse_root
from jbayes.selection.leaders import Leaders, best_first, rounded
from jbayes.selection.matrices import depth, ordered, rows, variances, without_first
from jbayes.selection.problem import MOST_INFLATION, Problem
from jbayes.selection.screen import EPSILON, Extensions, Prefixes, Screen, close_pairs
from jbayes.selection.space import Space
from jbayes.support.linalg import cholesky_and_inverse

_BATCH_NUMBERS = 1 << 18
_FIRST_RESCORED = 16
# Blocks of pairs of classes are extended anew for each run of positions, so a run should have this many.
_RUN_POSITIONS = 16


class SubsetScorer:
    """Finds the leaders among the completions of some prefixes, in NumPy."""

    def __init__(self, problem: Problem, space: Space) -> None:
        self.problem, self.space = problem, space
        self.n_positions = len(space.features)
        self._screens: dict[int, Screen] = {}

    @functools.cached_property
    def inflation(self) -> float:
        """The most variance inflation in any regular subset."""
        if self.problem.factored:
            return MOST_INFLATION
        try:
            factors = ((cholesky_and_inverse(matrix)[1], matrix.diagonal()) for matrix in self.ordered())
            most = max(np.einsum("ij,ij,j->", inverse, inverse, own) for inverse, own in factors)
        except np.linalg.LinAlgError:
            return MOST_INFLATION
        return min(MOST_INFLATION, most)

    def margin(self, size: int) -> float:
        """Covers the ridge, the bound's rounding and the exact merit's, in matrices of this size."""
        # Inverting the whole covariance, for a closer margin, would take longer than trying every pair.
        return 3 * self._rounding(size) * (self.inflation if size > 2 else MOST_INFLATION)

    def screen(self, size: int) -> Screen:
        """`make_screen`. Only the latest is kept, since each is as large as the problem."""
        if (screen := self._screens.get(size)) is None:
            self._screens.clear()
            screen = self._screens[size] = self.make_screen(size)
        return screen

    def single_bounds(self, prefixes: np.ndarray, size: int, width: int | None = None) -> np.ndarray:
        """(B, width) bounds for each prefix and one more of the first positions; by default of all."""
        screen, width = self.screen(size), width or self.n_positions
        extend = _extender(screen, prefixes, width)

        def rate(block: Screen) -> np.ndarray:
            singles = extend(block)
            return block.criterion.rating(np, singles.distance, 0 if singles.spread is None else singles.spread)

        with np.errstate(all="ignore"):
            rating = screen.criterion.joined(map(rate, screen.blocks(len(prefixes) * width, prefixes.shape[1]))).T
        if self.space.grouped:
            rating[screen.codes[prefixes].sum(1)[:, None] + screen.codes[:width] != 0] = -np.inf
        inside = np.nonzero(prefixes < width)
        rating[inside[0], prefixes[inside]] = -np.inf
        return screen.criterion.merit_bound(rating)

    def rescore(self, leaders: Leaders, bounds: np.ndarray, positions: Callable[[np.ndarray], np.ndarray]) -> Leaders:
        """Score exactly the subsets whose bounds could place them. `positions(indices)` makes those subsets."""

        def score(leaders: Leaders, indices: np.ndarray) -> Leaders:
            own = positions(indices)
            subsets = self.space.subsets(own[self.space.is_whole(own)] if self.space.grouped else own)
            return leaders.merge(subsets, self.problem.merits(subsets))

        step = max(_FIRST_RESCORED, leaders.top)
        return best_first(leaders, bounds, lambda indices: self.space.subsets(positions(indices)), score, step, None)

    def score_all(self, leaders: Leaders) -> Leaders:
        """Score every subset exactly, which is quickest if they are few."""
        choices = self.space.choices(leaders.subsets.shape[1])
        subsets = self.space.subsets(choices.rows(range(choices.count)))
        merits, last = self.problem.merits(subsets), max(len(subsets) - leaders.top, 0)
        # The subsets all differ, so only the best and their ties need sorting.
        best = rounded(merits) >= rounded(np.partition(merits, last)[last])
        return leaders.merge(subsets[best], merits[best])

    def complete_with_one(self, leaders: Leaders, prefixes: np.ndarray, earlier: bool = False) -> Leaders:
        """Try each prefix with every other position, or with every one that is `earlier` than its first."""
        width = int(prefixes[:, 0].max()) if earlier else self.n_positions
        bounds = self.single_bounds(prefixes, leaders.subsets.shape[1], width)
        if earlier:
            bounds[np.arange(width) >= prefixes[:, :1]] = -np.inf
        return self.rescore(leaders, bounds.ravel(), lambda at: np.column_stack([prefixes[at // width], at % width]))

    def complete(
        self, leaders: Leaders, prefixes: np.ndarray, free: Callable[[np.ndarray], np.ndarray], bounds: np.ndarray
    ) -> Leaders:
        """Try each prefix whose bound could place it with every pair of the positions that `free(indices)` marks."""

        def earliest(indices: np.ndarray) -> np.ndarray:
            return self.earliest(self.marks(prefixes[indices]), free(indices), leaders.subsets.shape[1])

        def score(leaders: Leaders, indices: np.ndarray) -> Leaders:
            return self._complete_batch(leaders, prefixes[indices], free(indices))

        if not len(prefixes):
            return leaders
        # An enumeration's last prefix has the most free positions.
        width = int(np.flatnonzero(free(np.array([-1]))[0])[-1]) + 1
        most = max(_BATCH_NUMBERS // (max(width, prefixes.shape[1]) ** 2 * self.depth), 1)
        # Without bounds no prefix is likelier than another.
        return best_first(
            leaders, bounds, earliest, score, most if bounds.min() == np.inf else min(leaders.top, most), most
        )

    def earliest(self, inside: np.ndarray, free: np.ndarray, k: int) -> np.ndarray:
        """The first subset in dictionary order with all positions `inside` and some `free` ones, groups aside."""
        order = np.where(inside, -1, np.where(free, self.space.features, self.problem.n_features))
        return self.space.subsets(np.argsort(order, 1)[:, : k - len(self.space.included)])

    def marks(self, prefixes: np.ndarray) -> np.ndarray:
        """(B, n), true at the positions of each prefix."""
        inside = np.zeros((len(prefixes), self.n_positions), bool)
        np.put_along_axis(inside, prefixes, True, 1)
        return inside

    @property
    def depth(self) -> int:
        """How many numbers a kernel keeps for one subset."""
        return max(len(self.problem.matrices), len(self.problem.gaps))

    def _complete_batch(self, leaders: Leaders, prefixes: np.ndarray, free: np.ndarray) -> Leaders:
        screen, width = self.screen(leaders.subsets.shape[1]), int(np.flatnonzero(free.any(0))[-1]) + 1
        extend, cells, parts = _extender(screen, prefixes, width), len(prefixes) * width, [screen]
        if cells * len(screen.gaps) > 2 * BLOCK_NUMBERS:
            parts = screen.blocks(cells * min(width, _RUN_POSITIONS), prefixes.shape[1])

        @functools.lru_cache(1)
        def extended(part: int) -> tuple[np.ndarray, Extensions]:
            singles = extend(parts[part])
            # With the prefixes before the features, one matrix product serves all pairs.
            loadings = np.array(singles.loadings).reshape(-1, *singles.scale.shape).transpose(1, 3, 0, 2).copy()
            return loadings, jax.tree.map(lambda each: each.swapaxes(1, 2).copy(), singles._replace(loadings=()))

        def rate(part: int, span: slice, correlation: np.ndarray, found: np.ndarray) -> np.ndarray:
            criterion, singles = parts[part].criterion, extended(part)[1]
            left = jax.tree.map(operator.itemgetter(np.s_[:, :, span, None]), singles)
            right = jax.tree.map(operator.itemgetter(np.s_[:, :, None, : span.stop]), singles)
            *separations, exists = close_pairs(np, criterion, left, right, correlation)
            distance, spread = (
                own.reshape(len(own), -1).take(found, 1) if np.ndim(own) else own for own in separations
            )
            return np.where(exists.take(found), criterion.rating(np, distance, spread), -np.inf)

        with np.errstate(all="ignore"):
            loadings, scale = extended(0)[0], extended(0)[1].scale
        codes = np.where(free[:, :width], screen.codes[:width], np.inf)
        needed = -screen.codes[prefixes].sum(1)[:, None] - codes
        for span in spans(width, max(BLOCK_NUMBERS // (cells * max(len(scale), len(parts[0].gaps))), 1)):
            stop = span.stop
            earlier = np.tri(stop - span.start, stop, span.start - 1, bool)
            found = np.flatnonzero((needed[:, span, None] == codes[:, None, :stop]) & earlier)
            with np.errstate(all="ignore"):
                correlation = rows(screen.matrices, span, stop)[:, None] * scale[..., span, None]
                correlation = correlation * scale[..., None, :stop] - loadings[..., span].mT @ loadings[..., :stop]
                rating = screen.criterion.joined(rate(part, span, correlation, found) for part in range(len(parts)))

            def positions(indices: np.ndarray, found: np.ndarray = found, span: slice = span) -> np.ndarray:
                prefix, i, j = np.unravel_index(found[indices], (len(prefixes), span.stop - span.start, span.stop))
                return np.column_stack([prefixes[prefix], span.start + i, j])

            leaders = self.rescore(leaders, screen.criterion.merit_bound(rating), positions)
        return leaders

    def ordered(self, ridge: float = 0.0) -> Any:
        """A copy of the covariances, with the included features first and then the positions."""
        return ordered(self.problem.matrices, np.concatenate([self.space.included, self.space.features]), ridge)

    def _rounding(self, size: int) -> float:
        """A cell that is made from factors is rounded anew each time."""
        return (size + math.isqrt(depth(self.problem.matrices) - 1)) * EPSILON

    def make_screen(self, size: int) -> Screen:
        """For bounds that eliminate at most `size` features."""
        # With this ridge a repeated feature adds nothing, where it would add rounding divided by rounding.
        criterion, matrices, margin = self.problem.criterion, self.ordered(self._rounding(size)), self.margin(size)
        gaps = self.problem.gaps[:, np.concatenate([self.space.included, self.space.features])]
        gaps *= np.sqrt(1 + margin)
        distance, spread = np.zeros(len(gaps)), np.full(len(gaps), 0 if criterion.shared else margin)
        for _ in self.space.included:
            first = rows(matrices, slice(1))[:, 0]
            spread, scale = spread + criterion.spread(np, first[:, 0]), inverse_root(np, first[:, :1])
            column, gap = first[:, 1:] * scale, gaps[:, :1] * scale[criterion.of_pairs]
            matrices = without_first(matrices, column)
            gaps, distance = gaps[:, 1:], distance + gap[:, 0] ** 2
            gaps -= column[criterion.of_pairs] * gap
        return Screen(criterion, matrices, gaps, distance, spread, self.space.codes)


def _extender(screen: Screen, prefixes: np.ndarray, width: int) -> Callable[[Screen], Extensions]:
    """Extends the prefixes by each of the first positions, for any block of this screen."""
    cross = rows(screen.matrices, prefixes.T, width).transpose(1, 0, 3, 2)
    own = variances(screen.matrices)[:, :width, None]
    return lambda block: Prefixes(np, block, prefixes.T).extend(cross, own, block.gaps[:, :width, None])
