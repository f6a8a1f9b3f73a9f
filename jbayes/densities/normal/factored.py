"""Symmetric matrices that are diagonal plus low rank, which need no (d, d) array: covariances and their inverses."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jbayes.arrays import AnyArray, matmul
from jbayes.pytree import Pytree


class Factored(Pytree):
    """The G matrices roots diag(signs) roots' + diag(added). G is 1 for a matrix that the classes share."""

    roots: Float[AnyArray, "G d r"]
    signs: Float[AnyArray, " r"]
    added: Float[AnyArray, "G d"]

    @staticmethod
    def of(roots: AnyArray, added: AnyArray = 0.0, sign: int = 1) -> "Factored":
        signs = np.full(roots.shape[2], sign, roots.dtype)
        return Factored(roots, signs, np.zeros(roots.shape[:2], roots.dtype) + added)

    @staticmethod
    def diagonal(added: Float[AnyArray, "G d"]) -> "Factored":
        return Factored.of(np.zeros((*added.shape, 0), added.dtype), added)

    @staticmethod
    def covariances(normals: Any) -> "Factored":
        """Those of a `Gaussian`, a `DiagonalGaussian` or a `LowRankGaussian`."""
        if normals.as_low_rank() is not None:
            return Factored.of(normals.factors.reshape(-1, *normals.factors.shape[-2:]), normals.variances)
        roots = normals.roots()
        return Factored.diagonal(roots**2) if roots.ndim == 2 else Factored.of(roots)

    def __len__(self) -> int:
        return len(self.roots)

    def __getitem__(self, index: Any) -> "Factored":
        return Factored(self.roots[index], self.signs, self.added[index])

    def mixed(self, members: np.ndarray, shares: np.ndarray) -> "Factored":
        """For each row of `members`, those matrices added up in these `shares`."""
        roots = self.roots[members] * np.sqrt(shares)[..., None, None]
        signs, added = np.tile(self.signs, members.shape[1]), (self.added[members] * shares[..., None]).sum(1)
        return Factored(roots.swapaxes(1, 2).reshape(*added.shape, len(signs)), signs, added)

    def written_out(self) -> Float[AnyArray, "G d d"]:
        # NumPy's product of a matrix with its own transpose is exactly symmetric, and takes half the time.
        plain = not self.traced and (self.signs == 1).all()
        matrices = matmul(self.roots if plain else self.roots * self.signs, self.roots.mT)
        if self.traced:
            return matrices + self.added[..., None] * np.eye(matrices.shape[-1], dtype=bool)
        np.einsum("gii->gi", matrices)[...] += self.added
        return matrices

    def times(self, axes: Float[AnyArray, "#G d k"]) -> Float[AnyArray, "G d k"]:
        return matmul(self.roots, self.signs[:, None] * matmul(self.roots.mT, axes)) + self.added[..., None] * axes

    def along(self, axes: Float[AnyArray, "d k"]) -> Float[AnyArray, "... k k"]:
        """axes' A axes for each matrix A, which for a covariance is that of x `axes`. A shared one loses its axis G."""
        common = matmul(self.roots.mT, axes)
        cov = matmul(common.mT * self.signs, common) + matmul(axes.T, self.added[..., None] * axes)
        return cov[0] if len(cov) == 1 else cov
