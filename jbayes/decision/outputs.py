"""Bayes' rule on a tile of rows: the formula of every output, and the table that names them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jbayes.decision.rule import INVALID
from jbayes.engine.primitives import largest
from jbayes.support.labels import Label

# The typicality that an outlier level is compared with. On the host it stays in float64, whatever the rows' type.
UNROUNDED = "unrounded_typicality"


class Posterior:
    """The outputs, with rows on the last axis, from the log-likelihoods and the log joint probabilities.

    For a calibrated model `joint` is calibrated, and `uncalibrated` is the plain one.
    """

    # Whether the caller computes again the rows that are left without a decision.
    rechecked = False
    # How many classes `top` lists.
    n_top = 1
    # The rows' `Explanation`, for the outputs that need evidence.
    explanation: Any = None

    def __init__(self, scores: Array, joint: Array, rule: Any, tails: Any = None, uncalibrated: Any = None) -> None:
        self.scores, self.joint, self.rule, self.tails, self.uncalibrated = scores, joint, rule, tails, uncalibrated
        self.peak = lax.stop_gradient(joint.max(0))
        # Each class's odds against the most probable one.
        self.log_odds = joint - self.peak
        self.odds = jnp.exp(self.log_odds)

    def _log_total(self) -> Array:
        # The small odds are summed apart from the top class's 1, which would round them away.
        ones = (self.log_odds == 0).astype(self.odds.dtype)
        return jnp.log1p((self.odds - ones).sum(0) + (ones.sum(0) - 1))

    def log_likelihood(self) -> Array:
        """log p(x|j)."""
        return self.scores

    def log_likelihood_ratio(self) -> Array:
        """log p(x|0) - log p(x|1)."""
        return self.scores[0] - self.scores[1]

    def places(self) -> Array:
        """Half the log-likelihood ratio of each class i < C / 2 against class C / 2 + i, for `Axes`."""
        k = len(self.scores) // 2
        return (self.scores[:k] - self.scores[k:]) / 2

    def log_evidence(self) -> Array:
        """log p(x) = log sum_j p(x|j) P(j)."""
        plain = self if self.uncalibrated is None else Posterior(self.scores, self.uncalibrated, None)
        return plain.peak + plain._log_total()

    def log_posterior(self) -> Array:
        return self.log_odds - self._log_total()

    def posterior(self) -> Array:
        """P(j|x) = p(x|j) P(j) / p(x)."""
        return self.odds * (1 / self.odds.sum(0))

    def risk(self) -> Array:
        """R(a|x) = sum_j loss[a, j] P(j|x)."""
        return self.rule.risk(self.posterior(), self.log_odds)

    def decision(self) -> Array:
        """The action of least risk."""
        return self.rule.decide(*lax.stop_gradient((self.odds, self.log_odds)), self.rechecked)

    @cached_property
    def _ranked(self) -> tuple[Array, Array]:
        # Log odds keep the order of classes whose posteriors all round to 0.
        return largest(self.log_odds, self.n_top)

    def top(self) -> Array:
        """The indices of the most probable classes, in order."""
        return self._ranked[1]

    def top_posterior(self) -> Array:
        return jnp.exp(self._ranked[0]) * (1 / self.odds.sum(0))

    def typicality(self) -> Array:
        """max_j P(a row of class j lies farther from it than x)."""
        if self.tails is None:
            raise ValueError("outliers are judged by distance, which needs Gaussian, Student or mixture densities")
        return self.tails.max(0)


class Output(NamedTuple):
    """One kind of result.

    Attributes:
        formula: None for what the host counts or looks up.
        axis: the model's attribute that names its columns, if a row has several; or "ranks" or "reasons", which are
            numbered.
        needs: "likelihoods" whole and not only their differences between classes, their "tails", the "loss", or a
            "posterior", which a row that no class can produce lacks; or the features' "evidence".
        unknown: what a row with no result gets.
        names: for an output that is looked up from the decision, what each of a model's actions stands for.
        tabular: whether `score` offers it.
        indexes: for an output of indices, what they stand for.
        leader: the output that it comes with, and that brings it, since they mean little apart.
    """

    formula: Callable[[Posterior], Array] | None
    axis: str | None = None
    needs: tuple[str, ...] = ()
    unknown: float = np.nan
    names: Callable[[Any], list[Label | None]] | None = None
    tabular: bool = True
    indexes: Callable[[Any], Sequence[Label]] | None = None
    leader: str | None = None


def _used_names(model: Any) -> list[str]:
    names = model.schema.feature_names
    return [names[at] for at in model.used]


def _reasons(name: str, source: str, needs: tuple[str, ...], sides: dict[str, str], labels: Any) -> dict[str, Output]:
    """The outputs of one kind of `Reasons`."""

    def part(field: str, axis: str | None, indexes: Any) -> Output:
        formula, unknown = attrgetter(f"explanation.{source}.{field}"), np.nan if indexes is None else INVALID
        return Output(formula, axis, ("posterior", "evidence", *needs), unknown, indexes=indexes, leader=f"{name}s")

    lists = {f"{name}s": part("features", "reasons", _used_names), f"{name}_weights": part("weights", "reasons", None)}
    return lists | {f"{name}_{side}": part(field, None, labels) for side, field in sides.items()}


OUTPUTS = {
    "label": Output(None, names=lambda model: [None if j is None else model.classes[j] for j in model.action_classes]),
    "action": Output(None, names=lambda model: list(map(str, model.actions))),
    "decision": Output(Posterior.decision, None, ("posterior", "loss"), INVALID),
    "posterior": Output(Posterior.posterior, "classes", ("posterior",)),
    "log_posterior": Output(Posterior.log_posterior, "classes", ("posterior",)),
    "top": Output(Posterior.top, "ranks", ("posterior",), INVALID, indexes=attrgetter("classes"), leader="top"),
    "top_posterior": Output(Posterior.top_posterior, "ranks", ("posterior",), leader="top"),
    **_reasons("reason", "of_class", (), {"for": "favoured", "against": "rival"}, attrgetter("classes")),
    **_reasons("action_reason", "of_action", ("loss",), {"against": "rival"}, lambda model: [*map(str, model.actions)]),
    "feature_evidence": Output(lambda own: own.explanation.feature_evidence(), None, ("evidence",), tabular=False),
    "log_likelihood": Output(Posterior.log_likelihood, "classes", ("likelihoods",)),
    "log_likelihood_ratio": Output(Posterior.log_likelihood_ratio, tabular=False),
    "places": Output(Posterior.places, None, ("posterior",), tabular=False),
    "log_evidence": Output(Posterior.log_evidence, None, ("likelihoods",)),
    "risk": Output(Posterior.risk, "actions", ("posterior", "loss")),
    "typicality": Output(Posterior.typicality, None, ("likelihoods", "tails")),
    UNROUNDED: Output(Posterior.typicality, None, ("likelihoods", "tails"), tabular=False),
    "n_missing": Output(None),
}


def any_needs(outputs: Iterable[str], what: str) -> bool:
    return any(what in OUTPUTS[name].needs for name in outputs)
