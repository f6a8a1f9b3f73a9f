"""Holes in normal rows: drawing them for a fit, and filling them in for a score."""

import numpy as np

from jbayes.densities.auto.table import Table

_EM_STEPS, _CG_STEPS = 3, 6
# Past this many features a hole is filled without regard to the rest of its row.
MOST_REGRESSED = 128


def _regressed(residuals: np.ndarray, holes: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """The conditional means of the holes, and 0 elsewhere, by conjugate gradients on all rows at once."""
    found, scale = np.zeros_like(residuals), holes / np.diag(precision)
    remainder = -np.where(holes, 0, residuals) @ precision
    direction, size = np.zeros_like(found), np.ones((len(found), 1))
    for _ in range(_CG_STEPS):
        previous, size = size, (remainder**2 * scale).sum(1, keepdims=True) + 1e-300
        direction = remainder * scale + size / previous * direction
        image = direction @ precision
        length = size / ((direction * image).sum(1, keepdims=True) + 1e-300)
        found += length * direction
        remainder -= length * image
    return found


def _covariance(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With as many imagined rows of uncorrelated features as there are features."""
    d, scatter = residuals.shape[1], (residuals.T * weights) @ residuals
    return (scatter + d * np.diag(np.diag(scatter) / weights.sum() + 1e-6)) / (weights.sum() + d)


def drawn(table: Table) -> Table:
    """Standardised rows with each hole drawn given the row and its class, by stochastic EM on a shared covariance."""
    holes = np.isnan(table.numbers)
    if not holes.any():
        return table
    rng, rows, x = np.random.default_rng(0), holes.any(1), np.where(holes, 0, table.numbers)
    members = table.members()
    # One imagined row at the centre serves a class in which a feature was never measured.
    means = members @ x / (members @ ~holes + 1)
    residuals, holes = np.where(holes, 0, x - means[table.y]), holes[rows]
    deviations = np.sqrt((table.weights @ residuals**2 + 1) / (table.weights @ ~np.isnan(table.numbers) + 1))
    noise = rng.standard_normal(holes.shape)
    residuals[rows] += holes * noise * deviations
    for _ in range(_EM_STEPS if x.shape[1] <= MOST_REGRESSED else 0):
        cov = _covariance(residuals, table.weights)
        # Matheron's rule: a free draw, corrected by the regression on what was measured.
        free, own = rng.standard_normal(holes.shape) @ np.linalg.cholesky(cov).T, residuals[rows]
        residuals[rows] = np.where(holes, free + _regressed(own - free, holes, np.linalg.inv(cov)), own)
    return table._replace(numbers=residuals + means[table.y])


def expected(x: np.ndarray, complete: Table) -> np.ndarray:
    """`x` with each hole at its mean given the rest of its row, whatever the class."""
    holes = np.isnan(x)
    if not holes.any():
        return x
    centre = np.average(complete.numbers, 0, complete.weights)
    if x.shape[1] > MOST_REGRESSED:
        return np.where(holes, centre, x)
    precision = np.linalg.inv(_covariance(complete.numbers - centre, complete.weights))
    return np.where(holes, centre + _regressed(x - centre, holes, precision), x)
