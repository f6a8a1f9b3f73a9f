import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import jbayes as jb
from jbayes.selection.search import Search
from jbayes.sklearn import BayesClassifier, SNRSelector

X, Y = load_iris(return_X_y=True)
NAMES = np.array(["set", "ver", "vir"])
FRAME = pd.DataFrame(X, columns=list("abcd"))
REFERENCE = QuadraticDiscriminantAnalysis().fit(X, Y).predict_proba(X)


@pytest.mark.filterwarnings("ignore::jbayes.FitWarning")
@parametrize_with_checks([BayesClassifier("qda"), SNRSelector()])
def test_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


def test_column_names_are_held_to_their_order():
    check_dataframe_column_names_consistency("SNRSelector", SNRSelector())
    with pytest.raises(ValueError, match="same order"):
        BayesClassifier().fit(FRAME, Y).predict(FRAME[list("bacd")])


@pytest.mark.parametrize(
    "convert", [np.asarray, pd.DataFrame, pl.from_pandas, pa.table, lambda f: pd.DataFrame(f.values)]
)
def test_any_table_gives_the_posteriors_of_scikit_learn(convert):
    # An index's name must not make the column vanish, as it does for `jb.fit`.
    data = convert(FRAME.rename(columns={"a": "Unnamed: 0"}))
    fitted = BayesClassifier("qda", ddof=0).fit(data, NAMES[Y])
    assert_allclose(fitted.predict_proba(data), REFERENCE, atol=1e-12)
    assert_array_equal(fitted.predict(data), NAMES[REFERENCE.argmax(1)])
    assert SNRSelector(4).fit(data, Y).get_support().all()


def test_float32_stays_float32():
    posterior = BayesClassifier("qda", ddof=0).fit(X, Y).predict_proba(X.astype(np.float32))
    assert posterior.dtype == np.float32
    assert_allclose(posterior, REFERENCE, atol=1e-4)


@pytest.mark.parametrize(
    ("classes", "given", "label", "kind"),
    [
        (NAMES, None, "reject", "U"),
        (NAMES.astype(object), "do not know", "do not know", "O"),
        (np.array(["approve", "reject", "wait"]), "review", "review", "U"),
        (np.array([3, 5, 7], np.uint8), None, -1, "i"),
        (np.array([1.0, 2.0, 3.0]), 0, 0.0, "f"),
    ],
)
def test_losses_and_the_reject_label(classes, given, label, kind):
    loss, priors = np.array([[0, 1, 1], [1, 0, 5], [1, 1, 0]]), [0.2, 0.5, 0.3]
    fitted = BayesClassifier("qda", priors=priors, loss=loss, reject_cost=0.1, reject_label=given, ddof=0).fit(
        X, classes[Y]
    )
    risks = QuadraticDiscriminantAnalysis(priors=priors).fit(X, Y).predict_proba(X) @ loss.T
    expected = [label if own.min() > 0.1 else classes[own.argmin()] for own in risks]
    assert label in expected
    assert fitted.predict(X).tolist() == expected
    assert fitted.predict(X).dtype.kind == kind


def test_nan_is_integrated_out_and_infinity_refused():
    fitted, rows = BayesClassifier("qda").fit(X, Y), X[::10].copy()
    rows[:, 3] = np.nan
    normals = [stats.multivariate_normal(X[j == Y, :3].mean(0), np.cov(X[j == Y, :3].T)) for j in range(3)]
    expected = special.softmax([normal.logpdf(rows[:, :3]) for normal in normals], axis=0).T
    assert_allclose(fitted.predict_proba(rows), expected, atol=1e-12)
    assert_allclose(fitted.predict_proba(np.ma.array(X[::10], mask=np.isnan(rows))), expected, atol=1e-12)
    rows = X.copy()
    rows[7, 0] = np.inf
    for method in (fitted.predict, fitted.predict_proba):
        with pytest.raises(ValueError, match=r"row 7 .* infinity"):
            method(rows)


def test_batches_equal_one_fit_and_classes_may_come_late():
    streamed = BayesClassifier("qda", ddof=0, priors=[1 / 3] * 3)
    streamed.partial_fit(X[50:], Y[50:], classes=[2, 1, 0])
    early = QuadraticDiscriminantAnalysis().fit(X[50:], Y[50:])
    assert_allclose(streamed.predict_proba(X), np.column_stack([np.zeros(150), early.predict_proba(X)]), atol=1e-12)
    assert_array_equal(streamed.predict(X), early.predict(X))
    with pytest.raises(ValueError, match="label 9 is not among"):
        streamed.partial_fit(X[:1], [9])
    for start in range(0, 50, 7):
        streamed = pickle.loads(pickle.dumps(streamed)).partial_fit(
            X[:50][start : start + 7], Y[:50][start : start + 7]
        )
    assert_allclose(streamed.predict_proba(X), REFERENCE, atol=1e-12)
    undeclared = BayesClassifier("qda", ddof=0).fit(X[100:], NAMES[Y[100:]]).partial_fit(X[:100], NAMES[Y[:100]])
    assert_allclose(undeclared.predict_proba(X), REFERENCE, atol=1e-12)


def test_a_pickle_after_fit_holds_no_training_row():
    rows = X.copy()
    rows[0, :2] = 5.123456789, np.nan
    stored = pickle.dumps(BayesClassifier().fit(rows, Y))
    assert rows[0, 0].tobytes() not in stored
    with pytest.raises(ValueError, match="pickled after fit"):
        pickle.loads(stored).partial_fit(X, Y)


def test_a_fit_has_a_profile_and_keeps_no_rows_for_it():
    fitted = pickle.loads(stored := pickle.dumps(BayesClassifier("lda").fit(X + np.pi, Y)))
    assert (X[0] + np.pi).tobytes() not in stored
    assert jb.drift(fitted.model_, X * [1, 1, 1, 60] + np.pi).moved == ("x3",)
    assert len(fitted.predict(np.tile(60 * X, (10, 1)))) == 1500
    assert fitted.partial_fit(X, Y).model_.profile is None


def test_text_columns_in_naive_bayes():
    frame = pd.DataFrame({"colour": ["red", "red", "red", "blue", "blue", "red"]})
    for data in (frame, frame.to_numpy(object), frame.to_numpy().tolist()):
        fitted = BayesClassifier("naive").fit(data, [0, 0, 0, 1, 1, 1])
        assert_allclose(fitted.predict_proba(data[2:4])[:, 0], [4 / 6, 1 / 4])


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(SNRSelector(), BayesClassifier("lda", ddof=0))
    search = GridSearchCV(pipeline, {"snrselector__k": [1, 4]}).fit(X, Y)
    assert search.best_params_ == {"snrselector__k": 4}
    assert search.best_score_ == pytest.approx(cross_val_score(LinearDiscriminantAnalysis(), X, Y).mean())


def test_the_selector_finds_the_pair_that_least_squares_does():
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    x = rng.normal(size=(200, 6))
    x[:, 1] = x[:, 0] + 0.3 * x[:, 1]
    x[:, [0, 4, 5]] += y[:, None] * [0.6, 1.2, 1.0]
    pairs = [[i, j] for j in range(6) for i in range(j)]
    best = min(pairs, key=lambda pair: np.linalg.lstsq(np.column_stack([x[:, pair], np.ones(200)]), y)[1])
    frame = pd.DataFrame(x, columns=list("abcdef"))
    selector = SNRSelector().set_output(transform="pandas")
    for start in (0, 100):
        selector.partial_fit(frame[start : start + 100], y[start : start + 100])
    assert selector.transform(frame).equals(frame.iloc[:, best])
    frame.iloc[0, 2] = np.nan
    with pytest.warns(jb.FitWarning, match="left out 1 row"):
        assert selector.fit(frame, y).get_support(indices=True).tolist() == best


def test_a_search_that_stops_early_says_so(monkeypatch):
    with pytest.warns(ConvergenceWarning, match="time_limit"):
        SNRSelector(time_limit=0).fit(X, Y)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("jbayes.selection.search._STEP_COST", 0)
    monkeypatch.setattr(Search, "_steps", interrupt)
    with pytest.raises(KeyboardInterrupt):
        SNRSelector(6).fit(np.random.default_rng(0).normal(size=(150, 40)), Y)


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (BayesClassifier(reject_cost=0.1, reject_label="none"), Y, "must be a number"),
        (BayesClassifier(reject_cost=0.1), Y - 1, "reject_label is -1"),
        (BayesClassifier(loss=[[0, 1], [1, 0]]), Y, "loss has shape"),
        (BayesClassifier("lad"), Y, "density is 'lad'"),
        (BayesClassifier("qda", shrinkage=0), np.arange(150) > 1, "singular"),
        (BayesClassifier(), np.array([None, *NAMES[Y[1:]]]), "no label in row 0"),
        (SNRSelector(5), Y, "k is 5"),
        (SNRSelector(criterion="best"), Y, "criterion is 'best'"),
    ],
)
def test_a_bad_fit_leaves_no_model(estimator, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)
    with pytest.raises(NotFittedError):
        getattr(estimator, "predict", getattr(estimator, "transform", None))(X)


def test_a_feature_that_is_missing_throughout_needs_max_missing():
    x = np.random.default_rng(0).normal(size=(1000, 2))
    y, holes = x[:, 0] > 0, x * [1, np.nan]
    with pytest.raises(ValueError, match="max_missing"):
        BayesClassifier("naive").fit(x, y).predict(holes)
    expected = BayesClassifier("naive").fit(x[:, :1], y).predict(x[:, :1])
    assert BayesClassifier("naive", max_missing=1).fit(x, y).predict(holes).tolist() == expected.tolist()
