"""Many classes, and more features than rows: the same answers as from a full scatter for each class."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jbayes as jb
from jbayes.data import batch_moments
from jbayes.data import moments as moments_module
from jbayes.data import summary as summary_module
from jbayes.densities.normal import completion, expected_moments
from jbayes.engine import plan
from jbayes.sklearn import BayesClassifier
from tests.memory import peak_bytes


def fit(*arguments, **options):
    return jb.fit(*arguments, **options, details=True)


def rows(n=24, d=60, n_classes=3, seed=0, holes=0.0):
    """Correlated features in wild units, and classes of unequal size and spread."""
    rng = np.random.default_rng(seed)
    y = np.concatenate([np.arange(n_classes), rng.integers(n_classes, size=n - n_classes)])
    x = rng.normal(size=(n, 3)) @ rng.normal(size=(3, d)) + rng.normal(size=(n, d)) * (1 + y[:, None] % 2)
    x = (x + rng.normal(size=(n_classes, d))[y] / 2 + 50) * np.logspace(-3, 3, d)
    return np.where(rng.random(x.shape) < holes, np.nan, x), y


@pytest.fixture
def dense(monkeypatch):
    """Calls a function with every scatter written out."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(moments_module, "_MOST_NARROW_FEATURES", np.inf)
            return function(*arguments, **options)

    return call


def assert_same_normals(found, expected, atol=1e-9):
    scales = expected.deviations().max(0)
    assert_allclose(found.means / scales, expected.means / scales, atol=atol)
    assert_allclose(found.cov / scales / scales[:, None], expected.cov / scales / scales[:, None], atol=atol)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_pooled_scatter_is_the_sum_of_the_classes_own(weighted, monkeypatch):
    monkeypatch.setattr(summary_module, "_MOST_UNPOOLED", 400 * 81)
    monkeypatch.setattr(batch_moments, "_CHUNK_NUMBERS", 1 << 13)
    x, y = rows(5000, 9, 1400)
    y[-300:], x[5, 2] = 3, np.nan
    weights = np.random.default_rng(0).integers(1, 4, len(y)) if weighted else np.ones(len(y), int)
    repeated = pd.DataFrame(x.repeat(weights, 0), y.repeat(weights)).dropna()
    within = (repeated - repeated.groupby(level=0).transform("mean")).to_numpy()
    # Sorted, so that each batch brings new classes.
    batches = np.array_split(np.argsort(y, kind="stable"), 7)
    total = sum(
        jb.summarize(x[own], y[own], "lda", weights=weights[own] if weighted else None) for own in batches
    ).moments
    for found in (total, jb.moments(x, y, weights if weighted else None, pooled=True)):
        assert_allclose(found.pooled_scatter, within.T @ within, rtol=1e-9)
        assert_allclose(found.squares.sum(0), (within**2).sum(0), rtol=1e-9)
    with pytest.raises(AttributeError, match="read pooled_scatter"):
        _ = total.scatter
    with pytest.raises(ValueError, match="does not hold what 'qda' needs"):
        jb.fit(total, density="qda")


@pytest.mark.slow
def test_pooled_moments_in_a_trace_and_by_the_gpus_plan(x64, monkeypatch):
    x, y = rows(200, 5, 9, holes=0.02)
    weights = np.arange(200) % 3 / 2
    expected = jb.moments(x, y, weights).scatter.sum(0)
    traced = jax.jit(lambda x: jb.moments(x, y, weights, pooled=True))(x)
    assert_allclose(traced.pooled_scatter, expected, rtol=1e-9)
    monkeypatch.setattr(batch_moments, "_FEWEST_GPU_NUMBERS", 0)
    with plan.forced(True):
        assert_allclose(jb.moments(x, y, weights, pooled=True).pooled_scatter, expected, rtol=1e-9)


@pytest.mark.parametrize(("kind", "d", "n_classes", "holes"), [("lda", 4, 11, 0.15), ("qda", 9, 2, 0.3)])
def test_em_reaches_the_maximum_of_the_likelihood(kind, d, n_classes, holes, monkeypatch):
    monkeypatch.setattr(expected_moments, "_CHUNK_NUMBERS", 0)
    monkeypatch.setattr(expected_moments, "_FEWEST_CHUNK_ROWS", 400)
    x, y = rows(900, d, n_classes, holes=holes)
    density = fit(x, y, kind, ddof=0, shrinkage=0, profile=False)[0].density
    # The score equations, row by row.
    scales = density.deviations()[0]
    covs = density.cov.reshape(-1, d, d) / scales / scales[:, None]
    of_means, of_cov = np.zeros((n_classes, d)), np.zeros_like(covs)
    for row, label in zip((x - density.means[y]) / scales, y, strict=True):
        seen = np.flatnonzero(~np.isnan(row))
        precision = np.linalg.inv(covs[label % len(covs)][np.ix_(seen, seen)])
        of_means[label, seen] += (pull := precision @ row[seen])
        of_cov[label % len(covs)][np.ix_(seen, seen)] += np.outer(pull, pull) - precision
    assert max(abs(of_means).max(), abs(of_cov).max()) < 1e-4


@pytest.mark.parametrize("holes", [0, 0.0005])
def test_many_classes_take_no_matrix_each(holes):
    x, y = rows(1500, 100, 500, holes=holes)
    assert peak_bytes(lambda: fit(x, y, "lda")) < 8 * 500 * 100**2 / 2


@pytest.mark.parametrize("density", ["lda", "qda"])
@pytest.mark.parametrize(
    "options",
    [{}, {"shrinkage": 0.2, "ddof": 0}, {"shrinkage": 1}, {"shrinkage": "ledoit-wolf"}, {"pooling": 0.4}],
    ids=str,
)
def test_a_low_rank_fit_is_the_dense_fit(dense, density, options):
    for seed, weights in enumerate([None, np.arange(1, 25) % 5 + 0.5]):
        x, y = rows(seed=seed)
        # A constant, a feature that only the class decides, and one that is constant in one class.
        x[:, 4], x[:, 7], x[y == 1, 9] = 3.0, y, 1.0
        (model, said), (plain, expected) = (
            call(fit, x, y, density, weights=weights, **options) for call in (lambda f, *a, **k: f(*a, **k), dense)
        )
        assert (type(model.density), type(plain.density)) == (jb.LowRankGaussian, jb.Gaussian)
        assert_same_normals(model.density, plain.density)
        for own, other in zip(said[:6], expected[:6], strict=True):
            assert_allclose(own, other, rtol=1e-8)
    with pytest.raises(ValueError, match="singular, and shrinkage is 0"):
        jb.fit(x, y, density, shrinkage=0)


@pytest.mark.parametrize("density", ["lda", "qda"])
@pytest.mark.parametrize("n", [3, 24, 90])
def test_batches_of_few_rows_add_up(dense, density, n, monkeypatch):
    monkeypatch.setattr(summary_module, "_MOST_UNPOOLED", 0)
    x, y = rows(n)
    frame = pd.DataFrame(x).add_prefix("x").assign(site=np.array(list("abc"))[np.arange(n) // 2 % 3], y=y)
    total = sum(jb.summarize(frame[start : start + 5], "y", density) for start in range(0, n, 5))
    found, expected = fit(total)[0].density.density, dense(fit, frame, "y", density)[0].density.density
    assert isinstance(found, jb.LowRankGaussian) == (n < 60)
    assert_same_normals(found, expected)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("d", [5, 60])
def test_moments_in_every_form_merge_classes(dense, pooled, d):
    x, y = rows(24, d, 4)
    found, expected = jb.moments(x, y, pooled=pooled).relabelled("baba"), dense(jb.moments, x, 1 - y % 2)
    assert_allclose(found.pooled_scatter, expected.scatter.sum(0), rtol=1e-8)
    assert_allclose(found.squares, expected.squares, rtol=1e-9)
    if not pooled:
        assert_allclose(found.scatter, expected.scatter, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("density", ["lda", "qda"])
def test_holes_are_filled_about_as_em_fills_them(dense, density):
    x, y = rows(d=150, holes=0.02)
    if density == "lda":
        x[y == 2, 5] = np.nan
    found, expected = (
        call(x, y, density, shrinkage=0.5)[0].density for call in (fit, lambda *a, **k: dense(fit, *a, **k))
    )
    assert isinstance(found, jb.LowRankGaussian)
    assert_same_normals(found, expected, atol=0.3)
    scales = expected.deviations().max(0)
    assert np.std((found.cov - expected.cov) / scales / scales[:, None]) < 0.02
    assert np.std((found.means - expected.means) / scales) < 0.02


def test_filled_cells_are_their_own_conditional_means():
    rng, y, weights = np.random.default_rng(0), np.arange(12) % 2, np.arange(12) % 3 + 1.0
    holes = rng.random((12, 40)) < 0.1
    z = np.where(holes, 0, rng.normal(size=(12, 2)) @ rng.normal(size=(2, 40)) + rng.normal(size=(12, 40)))
    for _ in range(12):
        completion.fill_holes(moments_module.KeptRows(z, weights, y), holes, lambda _: (0.5, 0.7))
    z -= np.array([np.average(z[y == label], 0, weights[y == label]) for label in (0, 1)])[y]
    cov = 0.5 * (z.T * weights) @ z / weights.sum() + 0.7 * np.eye(40)
    for row, absent in zip(z, holes, strict=True):
        assert_allclose(
            row[absent], cov[absent][:, ~absent] @ np.linalg.solve(cov[~absent][:, ~absent], row[~absent]), atol=1e-5
        )


@pytest.mark.parametrize("density", ["lda", "qda"])
def test_no_matrix_of_features_by_features(density):
    x, y = rows(12, 3000, holes=0.01)
    assert peak_bytes(lambda: fit(x, y, density)[0].density.kernel(np.dtype(float), False)) < 3000**2


@pytest.mark.parametrize("density", ["lda", pytest.param("qda", marks=pytest.mark.slow)])
@pytest.mark.parametrize("n_holes", [0, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (15, 50))])
def test_likelihoods_and_typicality_against_scipy(density, n_holes):
    x, y = rows(10)
    model, new = fit(x, y, density)[0], rows(6, seed=1)[0]
    for row, seed in zip(new, range(6), strict=True):
        row[np.random.default_rng(seed).permutation(60)[:n_holes]] = np.nan
    found, scales = jb.score(model, new, ["log_likelihood", "typicality"]), model.density.deviations()[0]
    if 0 < n_holes <= 30:
        assert_allclose(model.density.log_prob_on_host(new).T, found.log_likelihood, rtol=1e-9)
    covs = np.broadcast_to(model.density.cov / scales / scales[:, None], (3, 60, 60))
    for index, row in enumerate(new):
        seen, tails = ~np.isnan(row), []
        for label, (mean, cov) in enumerate(zip(model.density.means, covs, strict=True)):
            gap, cov = ((row - mean) / scales)[seen], cov[seen][:, seen]
            expected = stats.multivariate_normal(cov=cov).logpdf(gap) - np.log(scales[seen]).sum()
            assert found.log_likelihood[index, label] == pytest.approx(expected, rel=1e-9)
            tails.append(stats.chi2.sf(gap @ np.linalg.solve(cov, gap), seen.sum()))
        assert found.typicality[index] == pytest.approx(max(tails), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("density", "folds"), [("lda", 3), ("lda", "loo"), ("qda", 3)])
def test_cross_validation_is_that_of_the_dense_fit(dense, density, folds):
    x, y = rows(18, 40)
    found, expected = (
        call(x, y, density, folds=folds, shrinkage=0.6).posterior
        for call in (jb.cross_validate, lambda *a, **k: dense(jb.cross_validate, *a, **k))
    )
    assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize("density", ["student", "mixture"])
def test_other_fits_still_get_full_covariances(dense, density):
    x, y = rows(12, 34, 2)
    jax.tree.map(assert_allclose, fit(x, y, density)[0], dense(fit, x, y, density)[0])


def test_a_pickled_estimator_holds_no_row():
    x, y = rows()
    estimator = BayesClassifier("lda", shrinkage=0.5).fit(x, y)
    assert x[0].tobytes() not in pickle.dumps(estimator)
    assert estimator.model_.density.factors.shape == (60, 21)


def test_moments_past_the_limit_are_refused_at_once():
    x = np.broadcast_to(np.float32(0), (3000, 2000))
    with pytest.raises(ValueError, match="300 classes and 2,000 features would take"):
        jb.fit(x, np.arange(3000) % 300, "qda")
