"""Normal classes that differ only along a few axes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, cast, lift, matmul, namespace, parameter
from jbayes.densities.evidence import EvidenceKernel, Groups
from jbayes.densities.family import Covariance, Family, Location, ParameterTable, by_feature, class_table
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.low_rank import LowRankGaussian
from jbayes.densities.normal.factored import Factored
from jbayes.densities.reductions import Reduction
from jbayes.densities.registry import register
from jbayes.densities.transformed import Transformed
from jbayes.densities.transforms import Projection
from jbayes.engine.cells import product
from jbayes.pytree import is_traced
from jbayes.support.linalg import cholesky_and_inverse


class Projected(Family):
    """Normal classes that differ only along a few axes.

        p(x|j) = N(z; means[j], cov[j]) q(x|z)
        z = (x - m) axes

    Here q is the `background`, and m is its mean. So posteriors need only z, and yet a missing feature can be
    integrated out. `jb.project` finds the axes.

    Args:
        means: (C, k), the classes' means of z.
        axes: (d, k), with independent columns.
        background: a `Gaussian` or a `LowRankGaussian` with one class, and a shared covariance.
        cov: (C, k, k), the classes' covariances of z. By default every class has the background's.

    Raises:
        ValueError: when the shapes do not match, the axes are not independent, or `background` is of another kind.

    Examples:
        >>> import jbayes as jb
        >>> background = jb.Gaussian([[5, 5]], [[1, 0.5], [0.5, 1]])
        >>> jb.Projected([[-1], [1]], [[1], [0]], background).as_gaussian().means
        array([[4. , 4.5],
               [6. , 5.5]])
    """

    name = "projected"
    means: Location
    axes: AnyArray
    background: Any
    cov: Covariance

    def __init__(self, means: Any, axes: Any, background: Any, cov: Any = None) -> None:
        self.means, self.axes, self.background = class_table(means, "means"), parameter(axes, "axes"), background
        self.cov = None if cov is None else parameter(cov, "cov")
        if not (isinstance(background, Gaussian | LowRankGaussian) and background.n_classes == 1 and background.shared):
            raise ValueError(
                "background must be a Gaussian or a LowRankGaussian with one class and a shared covariance"
            )
        (n_classes, k), d = self.means.shape, background.n_features
        if self.axes.shape != (d, k) or (cov is not None and np.shape(self.cov) != (n_classes, k, k)):
            raise ValueError(f"axes must have shape {(d, k)} and any cov {(n_classes, k, k)}, to match the rest")
        if not is_traced(self.means, self.axes, background, self.cov):
            try:
                Gaussian(self.means, Factored.covariances(background).along(self.axes))
            except ValueError:
                raise ValueError("the columns of axes must be independent") from None
            self.on_axes()

    @property
    def n_features(self) -> int:
        return self.axes.shape[-2]

    def _background_on_axes(self) -> Float[AnyArray, "k k"]:
        return Factored.covariances(self.background).along(lift(self.axes)[1])

    def on_axes(self) -> Gaussian:
        """The classes' densities of z.

        Returns:
            A `Gaussian` of k features.
        """
        return self.derived(
            "on_axes", lambda: Gaussian(self.means, self._background_on_axes() if self.cov is None else self.cov)
        )

    @property
    def _has_whole(self) -> bool:
        """A change of covariance along the axes has no low-rank form."""
        return self.cov is None or self.background.as_gaussian() is not None

    def _whole(self) -> Any:
        """The same densities, of all the features."""
        if not self._has_whole:
            raise ValueError(
                "a projection of so many features with a covariance for each class gives only posteriors, risks and "
                "decisions, for complete rows: project a model with one covariance, such as 'lda'"
            )
        return self.derived("whole", self._make_whole)

    def _make_whole(self) -> Any:
        background, own = self.background, self._background_on_axes()
        whitening = cholesky_and_inverse(own)[1]
        # The regression of x on z.
        slopes = matmul(Factored.covariances(background).times(lift(self.axes)[1])[0], matmul(whitening.T, whitening))
        means = background.means + matmul(self.means, slopes.T)
        if self.cov is None:
            return type(background)(**background.arguments() | {"means": means})
        cov = background.cov + matmul(matmul(slopes, self.cov - own), slopes.T)
        return Gaussian(means, (cov + cov.mT) / 2)

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        return self._whole().log_prob(x, observed)

    def offers(self, capability: str) -> bool:
        return (self._has_whole or capability not in ("observed", "sample")) and super().offers(capability)

    def as_gaussian(self) -> Any:
        return self._whole().as_gaussian() if self._has_whole else None

    def as_low_rank(self) -> Any:
        return self._whole().as_low_rank() if self.cov is None else None

    def as_transformed(self) -> Transformed:
        own = self.on_axes()
        return Transformed(
            Gaussian(own.means + matmul(self.background.means, self.axes), own.cov), Projection(self.axes)
        )

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        # With one covariance and few classes, one product is quicker than two.
        if missing or not relative or (self.cov is None and self.n_classes <= 2 * self.means.shape[1] + 1):
            return self._whole().kernel(dtype, relative, missing)
        return _OnAxes(self.background.means, self.axes, self.on_axes().kernel(dtype, True))

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        return self._whole().evidence_kernel(dtype, missing, groups)

    def reduction(self, dtype: np.dtype, relative: bool) -> Reduction | None:
        if not relative:
            return self._whole().reduction(dtype, relative)
        axes, origin = cast((self.axes, matmul(self.background.means, self.axes)), dtype)
        return Reduction(lambda x: product(x, axes) - origin, self.on_axes(), True, axes.shape[1])

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        return self._whole().sample(key, y)

    def marginal(self, indices: Int[AnyArray, " k"]) -> Any:
        if is_traced(self.axes, indices) or np.delete(np.asarray(self.axes), indices, 0).any():
            return self._whole().marginal(indices)
        return Projected(self.means, self.axes[indices], self.background.marginal(indices), self.cov)

    def axis_classes(self) -> "Projected":
        # 2 k classes, of which class i has the log odds 2 E[z_i | the observed features] against class k + i.
        own = self._background_on_axes()
        return Projected(namespace(own).concatenate([own, -own]), self.axes, self.background)

    @property
    def constraints(self) -> dict[str, str]:
        return {name: mark for name, mark in super().constraints.items() if getattr(self, name) is not None}

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().arguments().items() if value is not None}

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        on_axes = self.on_axes()
        yield "Projected: mean (standard deviation)", by_feature(self.axis_names, on_axes.means, on_axes.deviations())

    @property
    def axis_names(self) -> list[str]:
        return [f"axis_{index}" for index in range(self.means.shape[-1])]

    def _holds_arrays(self) -> bool:
        return hasattr(self.means, "shape") and hasattr(self.axes, "shape")

    def _details(self) -> tuple[str, ...]:
        return (f"{self.means.shape[-1]} {'axis' if self.means.shape[-1] == 1 else 'axes'}",)


class _OnAxes(Kernel):
    centre: AnyArray
    axes: AnyArray
    inner: Kernel

    @property
    def width(self) -> int:
        return self.inner.width + sum(self.axes.shape)

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        return self.inner(matmul(x - self.centre, self.axes))


register(Projected)
