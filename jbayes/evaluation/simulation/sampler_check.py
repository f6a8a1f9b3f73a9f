"""Tests that a density's `sample` agrees with its `log_prob`, which conditional Monte Carlo takes on trust.

If they agree, each drawn row's class is a draw from its posterior. So any f(action, class) has the same sum over the
rows as its posterior mean has, up to Bernstein's bound. The test is made on the simulation's own rows, and so is as
sharp as counting them would be.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, divide, namespace, safe_log
from jbayes.decision.classifier import Classifier
from jbayes.densities.adapter import Distribution
from jbayes.densities.family import Family, is_users
from jbayes.evaluation.simulation.regrets import Costs
from jbayes.evaluation.simulation.sources import DensitySources, Sources
from jbayes.pytree import Pytree

# The most chance that a right sampler fails.
_FALSE_ALARM = 1e-6
# As a share of a sum, what float32 may have rounded away.
_ROUNDING = 1e-5


class Agreement(NamedTuple):
    """Sums over the rows of 2 + C figures in [0, 1]: the error, the scaled regret, and whether it is of each class."""

    counted: Float[AnyArray, " 2+C"]
    expected: Float[AnyArray, " 2+C"]
    variance: Float[AnyArray, " 2+C"]

    def failures(self) -> AnyArray:
        level = float(np.log(2 * len(self.counted) / _FALSE_ALARM))
        bound = level / 3 + namespace(self).sqrt(level**2 / 9 + 2 * level * abs(self.variance))
        return ~(abs(self.counted - self.expected) <= bound + _ROUNDING * self.expected)

    def require(self, n: int, truth: Classifier) -> None:
        if not (failed := self.failures()).any():
            return
        at = failed.argmax()
        names = "error rate", "scaled risk", *(f"share of the class {name!r}" for name in truth.classes)
        implied = "no class can yield some rows" if np.isnan(own := self.expected[at] / n) else f"it is {own:.4g}"
        raise ValueError(
            f"sample() and log_prob() of {type(truth.density).__name__} describe different densities: the {names[at]} "
            f"is {self.counted[at] / n:.4g} in the drawn rows, and by log_prob {implied}. Correct one of them, or "
            'pass method="count" to take the rows as they are'
        )


class Checked(Pytree):
    """A conditional experiment, whose sums are followed by their `Agreement`."""

    inner: Any
    costs: Costs

    @property
    def sources(self) -> Sources:
        return self.inner.sources

    @property
    def width(self) -> int:
        return self.inner.width

    def no_sums(self) -> tuple[Any, ...]:
        shares = self.sources.shares
        return *self.inner.no_sums(), Agreement(*jnp.zeros((3, 2 + len(shares)), shares.dtype))

    def add(self, sums: tuple[Any, ...], x: Array, source: Array, live: Array) -> tuple[Any, ...]:
        # XLA scores the rows once for both.
        (posterior, actions, valid), kernel = self.inner.rule(x), self.inner.true_kernel
        scores = posterior.scores if kernel is None else kernel(x)
        scores, costs, priors = lax.stop_gradient((scores, self.costs, self.sources.shares))
        kept, classes = live.ravel() & valid, jnp.arange(len(priors), dtype=np.int32)[:, None]
        labels = jnp.broadcast_to(source[..., None], live.shape).ravel()
        joint = jnp.where(kept, scores, 0) + safe_log(priors)[:, None]
        odds = jnp.exp(joint - joint.max(0))
        # XLA would otherwise take the exponentials again for each of their uses.
        chances = lax.optimization_barrier(odds * (kept / odds.sum(0)))

        def sums_of(figure: Callable[[Array], Array]) -> Array:
            values = figure(classes).astype(x.dtype)
            means, squares = ((own * chances).sum(0) for own in (values, values**2))
            return jnp.stack([jnp.where(kept, figure(labels), 0), means, squares - means**2]).sum(1)

        errors, span = sums_of(lambda j: costs.errors(actions, j)), costs.greatest_regret(priors > 0)
        regrets = errors if costs.plain else sums_of(lambda j: divide(costs.regrets(actions, j), span))
        drawn = jnp.zeros_like(priors).at[source].add(kept.reshape(live.shape).sum(-1, dtype=x.dtype))
        shares = jnp.stack([drawn, chances.sum(1), (chances * (1 - chances)).sum(1)])
        added = Agreement(*jnp.column_stack([errors, regrets, shares]))
        return *self.inner.add(sums[:2], x, source, live), jax.tree.map(jnp.add, sums[2], added)


def checked_if_foreign(experiment: Any, model: Classifier, dtype: np.dtype) -> Any:
    """The experiment, with the check if any part of its sampler is not jbayes's own."""

    def is_foreign(node: Any) -> bool:
        return isinstance(node, Family) and (is_users(type(node)) or isinstance(node, Distribution))

    sources = experiment.sources
    if isinstance(sources, DensitySources) and any(map(is_foreign, jax.tree.leaves(sources.truth.family, is_foreign))):
        return Checked(experiment, Costs(model, dtype, full_support=False))
    return experiment
