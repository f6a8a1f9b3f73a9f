"""Conditional Monte Carlo for many classes: error and risk average the posteriors, and the confusion is counted."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, cast, divide, safe_log
from jbayes.decision.classifier import Classifier
from jbayes.decision.inference import factors_of
from jbayes.densities.kernel import Kernel
from jbayes.evaluation.problem import are_gaussian, at_real_costs, priors_of
from jbayes.evaluation.report import INFINITE, Estimate, bounded_interval
from jbayes.evaluation.simulation import tallies
from jbayes.evaluation.simulation.counting import Deciding, counted_rates, logarithms
from jbayes.evaluation.simulation.regrets import Costs
from jbayes.evaluation.simulation.sources import Sources, class_sources
from jbayes.pytree import Pytree, Static, is_traced


class Averages(NamedTuple):
    """The counted rows; the sums of their conditional error and regret, and of the squares; and infinite risks."""

    tally: Any
    first: Float[AnyArray, " 2"]
    second: Float[AnyArray, " 2"]
    forbidden: Float[AnyArray, ""]


class ConditionalEstimator(NamedTuple):
    priors: AnyArray
    costs: Costs
    # The greatest regret, as a share of which the rows' regrets are summed.
    span: AnyArray

    def report(self, sums: Averages, n: float, tiny: float) -> dict[str, Any]:
        (priors, costs, span), (cells, _), mean = self, sums.tally.filled(), sums.first / n
        variance = np.maximum(sums.second / n - mean**2, 0)
        errors, regrets = np.array([mean, np.sqrt(variance / n), *bounded_interval(mean, variance, n)]).T
        shifted = np.array([1, 0, 1, 1])
        error = Estimate(*np.minimum(errors + shifted * (priors @ costs.hopeless), 1))
        risk = Estimate(*span * regrets + shifted * (priors @ costs.least))
        if sums.forbidden:
            risk = INFINITE
        elif costs.forbids(np.unique(cells.actions), (priors > 0) & (cells.totals == 0)):
            risk = risk._replace(high=np.inf)
        return {"error": error, "log_error": logarithms(error), "risk": risk} | counted_rates(cells)

    def values(self, sums: Averages, n: Array) -> dict[str, Array]:
        (priors, costs, span), counts = self, sums.tally.first
        error = (priors * costs.hopeless).sum() + sums.first[0] / n
        return {
            "error": error,
            "log_error": jnp.log(error),
            "risk": (priors * costs.least).sum() + span * sums.first[1] / n,
            "action_rates": (counts * divide(priors, lax.stop_gradient(priors))).sum(1) / n,
            "confusion": divide(counts, counts.sum(0)),
        }


class Conditional(Pytree):
    """Its sums are `Averages`, and the rows with no posterior."""

    classes: Sources
    rule: Deciding
    true_kernel: Kernel | None
    estimator: ConditionalEstimator
    # Derivatives follow the rows as the parameters move them. Otherwise the rows stay, and their weights change.
    pathwise: Static[bool]
    listed: Static[bool]

    @property
    def sources(self) -> Sources:
        return lax.stop_gradient(self.classes) if self.traced and not self.pathwise else self.classes

    @property
    def width(self) -> int:
        return self.rule.factors.width + 2 * (self.classes.n_features + len(self.estimator.priors))

    def no_sums(self) -> tuple[Averages, Array]:
        zero = jnp.zeros((), self.estimator.priors.dtype)
        tally = tallies.no_rows(self.estimator.costs.shape, zero.dtype, self.listed)
        return Averages(tally, jnp.full(2, zero), jnp.full(2, zero), zero), zero

    def add(self, sums: tuple[Averages, Array], x: Array, source: Array, live: Array) -> tuple[Averages, Array]:
        (posterior, actions, valid), (priors, costs, span), old = self.rule(x), self.estimator, sums[0]
        scores = posterior.scores if self.true_kernel is None else self.true_kernel(x)
        kept, classes = live.ravel() & valid, jnp.arange(len(priors), dtype=np.int32)[:, None]
        joint = jnp.where(kept, scores, 0) + safe_log(lax.stop_gradient(priors))[:, None]
        odds = jnp.exp(joint - lax.stop_gradient(joint.max(0)))
        total = odds.sum(0) if self.pathwise else lax.stop_gradient(odds.sum(0))
        # This factor is 1, and carries the derivative with respect to the priors.
        odds *= divide(priors, lax.stop_gradient(priors))[:, None]
        errors = jnp.where(costs.errors(actions, classes), odds, 0).sum(0)
        regrets = errors if costs.plain else divide((costs.regrets(actions, classes) * odds).sum(0), span)
        terms = jnp.where(kept, jnp.stack([errors, regrets]) / total, 0)
        forbidden = False if costs.plain else ((joint > -jnp.inf) & (costs.at(actions, classes) == jnp.inf)).any(0)

        weights = jnp.ones(live.shape, x.dtype)
        if self.true_kernel is not None and not self.listed:
            labels = jnp.broadcast_to(source[..., None], live.shape).reshape(1, -1)
            own = jnp.take_along_axis(joint, labels, 0).reshape(live.shape)
            weights = jnp.exp(jnp.where(own > -jnp.inf, own - lax.stop_gradient(own), 0))
        averages = Averages(
            old.tally.add(actions.reshape(live.shape), source, weights, kept.reshape(live.shape)),
            old.first + terms.sum(1),
            old.second + lax.stop_gradient(terms**2).sum(1),
            old.forbidden + (kept & forbidden).sum(dtype=x.dtype),
        )
        return averages, sums[1] + (live.ravel() & ~valid).sum(dtype=x.dtype)


def prepare(
    model: Classifier, truth: Classifier | None, dtype: np.dtype, listed: bool
) -> tuple[Conditional, ConditionalEstimator]:
    costs, priors = Costs(at_real_costs(model), dtype, full_support=False), cast(priors_of(truth or model), dtype)
    span = costs.greatest_regret(priors > 0)
    estimator = ConditionalEstimator(priors, costs, lax.stop_gradient(span) if is_traced(span) else span)
    pathwise = truth is None and are_gaussian(model)
    # Weights change with the whole likelihood, and posteriors only with its ratios.
    needed = ["log_likelihood"] * (is_traced(truth or model) and not pathwise)
    kernel = None if truth is None else factors_of(truth, frozenset(["posterior", *needed]), dtype).kernel
    rule = Deciding(model, dtype, *needed * (truth is None))
    return Conditional(cast(class_sources(truth or model), dtype), rule, kernel, estimator, pathwise, listed), estimator
