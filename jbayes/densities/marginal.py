"""Some features of a density whose marginals have no form of their own."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray
from jbayes.densities.discrete import level_grid
from jbayes.densities.evidence import Evidence, EvidenceKernel, Groups
from jbayes.densities.family import Density, Family, concrete_indices
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.registry import register
from jbayes.densities.user import as_family
from jbayes.pytree import Static
from jbayes.support.labels import Levels, feature_indices


class Marginal(Family):
    """Some features of a density, with the others integrated out whenever a row is scored.

        p(x[indices] | j) = the sum or integral of density(x|j) over the other features

    `Classifier.subset` gives it for a density whose marginals have no form of their own, such as a tree.

    Args:
        density: one whose `log_prob` takes an `observed` mask.
        indices: the features to keep, in their new order.

    Raises:
        ValueError: when the density takes no mask, or `indices` is empty, repeats a feature or is out of range.

    Examples:
        >>> import jbayes as jb
        >>> second = jb.Marginal(jb.Bernoulli([[0.5, 0.9], [0.1, 0.3]]), [1])
        >>> jb.Classifier(second).posterior([1]).round(3)
        array([0.75, 0.25])
    """

    name = "marginal"
    density: Family
    indices: Static[tuple[int, ...]]

    def __init__(self, density: Density, indices: Iterable[int]) -> None:
        if not (density := as_family(density)).offers("observed"):
            raise ValueError(
                f"{type(density.unwrapped).__name__} takes no `observed` mask, so no feature can be left out"
            )
        kept = tuple(feature_indices(indices, None, density.n_features))
        if not kept or len(set(kept)) < len(kept):
            raise ValueError(f"indices are {list(kept)}, but must name one feature or more, each once")
        self.density, self.indices = density, kept

    @property
    def n_classes(self) -> int:
        return self.density.n_classes

    @property
    def n_features(self) -> int:
        return len(self.indices)

    @cached_property
    def levels(self) -> Levels:
        return tuple(self.density.levels[index] for index in self.indices)

    @property
    def _places(self) -> tuple[int, ...]:
        """Where each of the density's features is in a row, or -1."""
        places = {feature: place for place, feature in enumerate(self.indices)}
        return tuple(places.get(feature, -1) for feature in range(self.density.n_features))

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        return self.density.log_prob(*_widened(x, observed, self._places))

    def offers(self, capability: str) -> bool:
        if capability == "support" and not self.density.offers("single_features"):
            return False
        return capability == "marginal" or self.density.offers(capability)

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        return _MarginalKernel(self.density.kernel(dtype, relative, self.density.n_features), self._places)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        if groups is not None:
            return None
        return _MarginalEvidence(
            self.density.evidence_kernel(dtype, self.density.n_features), self._places, self.indices
        )

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        return self.density.sample(key, y)[:, np.array(self.indices)]

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Marginal":
        return Marginal(self.density, [self.indices[index] for index in concrete_indices(indices, self)])

    def support(self) -> Float[np.ndarray, "n d"]:
        if not self.offers("support"):
            raise self._lacks("support")
        return (
            level_grid(self.levels) if all(self.levels) else np.unique(self.density.support()[:, self.indices], axis=0)
        )

    def _details(self) -> tuple[str, ...]:
        return (f"of a {type(self.density).__name__}",)


def _widened(x: Float[Array, "... k"], observed: Any, places: tuple[int, ...]) -> tuple[Array, Array]:
    at = np.array(places)
    seen = jnp.broadcast_to(True if observed is None else observed, x.shape)[..., at] & (at >= 0)
    return jnp.where(seen, x[..., at], 0), seen


class _MarginalKernel(Kernel):
    whole: Kernel
    places: Static[tuple[int, ...]]

    @property
    def width(self) -> int:
        return self.whole.width

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        return self.whole(*_widened(x, observed, self.places))

    def tails(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"] | None:
        return self.whole.tails(*_widened(x, observed, self.places))


class _MarginalEvidence(EvidenceKernel):
    whole: EvidenceKernel
    places: Static[tuple[int, ...]]
    indices: Static[tuple[int, ...]]

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Evidence:
        (given, whole, rest), kept = self.whole(*_widened(x, observed, self.places)), np.array(self.indices)
        return Evidence(given[:, kept], whole, rest[:, kept])


register(Marginal)
