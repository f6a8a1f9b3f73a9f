import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB

import jbayes as jb
from tests.oracles import KINDS, draw, random_model

X, Y = load_iris(return_X_y=True)


def assert_same(a, b, rtol=1e-9):
    assert a.classes == b.classes
    for left, right in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert_allclose(left, right, rtol=rtol, atol=rtol * 1e-3)


@pytest.mark.parametrize(
    ("kind", "peer"),
    [
        ("lda", LinearDiscriminantAnalysis(solver="lsqr")),
        ("qda", QuadraticDiscriminantAnalysis()),
        ("naive", GaussianNB(var_smoothing=0)),
    ],
)
def test_maximum_likelihood_fits_equal_scikit_learn(kind, peer):
    x, y = draw(random_model("qda"), 300_000)
    assert_allclose(jb.fit(x, y, kind, ddof=0).posterior(x), peer.fit(x, y).predict_proba(x), atol=1e-9)


def test_unbiased_covariances():
    own = np.array([np.cov(X[label == Y].T) for label in range(3)])
    assert_allclose(jb.fit(X, Y, "qda").density.cov, own)
    assert_allclose(jb.fit(X, Y, "lda").density.cov, own.mean(0))
    assert_allclose(jb.fit(X, Y, "qda", pooling=0.25).density.cov, 0.75 * own + 0.25 * own.mean(0))
    assert_allclose(jb.fit(X, Y, "qda", shrinkage=0.5).density.cov, 0.5 * own + 0.5 * own.mean(0) * np.eye(4))


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_frequencies(kind):
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    x, y = X.copy(), Y.copy()
    x[weights == 0], y[weights == 0] = np.inf, 7
    assert_same(jb.fit(x, y, kind, weights=weights), jb.fit(np.repeat(X, weights, 0), np.repeat(Y, weights), kind))


@pytest.mark.parametrize("scale", [1e-9, 0.01])
def test_small_weights_count_by_their_effective_number(scale):
    weights = np.random.default_rng(0).exponential(size=150) * scale
    total = sum(jb.summarize(X[start::3], Y[start::3], "qda", weights=weights[start::3]) for start in range(3))
    assert_allclose(jb.fit(total).density.cov, [np.cov(X[j == Y].T, aweights=weights[j == Y]) for j in range(3)])


def test_a_summary_remembers_its_density_and_options():
    total = sum(jb.summarize(X[start::2], Y[start::2], "lda", ddof=0) for start in range(2))
    assert_same(jb.fit(total), jb.fit(X, Y, "lda", ddof=0))
    assert_same(jb.fit(total, shrinkage=0.5), jb.fit(X, Y, "lda", ddof=0, shrinkage=0.5))
    assert_same(jb.fit(total, density="qda"), jb.fit(X, Y, "qda"))


@pytest.mark.parametrize("kind", KINDS)
def test_moments_merge_from_single_rows(kind):
    order = np.random.default_rng(0).permutation(len(X))
    merged = sum(jb.moments(X[[row]] + 1e4, Y[[row]]) for row in order)
    priors = [0.2, 0.3, 0.5]
    assert_same(jb.fit(merged, density=kind, priors=priors), jb.fit(X + 1e4, Y, kind, priors=priors))


@pytest.mark.parametrize("kind", KINDS)
def test_units_and_offsets_change_no_posterior(kind):
    moved = (X + [1e4, 0, -50, 0]) * [1e-6, 1, 1e6, 1e-2]  # noqa: RUF005
    assert_allclose(jb.fit(moved, Y, kind).posterior(moved), jb.fit(X, Y, kind).posterior(X), atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [(kind, np.full(len(X), 0.1)) for kind in KINDS]
    + [(kind, extra) for kind in ("lda", "qda") for extra in (X[:, 1] * 1e6, X[:, 0] + X[:, 3])],
)
def test_constant_and_redundant_columns_change_no_posterior(kind, extra):
    wider = np.column_stack([X, extra])
    with pytest.warns(jb.FitWarning, match="feature 4 is constant or a combination"):
        model = jb.fit(wider, Y, kind)
    assert_allclose(model.posterior(wider), jb.fit(X, Y, kind).posterior(X), atol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_a_feature_constant_within_classes_separates_them(kind):
    x = np.column_stack([X, np.array([1000, 0.1, 0.2])[Y]])
    model, details = jb.fit(x, Y, kind, details=True)
    assert_array_equal(model.posterior(x), np.eye(3)[Y])
    assert_array_equal(details.shrinkage, 0.1)


@pytest.mark.parametrize("kind", ["qda", "naive"])
def test_a_class_of_one_row(kind):
    x, y = np.vstack([X, [9, 9, 9, 9]]), np.append(Y, 3)
    with pytest.warns(jb.FitWarning, match="class 3 was singular"):
        model = jb.fit(x, y, kind)
    assert model.decide(x[-1]) == 3
    assert_allclose(model.log_likelihood(X)[:, :3], jb.fit(X, Y, kind).log_likelihood(X))
    with pytest.raises(ValueError, match="class 3 is singular"):
        jb.fit(x, y, kind, shrinkage=0)


@pytest.mark.parametrize(
    "labels", [[2**40, 2**62 + 1, -3], [2**63 + 1, 1, 2], ["007", "7", "b"], [True, False, True], [0.5, 1.0, 2.0]]
)
def test_labels_come_back_as_they_came(labels):
    y = np.array(labels, np.uint64 if 2**63 + 1 in labels else None)[Y]
    model = jb.fit(X, y, "qda")
    assert model.classes == tuple(sorted(set(labels)))
    predicted = jb.score(model, X).label
    assert type(predicted.tolist()[0]) is type(labels[0])
    assert (predicted == y).mean() > 0.9


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, dict])
def test_frames(table):
    columns = {"a": X[:, 0], "kind": np.array(list("zyx"))[Y], "b": X[:, 1], "w": np.full(len(X), 2)}
    model = jb.fit(table(columns), "kind", "qda", weights="w", classes=list("zyx"))
    assert model.features == ("a", "b")
    assert_same(model, jb.fit(X[:, :2], Y, "qda", weights=columns["w"]).replace(classes=list("zyx")))


def test_rows_without_a_label_are_left_out_and_reported():
    y = pd.Series(Y, dtype="category").where(np.arange(len(Y)) > 2)
    with pytest.warns(jb.FitWarning, match="3 row.* no label"):
        assert_same(jb.fit(X, y, "qda"), jb.fit(X[3:], Y[3:], "qda"))


@pytest.mark.parametrize("kind", ["lda", pytest.param("qda", marks=pytest.mark.slow), "naive"])
def test_fits_trace(kind, x64):
    fit = jax.jit(jax.vmap(lambda x, y: jb.fit(x, y, kind, classes=range(3), details=True)))
    flat = np.where((Y == 1)[:, None] & (np.arange(4) == 0), 5.0, X)
    models, details = fit(jnp.stack([X, flat, X]), jnp.stack([Y, Y, Y % 2]))
    for index, x in enumerate([X, flat]):
        expected, said = jb.fit(x, Y, kind, details=True)
        assert_same(jax.tree.map(lambda leaf, index=index: leaf[index], models), expected)
        assert_array_equal(details.shrinkage[index], said.shrinkage)
    assert np.isnan(jax.vmap(lambda model: model.posterior(X[0]))(models)[2]).all()


@pytest.mark.slow
def test_gradients_pass_through_a_fit(x64):
    def loss(x):
        return jb.fit(x, Y, "qda").log_posterior(X[70])[1]

    step = np.random.default_rng(0).normal(size=X.shape) * 1e-6
    assert (jax.jit(jax.grad(loss))(X) * step).sum() == pytest.approx((loss(X + step) - loss(X - step)) / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, Y[1:]), {}, "each of the 150 rows"),
        ((X[:, 0], Y), {}, r"x\[:, None\]"),
        ((X[:0], Y[:0]), {}, "no rows"),
        ((X, Y, "svm"), {}, "'svm'"),
        ((X, Y), {"classes": [0, 1]}, "label 2 is not among"),
        ((X, Y), {"classes": [0, 1, 2, 3]}, "class 3 has no rows"),
        ((X, Y), {"weights": -np.ones(150)}, "weight is -1 in row 0"),
        ((X, Y, "qda"), {"ddof": 50}, "class 0 has 50 rows, no more than ddof=50"),
        ((X, Y, "qda"), {"shrinkage": 2}, "shrinkage is 2"),
        ((np.where(X == 7.9, np.inf, X), Y), {}, "feature 0 is inf in row 131"),
        (({"a": [1.0], "y": [1]}, "label"), {}, "missing column 'label'"),
        (({"a": ["one"], "y": [1]}, "y", "poisson"), {}, "column 'a' holds text, not numbers, such as 'one' in row 0"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(*arguments, **options)


@pytest.mark.parametrize("late", [0, 1, 2, 7, -1])
def test_an_integer_label_that_comes_late(late):
    y = np.append(np.arange(5000) % 2, late)
    labels, counts = np.unique(y, return_counts=True)
    found = jb.moments(np.ones((len(y), 1)), y)
    assert (found.classes, found.counts.tolist()) == (tuple(labels), counts.tolist())
