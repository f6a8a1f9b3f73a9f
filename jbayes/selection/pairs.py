"""The enumeration of very many pairs of features, as of genes."""

import numpy as np

from jbayes.engine.workers import spans
from jbayes.selection.enumeration import Enumeration
from jbayes.selection.matrices import depth, variances
from jbayes.selection.scorer import SubsetScorer
from jbayes.selection.screen import Screen

# So many pairs are bounded at once, which keeps their numbers in the cache.
_BLOCK_PAIRS = 1 << 17
# If a larger share passes the sieve, bounding all pairs is quicker than scoring those.
_MOST_PASSED = 0.01


class PairEnumeration(Enumeration):
    """A prefix is one position and is completed by an earlier one, so that pairs too make many units."""

    def __init__(self, scorer: SubsetScorer, k: int) -> None:
        problem = scorer.problem
        self._sieves = problem.factored and problem.criterion.shared and len(problem.gaps) == 1
        self._sieve: Sieve | None = None
        super().__init__(scorer, k, tail=1)
        self.compiled = False

    def _complete(self, ranks: range) -> None:
        later, bar = self.prefixes.rows(ranks)[:, 0], self._known.leaders.bar
        if self._sieves and bar > (screen := self.scorer.screen(self.k)).distance[0]:
            if (sieve := self._sieve) is None or sieve.bar < bar:
                sieve = self._sieve = Sieve(screen, bar)
            if (pairs := sieve.passing(later)) is not None:
                self._known.add(
                    self.scorer.rescore(self._known.leaders, np.full(len(pairs), np.inf), pairs.__getitem__)
                )
                return
        for span in spans(len(later), max(_BLOCK_PAIRS // later[-1], 16)):
            self._known.add(self.scorer.complete_with_one(self._known.leaders, later[span, None], earlier=True))

    def _prefix_cost(self, width: float, compiled: bool) -> float:
        if self._sieves:
            return width * (0.5 + depth(self.scorer.problem.matrices) / 80)
        return super()._prefix_cost(width, False) / width


class Sieve:
    """Rules out pairs by one float32 product, for two classes whose covariance S is factored.

    A subset's squared distance g' inv(S) g reaches t just if S - g g' / t is not positive definite on it. For a pair,
    that is when their cell of this matrix, scaled to a unit diagonal, is 1 or more in size.
    """

    def __init__(self, screen: Screen, bar: float) -> None:
        gap = screen.gaps[0] / np.sqrt(bar - screen.distance[0])
        roots, self.bar = np.column_stack([screen.matrices.roots[0], gap]), bar
        # Taking this from the diagonal covers the product's rounding, by the Cauchy-Schwarz inequality.
        rounding = (roots.shape[1] + 4) * float(np.finfo(np.float32).eps) * np.einsum("ij,ij->i", roots, roots)
        diagonal = variances(screen.matrices)[0] - gap * gap - rounding
        # A feature that may reach the bar alone gets NaN, so that all of its pairs pass.
        roots /= np.sqrt(np.where(diagonal > 0, diagonal, np.nan))[:, None]
        self._roots, self._signs = roots.astype(np.float32), np.append(screen.matrices.signs, -1).astype(np.float32)

    def passing(self, later: np.ndarray) -> np.ndarray | None:
        """The pairs of one of these positions and an earlier one that could reach the bar; None if they are many."""
        signed, found, room = (self._roots[later] * self._signs).T, [], _MOST_PASSED * len(later) * later[-1]
        for span in spans(later[-1], max(4 * _BLOCK_PAIRS // len(later), 1)):
            cells = self._roots[span] @ signed
            if cells.min() > -1 and cells.max() < 1:
                continue
            rows, columns = np.divmod(np.flatnonzero(~(abs(cells) < 1)), len(later))
            pairs = np.column_stack([span.start + rows, later[columns]])
            found.append(pairs[pairs[:, 0] < pairs[:, 1]])
            if (room := room - len(found[-1])) < 0:
                return None
        return np.concatenate([np.empty((0, 2), np.intp), *found])
