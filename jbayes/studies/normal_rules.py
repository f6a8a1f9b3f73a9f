"""Thousands of fits of LDA, QDA or naive Bayes at once.

A resample's moments are a product of its weights with the rows. Where `fit` would repair nothing, its covariances
follow in closed form. That is done in NumPy, so no size of training set needs compiling. The other moments go through
`fit` itself, traced.
"""

import functools
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jbayes.arrays import divide, safe_log
from jbayes.data.batch import read_batch
from jbayes.data.moments import Moments, is_wide
from jbayes.data.schema import Schema
from jbayes.data.summary import Summarizing
from jbayes.decision.classifier import Classifier
from jbayes.densities.discrete import NoExactFormError
from jbayes.densities.discriminant_analysis import Lda, Qda
from jbayes.densities.fitter import Fitter, fixed_amount
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.naive import Naive
from jbayes.densities.normal.covariances import rows_for_no_shrinkage
from jbayes.densities.reductions import LogLikelihoods, finite_scores
from jbayes.engine.workers import spans
from jbayes.evaluation.exact.analysis import analyze
from jbayes.evaluation.problem import are_gaussian, float64_or_traced, normals_of
from jbayes.fitting.fit import fit
from jbayes.fitting.leave_one_out import closed_form
from jbayes.selection.kernels import in_calls
from jbayes.studies.draws import MomentStack, Rows
from jbayes.studies.rules import FAILED, Learner, exact_risk, has_zero_one_loss
from jbayes.studies.stacks import BLOCK_NUMBERS, left_out_moments, linear_errors, weighted_moments, whiten

# A covariance is clearly regular if the earlier features leave each one this share of its variance.
_CLEAR = 1e-7
# Compiled functions always get so many rules, or as many as hold so many numbers.
_CALL_RULES, _CALL_NUMBERS = 64, 1 << 20
# With more features, one fit at a time is as quick: it keeps no (d, d) matrix that it does not need.
_MOST_FEATURES_OF_FEW_ROWS = 64
# If a set's leave-one-out covariances hold more, updating its inverse repays a call for each set.
_FEWEST_DOWNDATED_NUMBERS = 1 << 15


def fits_in_stacks(fitter: Any, n: int, d: int) -> bool:
    """Whether `NormalLearner` serves this fitter, for n rows of d features."""
    if type(fitter) not in (Lda, Qda, Naive) or fitter.needs.rows == "all" or fitter.needs.categorical:
        return False
    return d <= _MOST_FEATURES_OF_FEW_ROWS or not is_wide(n, d)


class _Parameters(NamedTuple):
    """K is 1 for a shared covariance, and else C. A fit that failed has NaN means."""

    priors: Float[np.ndarray, "... C"]
    means: Float[np.ndarray, "... C d"]
    cov: Float[np.ndarray, "... K d d"]
    whitening: Float[np.ndarray, "... K d d"]

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "_Parameters":
        return _Parameters(*map(function, self))


@dataclass(frozen=True)
class NormalLearner(Learner):
    """The same rules as its base class gives, up to rounding. Only a `heavy` study repays optimising compiled code."""

    heavy: bool = True

    def fit(self, rows: Rows) -> "NormalRules":
        moments = weighted_moments(rows, np.ones((len(rows.y), 1, rows.y.shape[1])))
        return self.from_moments(MomentStack(*(each[:, 0] for each in moments)))

    def from_moments(self, moments: MomentStack) -> "NormalRules":
        return NormalRules(self, self._estimate(moments))

    def refit(self, rows: Rows, weights: np.ndarray) -> np.ndarray:
        (n_sets, n_resamples, n), d = weights.shape, rows.x.shape[2]
        size = rows.counts.shape[1] * (d * d + n * (1 if self.fitter.name == "lda" else d))
        decisions, step = np.empty(weights.shape, np.int32), BLOCK_NUMBERS // size + 1
        # A block takes many resamples of few sets, since those of a set share the products of its rows.
        for sets, span in itertools.product(spans(n_sets, step // n_resamples + 1), spans(n_resamples, step)):
            own = Rows(*(each[sets] for each in rows))
            decisions[sets, span] = self.decide(self._estimate(weighted_moments(own, weights[sets, span])), own.x)
        return decisions

    def leave_one_out(self, rows: Rows) -> np.ndarray:
        decisions, d = np.empty(rows.y.shape, np.int32), rows.x.shape[2]
        if rows.x[0].size * d > _FEWEST_DOWNDATED_NUMBERS and (scores := self._downdated(rows)) is not None:
            left = rows.counts[:, None] - (rows.y[..., None] == np.arange(scores.shape[2]))
            scores = finite_scores(scores + safe_log(left if self.priors is None else self.priors))
            return self._least_risk(np.moveaxis(scores, 2, 0))
        for span, moments in left_out_moments(rows):
            each = self._estimate(moments).map(lambda part: part.reshape(-1, 1, *part.shape[2:]))
            decisions[:, span] = self.decide(each, rows.x[:, span].reshape(-1, 1, d)).reshape(len(decisions), -1)
        return decisions

    def _downdated(self, rows: Rows) -> Float[np.ndarray, "B n C"] | None:
        """Leave-one-out log-likelihoods with no refits, if every row has them."""
        scores = []
        for x, y in zip(rows.x, rows.y, strict=True):
            batch = read_batch(x, Schema(), y)
            scores.append(closed_form(batch, Summarizing(self.fitter.needs).run(batch).moments, self.fitter))
            if np.isnan(scores[-1]).any():
                return None
        return np.array(scores)

    @cached_property
    def _judge(self) -> Classifier:
        return Classifier(LogLikelihoods(self.truth.n_classes), classes=self.truth.classes, **self.policy)

    def _least_risk(self, scores: Float[np.ndarray, "C ..."]) -> Int[np.ndarray, "..."]:
        """The decisions for these log posteriors."""
        if not has_zero_one_loss(self.truth):
            return self._judge.decide(scores.reshape(len(scores), -1).T).reshape(scores.shape[1:])
        # NumPy's argmax is slow across the first axis.
        best, decisions = scores[0], np.zeros(scores.shape[1:], np.int32)
        for j, own in enumerate(scores[1:], 1):
            np.maximum(decisions, (own > best) * np.int32(j), out=decisions)
            best = np.maximum(best, own) if j + 1 < len(scores) else best
        return decisions

    def decide(self, rules: _Parameters, x: Float[np.ndarray, "B m d"]) -> Int[np.ndarray, "B R m"]:
        """The decisions of (B, R) rules."""
        (n_sets, n_rules, n_classes, d), m = rules.means.shape, x.shape[1]
        # Measured from a class's mean, the terms of a rule do not cancel. A fit that failed has none.
        centre = np.where(np.isnan(rules.means[:, 0, :1]), x[:, :1], rules.means[:, 0, :1])
        means, x = rules.means - centre[:, None], (x - centre).mT
        if rules.cov.shape[2] == 1:
            white = means @ rules.whitening[:, :, 0].mT
            slopes = (white @ rules.whitening[:, :, 0]).reshape(n_sets, -1, d)
            scores = (slopes @ x).reshape(n_sets, n_rules, n_classes, m)
            constants = -0.5 * np.einsum("...i,...i", white, white)
        else:
            white = (rules.whitening.reshape(n_sets, -1, d) @ x).reshape(*means.shape, m)
            white -= rules.whitening @ means[..., None]
            scores = -0.5 * np.einsum("...im,...im->...m", white, white)
            constants = np.log(rules.whitening.diagonal(0, -2, -1)).sum(-1)
        scores += finite_scores(constants + safe_log(rules.priors))[..., None]
        failed = np.isnan(rules.means).any((2, 3))
        scores[failed] = 0
        decisions = self._least_risk(np.moveaxis(scores, 2, 0))
        decisions[failed] = FAILED
        return decisions

    def _estimate(self, moments: MomentStack) -> _Parameters:
        cov, whitening, plain = _unrepaired(self.fitter, moments)
        means = moments.means.copy()
        if not plain.all():
            means[~plain], cov[~plain] = self._repaired(*(each[~plain] for each in moments))
            whitening[~plain], unexplained = whiten(cov[~plain])
            means[~plain] += np.where((unexplained > 0).all(-1), 0, np.nan)[:, None, None]
        shares = moments.counts / moments.counts.sum(-1, keepdims=True)
        priors = shares if self.priors is None else np.broadcast_to(self.priors, shares.shape)
        return _Parameters(priors, means, cov, whitening)

    def _repaired(self, *moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means and covariances of `fit`. Amounts are traced, so that a grid over them is compiled once."""
        fitter: Any = self.fitter
        given = {name: fixed_amount(getattr(fitter, name)) for name in ("shrinkage", "pooling")}
        amounts = {name: np.float64(amount) for name, amount in given.items() if amount}
        return self.traced(_fit_each, replace(fitter, **dict.fromkeys(amounts, 0)), amounts, *moments)

    def traced(self, function: Callable[..., Any], static: Any, shared: Any, *stacks: np.ndarray) -> Any:
        """`function(static, shared, *stacks)`, compiled once for stacks of any length."""
        size = int(np.clip(_CALL_NUMBERS // max(stack[0].size for stack in stacks), 1, _CALL_RULES))
        call = functools.partial(float64_or_traced, function, shared, static=(static,), heavy=self.heavy)
        return in_calls(call, size, *stacks)


def _unrepaired(fitter: Any, moments: MomentStack) -> tuple[np.ndarray, np.ndarray, Bool[np.ndarray, "..."]]:
    """Covariances and their whitening matrices, and where those are what `covariances.estimate` gives."""
    (counts, _, scatter), kind, amount = moments, fitter.name, fixed_amount(fitter.shrinkage)
    n_classes, d = scatter.shape[-3:-1]
    scatter = scatter * np.eye(d) if kind == "naive" else scatter
    freedom = np.maximum(counts - fitter.ddof, 0)[..., None, None]
    own = pooled = scatter.sum(-3, keepdims=True) * divide(1, freedom.sum(-3, keepdims=True))
    if kind != "lda":
        own = scatter * divide(1, freedom)
    cov = own + fitter.pooling * (pooled - own) if fitter.pooling else own
    if amount:
        cov = (1 - amount) * cov + amount * np.eye(d) * pooled
    whitening, unexplained = whiten(cov)
    plain = (unexplained > _CLEAR).all(-1) & (counts > fitter.ddof).all(-1)
    # A fixed amount ignores redundant features, and "auto" shrinks any class that is singular by itself.
    if (tested := pooled if amount else cov if amount == 0 else own) is not cov:
        plain &= (whiten(tested)[1] > _CLEAR).all(-1)
    if amount is None:
        rows = counts.sum(-1) - n_classes + 1 if kind == "lda" else counts.min(-1)
        plain &= rows >= rows_for_no_shrinkage(kind, d)
    return cov, whitening, plain


def _fit_each(fitter: Fitter, amounts: dict[str, Any], *moments: jax.Array) -> tuple[jax.Array, jax.Array]:
    def fitted(own: Any) -> tuple[jax.Array, jax.Array]:
        counts, means, scatter = own
        summary = Moments(counts, means, scatter, tuple(range(len(counts))))
        means, cov = normals_of(fit(summary, density=fitter, **amounts))
        return means, cov.reshape(-1, *cov.shape[-2:])

    # Fitting is nearly all LAPACK, which takes its matrices one at a time.
    return jax.lax.map(fitted, moments)


def _with_classes(model: Classifier, priors: Any, means: Any, cov: Any) -> Classifier:
    return model.replace(density=Gaussian(means, cov[0] if len(cov) == 1 else cov), priors=priors)


def _risks(zero_one: bool, truth: Classifier, *stacks: jax.Array) -> jax.Array:
    """The stacks are the rules' priors, means and covariances; and then, to replace those of `truth`, the true ones."""
    # `analyze` has quicker ways for a loss that it can see to be 0-1.
    truth = truth.replace(loss=None) if zero_one else truth

    def risk(*own: jax.Array) -> jax.Array:
        return analyze(_with_classes(truth, *own[:3]), _with_classes(truth, *own[3:]) if own[3:] else truth).risk

    return jax.vmap(risk)(*stacks)


@dataclass(frozen=True)
class NormalRules:
    """`Rules` whose parameters are stacked."""

    learner: NormalLearner
    parameters: _Parameters

    @property
    def failed(self) -> np.ndarray:
        return np.isnan(self.parameters.means).any((1, 2))

    def __getitem__(self, span: slice) -> "NormalRules":
        return NormalRules(self.learner, self.parameters.map(lambda each: each[span]))

    def model(self, index: int) -> Classifier:
        return _with_classes(self.learner.truth, *(each[index] for each in self.parameters[:3]))

    def decide(self, x: np.ndarray) -> np.ndarray:
        rules, step = self.parameters.map(lambda each: each[:, None]), BLOCK_NUMBERS // self.parameters.means.size + 1
        return np.hstack([self.learner.decide(rules, x[:, span])[:, 0] for span in spans(x.shape[1], step)])

    def exact_risks(self, truth: Classifier) -> np.ndarray:
        if truth.family.offers("support"):
            # Enumeration decides on the host.
            return np.array([np.nan if bad else exact_risk(self.model(b), truth) for b, bad in enumerate(self.failed)])
        if not are_gaussian(truth):
            return self._risks(truth)
        # As stacks, they share one compiled function with the plug-in estimate.
        means, cov = normals_of(truth)
        return self._risks(truth, truth.priors[None], means[None], cov.reshape(1, -1, *cov.shape[-2:]))

    def plug_in_risks(self, priors: Any) -> np.ndarray:
        own = self.parameters
        return self._risks(self.learner.truth, own.priors if priors is None else priors[None], own.means, own.cov)

    def _risks(self, truth: Classifier, *true_stacks: np.ndarray) -> np.ndarray:
        risks, fitted, zero_one = np.full(len(self.failed), np.nan), ~self.failed, has_zero_one_loss(truth)
        priors, means, cov, whitening = self.parameters
        if zero_one and true_stacks and truth.n_classes == 2 and cov.shape[1] == 1:
            slopes = (whitening[:, 0].mT @ (whitening[:, 0] @ np.diff(means, axis=1).mT))[..., 0]
            centred = true_stacks[0], true_stacks[1] - means.mean(1, keepdims=True), true_stacks[2]
            return linear_errors(slopes, np.diff(safe_log(priors))[:, 0], *centred)
        stacks = [np.broadcast_to(each, (len(risks), *each.shape[1:])) for each in (priors, means, cov, *true_stacks)]
        if fitted.any():
            with suppress(NoExactFormError):
                risks[fitted] = self.learner.traced(_risks, zero_one, truth, *(stack[fitted] for stack in stacks))
        return risks
