"""Validating and adjusting a model, and fits that transform, shrink or fill in, beside scikit-learn."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import stats
from sklearn import metrics
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer

import jbayes as jb
from bench.duels import Duel, largest_difference, print_duels
from bench.problems import overlapping_classes
from bench.scoring_peers import fastest, whole_or_in_chunks
from jbayes.engine.workers import core_count

_FEATURES, _CLASSES, _TEST_ROWS = 16, 4, 5000
_FALSE_ALARM = 0.01
# Where the estimators differ, jbayes's log loss on new rows may exceed the peer's by this much.
_LOG_LOSS_SLACK = 0.05


def _qda(**options: Any) -> QuadraticDiscriminantAnalysis:
    return QuadraticDiscriminantAnalysis(solver="eigen", **options)


def _problem(n: int, d: int = _FEATURES, n_classes: int = _CLASSES) -> tuple[np.ndarray, ...]:
    """Rows and labels to work on, and others to test on."""
    x, y = overlapping_classes(n + _TEST_ROWS, d, n_classes)
    return x[:n].astype(float), y[:n], x[n:].astype(float), y[n:]


def _excess_log_loss(x: np.ndarray, y: np.ndarray) -> Callable[[Any, Any], float]:
    return lambda ours, theirs: metrics.log_loss(y, ours.posterior(x)) - metrics.log_loss(y, theirs.predict_proba(x))


def _adjusting(n: int) -> Iterator[Duel]:
    x, y, other_x, other_y = _problem(n)
    model, peer = jb.fit(other_x, other_y, "qda", ddof=0), _qda().fit(other_x, other_y)
    posterior = fastest(whole_or_in_chunks(peer.predict_proba, _CLASSES), x)
    tempered = CalibratedClassifierCV(FrozenEstimator(peer), method="temperature")
    ours, gap = functools.partial(jb.calibrate, model, x, y), _excess_log_loss(x, y)
    yield Duel(f"calibrate, {n:,}", ours, [lambda: tempered.fit(x, y)], gap, 1e-4)

    def shifted_priors() -> np.ndarray:
        """Saerens, Latinne and Decaestecker's EM."""
        likelihoods, priors, last = posterior(x) / peer.priors_, peer.priors_, 0
        while abs(priors - last).max() > 1e-6:
            priors, last = priors * (1 / (likelihoods @ priors) @ likelihoods) / n, priors
        return priors

    ours = functools.partial(jb.adapt_priors, model, x)
    yield Duel(f"adapt_priors, {n:,}", lambda: ours().priors, [shifted_priors], largest_difference, 1e-4)

    loss, priors, chances = np.abs(np.subtract.outer(*[np.arange(_CLASSES)] * 2)), np.arange(1, 5) / 10, posterior(x)
    wrapped = jb.Classifier(jb.Posteriors(peer.priors_), priors=priors, loss=loss)

    def risks(rows: np.ndarray) -> np.ndarray:
        joint = rows * (priors / peer.priors_)
        return joint @ loss.T / (joint @ np.ones((_CLASSES, 1)))

    by_hand = functools.partial(fastest(whole_or_in_chunks(risks, _CLASSES), chances), chances)
    yield Duel(f"Posteriors, risks, {n:,}", lambda: wrapped.risk(chances), [by_hand], largest_difference, 1e-9)

    lda = jb.fit(other_x, other_y, "lda", ddof=0)
    solvers = (LinearDiscriminantAnalysis(solver=solver).fit(other_x, other_y) for solver in ("svd", "eigen"))
    projections = [functools.partial(fastest(whole_or_in_chunks(own.transform, _CLASSES - 1), x), x) for own in solvers]

    def spread_gap(ours: np.ndarray, theirs: np.ndarray) -> float:
        # The axes' signs are free, and one solver does not centre.
        return largest_difference(ours.std(0), theirs.std(0))

    yield Duel(f"transform, {n:,}", lambda: lda.transform(x), projections, spread_gap, 1e-3)

    detector, two = jb.fit(other_x, other_y % 2, "qda", ddof=0), _qda().fit(other_x, other_y % 2)
    binary, alarm = y % 2, fastest(whole_or_in_chunks(two.predict_proba, 2), x)

    def threshold() -> float:
        scores = alarm(x[binary == 0])[:, 1]
        place = len(scores) - int(stats.binom.ppf(0.05, len(scores), _FALSE_ALARM))
        return np.partition(scores, place)[place]

    def disagreement(ours: jb.Classifier, cut: float) -> float:
        return np.mean(ours.decide(x) != (alarm(x)[:, 1] > cut))

    capped = functools.partial(jb.operating_point, detector, x, binary, false_alarm=_FALSE_ALARM)
    yield Duel(f"operating_point, {n:,}", capped, [threshold], disagreement, 0.01)


def _validating(n: int) -> Iterator[Duel]:
    x, y, _, _ = _problem(n)
    folds = np.arange(n) % 5

    def by_peer(jobs: int) -> np.ndarray:
        held_out = cross_val_predict(_qda(), x, y, cv=PredefinedSplit(folds), method="predict_proba", n_jobs=jobs)
        metrics.confusion_matrix(y, held_out.argmax(1))
        metrics.log_loss(y, held_out), metrics.brier_score_loss(y, held_out)
        metrics.roc_auc_score(y, held_out, multi_class="ovr")
        return held_out

    ours = functools.partial(jb.cross_validate, x, y, "qda", folds=folds, ddof=0)
    peers = [functools.partial(by_peer, jobs) for jobs in (1, core_count())]
    yield Duel(f"cross_validate, {n:,}", lambda: ours().posterior, peers, largest_difference, 1e-9)


def _fit(name: str, problem: tuple[np.ndarray, ...], kind: str, peers: list[Any], **options: Any) -> Duel:
    x, y, *test = problem
    fits, ours = [functools.partial(peer.fit, x, y) for peer in peers], functools.partial(jb.fit, x, y, kind, **options)
    return Duel(f"{kind}, {name}, {len(x):,} x {x.shape[1]}", ours, fits, _excess_log_loss(*test), _LOG_LOSS_SLACK)


def _fitting(n: int) -> Iterator[Duel]:
    x, y, other_x, other_y = _problem(n)
    scores = make_pipeline(QuantileTransformer(n_quantiles=100, output_distribution="normal"), _qda())
    yield _fit("normal scores", (np.sinh(x), y, np.sinh(other_x), other_y), "qda", [scores], transform="normal_scores")

    holed = np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x), y, other_x, other_y
    yield _fit("5% missing", holed, "naive", [make_pipeline(SimpleImputer(), GaussianNB())])
    # Before scikit-learn 1.10 it is experimental.
    import sklearn.experimental.enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    # One round of regressions, where its default is ten.
    imputer = IterativeImputer(LinearRegression(), max_iter=1)
    yield _fit("5% missing", holed, "lda", [make_pipeline(imputer, LinearDiscriminantAnalysis(solver="lsqr"))])
    yield _fit("5% missing", holed, "qda", [make_pipeline(imputer, _qda())])


def _shrinking(n: int, d: int) -> Iterator[Duel]:
    problem, lda = _problem(n, d), functools.partial(LinearDiscriminantAnalysis, solver="lsqr")
    # It shrinks by another amount than the peer, so its gap is a result and no disagreement.
    yield _fit("default shrinkage", problem, "lda", [lda(shrinkage="auto")])._replace(tolerance=np.inf)
    yield _fit("default shrinkage", problem, "qda", [_qda(shrinkage="auto")])
    yield _fit("Ledoit-Wolf", problem, "lda", [lda(shrinkage="auto")], shrinkage="ledoit-wolf")
    yield _fit("shrinkage 0.3", problem, "lda", [lda(shrinkage=0.3)], shrinkage=0.3)


def _duels(quick: bool) -> Iterator[Duel]:
    for duels in (_adjusting, _validating, _fitting):
        for n in (2000,) if quick else (2000, 200_000):
            yield from duels(n)
    for n, d in [(120, 50)] if quick else [(120, 50), (2000, 400)]:
        yield from _shrinking(n, d)


def run(quick: bool) -> bool:
    return print_duels(f"Rows of {_FEATURES} features and {_CLASSES} classes, in ms.", _duels(quick), quick)
