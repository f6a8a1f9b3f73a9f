"""Candidates in which each class is one or more clusters: normal or Student numbers, and independent categories."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.densities.auto import holes
from jbayes.densities.auto.table import Table, View, one_hot, weighted_members
from jbayes.densities.categorical import Categorical
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.general_mixture import Mixture
from jbayes.densities.independent import Independent
from jbayes.densities.low_rank import LowRankGaussian
from jbayes.densities.normal.em import measure_rows
from jbayes.densities.student import StudentT
from jbayes.densities.transformed import Transformed

_DF = 6.0
_SHARED_SHRINKAGES = (1e-6, 1e-4, 1e-3, 0.01, 0.05, 0.15, 0.4, 0.7, 0.95)
# Past this many rows and features, only the leading axes of the covariance are found.
MOST_DECOMPOSED, _LEADING_AXES = 1000, 300
# The share of a feature's whole variance that is added to its variance within clusters.
VARIANCE_FLOOR = 1e-3
# Imagined rows at the centre of the data, in each mean. They also keep a class of one row from storing that row.
_CENTRAL_ROWS = 0.01
_ROWS_PER_CLUSTER, _LEAST_CLUSTER, _K_MEANS_STEPS, _EM_STEPS = 8, 3, 6, 3
_MOST_CLUSTERED_LEVELS = 32


class Shape(NamedTuple):
    """Cluster k's covariance is (scatter_k + m P) / (n_k - 1 + m), for P = (1 - shrinkage) pooled + shrinkage diagonal.

    m is `pooling` rows for each feature; infinity shares P. `df` is infinite for a normal density.
    """

    shrinkage: float
    pooling: float
    df: float

    def __str__(self) -> str:
        law = "normal" if self.df == np.inf else f"Student (df {self.df:g})"
        cov = (
            "shared covariance" if self.pooling == np.inf else f"covariances pooled by {self.pooling:g} rows a feature"
        )
        return f"{law}, {cov}, shrinkage {self.shrinkage:g}"


def _grid(*values: Sequence[float]) -> list[Shape]:
    return list(itertools.starmap(Shape, itertools.product(*values)))


SHARED_NORMAL, SHARED_STUDENT = (_grid(_SHARED_SHRINKAGES, [np.inf], [df]) for df in (np.inf, _DF))
SEPARATE = _grid((1e-3, 0.1, 0.5), (0.1, 0.4, 1.6, 6, 25), (np.inf, _DF))
CLUSTERED = _grid((0.01, 0.4), (0.1, 0.4, 1.6, 6), [_DF])
# For when nothing can be held out, or there are no numbers.
PLAIN = Shape(0.5, np.inf, np.inf)


def cluster_counts(y: np.ndarray, usual: int) -> np.ndarray:
    """How many clusters each class gets, when one of average size gets `usual`."""
    rows = np.bincount(y)
    wanted = np.minimum(np.rint(usual * np.sqrt(rows / rows.mean())), rows // _ROWS_PER_CLUSTER)
    return np.maximum(wanted if usual > 1 else 0 * rows, 1).astype(int)


def _k_means(x: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's cluster. Seeds are drawn by distance and not by its square, which would pick outliers."""
    norms, nearest, centres = (x**2).sum(1), np.full(len(x), np.inf), x[:1]
    for _ in range(k - 1):
        nearest = np.minimum(nearest, np.sqrt(np.maximum(norms - 2 * x @ centres[-1] + centres[-1] @ centres[-1], 0)))
        totals = nearest.cumsum()
        centres = np.r_[centres, x[None, np.searchsorted(totals, rng.random() * totals[-1])]]
    for _ in range(_K_MEANS_STEPS):
        labels = _assigned(x @ centres.T - 0.5 * (centres**2).sum(1))
        members = (labels == np.arange(labels.max() + 1)[:, None]).astype(x.dtype)
        centres = members @ x / members.sum(1, keepdims=True)
    return labels


def _refined(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """After some steps of classification EM, in which a cluster follows its own shape and so heeds noise less."""
    d = x.shape[1]
    for _ in range(_EM_STEPS if labels.any() and d <= holes.MOST_REGRESSED else 0):
        members = [x[labels == k] for k in range(labels.max() + 1)]
        sizes, means = np.bincount(labels), np.stack([own.mean(0) for own in members])
        scatters = np.stack([(own - mean).T @ (own - mean) for own, mean in zip(members, means, strict=True)])
        pooled = scatters.sum(0, dtype=float) / len(x)
        pooled += np.diag(np.diag(pooled) / 10 + VARIANCE_FLOOR)
        roots = np.linalg.cholesky((scatters + 2 * d * pooled) / (sizes + 2 * d)[:, None, None])
        constants = np.log(sizes) - np.log(np.diagonal(roots, 0, 1, 2)).sum(1)
        pairs = zip(means, np.linalg.inv(roots).astype(x.dtype), strict=True)
        squared = np.stack([np.einsum("ij,ij->i", white := (x - mean) @ own.T, white) for mean, own in pairs], 1)
        labels = _assigned(constants - squared / 2)
    return labels


def _assigned(scores: np.ndarray) -> np.ndarray:
    """Each row's best cluster, among those that enough rows choose."""
    sizes = np.bincount(scores.argmax(1), minlength=scores.shape[1])
    return scores[:, sizes >= min(_LEAST_CLUSTER, sizes.max())].argmax(1)


def _split_classes(table: Table, usual: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cluster, and each cluster's class."""
    if usual == 1:
        return table.y, np.arange(table.n_classes)
    few = np.array(table.sizes, int) <= _MOST_CLUSTERED_LEVELS
    levels = one_hot(table.codes[:, few], tuple(itertools.compress(table.sizes, few)))
    rng, labels, owners = np.random.default_rng(0), np.empty(len(table.y), int), list[int]()
    for j, k in enumerate(cluster_counts(table.y, usual)):
        rows = np.flatnonzero(table.y == j)
        # Two levels are then about as far apart as two values of a standardised number.
        x = np.c_[table.numbers[rows].astype(np.float32), 1.5 * levels[rows].toarray()]
        found = _refined(x, _k_means(x, k, rng))
        labels[rows] = len(owners) + found
        owners += [j] * (found.max() + 1)
    return labels, np.array(owners)


def _principal_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of rows' rows. With many features, those of eigenvalue 0 are left out."""
    n, d = rows.shape
    if min(n, d) > MOST_DECOMPOSED:
        sketch = rows @ (rows.T @ np.random.default_rng(0).standard_normal((n, _LEADING_AXES)))
        rows = np.linalg.qr(sketch)[0].T @ rows
    if d <= max(len(rows), holes.MOST_REGRESSED):
        values, axes = np.linalg.eigh(rows.T @ rows)
        return np.maximum(values, 0), axes
    values, mixes = np.linalg.eigh(rows @ rows.T)
    # Rows with no spread at all give axes of length 0.
    kept = values >= 1e-9 * values[-1]
    return values[kept], rows.T @ mixes[:, kept] / np.sqrt(values[kept] + 1e-300)


def _squared_distances(x: np.ndarray, means: np.ndarray) -> np.ndarray:
    return np.maximum((x**2).sum(1) - 2 * means @ x.T + (means**2).sum(1)[:, None], 0)


class Clusters:
    """The moments of the clusters of a table of standardised numbers, from which every `Shape` follows."""

    def __init__(self, table: Table, usual: int) -> None:
        self.table = table = holes.drawn(table)
        self.labels, self.owners = _split_classes(table, usual)
        x, weights = table.numbers, table.weights
        members = weighted_members(self.labels, weights, len(self.owners))
        self.counts = members.sum(1)
        self.shares = self.counts / table.class_weights()[self.owners]
        means = members @ x / self.counts[:, None]
        residuals = (x - means[self.labels]) * np.sqrt(weights)[:, None]
        # Everything below is in these units.
        self.units = np.sqrt((residuals**2).sum(0) / weights.sum() + VARIANCE_FLOOR)
        rows = np.bincount(self.labels)[:, None]
        self.means = means / self.units * (1 - _CENTRAL_ROWS / rows**2)
        self.residuals = residuals / self.units
        values, self.axes = _principal_axes(self.residuals)
        self.values = values / (weights.sum() * max(1 - len(means) / len(x), 1 / len(x)))
        self.tables = _level_tables((members @ one_hot(table.codes, table.sizes)).toarray(), table.sizes)

    def _scatters(self) -> np.ndarray:
        order, ends = np.argsort(self.labels, kind="stable"), np.bincount(self.labels).cumsum()
        return np.stack([own.T @ own for own in np.split(self.residuals[order], ends[:-1])])

    def _blend(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The factors of each cluster's scatter and of the pooled covariance."""
        imagined = shape.pooling * (len(self.units) + 2)
        own = 1 / (np.maximum(self.counts - 1, 0) + imagined)
        return own, imagined * own

    def covariances(self, shape: Shape) -> np.ndarray:
        """(M, d, d), or (1, d, d) if they are shared."""
        pooled = (1 - shape.shrinkage) * (self.axes * self.values) @ self.axes.T
        pooled += shape.shrinkage * np.eye(len(pooled))
        if shape.pooling == np.inf:
            return pooled[None]
        own, common = self._blend(shape)
        return own[:, None, None] * self._scatters() + common[:, None, None] * pooled

    def scores(self, new: Table, grid: Sequence[Shape]) -> dict[Shape, np.ndarray]:
        """(C, n) log-likelihoods up to a constant, with the holes among the numbers filled in."""
        x = holes.expected(new.numbers, self.table) / self.units
        rotated, means = x @ self.axes, self.means @ self.axes
        outside: Any = 0.0
        if self.axes.shape[1] < x.shape[1]:
            outside = _squared_distances(x - rotated @ self.axes.T, self.means - means @ self.axes.T)
        constants, found, scatters = self._constants(new), {}, None
        for shrinkage, group in itertools.groupby(sorted(grid), lambda shape: shape.shrinkage):
            scales, squares = ((1 - shrinkage) * self.values + shrinkage) ** -0.5, None
            for shape in group:
                if shape.pooling == np.inf:
                    squared = _squared_distances(rotated * scales, means * scales) + outside / shrinkage
                    found[shape] = self._by_class(constants, squared, x.shape[1], shape.df)
                    continue
                if squares is None:
                    # One decomposition of each scatter against the pooled covariance serves every pooling.
                    scatters = self.axes.T @ self._scatters() @ self.axes if scatters is None else scatters
                    values, turns = np.linalg.eigh(scatters * scales * scales[:, None])
                    turns = (turns.mT * scales).astype(np.float32)
                    squares = (turns.reshape(-1, len(scales)) @ rotated.T.astype(np.float32)).reshape(*means.shape, -1)
                    squares -= turns @ means[..., None].astype(np.float32)
                    squares *= squares
                own, common = self._blend(shape)
                variances = own[:, None] * np.maximum(values, 0) + common[:, None]
                squared = ((1 / variances).astype(np.float32)[:, None] @ squares)[:, 0]
                log_dets = np.log(variances).sum(1, keepdims=True).astype(np.float32)
                found[shape] = self._by_class(constants - log_dets / 2, squared, x.shape[1], shape.df)
        return found

    def marginal_scores(self, new: Table, shape: Shape) -> np.ndarray:
        """As `scores`, with the holes integrated out unless that would take too long."""
        if len(self.units) > holes.MOST_REGRESSED or not np.isnan(new.numbers).any():
            return self.scores(new, [shape])[shape]
        squared, normalisers = measure_rows(new.numbers / self.units, self.means, self.covariances(shape))
        return self._by_class(self._constants(new) + normalisers, squared, (~np.isnan(new.numbers)).sum(1), shape.df)

    def density(self, shape: Shape, view: View) -> Any:
        """Of the numbers as they were before `view`, and then the categories."""
        parts: list[Any] = [Categorical(self.tables, self.table.levels)] if self.tables else []
        if len(self.units):
            numbers = self._numbers_density(shape, view)
            parts.insert(0, numbers if view.transform is None else Transformed(numbers, view.transform))
        components = Independent(parts) if len(parts) > 1 else parts[0]
        if len(self.owners) == self.table.n_classes:
            return components
        return Mixture(np.split(self.shares, np.flatnonzero(np.diff(self.owners)) + 1), components)

    def _numbers_density(self, shape: Shape, view: View) -> Any:
        units = self.units * view.scale
        means = view.centre + self.means * units
        if self.axes.shape[1] < len(units):
            factors = units[:, None] * self.axes * np.sqrt((1 - shape.shrinkage) * self.values)
            return LowRankGaussian(means, factors, shape.shrinkage * units**2)
        cov = self.covariances(shape) * units * units[:, None]
        cov = cov[0] if shape.pooling == np.inf else cov
        return Gaussian(means, cov) if shape.df == np.inf else StudentT(means, cov * (1 - 2 / shape.df), shape.df)

    def _constants(self, new: Table) -> np.ndarray:
        constants = np.log(self.shares)[:, None]
        if self.tables:
            constants = constants + (one_hot(new.codes, new.sizes) @ np.log(np.hstack(self.tables)).T).T
        return constants.astype(np.float32)

    def _by_class(self, constants: np.ndarray, squared: np.ndarray, d: np.ndarray | int, df: float) -> np.ndarray:
        scores = constants - (squared if df == np.inf else (df + d) * np.log1p(squared / (df - 2))) / 2
        if len(scores) == self.table.n_classes:
            return scores
        classes = np.split(scores, np.flatnonzero(np.diff(self.owners)) + 1)
        tops = [own.max(0) for own in classes]
        sums = [np.exp(np.maximum(own - top, -40)).sum(0) for own, top in zip(classes, tops, strict=True)]
        return np.log(sums) + tops


def _level_tables(counts: np.ndarray, sizes: tuple[int, ...]) -> list[np.ndarray]:
    """Each cluster's probabilities, smoothed toward those of all rows."""
    tables = []
    for start, stop in itertools.pairwise(np.cumsum([0, *sizes])):
        own = counts[:, start:stop]
        overall = own.sum(0) + 1
        own = own + np.sqrt(stop - start) * overall / overall.sum()
        tables.append(own / own.sum(1, keepdims=True))
    return tables
