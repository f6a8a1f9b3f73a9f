"""Each row's posterior from fits that did not see it, and the report on those, with intervals that allow for it."""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jbayes.arrays import divide
from jbayes.data.batch import Batch
from jbayes.data.columns import CellError
from jbayes.data.patches import numbered, patches_of
from jbayes.data.summary import Summarizing, Summary
from jbayes.decision.classifier import Classifier
from jbayes.decision.host import compute_on_host
from jbayes.decision.rule import INVALID
from jbayes.decision.scoring import Scorer
from jbayes.densities.fitter import Fitter
from jbayes.densities.reductions import LogLikelihoods, finite_scores
from jbayes.engine.blas import map_numpy
from jbayes.evaluation.measured import Evaluating, Evaluation
from jbayes.evaluation.probabilities import Reliability
from jbayes.evaluation.report import Estimate
from jbayes.fitting.fit import fit_summary
from jbayes.fitting.folds import OVERLAP, Folds, resample, single_rows
from jbayes.fitting.leave_one_out import closed_form
from jbayes.support import limits
from jbayes.support.labels import listing
from jbayes.support.reprs import brief

LEAVE_ONE_OUT, BOOTSTRAP = "loo", "bootstrap"
_RESAMPLES = 50


@brief
@dataclass(frozen=True)
class CrossValidation(Evaluation):
    """An `Evaluation` on held-out rows. With repeats, the counts are means over them.

    Attributes:
        posterior: (n, C), each row's from the fits that did not see it, averaged over repeats. It is NaN for a row
            that has none. `tune` does not keep it.
        n_effective: the number of independent rows that the intervals take these rows to be worth.

    Examples:
        >>> import jbayes as jb
        >>> report = jb.cross_validate([[0.0], [1.0], [2.0], [5.0], [3.4], [7.0]], [0, 0, 0, 1, 1, 1], "lda", folds=3)
        >>> print(report.posterior.shape, report.n_effective)
        (6, 2) 3.0
    """

    posterior: np.ndarray | None
    n_effective: float

    @property
    def _worth(self) -> float:
        return self.n_effective / self.n


class Trial(NamedTuple):
    """A fitter, the arguments for its `Classifier`, and a policy as for `evaluate`."""

    fitter: Fitter
    arguments: dict[str, Any]
    policy: Mapping[str, Any] | None = None

    @property
    def fits_priors(self) -> bool:
        return self.arguments.get("priors") is None and (self.policy or {}).get("priors") is None

    @property
    def policy_key(self) -> tuple[Any, ...]:
        """Equal for trials that were given the very same arguments and policy."""
        return id(self.policy), *((name, id(value)) for name, value in self.arguments.items())

    def stand_in(self, classes: Sequence[Any]) -> Classifier:
        """A model that makes this trial's decisions from the `scores` of any of its fits."""
        return Classifier(LogLikelihoods(len(classes)), classes=classes, **self.arguments)

    def scores(self, training: Summary, rows: Batch) -> np.ndarray:
        """Log posteriors, under the fit's priors if it sets them, and else under equal ones."""
        equal = {} if self.fits_priors else {"priors": np.full(len(rows.classes), 1 / len(rows.classes))}
        model = fit_summary(training, self.fitter, equal)[0]
        x = dataclasses.replace(rows, levels=model.family.levels).rows
        return compute_on_host(model, frozenset(["log_posterior"]), {"x": x}, missing=True)["log_posterior"]


class _Round(NamedTuple):
    """The rows that one repeat held out, and their scores."""

    rows: np.ndarray | slice
    scores: np.ndarray


class Validator:
    """Splits a batch as `cross_validate` describes."""

    def __init__(self, batch: Batch, folds: Any, repeats: int | None, seed: int) -> None:
        if not batch.usable().any():
            raise ValueError("there are no labelled rows to validate on")
        self.batch, self._folds, self._seed = batch, folds, seed
        self._method = folds if isinstance(folds, str) and folds in (LEAVE_ONE_OUT, BOOTSTRAP) else None
        random = self._method == BOOTSTRAP or isinstance(folds, int | np.integer)
        self.repeats = (_RESAMPLES if self._method == BOOTSTRAP else 1) if repeats is None else repeats
        if not isinstance(self.repeats, numbers.Integral) or self.repeats < 1:
            raise ValueError(f"`repeats=` is {repeats!r}, but must be a whole number of 1 or more")
        limits.REPEATS.check(int(self.repeats), "there would be")
        if self.repeats > 1 and not random:
            raise ValueError("these folds are not random, so `repeats=` would only repeat them: leave it out")
        if batch.groups is not None:
            groups: np.ndarray | None = numbered(batch.groups)
        else:
            groups = None if np.ndim(folds) else patches_of(batch).numbers
        self.groups: np.ndarray | None = groups
        units = np.arange(len(batch)) if groups is None else groups
        pairs = (units * len(batch.classes) + batch.codes)[batch.usable()]
        sizes = np.bincount(
            (pairs if groups is None else np.unique(pairs)) % len(batch.classes), minlength=len(batch.classes)
        )
        if few := [label for label, size in zip(batch.classes, sizes, strict=True) if size < 2]:
            raise ValueError(
                f"class {listing(few)} has fewer than 2 {'rows' if batch.groups is None else 'groups'}, so none can be "
                "held out: leave the class out"
            )
        if groups is not None and np.shape(folds) == units.shape:
            fold_of = np.unique(folds, return_inverse=True)[1]
            if len(np.unique(units * len(batch) + fold_of)) > units.max() + 1:
                raise ValueError("a group has rows in several of the given folds: give a number as `folds=`")

    def run(self, trials: Sequence[Trial], probabilities: bool = True) -> list[CrossValidation]:
        """Trials that need the same of the rows, which are therefore summarised once.

        Without `probabilities` the reports do not judge the posteriors.
        """
        batch, job = self.batch, Summarizing(trials[0].fitter.needs)
        whole = functools.cache(lambda: job.run(batch))
        try:
            if self._method == LEAVE_ONE_OUT and self.groups is None:
                rounds = [[self._leave_one_out(trial, whole()) for trial in trials]]
            else:
                rounds = [self._round(self._split(repeat), trials) for repeat in range(self.repeats)]
        except CellError:
            # The same error, with the row's place among all rows.
            whole()
            raise
        # Most trials decide alike, and so share a judge.
        judges = {key: _Judge(batch, trial, probabilities) for key, trial in {t.policy_key: t for t in trials}.items()}

        def judged(index: int) -> CrossValidation:
            trial, judge = trials[index], judges[trials[index].policy_key]
            report = judge.report([own[index] for own in rounds], self.groups)
            return judge.with_632_plus(report, trial.scores(whole(), batch)) if self._method == BOOTSTRAP else report

        return map_numpy(judged, range(len(trials)), len(batch) * len(batch.classes))

    def _split(self, repeat: int) -> Folds:
        seed = [self._seed, repeat] if repeat else self._seed
        if self._method == BOOTSTRAP:
            return resample(self.batch, seed, self.groups)
        return Folds(self.batch, self.groups if self._method else self._folds, seed, self.groups)

    def _round(self, folds: Folds, trials: Sequence[Trial]) -> list[_Round]:
        rows = np.concatenate(folds.members)
        pieces: list[list[np.ndarray]] = [[] for _ in trials]
        for training, held_out in folds.splits(trials[0].fitter.needs):
            counts = training.marginals.counts
            if absent := [label for label, count in zip(held_out.classes, counts, strict=True) if not count]:
                raise ValueError(f"one fold holds every row of class {listing(absent)}: choose other folds")
            score = functools.partial(Trial.scores, training=training, rows=held_out)
            for own, scores in zip(pieces, map_numpy(score, trials, math.prod(held_out.numbers.shape)), strict=True):
                own.append(scores)
        return [_Round(rows, np.concatenate(own)) for own in pieces]

    def _leave_one_out(self, trial: Trial, whole: Summary) -> _Round:
        batch = self.batch
        scores = closed_form(batch, whole.moments, trial.fitter)
        if trial.fits_priors:
            left = whole.marginals.counts - (batch.codes[:, None] == np.arange(len(batch.classes)))
            scores += np.log(left, where=~np.isnan(scores), out=np.zeros_like(scores))
        if len(refitted := np.flatnonzero(np.isnan(scores).any(1) & batch.usable())):
            scores[refitted] = self._round(single_rows(batch, refitted), [trial])[0].scores
        if len(unused := np.flatnonzero(~batch.usable())):
            scores[unused] = trial.scores(whole, batch.take(unused))
        return _Round(slice(None), scores)


class _Judge:
    """Turns one trial's scores into decisions under its policy, and those into a report."""

    def __init__(self, batch: Batch, trial: Trial, probabilities: bool) -> None:
        model = trial.stand_in(batch.classes)
        self._batch = dataclasses.replace(batch, categories={}, features=None)
        self._scorer = Scorer(model, ["decision", "log_posterior"], trial.policy)
        self._probabilities = probabilities
        self._job = Evaluating(model, trial.policy, trial.arguments.get("priors"))

    def _decide(self, rows: np.ndarray | slice, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Decisions and log posteriors for all rows, of which only `rows` mean anything."""
        every = np.zeros((len(self._batch), scores.shape[1]))
        every[rows] = finite_scores(scores.astype(np.float64))
        found = self._scorer.run(dataclasses.replace(self._batch, numbers=every))
        return found.decision, found.log_posterior

    def _tally(self, decided: tuple[np.ndarray, np.ndarray | None], shares: Any, **changes: Any) -> Any:
        weights = self._batch.weights if np.all(shares == 1) else self._batch.frequencies * shares
        return self._job.tally(dataclasses.replace(self._batch, weights=weights, **changes), *decided)

    def _report(self, tallies: Iterable[Any]) -> Evaluation:
        return self._job.report(functools.reduce(operator.add, tallies))

    def report(self, rounds: Sequence[_Round], groups: np.ndarray | None) -> CrossValidation:
        """Each row counts once, shared among the rounds that held it out."""
        batch, times = self._batch, np.zeros(len(self._batch))
        for rows, _ in rounds:
            times[rows] += 1

        tally: Any = 0
        # The design effect of groups is measured on the posteriors.
        posterior = np.zeros((len(batch), len(batch.classes))) if self._probabilities or groups is not None else None
        unknown = times == 0
        for rows, scores in rounds:
            shares = np.zeros(len(batch))
            shares[rows] = 1 / times[rows]
            decided = self._decide(rows, scores)
            tally += self._tally((decided[0], decided[1] if self._probabilities else None), shares)
            unknown |= decided[0] == INVALID
            if posterior is not None:
                posterior += shares[:, None] * np.exp(decided[1])
        report, weights = self._job.report(tally), batch.frequencies * (batch.usable() & ~unknown)
        # As in a fit, small weights count as many rows as their effective number.
        scale = max(1, weights.sum() / (weights**2).sum()) / OVERLAP
        if posterior is not None:
            posterior[unknown] = np.nan
            scale /= 1 if groups is None else _design_effect(posterior, batch.codes, weights, groups)
        fewer = self._job.report(tally.scaled(scale))
        figures = {name: _with_interval(own, getattr(fewer, name)) for name, own in vars(report).items()}
        if report.kappa < 0:
            # Holding a row out moves the fit away from it. Where there is little to learn, that alone can make the
            # estimate far worse than chance, which the fit to all rows is not.
            chance = self._by_chance(decided[0], shares)
            figures |= {name: _reaching(figures[name], getattr(chance, name).value) for name in ("error", "risk")}
        return CrossValidation(**figures, posterior=posterior, n_effective=fewer.n)

    def _by_chance(self, decisions: np.ndarray, shares: Any) -> Evaluation:
        """The report if these decisions were independent of the labels."""
        batch = self._batch
        shares = shares * batch.usable() * (decisions != INVALID)
        counted = shares > 0
        frequencies = np.bincount(batch.codes[counted], (batch.frequencies * shares)[counted], len(batch.classes))
        return self._report(
            self._tally((decisions, None), shares * frequency, codes=np.full(len(batch), index, batch.codes.dtype))
            for index, frequency in enumerate(frequencies / frequencies.sum())
        )

    def with_632_plus(self, report: CrossValidation, training_scores: np.ndarray) -> CrossValidation:
        """The .632+ estimates of error and risk, in place of those from the rows that each sample missed."""
        decisions = self._decide(slice(None), training_scores)[0]
        training, chance = self._report([self._tally((decisions, None), 1)]), self._by_chance(decisions, 1)

        def mixed(name: str) -> Estimate | None:
            missed: Estimate | None = getattr(report, name)
            if missed is None or not np.isfinite(missed.value):
                return missed
            value = float(mix_632_plus(getattr(training, name).value, missed.value, getattr(chance, name).value))
            return _reaching(missed, value)._replace(value=value, high=max(missed.high, value))

        return dataclasses.replace(report, error=mixed("error"), risk=mixed("risk"))  # type: ignore[arg-type]


def mix_632_plus(training: Any, missed: Any, chance: Any) -> Any:
    """Efron and Tibshirani's estimate, from the figures of the training rows and of those that samples `missed`.

    A bootstrap sample holds only 63.2% of the rows, so the second is too high, as the first is too low. They are mixed
    with a weight that goes from 0.632 to 1 as the fit goes from not overfitting at all to being no better than
    `chance`: decisions that are independent of the labels.
    """
    excess = np.minimum(missed, chance) - training
    overfitting = np.clip(divide(excess, chance - training), 0, 1)
    return training + 0.632 / (1 - 0.368 * overfitting) * excess


def _with_interval(figure: Any, other: Any) -> Any:
    if isinstance(figure, Reliability):
        return figure._replace(observed=_with_interval(figure.observed, other.observed))
    return other._replace(value=figure.value) if isinstance(figure, Estimate) else figure


def _reaching(estimate: Estimate, lower: float) -> Estimate:
    """With its interval stretched down to hold one as wide around a `lower` value, but not from above 0 to below."""
    if not lower < estimate.value < np.inf:
        return estimate
    low = estimate.low - (estimate.value - lower)
    return estimate._replace(low=max(low, 0.0) if min(estimate.low, lower) >= 0 else low)


def _design_effect(posterior: np.ndarray, codes: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float:
    """How many times the variance of a mean over the rows exceeds that of independent ones, given their groups.

    It is measured on the errors, and on the posterior of the true class, which also tells where errors are rare.
    Student's quantile allows for its being measured on few groups.
    """
    counted = weights > 0
    posterior, codes, weights, groups = (each[counted] for each in (posterior, codes, weights, groups))
    sizes, effects = np.bincount(groups, weights), []
    for values in (posterior.argmax(1) != codes, posterior[np.arange(len(codes)), codes]):
        deviations = values - np.average(values, weights=weights)
        within, between = weights @ deviations**2, (np.bincount(groups, weights * deviations) ** 2).sum()
        # With no spread to measure, every group may be one row repeated.
        effects.append(between / within if np.ptp(values.astype(float)) else (sizes**2).sum() / sizes.sum())
    freedom = max(np.count_nonzero(sizes) - 1, 1)
    unit = min(1, (weights**2).sum() / weights.sum())
    return max(1, max(effects) / unit) * (special.stdtrit(freedom, 0.975) / special.ndtri(0.975)) ** 2
