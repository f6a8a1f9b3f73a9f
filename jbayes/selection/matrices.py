"""A search's stack of (N, N) covariances: an array, or for very many features their factors.

From factors, each block is formed when it is needed.
"""

from typing import Any

import numpy as np

from jbayes.arrays import AnyArray, matmul, namespace
from jbayes.densities.normal.factored import Factored as Factored

Matrices = Any


def depth(matrices: Matrices) -> int:
    """How many numbers one cell is made from."""
    return len(matrices.signs) if isinstance(matrices, Factored) else 1


def variances(matrices: Matrices) -> AnyArray:
    """(M, N), the diagonals."""
    if not isinstance(matrices, Factored):
        return matrices.diagonal(0, 1, 2)
    roots = matrices.roots
    return matrices.derived("variances", lambda: matmul(roots * roots, matrices.signs) + matrices.added)


def blocks(matrices: Matrices, columns: AnyArray) -> AnyArray:
    """The submatrices of the (k, B) `columns`, as (k, k, M, 1, B)."""
    xp = namespace(matrices, columns)
    if not isinstance(matrices, Factored):
        stack = np.arange(len(matrices))[:, None]
        return xp.asarray(matrices)[stack, columns[:, None, None], columns[None, :, None]][:, :, :, None]
    roots, added = matrices.roots[:, columns.T], matrices.added[:, columns.T, None]
    cells = matmul(roots * matrices.signs, roots.mT) + added * np.eye(len(columns))
    return cells.transpose(2, 3, 0, 1)[:, :, :, None].copy()


def rows(matrices: Matrices, indices: np.ndarray | slice, width: int | None = None) -> np.ndarray:
    """`matrices[:, indices, :width]`."""
    if not isinstance(matrices, Factored):
        return matrices[:, indices, :width]
    indices, roots = np.arange(matrices.added.shape[1])[indices], matrices.roots[:, :width]
    flat = indices.ravel()
    cells = (matrices.roots[:, flat] * matrices.signs) @ roots.mT
    inside = np.flatnonzero(flat < roots.shape[1])
    cells[:, inside, flat[inside]] += matrices.added[:, flat[inside]]
    return cells.reshape(len(cells), *indices.shape, roots.shape[1])


def ordered(matrices: Matrices, order: np.ndarray, ridge: float = 0.0) -> Matrices:
    """A copy for these features, whose variances are larger by the share `ridge`."""
    if isinstance(matrices, Factored):
        added = matrices.added + ridge * variances(matrices)
        return Factored(matrices.roots[:, order], matrices.signs, added[:, order])
    matrices = matrices.take(order, 1).take(order, 2)
    np.einsum("mii->mi", matrices)[:] *= 1 + ridge
    return matrices


def rescaled(matrices: Matrices, scales: AnyArray, added: AnyArray) -> Matrices:
    """With `added` to the variances, and then each feature multiplied by its scale."""
    if isinstance(matrices, Factored):
        return Factored(matrices.roots * scales[:, None], matrices.signs, (matrices.added + added) * scales * scales)
    xp, matrices = namespace(matrices, scales), matrices * scales[:, None]
    matrices *= scales
    return matrices if xp is np and not added.any() else matrices + xp.diag(added * scales * scales)


def stacked(*stacks: Matrices) -> Matrices:
    if not isinstance(stacks[0], Factored):
        return namespace(stacks).concatenate(stacks)
    rank = max(map(depth, stacks))
    roots = [np.pad(each.roots, [(0, 0), (0, 0), (0, rank - depth(each))]) for each in stacks]
    return Factored.of(np.concatenate(roots), np.concatenate([each.added for each in stacks]))


def halfway(matrices: Matrices, first: np.ndarray, second: np.ndarray) -> Matrices:
    """The mean of each of these pairs."""
    if isinstance(matrices, Factored):
        return matrices.mixed(np.column_stack([first, second]), np.full(2, 0.5))
    return (matrices[first] + matrices[second]) / 2


def without_first(matrices: Matrices, column: np.ndarray) -> Matrices:
    """Those of the other features given the first, whose column of the Cholesky factor this is."""
    if not isinstance(matrices, Factored):
        return matrices[:, 1:, 1:] - column[:, :, None] * column[:, None]
    roots = np.concatenate([matrices.roots[:, 1:], column[..., None]], 2)
    return Factored(roots, np.append(matrices.signs, -1), matrices.added[:, 1:])


def make_noise(matrices: Matrices, feature: int) -> None:
    """Overwrite a feature with one of unit variance that is independent of the rest."""
    if isinstance(matrices, Factored):
        matrices.roots[:, feature], matrices.added[:, feature], variances(matrices)[:, feature] = 0, 1, 1
    else:
        matrices[:, feature] = matrices[:, :, feature] = 0
        matrices[:, feature, feature] = 1


def ranks(matrices: Matrices, floor: float) -> np.ndarray:
    """For each matrix, how many eigenvalues of its correlations are above `floor` and rounding."""
    scales = variances(matrices)[..., None] ** -0.5
    if isinstance(matrices, Factored):
        roots = matrices.roots * scales
        values, independent = np.linalg.eigvalsh(roots.mT @ roots), (matrices.added > 0).sum(1)
    else:
        values, independent = np.linalg.eigvalsh(matrices * scales * scales.mT), 0
    return (values > np.maximum(floor, values[:, -1:] * 1e-15)).sum(1) + independent
