"""Importance sampling of normal classes in which a row counts only for the class that it was drawn for.

A row then costs about as much as deciding it. Weights are added up as shares of their bounds.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy import special

from jbayes.arrays import AnyArray, cast, lift, safe_log
from jbayes.decision.classifier import Classifier
from jbayes.engine.workers import spans
from jbayes.evaluation.counts import Counts
from jbayes.evaluation.problem import at_real_costs, priors_of
from jbayes.evaluation.report import INFINITE, Estimate, bounded_interval, log_error_of
from jbayes.evaluation.simulation import tallies
from jbayes.evaluation.simulation.counting import Deciding
from jbayes.evaluation.simulation.pairwise_proposals import Bounds, PairwiseProposal, pairwise_proposal
from jbayes.evaluation.simulation.regrets import Costs
from jbayes.evaluation.simulation.tail_laws import Classes, boundaries_of
from jbayes.evaluation.simulation.tallies import Tally
from jbayes.pytree import Pytree, Static, is_traced

# A weight's square stays within float32. A row is this far above its bound with a probability below exp(-40).
_MOST_LOG_WEIGHT = 40
# With so few actions and a linear rule, each cell is drawn toward on its own, however rare it is.
_MOST_KINDS = 9
_BLOCK_CELLS = 1 << 16


class PairwiseSampling(Pytree):
    """Its sums are a `Tally`, and the rows with no posterior."""

    sources: PairwiseProposal
    rule: Deciding
    costs: Costs
    log_bounds: Float[AnyArray, "C G+1"]
    # The truth, if it is traced. Derivatives keep the rows, and change their weights.
    moving: Classes | None
    listed: Static[bool]

    @property
    def width(self) -> int:
        return self.rule.factors.width + self.sources.width

    def no_sums(self) -> tuple[Any, Array]:
        dtype = self.log_bounds.dtype
        return tallies.no_rows(self.costs.shape, dtype, self.listed), jnp.zeros((), dtype)

    def _weights(self, source: Array, x: Float[Array, "d T"], scores: Array, actions: Array) -> Float[Array, " T"]:
        top, factor = self.sources.density(source, scores)
        logs = jnp.minimum(-top - self.log_bounds[source][self.costs.kinds(actions, source)], _MOST_LOG_WEIGHT)
        if self.moving is not None:
            own = self.moving.log_prob(source, x)
            logs += own - lax.stop_gradient(own)
        return jnp.exp(logs) / factor

    def add(self, sums: tuple[Any, Array], x: Array, source: Array, live: Array) -> tuple[Any, Array]:
        posterior, actions, valid = self.rule(x)
        columns, scores, actions, valid = (
            each.reshape(*each.shape[:-1], *live.shape) for each in (x.T, posterior.scores, actions, valid)
        )
        weigh = jax.vmap(self._weights, (0, 1, 1, 0)) if source.ndim else self._weights
        tally = sums[0].add(actions, source, weigh(source, columns, scores, actions), live & valid)
        return tally, sums[1] + (live & ~valid).sum(dtype=x.dtype)


class _Limits(NamedTuple):
    """The logarithms of what `Bounds` says of a variable: its usual and its sure bound, and bounds on means."""

    usual: Any
    sure: Any
    uncovered: Any
    mean: Any

    @staticmethod
    def of(bounds: Bounds, sizes: Float[np.ndarray, "C G+1"]) -> "_Limits":
        logs = np.where(bounds.chances > -np.inf, safe_log(sizes), -np.inf)
        return _Limits(*(logs + each for each in (bounds.weights, bounds.weights[:, -1:], *bounds[1:3])))

    def summed(self, axis: int | None = None) -> "_Limits":
        """Those of a sum of variables, of which one at most is not 0."""
        return _Limits(*(each.max(axis) for each in self[:2]), *(special.logsumexp(each, axis) for each in self[2:]))

    def at(self, *index: Any) -> "_Limits":
        return _Limits(*(each[index] for each in self))

    @property
    def scale(self) -> Any:
        return np.where(self.usual > -np.inf, self.usual, 0)

    def log_estimate(self, first: Any, second: Any, n: float) -> Estimate:
        """The logarithms of the mean's estimate, from the sums of the variable over `scale` and of its square."""
        mean, scale = first / n, self.scale
        variance = np.maximum(second / n - mean**2, 0)
        # A row that no rival's law covers, if one was seen, widens the range.
        span = np.maximum(second / np.where(first > 0, first, 1), 1)
        low, high = (safe_log(span * end) for end in bounded_interval(mean / span, variance / span**2, n))
        high = np.logaddexp(high + scale, self.uncovered)
        # The sure range needs no allowance for uncovered rows, and is the better one where they may be many.
        shrink = np.exp(scale - np.maximum(self.sure, scale))
        surely = safe_log(bounded_interval(mean * shrink, variance * shrink**2, n)[1]) + np.maximum(self.sure, scale)
        value = safe_log(mean) + scale
        high = np.maximum(np.minimum(np.minimum(high, surely), self.mean), value)
        return Estimate(value, safe_log(variance / n) / 2 + scale, low + scale, high)


def _linear(logs: Estimate, tiny: float) -> Estimate:
    # What is too small for floating point is still not certainly 0.
    high = np.where(logs.high > -np.inf, np.maximum(np.exp(logs.high), tiny), 0)
    return Estimate(*np.exp(logs))._replace(high=high)


def _within(estimate: Estimate, base: Any, ceiling: Any) -> Estimate:
    value, stderr, low, high = estimate
    value, low, high = (np.minimum(base + each, ceiling) for each in (value, low, high))
    return Estimate(value, stderr, low, high)


class _Seen(NamedTuple):
    """The cells that have rows, and the logarithms of their weights' bounds."""

    cells: Counts
    squares: np.ndarray
    scales: np.ndarray
    n: float

    def log_means(self, values: Any, limits: _Limits, index: Any = None, size: int = 1) -> Estimate:
        """For each of `size` variables, whose `values` times the weights are in the cells with its `index`."""
        index = np.zeros(len(self.squares), int) if index is None else index
        scales = self.scales - np.broadcast_to(limits.scale, size)[index]
        factors = np.exp(np.minimum(safe_log(np.asarray(values, float)) + scales, _MOST_LOG_WEIGHT))
        first, second = (
            np.bincount(index, each, size) for each in (factors * self.cells.weights, factors**2 * self.squares)
        )
        return limits.log_estimate(first, second, self.n)


class PairwiseEstimator(NamedTuple):
    priors: AnyArray
    costs: Costs
    bounds: Bounds
    # What a budget has added to each action's loss. The proposals follow the rule, so `costs` includes it.
    surcharges: Float[AnyArray, " A"] | None

    def report(self, tally: Tally, n: float, tiny: float) -> dict[str, Any]:
        (priors, costs, bounds, surcharges), (cells, squares) = self, tally.filled()
        actions, classes, shares = cells.actions, cells.classes, priors[cells.classes]
        seen = _Seen(cells, squares, bounds.weights[classes, costs.kinds(actions, classes)], n)

        def figure(values: np.ndarray, row: int) -> Estimate:
            limits = _Limits.of(bounds, priors[:, None] * bounds.sizes[:, row]).summed()
            return Estimate(*(each[0] for each in seen.log_means(shares * values, limits)))

        errors, regrets = figure(costs.errors(actions, classes), 0), figure(costs.regrets(actions, classes), 1)
        certain, least = priors @ costs.hopeless, priors @ costs.least
        value, low, high = (np.minimum(np.logaddexp(safe_log(certain), errors[end]), 0) for end in (0, 2, 3))
        with np.errstate(invalid="ignore"):
            log_error = Estimate(value, np.exp(errors.stderr - value), low, high)
        risk = _within(_linear(regrets, tiny), least, least + priors @ bounds.sizes[:, 1].max(1))
        # A normal class has rows wherever an action is taken.
        if costs.forbids(np.unique(actions), priors > 0):
            risk = INFINITE

        # A class's usual action is not weighed, but takes what the others leave of 1.
        usual, sizes = self._usual(seen), bounds.sizes[:, 2].copy()
        sizes[usual != costs.best, -1] = 1
        others, limits = actions != usual[classes], _Limits.of(bounds, priors[:, None] * sizes).summed()
        gained, lost = (
            _linear(seen.log_means(shares * others, limits, index, len(costs.named)), tiny)
            for index in (actions, usual[classes])
        )
        base, changes = np.bincount(usual, priors, len(costs.named)), (gained.value, gained.low, gained.high)
        rates = np.clip(base + np.subtract(changes, (lost.value, lost.high, lost.low)), 0, 1)
        stderr = np.sqrt(gained.stderr**2 + lost.stderr**2 + 2 * gained.value * lost.value / n)
        if surcharges is not None:
            # The two estimates share their rows, so their errors add at worst.
            added, most, least = surcharges @ rates[0], surcharges @ rates[2], surcharges @ rates[1]
            risk = Estimate(risk.value - added, risk.stderr + surcharges @ stderr, risk.low - most, risk.high - least)
        return {
            "error": _within(_linear(errors, tiny), certain, 1),
            "log_error": log_error,
            "risk": risk,
            "action_rates": Estimate(rates[0], stderr, *rates[1:]),
            "confusion": functools.partial(self._confusion, seen, usual, sizes, tiny),
        }

    def _usual(self, seen: _Seen) -> np.ndarray:
        """Each class's likeliest action. The rows may all have been drawn away from its best one."""
        cells, usual = seen.cells, self.costs.best.copy()
        rates = np.where(cells.actions != usual[cells.classes], cells.weights / seen.n * np.exp(seen.scales), 0)
        greatest = np.zeros(len(usual))
        np.maximum.at(greatest, cells.classes, rates)
        chosen = (rates == greatest[cells.classes]) & (rates > np.maximum(1 - cells.by_class(rates), 0)[cells.classes])
        usual[cells.classes[chosen]] = cells.actions[chosen]
        return usual

    def _confusion(self, seen: _Seen, usual: np.ndarray, sizes: np.ndarray, tiny: float) -> Estimate:
        costs, cells, limits = self.costs, seen.cells, _Limits.of(self.bounds, np.ones_like(sizes))
        tables, classes = Estimate(*(np.zeros(costs.shape) for _ in range(4))), np.arange(len(usual))
        unseen = np.minimum(_linear(limits.log_estimate(0 * sizes, 0 * sizes, seen.n), tiny).high, 1)
        for span in spans(len(costs.named), _BLOCK_CELLS // len(usual) + 1):
            kinds = costs.kinds(np.arange(span.start, span.stop)[:, None], classes)
            tables.high[span] = unseen[classes, kinds] * costs.allowed[span, None]
        own = limits.at(cells.classes, costs.kinds(cells.actions, cells.classes))
        filled = _within(_linear(seen.log_means(1, own, np.arange(len(own.usual)), len(own.usual)), tiny), 0, 1)
        others, limits = cells.actions != usual[cells.classes], _Limits.of(self.bounds, sizes).summed(1)
        lost = _within(_linear(seen.log_means(others, limits, cells.classes, len(usual)), tiny), 0, 1)
        for table, values, rest in zip(
            tables, filled, (1 - lost.value, lost.stderr, 1 - lost.high, 1 - lost.low), strict=True
        ):
            table[cells.actions, cells.classes] = values
            table[usual, classes] = rest
        return tables

    def values(self, tally: Tally, n: Array) -> dict[str, Array]:
        priors, costs, bounds, surcharges = self
        actions, classes = np.indices(costs.shape, np.int32, sparse=True)
        scales = jnp.asarray(bounds.weights)[classes, costs.kinds(actions, classes)]
        best = actions == costs.best
        log_rates = safe_log(tally.first / n) + scales
        rates = tally.first / n * jnp.exp(scales)
        others, errors = jnp.where(best, 0, rates), costs.errors(actions, classes)
        confusion = others + best * (1 - others.sum(0))
        added = 0 if surcharges is None else (surcharges[:, None] * confusion * priors).sum()
        wrong = jnp.where(costs.hopeless, safe_log(best.astype(n.dtype)), jnp.where(errors, log_rates, -jnp.inf))
        return {
            "error": (priors * (costs.hopeless + (errors * rates).sum(0))).sum(),
            "log_error": log_error_of(priors, wrong),
            "risk": (priors * (costs.least + (costs.regrets(actions, classes) * rates).sum(0))).sum() - added,
            "action_rates": (confusion * priors).sum(1),
            "confusion": confusion,
        }


def prepare(
    model: Classifier, truth: Classifier | None, dtype: np.dtype, listed: bool, n: int
) -> tuple[PairwiseSampling, PairwiseEstimator]:
    rule = Classes.of(model)
    true_classes, by_action = rule if truth is None else Classes.of(truth), len(model.actions) <= _MOST_KINDS
    costs = Costs(model, dtype, full_support=True, by_action=by_action and rule.shared)
    sources, bounds = cast(pairwise_proposal(model, truth, boundaries_of(rule, true_classes), costs, n), dtype)
    deciding, moving = Deciding(model, dtype), cast(true_classes, dtype) if is_traced(true_classes) else None
    fixed = lax.stop_gradient((deciding, costs)) if is_traced(deciding, costs) else (deciding, costs)
    experiment = PairwiseSampling(sources, *fixed, bounds.weights, moving, listed)
    priors, surcharges = cast((priors_of(truth or model), _surcharges(model)), dtype)
    return experiment, PairwiseEstimator(priors, costs, bounds, surcharges)


def _surcharges(model: Classifier) -> Float[AnyArray, " A"] | None:
    if (real := at_real_costs(model)) is model:
        return None
    xp, raised, loss = lift(model.loss_matrix, real.loss_matrix)
    return (xp.where(xp.isinf(loss), 0, raised) - xp.where(xp.isinf(loss), 0, loss)).max(1)
