"""Cross-validation, shifted priors and training."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.metrics import confusion_matrix, log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import jbayes as jb
from jbayes.data.summary import Summarizing
from tests.oracles import answers, draw, random_model

X, Y = draw(random_model("qda"), 90)
KEY = jax.random.key(0)


def test_k_fold_equals_scikit_learn():
    folds = np.arange(90) % 5
    predicted = cross_val_predict(QuadraticDiscriminantAnalysis(), X, Y, cv=PredefinedSplit(folds))
    assert_array_equal(jb.cross_validate(X, Y, "qda", folds=folds, ddof=0).counts, confusion_matrix(predicted, Y))
    assert jb.cross_validate(X, Y, "kernel").n == 90


@pytest.mark.parametrize(("density", "options"), [("lda", {}), ("qda", {}), ("qda", {"pooling": 0.3, "ddof": 0})])
def test_leave_one_out_equals_refitting(density, options):
    policy = {"loss": [[0, 2, 1], [1, 0, 3], [4, 1, 0]], "reject_cost": 0.8}
    refits = [jb.fit(np.delete(X, i, 0), np.delete(Y, i), density, **options, **policy) for i in range(90)]
    refitted = [answers(model, X[[i]]) for i, model in enumerate(refits)]
    counts = confusion_matrix([each["decide"][0] for each in refitted], Y, labels=range(4))[:, :3]
    assert_array_equal(jb.cross_validate(X, Y, density, folds="loo", **options, **policy).counts, counts)
    expected = np.concatenate([each["posterior"] for each in refitted])
    assert_allclose(jb.cross_validate(X, Y, density, folds="loo", **options).posterior, expected, rtol=1e-9)


def test_leave_one_out_refits_a_row_that_holds_a_covariance_up():
    kept = (Y != 0) | (np.cumsum(Y == 0) <= 5)
    x, y = X[kept], Y[kept]
    assert_array_equal(
        jb.cross_validate(x, y, "qda", folds="loo").counts,
        jb.cross_validate(x, y, "qda", folds=np.arange(len(y))).counts,
    )


def test_tuning_pools_when_rows_are_few():
    truth = random_model("lda", 2, 15, apart=3)
    x, y = draw(truth, 60)
    tuned, held_out = jb.tune(x, y, folds="loo"), draw(truth, 20_000, seed=2)
    assert len(tuned.trials) == 35
    assert (
        jb.evaluate(tuned.model, *held_out).error.high
        < jb.evaluate(jb.fit(x, y, "qda", shrinkage=0), *held_out).error.low
    )


def test_shifted_priors_are_the_fixed_point_of_em():
    model = random_model("qda", priors=[0.6, 0.3, 0.1])
    x, _ = draw(model.replace(priors=[0.05, 0.25, 0.7]), 20_000)
    adapted = jb.adapt_priors(model, x)
    assert_allclose(adapted.priors, [0.05, 0.25, 0.7], atol=0.015)
    assert_allclose(answers(adapted, x)["posterior"].mean(0), adapted.priors, atol=1e-7)
    assert_allclose(jb.adapt_priors(model.replace(priors=[1, 0, 0]), x).priors, adapted.priors, atol=1e-6)


@pytest.mark.parametrize(("n_classes", "gap"), [(3, 2.0), (30, 0.5)])
def test_shifted_priors_are_most_likely_where_some_classes_are_absent(n_classes, gap):
    model = jb.Classifier(jb.Gaussian(gap * np.eye(n_classes), np.eye(n_classes)))
    x = draw(model.replace(priors=np.r_[0.3, 0.7, np.zeros(n_classes - 2)]), 500)[0]
    adapted = jb.adapt_priors(model, x)
    # No class would gain in a step of EM.
    assert (answers(adapted, x)["posterior"].mean(0) / adapted.priors).max() < 1 + 1e-6


def skewed(seed, n):
    """Far from normal, with redundant features."""
    rng = np.random.default_rng(seed)
    y = (rng.random(n) < 0.3).astype(int)
    first = np.exp(rng.normal(size=n) + 0.9 * y)
    return np.column_stack([first, first + rng.normal(size=n), rng.normal(size=n) + y]) * [1e6, 1, 1e-6] + [
        0,
        1e4,
        0,
    ], y


def test_training_lda_for_log_loss_reaches_logistic_regression():
    x, y = skewed(0, 4000)
    start = jb.fit(x, y, "lda")
    model, history = jb.train(KEY, start, x, y)
    signed = np.column_stack([(x - x.mean(0)) / x.std(0), np.ones(len(x))]) * (2 * y[:, None] - 1)
    best = optimize.minimize(lambda w: -special.log_expit(signed @ w).mean(), np.zeros(4), tol=1e-8).fun
    assert log_loss(y, start.posterior(x)) > best + 1e-3
    assert log_loss(y, model.posterior(x)) == pytest.approx(best, abs=1e-5)
    assert history[-1] == pytest.approx(best, abs=1e-4)
    assert not jax.config.jax_enable_x64


def test_training_for_risk_lowers_held_out_risk():
    (x, y), held_out = skewed(0, 4000), skewed(1, 100_000)
    x[::10, 1] = np.nan
    start = jb.fit(x, y, "naive", loss=[[0, 4], [1, 0]])
    model, _ = jb.train(KEY, start, x, y, objective="risk", optimizer=optax.adam(0.02), epochs=30)
    assert jb.evaluate(model, *held_out).risk.high < 0.9 * jb.evaluate(start, *held_out).risk.low
    assert_array_equal(model.loss, start.loss)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.cross_validate(X, Y, folds=1), "folds is 1"),
        (lambda: jb.cross_validate(X, np.arange(90) == 0), "class True has fewer than 2 rows"),
        (lambda: jb.train(KEY, jb.fit(X, Y, "qda"), X, Y, objective="hinge"), "'hinge'"),
        (lambda: jb.train(KEY, jb.fit(X, Y, "qda"), X * np.inf, Y), "row 0 is not finite"),
        (lambda: jb.adapt_priors(jb.fit(X, Y, "qda"), X[:0]), "no valid rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("density", ["lda", "qda", "naive"])
def test_added_folds_equal_refitting(density):
    rng, folds = np.random.default_rng(0), np.arange(90) % 7
    frame = pd.DataFrame(np.where(rng.random(X.shape) < 0.05, np.nan, X)).assign(y=Y, w=rng.integers(0, 3, 90))
    if density == "naive":
        # Its last level is in one fold only.
        frame["kind"] = [*rng.choice(["a", "b"], 89), "rare"]
    refits = [jb.fit(frame[folds != fold], "y", density, weights="w", details=True)[0] for fold in range(7)]
    counts = sum(jb.evaluate(model, frame[folds == i], "y", weights="w").counts for i, model in enumerate(refits))
    assert_array_equal(jb.cross_validate(frame, "y", density, weights="w", folds=folds).counts, counts)


def test_tuning_summarises_each_fold_once(monkeypatch):
    run, sizes = Summarizing.run, []
    monkeypatch.setattr(Summarizing, "run", lambda job, batch: sizes.append(len(batch)) or run(job, batch))
    tuned = jb.tune(X, Y, "qda")
    assert sizes == [18] * 5 + [90]
    assert_array_equal(tuned.trials[7][1].counts, jb.cross_validate(X, Y, "qda", **tuned.trials[7][0]).counts)


def test_tuning_judges_the_posteriors_only_if_its_criterion_does():
    alone = jb.cross_validate(X, Y, "lda", shrinkage=0.1)
    counted, judged = (
        jb.tune(X, Y, "lda", grid={"shrinkage": [0.1]}, criterion=name).trials[0][1] for name in ("error", "brier")
    )
    assert counted.error == judged.error == alone.error
    assert (counted.brier, judged.brier) == (None, alone.brier)
