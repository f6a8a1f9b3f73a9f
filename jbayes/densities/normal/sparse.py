"""Normal densities on sparse rows, in time proportional to the stored cells.

Centring would fill a row, so the square is expanded: (x - m)' P (x - m) = x' P x - 2 x' P m + m' P m.
"""

import numpy as np
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, lift, matmul, module_of, namespace
from jbayes.densities.family import Family
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.normal.factored import Factored
from jbayes.densities.normal.kernels import Measured, NormalKernel
from jbayes.densities.reductions import Reduction, to_scores
from jbayes.engine.cells import Cells, each_cell, product
from jbayes.engine.sparse import WIDE
from jbayes.pytree import Static, is_traced

# The terms cancel for a feature that lies far from 0. Past this error, by the size of a float, rows are written out.
_MOST_ROUNDING = {4: 1e-4, 8: 1e-7}


def reduce_normal(
    means: AnyArray, precision: Factored, log_normalisers: AnyArray, dtype: np.dtype, relative: bool
) -> Reduction | None:
    """None if rounding would spoil it, or if that cannot be told and the rows are narrow.

    `precision` is P. Only a diagonal one may differ by class.
    """
    means = lift(means)[1]
    (n_classes, d), linear = means.shape, relative and len(precision) == 1
    # The classes share x' P x, so they may be measured from any point.
    centre = means.mean(0) * linear
    weights = precision.times((means - centre).reshape(len(precision), -1, d).mT).mT.reshape(means.shape)
    constants = -((means + centre) * weights).sum(1) / 2
    if is_traced(weights):
        if d < WIDE:
            return None
    else:
        terms = abs(weights) if linear else np.maximum(abs(weights), abs(means) * precision.added)
        if (abs(means) * terms).sum(1).max() * np.finfo(dtype).eps > _MOST_ROUNDING[dtype.itemsize]:
            return None

    def table(array: AnyArray) -> AnyArray:
        return np.ascontiguousarray(array, dtype) if isinstance(array, np.ndarray) else array.astype(dtype)

    weights, constants = table(weights.T), table(constants)
    if linear:
        return to_scores(lambda x: (product(x, weights) + constants).T, n_classes, True)
    diagonal, axes, signs = table(precision.added.T), table(precision.roots[0]), table(precision.signs)

    def squared_distances(x: Cells) -> AnyArray:
        squared = product(each_cell(x, lambda cells: cells**2), diagonal) - 2 * (product(x, weights) + constants)
        if len(signs):
            squared += matmul(product(x, axes) ** 2, signs[:, None])
        return module_of(squared).maximum(squared, 0)

    family = _Distances(namespace(log_normalisers).broadcast_to(log_normalisers, (n_classes,)), d)
    return Reduction(squared_distances, family, False, n_classes + len(signs))


class _Distances(Family):
    """Normal densities whose features are a row's squared Mahalanobis distances."""

    log_normalisers: AnyArray
    dimension: Static[int]
    n_classes = n_features = property(lambda self: len(self.log_normalisers))

    def __init__(self, log_normalisers: AnyArray, dimension: int) -> None:
        self.log_normalisers, self.dimension = log_normalisers, dimension

    def log_prob(self, x: Float[Array, " C"]) -> Float[Array, " C"]:  # type: ignore[override]
        return self.kernel(x.dtype, False)(x[None])[:, 0]

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        return _Measured(self.log_normalisers[:, None], self.dimension)


class _Measured(NormalKernel):
    constants: AnyArray
    dimension: Static[int]

    @property
    def width(self) -> int:
        return len(self.constants)

    def measure(self, x: Float[Array, "T C"], observed: Observed = None) -> Measured:
        return Measured(x.T, self.constants, self.dimension)
