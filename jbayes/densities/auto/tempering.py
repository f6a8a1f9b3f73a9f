"""The temperature and class offsets of least log loss on held-out rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

# Rows that are imagined to belong to their nearest rival class, so that a few rows without an error do not give
# certainty. This is Platt's smoothing of the targets.
_DOUBTED_ROWS = 0.25
# The precision of the normal prior on each offset.
_OFFSET_PRECISION = 2.0
_MOST_SHARPNESS = 10.0
# With more classes than this, a default fit finds only the temperature.
MOST_OFFSETS = 1000
# Up to this many classes the offsets' Hessian is formed. Beyond, conjugate gradients run to this residual.
_MOST_FACTORED, _RESIDUAL = 256, 1e-4
# A score that stands for minus infinity; and the log odds below which a class has probability 0, since subnormal
# numbers are slow.
_IMPOSSIBLE, _NEGLIGIBLE = -1e30, -40.0


class Tempered(NamedTuple):
    log_loss: float
    # The posterior is softmax(sharpness * scores + offsets + log priors).
    sharpness: float
    offsets: np.ndarray


def with_priors(weights: np.ndarray, y: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Weights under which the classes have these shares. A sample keeps more than its share of the small ones."""
    return weights * weights.sum() * priors[y] / np.bincount(y, weights)[y]


def _doubt(margins: np.ndarray) -> float:
    """Less than `_DOUBTED_ROWS` if the margins' lower tail, continued as an exponential, stays far from an error."""
    least, k = margins.min(), min(len(margins) - 1, max(5, len(margins) // 10))
    if least <= 0:
        return _DOUBTED_ROWS
    scale = (np.partition(margins, k)[k] - least) / np.log(k + 2)
    return _DOUBTED_ROWS * float(np.exp(-least / max(scale, least / 9)))


def _solve_offsets(p: np.ndarray, weights: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Each row of `sides` times the inverse of the offsets' Hessian, diag(p w + precision) - p diag(w) p'."""
    counts = p @ weights + _OFFSET_PRECISION
    if len(p) <= _MOST_FACTORED:
        return np.linalg.solve(np.diag(counts) - (p * weights) @ p.T, sides.T).T
    linalg = scipy.sparse.linalg
    hessian = linalg.LinearOperator((len(p),) * 2, lambda v: counts * v - p @ (weights * (v @ p)), dtype=p.dtype)
    jacobi = scipy.sparse.diags_array(
        1 / np.maximum(counts - np.einsum("cn,cn,n->c", p, p, weights), _OFFSET_PRECISION)
    )
    return np.array([linalg.cg(hessian, side, rtol=_RESIDUAL, maxiter=100, M=jacobi)[0] for side in sides])


def temper(
    scores: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    log_priors: np.ndarray,
    offsets: bool,
    doubted_rows: Callable[[np.ndarray], float] = _doubt,
) -> Tempered:
    """Newton's method on (C, n) scores. Without `offsets` it is rough and quick, to rank many candidates.

    `doubted_rows` takes each row's lead over its nearest rival class.
    """
    dtype, tolerance = (np.float64, 1e-8) if offsets else (np.float32, 1e-3)
    n_classes, rows, total = len(scores), np.arange(len(y)), weights.sum()
    scores, weights = np.maximum(scores - scores.max(0), _IMPOSSIBLE).astype(dtype, copy=False), weights.astype(dtype)
    others = scores.copy()
    others[y, rows] = -np.inf
    rival = np.where(others.max(0) > _IMPOSSIBLE, others.argmax(0), y)
    # Fresh arrays of this size would cost a page fault for each page, at every step.
    posterior, terms = np.empty_like(scores), others
    own, rivals = scores[y, rows], scores[rival, rows]
    doubt = doubted_rows(own - rivals) / total
    target_score = float(((1 - doubt) * own + doubt * rivals) @ weights)
    target_counts = (1 - doubt) * np.bincount(y, weights, n_classes) + doubt * np.bincount(rival, weights, n_classes)

    def evaluate(sharpness: float, shifts: np.ndarray) -> tuple[float, np.ndarray]:
        p = np.multiply(sharpness, scores, out=posterior)
        p += (log_priors + shifts).astype(dtype)[:, None]
        top = p.max(0)
        p -= top
        np.exp(np.maximum(p, _NEGLIGIBLE, out=p), out=p)
        p *= p > dtype(2 * np.exp(_NEGLIGIBLE))
        sums = p.sum(0)
        p /= sums
        loss = (np.log(sums, dtype=float) + top) @ weights - sharpness * target_score
        return loss - target_counts @ (log_priors + shifts) + _OFFSET_PRECISION / 2 * shifts @ shifts, p

    # Far from saturation, where Newton's steps are good.
    sharpness, shifts = min(1.0, 3 / max(float(abs(own - rivals) @ weights / total), 1e-9)), np.zeros(n_classes)
    loss, p = evaluate(sharpness, shifts)
    for _ in range(40):
        np.multiply(p, scores, out=terms)
        means, by_class = terms.sum(0), terms @ weights if offsets else 0
        slope = means @ weights - target_score
        curvature = max((np.multiply(terms, scores, out=terms).sum(0) - means**2) @ weights, 0) + 1e-9
        # The offsets are eliminated: their best step is -(alone + along * the step of the sharpness).
        alone, along, decrement = np.zeros(n_classes), np.zeros(n_classes), 0.0
        if offsets:
            gradient = p @ weights - target_counts + _OFFSET_PRECISION * shifts
            cross = by_class - p @ (weights * means)
            alone, along = _solve_offsets(p, weights, np.array([gradient, cross]))
            slope, curvature, decrement = slope - cross @ alone, max(curvature - cross @ along, 1e-9), gradient @ alone
        if decrement + slope * (slope / curvature) < tolerance * loss:
            break
        step = np.clip(sharpness - slope / curvature, sharpness / 10, _MOST_SHARPNESS) - sharpness
        for length in 3.0 ** -np.arange(8):
            trial = float(sharpness + length * step), shifts - length * (alone + along * step)
            lower, p = evaluate(*trial)
            if lower < loss:
                break
        else:
            break
        gain, loss, (sharpness, shifts) = loss - lower, lower, trial
        if gain < tolerance / 10 * loss:
            break
    return Tempered(max(float(loss / total), 0.0), sharpness, shifts)
