"""Complement naive Bayes, for texts in classes of very different sizes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, namespace, read_only
from jbayes.data.summary import Summary
from jbayes.densities.counts import (
    CountFamily,
    CountFitter,
    Totals,
    by_feature_rows,
    is_not_negative,
    one_table,
    where_not_negative,
)
from jbayes.densities.family import sum_observed
from jbayes.densities.fitter import Fitted
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.registry import register
from jbayes.engine.cells import AnyRows, product
from jbayes.support.labels import listing


class Complement(CountFamily):
    """Complement naive Bayes: counts that are scored by weights.

        log p(x|j) = sum_i x_i weights[j, i] + a term that the classes share

    The scores are not those of a distribution, so there is no sampler, and the posteriors need calibrating.

    Args:
        weights: (C, d). A fit gives minus the logarithm of each feature's share of the counts in all other classes.

    Raises:
        ValueError: when `weights` is not a table of finite numbers.

    Examples:
        >>> import jbayes as jb
        >>> jb.fit([[3, 1], [1, 1]], ["a", "b"], "complement").posterior([0, 1]).round(3)
        array([0.4, 0.6])
    """

    name = "complement"
    weights: AnyArray

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        return sum_observed(self.log_terms(x), observed)

    def log_terms(self, x: Float[Array, " d"]) -> Float[Array, "C d"]:
        return jnp.where(is_not_negative(x), x * self.weights, -jnp.inf)

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        return _ComplementKernel(by_feature_rows(one_table(self.weights, "weights")))

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Complement":
        return Complement(namespace(self, indices).asarray(self.weights)[:, indices])


class _ComplementKernel(Kernel):
    weights: Float[AnyArray, "d C"]

    @property
    def width(self) -> int:
        return 2 * sum(self.weights.shape)

    def __call__(self, x: AnyRows, observed: Observed = None) -> Float[Array, "C T"]:
        return where_not_negative(product(x, self.weights).T, x)


class ComplementFitter(CountFitter):
    """The counts of all other classes plus `smoothing`, normalised. The priors are equal unless they are given."""

    name = "complement"
    support = is_not_negative, "a count must not be negative"

    def density(self, totals: Totals, classes: Any) -> tuple[Complement, np.ndarray]:
        absent, others = self._absent(totals.centre()), totals.completed()
        np.subtract(others.sum(0), others, out=others)
        others += self.smoothing
        np.copyto(others, 1, where=absent)
        if lacking := [label for label, own in zip(classes, others, strict=True) if not own.min() > 0]:
            raise ValueError(f"a feature has no counts outside class {listing(lacking)}: give smoothing above 0")
        np.divide(others.sum(1, keepdims=True, where=~absent), others, out=others)
        np.copyto(others, 1, where=absent)
        return Complement(read_only(np.log(others, out=others))), absent

    def fit(self, summary: Summary) -> Fitted:
        # The scores differ so little that the class frequencies would swamp them.
        return super().fit(summary)._replace(equal_priors=True)


register(Complement, ComplementFitter)
