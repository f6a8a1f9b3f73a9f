"""Exact confusion for any number of normal classes on a line, under any loss.

The rule is probed wherever it may change, each change is found by bisection, and the intervals between the
changes are measured in each true class.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jbayes.arrays import safe_log
from jbayes.decision.rule import first_least
from jbayes.decision.thresholds import usable_costs
from jbayes.engine.tiles import map_tiles
from jbayes.evaluation.exact.logspace import log_masses, log_sum, normal_tails
from jbayes.evaluation.exact.plane import REACH
from jbayes.evaluation.exact.roots import as_roots, bisect
from jbayes.evaluation.exact.rounding import nan_if_too_narrow
from jbayes.evaluation.problem import NormalProblem, Normals

# Under a general loss, the probes include this many values of the odds of each pair of classes.
_LEVELS = 33
_NARROW = 1e-2


def _means_and_deviations(normals: Normals) -> tuple[Array, Array]:
    return normals.means[:, 0], normals.roots()[:, 0, 0]


class _Rule:
    """The decision rule on the line. Points are on the last axis."""

    def __init__(self, problem: NormalProblem, zero_one: bool) -> None:
        self.means, self.deviations = _means_and_deviations(problem.rule)
        temperature, offsets = problem.calibration or (1, 0)
        self.heights = safe_log(problem.priors) + offsets - jnp.log(self.deviations) / temperature
        # A tempered normal density is a wider one.
        self.deviations *= temperature**0.5
        self.loss, self.allowed = usable_costs(problem.priors, problem.loss)
        self.zero_one = zero_one

    def joint(self, x: Float[Array, " T"]) -> Float[Array, "C T"]:
        return self.heights[:, None] - ((x - self.means[:, None]) / self.deviations[:, None]) ** 2 / 2

    def margin(self, first: Int[Array, " #T"], second: Int[Array, " #T"], x: Float[Array, " T"]) -> Float[Array, " T"]:
        """The log of what `first` saves over `second`, less the log of what it loses. Positive where it is better."""
        excess, joint = (self.loss[second] - self.loss[first]).T, self.joint(x)
        saved, lost = (log_sum(safe_log(jnp.where(side > 0, side, 0)) + joint, 0) for side in (excess, -excess))
        return jnp.where(saved == lost, jnp.where(saved == -jnp.inf, 0, saved - lost), saved - lost)

    def margin_and_slope(self, first: Array, second: Array, x: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda x: self.margin(first, second, x), (x,), (jnp.ones_like(x),))

    def decide(self, x: Float[Array, " T"]) -> Int[Array, " T"]:
        if self.zero_one:
            return first_least(-self.joint(x))

        def challenge(best: Array, action: Array) -> tuple[Array, None]:
            wins = self.allowed[action] & (self.margin(best, action[None], x) < 0)
            return jnp.where(wins, action, best), None

        first = jnp.full(x.shape, self.allowed.argmax(), np.int32)
        return lax.scan(challenge, first, jnp.arange(len(self.loss), dtype=np.int32))[0]

    def knots(self) -> Float[Array, " K"]:
        """Where the odds of two classes take the values at which the action can change, or turn round."""
        levels = jnp.zeros(1, self.means.dtype)
        if not self.zero_one:
            gaps = abs(self.loss[:, None] - self.loss)
            spread = jnp.log(gaps.max()) - jnp.log(jnp.where(gaps > 0, gaps, jnp.inf).min())
            widest = jnp.maximum(spread, 0) + math.log(len(self.means)) + 1
            levels = widest * jnp.linspace(-1, 1, _LEVELS, dtype=self.means.dtype)
        i, j = (index[:, None] for index in np.triu_indices(len(self.means), 1))
        ratio, gap = self.deviations[i] / self.deviations[j], (self.means[i] - self.means[j]) / self.deviations[j]
        curvature, excess = (ratio - 1) * (ratio + 1), 2 * (self.heights[i] - self.heights[j] - levels)
        pivot = -(ratio * gap + jnp.copysign(jnp.sqrt(jnp.maximum(gap**2 - curvature * excess, 0)), gap))
        roots = jnp.stack([pivot / curvature, (gap**2 + excess) / pivot])
        crossings = self.means[i] + self.deviations[i] * jnp.where(jnp.isfinite(roots), roots, 0)
        around = self.means[:, None] + self.deviations[:, None] * jnp.arange(-4, 4.5, 0.5, self.means.dtype)
        return jnp.concatenate([crossings.ravel(), around.ravel()])


def _dips(rule: _Rule, probes: Float[Array, " K"]) -> Array:
    """Where a rival comes nearest between two probes: it may win on an interval that holds neither."""
    n_actions, n_classes = rule.loss.shape
    rivals = jnp.arange(n_actions, dtype=np.int32)

    def nearness(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        actions = rule.decide(ends[0])
        against_all = jax.vmap(lambda rival, x: rule.margin_and_slope(actions, rival[None], x), (0, None), 1)
        (left, falling), (right, rising) = against_all(rivals, ends[0]), against_all(rivals, ends[1])
        turns = (falling < 0) & (rising > 0) & rule.allowed
        return jnp.where(turns, -jnp.minimum(left, right), -jnp.inf), actions

    scores, actions = map_tiles(nearness, (probes[:-1], probes[1:]), n_actions * n_classes)
    cell, rival = jnp.divmod(lax.top_k(scores.ravel(), 4 * (n_actions + n_classes))[1], n_actions)
    return bisect(lambda x: rule.margin_and_slope(actions[cell], rival, x)[1] > 0, probes[cell], probes[cell + 1])


def _probes(rule: _Rule, truth: Normals) -> Array:
    means, deviations = _means_and_deviations(truth)
    span = jnp.ptp(jnp.concatenate([means, rule.means]))
    reach = deviations.max() * (REACH + span / deviations.min())
    ends = jnp.stack([means.min() - reach, means.max() + reach])
    knots = jnp.sort(jnp.concatenate([jnp.clip(rule.knots(), *ends), ends]))
    probes = jnp.concatenate([ends[:1], (knots[:-1] + knots[1:]) / 2, ends[1:]])
    return probes if rule.zero_one else jnp.sort(jnp.concatenate([probes, _dips(rule, probes)]))


def _regions(rule: _Rule, probes: Array) -> tuple[Array, Array, Array]:
    """Ascending cuts, padded with infinity; the action before each and after the last; whether all were found."""
    n_actions, n_classes = rule.loss.shape
    most = 2 * n_classes * (1 if rule.zero_one else 3 + max(n_actions - n_classes, 0))
    probed = map_tiles(rule.decide, probes, n_classes)

    def advance(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        x, action = state
        differs = (probes > x) & (probed != action)
        index = differs.argmax()
        cut = bisect(lambda x: rule.decide(x) != action, jnp.maximum(x, probes[index - 1])[None], probes[index][None])
        state = jnp.where(differs.any(), cut[0], jnp.inf), jnp.where(differs.any(), rule.decide(cut)[0], action)
        return state, state

    (last, _), (cuts, actions) = lax.scan(advance, (probes[0], probed[0]), length=most)
    return cuts, jnp.concatenate([probed[:1], actions]), last == jnp.inf


def _following(rule: _Rule, cuts: Array, actions: Array) -> Array:
    """The cuts, with the derivatives that they have as roots of the margins."""
    found = jnp.isfinite(cuts)

    def margins(x: Array) -> Array:
        margin = rule.margin(actions[:-1], actions[1:], x)
        return jnp.where(found & jnp.isfinite(margin), margin, 0)

    return jnp.where(found, as_roots(margins, jnp.where(found, cuts, 0)), jnp.inf)


def _log_interval_masses(cuts: Float[Array, " K"], truth: Normals) -> Float[Array, "K+1 C"]:
    means, deviations = _means_and_deviations(truth)
    finite = jnp.isfinite(cuts)[:, None]
    x = jnp.where(finite, cuts[:, None], 0)
    z = (x - means) / deviations
    masses = log_masses(*normal_tails(jnp.where(finite, z, jnp.inf)))
    # The tails at the ends of a narrow interval cancel, so its mass is expanded about its middle.
    width, middle = jnp.diff(x, axis=0) / deviations, (z[:-1] + z[1:]) / 2
    narrow = finite[1:] & (width > 0) & (width * (1 + abs(middle)) < _NARROW)
    width, square = jnp.where(narrow, width, 1), jnp.where(narrow, middle, 1) ** 2
    correction = (square - 1) * width**2 / 24 + (square * (square - 6) + 3) * width**4 / 1920
    expanded = jnp.log(width) - (square + math.log(2 * math.pi)) / 2 + jnp.log1p(correction)
    return masses.at[1:-1].set(jnp.where(narrow, expanded, masses[1:-1]))


def log_confusion(problem: NormalProblem, zero_one: bool) -> Float[Array, "A C"]:
    # Measured from a point amid the classes, the cuts lose no digits to the feature's offset.
    centre = lax.stop_gradient(problem.rule.means[problem.rule.roots()[:, 0, 0].argmin()])
    normals, truth = (
        each._replace(means=each.means - centre) for each in (problem.rule, problem.truth or problem.rule)
    )
    problem = problem._replace(rule=normals)
    frozen = _Rule(lax.stop_gradient(problem), zero_one)
    cuts, actions, complete = _regions(frozen, _probes(frozen, lax.stop_gradient(truth)))
    masses = _log_interval_masses(_following(_Rule(problem, zero_one), cuts, actions), truth)
    taken = actions[:, None] == jnp.arange(len(problem.loss))
    result = log_sum(jnp.where(taken[..., None], masses[:, None], -jnp.inf), 0)
    for each in lax.stop_gradient((normals, truth)):
        means, deviations = _means_and_deviations(each)
        places = jnp.where(jnp.isfinite(cuts), cuts, 0)[:, None]
        result += nan_if_too_narrow(jnp.maximum(abs(places - means), deviations), places)
    return jnp.where(complete & ~jnp.isnan(frozen.joint(centre)).any(), result, jnp.nan)
