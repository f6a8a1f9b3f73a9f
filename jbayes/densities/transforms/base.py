"""What a transform is."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Bool, Float

from jbayes.arrays import AnyArray, require
from jbayes.pytree import Pytree, is_traced
from jbayes.support.labels import Levels

Columns = Float[AnyArray, "d T"]


class Transform(Pytree):
    """A map z = t(x). Its methods take tiles with the rows on the last axis."""

    # The `kind` in model files.
    kind: ClassVar[str]
    # Whether each variable comes from one feature, so that a missing feature can be integrated out.
    by_feature: ClassVar[bool] = True

    @property
    def n_features(self) -> int:
        raise NotImplementedError

    @property
    def sources(self) -> np.ndarray:
        """For each variable, the feature that it comes from."""
        return np.arange(self.n_features)

    def feature_levels(self, inner: Levels) -> Levels:
        """The levels of the features, given those of the variables."""
        raise NotImplementedError

    def forward(self, x: Columns) -> Float[AnyArray, "k T"]:
        raise NotImplementedError

    def possible(self, x: Columns) -> Bool[Array, "d T"] | None:
        """Which cells hold a value that their feature can take, if the variables cannot tell."""
        return None

    def log_jacobian(self, x: Columns) -> Columns:
        """Each feature's term of log p(x) - log p(z)."""
        raise NotImplementedError

    def inverse(self, key: Array, z: Float[Array, "k T"]) -> Columns:
        """Features with these variables. Where several have them, one is drawn."""
        raise NotImplementedError

    def tails(self, x: Columns, observed: Bool[Array, "d T"] | None) -> Float[Array, " T"] | None:
        """The chance of a row farther out, if the variables cannot tell."""
        return None

    def restricted(self, kept: Sequence[int]) -> "Transform":
        """The transform of these features."""
        raise NotImplementedError

    def affine_inverse(self) -> tuple[Float[AnyArray, "d d"], Float[AnyArray, " d"]] | None:
        """A and b in x = z A + b, if there are such."""
        return None

    def variable_names(self, names: Sequence[Any]) -> list[Any]:
        return list(names)

    def description(self) -> dict[str, Any]:
        """What `as_transform` takes to build it again."""
        return {"kind": self.kind} | {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_features} feature{'s' * (self.n_features != 1)})"


def require_increasing(values: AnyArray, name: str) -> None:
    if not is_traced(values):
        require(np.diff(values, prepend=-np.inf) > 0, values, name, "each must be above the one before")
