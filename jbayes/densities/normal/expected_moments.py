"""The E step of LDA and QDA. Each row has one known class, so all classes share each call to NumPy.

With P the precision and z a row's deviations, which are 0 in its holes h, those holes have the conditional covariance
inv(P[h, h]), and the conditional mean -inv(P[h, h]) (P z)[h].
"""

import itertools

import numpy as np

from jbayes.arrays import divide
from jbayes.data.moments import KeptRows, Moments
from jbayes.data.summary import Summary
from jbayes.engine.blas import map_numpy
from jbayes.support.linalg import cholesky_and_inverse, inverses

# A chunk stays in the cache, unless that would leave too few rows to repay adding up a (d, d) matrix.
_CHUNK_NUMBERS, _FEWEST_CHUNK_ROWS = 1 << 17, 1024
# Each task keeps sums of its own, so that their number bounds the memory.
_MOST_TASKS = 16


def _starts(values: np.ndarray) -> np.ndarray:
    """True for each row that differs from the one before."""
    return np.r_[True, (values[1:] != values[:-1]).reshape(len(values) - 1, values[0].size).any(1)]


class _Chunk:
    """Incomplete rows, sorted by class. `varies`, (C, d), is false for the features that are constant in a class."""

    def __init__(self, rows: KeptRows, varies: np.ndarray, pooled: bool) -> None:
        absent, self.rows, self.varies = np.isnan(rows.x), rows, varies[rows.codes]
        self.class_starts, self.holes, sizes = (
            np.flatnonzero(_starts(rows.codes)),
            np.flatnonzero(absent),
            absent.sum(1),
        )
        # The index of each row's covariance, and the span of the rows of each.
        self.owners = rows.codes * (not pooled)
        edges = [*np.flatnonzero(_starts(self.owners)), len(sizes)]
        self.spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
        # Rows with the same holes and covariance share an inverse, and all with equally many holes are solved together.
        keys = np.packbits(np.hstack([absent, self.varies]), 1)
        order = np.lexsort((*keys.T, self.owners, sizes))
        self.groups, d = [], absent.shape[1]
        for members in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
            features = np.nonzero(absent[members])[1].reshape(len(members), -1).T.copy()
            new = np.flatnonzero(_starts(keys[members]) | _starts(self.owners[members]))
            holes, patterns = members * d + features, features.take(new, 1)
            roots = self.varies.take(holes.take(new, 1)) * np.sqrt(np.add.reduceat(rows.weights[members], new))
            pattern_of_row = np.repeat(np.arange(len(new)), np.diff(new, append=len(members)))
            self.groups.append((holes, pattern_of_row, (self.owners[members[new]] * d + patterns) * d, patterns, roots))

    def add_to(self, first: np.ndarray, second: np.ndarray, means: np.ndarray, precision: np.ndarray) -> None:
        """Add the expected sums of the deviations to `first`, and of their products to `second`."""
        (x, weights, codes), owners = self.rows, self.owners
        z = x - means.take(codes, 0)
        z.put(self.holes, 0)
        pulls = np.empty_like(z)
        for span in self.spans:
            np.matmul(z[span], precision[owners[span.start]], out=pulls[span])
        for holes, pattern_of_row, offsets, patterns, roots in self.groups:
            conditional = inverses(precision.take(cells := offsets[:, None] + patterns))
            of_rows = conditional if cells.shape[2] == holes.shape[1] else conditional.take(pattern_of_row, 2)
            z.put(holes, -np.einsum("ijn,jn->in", of_rows, pulls.take(holes)))
            conditional *= roots * roots[:, None]
            np.add.at(second.ravel(), cells.ravel(), conditional.ravel())
        if not self.varies.all():
            z *= self.varies
        weighted = np.multiply(z, weights[:, None], out=pulls)
        first[codes[self.class_starts]] += np.add.reduceat(weighted, self.class_starts)
        for span in self.spans:
            second[owners[span.start]] += weighted[span].T @ z[span]


class ExpectedMoments:
    """Called with means and covariances, it gives the moments that all rows are expected to have.

    A feature that is constant in a class stays so, which EM would only approach. One that a class never measured keeps
    its mean at the `start`, from which EM would let it drift.
    """

    def __init__(self, summary: Summary, marginals: Moments, start: np.ndarray, pooled: bool) -> None:
        self.complete = (summary.moments.pool() if pooled else summary.moments).written_out()
        self.start, self.marginals = start, marginals
        self.constant = (marginals.squares == 0) & (marginals.feature_counts > 0)
        self.pinned = self.constant | (marginals.feature_counts == 0)
        x, weights, codes = summary.incomplete_rows()
        self.counts, self.size, d = np.bincount(codes, weights, len(start)), x.size, x.shape[1]
        order = np.argsort(codes, kind="stable")
        costs = d + np.isnan(x).sum(1)[order] ** 2 // 4
        edges = np.flatnonzero(np.diff(costs.cumsum() // max(_CHUNK_NUMBERS, _FEWEST_CHUNK_ROWS * d))) + 1
        parts = (KeptRows(x[own], weights[own], codes[own]) for own in np.split(order, edges))
        chunks = np.array([_Chunk(own, ~self.constant, pooled) for own in parts])
        self.tasks = np.array_split(chunks, min(len(chunks), _MOST_TASKS))

    def __call__(self, means: np.ndarray, cov: np.ndarray) -> Moments:
        complete, whitening = self.complete, cholesky_and_inverse(cov)[1]
        precision = whitening.mT @ whitening

        def of_task(chunks: np.ndarray) -> tuple[np.ndarray, slice, np.ndarray]:
            first, second = np.zeros(means.shape), np.zeros(cov.shape)
            for chunk in chunks:
                chunk.add_to(first, second, means, precision)
            used = slice(chunks[0].owners[0], chunks[-1].owners[-1] + 1)
            return first, used, second[used].copy()

        first, second = np.zeros(means.shape), np.zeros(cov.shape)
        for own_first, used, own_second in map_numpy(of_task, self.tasks, self.size):
            first += own_first
            second[used] += own_second
        steps = divide(first, self.counts[:, None])
        second -= first.T @ steps if complete.pooled else first[..., None] * steps[:, None]
        sums, moved = (second + second.mT) / 2, np.where(self.constant, self.start, means + steps)
        total = sums[0] if complete.pooled else None
        if total is not None:
            # Only the sum of the classes' squares matters to LDA.
            shares = self.counts[:, None] * ~self.constant
            sums = divide(shares, shares.sum(0)) * total.diagonal()
        filled = complete + Moments(self.counts, moved, sums, complete.classes, complete.features, total=total)
        means = np.where(self.pinned, self.start, filled.means)
        return filled.with_constants(self.constant).replace(means=means, squared_weights=self.marginals.squared_weights)
