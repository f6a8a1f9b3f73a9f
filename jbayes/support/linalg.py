"""Matrix factorisations that are safe under `vmap`.

On a CPU, jaxlib shares a large batch of matrices out to XLA's thread pool and waits for it, from a thread of that
same pool. Once as many such calls run together as there are cores, none ends. So matrices go to LAPACK singly.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, matmul, module_of
from jbayes.support.meshes import with_auto_axes

# BLAS keeps a triangular solve of up to this size on one thread.
_MOST_UNTHREADED = 31
# Factors of up to this size are written out cell by cell.
_MOST_UNROLLED = 3
# A call to LAPACK for each matrix is quicker for larger ones, or for fewer.
_MOST_SWEPT, _FEWEST_SWEPT = 14, 24


def map_matrices(function: Callable[[Array], Any], matrices: Float[AnyArray, "... m n"]) -> Any:
    """`function` of each matrix, with no derivative."""
    # The lambda hides the default arguments, which sequential_vmap would trace.
    in_turn, at_once = sequential_vmap(lambda matrix: function(matrix)), function
    for _ in matrices.shape[:-2]:
        in_turn, at_once = jax.vmap(in_turn), jax.vmap(at_once)
    on_platform = functools.partial(lax.platform_dependent, cpu=in_turn, default=at_once)
    return with_auto_axes(on_platform, lax.stop_gradient(matrices))


def cholesky_and_inverse(cov: Float[AnyArray, "... d d"]) -> tuple[AnyArray, AnyArray]:
    """The Cholesky factor L of each covariance, and the whitening matrix, its inverse. NumPy input gives NumPy."""
    return _traced_factors(cov) if isinstance(cov, jax.Array) else _factors(np, cov)


def _factors(xp: Any, cov: AnyArray) -> tuple[AnyArray, AnyArray]:
    root = xp.linalg.cholesky(cov)
    return root, _lower_inverse(xp, root)


def _lower_inverse(xp: Any, root: AnyArray) -> AnyArray:
    """By halves where that is quicker: BLAS would share a middling solve with busy cores, and NumPy has none."""
    d, half = root.shape[-1], root.shape[-1] // 2
    if xp is jnp and not _MOST_UNTHREADED < d <= 4 * _MOST_UNTHREADED:
        return solve_triangular(root, jnp.eye(d, dtype=root.dtype), lower=True)
    if xp is np and d <= 4 * _MOST_UNTHREADED:
        # Inverting the upper triangle needs no pivoting, so the zeros stay exact and units do not matter.
        return np.linalg.inv(root.mT).mT
    first, second = _lower_inverse(xp, root[..., :half, :half]), _lower_inverse(xp, root[..., half:, half:])
    corner = -matmul(second, matmul(root[..., half:, :half], first))
    return xp.block([[first, xp.zeros_like(corner.mT)], [corner, second]])


def inverses(matrices: Float[np.ndarray, "s s n"]) -> Float[np.ndarray, "s s n"]:
    """Of positive definite matrices in any units, which are overwritten. The stack's axis is the last."""
    size, _, count = matrices.shape
    if size > _MOST_SWEPT or count < _FEWEST_SWEPT * (size > 1):
        units = np.sqrt(np.einsum("iin->in", matrices))
        units = units * units[:, None]
        return np.linalg.inv((matrices / units).T).T / units
    # Goodnight's sweep, of all the matrices at once, leaves minus their inverses.
    for k in range(size):
        pivot = 1 / matrices[k, k]
        slopes = matrices[k] * pivot
        matrices -= matrices[k][:, None] * slopes
        matrices[k], matrices[:, k], matrices[k, k] = slopes, slopes, -pivot
    return np.negative(matrices, out=matrices)


def log_volume(root: AnyArray) -> AnyArray:
    """The log determinant of triangular matrices."""
    return module_of(root).log(root.diagonal(0, -2, -1)).sum(-1)


@jax.custom_jvp
def _traced_factors(cov: Array) -> tuple[Array, Array]:
    if cov.shape[-1] <= _MOST_UNROLLED:
        return _unrolled_factors(cov)
    return map_matrices(functools.partial(_factors, jnp), cov)


def _unrolled_factors(cov: Array) -> tuple[Array, Array]:
    """Cell by cell, so that a batch of small matrices fills the vector units and makes no calls to LAPACK."""
    span, zero = range(cov.shape[-1]), jnp.zeros_like(cov[..., 0, 0])
    root, inverse = ([[zero for _ in span] for _ in span] for _ in range(2))
    for i in span:
        for j in range(i + 1):
            rest = (cov[..., i, j] + cov[..., j, i]) / 2 - sum(root[i][k] * root[j][k] for k in range(j))
            root[i][j] = jnp.sqrt(jnp.where(rest > 0, rest, jnp.nan)) if i == j else rest / root[j][j]
        for j in range(i + 1):
            inverse[i][j] = ((i == j) - sum(root[i][k] * inverse[k][j] for k in range(j, i))) / root[i][i]
    first, second = (jnp.stack([jnp.stack(row, -1) for row in rows], -2) for rows in (root, inverse))
    return first, second


@_traced_factors.defjvp
def _factors_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    root, whitening = _traced_factors(*primals)
    white = matmul(matmul(whitening, (tangents[0] + tangents[0].mT) / 2), whitening.mT)
    lower = white * (jnp.tri(root.shape[-1], dtype=root.dtype) - jnp.eye(root.shape[-1], dtype=root.dtype) / 2)
    return (root, whitening), (matmul(root, lower), -matmul(lower, whitening))


@jax.custom_jvp
def as_eigensystem(matrix: Float[Array, "d d"], values: Array, vectors: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of a symmetric matrix, however they were found, with their derivatives."""
    return values, vectors


@as_eigensystem.defjvp
def _eigensystem_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    values, vectors = as_eigensystem(*primals)
    change = matmul(matmul(vectors.T, (tangents[0] + tangents[0].T) / 2), vectors)
    identity = jnp.eye(len(values), dtype=values.dtype)
    turn = change * ((1 - identity) / (values - values[:, None] + identity))
    return (values, vectors), (jnp.diagonal(change), matmul(vectors, turn))
