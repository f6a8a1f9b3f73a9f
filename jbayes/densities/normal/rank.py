"""Whether a covariance is singular, or heading there under EM, and which features make it so. All is free of units."""

import functools
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jbayes.arrays import AnyArray, divide, matmul, namespace
from jbayes.densities.normal.spanned import Spanned
from jbayes.support.labels import Label, listing
from jbayes.support.linalg import map_matrices

# Before this step of EM, a falling eigenvalue may only be leaving its start.
_FIRST_WATCHED_STEP = 32
# The least eigenvalue of a correlation matrix: one that EM has made singular, one that it may be making so, and one
# that is safely regular.
_COLLAPSED, COLLAPSING, _CLEAR = 1e-10, 1e-3, 1e-9


def _decompose(name: str, matrices: AnyArray, **options: Any) -> Any:
    xp = namespace(matrices)
    function = functools.partial(getattr(xp.linalg, name), **options)
    return function(matrices) if xp is np else map_matrices(function, matrices)


def negligible(eigenvalues: AnyArray) -> Any:
    """The eigenvalue of a correlation matrix below which it counts as 0."""
    noise = 10 * np.finfo(eigenvalues.dtype).eps * eigenvalues[..., -1]
    return namespace(eigenvalues).maximum(noise, 1e-12)


def spectrum(standard: AnyArray) -> AnyArray:
    """The eigenvalues of a standardised covariance, with the negligible ones exactly 0."""
    xp = namespace(standard)
    eigenvalues = np.linalg.eigvalsh(standard) if xp is np else _traced_eigenvalues(standard)
    return xp.where(eigenvalues < negligible(eigenvalues), 0, eigenvalues)


@jax.custom_jvp
def _traced_eigenvalues(matrix: jax.Array) -> jax.Array:
    return _decompose("eigvalsh", matrix)


@_traced_eigenvalues.defjvp
def _eigenvalues_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # Unlike that of the eigenvectors, this derivative is finite at repeated eigenvalues.
    values, vectors = _decompose("eigh", *primals)
    return values, (vectors * matmul(*tangents, vectors)).sum(0)


def _correlations(cov: AnyArray) -> AnyArray:
    """Correlations, to be tested and so not differentiated. A feature with no variance has a row of zeros."""
    xp = namespace(cov)
    cov = cov if xp is np else jax.lax.stop_gradient(cov)
    scales = divide(1, xp.sqrt(cov.diagonal(0, -2, -1)))
    return cov * scales[..., None] * scales[..., None, :]


def nullity(cov: AnyArray) -> AnyArray:
    """In how many directions each covariance has no variance."""
    correlations = _correlations(cov)
    if isinstance(correlations, np.ndarray) and (d := cov.shape[-1]):
        # A factor shows that no eigenvalue is negligible, at a fraction of their cost. The greatest is at most d.
        with suppress(np.linalg.LinAlgError):
            margin = 2 * negligible(np.full(1, d, cov.dtype))
            if np.isfinite(np.linalg.cholesky(correlations - margin * np.eye(d))).all():
                return np.zeros(cov.shape[:-2], int)
    eigenvalues = _decompose("eigvalsh", correlations)
    return (eigenvalues < negligible(eigenvalues)[..., None]).sum(-1)


def clearly_regular(cov: np.ndarray, least: float = _CLEAR) -> bool:
    """Whether all eigenvalues of the correlation matrices pass `least`, which a factorisation tells sooner."""
    try:
        return bool(np.isfinite(np.linalg.cholesky(cov * (1 - least * np.eye(cov.shape[-1])))).all())
    except np.linalg.LinAlgError:
        return False


def is_singular(cov: Any) -> AnyArray:
    """For each covariance. A `Spanned` one has too few rows for the features to which it adds no variance."""
    return (cov.added == 0).any((-2, -1)) if isinstance(cov, Spanned) else nullity(cov) > 0


def redundant(pooled: AnyArray, counts: AnyArray, offsets: AnyArray, constant: AnyArray) -> AnyArray:
    """The features that are linear combinations of earlier ones, over all rows.

    Args:
        counts, offsets: each class's rows, and its mean less that of all rows.
    """
    xp = namespace(pooled, counts, offsets)
    # With too few rows every feature is a combination of others, by accident.
    enough = counts.sum() > (~constant).sum()
    if xp is np and not enough:
        return constant
    within = nullity(pooled + xp.diag((pooled.diagonal() == 0).astype(pooled.dtype)))
    if xp is np and not within:
        return constant
    total = pooled + matmul(offsets.T * counts, offsets) / counts.sum() + xp.diag(constant.astype(pooled.dtype))
    eigenvalues, vectors = _decompose("eigh", _correlations(total))
    null = eigenvalues < (least := negligible(eigenvalues))

    def unexplained_deviations(floor: AnyArray) -> AnyArray:
        roots = xp.sqrt(xp.where(null, floor, eigenvalues))
        return abs(_decompose("qr", (vectors * roots).T, mode="r").diagonal())

    # If the class means add directions, it was the distinct rows that ran out: they repeat, or have large weights.
    real = enough & (within > 0) & (within <= null.sum())
    # What earlier features leave unexplained of a redundant one is only the floor put under the eigenvalues.
    return real & (unexplained_deviations(least * 1e-2) > 3 * unexplained_deviations(least * 1e-4))


def too_few_rows(complete: AnyArray, total: AnyArray, d: int) -> AnyArray:
    """Whether a covariance counts as singular before EM starts.

    The likelihood grows without bound as it flattens onto a few complete rows, and EM follows unless the
    incomplete ones are many.
    """
    return (total <= d) | ((complete <= d + 1) & (complete < total) & (total < 10 * d))


class CollapseWatch:
    """Given the covariances of each EM step, says which are heading for a singular one, which EM never reaches."""

    def __init__(self) -> None:
        self._steps, self._earlier = 0, np.zeros(())

    def __call__(self, cov: np.ndarray) -> np.ndarray:
        least = np.linalg.eigvalsh(_correlations(cov))[..., 0]
        self._steps += 1
        if self._steps < _FIRST_WATCHED_STEP or self._steps & (self._steps - 1):
            return least < _COLLAPSED
        # An eigenvalue that is small, and still halves as the steps double, is not settling.
        falling, self._earlier = least < np.minimum(self._earlier / 2, COLLAPSING), least
        return falling | (least < _COLLAPSED)


def covariance_of(classes: tuple[Label, ...], marked: np.ndarray) -> str:
    marked = np.broadcast_to(marked, len(classes))
    return f"the covariance of class {listing([classes[index] for index in np.flatnonzero(marked)])}"


def refuse_singular(classes: tuple[Label, ...], singular: np.ndarray) -> None:
    if singular.any():
        raise ValueError(
            f"{covariance_of(classes, singular)} is singular, and shrinkage is 0: leave it at 'auto', or drop features"
        )
