"""Fits of the families beyond the Gaussian, against SciPy and scikit-learn."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import naive_bayes
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KernelDensity
from threadpoolctl import threadpool_info

import jbayes as jb
from jbayes.densities.normal import em
from tests.oracles import KINDS

X, Y = load_iris(return_X_y=True)
COUNTS = np.random.default_rng(0).poisson(X / 2)
DATA = {"bernoulli": COUNTS > 1, "poisson": COUNTS, "multinomial": COUNTS, "categorical": COUNTS}
DENSITIES = [*DATA, "student", "kernel", "mixture"]


@pytest.mark.parametrize(
    ("density", "peer"),
    [
        ("bernoulli", naive_bayes.BernoulliNB),
        ("multinomial", naive_bayes.MultinomialNB),
        ("categorical", naive_bayes.CategoricalNB),
    ],
)
def test_count_families_equal_scikit_learn(density, peer):
    x, weights = DATA[density].clip(0, 2), np.linspace(0.5, 2, 150)
    expected = peer(alpha=0.5).fit(x, Y, sample_weight=weights).predict_proba(x)
    assert_allclose(jb.fit(x, Y, density, smoothing=0.5, weights=weights).posterior(x), expected, atol=1e-12)


def test_poisson_rates():
    sums = pd.DataFrame(COUNTS).groupby(Y).sum()
    assert_allclose(jb.fit(COUNTS, Y, "poisson").density.rates, (sums + 1) / 50)
    assert_allclose(jb.fit(COUNTS, Y, "poisson", smoothing=0).density.rates, sums / 50)


def test_a_zero_count_with_no_smoothing():
    model = jb.fit([[3, 0], [1, 1]], [0, 1], "multinomial", smoothing=0)
    assert_allclose(model.posterior([[2, 0], [2, 1]]), [[0.8, 0.2], [0, 1]])


def test_kernels_equal_scikit_learn_and_scipy():
    expected = [KernelDensity(bandwidth=0.4).fit(X[j == Y]).score_samples(X[j == Y]) for j in range(3)]
    assert_allclose(jb.fit(X, Y, "kernel", bandwidth=0.4).log_likelihood(X)[np.arange(150), Y], np.ravel(expected))
    scott = stats.gaussian_kde(X[:50, 0]).logpdf(X[:, 0])
    assert_allclose(jb.fit(X[:, :1], Y, "kernel").log_likelihood(X[:, :1])[:, 0], scott)


def test_student_equals_scipy_and_shrugs_off_an_outlier():
    x = stats.t(3, 10, 2).rvs((500, 1), random_state=0)
    density = jb.fit(x, np.zeros(500), "student").density
    # SciPy's default search stops short of the maximum.
    expected = stats.t.fit(x, 3, loc=10, scale=2)
    assert_allclose([density.df[0], density.means[0, 0], density.scale[0, 0, 0] ** 0.5], expected, rtol=1e-3)
    spoiled = X.copy()
    spoiled[0] = 1e9
    assert_allclose(jb.fit(spoiled, Y, "student").density.means[0], X[1:50].mean(0), atol=0.05)


def test_bic_finds_each_class_s_components_and_em_equals_scikit_learn():
    centres = np.array([[[0, 0], [5, 0], [0, 5]]] * 2, float)
    truth = jb.GaussianMixture(
        [[0.5, 0.3, 0.2], [1, 0, 0]], centres, np.broadcast_to([[1, 0.4], [0.4, 1]], (2, 3, 2, 2))
    )
    x, y = (np.asarray(each, float) for each in jb.Classifier(truth).sample(jax.random.key(0), [5000, 500]))
    model = jb.fit(x, y, "mixture")
    assert (model.density.weights > 0).sum(1).tolist() == [3, 1]
    peer = GaussianMixture(3, tol=1e-12, reg_covar=0, max_iter=1000, random_state=0).fit(x[:5000])
    assert_allclose(model.log_likelihood(x)[:, 0], peer.score_samples(x), atol=1e-3)


@pytest.mark.parametrize("density", DENSITIES)
def test_weights_batches_and_constant_columns(density):
    x, options = DATA.get(density, X), {"components": 1} if density == "mixture" else {}
    weights = np.random.default_rng(0).integers(0, 3, 150)
    expected = jb.fit(np.repeat(x, weights, 0), np.repeat(Y, weights), density, **options)
    batches = [slice(100, 150), slice(0, 1), slice(1, 100)]
    total = sum(jb.summarize(x[rows], Y[rows], density, weights=weights[rows]) for rows in batches)
    posterior = jb.score(expected, x).posterior
    assert_allclose(jb.score(jb.fit(total, density=density, **options), x).posterior, posterior, atol=1e-6)
    if density != "multinomial":
        wider = np.column_stack([np.ones(150), x])
        model, _ = jb.fit(wider, Y, density, weights=weights, details=True, **options)
        assert_allclose(jb.score(model, wider).posterior, posterior, atol=1e-6)


@pytest.mark.parametrize("density", ["student", "kernel", "mixture"])
def test_units_do_not_matter_and_a_class_may_have_one_row(density):
    x, y = np.vstack([X, [9, 9, 9, 9]]), np.append(Y, 3)
    moved = x * [1e-6, 1, 1e6, 0.01] + 5 * np.array([1e-3, 0, 0, 1])
    (plain, details), (other, _) = (jb.fit(rows, y, density, details=True) for rows in (x, moved))
    assert details.shrinkage.tolist() == [0, 0, 0, 1]
    assert_allclose(other.posterior(moved), plain.posterior(x), atol=1e-5)
    assert (plain.decide(x) == y).mean() > 0.96


def test_ledoit_wolf_equals_scikit_learn():
    residuals = X - pd.DataFrame(X).groupby(Y).transform("mean").to_numpy()
    expected = ledoit_wolf_shrinkage(residuals / residuals.std(0), assume_centered=True)
    assert_allclose(jb.fit(X * [1, 1e6, 1, 1], Y, "lda", shrinkage="ledoit-wolf", details=True)[1].shrinkage, expected)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_naive_mixes_numbers_and_categories(table):
    columns = {
        "word": np.array(list("xyz"))[COUNTS[:, 2].clip(0, 2)],
        "size": X[:, 0],
        "code": COUNTS[:, 3].clip(0, 1) + 7,
    }
    model = jb.fit(table(columns), Y, "naive", categorical=["code"], ddof=0)
    assert model.density.levels == (("x", "y", "z"), None, (7, 8))
    codes = COUNTS[:, 2:].clip(0, [2, 1])
    joint = naive_bayes.CategoricalNB().fit(codes, Y).predict_joint_log_proba(codes)
    joint += naive_bayes.GaussianNB(var_smoothing=0).fit(X[:, :1], Y).predict_joint_log_proba(X[:, :1])
    assert_allclose(jb.score(model, table(columns), ["log_likelihood"]).log_likelihood, joint + 2 * np.log(3))
    as_array = np.column_stack([codes[:, 0], X[:, 0], columns["code"]])
    assert_allclose(jb.score(model, as_array).posterior, model.posterior(as_array))


@pytest.mark.parametrize("kind", KINDS)
def test_a_thousand_features_have_no_floor(kind):
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    x = rng.normal(size=(40, 1000)) + 2 * y[:, None]
    log_posterior = jb.fit(x, y, kind, details=True)[0].log_posterior(x)
    assert np.isfinite(log_posterior).all()
    assert_array_equal(log_posterior.argmax(1), y)
    assert log_posterior.min(1).max() < -1000


def test_khan_has_more_features_than_rows(data):
    x, y, x_test, y_test = (
        pd.read_csv(data / f"islr/Khan_{part}.csv") for part in ("xtrain", "ytrain", "xtest", "ytest")
    )
    with pytest.warns(jb.FitWarning, match="was singular"):
        model = jb.fit(x, y["x"], "lda")
    assert np.isfinite(jb.score(model, x_test, ["log_posterior"]).log_posterior).all()
    assert jb.evaluate(model, x_test, y_test["x"]).n_errors <= 2


def test_text_columns_on_the_command_line(cli, data):
    loans = data / "german/german.data"
    cli("fit", loans, "--label", -1, "--density", "naive", "--categorical", 7, "-o", "model")
    frame = pd.read_csv(loans, sep=" ", header=None)
    expected = jb.fit(frame, "20", "naive", categorical=["7"])
    assert jb.load("model").density.levels == expected.density.levels
    assert (
        cli("evaluate", "model", loans, "--label", -1, "--json").json["n_errors"]
        == jb.evaluate(expected, frame, "20").n_errors
    )
    cli("sample", "model", "-n", 500, "--seed", 0, "-o", "drawn.csv")
    assert set(pd.read_csv("drawn.csv").iloc[:, 0]) == set(frame[0])
    assert "--density naive" in cli("fit", loans, "--label", -1, "--density", "poisson", "-o", "other", status=2).err


@pytest.mark.parametrize(
    ("x", "density", "options", "message"),
    [
        (COUNTS + 2, "bernoulli", {}, "feature 0 is .* in row 0.*must be 0 or 1"),
        (X, "poisson", {}, "is 5.1 in row 0"),
        (-X, "multinomial", {}, "must not be negative"),
        (X, "qda", {"df": 3}, "df does not apply to 'qda'"),
        (X, "mixture", {"components": 0}, "components is 0"),
        (jb.moments(X, Y), "mixture", {}, "does not hold what 'mixture' needs"),
    ],
)
def test_bad_input(x, density, options, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(x, None if isinstance(x, jb.Moments) else Y, density, **options)


def test_an_option_may_be_an_iterator():
    assert jb.fit(X, Y, "mixture", components=iter([2]), shrinkage=0.1).density.weights.shape == (3, 2)


def test_a_misspelt_option():
    with pytest.raises(TypeError, match="'shrink'"):
        jb.fit(X, Y, "qda", shrink=0.1)
    with pytest.raises(ValueError, match="no option 'shrink'"):
        jb.tune(X, Y, "qda", grid={"shrink": [0.1]})


def test_a_category_is_read_the_same_whatever_the_other_rows():
    model = jb.fit({"c": ["1", "2", "3+"] * 10, "y": list("abc") * 10}, "y", "naive")
    scores = jb.score(model, pd.DataFrame({"c": [1, 2, None, 0]}), ["label", "n_missing"])
    assert scores.label[:2].tolist() == ["a", "b"]
    assert scores.n_missing.tolist() == [0, 0, 1, 1]
    assert jb.score(model, np.array([[1], [2]])).label.tolist() == ["b", "c"]


def test_pandas_columns():
    frame = pd.DataFrame({"Unnamed: 0": range(150), "bin": pd.cut(X[:, 2], 3), "size": X[:, 0], "y": Y})
    model = jb.fit(frame, frame["y"], "naive")
    assert model.features == ("bin", "size")
    assert jb.evaluate(model, frame, "y").error.value < 0.1
    assert jb.fit(frame[["size"]], frame["size"] > 6).features == ("size",)
    for labels in (pd.array([2**60 + 1, 2**60 + 2, None] * 50, "Int64"), pd.Categorical([1, 2, None] * 50)):
        assert repr(jb.fit(X, labels, details=True)[0].classes) == repr((int(labels[0]), int(labels[1])))


def test_sparse_counts_and_a_count_that_is_always_zero():
    expected = jb.fit(COUNTS[:110], Y[:110], "multinomial").posterior(COUNTS)
    wider = sparse.csc_array(np.column_stack([COUNTS, np.zeros(150)]))
    model, _ = jb.fit(wider[:110], Y[:110], "multinomial", details=True)
    assert_allclose(model.posterior(wider), expected)
    assert_allclose(jb.score(model, wider).posterior, expected)


@pytest.mark.parametrize("density", ["qda", "student", "mixture"])
def test_em_notices_a_slow_collapse(data, density):
    frame = pd.read_csv(data / "vowel/vowel.train")
    x, y, held_out = frame.iloc[:, 2:].to_numpy(), frame.y.to_numpy(), np.arange(528) // 11 % 3 == 0
    holed = np.where(np.random.default_rng(0).random((352, 10)) < 0.1, np.nan, x[~held_out])
    with pytest.warns(jb.FitWarning, match="was singular"):
        model = jb.fit(holed, y[~held_out], density)
    assert -model.log_posterior(x[held_out])[np.arange(176), y[held_out] - 1].mean() < 3


def test_an_em_step_on_stacked_starts_with_holes_equals_the_textbook():
    rng = np.random.default_rng(0)
    x, weights = np.where(rng.random((60, 4)) < 0.3, np.nan, rng.normal(size=(60, 4))), rng.uniform(0.5, 2, 60)
    x[:, 0], roots = rng.normal(size=60), rng.normal(size=(3, 2, 4, 8))
    starts = em.Components(rng.dirichlet([3, 3], 3), rng.normal(size=(3, 2, 4)), roots @ roots.mT / 8)
    found, (shares, means, cov) = em.e_step(em.WeightedRows(x, weights), starts), (each[1] for each in starts[:3])
    joint, filled, unknown = np.empty((2, 60)), np.empty((2, 60, 4)), np.empty((2, 60, 4, 4))
    for k, i in np.ndindex(2, 60):
        seen = ~np.isnan(x[i])
        block = cov[k][np.ix_(seen, seen)]
        slopes, joint[k, i] = (
            np.linalg.solve(block, cov[k, seen]),
            stats.multivariate_normal.pdf(x[i, seen], means[k, seen], block),
        )
        filled[k, i], unknown[k, i] = means[k] + (x[i] - means[k])[seen] @ slopes, cov[k] - cov[k, seen].T @ slopes
    claims = shares[0] * joint[0] / (shares @ joint) * weights
    assert_allclose(found.log_likelihood[1], weights @ np.log(shares @ joint))
    assert_allclose(found.means[1, 0], np.average(filled[0], 0, claims))
    expected = np.cov(filled[0].T, aweights=claims, ddof=0) + np.average(unknown[0], 0, claims)
    assert_allclose(found.scatter[1, 0] / found.counts[1, 0], expected)


def test_classes_on_all_cores_fit_as_they_do_in_turn_and_leave_blas_as_it_was(monkeypatch):
    before, expected = threadpool_info(), jb.fit(X, Y, "mixture", components=2, shrinkage=0.1)
    monkeypatch.setattr("jbayes.engine.blas._LEAST_THREADED_NUMBERS", 0)
    assert_allclose(jb.fit(X, Y, "mixture", components=2, shrinkage=0.1).density.cov, expected.density.cov)
    assert threadpool_info() == before
