"""A product of densities over groups of columns, for tables of mixed kinds."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, namespace, traced_dtype
from jbayes.densities.diagonal import DiagonalGaussian
from jbayes.densities.discrete import grid
from jbayes.densities.evidence import Evidence, EvidenceKernel, Groups
from jbayes.densities.family import Density, Family, ParameterTable, concrete_indices
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.normal.tails import chi_square_tail
from jbayes.densities.reductions import Reduction, side_by_side
from jbayes.densities.registry import register
from jbayes.densities.user import as_family
from jbayes.pytree import Static
from jbayes.support.labels import Levels


class Independent(Family):
    """A product of densities over groups of features, for tables of mixed kinds.

        p(x|j) = prod_k parts[k](x[columns[k]] | j)

    If all parts are Gaussian it counts as Gaussian, for exact errors and the feature search.

    Args:
        parts: densities of the same classes.
        columns: for each part, the indices of its features; by default consecutive ones.

    Raises:
        ValueError: when the parts differ in their number of classes, or `columns` does not give each feature to one
            part.

    Examples:
        >>> import jbayes as jb
        >>> both = jb.Independent([jb.Gaussian([[4.0], [7.0]], [[1.0]]), jb.Bernoulli([[0.1], [0.4]])])
        >>> jb.Classifier(both).posterior([5.5, 1]).round(3)
        array([0.2, 0.8])
    """

    name = "independent"
    families: tuple[Family, ...]
    columns: Static[tuple[tuple[int, ...], ...]]

    def __init__(self, parts: Iterable[Density], columns: Iterable[Iterable[int]] | None = None) -> None:
        families = tuple(map(as_family, parts))
        if len({part.n_classes for part in families}) != 1:
            raise ValueError(f"the parts have {[part.n_classes for part in families]} classes, but must have the same")
        sizes = [part.n_features for part in families]
        if columns is None:
            columns = itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)]))
        groups = [np.ravel(list(group) if isinstance(group, Iterable) else group).tolist() for group in columns]
        listed = list(itertools.chain(*groups))
        if list(map(len, groups)) != sizes or set(listed) != set(range(sum(sizes))):
            raise ValueError(f"columns are {groups}, but must share out 0 to {sum(sizes) - 1} in groups of {sizes}")
        self.families, self.columns = families, tuple(tuple(map(int, group)) for group in groups)

    @property
    def parts(self) -> tuple[Any, ...]:
        return tuple(part.unwrapped for part in self.families)

    @property
    def n_classes(self) -> int:
        return self.families[0].n_classes

    @property
    def n_features(self) -> int:
        return sum(map(len, self.columns))

    @cached_property
    def levels(self) -> Levels:
        by_part = list(itertools.chain(*(part.levels for part in self.families)))
        return tuple(by_part[index] for index in self._feature_order())

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        def of_part(part: Family, own: np.ndarray) -> Array:
            return part.log_prob(x[own]) if observed is True else part.log_prob(x[own], observed[own])

        return functools.reduce(jnp.add, map(of_part, self.families, map(np.array, self.columns)))

    def log_prob_on_host(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "C n"] | None:
        found = [part.log_prob_on_host(x[:, own]) for part, own in zip(self.families, self.columns, strict=True)]
        known = [own for own in found if own is not None]
        return np.sum(known, 0) if len(known) == len(found) else None

    def offers(self, capability: str) -> bool:
        return all(part.offers(capability) for part in self.families)

    def as_gaussian(self) -> Any:
        return self.derived("gaussian", self._joined_gaussians)

    def _joined_gaussians(self) -> Any:
        parts, order, xp = [part.as_gaussian() for part in self.families], self._feature_order(), namespace(self)
        if None in parts:
            return None
        means = xp.concatenate([part.means for part in parts], 1)[:, order]
        if all(isinstance(part, DiagonalGaussian) for part in parts):
            return DiagonalGaussian(means, xp.concatenate([part.variances for part in parts], 1)[:, order])
        blocks, rows, start = [part.to_gaussian().cov for part in parts], [], 0
        batch = max(block.shape[:-2] for block in blocks)
        for block in blocks:
            widths = (start, len(order) - (start := start + block.shape[-1]))
            rows.append(
                xp.pad(xp.broadcast_to(block, batch + block.shape[-2:]), [(0, 0)] * (len(batch) + 1) + [widths])
            )
        return Gaussian(means, xp.concatenate(rows, -2)[..., order[:, None], order])

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        for part, group in zip(self.families, self.columns, strict=True):
            yield from part.parameter_tables([names[at] for at in group])

    def _feature_order(self) -> np.ndarray:
        """Where each feature is among the parts' features laid end to end."""
        return np.argsort(np.concatenate(self.columns))

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        kernels = (part.kernel(dtype, relative, min(missing, part.n_features)) for part in self.families)
        return _ProductKernel(tuple(kernels), self.columns)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        if groups is not None:
            return None
        kernels = (part.evidence_kernel(dtype, min(missing, part.n_features)) for part in self.families)
        return _ProductEvidence(tuple(kernels), self.columns)

    def reduction(self, dtype: np.dtype, relative: bool) -> Reduction | None:
        parts = [part.reduction(dtype, relative) for part in self.families]
        if None in parts:
            return None
        pairs = zip(parts, map(np.array, self.columns), strict=True)
        return side_by_side([part.of_columns(own, self.n_features) for part, own in pairs], Independent)

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        keys = jax.random.split(key, len(self.parts))
        drawn = [part.sample(own, y) for part, own in zip(self.families, keys, strict=True)]
        return jnp.concatenate(drawn, axis=1, dtype=traced_dtype(*drawn))[:, self._feature_order()]

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Independent":
        kept, parts, columns = {feature: at for at, feature in enumerate(concrete_indices(indices, self))}, [], []
        for part, group in zip(self.families, self.columns, strict=True):
            if own := [position for position, feature in enumerate(group) if feature in kept]:
                whole = len(own) == len(group)
                parts.append(part if whole else part.marginal(np.array(own)))
                columns.append([kept[group[position]] for position in own])
        return Independent(parts, columns)

    def support(self) -> Float[np.ndarray, "n d"]:
        return grid([part.support() for part in self.families])[:, self._feature_order()]

    def _details(self) -> tuple[str, ...]:
        return tuple(f"{part.n_features} {type(part).__name__}" for part in self.parts)


class _ProductKernel(Kernel):
    kernels: tuple[Kernel, ...]
    columns: Static[tuple[tuple[int, ...], ...]]

    @property
    def width(self) -> int:
        return sum(kernel.width for kernel in self.kernels)

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        return functools.reduce(jnp.add, (kernel(cells, seen) for kernel, cells, seen in _split(self, x, observed)))

    def tails(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"] | None:
        """Fisher's combination of the tails of those parts that have one."""
        surprise, count = [], jnp.zeros((), x.dtype)
        for kernel, cells, seen in _split(self, x, observed):
            if (tails := kernel.tails(cells, seen)) is not None:
                surprise.append(-jnp.log(jnp.maximum(tails, np.finfo(x.dtype).tiny)))
                count += 1 if seen is None else seen.any(1)
        return chi_square_tail(2 * jnp.stack(surprise).sum(0), 2 * count, 2 * len(surprise)) if surprise else None


class _ProductEvidence(EvidenceKernel):
    kernels: tuple[EvidenceKernel, ...]
    columns: Static[tuple[tuple[int, ...], ...]]

    def _joined(self, parts: Iterable[Array]) -> Array:
        joined, order = jnp.concatenate(list(parts), -2), np.argsort(np.concatenate(self.columns))
        return joined if (np.diff(order) > 0).all() else joined[..., order, :]

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Evidence:
        parts = [kernel(cells, seen) for kernel, cells, seen in _split(self, x, observed)]
        _, whole, others = Evidence.of_terms(jnp.stack([part.whole for part in parts], 1))
        rest = (part.rest + others[:, at, None] for at, part in enumerate(parts))
        return Evidence(self._joined(part.given for part in parts), whole, self._joined(rest))

    def contrast(self, x: Float[Array, "T d"], observed: Observed, signs: Float[Array, "C T"]) -> Float[Array, "d T"]:
        return self._joined(kernel.contrast(cells, seen, signs) for kernel, cells, seen in _split(self, x, observed))


def _split(
    product: _ProductKernel | _ProductEvidence, x: Array, observed: Observed
) -> Iterator[tuple[Any, Array, Observed]]:
    for kernel, group in zip(product.kernels, product.columns, strict=True):
        consecutive = group == tuple(range(group[0], group[-1] + 1))
        own = slice(group[0], group[-1] + 1) if consecutive else np.array(group)
        yield kernel, x[:, own], None if observed is None else observed[:, own]


register(Independent)
