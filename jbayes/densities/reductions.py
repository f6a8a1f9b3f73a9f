"""How a density scores sparse rows: it reduces each to a few dense statistics, whose own density stands in for it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, module_of
from jbayes.densities.family import Family
from jbayes.densities.kernel import CheckedKernel, Kernel, Observed
from jbayes.engine.cells import Cells, column_chooser
from jbayes.pytree import Static


class Reduction(NamedTuple):
    """`family` gives the `statistics` of finite rows, (T, k), the log-likelihoods that the rows themselves have.

    Attributes:
        additive: whether a positive cell may be stored in several parts.
        width: about how many numbers are made for one row.
    """

    statistics: Callable[[Cells], AnyArray]
    family: Family
    additive: bool
    width: int

    def of_columns(self, kept: np.ndarray, n_features: int) -> "Reduction":
        """For rows of more features, among which these are its own."""
        choose = column_chooser(kept, n_features)
        return self._replace(statistics=lambda x: self.statistics(choose(x)))


class LogLikelihoods(Family):
    """A density whose features are the log-likelihoods themselves, as `finite_scores` gives them."""

    count: Static[int]
    n_classes = n_features = property(lambda self: self.count)

    def log_prob(self, x: Float[Array, " C"]) -> Float[Array, " C"]:  # type: ignore[override]
        return _Given(self.count)(x)

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        return _Given(self.count)


class _Given(CheckedKernel):
    count: Static[int]

    @property
    def width(self) -> int:
        return self.count

    def __call__(self, x: Float[Array, "T C"], observed: Observed = None) -> Float[Array, "C T"]:
        return jnp.where(x <= np.finfo(x.dtype).min, -jnp.inf, x).T

    def rounding(self, x: Float[Array, "T C"], scores: Float[Array, "C T"]) -> Float[Array, "C T"]:
        return abs(scores)


def finite_scores(scores: AnyArray) -> AnyArray:
    """With the least number in place of -inf, since an infinite feature would make its row invalid."""
    return module_of(scores).maximum(scores, np.finfo(scores.dtype).min)


def to_scores(scores: Callable[[Any], AnyArray], n_classes: int, additive: bool) -> Reduction:
    """From a function that gives the (C, T) log-likelihoods of sparse rows."""
    return Reduction(lambda x: finite_scores(scores(x).T), LogLikelihoods(n_classes), additive, n_classes)


def side_by_side(parts: Sequence[Reduction], join: Callable[[list[Family]], Family]) -> Reduction:
    """The statistics of all parts, with the density that `join` makes of theirs."""

    def statistics(x: Cells) -> AnyArray:
        return module_of(x.values).concatenate([part.statistics(x) for part in parts], 1)

    family = join([part.family for part in parts])
    return Reduction(statistics, family, all(part.additive for part in parts), sum(part.width for part in parts))
