"""Poisson classes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, module_of, namespace, read_only, require, traced_dtype
from jbayes.densities.counts import (
    CountFamily,
    CountFitter,
    CountKernel,
    Totals,
    log_factorial,
    one_table,
    where_possible,
)
from jbayes.densities.discrete import check_support_size, grid
from jbayes.densities.family import Positive, class_table, sum_observed
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.registry import register
from jbayes.engine.cells import AnyRows, row_sums
from jbayes.pytree import is_traced


class Poisson(CountFamily):
    """Independent counts.

        p(x|j) = prod_i rates[j, i]^x_i exp(-rates[j, i]) / x_i!

    A value that is not a whole number of 0 or more makes its row invalid.

    Args:
        rates: (C, d), the mean counts.

    Raises:
        ValueError: when `rates` is not a table of finite numbers of 0 or more.

    Examples:
        >>> import jbayes as jb
        >>> jb.Classifier(jb.Poisson([[1.0], [3.0]])).decide([[0], [1], [2]]).tolist()
        [0, 0, 1]
    """

    name = "poisson"
    rates: Positive

    def __init__(self, rates: Any) -> None:
        rates = class_table(rates, "rates")
        if not is_traced(rates):
            require(rates >= 0, rates, "rates", "a rate must not be negative")
        self.rates = rates

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        return sum_observed(self.log_terms(x), observed)

    def log_terms(self, x: Float[Array, " d"]) -> Float[Array, "C d"]:
        terms = xlogy(x, self.rates) - self.rates - gammaln(x + 1)
        return jnp.where(_is_possible(x), terms, -jnp.inf)

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        return _PoissonKernel.of(one_table(self.rates, "rates"), relative, missing)

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        return jax.random.poisson(key, jnp.asarray(self.rates)[y]).astype(traced_dtype(self.rates))

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Poisson":
        return Poisson(namespace(self, indices).asarray(self.rates)[:, indices])

    def support(self) -> Float[np.ndarray, "n d"]:
        # All counts but a tail of less than 1e-30 in each feature and class.
        if self.traced:
            raise ValueError("how many Poisson counts must be summed depends on the rates: call this outside jit")
        tops = np.max(self.rates, axis=0)
        check_support_size(tops.max())
        candidates = [np.arange(top + 13 * top**0.5 + 40) for top in tops]
        pairs = zip(candidates, tops, strict=True)
        return grid([counts[: 1 + (scipy.special.pdtrc(counts, top) > 1e-30).sum(), None] for counts, top in pairs])


class _PoissonKernel(CountKernel):
    def __call__(self, x: AnyRows, observed: Observed = None) -> Float[Array, "C T"]:
        scores = self.product(x) - self._observed_total(observed)
        if not self.relative:
            scores -= row_sums(x, log_factorial)
        return where_possible(scores, x, lambda cells: cells - module_of(cells).floor(abs(cells)))


def _is_possible(x: AnyArray) -> AnyArray:
    return x == namespace(x).floor(abs(x))


class PoissonFitter(CountFitter):
    """rate = (sum + smoothing) / rows."""

    name = "poisson"
    support = _is_possible, "a Poisson feature must be a whole number of 0 or more"

    def density(self, totals: Totals, classes: Any) -> tuple[Poisson, np.ndarray]:
        rates, constant = self._smoothed_means(totals, 0)
        return Poisson(read_only(rates)), constant


register(Poisson, PoissonFitter)
