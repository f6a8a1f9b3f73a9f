"""The candidate whose log odds are linear: ridge logistic regression, for the classes that are far from normal."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from jbayes.densities.auto import holes
from jbayes.densities.auto.clusters import Clusters, Shape
from jbayes.densities.auto.table import Built, Table, View, one_hot
from jbayes.densities.auto.tempering import Tempered
from jbayes.densities.auto.tilting import LEAST_SEPARATION, tilt
from jbayes.densities.tree import Forest

RIDGES = (1000.0, 150.0, 25.0, 4.0, 0.6, 0.1, 0.015)
_MOST_STEPS, _MEMORY = 30, 8
_MOST_ROTATED = 512
_SHAPE = Shape(0.01, np.inf, np.inf)


def _minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], x: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """L-BFGS, with `scales` as the shape of the first inverse Hessian. Importing SciPy's takes longer than a fit."""
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_MEMORY)
    value, gradient = objective(x)
    for _ in range(_MOST_STEPS):
        step, terms = -gradient, []
        for move, change, product in reversed(history):
            terms.append(np.vdot(move, step) / product)
            step = step - terms[-1] * change
        step = step * scales
        if history:
            step *= history[-1][2] / np.vdot(history[-1][1], scales * history[-1][1])
        for move, change, product in history:
            step += (terms.pop() - np.vdot(change, step) / product) * move
        if -np.vdot(gradient, step) < 2e-4 * value:
            break
        for _ in range(12):
            lower, new_gradient = objective(x + step)
            if lower < value:
                break
            step /= 4
        else:
            break
        if (product := np.vdot(step, new_gradient - gradient)) > 0:
            history.append((step, new_gradient - gradient, product))
        x, value, gradient = x + step, lower, new_gradient
    return x


class Logistic:
    """Fits along `RIDGES`, each from the one before, to a table of standardised numbers."""

    stops = range(1, len(RIDGES) + 1)
    # Under the strongest ridges the slopes keep one direction, so the calibrated loss does not move.
    first_stop = 5

    def __init__(self, table: Table, view: View) -> None:
        self.table, self.view = view(table), view
        table, self.complete, self.fits = self.table, holes.drawn(self.table), 0
        x = holes.expected(table.numbers, self.complete)
        # On its principal axes the problem is well scaled by a diagonal, and the ridge is the same.
        self.axes = np.linalg.eigh(x.T @ x)[1] if x.shape[1] <= min(len(x), _MOST_ROTATED) else None
        self.x = np.c_[x if self.axes is None else x @ self.axes, np.ones(len(x))].astype(np.float32)
        self.levels, self.weights = one_hot(table.codes, table.sizes), table.weights.astype(np.float32)
        self.targets = (table.y == np.arange(table.n_classes)[:, None]).astype(np.float32)
        self.squares = np.r_[self.weights @ self.x**2, self.weights @ self.levels]
        self.coefficients = np.zeros((table.n_classes, len(self.squares)), np.float32)
        self.coefficients[:, x.shape[1]] = np.log(table.class_weights())

    def __str__(self) -> str:
        return f"logistic log odds, ridge {RIDGES[self.fits - 1]:g}"

    def _errors(self, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """The log loss, and its gradient in the logits."""
        d = self.x.shape[1]
        logits = coefficients[:, :d] @ self.x.T
        if self.table.levels:
            logits += (self.levels @ coefficients[:, d:].T).T
        logits -= logits.max(0)
        p = np.exp(np.maximum(logits, -40))
        sums = p.sum(0)
        return (np.log(sums) - (logits * self.targets).sum(0)) @ self.weights, (p / sums - self.targets) * self.weights

    def _objective(self, ridges: np.ndarray, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        (loss, errors), gradient, d = self._errors(coefficients), ridges * coefficients, self.x.shape[1]
        loss += np.vdot(gradient, coefficients) / 2
        gradient[:, :d] += errors @ self.x
        if self.table.levels:
            gradient[:, d:] += errors @ self.levels
        return float(loss), gradient

    def advance(self, fits: int) -> None:
        for ridge in RIDGES[self.fits : fits]:
            ridges = np.where(np.arange(len(self.squares)) == self.x.shape[1] - 1, 0, ridge).astype(np.float32)
            # About the mean of p (1 - p).
            unsure = float(abs(self._errors(self.coefficients)[1]).mean() / self.weights.mean()) / 2 + 1e-4
            objective = functools.partial(self._objective, ridges)
            self.coefficients = _minimise(objective, self.coefficients, 1 / (unsure * self.squares + ridges))
        self.fits = fits

    def _terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The (C, d) slopes, the constants and the (C, levels) effects of the log-likelihoods."""
        d, priors = self.x.shape[1] - 1, self.table.class_weights() / self.table.weights.sum()
        slopes, constants, effects = np.split(self.coefficients - priors @ self.coefficients, [d, d + 1], 1)
        return slopes if self.axes is None else slopes @ self.axes.T, constants[:, 0] - np.log(priors), effects

    def scores(self, new: Table) -> np.ndarray:
        """(C, n) log-likelihoods up to a constant, with the holes filled in."""
        (slopes, constants, effects), new = self._terms(), self.view(new)
        linear = slopes @ holes.expected(new.numbers, self.complete).T + constants[:, None]
        return linear + (one_hot(new.codes, new.sizes) @ effects.T).T

    def _as_clusters(self, offsets: Any = 0.0) -> tuple[Clusters, float, np.ndarray]:
        """Normal classes and categories, and the a and b for which a log p(x|j) + b_j gives `scores` + `offsets`.

        Classes with covariance S and means S w_j have the slopes w_j. S is the pooled covariance, and the slopes are
        scaled to bring those means nearest to the rows' own.
        """
        model, (slopes, constants, effects) = Clusters(self.table, 1), self._terms()
        slopes, priors = slopes * model.units, model.counts / model.counts.sum()
        means = (1 - _SHAPE.shrinkage) * (slopes @ model.axes * model.values) @ model.axes.T + _SHAPE.shrinkage * slopes
        centre = priors @ model.means
        found, wanted = (priors @ (slopes * own).sum(1) for own in (means, model.means - centre))
        factor = wanted / found if min(found, wanted) > 1e-9 else 1.0
        constants, products = constants + offsets + slopes @ centre, slopes @ means.T
        halves, ridge = np.diag(products) / 2, LEAST_SEPARATION / factor**2 * np.eye(len(priors))
        if slopes.size and not self.table.sizes:
            # The constants hold only for complete rows, so the means' spread and centre take them up where they can.
            gaps, spread = (own - priors @ own for own in (constants + factor * halves, factor * halves / 2))
            change = spread @ np.linalg.solve(products + ridge + np.outer(spread, spread), -gaps)
            factor *= 1 + np.clip(change / 2, -0.5, 1)
        model.means, constants = centre + factor * means, constants + factor * halves
        if sizes := self.table.sizes:
            forest = Forest((-1,) * len(sizes), ((),) * len(sizes))
            potentials = np.split(factor * effects[:, None], np.cumsum(sizes)[:-1], 2)
            tables, log_totals = tilt(forest, potentials, self.table, None if slopes.size else factor * constants)
            model.tables, constants = [own[:, 0] for own in tables], constants + log_totals / factor
        mix = np.linalg.solve(products + ridge, priors @ constants - constants)
        model.means = model.means + mix @ means
        return model, 1 / factor, constants + products @ mix

    def marginal_scores(self, new: Table) -> np.ndarray:
        """As `scores`, with the holes integrated out."""
        model, factor, constants = self._as_clusters()
        return factor * model.marginal_scores(self.view(new), _SHAPE) + constants[:, None]

    def built(self, tempered: Tempered) -> Built:
        model, factor, constants = self._as_clusters(tempered.offsets / tempered.sharpness)
        return Built(model.density(_SHAPE, self.view), tempered.sharpness * factor, tempered.sharpness * constants)
