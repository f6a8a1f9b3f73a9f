"""Importance sampling of a few classes: a row drawn from the proposal g counts for every class j.

Its weight is p(x|j) / g(x). With the truth itself as g, this is conditional Monte Carlo. Weights are added up as
shares of their bounds, so that neither they nor their squares underflow.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jbayes.arrays import AnyArray, cast, matmul, namespace, safe_log
from jbayes.decision.classifier import Classifier
from jbayes.decision.inference import factors_of
from jbayes.densities.kernel import Kernel
from jbayes.evaluation.problem import are_gaussian
from jbayes.evaluation.report import INFINITE, Estimate, bounded_interval, log_error_of
from jbayes.evaluation.simulation.counting import Deciding, Terms
from jbayes.evaluation.simulation.sources import Sources
from jbayes.evaluation.simulation.tilting import Proposal
from jbayes.pytree import Pytree, Static


class Weights(NamedTuple):
    """Over the rows of each action, the sums of the scaled weights and of their products."""

    first: Float[AnyArray, "A C"]
    second: Float[AnyArray, "A C C"]


class ImportanceSampling(Pytree):
    """Its sums are `Weights`, and the rows with no posterior."""

    proposal: Proposal
    rule: Deciding
    true_kernel: Kernel | None
    # Derivatives follow the rows as the parameters move them. Otherwise the rows stay, and their weights change.
    pathwise: Static[bool]

    def __init__(self, model: Classifier, truth: Classifier | None, dtype: np.dtype, proposal: Proposal) -> None:
        self.proposal = cast(proposal, dtype)
        self.rule = Deciding(model, dtype, "log_likelihood")
        self.true_kernel = None if truth is None else factors_of(truth, frozenset(["log_likelihood"]), dtype).kernel
        self.pathwise = truth is None and proposal.exponents is None and are_gaussian(model)

    @property
    def sources(self) -> Sources:
        sources = self.proposal.sources
        return lax.stop_gradient(sources) if self.traced and not self.pathwise else sources

    @property
    def width(self) -> int:
        return self.rule.factors.width + 2 * self.proposal.sources.n_features + self.proposal.log_bounds.size

    def no_sums(self) -> tuple[Weights, Array]:
        bounds = self.proposal.log_bounds
        second = jnp.zeros((*bounds.shape, bounds.shape[1]), bounds.dtype)
        return Weights(jnp.zeros_like(bounds), second), jnp.zeros((), bounds.dtype)

    def add(self, sums: tuple[Weights, Array], x: Array, source: Array, live: Array) -> tuple[Weights, Array]:
        (posterior, actions, valid), live = self.rule(x), live.ravel()
        true_scores = posterior.scores if self.true_kernel is None else self.true_kernel(x)
        log_density = self.proposal.log_density(true_scores, posterior.scores)
        log_weights = true_scores - (log_density if self.pathwise else lax.stop_gradient(log_density))
        bounds = self.proposal.log_bounds
        taken = (live & valid & (actions == np.arange(len(bounds), dtype=np.int32)[:, None])).astype(x.dtype)
        limits = matmul(jnp.where(jnp.isfinite(bounds), bounds, 0).T, taken)
        weights = jnp.exp(jnp.where(live & valid, log_weights - limits, -jnp.inf))
        by_action = taken[:, None] * weights
        second = matmul(by_action.reshape(-1, len(x)), weights.T).reshape(sums[0].second.shape)
        totals = Weights(sums[0].first + by_action.sum(-1), sums[0].second + lax.stop_gradient(second))
        return totals, sums[1] + (live & ~valid).sum(dtype=x.dtype)


class Figures(NamedTuple):
    """M figures, each sum_j mix[m, j] (base[m, j] + sum_a excess[m, a, j] P(a|j)).

    In order: the error, the risk, A action rates and A x C cells of the confusion matrix.
    """

    mix: Float[AnyArray, "M C"]
    base: Float[AnyArray, "M C"]
    excess: Float[AnyArray, "M A C"]

    @staticmethod
    def of(priors: AnyArray, loss: AnyArray, wrong: Bool[AnyArray, "A C"], log_rates: AnyArray) -> "Figures":
        xp = namespace(priors, loss, log_rates)
        n_actions, n_classes = loss.shape
        actions, classes = np.eye(n_actions, dtype=loss.dtype), np.eye(n_classes, dtype=loss.dtype)
        least = xp.where(xp.isinf(loss).all(0), 0, loss.min(0))
        costs = xp.stack([wrong.astype(loss.dtype), xp.where(xp.isinf(loss), least, loss)])
        indicators = np.concatenate([actions, actions.repeat(n_classes, 0)])
        values = xp.concatenate([costs, np.broadcast_to(indicators[..., None], (*indicators.shape, n_classes))])
        # A class's usual action is not weighed, but takes what the others leave of 1.
        base = xp.concatenate([costs.min(1), xp.asarray(indicators)[:, log_rates.argmax(0)]])
        mix = xp.concatenate([xp.tile(priors, (2 + n_actions, 1)), np.tile(classes, (n_actions, 1))])
        return Figures(mix, base, values - base[:, None])

    def values(self, rates: Float[AnyArray, "A C"]) -> Float[AnyArray, " M"]:
        return (self.mix * (self.base + (self.excess * rates).sum(1))).sum(1)


def log_rates_of(weights: Weights, n: AnyArray, log_bounds: AnyArray) -> Float[AnyArray, "A C"]:
    """The plain estimates of log P(action | class)."""
    xp = namespace(weights, log_bounds)
    return safe_log(weights.first / n) + xp.where(xp.isfinite(log_bounds), log_bounds, -xp.inf)


def estimates(
    figures: Figures, weights: Weights, n: float, log_bounds: np.ndarray, posteriors: bool, tiny: float
) -> tuple[Estimate, Estimate]:
    """All figures, and the logarithm of the first. `posteriors` says that a row's scaled weights sum to 1."""
    unseen = log_bounds == np.inf
    terms = figures.mix[:, None] * figures.excess
    log_sizes = safe_log(abs(terms)) + np.where(unseen, -np.inf, log_bounds)
    log_scale = log_sizes.max((1, 2))
    terms = np.sign(terms) * np.exp(log_sizes - np.where(log_scale == -np.inf, 0, log_scale)[:, None, None])
    mean = (terms * weights.first).sum((1, 2)) / n
    by_action = terms.swapaxes(0, 1)
    variance = np.maximum((by_action @ weights.second * by_action).sum((0, 2)) / n - mean**2, 0)
    combine = np.max if posteriors else np.sum
    least, most = (sign * combine(np.maximum(sign * terms, 0), 2).max(1) for sign in (-1, 1))
    span = np.where(most > least, most - least, 1)
    low, high = (least + (most - least) * end for end in bounded_interval((mean - least) / span, variance / span**2, n))
    stderr = np.sqrt(variance / n)

    base, scale = (figures.mix * figures.base).sum(1), np.exp(log_scale)
    floor, ceiling = (base + (figures.mix * extreme(figures.excess, 1)).sum(1) for extreme in (np.min, np.max))
    # What is too small for floating point is still not certainly 0.
    ends = scale * mean, scale * low, np.where(high > 0, np.maximum(scale * high, tiny), scale * high)
    unknown = np.where(((figures.mix > 0) & unseen.any(0)).any(1), np.nan, 0)
    value, lowest, highest = (np.clip(base + end, floor, ceiling) + unknown for end in ends)
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = [
            np.minimum(np.logaddexp(np.log(base[0]), log_scale[0] + np.log(end[0])), 0) for end in (mean, low, high)
        ]
        relative = np.exp(log_scale[0] + np.log(stderr[0]) - logs[0])
    return Estimate(value, scale * stderr + unknown, lowest, highest), Estimate(logs[0], relative, *logs[1:])


class WeightedEstimator(Pytree):
    terms: Terms
    log_bounds: Float[AnyArray, "A C"]
    # A row's scaled weights sum to 1.
    posteriors: Static[bool]

    def report(self, weights: Weights, n: float, tiny: float) -> dict[str, Any]:
        log_rates = log_rates_of(weights, n, self.log_bounds)
        figures = Figures.of(*self.terms, log_rates)
        found, log_error = estimates(figures, weights, n, self.log_bounds, self.posteriors, tiny)
        parts = list(map(self._split, found))
        report: dict[str, Any] = {name: Estimate(*(part[name] for part in parts)) for name in parts[0]}
        forbidden, seen = np.isinf(self.terms.loss) & (self.terms.priors > 0), log_rates > -np.inf
        if (forbidden & seen).any():
            report["risk"] = INFINITE
        elif forbidden[seen.any(1)][:, ~seen.any(0)].any():
            report["risk"] = report["risk"]._replace(high=np.inf)
        return report | {"log_error": log_error}

    def values(self, weights: Weights, n: Array) -> dict[str, Array]:
        log_rates = log_rates_of(weights, n, self.log_bounds)
        values = self._split(Figures.of(*self.terms, log_rates).values(jnp.exp(log_rates)))
        return values | {"log_error": log_error_of(self.terms.priors, jnp.where(self.terms.wrong, log_rates, -jnp.inf))}

    def _split(self, figures: AnyArray) -> dict[str, AnyArray]:
        shape = self.log_bounds.shape
        rates, confusion = figures[2 : 2 + shape[0]], figures[2 + shape[0] :].reshape(shape)
        return {"error": figures[0], "risk": figures[1], "action_rates": rates, "confusion": confusion}


def prepare(
    model: Classifier, truth: Classifier | None, dtype: np.dtype, proposal: Proposal
) -> tuple[ImportanceSampling, WeightedEstimator]:
    experiment = ImportanceSampling(model, truth, dtype, proposal)
    posteriors = proposal.exponents is None
    return experiment, WeightedEstimator(Terms.of(model, truth, dtype), experiment.proposal.log_bounds, posteriors)
