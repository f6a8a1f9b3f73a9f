"""Multinomial classes."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, divide, namespace, probabilities, read_only, require, traced_dtype
from jbayes.densities.counts import (
    CountFamily,
    CountFitter,
    CountKernel,
    Totals,
    is_not_negative,
    log_factorial,
    one_table,
    where_not_negative,
)
from jbayes.densities.discrete import check_support_size
from jbayes.densities.evidence import Evidence, EvidenceKernel, Groups, where_observed
from jbayes.densities.family import Simplex, class_table, sum_observed
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.registry import register
from jbayes.engine.cells import AnyRows, row_sums
from jbayes.pytree import Static, is_traced
from jbayes.support.labels import listing


class Multinomial(CountFamily):
    """Counts that share out a total n, such as the words of a text.

        p(x|j) = n! prod_i p[j, i]^x_i / x_i!

    The likelihood is conditional on n, the total of the row's observed counts. They may be fractional, as tf-idf is. A
    `marginal` is likewise the law of some counts given their own total, and has no `trials`.

    Args:
        p: (C, d); each row sums to 1.
        trials: the total of a row, for sampling and exact errors.

    Raises:
        ValueError: when a row of `p` is not probabilities, or `trials` is not a positive whole number.

    Examples:
        >>> import jbayes as jb
        >>> jb.Classifier(jb.Multinomial([[0.75, 0.25], [0.25, 0.75]])).posterior([3, 1]).round(3)
        array([0.9, 0.1])
    """

    name = "multinomial"
    p: Simplex
    trials: Static[int | None]

    def __init__(self, p: Any, trials: int | None = None) -> None:
        if trials is not None and not (isinstance(trials, int | np.integer) and trials > 0):
            raise ValueError(f"trials is {trials!r}, but must be a positive whole number")
        self.p = probabilities(class_table(p, "p"), "p")
        self.trials = None if trials is None else int(trials)

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        counts, share = jnp.where(observed, x, 0), sum_observed(self.p, observed)[:, None]
        terms = xlogy(counts, self.p / jnp.where(share > 0, share, 1)) - gammaln(counts + 1)
        return jnp.where(is_not_negative(counts).all(), gammaln(counts.sum() + 1) + terms.sum(1), -jnp.inf)

    def offers(self, capability: str) -> bool:
        return capability != "single_features" and super().offers(capability)

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        return _MultinomialKernel.of(one_table(self.p, "p"), relative, missing)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        return None if groups else _MultinomialEvidence(one_table(self.p, "p"))

    def _trials(self) -> int:
        if self.trials is None:
            raise ValueError("this needs the total of a row's counts: build the density as Multinomial(p, trials)")
        return self.trials

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        return jax.random.multinomial(key, self._trials(), jnp.asarray(self.p)[y], dtype=traced_dtype(self.p))

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Multinomial":
        p = namespace(self, indices).asarray(self.p)[:, indices]
        if not is_traced(p):
            require(p.sum(1) > 0, p.sum(1), "the share of these features in class", "keep one that it can produce")
        return Multinomial(p / p.sum(1, keepdims=True))

    def support(self) -> Float[np.ndarray, "n d"]:
        slots, d = self._trials() + self.n_features - 1, self.n_features
        check_support_size(math.comb(slots, d - 1))
        bars = np.array(list(itertools.combinations(range(slots), d - 1)), np.float64)
        return np.diff(bars, prepend=-1, append=slots) - 1


class _MultinomialKernel(CountKernel):
    def __call__(self, x: AnyRows, observed: Observed = None) -> Float[Array, "C T"]:
        scores = self.product(x)
        if observed is not None:
            share = self._observed_total(observed)
            scores -= row_sums(x, abs) * jnp.log(jnp.where(share > 0, share, 1))
        if not self.relative:
            scores += log_factorial(row_sums(x, abs)) - row_sums(x, log_factorial)
        return where_not_negative(scores, x)


class _MultinomialEvidence(EvidenceKernel):
    """Given their own total the other counts are multinomial, and a count's share of the whole is binomial."""

    p: AnyArray

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Evidence:
        p, counts = where_observed(jnp.asarray(self.p)[..., None], observed), abs(x.T)
        p = divide(p, p.sum(1, keepdims=True))
        total, others = counts.sum(0), counts.sum(0) - counts
        # A count of 0 must not give its probability a NaN gradient.
        own, left = (xlogy(n, jnp.where(n > 0, chance, 1)) for n, chance in ((counts, p), (others, 1 - p)))
        terms = Evidence.of_terms(jnp.where(is_not_negative(x.T), own - gammaln(counts + 1), -jnp.inf))
        orders, others_orders = gammaln(total + 1), gammaln(others + 1)
        given = terms.given + left + (orders - others_orders)
        return Evidence(given, terms.whole + orders, terms.rest - left + others_orders)


class MultinomialFitter(CountFitter):
    """Each class's counts plus `smoothing`, normalised."""

    name = "multinomial"
    support = is_not_negative, "a multinomial count must not be negative"

    def density(self, totals: Totals, classes: Any) -> tuple[Multinomial, np.ndarray]:
        centre, p = totals.centre(), totals.completed()
        if not self.smoothing and (empty := [label for label, own in zip(classes, p, strict=True) if not own.any()]):
            raise ValueError(f"class {listing(empty)} has no counts at all: give smoothing above 0")
        # A count that is always 0 gets one share in all classes, and so changes no posterior.
        absent = self._absent(centre)
        common = self.smoothing / (centre.sum() * totals.counts.sum() + self.smoothing * len(centre))
        p += self.smoothing * ~absent
        p *= (1 - common * absent.sum()) / p.sum(1, keepdims=True)
        np.copyto(p, common, where=absent)
        return Multinomial(read_only(p), trials=max(round(centre.sum()), 1)), absent


register(Multinomial, MultinomialFitter)
