"""A linear map of all the features."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, matmul, namespace, parameter
from jbayes.densities.transforms.base import Columns, Transform
from jbayes.pytree import is_traced
from jbayes.support.labels import Levels


class Projection(Transform):
    """A linear map of all the features, for `Transformed`.

        t(x) = x matrix

    If k < d the density is that of the row's place in the span of the columns, and samples lie in that span. A row with
    a missing feature is invalid; `Projected` can integrate one out.

    Args:
        matrix: (d, k), with independent columns.

    Raises:
        ValueError: when `matrix` is not a matrix of rank k.

    Examples:
        >>> import jbayes as jb
        >>> total = jb.Transformed(jb.Gaussian([[0.0], [4.0]], [[1.0]]), jb.Projection([[1], [1]]))
        >>> jb.Classifier(total).decide([[5.0, -4.0], [1.5, 1.5]]).tolist()
        [0, 1]
    """

    kind, by_feature = "projection", False
    matrix: AnyArray

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix = parameter(matrix, "matrix")
        shaped = matrix.ndim == 2 and matrix.size
        if not shaped or not (is_traced(matrix) or np.linalg.matrix_rank(matrix) == matrix.shape[1]):
            raise ValueError(f"matrix has shape {matrix.shape}, but must be (features, k), with k independent columns")

    @property
    def n_features(self) -> int:
        return self.matrix.shape[-2]

    @property
    def sources(self) -> np.ndarray:
        return np.zeros(self.matrix.shape[-1], int)

    def feature_levels(self, inner: Levels) -> Levels:
        if any(inner):
            raise ValueError("a projection gives numbers, but the density has categories")
        return (None,) * self.n_features

    def forward(self, x: Columns) -> Float[AnyArray, "k T"]:
        return matmul(self.matrix.T, x)

    def log_jacobian(self, x: Columns) -> Columns:
        volume = jnp.log(abs(jnp.diagonal(jnp.linalg.qr(self.matrix, mode="r")))).sum()
        return jnp.full_like(x, volume / self.n_features)

    def inverse(self, key: Array, z: Float[Array, "k T"]) -> Columns:
        return matmul(namespace(self).linalg.pinv(self.matrix).T, z)

    def affine_inverse(self) -> tuple[AnyArray, AnyArray] | None:
        d, k = self.matrix.shape
        return (namespace(self).linalg.inv(self.matrix), np.zeros(d)) if d == k else None

    def variable_names(self, names: Sequence[Any]) -> list[Any]:
        return [f"axis {index}" for index in range(len(self.sources))]
