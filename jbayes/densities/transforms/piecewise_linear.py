"""An increasing map of each feature."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, module_of, namespace, parameter
from jbayes.densities.transforms.base import Columns, Transform, require_increasing
from jbayes.support.labels import Levels


def _interpolate(x: Columns, knots: Float[AnyArray, "d K"], values: Float[AnyArray, "d K"]) -> Columns:
    xp = module_of(x)
    slopes, last = xp.diff(values) / xp.diff(knots), knots.shape[1] - 2
    total = values[:, 1, None] + slopes[:, 0, None] * xp.minimum(x - knots[:, 1, None], 0)
    for k in range(1, last):
        total += slopes[:, k, None] * (xp.clip(x, knots[:, k, None], knots[:, k + 1, None]) - knots[:, k, None])
    total += slopes[:, last, None] * xp.maximum(x - knots[:, max(last, 1), None], 0)
    return xp.where((knots == values).all(1, keepdims=True), x, total)


class PiecewiseLinear(Transform):
    """An increasing map of each feature, for `Transformed`.

        t(x) = values[k] + (x - knots[k]) (values[k + 1] - values[k]) / (knots[k + 1] - knots[k])

    Here k is the segment that holds x, and the outer segments go on without end. A feature whose values equal its knots
    passes unchanged, as a category must.

    Args:
        knots: (d, K), with K of 2 or more; each row increases.
        values: (d, K), what the knots map to; each row increases.

    Raises:
        ValueError: when the shapes differ, or a row does not increase.

    Examples:
        >>> import jbayes as jb
        >>> bend = jb.PiecewiseLinear(knots=[[0, 10, 110]], values=[[0, 5, 10]])
        >>> bent = jb.Transformed(jb.Gaussian([[4.0], [7.0]], [[1.0]]), bend)
        >>> jb.Classifier(bent).decide([[19.0], [21.0]]).tolist()
        [0, 1]
    """

    kind = "piecewise_linear"
    knots: AnyArray
    values: AnyArray

    def __init__(self, knots: Any, values: Any) -> None:
        knots, values = parameter(knots, "knots"), parameter(values, "values")
        if knots.shape != values.shape or knots.ndim != 2 or knots.shape[1] < 2 or not knots.size:
            raise ValueError(
                f"knots and values have shapes {knots.shape} and {values.shape}, but both must be (features, points), "
                "with 2 points or more"
            )
        require_increasing(knots, "knots")
        require_increasing(values, "values")
        self.knots, self.values = knots, values

    @property
    def n_features(self) -> int:
        return self.knots.shape[-2]

    def feature_levels(self, inner: Levels) -> Levels:
        for i, levels in enumerate(() if self.traced else inner):
            if levels and not np.array_equal(self.knots[i], self.values[i]):
                raise ValueError(f"feature {i} is a category, so its values must equal its knots")
        return inner

    def forward(self, x: Columns) -> Columns:
        return _interpolate(x, self.knots, self.values)

    def log_jacobian(self, x: Columns) -> Columns:
        log_slopes = jnp.log(jnp.diff(self.values) / jnp.diff(self.knots))
        found = jnp.broadcast_to(log_slopes[:, :1], x.shape)
        for k in range(1, log_slopes.shape[1]):
            found = jnp.where(x >= self.knots[:, k, None], log_slopes[:, k, None], found)
        return found

    def inverse(self, key: Array, z: Columns) -> Columns:
        return _interpolate(z, self.values, self.knots)

    def restricted(self, kept: Sequence[int]) -> "PiecewiseLinear":
        return PiecewiseLinear(self.knots[np.array(kept)], self.values[np.array(kept)])

    def affine_inverse(self) -> tuple[AnyArray, AnyArray] | None:
        if self.knots.shape[1] > 2:
            return None
        slopes = (self.knots[:, 1] - self.knots[:, 0]) / (self.values[:, 1] - self.values[:, 0])
        return namespace(self).diag(slopes), self.knots[:, 0] - slopes * self.values[:, 0]

    def variable_names(self, names: Sequence[Any]) -> list[Any]:
        same = (self.knots == self.values).all(1)
        return [name if own else f"score of {name}" for name, own in zip(names, same, strict=True)]
