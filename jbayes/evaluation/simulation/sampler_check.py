"""Tests that a density's `sample` agrees with its `log_prob`, which conditional Monte Carlo takes on trust.

If they agree, each drawn row's class is a draw from its posterior. So any f(action, class) has the same sum over the
rows as its posterior mean has, up to Bernstein's bound. The test is made on the simulation's own rows, and so is as
sharp as counting them would be.
"""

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
        chances = jnp.where(kept, jax.nn.softmax(scores + safe_log(priors)[:, None], 0), 0)
        drawn = kept & (classes == jnp.broadcast_to(source[..., None], live.shape).ravel())
        regrets = divide(costs.regrets(actions, classes), costs.greatest_regret(priors > 0))
        values = jnp.stack([costs.errors(actions, classes), regrets]).astype(x.dtype)
        means = jnp.concatenate([(values * chances).sum(1), chances])
        squares = jnp.concatenate([(values**2 * chances).sum(1), chances])
        rows = Agreement(jnp.concatenate([(values * drawn).sum(1), drawn]), means, squares - means**2)
        return *self.inner.add(sums[:2], x, source, live), jax.tree.map(
            lambda old, new: old + new.sum(1), sums[2], rows
        )


def checked_if_foreign(experiment: Any, model: Classifier, dtype: np.dtype) -> Any:
    """The experiment, with the check if any part of its sampler is not jbayes's own."""

    def is_foreign(node: Any) -> bool:
        return isinstance(node, Family) and (is_users(type(node)) or isinstance(node, Distribution))

    sources = experiment.sources
    if isinstance(sources, DensitySources) and any(map(is_foreign, jax.tree.leaves(sources.truth.family, is_foreign))):
        return Checked(experiment, Costs(model, dtype, full_support=False))
    return experiment
