"""Classes that are each a mixture of any densities."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, lift, parameter, probabilities, safe_log
from jbayes.densities.discrete import draw_categories
from jbayes.densities.evidence import EvidenceKernel, FromComponents, Groups
from jbayes.densities.family import Density, Family, ParameterTable
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.registry import register
from jbayes.densities.user import as_family
from jbayes.support.labels import Levels


class Mixture(Family):
    """Classes that are each a mixture of any densities.

        p(x|j) = sum_m weights[j][m] components(x | first_j + m)

    Here `first_j` is the number of components in the classes before j.

    Args:
        weights: for each class, the shares of its components. Classes may have different numbers of them.
        components: a density with a class for each component: those of the first class, then of the second, and so on.

    Raises:
        ValueError: when a class's weights are not probabilities, or there is not one weight for each component.

    Examples:
        >>> import jbayes as jb
        >>> sides = jb.Mixture([[0.5, 0.5], [1.0]], jb.StudentT([[-3.0], [3.0], [0.0]], [[1.0]], df=4))
        >>> sides
        Mixture(2 classes, 1 feature, 3 StudentT components)
        >>> jb.Classifier(sides).decide([[-3.0], [0.0], [3.0]]).tolist()
        [0, 1, 0]
    """

    name = "mixture"
    weights: Annotated[tuple[AnyArray, ...], "simplex"]
    inner: Family

    def __init__(self, weights: Iterable[Any], components: Density) -> None:
        weights, inner = [parameter(own, f"weights[{j}]") for j, own in enumerate(weights)], as_family(components)
        if any(own.ndim != 1 or not own.size for own in weights) or sum(map(len, weights)) != inner.n_classes:
            raise ValueError(
                f"weights have shapes {[own.shape for own in weights]}, but must be a list for each class, with one "
                f"number in all for each of the {inner.n_classes} components"
            )
        weights = [probabilities(own, f"weights[{j}]") for j, own in enumerate(weights)]
        self.weights, self.inner = tuple(weights), inner

    @property
    def components(self) -> Any:
        return self.inner.unwrapped

    @property
    def n_classes(self) -> int:
        return len(self.weights)

    @property
    def n_features(self) -> int:
        return self.inner.n_features

    @cached_property
    def levels(self) -> Levels:
        return self.inner.levels

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        members, weights = self._slots()
        terms = self.inner.log_prob(x) if observed is True else self.inner.log_prob(x, observed)
        return jax.nn.logsumexp(terms[members] + safe_log(weights), axis=1)

    def offers(self, capability: str) -> bool:
        return self.inner.offers(capability)

    def as_mixture(self) -> "Mixture":
        return self

    def _slots(self) -> tuple[Int[np.ndarray, "C M"], Float[AnyArray, "C M"]]:
        """Each class's components and their weights, filled up with its last one at weight 0."""
        xp, *weights = lift(*self.weights)
        sizes = np.array(list(map(len, weights)))
        members = (sizes.cumsum() - sizes)[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        return members.astype(np.int32), xp.stack([xp.pad(own, (0, sizes.max() - len(own))) for own in weights])

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        members, weights = self._slots()
        inner = self.inner.kernel(dtype, relative, missing)
        return _GatheredKernel(inner, members, safe_log(weights)[..., None])

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        members, weights = self._slots()
        return FromComponents(self.inner.evidence_kernel(dtype, missing, groups), members, safe_log(weights), groups)

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        (members, weights), (component_key, row_key) = self._slots(), jax.random.split(key)
        chosen = jnp.asarray(members)[y, draw_categories(component_key, weights, y)]
        return self.inner.sample(row_key, chosen)

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Mixture":
        return Mixture(self.weights, self.inner.marginal(indices))

    def support(self) -> Float[np.ndarray, "n d"]:
        return self.inner.support()

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        members, weights = self._slots()
        yield "Mixture: weights", ((f"component {m}", *own) for m, own in enumerate(weights.T))
        heaviest = members[np.arange(len(members)), weights.argmax(1)]
        for title, rows in self.inner.parameter_tables(names):
            yield f"Heaviest component, {title}", ((name, *(cells[k] for k in heaviest)) for name, *cells in rows)

    def _details(self) -> tuple[str, ...]:
        return (f"{self.inner.n_classes} {type(self.components).__name__} components",)


class _GatheredKernel(Kernel):
    inner: Kernel
    members: AnyArray
    log_weights: AnyArray

    @property
    def width(self) -> int:
        return self.inner.width

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        return jax.nn.logsumexp(jnp.take(self.inner(x, observed), self.members, 0, mode="clip") + self.log_weights, 1)

    def tails(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"] | None:
        tails = self.inner.tails(x, observed)
        if tails is None:
            return None
        return jnp.where(self.log_weights > -jnp.inf, jnp.take(tails, self.members, 0, mode="clip"), 0).max(1)


register(Mixture)
