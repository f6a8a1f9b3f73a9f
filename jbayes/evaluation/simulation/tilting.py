"""A defensive mixture of exponential tilts: a proposal under which every action is seen for every class, however rare.

If the rule takes action a although b is better for class j, then some class i that favours a must be likely
enough: L = log p(x|i) - log p(x|j) passes a threshold. Class j's true density times exp(sL) is again normal, and
with Chernoff's s it sits where L meets that threshold. A mixture g of such tilts, and of the classes themselves,
bounds every weight p(x|j) / g(x). That holds for any loss and any truth, and the bounds make the intervals honest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jbayes.arrays import AnyArray, safe_log
from jbayes.decision.classifier import Classifier
from jbayes.decision.thresholds import usable_costs
from jbayes.engine.primitives import quick_log
from jbayes.evaluation.exact.logspace import log_sum
from jbayes.evaluation.problem import NormalProblem, float64_or_traced, normal_problem, priors_of
from jbayes.evaluation.simulation.sources import NormalSources, Sources, class_sources
from jbayes.evaluation.simulation.tail_laws import chernoff_tilts

# The classes' own share of the draws, which grows with the bound on the error.
_CLASS_SHARE = (0.04, 0.9)
# This much of the tilts' share is spread evenly, for the cells of the confusion matrix that matter little to p(e).
_EVEN_SHARE = 0.1


class Proposal(NamedTuple):
    """g(x) = sum_j exp(class_terms[j]) p(x|j) + sum_gji exp(tilt_terms[g, j, i] + exponents[g, j, i] L_ij) p(x|j).

    i runs over the classes other than j. Where the action is a, p(x|j) / g(x) <= exp(log_bounds[a, j]).
    """

    sources: Sources
    log_bounds: Float[AnyArray, "A C"]
    class_terms: Float[AnyArray, " C"]
    tilt_terms: Float[AnyArray, "G C C-1"] | None = None
    exponents: Float[AnyArray, "G C C-1"] | None = None

    def log_density(self, true_scores: Float[Array, "C T"], scores: Float[Array, "C T"]) -> Float[Array, " T"]:
        terms = true_scores + self.class_terms[:, None]
        if self.tilt_terms is not None and self.exponents is not None:
            ratios = scores[_others(len(scores))] - scores[:, None]
            tilted = self.tilt_terms[..., None] + self.exponents[..., None] * ratios + true_scores[:, None]
            terms = jnp.concatenate([terms, tilted.reshape(-1, terms.shape[1])])
        top = lax.stop_gradient(terms.max(0))
        return top + quick_log(jnp.exp(terms - top).sum(0))


def _others(n_classes: int) -> np.ndarray:
    return np.nonzero(1 - np.eye(n_classes))[1].reshape(n_classes, -1)


def true_mixture(model: Classifier, truth: Classifier | None) -> Proposal:
    """The truth itself. Each weight is then a posterior over its prior."""
    truth = truth or model
    log_priors = safe_log(priors_of(truth))
    log_priors = lax.stop_gradient(log_priors) if isinstance(log_priors, jax.core.Tracer) else log_priors
    return Proposal(class_sources(truth), np.zeros((len(model.actions), 1), log_priors.dtype) - log_priors, log_priors)


def action_groups(model: Classifier) -> np.ndarray:
    """(G, A): the actions that share a set of tilts. Those that name classes do, and each other has its own."""
    named = np.array([index is not None for index in model.action_classes])
    groups = np.vstack([named, np.eye(len(named), dtype=bool)[~named]])
    return groups[groups.any(1)]


def tilted_mixture(model: Classifier, truth: Classifier | None) -> Proposal:
    return float64_or_traced(_tilted_mixture, normal_problem(model, truth), action_groups(model))


def _thresholds(problem: NormalProblem) -> tuple[Float[Array, "A C C-1"], Bool[Array, "A C"]]:
    """t such that action a implies L_ij + t[a, j, i] >= 0 for some i, and the cells for which there is such a t."""
    loss, allowed = usable_costs(problem.priors, problem.loss)
    possible = problem.priors > 0
    excess = jnp.where(possible & allowed[:, None], loss[:, None] - loss, 0)
    gains = jnp.maximum(-excess, 0)
    # Of the actions that are better for class j, the one that is hardest to beat.
    ease = jnp.where(excess > 0, gains.sum(-1, keepdims=True) / excess, jnp.inf)
    rival = ease.argmin(1)
    gains = jnp.take_along_axis(gains, rival[..., None], 1)
    cost = jnp.take_along_axis(excess, rival[:, None], 1)[:, 0]
    # A sum of k terms reaches 1 only if one of them reaches 1 / k.
    log_odds = jnp.log(gains * (gains > 0).sum(-1, keepdims=True)) + jnp.log(problem.priors)
    thresholds = log_odds - (jnp.log(cost) + jnp.log(problem.priors))[..., None]
    if problem.calibration is not None:
        temperature, offsets = problem.calibration
        thresholds = temperature * (thresholds + offsets - offsets[:, None])
    thresholds = jnp.take_along_axis(thresholds, _others(len(possible))[None], 2)
    return jnp.where(((cost > 0) & allowed[:, None])[..., None], thresholds, -jnp.inf), (cost > 0) | ~allowed[:, None]


def normalised(log_weights: Array) -> Array:
    """Shares within each group, all 0 if the group has no weight."""
    flat = log_weights.reshape(len(log_weights), -1)
    total = log_sum(flat, 1)[:, None]
    return jnp.where(total > -jnp.inf, jnp.exp(flat - total), 0).reshape(log_weights.shape)


@jax.jit
def _tilted_mixture(problem: NormalProblem, groups: Bool[Array, "G A"]) -> Proposal:
    problem = lax.stop_gradient(problem)
    rule, truth, priors = problem.rule, problem.truth or problem.rule, problem.true_priors
    n_classes, d = rule.means.shape
    thresholds, bounded = _thresholds(problem)
    levels = jnp.where(groups[..., None, None], thresholds, -jnp.inf).max(1)
    wanted = levels > -jnp.inf
    levels = jnp.where(wanted, levels, 0)

    others = _others(n_classes)
    both = np.stack(np.broadcast_arrays(others, np.arange(n_classes)[:, None]), -1)
    for_rivals = jax.vmap(chernoff_tilts, (0, 0, None, None, 1), 1)
    s, means, roots, log_masses = jax.vmap(for_rivals, (0, 0, 0, 0, 1), 1)(
        rule.means[both], rule.factors()[1][both], truth.means, truth.roots(), levels
    )

    chances = jnp.where(wanted, jnp.minimum(log_masses + s * levels, 0), -jnp.inf) + jnp.log(priors)[:, None]
    loss = usable_costs(problem.priors, problem.loss)[0]
    regrets = jnp.where(groups[..., None, None] & (thresholds > -jnp.inf), (loss - loss.min(0))[..., None], 0).max(1)
    telling = normalised(chances) + normalised(chances + jnp.log(regrets))
    shares = (1 - _EVEN_SHARE) / 2 * telling + _EVEN_SHARE * normalised(jnp.log(wanted.astype(s.dtype)))
    class_share = jnp.where(wanted.any(), jnp.clip(jnp.exp(chances[0]).sum(), *_CLASS_SHARE), 1)
    shares *= (1 - class_share) / jnp.where(wanted.any(), shares.sum(), 1)
    class_shares = class_share * ((1 - _EVEN_SHARE) * priors + _EVEN_SHARE / n_classes)

    tilt_terms, class_terms = jnp.log(shares) - log_masses, jnp.log(class_shares)
    reached = thresholds > -jnp.inf
    by_tilt = (s[:, None] * jnp.where(reached, thresholds, 0) - tilt_terms[:, None]).min(0)
    log_bounds = jnp.where(bounded, jnp.where(reached, by_tilt, -jnp.inf).max(-1), jnp.inf)
    sources = NormalSources(
        jnp.concatenate([class_shares, shares.ravel()]),
        jnp.concatenate([truth.means, means.reshape(-1, d)]),
        jnp.concatenate([truth.roots(), roots.reshape(-1, d, d)]),
    )
    return Proposal(sources, jnp.minimum(log_bounds, -class_terms), class_terms, tilt_terms, s)
