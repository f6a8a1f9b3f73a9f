"""The candidate of dependent categories and bins, fitted by boosting.

The log odds of the classes are a sum of tables, each over the cells of one feature or of a pair. The pairs form a
forest, so the sum is the log ratio of class densities that are trees.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from jbayes.densities.auto.coding import Cells, with_outer_edges
from jbayes.densities.auto.table import Built, Table, View, one_hot
from jbayes.densities.auto.tempering import Tempered
from jbayes.densities.auto.tilting import tilt
from jbayes.densities.transformed import Transformed
from jbayes.densities.transforms import Bins
from jbayes.densities.tree import CategoricalTree, Forest

# From so many rows on: a feature's cells, and the groups into which they merge where it is one of a pair.
_SIZES = {20_000: (128, 32), 5000: (128, 16), 1500: (32, 16), 0: (32, 8)}
_MOST_PAIRED = 24
# Pairs are sought in what the single features leave after this many rounds, on at most so many rows and classes.
_PAIRING_ROUND, _PAIRING_ROWS, _PAIRING_CLASSES = 12, 8000, 6
# A pair has more ways to fit noise, so its gain counts for less.
_PAIR_DISCOUNT = 0.6
# A round moves every table whose gain is at least this share of the best.
_LEAST_SHARE = 0.3
_RATE, _MOMENTUM, _RIDGE = 0.5, 0.5, 5.0
_ROUNDS_PER_HESSIAN = 4
_LEADING_SHARE = 0.9
_SUMMED_ROWS = 256


def _shares(cells: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    counts = np.stack([np.bincount(column, weights, size + 1)[:size] for column in cells.T]) + 1e-9
    return counts / counts.sum(1, keepdims=True)


def _weak_learners(shares: np.ndarray, n_numbers: int) -> np.ndarray:
    """(features, learners, cells): steps up and down and a smooth trend for a number, and single levels for text.

    On a hole each learner takes its mean, which is near what integrating the feature out will give.
    """
    size = shares.shape[1]
    is_number = (np.arange(len(shares)) < n_numbers)[:, None, None]
    steps = np.where(is_number, np.tri(size), np.eye(size))
    trend = is_number * scipy.special.ndtri(np.clip(shares.cumsum(1) - shares / 2, 0.002, 0.998))[:, None] / 2
    learners = np.concatenate([steps, 1 - steps, trend], 1)
    return np.concatenate([learners, learners @ shares[..., None]], 2).astype(np.float32)


class Pairs(NamedTuple):
    # (E, 2) parents and children, and for every feature the group of each of its cells.
    ends: np.ndarray
    groups: np.ndarray
    # The weak learners of each end. Those of a pair are their products.
    left: np.ndarray
    right: np.ndarray

    def cells(self, cells: np.ndarray) -> np.ndarray:
        first, second = (self.groups[end, cells[:, end]] for end in self.ends.T)
        return first * self.left.shape[2] + second


def _best(gradients: np.ndarray, inverse_hessians: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each table and class: the learner of most gain, that gain, and its Newton step."""
    steps = gradients * inverse_hessians
    gains = gradients * steps
    chosen = gains.argmax(2)
    at = np.arange(len(chosen))[:, None], np.arange(chosen.shape[1]), chosen
    return chosen, gains[at], steps[at]


def _spanning_tree(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The parents and children in the tree of most gain, by Prim's algorithm."""
    joined, edges = np.arange(len(gains)) == 0, []
    while not joined.all():
        edges.append(divmod(int(np.where(joined[:, None] & ~joined, gains, -np.inf).argmax()), len(gains)))
        joined[edges[-1][1]] = True
    return tuple(np.transpose(edges))


class Booster:
    """Gradient boosting of the multinomial log loss, a round at a time. Two classes share one column of log odds."""

    stops = (2, 4, 8, 12, 18, 27, 40, 60, 90, 135, 200, 300)
    # The pairs must have had their chance.
    first_stop = 18

    def __init__(self, table: Table, view: View) -> None:
        """`view` standardises the numbers."""
        bins, self.n_groups = next(sizes for least, sizes in _SIZES.items() if len(table.y) >= least)
        self.table, self.coder, self.rounds = table, Cells(table, view, bins), 0
        self.cells, self.weights = self.coder(table), table.weights.astype(np.float32)
        self.shares = _shares(self.cells, table.weights, bins)
        self.learners = _weak_learners(self.shares, len(self.coder.edges))
        self.pairs: Pairs | None = None
        self.design = self._design(self.cells)
        self.free = slice(int(table.n_classes == 2), None)
        self.targets = (table.y == np.arange(table.n_classes)[self.free, None]).astype(np.float32)
        self.logits = np.repeat(np.log(table.class_weights(), dtype=np.float32)[:, None], len(table.y), 1)
        self.effects = np.zeros((self.design.shape[1], len(self.targets)), np.float32)
        # Of each feature: the gains that it offered, and those that were taken.
        self.gains, self.taken = np.zeros((2, len(self.learners)))
        self.last: tuple[np.ndarray, np.ndarray] | None = None

    def __str__(self) -> str:
        kind = "tree-dependent" if self.pairs else "independent"
        return f"{kind} bins and categories, {self.rounds} rounds of boosting"

    def _design(self, cells: np.ndarray) -> "scipy.sparse.csr_array":
        sizes = (self.coder.size + 1,) * cells.shape[1]
        if self.pairs is None:
            return one_hot(cells, sizes)
        return one_hot(
            np.c_[cells, self.pairs.cells(cells)], sizes + ((self.n_groups + 1) ** 2,) * len(self.pairs.ends)
        )

    def tables(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Values for the design's columns as (features, classes, cells) and (pairs, classes, groups, groups)."""
        n_features, _, size = self.learners.shape
        singles, pairs, k = values[: n_features * size], values[n_features * size :], values.shape[1]
        side = self.n_groups + 1
        return singles.reshape(-1, size, k).mT, np.moveaxis(pairs.reshape(-1, side, side, k), 3, 1)

    def scores(self, new: Table) -> np.ndarray:
        """(C, n) log-likelihoods up to a constant."""
        scores = np.zeros((self.table.n_classes, len(new.y)), np.float32)
        scores[self.free] = (self._design(self.coder(new)) @ self.effects).T
        return scores

    def advance(self, rounds: int) -> None:
        """Go on until there have been this many rounds."""
        while self.rounds < rounds:
            p = np.exp(np.maximum(self.logits - self.logits.max(0), -40))
            p = p[self.free] / p.sum(0)
            gradients = (self.targets - p) * self.weights
            if self.rounds % _ROUNDS_PER_HESSIAN == 0:
                hessians = p * (1 - p) * self.weights
                if self.rounds == _PAIRING_ROUND:
                    self._add_pairs(gradients, hessians)
                self._set_curvatures(hessians)
            self._move(self._direction(gradients), gradients, p)
            self.rounds += 1

    def _set_curvatures(self, hessians: np.ndarray) -> None:
        # The ridge falls as the classes come apart, or the last rows would never be fitted.
        unsure = hessians.sum() * self.table.n_classes / len(hessians) / self.weights.sum()
        ridge = np.float32(_RIDGE * min(1, 10 * unsure + 1e-3))
        singles, pairs = self.tables(self.design.T @ hessians.T)
        self.inverse_hessians = [1 / (singles @ (self.learners**2).mT + ridge)]
        if self.pairs is not None:
            products = self.pairs.left[:, None] ** 2 @ pairs @ (self.pairs.right[:, None] ** 2).mT
            self.inverse_hessians.append(1 / (products.reshape(*pairs.shape[:2], -1) + ridge))

    def _direction(self, gradients: np.ndarray) -> np.ndarray:
        """A change of `effects`: each table's best Newton step, weighted by its gain."""
        singles, pairs = self.tables(self.design.T @ gradients.T)
        chosen, gains, steps = _best(singles @ self.learners.mT, self.inverse_hessians[0])
        self.gains += gains.sum(1)
        moves = [(self.learners[np.arange(len(chosen))[:, None], chosen], gains, steps)]
        if self.pairs is not None:
            left, right, each = self.pairs.left, self.pairs.right, np.arange(len(pairs))[:, None]
            products = (left[:, None] @ pairs @ right[:, None].mT).reshape(*pairs.shape[:2], -1)
            chosen, gains, steps = _best(products, self.inverse_hessians[1])
            first, second = np.divmod(chosen, right.shape[1])
            learners = left[each, first][..., None] * right[each, second][:, :, None]
            moves.append((learners.reshape(*chosen.shape, -1), _PAIR_DISCOUNT * gains, steps))
        top = np.concatenate([gains for _, gains, _ in moves]).max(0) + 1e-20
        changes, owners = [], [np.arange(len(singles))[:, None], *([self.pairs.ends] if self.pairs else [])]
        for (learners, gains, steps), features in zip(moves, owners, strict=True):
            shares = np.maximum(gains / top - _LEAST_SHARE, 0)
            changes.append(learners * (steps * shares)[..., None])
            self.taken = self.taken + np.bincount(
                features.ravel(), (gains * shares).sum(1).repeat(features.shape[1]), len(singles)
            )
        return np.concatenate([change.mT.reshape(-1, len(top)) for change in changes])

    def _move(self, direction: np.ndarray, gradients: np.ndarray, p: np.ndarray) -> None:
        change = np.ascontiguousarray((self.design @ direction).T)
        weighted = p * change
        curvature = ((weighted * change).sum(0) - weighted.sum(0) ** 2) @ self.weights
        length = np.float32(_RATE * np.clip(np.vdot(gradients, change) / (max(curvature, 0) + 1e-9), 0, 1.5))
        change, direction = length * change, length * direction
        if self.last is not None and np.vdot(gradients, self.last[0]) > 0:
            change += _MOMENTUM * self.last[0]
            direction += _MOMENTUM * self.last[1]
        self.last = change, direction
        self.logits[self.free] += change
        self.effects = self.effects + direction

    def leading_features(self) -> np.ndarray:
        """The fewest of the table's features that gave nearly all of the gain."""
        order = np.argsort(-self.taken, kind="stable")
        count = 1 + np.searchsorted(self.taken[order].cumsum(), _LEADING_SHARE * self.taken.sum())
        return np.sort(self.coder.features[order[:count]])

    def groups(self) -> np.ndarray:
        """(features, cells): the group of each cell. A hole keeps a group of its own."""
        by_quantile = np.minimum((self.shares.cumsum(1) - self.shares / 2) * self.n_groups, self.n_groups - 1)
        counts = [len(edges) + 1 for edges in self.coder.edges] + [0] * len(self.coder.ranks)
        in_order = np.minimum(np.arange(self.coder.size), self.n_groups - 1)
        groups = np.where(np.array(counts)[:, None] > self.n_groups, by_quantile.astype(int), in_order)
        return np.pad(groups, ((0, 0), (0, 1)), constant_values=self.n_groups)

    def _add_pairs(self, gradients: np.ndarray, hessians: np.ndarray) -> None:
        """Join the most useful features in the spanning tree of most gain."""
        features = np.sort(np.argsort(-self.gains, kind="stable")[:_MOST_PAIRED])
        if (k := len(features)) < 2:
            return
        groups = self.groups()
        cells = groups[features, self.cells[:, features]]
        learners = _weak_learners(_shares(cells, self.weights, self.n_groups), (features < len(self.coder.edges)).sum())
        rows = slice(None, None, -(-len(cells) // _PAIRING_ROWS))
        members = one_hot(cells[rows], (self.n_groups + 1,) * k).toarray()

        def projected(values: np.ndarray, onto: np.ndarray) -> np.ndarray:
            sums = ((members.T * values[rows]) @ members).reshape(k, self.n_groups + 1, k, self.n_groups + 1)
            return onto[:, None] @ sums.swapaxes(1, 2) @ onto.mT

        curvatures = projected(hessians.sum(0), learners**2) / (hessians.sum() + 1e-20)
        gains = sum(
            (projected(gradients[j], learners) ** 2 / (curvatures * hessians[j].sum() + _RIDGE)).max((2, 3))
            for j in np.argsort(-(gradients**2).sum(1), kind="stable")[:_PAIRING_CLASSES]
        )
        first, second = _spanning_tree(np.asarray(gains))
        self.pairs = Pairs(np.c_[features[first], features[second]], groups, learners[first], learners[second])
        self.design, self.last = self._design(self.cells), None
        self.effects = np.pad(self.effects, ((0, self.design.shape[1] - len(self.effects)), (0, 0)))

    def _as_tree(
        self, sharpness: float = 1.0, offsets: Any = 0.0
    ) -> tuple[CategoricalTree, np.ndarray, list[np.ndarray]]:
        """The cells' density, what to add to its logs for `sharpness` * `scores`, and each feature's level by cell.

        Neighbouring bins that are treated alike become one level. Text keeps its own levels.
        """
        effects = np.zeros((len(self.effects), self.table.n_classes))
        effects[:, self.free] = sharpness * self.effects
        (singles, pairs), groups, coder = self.tables(effects), self.groups(), self.coder
        # For each feature, a cell of each level.
        cells, levels = [], []
        for i, edges in enumerate(coder.edges):
            count = len(edges) + 1
            differs = np.r_[True, np.diff(singles[i, :, :count]).any(0) | (np.diff(groups[i, :count]) > 0)]
            cells.append(np.flatnonzero(differs))
            levels.append(differs.cumsum() - 1)
        cells += coder.ranks
        potentials = [own[:, None, at] for own, at in zip(singles, cells, strict=True)]
        parents = [-1] * len(cells)
        rows: list[tuple[int, ...]] = [()] * len(cells)
        for (parent, child), table in zip(self.pairs.ends if self.pairs else (), pairs, strict=True):
            used, selected = np.unique(groups[parent, cells[parent]], return_inverse=True)
            parents[child], rows[child] = int(parent), tuple(selected.tolist())
            potentials[child] = potentials[child] + table[:, used][..., groups[child, cells[child]]]
        forest = Forest(tuple(parents), tuple(rows))
        tables, log_totals = tilt(
            forest, potentials, self.table._replace(codes=self._codes(self.table, levels)), offsets
        )
        names = [range(len(own)) for own in cells[: len(levels)]] + [self.table.levels[i] for i in coder.texts]
        return CategoricalTree(tables, parents, names, rows), log_totals, levels

    def _codes(self, table: Table, levels: list[np.ndarray]) -> np.ndarray:
        """The rows as indices of the tree's levels, with -1 in the holes."""
        cells = self.cells if table is self.table else self.coder(table)
        bins = [np.append(own, -1)[np.minimum(cells[:, i], len(own))] for i, own in enumerate(levels)]
        return np.column_stack([*bins, table.codes[:, self.coder.texts]])

    def marginal_scores(self, new: Table) -> np.ndarray:
        """As `scores`, with the holes integrated out."""
        tree, constants, levels = self._as_tree()
        codes, scores = self._codes(new, levels), self.scores(new).astype(float)
        holed = np.flatnonzero((codes < 0).any(1))
        for rows in np.split(holed, range(_SUMMED_ROWS, len(holed), _SUMMED_ROWS)):
            own = {i: (codes[rows, i], np.arange(len(tree.levels[i]))[:, None]) for i in tree.forest.order()}
            evidence = {i: 1.0 * ((cells == every) | (cells < 0))[None] for i, (cells, every) in own.items()}
            scores[:, rows] = tree.forest.sum_out(tree.tables, evidence)[0] + constants[:, None]
        return scores

    def built(self, tempered: Tempered) -> Built:
        # With the temperature in the tables, features are integrated out of the odds as they finally are.
        tree, constants, levels = self._as_tree(tempered.sharpness, tempered.offsets)
        edges, shares = [], []
        for i, own in enumerate(levels):
            column = self.table.numbers[:, self.coder.numbers[i]]
            inner = self.coder.edges[i][np.diff(own) > 0]
            edges.append(with_outer_edges(inner, column[~np.isnan(column)]))
            shares.append(np.bincount(own, self.shares[i, : len(own)]) / self.shares[i, : len(own)].sum())
        nothing: list[Any] = [()] * len(self.coder.texts)
        density = Transformed(tree, Bins(edges + nothing, shares + nothing)) if levels else tree
        return Built(density, 1.0, tempered.offsets + constants, self.coder.features)
