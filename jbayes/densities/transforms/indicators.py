"""Categories as 0/1 variables."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jbayes.arrays import AnyArray
from jbayes.densities.transforms.base import Columns, Transform
from jbayes.pytree import Static
from jbayes.support.labels import Levels, as_labels, level_values


class Indicators(Transform):
    """Each category to a 0/1 variable for every level but its first, as in R's model matrices; for `Transformed`.

        t(x) = (x == levels[1], x == levels[2], ...)

    A normal density of indicators classifies well, but its likelihoods are not probabilities of the levels.

    Args:
        levels: for each feature, its levels; or None or an empty list for a number, which passes unchanged.

    Raises:
        ValueError: when a feature's levels repeat.

    Examples:
        >>> import jbayes as jb
        >>> normal = jb.DiagonalGaussian([[1, 0], [0, 1]], [[1, 1], [1, 1]])
        >>> model = jb.Classifier(jb.Transformed(normal, jb.Indicators([["a", "b", "c"]])), features=["job"])
        >>> jb.score(model, {"job": ["b", "c"]}).label.tolist()
        [0, 1]
    """

    kind = "indicators"
    levels: Static[tuple[tuple[Any, ...], ...]]

    def __init__(self, levels: Iterable[Iterable[Any] | None]) -> None:
        self.levels = tuple(as_labels(() if own is None else own, f"levels[{i}]") for i, own in enumerate(levels))

    @property
    def n_features(self) -> int:
        return len(self.levels)

    @property
    def sources(self) -> np.ndarray:
        return np.repeat(np.arange(self.n_features), [max(len(own) - 1, 1) for own in self.levels])

    def feature_levels(self, inner: Levels) -> Levels:
        return tuple(own or None for own in self.levels)

    def forward(self, x: Columns) -> Float[AnyArray, "k T"]:
        # A category of one level has a variable that is always 0.
        marks = [[np.nan] if not own else level_values(own)[1:] if own[1:] else [np.inf] for own in self.levels]
        values, cells = np.concatenate(marks)[:, None], x[self.sources]
        return jnp.where(np.isnan(values), cells, (cells == values).astype(x.dtype))

    def log_jacobian(self, x: Columns) -> Columns:
        return jnp.zeros_like(x)

    def possible(self, x: Columns) -> Bool[Array, "d T"] | None:
        width = max(*map(len, self.levels), 1)
        values = np.array([np.resize(level_values(own or [0]), width) for own in self.levels])
        return (x[:, None] == values[..., None]).any(1) | np.array([[not own] for own in self.levels])

    def inverse(self, key: Array, z: Float[Array, "k T"]) -> Columns:
        # The level whose indicator is largest.
        ends, features = np.bincount(self.sources).cumsum(), []
        for own, (start, stop) in zip(self.levels, itertools.pairwise([0, *ends]), strict=True):
            if not own:
                features.append(z[start])
                continue
            marks = jnp.concatenate([1 - z[start:stop].sum(0, keepdims=True), z[start:stop]])[: len(own)]
            features.append(jnp.asarray(level_values(own), z.dtype)[marks.argmax(0)])
        return jnp.stack(features)

    def restricted(self, kept: Sequence[int]) -> "Indicators":
        return Indicators([self.levels[i] for i in kept])

    def variable_names(self, names: Sequence[Any]) -> list[Any]:
        pairs = zip(names, self.levels, strict=True)
        return [each for name, own in pairs for each in [f"{name} = {level}" for level in own[1:]] or [name]]
