"""EM for mixture and Student fits: rows with missing features as the components see them, and the E step.

Arrays have the rows on their last axis. Components may have leading axes, so that several starts take a step together.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jbayes.densities.normal.marginals import HALF_LOG_2PI
from jbayes.engine.workers import spans
from jbayes.support.linalg import cholesky_and_inverse, log_volume

# A block's deviations stay in the cache, yet take long enough to compute that threads seldom wait for the GIL.
_BLOCK_BYTES, _FEWEST_BLOCK_ROWS = 1 << 21, 256
_MOST_CONDITIONAL_NUMBERS = 1 << 21


class Block(NamedTuple):
    """Rows that lack equally many features, s, and hold 0 there."""

    x: np.ndarray
    weights: np.ndarray
    # (P, s), the distinct sets that they lack; each row's set; and (s, n), the places of the holes in x.
    patterns: np.ndarray
    pattern_of_row: np.ndarray
    holes: np.ndarray
    # Each row's index among all rows.
    rows: np.ndarray

    @property
    def n_observed(self) -> int:
        return len(self.x) - len(self.holes)


class WeightedRows:
    """Rows with NaN for missing features, and their weights. EM computes in the precision of the rows."""

    def __init__(self, x: np.ndarray, weights: np.ndarray) -> None:
        self.x, self.weights = x, weights
        self._absent = np.isnan(x)
        self.n_missing = self._absent.sum(1) if self._absent.any() else np.zeros(len(x), int)
        self._blocks: tuple[int, list[Block]] = 0, []

    def blocks(self, n_components: int) -> list[Block]:
        """The rows, in blocks of the right size for so many components."""
        if not self._blocks[0] / 2 < n_components <= self._blocks[0]:
            self._blocks = n_components, list(self._cut(n_components))
        return self._blocks[1]

    def _cut(self, n_components: int) -> Iterator[Block]:
        step = max(_BLOCK_BYTES // (n_components * max(self.x.shape[1], 4) * self.x.itemsize), _FEWEST_BLOCK_ROWS)
        for size in np.flatnonzero(np.bincount(self.n_missing)).tolist():
            members = np.flatnonzero(self.n_missing == size)
            if size:
                # Rows that lack the same features come together, and share the work on them.
                members = members[np.lexsort(np.packbits(self._absent[members], 1).T)]
            most = min(step, _MOST_CONDITIONAL_NUMBERS // (n_components * max(size, 1) ** 2) + 1)
            for span in spans(len(members), -(-len(members) // -(-len(members) // most))):
                x, count = self.x.take(members[span], 0).T.copy(), span.stop - span.start
                lacking = np.nonzero(self._absent[members[span]] if size else [[]])[1].reshape(count, size)
                new, holes = np.r_[True, (lacking[1:] != lacking[:-1]).any(1)], lacking.T * count + np.arange(count)
                x.put(holes, 0)
                yield Block(
                    x, self.weights[members[span]].astype(x.dtype), lacking[new], new.cumsum() - 1, holes, members[span]
                )


class Components(NamedTuple):
    shares: np.ndarray
    means: np.ndarray
    cov: np.ndarray
    # None for normal components.
    df: float | None = None
    log_likelihood: Any = -np.inf


class Normals:
    """The factors of components, in the precision of the rows."""

    def __init__(self, components: Components, dtype: np.dtype) -> None:
        # In standard units, so that the inverses do not depend on the features' own.
        self.scale = np.sqrt(components.cov.diagonal(0, -2, -1))
        self.standard = cholesky_and_inverse(components.cov / self.scale[..., None] / self.scale[..., None, :])[1]
        whitening = self.standard / self.scale[..., None, :]
        self.constants = (log_volume(whitening) - self.scale.shape[-1] * HALF_LOG_2PI)[..., None].astype(dtype)
        self.means, self.whitening = components.means[..., None].astype(dtype), whitening.astype(dtype)

    @cached_property
    def precision(self) -> np.ndarray:
        """In standard units."""
        return self.standard.mT @ self.standard


class Expectation:
    """What normal densities make of a block. `deviations` from their means have conditional means in the holes."""

    def __init__(self, block: Block, normals: Normals) -> None:
        self.block, self._normals, self.deviations = block, normals, block.x - normals.means
        self._spare: np.ndarray | None = None
        if len(block.holes):
            cells, patterns = self.deviations.reshape(*normals.means.shape[:-2], -1), block.patterns
            cells[..., block.holes] = 0
            self._scale = scale = normals.scale[..., patterns]
            self._precision = precision = normals.precision[..., patterns[:, :, None], patterns[:, None, :]]
            # The covariance of each pattern's missing features, given the others.
            inverse = np.linalg.inv(precision) if len(block.holes) > 1 else 1 / precision
            self._conditional = inverse * scale[..., None] * scale[..., None, :]
            pulls = (normals.whitening.mT @ (normals.whitening @ self.deviations)).reshape(cells.shape)
            own = self._conditional.take(block.pattern_of_row, -3)
            cells[..., block.holes] = -np.einsum("...nij,...jn->...in", own, pulls.take(block.holes, -1))

    def measure(self) -> tuple[np.ndarray, np.ndarray]:
        """(..., n), the squared Mahalanobis distance and the log normaliser over the observed features."""
        self._spare, constants = self._normals.whitening @ self.deviations, self._normals.constants
        if len(self.block.holes):
            volumes = (np.log(self._scale) + HALF_LOG_2PI).sum(-1) - np.linalg.slogdet(self._precision)[1] / 2
            constants = constants + volumes.take(self.block.pattern_of_row, -1).astype(constants.dtype)
        return np.einsum("...in,...in->...n", self._spare, self._spare), constants

    def sums(self, weights: np.ndarray, trust: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """The sums of the weights; and with them discounted by `trust`, of those, the deviations and their products."""
        block, pulls = self.block, weights if trust is None else weights * trust
        products = np.multiply(self.deviations, pulls[..., None, :], self._spare) @ self.deviations.mT
        if len(block.holes):
            totals = np.add.reduceat(weights, block.pattern_of_row.searchsorted(np.arange(len(block.patterns))), -1)
            d, unknown = len(block.x), self._conditional * totals[..., None, None]
            cells = np.arange(0, products.size, d * d)[:, None, None, None] + block.patterns[:, :, None] * d
            cells = (cells + block.patterns[:, None, :]).ravel()
            products += np.bincount(cells, unknown.ravel(), products.size).reshape(products.shape)
        return weights.sum(-1), pulls.sum(-1), (self.deviations @ pulls[..., None])[..., 0], products


def measure_rows(x: np.ndarray, means: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """`Expectation.measure` of rows with NaN, as (2, M, n). `cov` is (M, d, d), or (1, d, d) if it is shared."""
    normals, found = Normals(Components(np.ones(len(means)), means, cov), x.dtype), np.empty((2, len(means), len(x)))
    for block in WeightedRows(x, np.ones(len(x))).blocks(len(means)):
        found[0][:, block.rows], found[1][:, block.rows] = Expectation(block, normals).measure()
    return found


class Expected(NamedTuple):
    """The E step for one class: each component's weight, mean and scatter."""

    counts: np.ndarray
    means: np.ndarray
    scatter: np.ndarray
    df: float | None
    log_likelihood: Any


# For each block as the components see it: that, the log densities, how far to trust each row's position, and any `df`.
Law = Callable[[Iterable[Expectation]], Iterable[tuple[Expectation, np.ndarray, np.ndarray | None, float | None]]]


def normal_law(blocks: Iterable[Expectation]) -> Iterator[tuple[Expectation, np.ndarray, None, None]]:
    for seen in blocks:
        squared, constants = seen.measure()
        yield seen, constants - 0.5 * squared, None, None


def e_step(rows: WeightedRows, current: Components, law: Law = normal_law) -> Expected:
    normals, log_shares = Normals(current, rows.x.dtype), np.log(current.shares)[..., None].astype(rows.x.dtype)
    sums = [np.zeros(each.shape) for each in (current.shares, current.shares, current.means, current.cov)]
    counts, pulls, first, second = sums
    log_likelihood, df = np.zeros(current.shares.shape[:-1]), None
    # Subnormal numbers are slow.
    least = float(np.log(np.finfo(rows.x.dtype).tiny) / 2)
    for seen, joint, trust, df in law(Expectation(block, normals) for block in rows.blocks(counts.size)):  # noqa: B007
        weights = seen.block.weights
        if current.shares.shape[-1] == 1:
            claims, log_evidence = np.broadcast_to(weights, joint.shape), joint[..., 0, :]
        else:
            joint += log_shares
            joint -= (top := joint.max(-2, keepdims=True))
            claims = np.exp(np.maximum(joint, least, out=joint), out=joint)
            evidence = claims.sum(-2, keepdims=True)
            claims *= weights / evidence
            log_evidence = (top + np.log(evidence))[..., 0, :]
        log_likelihood += log_evidence @ weights
        for total, term in zip(sums, seen.sums(claims, trust), strict=True):
            total += term
    steps = first / np.where(pulls > 0, pulls, 1)[..., None]
    second -= first[..., None] * steps[..., None, :]
    return Expected(counts, current.means + steps, (second + second.mT) / 2, df, log_likelihood[()])
