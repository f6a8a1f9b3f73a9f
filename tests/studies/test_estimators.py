"""Each estimator against a plain loop on the same rows, folds and bootstrap samples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB

import jbayes as jb
from jbayes.densities.registry import choose_fitter
from jbayes.engine.workers import in_float64
from jbayes.fitting.folds import stratified_folds
from jbayes.persistence.toml import ModelConfig
from jbayes.studies.draws import Draws, Rows, Stream
from jbayes.studies.estimators import bootstrap_weights
from jbayes.studies.normal_rules import NormalLearner
from jbayes.studies.rda import Rda
from jbayes.studies.rules import Learner
from jbayes.studies.stacks import left_out_moments, weighted_moments

NAMES = ["resubstitution", "loo", "2x3-fold", "bootstrap-loo", "bootstrap-632", "bootstrap", "bootstrap-optimism"]
SEED, RESAMPLES = 3, 6
TWO = {
    "density": {"family": "gaussian", "means": [[0, 0], [1, 0.5]], "cov": [[1, 0.3], [0.3, 2]]},
    "priors": [0.6, 0.4],
}
THREE = {"density": {"family": "diagonal_gaussian", "means": np.eye(3).tolist(), "variances": [[1, 2, 1]] * 3}}
COSTLY = TWO | {"loss": [[0, 3], [1, 0]], "reject_cost": 0.6}
BITS = {"density": {"family": "bernoulli", "p": [[0.1, 0.5, 0.2], [0.2, 0.9, 0.7]]}}


def by_loops(train, loss, x, y, priors, number):
    """`train(x, y)` gives a function that decides. `priors` weigh the classes, unless they are None."""
    rows, classes = np.arange(len(y)), range(y.max() + 1)

    def losses(taken):
        return loss[train(x[taken], y[taken])(x), y]

    def mean(values, kept=rows):
        if priors is None:
            return values[kept].mean()
        return sum(priors[j] * values[kept][y[kept] == j].mean() for j in classes)

    apparent, loo = mean(losses(rows)), mean(np.array([losses(rows != i)[i] for i in rows]))
    rng, k_fold = np.random.default_rng([SEED, number, Stream.FOLDS, 3]), []
    for _ in range(2):
        fold_of = stratified_folds(y, 3, rng)
        k_fold.append(mean(np.choose(fold_of, [losses(fold_of != fold) for fold in range(3)])))
    missed, optimism = [[] for _ in rows], []
    for spots in np.random.default_rng([SEED, number, Stream.BOOTSTRAP]).random((RESAMPLES, len(y))):
        taken = np.array([rows[y == j][int(spot * sum(y == j))] for j, spot in zip(y, spots, strict=True)])
        own = losses(taken)
        optimism.append(mean(own) - mean(own, taken))
        for i in np.setdiff1d(rows, taken):
            missed[i].append(own[i])
    out = mean(np.array([np.mean(own or 0) for own in missed]), np.flatnonzero(list(map(len, missed))))
    chance = mean(np.array([mean(loss[action, y]) for action in train(x, y)(x)]))
    capped = min(out, chance)
    overfitting = (capped - apparent) / (chance - apparent) if capped > apparent else 0
    weight = 0.632 / (1 - 0.368 * overfitting)
    mixed = 0.368 * apparent + 0.632 * out, (1 - weight) * apparent + weight * capped
    return apparent, loo, np.mean(k_fold), out, *mixed, apparent + np.mean(optimism)


def check(truth, fit, sizes, train, replicates=2):
    study = {"kind": "grid", "seed": SEED, "truth": truth, "fit": fit, "replicates": replicates, "n": 100}
    study |= {"estimators": NAMES, "resamples": RESAMPLES, "each_replicate": True, "method": "count"}
    study["rows_per_class" if isinstance(sizes, tuple) else "rows"] = sizes
    table, model = jb.run_study(study).table.to_pandas(), ModelConfig(**truth).build()
    rows = in_float64(lambda: Draws(SEED, range(replicates)).rows(model, sizes))
    priors = model.priors if isinstance(sizes, tuple) else None
    expected = [by_loops(train, model.loss_matrix, rows.x[b], rows.y[b], priors, b) for b in range(replicates)]
    assert_allclose(table[NAMES], expected, rtol=1e-12)
    return table, rows


def by_sklearn(estimator):
    return lambda x, y: estimator.fit(x, y).predict


def by_fit(density, **options):
    return lambda x, y: jb.fit(x, y, density, details=True, **options)[0].decide


def test_lda_with_unbalanced_classes_against_scikit_learn():
    # With ddof = 1 the covariance does not depend on the priors, as that of scikit-learn's other solvers does.
    estimator = LinearDiscriminantAnalysis(priors=[0.5, 0.5])
    check(TWO, {"density": "lda", "shrinkage": 0, "priors": [0.5, 0.5]}, (7, 12), by_sklearn(estimator))


def test_lda_with_random_classes_against_scikit_learn():
    fit = {"density": "lda", "shrinkage": 0, "ddof": 0, "priors": "estimated"}
    rows = check(TWO, fit, 24, by_sklearn(LinearDiscriminantAnalysis(solver="lsqr")), replicates=3)[1]
    assert len(set(rows.counts[:, 0])) > 1


@pytest.mark.slow
def test_many_features_against_scikit_learn():
    truth = {"density": {"family": "gaussian", "means": [[0] * 50, [0.3] * 50], "cov": np.eye(50).tolist()}}
    fit = {"density": "lda", "shrinkage": 0, "ddof": 0, "priors": "estimated"}
    check(truth, fit, (45, 70), by_sklearn(LinearDiscriminantAnalysis(solver="lsqr")))


@pytest.mark.slow
@pytest.mark.parametrize("density", ["qda", "naive"])
def test_three_classes_against_scikit_learn(density):
    estimator = QuadraticDiscriminantAnalysis(tol=0) if density == "qda" else GaussianNB(var_smoothing=0)
    fit = {"density": density, "shrinkage": 0, "ddof": 0, "priors": "estimated"}
    check(THREE, fit, (14, 12, 16), by_sklearn(estimator))


@pytest.mark.parametrize(
    ("truth", "fit", "sizes"),
    [
        (TWO, {"density": "lda", "shrinkage": "ledoit-wolf"}, (5, 6)),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (COSTLY, {"density": "lda", "shrinkage": 0.4}, (9, 6)),
                (THREE, {"density": "qda", "shrinkage": 0.2, "pooling": 0.3}, (4, 6, 5)),
                (THREE, {"density": "naive", "shrinkage": 0.2, "pooling": 0.3}, 21),
                # The fit to all rows needs no shrinkage, and those without a fold do.
                (THREE, {"density": "qda", "pooling": 0.5}, (12, 12, 13)),
                (TWO, {"density": "lda"}, (4, 5)),
                (BITS, {"density": "bernoulli"}, (6, 8)),
            ]
        ),
    ],
)
def test_against_refitting(truth, fit, sizes):
    model = ModelConfig(**truth).build()
    check(truth, fit, sizes, by_fit(**fit, priors=model.priors, loss=model.loss, reject_cost=model.reject_cost))


def test_the_true_and_plug_in_errors_of_lda_are_normal_tails():
    study = {"kind": "grid", "truth": TWO, "fit": {"density": "lda"}, "rows_per_class": [9, 14], "replicates": 70}
    table = jb.run_study(study | {"estimators": "plug-in", "each_replicate": True}).table.to_pandas()
    truth = ModelConfig(**TWO).build()
    x = in_float64(lambda: Draws(0, range(70)).rows(truth, (9, 14))).x

    def error(slopes, cut, means, cov):
        return stats.norm.cdf((means @ slopes - cut) * [1, -1] / np.sqrt(slopes @ cov @ slopes)) @ [0.6, 0.4]

    for own, row in zip(x, table.itertuples(index=False), strict=True):
        means, cov = np.array([own[:9].mean(0), own[9:].mean(0)]), (8 * np.cov(own[:9].T) + 13 * np.cov(own[9:].T)) / 21
        slopes = np.linalg.solve(cov, means[1] - means[0])
        rule = -slopes, -slopes @ means.mean(0) - np.log(0.6 / 0.4)
        expected = 1 - error(*rule, truth.density.means, truth.density.cov), 1 - error(*rule, means, cov)
        assert_allclose(row[2:], expected, rtol=1e-9)
    assert set(table.method) == {"exact"}


@pytest.mark.parametrize("resamples", [2, 9])
def test_the_moments_of_resamples_keep_constants_and_survive_outliers(resamples):
    rng = np.random.default_rng(resamples)
    x, y = rng.normal(size=(2, 9, 3)) + 1e6, np.array([[0] * 4 + [1] * 5, [0] * 6 + [1] * 3])
    x[0, 0, 0], x[1, 1:, 2] = 1e15, 0.1
    rows, weights = Rows(x, y, np.array([[4, 5], [6, 3]])), rng.integers(1, 3, (2, resamples, 9))
    weights[:, 0, 0] = 0
    ((_, left_out),) = left_out_moments(rows)
    for found, given in (weighted_moments(rows, weights), weights), (left_out, [1 - np.eye(9)] * 2):
        for b, r in np.ndindex(found.counts.shape[:2]):
            expected = jb.moments(x[b], y[b], given[b][r])
            assert_allclose(found.means[b, r], expected.means, rtol=1e-9)
            assert_allclose(found.scatter[b, r], expected.scatter, rtol=1e-5)
        assert not found.scatter[1, 0, :, 2].any()


def rda_by_definition(x, y, pooling, shrinkage):
    groups, cov = [x[y == j] for j in range(3)], []
    scatters = [len(own) * np.cov(own.T, ddof=0) for own in groups]
    for own, scatter in zip(groups, scatters, strict=True):
        mixed = ((1 - pooling) * scatter + pooling * sum(scatters)) / ((1 - pooling) * len(own) + pooling * len(x))
        cov.append((1 - shrinkage) * mixed + shrinkage * np.trace(mixed) / len(mixed) * np.eye(len(mixed)))
    return np.array([own.mean(0) for own in groups]), np.array(cov)


@pytest.mark.parametrize("seed", range(3))
def test_rda_chooses_as_refitting_would(seed):
    rng, y, priors = np.random.default_rng(seed), np.repeat(range(3), [4, 9, 7]), np.array([0.2, 0.5, 0.3])
    x = rng.normal(size=(20, 5)) * (1 + y[:, None]) * [1, 2, 3, 1, 1] + 2 * np.eye(5)[y]
    poolings, amounts, errors = [1, 0.3, 0], [1, 0.4, 1e-8], {}
    for amount in amounts:
        for pooling in poolings:
            wrong = []
            for i in range(20):
                means, cov = rda_by_definition(np.delete(x, i, 0), np.delete(y, i), pooling, amount)
                distances = ((x[i] - means) * np.linalg.solve(cov, (x[i] - means)[..., None])[..., 0]).sum(1)
                wrong.append((distances + np.linalg.slogdet(cov)[1] - 2 * np.log(priors)).argmin() != y[i])
            errors[pooling, amount] = round(priors @ (np.bincount(y, wrong) / np.bincount(y)), 12)
    fitter, moments = Rda(pooling=poolings, shrinkage=amounts, priors=priors), jb.moments(x, y)
    found = [fitter._errors(x, moments.counts, moments.means, moments.scatter, p, np.array(amounts)) for p in poolings]
    assert_allclose(np.transpose(found).ravel(), list(errors.values()), rtol=1e-9)
    cov = rda_by_definition(x, y, *min(errors, key=errors.get))[1]
    assert_allclose(np.broadcast_to(jb.fit(x, y, fitter).density.cov, cov.shape), cov, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("density", "shrinkage", "pooling"), [("lda", 0.3, 0), ("qda", "auto", 0), ("qda", 0.2, 0.5), ("naive", "auto", 0)]
)
def test_stacked_fits_equal_single_ones_on_awkward_rows(density, shrinkage, pooling):
    """Too few rows, and features that are constant, redundant or far from 0, in all rows or only in a resample."""
    rng, truth = np.random.default_rng(0), jb.Classifier(jb.Gaussian(np.eye(2, 5), np.eye(5)))
    arguments = choose_fitter(density, {"shrinkage": shrinkage, "pooling": pooling}), truth, np.array([0.45, 0.55])
    for sizes in (2, 3), (4, 5), (22, 25):
        y = np.tile(np.repeat([0, 1], sizes), (5, 1))
        x = rng.normal(size=(*y.shape, 5)) + y[..., None]
        x[1, :, 0], x[2, :, 4], x[3, 1:, 2], x[4] = 3, x[2, :, 0] - x[2, :, 1], 0, 1e6 + x[4] * [1e-2, 1, 1, 1, 1e4]
        rows = Rows(x, y, np.tile(sizes, (5, 1)))
        weights = bootstrap_weights(rows, rng.random((5, 6, sum(sizes))))
        stacked, single = (
            in_float64(lambda own=kind(*arguments): [own.refit(rows, weights), own.leave_one_out(rows)[:, None]])  # noqa: B008, B023
            for kind in (NormalLearner, Learner)
        )
        np.testing.assert_array_equal(np.hstack(stacked), np.hstack(single))


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("df", [None, 4.0, [1.5, 9.0]])
def test_rows_follow_the_truth_whoever_draws_them(df, shared):
    means, scales = np.array([[0, 1.0], [5, -2]]), np.array([[[2, 1.2], [1.2, 1]], [[1, -2.5], [-2.5, 9]]])
    scale = scales[0] if shared else scales
    truth = jb.Classifier(jb.Gaussian(means, scale) if df is None else jb.StudentT(means, scale, df))
    x, y, _ = Draws(0, range(40)).rows(truth, (200, 300))
    assert np.array_equal(Draws(0, range(13, 21)).rows(truth, (200, 300)).x, x[13:21])
    for j in (0, 1):
        gaps = x[y == j] - means[j]
        squared = (gaps @ np.linalg.inv(scales[0 if shared else j]) * gaps).sum(1)
        law = stats.chi2(2) if df is None else stats.f(2, np.broadcast_to(df, 2)[j], scale=2)
        assert stats.kstest(squared, law.cdf).pvalue > 1e-3
