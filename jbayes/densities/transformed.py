"""A density of transformed features."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, cast, matmul, namespace
from jbayes.densities.evidence import Evidence, EvidenceKernel, Groups
from jbayes.densities.family import Density, Family, ParameterTable, concrete_indices, sum_observed
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.reductions import Reduction
from jbayes.densities.registry import register
from jbayes.densities.transforms import Indicators, Projection, Transform, as_transform
from jbayes.densities.user import as_family
from jbayes.engine.cells import product
from jbayes.pytree import Static
from jbayes.support.labels import Levels


class Transformed(Family):
    """Features x whose transform t(x) has a given density.

        log p(x|j) = log density(t(x) | j) + log |det t'(x)|

    The last term is the same in every class, so it enters likelihoods and not posteriors.

    Args:
        density: the classes' density of the transformed variables.
        transform: a `PiecewiseLinear`, `Projection`, `Bins` or `Indicators`.

    Raises:
        ValueError: when the transform's variables are not the density's, in number or in their levels.

    Examples:
        >>> import jbayes as jb
        >>> halving = jb.PiecewiseLinear(knots=[[0, 2]], values=[[0, 1]])
        >>> jb.Transformed(jb.Gaussian([[0.0], [1.0]], [[1.0]]), halving).as_gaussian().cov
        array([[4.]])
    """

    name = "transformed"
    inner: Family
    transform: Transform

    def __init__(self, density: Density, transform: Transform) -> None:
        self.inner, self.transform = as_family(density), as_transform(transform)
        if self.inner.n_features != (count := len(self.transform.sources)):
            raise ValueError(f"the transform gives {count} variable(s), but the density has {self.inner.n_features}")
        self.transform.feature_levels(self.inner.levels)

    @property
    def density(self) -> Any:
        return self.inner.unwrapped

    @property
    def n_classes(self) -> int:
        return self.inner.n_classes

    @property
    def n_features(self) -> int:
        return self.transform.n_features

    @cached_property
    def levels(self) -> Levels:
        return self.transform.feature_levels(self.inner.levels)

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        column = jnp.where(observed, x, 0)[:, None]
        z, terms = self.transform.forward(column)[:, 0], self.transform.log_jacobian(column)[:, 0]
        if (possible := self.transform.possible(column)) is not None:
            terms = jnp.where(possible[:, 0], terms, -jnp.inf)
        masks = () if observed is True else (observed[self.transform.sources],)
        return self.inner.log_prob(z, *masks) + sum_observed(terms, observed)

    def offers(self, capability: str) -> bool:
        if capability == "support":
            return all(self.levels) and self.levels == self.inner.levels and self.inner.offers(capability)
        return self.inner.offers(capability) and (
            self.transform.by_feature or capability not in ("observed", "marginal")
        )

    def as_gaussian(self) -> Any:
        if (inverse := self.transform.affine_inverse()) is None or (normal := self.inner.as_gaussian()) is None:
            return None
        matrix, shift = inverse
        return Gaussian(
            matmul(normal.means, matrix) + shift, matmul(matrix.T, matmul(normal.to_gaussian().cov, matrix))
        )

    def as_transformed(self) -> "Transformed | None":
        # Indicators are 0 or 1, whatever density is said to describe them.
        return None if isinstance(self.transform, Indicators) else self

    def arguments(self) -> dict[str, Any]:
        return {"density": self.density, "transform": self.transform.description()}

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        return _TransformedKernel(self.inner.kernel(dtype, relative, self._lost(missing)), self.transform, relative)

    def _lost(self, missing: int) -> int:
        """The most variables that so many features give."""
        return int(np.sort(np.bincount(self.transform.sources))[::-1][:missing].sum())

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        if groups is not None or not self.transform.by_feature:
            return None
        sources = self.transform.sources
        groups = None if len(sources) == self.n_features else tuple(sources.tolist())
        return _TransformedEvidence(self.inner.evidence_kernel(dtype, self._lost(missing), groups), self.transform)

    def reduction(self, dtype: np.dtype, relative: bool) -> Reduction | None:
        if not isinstance(self.transform, Projection):
            return None
        # The triangular factor keeps the projection's volume.
        basis, rest = namespace(self.transform).linalg.qr(self.transform.matrix)
        basis, family = cast(basis, dtype), Transformed(self.inner, Projection(rest))
        return Reduction(lambda x: product(x, basis), family, True, len(rest))

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        density_key, transform_key = jax.random.split(key)
        drawn = self.inner.sample(density_key, y)
        return cast(self.transform, drawn.dtype).inverse(transform_key, drawn.T).T

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Transformed":
        if not self.transform.by_feature:
            raise ValueError("a projection mixes its features, so it has no marginals: fit to those that you want")
        kept = concrete_indices(indices, self)
        variables = np.concatenate([np.flatnonzero(self.transform.sources == feature) for feature in kept])
        return Transformed(self.inner.marginal(variables), self.transform.restricted(kept))

    def support(self) -> Float[np.ndarray, "n d"]:
        return self.inner.support() if self.offers("support") else super().support()

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        return self.inner.parameter_tables(self.transform.variable_names(names))

    def _details(self) -> tuple[str, ...]:
        return (f"{type(self.density).__name__} of {type(self.transform).__name__}",)


class _TransformedKernel(Kernel):
    inner: Kernel
    transform: Transform
    relative: Static[bool]

    @property
    def width(self) -> int:
        return self.inner.width + 2 * self.transform.n_features

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        scores = self.inner(*_variables(self.transform, x, observed))
        if (possible := self.transform.possible(x.T)) is not None:
            scores = jnp.where((possible if observed is None else possible | ~observed.T).all(0), scores, -jnp.inf)
        if self.relative:
            return scores
        terms = self.transform.log_jacobian(x.T)
        return scores + (terms if observed is None else jnp.where(observed.T, terms, 0)).sum(0)

    def tails(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "#C T"] | None:
        own = self.transform.tails(x.T, None if observed is None else observed.T)
        return self.inner.tails(*_variables(self.transform, x, observed)) if own is None else own[None]


class _TransformedEvidence(EvidenceKernel):
    inner: EvidenceKernel
    transform: Transform

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Evidence:
        terms = self.transform.log_jacobian(x.T)
        if (possible := self.transform.possible(x.T)) is not None:
            terms = jnp.where(possible, terms, -jnp.inf)
        inner = self.inner(*_variables(self.transform, x, observed))
        return Evidence(*map(jnp.add, inner, Evidence.of_terms(terms[None], observed)))

    def contrast(self, x: Float[Array, "T d"], observed: Observed, signs: Float[Array, "C T"]) -> Float[Array, "d T"]:
        return self.inner.contrast(*_variables(self.transform, x, observed), signs)


def _variables(
    transform: Transform, x: Float[Array, "T d"], observed: Observed
) -> tuple[Float[Array, "T k"], Observed]:
    z = transform.forward(x.T).T
    if observed is None:
        return z, None
    seen = observed[:, transform.sources]
    return jnp.where(seen, z, 0), seen


register(Transformed)
