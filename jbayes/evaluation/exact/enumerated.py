"""The exact confusion of discrete classes, by summing over every row that they can produce."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, namespace
from jbayes.decision.classifier import Classifier
from jbayes.decision.rule import INVALID
from jbayes.evaluation.exact.logspace import log_sum
from jbayes.evaluation.problem import float64_or_traced, priors_of
from jbayes.pytree import is_traced


def log_confusion(model: Classifier, truth: Classifier) -> Float[AnyArray, "A C"]:
    decisions = model.decide(rows := truth.density.support())
    terms = _log_chances(truth, rows, decisions == INVALID, truth.priors > 0)
    return float64_or_traced(_sum_by_action, decisions, terms, static=(len(model.actions),))


def ratios_and_chances(model: Classifier, truth: Classifier) -> tuple[Float[AnyArray, " n"], Float[AnyArray, "n 2"]]:
    """Each possible row's log p(x|0) - log p(x|1) in the model, and its true probability in both classes."""
    ratios = model.replace(priors=None).log_likelihood_ratio(rows := truth.density.support())
    xp = namespace(ratios, truth)
    return xp.where(xp.isnan(ratios), np.inf, ratios), xp.exp(_log_chances(truth, rows, xp.isnan(ratios), True))


def error_reject(model: Classifier, truth: Classifier, costs: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The error and the reject rate at each cost, for a model with 0-1 loss and no reject cost."""
    decisions, xp = model.decide(rows := truth.density.support()), namespace(model, truth, costs)
    joint = xp.exp(_log_chances(truth, rows, decisions == INVALID, truth.priors > 0)) * priors_of(truth)
    wrong = decisions[:, None] != np.arange(model.n_classes)
    doubts = xp.where(decisions == INVALID, 0, xp.where(wrong, model.posterior(rows), 0).sum(1))
    order = xp.argsort(doubts)
    kept = xp.searchsorted(doubts[order], costs, "right")
    return sums_about((joint * wrong).sum(1)[order], kept)[0], sums_about(joint.sum(1)[order], kept)[1]


def sums_about(terms: Float[AnyArray, "n ..."], places: Int[AnyArray, " K"]) -> tuple[AnyArray, AnyArray]:
    """The sums of the terms before each place, and from it on. Each keeps its own digits."""
    xp = namespace(terms, places)
    zero = xp.zeros_like(terms[:1])
    return xp.concatenate([zero, terms]).cumsum(0)[places], xp.concatenate([zero, terms[::-1]]).cumsum(0)[::-1][places]


def _log_chances(truth: Classifier, rows: np.ndarray, undecided: AnyArray, counted: AnyArray) -> Float[AnyArray, "n C"]:
    """log P(row | class). No `counted` class may produce a row that is `undecided`: in a trace, all is NaN."""
    # A truth's own `ignored` features still have their laws.
    logs = (truth.replace(ignored=()) if truth.ignored else truth).log_likelihood(rows)
    met = undecided & ((logs > -np.inf) & counted).any(1)
    if is_traced(met):
        return logs + jnp.where(met.any(), jnp.nan, 0).astype(logs.dtype)
    if met.any():
        raise ValueError(
            f"truth can produce the row {rows[met.argmax()].tolist()}, which the model holds impossible "
            "under every class and so cannot decide: fit it with smoothing"
        )
    return logs


@functools.partial(jax.jit, static_argnums=0)
def _sum_by_action(n_actions: int, decisions: Int[Array, " n"], terms: Float[Array, "n C"]) -> Float[Array, "A C"]:
    return jax.lax.map(
        lambda action: log_sum(jnp.where(decisions == action, terms.T, -jnp.inf), 1), jnp.arange(n_actions)
    )
