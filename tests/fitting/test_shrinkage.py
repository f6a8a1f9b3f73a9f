"""Automatic shrinkage, and the features that a fit ignores."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.ensemble import AdaBoostClassifier

import jbayes as jb
from jbayes.densities.normal import shrinkage
from jbayes.sklearn import BayesClassifier

X, Y = load_iris(return_X_y=True)
CANCER = load_breast_cancer(return_X_y=True)


def fit(*arguments, **options):
    return jb.fit(*arguments, **options, details=True)


def blobs(n, d=3, seed=0):
    y = np.arange(n) % 2
    return np.random.default_rng(seed).normal(size=(n, d)) + 1.2 * y[:, None], y


def first_rows(y, each, seed=0):
    rng = np.random.default_rng(seed)
    return np.concatenate([rng.permutation(np.flatnonzero(y == label))[:each] for label in np.unique(y)])


def error(model, x, y):
    """By the textbook's formula, which needs no compiling."""
    cov = np.broadcast_to(model.density.cov, (model.n_classes, *model.density.cov.shape[-2:]))
    distances = [
        np.einsum("ij,ji->i", x - mean, np.linalg.solve(own, (x - mean).T)) + np.linalg.slogdet(own)[1]
        for mean, own in zip(model.density.means, cov, strict=True)
    ]
    return (np.argmin(distances - 2 * np.log(model.priors)[:, None], 0) != y).mean()


def learning_curve(x, y, density, sizes, seeds):
    def one(rows):
        return error(fit(x[rows], y[rows], density)[0], np.delete(x, rows, 0)[::2], np.delete(y, rows)[::2])

    return np.array([np.mean([one(first_rows(y, each, seed)) for seed in range(seeds)]) for each in sizes])


@pytest.mark.parametrize("density", ["lda", "qda"])
def test_more_rows_never_hurt_much(density):
    curve = learning_curve(*CANCER, density, [5, 10, 15, 16, 17, 30, 31, 32, 60, 90, 120, 150], 6)
    assert (curve - np.minimum.accumulate(curve)).max() < 0.03
    assert curve.max() < 0.13


@pytest.mark.slow
@pytest.mark.parametrize("density", ["lda", "qda"])
def test_more_rows_never_hurt_much_on_phoneme(data, density):
    frame = pd.read_parquet(data / "phoneme/phoneme.parquet")
    x, y = frame.select_dtypes("float").to_numpy(float), np.unique(frame.label, return_inverse=True)[1]
    curve = learning_curve(x, y, density, [5, 20, 52, 53, 100, 200, 256, 257, 260, 400, 550, 650], 3)
    assert (curve - np.minimum.accumulate(curve)).max() < 0.05


@pytest.mark.parametrize(("density", "enough"), [("lda", 21), ("qda", 40)])
def test_the_amount_falls_smoothly_to_the_textbook_estimate(density, enough):
    x, y = blobs(100, 10)
    x = np.cumsum(x, 1)
    # The same moments, taken as ever more rows.
    one_row = jb.moments(x, y)
    counts = np.arange(11, 45)
    amounts = []
    for count in counts:
        scaled = jb.Moments(np.full(2, float(count)), one_row.means, one_row.scatter * (count - 1) / 49, (0, 1))
        amounts.append(fit(scaled, None, density)[1].shrinkage)
    assert_array_equal(np.any(amounts, 1), counts < enough)
    assert ((np.diff(amounts, axis=0) <= 0.01) & (np.diff(amounts, axis=0) > -0.11)).all()
    own = np.array([np.cov(x[: 2 * enough][label::2].T) for label in (0, 1)])
    model = jb.fit(x[: 2 * enough], y[: 2 * enough], density)
    assert_allclose(model.density.cov, own.mean(0) if density == "lda" else own, rtol=1e-12)


@pytest.mark.parametrize(("d", "enough"), [(15, 90), (25, 250), (30, 300)])
def test_more_features_need_more_rows_each(d, enough):
    x, y = blobs(2 * enough, d)
    assert fit(x[2:], y[2:], "qda", profile=False)[1].shrinkage.all()
    assert_allclose(jb.fit(x, y, "qda", profile=False).density.cov, [np.cov(x[j::2].T) for j in (0, 1)], 0, 1e-13)


@pytest.mark.parametrize(("density", "rows"), [("lda", 15), ("qda", 30)])
def test_twice_the_rows_lower_the_log_loss(density, rows):
    """From two rows a feature to four, with 30 correlated features."""
    x, y = blobs(4000, 30)
    x = np.cumsum(x - 0.8 * y[:, None], 1)

    def log_loss(each, seed):
        own = first_rows(y[:2000], each, seed)
        logs = fit(x[own], y[own], density, profile=False)[0].density.log_prob_on_host(x[2000:])
        return -special.log_softmax(logs, 0)[y[2000:], np.arange(2000)].mean()

    few, more = (np.mean([log_loss(times * rows, seed) for seed in range(6)]) for times in (2, 4))
    assert more < few


def test_a_class_with_one_more_row_is_treated_alike():
    x, y = blobs(61, 30)
    assert np.ptp(fit(x, y, "qda")[1].shrinkage) < 0.01


@pytest.mark.parametrize(("rows", "d"), [(12, 30), (25, 20)])
def test_the_ridge_is_near_the_maximum_of_the_inverse_wishart_evidence(rows, d):
    x = np.random.default_rng(0).normal(size=(rows, d)) * np.logspace(-1, 0.5, d)
    eigenvalues = np.pad(np.linalg.svd(x, compute_uv=False) ** 2, (0, max(d - rows, 0)))

    def loss(logs):
        df, ridge = d + np.exp(logs[0]), np.exp(logs[1])
        gammas = special.multigammaln((df + rows) / 2, d) - special.multigammaln(df / 2, d)
        return (df + rows) / 2 * np.log(eigenvalues + ridge).sum() - df * d / 2 * np.log(ridge) - gammas

    best = np.exp(optimize.minimize(loss, [1, 0]).x[1])
    strength, scale = shrinkage.ridge_prior(eigenvalues / rows, rows, d)
    assert strength * scale / shrinkage._RIDGE_FACTOR == pytest.approx(best, rel=0.25)


@pytest.mark.parametrize("density", ["lda", "qda", "naive", "student"])
@pytest.mark.parametrize("holes", [0, 0.1])
def test_few_rows_in_any_units_and_order(density, holes):
    x, y = blobs(16, 6)
    x[np.random.default_rng(1).random(x.shape) < holes] = np.nan
    units = np.logspace(-8, 8, 6)
    (plain, said), (moved, other) = fit(x, y, density), fit((x + 1e3) * units, 1 - y, density)
    assert said.shrinkage.all()
    assert_allclose(other.shrinkage[::-1], said.shrinkage, rtol=1e-6)
    assert_allclose(moved.density.deviations()[::-1] / units, plain.density.deviations(), rtol=1e-3)


@pytest.mark.parametrize("weight", [1, 1000])
def test_spectra_get_the_tiny_ridge_that_they_need(weight):
    rng, grid, y = np.random.default_rng(0), np.linspace(0, 1, 100), np.arange(560) % 2
    x = 0.05 * rng.normal(size=(560, 6)) @ np.cos(np.pi * np.arange(6)[:, None] * grid)
    x += 0.002 * y[:, None] * np.exp(-(((grid - 0.4) / 0.03) ** 2)) + 1e-4 * rng.normal(size=x.shape)
    model, details = fit(x[:40], y[:40], "lda", weights=np.full(40, weight))
    assert not details.ignored.any()
    assert error(model, x[40:], y[40:]) < 0.02


def test_one_row_for_each_class_is_the_nearest_mean():
    x = np.random.default_rng(0).normal(size=(6, 9))
    assert_allclose(fit(x, np.arange(6), "lda")[0].density.cov, np.diag(x.var(0)))


@pytest.mark.slow
def test_shrunk_fits_trace_and_have_gradients(x64):
    x, y = blobs(10, 6)
    x = np.column_stack([x, np.full(10, 0.3)])

    def distance(x):
        density = fit(x, y, "qda")[0].density
        gap = (density.means[0] - density.means[1])[:6]
        return gap @ density.cov[0, :6, :6] @ gap

    step = np.random.default_rng(0).normal(size=x.shape) * 1e-6 * (np.arange(7) < 6)
    (value,), (gradient,) = jax.jit(jax.vmap(jax.value_and_grad(distance)))(jnp.asarray(x)[None])
    assert value == pytest.approx(distance(x), rel=1e-9)
    assert (gradient * step).sum() == pytest.approx((distance(x + step) - distance(x - step)) / 2, rel=1e-5)


@pytest.mark.parametrize("density", ["lda", "qda", "naive", "student", "mixture", "kernel", "poisson"])
def test_an_ignored_feature_changes_no_output(density):
    x = np.round(X * 10) if density == "poisson" else X
    options = {"components": 1} if density == "mixture" else {}
    plain, (wider, details) = jb.fit(x, Y, density, **options), fit(np.insert(x, 1, 7, 1), Y, density, **options)
    assert (wider.ignored, details.ignored.sum(), type(wider.density)) == ((1,), 1, type(plain.density))
    later = np.insert(x, 1, np.resize([7, -1.7e9, np.nan, np.inf, 0.5], 150), 1)
    outputs = ["log_likelihood", "n_missing", *["typicality"] * (density in ("qda", "student"))]
    found, expected = jb.score(wider, later, outputs), jb.score(plain, x, outputs)
    for name in outputs:
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-9)


def test_ignored_features_are_saved_traced_and_may_be_absent(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(note=np.nan, y=Y)
    jb.save(fit(frame, "y", "lda")[0], tmp_path / "model")
    model, expected = jb.load(tmp_path / "model"), jb.fit(X, Y, "lda").posterior(X)
    assert model.ignored == (4,)
    assert_allclose(jb.score(model, pd.concat([frame] * 7)).posterior[:150], expected)
    assert_allclose(jax.jit(jb.Classifier.posterior)(model, frame.iloc[:, :5].to_numpy()), expected, atol=1e-4)
    assert [model.subset(names).ignored for names in (["note", "b"], ["a"], ["note"])] == [(0,), (), ()]
    assert model.replace(ignored=["a"]).ignored == (0,)
    with pytest.raises(ValueError, match="must leave it a feature"):
        model.replace(ignored=range(5))


@pytest.mark.slow
@pytest.mark.parametrize(("density", "judged_on"), [("student", None), ("qda", None), ("lda", "qda")])
def test_a_simulation_leaves_ignored_features_out(density, judged_on):
    def error_of(x):
        model, truth = (kind and fit(x, Y[50:], kind)[0] for kind in (density, judged_on))
        return jb.simulate(jax.random.key(0), model, 400_000, truth=truth).error

    plain, wider = error_of(X[50:, :2]), error_of(np.insert(X[50:, :2], 0, 7, 1))
    assert abs(wider.value - plain.value) < 3 * np.hypot(wider.stderr, plain.stderr)


@pytest.mark.parametrize(("stored", "read"), [("f8", "f8"), ("f4", "f4"), ("f4", "f8")])
def test_constant_up_to_rounding(stored, read):
    x, y = blobs(200)
    shares = np.random.default_rng(0).dirichlet(np.ones(5), 200).astype(stored).sum(1)
    assert np.ptp(shares) > 0
    wider = np.column_stack(
        [x.astype(read), shares.astype(read), np.where(y, x[:, 0] ** 2, shares).astype(stored).astype(read)]
    )
    details = fit(sum(jb.summarize(wider[start::3], y[start::3], "qda") for start in range(3)))[1]
    assert (details.ignored.tolist(), details.singular.tolist()) == ([False] * 3 + [True, False], [True, False])


def test_a_small_spread_at_a_large_offset_is_no_rounding():
    x, y = blobs(200)
    assert not fit(np.column_stack([x + 1e12, 1e7 + (x[:, 0] > 0)]), y, "qda")[1].ignored.any()


def test_student_with_columns_that_are_mostly_zero():
    def draw(n, seed):
        (x, y), rng = blobs(n, 2, seed), np.random.default_rng(seed + 100)
        return np.column_stack([x, rng.exponential(size=(n, 2)) * (rng.random((n, 2)) > [0.8, 0.97])]), y

    model, (x, y) = jb.fit(*draw(600, 0), "student"), draw(4000, 1)
    assert model.density.deviations().min() > 0.05
    assert (model.decide(x) != y).mean() < stats.norm.sf(0.6 * 2**0.5) + 0.03


@pytest.mark.parametrize("density", ["student", "kernel"])
def test_row_fits_do_not_depend_on_the_scale_of_small_weights(density):
    small = jb.fit(X, Y, density, weights=np.full(150, 1e-4))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4), small, jb.fit(X, Y, density))


def test_a_kernel_fit_fills_holes_from_similar_rows():
    x = np.column_stack([np.arange(10.0), np.arange(10.0) ** 2, np.full(10, np.nan)])
    x[0, 1], x[8, 2], x[3, 2] = np.nan, 5, 4
    points = jb.fit(x, np.zeros(10), "kernel").density.points[0]
    assert_array_equal(points[[0, 9]], [[0, 1, 4], [9, 81, 5]])


def test_boosting_works_at_the_defaults():
    x, y = blobs(300, 2)
    boosted = AdaBoostClassifier(BayesClassifier("qda"), n_estimators=3).fit(x, y)
    assert_allclose(boosted.estimators_[0].predict_proba(x), jb.fit(x, y, "qda").posterior(x))
    assert boosted.score(x, y) > 0.75


@pytest.mark.parametrize("kind", ["lda", "qda", "naive"])
def test_skipping_the_repairs_changes_nothing(kind, monkeypatch):
    rng, problems = np.random.default_rng(0), []
    for n in (30, 48, 51, 75, 150):
        x = rng.normal(size=(n, 4)) * [1, 1e-6, 1e6, 1] + rng.choice([0, 1e3])
        x[:, 3] = x[:, 0] + rng.choice([1, 1e-3, 1e-7]) * x[:, 3]
        x[rng.random(x.shape) < rng.choice([0, 0.03])] = np.nan
        options = {"shrinkage": rng.choice(np.array(["auto", "auto", 0.2], object)), "pooling": rng.choice([0, 0.3])}
        problems.append((x, np.arange(n) % 3, options | {"weights": rng.choice([0.5, 1], n) if n == 75 else None}))

    def fits():
        return [jb.fit(x, y, kind, details=True, **options) for x, y, options in problems]

    quick = jax.tree.leaves(fits())
    monkeypatch.setattr("jbayes.densities.normal.covariances._needs_no_repair", lambda *_: False)
    for own, expected in zip(quick, jax.tree.leaves(fits()), strict=True):
        assert_allclose(own, expected, rtol=1e-7)
