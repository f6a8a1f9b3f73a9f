"""Fisher's axes: those along which the class means lie farthest apart, in units of the pooled deviation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jbayes.arrays import AnyArray, matmul
from jbayes.densities.family import Family
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.low_rank import LowRankGaussian
from jbayes.densities.normal.factored import Factored
from jbayes.densities.projected import Projected
from jbayes.densities.transformed import Transformed

# A class that is impossible under these priors may not be under others, so it still gets the last axis.
_LEAST_PRIOR = 1e-12


class Sphering(NamedTuple):
    """A map T = `mixing` `scales` after which the pooled covariance is I.

    `mixing` is a whitening matrix, with no `scales`; or for a low-rank covariance, a symmetric `Factored` one.
    """

    mixing: Any
    scales: Float[AnyArray, "d 1"] | None

    @staticmethod
    def of(pooled: Any) -> "Sphering":
        if pooled.as_low_rank() is None:
            return Sphering(pooled.factors()[1], None)
        scales = pooled.variances[:, None] ** -0.5
        basis, values, _ = np.linalg.svd(pooled.factors * scales, full_matrices=False)
        return Sphering(Factored.of(basis[None] * np.sqrt(1 - (1 + values**2) ** -0.5), 1.0, sign=-1), scales)

    def __call__(self, columns: Float[AnyArray, "... d k"]) -> Float[AnyArray, "... d k"]:
        if self.scales is None:
            return matmul(self.mixing, columns)
        return self.mixing.times(self.scales * columns).reshape(columns.shape)

    def axes(self, directions: Float[AnyArray, "... d k"]) -> Float[AnyArray, "... d k"]:
        """T' `directions`: the weights of the features that give these directions among the sphered ones."""
        if self.scales is None:
            return matmul(self.mixing.T, directions)
        return self.scales * self.mixing.times(directions).reshape(directions.shape)


class Sphered(NamedTuple):
    """Normal classes, whose `means`, (d, C), are centred by the priors and sphered."""

    means: Float[AnyArray, "d C"]
    priors: Float[AnyArray, " C"]
    sphering: Sphering
    # The classes' covariances, unless they are all the same.
    spread: Factored | None

    @staticmethod
    def of(normals: Any, priors: np.ndarray) -> "Sphered":
        pooled, spread = _pooled(normals, priors), Factored.covariances(normals)
        shared = all((own == own[0]).all() for own in (spread.roots, spread.added))
        sphering = Sphering.of(pooled)
        return Sphered(sphering((normals.means - pooled.means).T), priors, sphering, None if shared else spread)

    def fisher(self) -> Float[np.ndarray, "d k"]:
        """All of Fisher's directions, the best first."""
        directions = np.linalg.svd(self.means * np.sqrt(np.maximum(self.priors, _LEAST_PRIOR)), full_matrices=False)[0]
        return directions[:, : len(self.priors) - 1]

    def along(self, directions: Float[AnyArray, "d k"]) -> tuple[AnyArray, AnyArray]:
        """The classes' means and covariances along these directions."""
        spread = self.spread
        cov = matmul(directions.T, directions) if spread is None else spread.along(self.sphering.axes(directions))
        return matmul(self.means.T, directions), cov


def _pooled(normals: Any, priors: np.ndarray) -> Gaussian | LowRankGaussian:
    """One class, with the mean of the means and that of the covariances."""
    centre, own = (priors @ normals.means)[None], Factored.covariances(normals)
    if not own.added.any():
        return Gaussian(centre, normals.cov if normals.shared else np.tensordot(priors, normals.cov, 1))
    own = own.mixed(np.arange(len(own))[None], priors) if len(own) > 1 else own
    return LowRankGaussian(centre, own.roots[0] if own.roots.size else np.zeros((normals.n_features, 1)), own.added[0])


def project_family(family: Family, used: np.ndarray, priors: np.ndarray, choose: Callable[[Sphered], Any]) -> Family:
    """The classes along the directions that `choose` gives, which weigh only the `used` features."""
    if isinstance(family, Transformed) and family.as_gaussian() is None and family.transform.by_feature:
        variables = np.flatnonzero(np.isin(family.transform.sources, used))
        return Transformed(project_family(family.inner, variables, priors, choose), family.transform)
    if (normals := family.as_low_rank() or family.as_gaussian()) is None:
        raise ValueError(
            f"a projection needs Gaussian classes, not {type(family.unwrapped).__name__}: fit 'lda', 'qda' or 'naive'"
        )
    sphered = Sphered.of(normals if len(used) == normals.n_features else normals.marginal(used), priors)
    basis = np.linalg.qr(choose(sphered))[0]
    # Within their span they are turned to be Fisher's, and point to the class that lies farthest out.
    directions = basis @ np.linalg.svd(basis.T @ sphered.means * np.sqrt(priors), basis.shape[1] > len(priors))[0]
    places = sphered.means.T @ directions
    directions *= np.where(np.take_along_axis(places, abs(places).round(9).argmax(0)[None], 0) < 0, -1, 1)
    axes, (means, cov) = np.zeros((normals.n_features, directions.shape[1])), sphered.along(directions)
    axes[used] = sphered.sphering.axes(directions)
    return Projected(means, axes, _pooled(normals, priors), None if sphered.spread is None else cov)


def map_projected(family: Family, function: Callable[[Projected], Family]) -> Family | None:
    """The family with `function` applied to the `Projected` that it is or wraps; None if there is none."""
    if isinstance(family, Transformed):
        return (inner := map_projected(family.inner, function)) and Transformed(inner, family.transform)
    return function(family) if isinstance(family, Projected) else None
