"""Exact ROC curves: the law of a two-class rule's log-likelihood ratio in each true class."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy import special

from jbayes.arrays import AnyArray, namespace
from jbayes.decision.classifier import Classifier
from jbayes.densities.discrete import NoExactFormError
from jbayes.evaluation.exact import enumerated
from jbayes.evaluation.exact.roots import as_roots, bisect
from jbayes.evaluation.exact.rounding import nan_if_nearly_singular, refusing_nan
from jbayes.evaluation.exact.two_classes import RatioLaw
from jbayes.evaluation.problem import NormalProblem, float64_or_traced
from jbayes.evaluation.reduction import as_seen, exact_problem
from jbayes.pytree import is_traced

# By default a curve has a point at each of these shares of each class, from 3e-7 to 1 - 3e-7.
SHARES = special.ndtr(np.linspace(-5, 5, 51))
MOST_CUTS = 2000
# The tails of a quadratic form fall at least exponentially: this many deviations out they have underflowed.
_REACH = 1500
# Discrete ratios and rates that differ by fewer roundings than this are equal.
_ROUNDINGS = 256

# The cuts, and the false-alarm, detection and miss rates.
Curve = tuple[AnyArray, AnyArray, AnyArray, AnyArray]


def roc(model: Classifier, truth: Classifier | None, cuts: AnyArray | None) -> Curve:
    model, truth = as_seen(model, truth)
    if not (truth or model).family.offers("support"):
        return refusing_nan(float64_or_traced(_normal_curve, _normal("roc", model, truth), cuts))
    curve = _discrete_curve(model, truth or model, cuts)
    if cuts is not None or len(curve[0]) <= MOST_CUTS:
        return curve
    xp = namespace(curve)
    picks = xp.sort(xp.concatenate([xp.searchsorted(rates[:-1], SHARES) for rates in curve[1:3]]))
    return jax.tree.map(lambda values: values[picks], curve)


def neyman_pearson(model: Classifier, truth: Classifier | None, false_alarm: AnyArray) -> Curve:
    model, truth = as_seen(model, truth)
    if not (truth or model).family.offers("support"):
        return refusing_nan(float64_or_traced(_normal_point, _normal("neyman_pearson", model, truth), false_alarm))
    curve = _discrete_curve(model, truth or model, None)
    best = (curve[1] <= false_alarm * (1 + _ROUNDINGS * np.finfo(curve[1].dtype).eps)).sum() - 1
    return jax.tree.map(lambda values: namespace(values, best).asarray(values)[best], curve)


def _discrete_curve(model: Classifier, truth: Classifier, cuts: AnyArray | None) -> Curve:
    ratios, chances = enumerated.ratios_and_chances(model, truth)
    xp = namespace(ratios, chances, cuts)
    order = xp.argsort(ratios)
    ratios, chances = xp.asarray(ratios)[order], xp.asarray(chances)[order]
    cuts = _between(ratios) if cuts is None else cuts
    below, above = enumerated.sums_about(chances, xp.searchsorted(ratios, cuts))
    return cuts, below[:, 0], below[:, 1], above[:, 1]


def _between(ratios: Float[AnyArray, " n"]) -> AnyArray:
    """A cut below ascending ratios, one halfway between each two that differ, and one above. Traced, some repeat."""
    xp = namespace(ratios)
    finite = xp.where(xp.isinf(ratios), 0, ratios)
    size = 1 + abs(finite).max()
    edges = xp.concatenate([-2 * size[None], xp.clip(ratios, -2 * size, 2 * size), 2 * size[None]])
    steps, noise = xp.diff(edges), _ROUNDINGS * xp.finfo(ratios.dtype).eps * size
    # A run of small steps is one tie, unless it is too long for rounding to explain.
    firsts = _running_max(xp.where(steps > noise, edges[1:], edges[0]))
    lasts = -_running_max(-xp.where(steps > noise, edges[:-1], edges[-1])[::-1])[::-1]
    apart = (steps > noise) | ((steps > 0) & (lasts - firsts > noise))
    # Beside an infinite ratio, or none, the cut is 1 from the last finite one.
    low, high = edges[:-1], edges[1:]
    cuts = xp.where(low < -size, high - 1, xp.where(high > size, low + 1, (low + high) / 2))
    cuts = _running_max(xp.where(apart, cuts, -np.inf))
    return cuts if is_traced(cuts) else np.unique(cuts)


def _running_max(values: Float[AnyArray, " n"]) -> AnyArray:
    return lax.cummax(values) if is_traced(values) else np.maximum.accumulate(values)


def _normal(name: str, model: Classifier, truth: Classifier | None) -> NormalProblem:
    if (problem := exact_problem(model, truth)) is None:
        raise NoExactFormError(f"{name} is exact only for Gaussian or discrete classes: pass key= to simulate it")
    return problem


def _law(problem: NormalProblem) -> RatioLaw:
    return RatioLaw(problem.rule, problem.truth, problem.rest)


def _log_tails(problem: NormalProblem, law: RatioLaw, cuts: Float[Array, "K #2"]) -> tuple[Array, Array]:
    shared = problem.mixing is None or cuts.shape[1] == 1
    below, above = law.log_tails(cuts if shared else cuts[:, problem.mixing.owners])  # type: ignore[union-attr]
    return problem.by_class(below), problem.by_class(above)


def _log_odds(problem: NormalProblem, law: RatioLaw, cuts: Float[Array, "K #2"]) -> Array:
    return jnp.subtract(*_log_tails(problem, law, cuts))


def _quantiles(problem: NormalProblem, log_odds: Float[AnyArray, "K 1"]) -> Float[Array, "K 2"]:
    """In each class, the cuts that the ratio is below with these odds."""
    law = _law(problem := lax.stop_gradient(problem))
    low, high = (law.mean - _REACH * law.deviation).min(), (law.mean + _REACH * law.deviation).max()
    ends = (jnp.full((len(log_odds), 2), end) for end in (low, high))
    return bisect(lambda cuts: _log_odds(problem, law, cuts) >= log_odds, *ends)


@jax.jit
def _normal_curve(problem: NormalProblem, cuts: Array | None) -> Curve:
    if cuts is None:
        cuts = jnp.sort(_quantiles(problem, special.logit(SHARES).astype(problem.priors.dtype)[:, None]).ravel())
    below, above = map(jnp.exp, _log_tails(problem, _law(problem), cuts[:, None]))
    guard = nan_if_nearly_singular(problem.rule.cov)
    return cuts + guard, below[:, 0] + guard, below[:, 1] + guard, above[:, 1] + guard


@jax.jit
def _normal_point(problem: NormalProblem, false_alarm: Array) -> Curve:
    log_odds, law = jax.scipy.special.logit(false_alarm), _law(problem)
    cut = _quantiles(problem, lax.stop_gradient(log_odds)[None, None])[:, 0]
    cut = as_roots(lambda cut: _log_odds(problem, law, cut[:, None])[:, 0] - log_odds, cut)
    return jax.tree.map(lambda values: values[0], _normal_curve(problem, cut))
