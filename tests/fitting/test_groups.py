"""The default fit holds groups out whole, wherever the rows come from."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_val_predict

import jbayes as jb
from jbayes.densities.auto import folding, search
from jbayes.sklearn import BayesClassifier


def visits(n_patients, each=6, seed=0):
    """Each patient's rows are nearly the same, so a model can learn who is who."""
    rng, patient = np.random.default_rng(seed), np.arange(n_patients * each) // each
    x = rng.normal(size=(n_patients, 4))[patient] + 0.05 * rng.normal(size=(len(patient), 4))
    x[:, 0] += 1.5 * (patient % 2)
    return x, patient % 2, patient


X, Y, PATIENT = visits(40)
NEW, TRUTH, _ = visits(3000, 1, seed=1)


@pytest.fixture(scope="module")
def model():
    return jb.fit(X, Y, groups=PATIENT)


def test_it_is_calibrated_for_new_groups(model):
    best = log_loss(TRUTH, 1 / (1 + np.exp(1.5 * (0.75 - NEW[:, 0]))))
    assert log_loss(TRUTH, model.posterior(NEW)) < best + 0.15 < log_loss(TRUTH, jb.fit(X, Y).posterior(NEW)) - 0.3


def test_columns_batches_and_estimators_give_the_same_model(model):
    frame = pd.DataFrame(X).assign(y=Y, day=pd.to_datetime(PATIENT, unit="D"))
    total = sum(jb.summarize(frame[start::2], "y", "auto", groups="day") for start in range(2))
    estimator = BayesClassifier().fit(X, Y, groups=list(PATIENT))
    for other in jb.fit(total), estimator.model_:
        assert_allclose(other.posterior(NEW), model.posterior(NEW), 1e-6)
    with pytest.raises(ValueError, match="only some of the batches have groups"):
        jb.fit(jb.summarize(X, Y, "auto", groups=PATIENT) + jb.summarize(X, Y, "auto"))


def test_periods_are_groups_and_gaps_and_pairs_are_not(model):
    months = pd.period_range("2020", periods=40, freq="M")[PATIENT]
    assert_allclose(BayesClassifier().fit(X, Y, groups=months).predict_proba(NEW), model.posterior(NEW), 1e-6)
    for holed in np.ma.masked_equal(PATIENT, 3), [np.nan if own == 3 else f"p{own}" for own in PATIENT]:
        with pytest.raises(ValueError, match="group is missing in row 18"):
            BayesClassifier().fit(X, Y, groups=holed)
    with pytest.raises(ValueError, match="one number, text or date for each row"):
        jb.fit(X, Y, groups=list(zip(PATIENT, Y, strict=True)))


@pytest.mark.slow
def test_files_give_it_too(model, cli, small_batches):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=Y, patient=PATIENT)
    frame[::2].to_csv("a.csv", index=False)
    frame[1::2].to_parquet("b.parquet", index=False)
    cli("fit", "a.csv", "b.parquet", "--label", "y", "--groups", "patient", "-o", "model")
    for other in jb.load("model"), jb.fit_files(["a.csv", "b.parquet"], "y", groups="patient"):
        assert_allclose(other.posterior(NEW), model.posterior(NEW), 1e-6)
    frame.assign(patient=frame.patient.where(frame.index != 7)).to_csv("holed.csv", index=False)
    with pytest.raises(ValueError, match="group is missing"):
        jb.fit_files("holed.csv", "y", groups="patient")


@pytest.mark.slow
def test_outer_folds_hand_their_groups_to_the_inner_ones():
    fold = PATIENT // 2 % 2
    by_hand = jb.fit(X[fold == 0], Y[fold == 0], groups=PATIENT[fold == 0]).posterior(X[fold == 1])
    assert_allclose(jb.cross_validate(X, Y, folds=fold, groups=PATIENT).posterior[fold == 1], by_hand, 1e-6)
    with sklearn.config_context(enable_metadata_routing=True):
        cv, params = GroupKFold(3), {"groups": PATIENT}
        routed = cross_val_predict(BayesClassifier(), X, Y, cv=cv, method="predict_proba", params=params)
    own, held = next(cv.split(X, Y, PATIENT))
    assert_allclose(routed[held], jb.fit(X[own], Y[own], groups=PATIENT[own]).posterior(X[held]), 1e-6)


def test_folds_keep_groups_whole_and_leave_every_class_rows():
    rng = np.random.default_rng(0)
    groups, y = rng.integers(12, size=300), rng.integers(2, size=300)
    y[(groups == 0) & (y == 1)], y[(groups > 9) & (y == 1)] = 2, 3
    splits = folding.folds(y, groups, 300)
    for training, held in splits:
        assert set(y[training]) == {0, 1, 2, 3}
        # Class 2 lies within group 0, which must therefore be split.
        assert set(groups[training]) & set(groups[held]) <= {0}
    assert np.bincount(np.concatenate([held for _, held in splits])).tolist() == [2] * 300


@pytest.mark.slow
def test_many_rows_and_sparse_counts_of_noise_give_no_confidence(monkeypatch):
    rng, author = np.random.default_rng(0), np.arange(1200) // 20
    words = scipy.sparse.csr_array(rng.poisson(rng.gamma(0.01, 2, (60, 5000))[author]))
    monkeypatch.setattr("jbayes.data.counting._MOST_SAMPLED_ROWS", 600)
    assert jb.fit(words, author % 2, groups=author, details=True)[1].candidates[0].log_loss > 0.6
    monkeypatch.setattr(search, "sample_size", lambda table: 300)
    x, y, patient = visits(800, 2)
    assert log_loss(TRUTH, jb.fit(x, y, groups=patient).posterior(NEW)) < 0.5
