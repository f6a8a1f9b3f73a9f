"""The quality of posteriors on labelled rows, against scikit-learn's metrics."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn import calibration, metrics

import jbayes as jb
from jbayes.evaluation import measured, probabilities, ranking
from tests.oracles import answers, draw, random_model


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("weighted", [False, True])
def test_figures_equal_scikit_learn(n_classes, weighted, monkeypatch):
    monkeypatch.setattr(measured, "_CHUNK_NUMBERS", 1)
    model = random_model("qda", n_classes)
    x, y = draw(model, 9000, spread=1.3)
    # Rounding makes ties.
    x, weights = x.round(), np.random.default_rng(0).integers(0, 4, len(y)) if weighted else None
    p, decisions, given = answers(model, x)["posterior"], answers(model, x)["decide"], {"sample_weight": weights}
    report = jb.evaluate(model, x, y, weights=weights)
    assert report.log_loss.value == pytest.approx(metrics.log_loss(y, p, **given))
    assert report.brier.value == pytest.approx(metrics.brier_score_loss(y, p, **given))
    area = metrics.roc_auc_score(y, p[:, 1] if n_classes == 2 else p, multi_class="ovr", **given)
    assert report.auc.value == pytest.approx(area, rel=1e-9)
    assert report.kappa == pytest.approx(metrics.cohen_kappa_score(y, decisions, **given))
    assert_allclose(report.precision.value, metrics.precision_score(y, decisions, average=None, **given))
    repeated = np.repeat(np.arange(len(y)), 1 if weights is None else weights)
    event, chance = (y == 1, p[:, 1]) if n_classes == 2 else (y == p.argmax(1), p.max(1))
    observed, predicted = calibration.calibration_curve(
        event[repeated], chance[repeated], n_bins=10, strategy="uniform"
    )
    filled = report.reliability.n > 0
    assert_allclose(
        [report.reliability.observed.value[filled], report.reliability.predicted[filled]], [observed, predicted]
    )
    assert jb.evaluate(model, x, y, probabilities=False).auc is None


def test_the_auc_of_many_rows_and_files_takes_bounded_memory(monkeypatch, small_batches):
    monkeypatch.setattr(probabilities, "_MOST_RANKED", 2048)
    model = random_model("qda", 2, features=list("abcd"), priors=[0.97, 0.03], apart=0.1)
    x, y = draw(model, 20_000)
    pd.DataFrame(x, columns=model.features).assign(y=y).to_parquet("rows.parquet", row_group_size=500)
    area = metrics.roc_auc_score(y, answers(model, x)["posterior"][:, 1])
    for report in jb.evaluate(model, x, y), jb.evaluate_files(model, "rows.parquet", "y"):
        assert report.auc.value == pytest.approx(area, abs=report.auc.stderr / 20)


def test_reweighted_figures_equal_those_of_weighted_rows():
    model, priors = random_model("qda", reject_cost=0.4), np.array([0.7, 0.2, 0.1])
    x, y = draw(model, 2000)
    ours = jb.evaluate(model, x, y, priors=priors)
    theirs = jb.evaluate(model, x, y, weights=(priors / np.bincount(y) * len(y))[y])
    for name in "log_loss", "brier", "precision":
        assert_allclose(getattr(ours, name).value, getattr(theirs, name).value)
    assert ours.kappa == pytest.approx(theirs.kappa)
    assert np.isnan(ours.precision.value[-1])
    assert_allclose(ours.reliability.observed.value, theirs.reliability.observed.value)


def test_a_measured_roc_curve_equals_scikit_learn():
    model = random_model("qda", 2)
    x, y = draw(model, 300)
    curve = jb.roc(model, data=x.round(), y=y)
    alarms, hits, _ = metrics.roc_curve(y, answers(model, x.round())["posterior"][:, 1], drop_intermediate=False)
    assert_allclose([curve.false_alarm.value, curve.detection.value], [alarms, hits])
    interval = stats.binomtest(round(hits[9] * y.sum()), y.sum()).proportion_ci()
    assert_allclose([curve.detection.low[9], curve.detection.high[9]], interval)
    with pytest.raises(ValueError, match="class 1 has no valid rows"):
        jb.roc(model, data=x, y=0 * y)


def test_of_classes_that_tie_the_first_is_the_most_probable():
    bins = jb.evaluate(
        jb.Classifier(jb.Posteriors(np.full(3, 1 / 3))), [[0.1, 0.45, 0.45]] * 4, [1, 2, 2, 0]
    ).reliability
    assert_allclose([bins.n[4], bins.predicted[4], bins.observed.value[4]], [4, 0.45, 0.25])


def test_a_row_that_is_impossible_in_its_class_and_a_lone_class():
    report = jb.evaluate(jb.Classifier(jb.Posteriors([0.5, 0.5])), [[1, 0], [0.2, 0.8]], [1, 1])
    assert report.log_loss.value == np.inf
    assert report.brier.value == pytest.approx((1 + 0.04) / 2)
    assert np.isnan(report.auc.value)


@pytest.mark.slow
@pytest.mark.parametrize("n", [100, 1000])
def test_intervals_cover(n):
    model = random_model("qda", 2)
    truth = jb.evaluate(model, *draw(model, 2_000_000, 0, spread=1.3))
    reports = [jb.evaluate(model, *draw(model, n, seed, spread=1.3)) for seed in range(1, 1001)]
    for name in "log_loss", "brier", "auc":
        covered = [
            getattr(each, name).low <= getattr(truth, name).value <= getattr(each, name).high for each in reports
        ]
        assert np.mean(covered) >= 0.93, name


def many_classes(n_classes, n_rows):
    """Posteriors as features, so that any number of classes is cheap. One class has a third of the rows."""
    rng = np.random.default_rng(n_classes)
    y = rng.integers(0, n_classes, n_rows) * (rng.random(n_rows) > 1 / 3)
    p = special.softmax(rng.normal(size=(n_rows, n_classes)) + 3 * np.eye(n_classes)[y], axis=1)
    return jb.Classifier(jb.Posteriors(np.full(n_classes, 1 / n_classes))), p, y


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n_rows", [50, 6000])
def test_many_classes_equal_scikit_learn_and_scipy(n_rows, weighted, monkeypatch):
    for name, value in ("_CHUNK_NUMBERS", 1), ("_FEWEST_CHUNK_ROWS", 700):
        monkeypatch.setattr(measured, name, value)
    for name, value in ("_MOST_RANKED", 1), ("BLOCK_NUMBERS", 5000):
        monkeypatch.setattr(probabilities, name, value)
    monkeypatch.setattr(ranking, "BLOCK_NUMBERS", 5000)
    model, p, y = many_classes(40, n_rows)
    weights = np.random.default_rng(0).integers(0, 3, n_rows) if weighted else np.ones(n_rows, int)
    report = jb.evaluate(model, p, y, weights=weights if weighted else None)
    assert "confusion=<shape (40, 40)>" in repr(report)
    assert "confusion" not in vars(report)
    p, y = p.repeat(weights, 0), y.repeat(weights)
    counts = metrics.confusion_matrix(y, p.argmax(1), labels=range(40)).T
    assert_array_equal(report.counts, counts)
    assert report.kappa == pytest.approx(metrics.cohen_kappa_score(y, p.argmax(1)))
    assert report.brier.value == pytest.approx(((p - np.eye(40)[y]) ** 2).sum(1).mean())
    area = np.mean([metrics.roc_auc_score(y == j, p[:, j]) for j in np.unique(y)])
    assert report.auc.value == pytest.approx(area, abs=1e-12 if n_rows == 50 else 3e-5)
    seen = counts.any(0)
    assert np.isnan(report.confusion.value[:, ~seen]).all()
    confusion = np.array(report.confusion)[:, :, seen]
    for found, hits, n in (
        (confusion, counts[:, seen], counts.sum(0)[seen]),
        (report.action_rates, counts.sum(1), len(y)),
    ):
        low, high = stats.beta.ppf(0.025, hits, n - hits + 1), stats.beta.ppf(0.975, hits + 1, n - hits)
        stderr = np.sqrt(hits * (n - hits) / n**3)
        assert_allclose(found, [hits / n, stderr, np.nan_to_num(low), np.nan_to_num(high, nan=1)], atol=1e-12)


def test_the_printed_report_of_many_classes_is_short(cli, monkeypatch):
    model, p, y = many_classes(40, 600)
    jb.save(model, "model")
    pd.DataFrame({"p": list(p), "y": y}).to_parquet("rows.parquet")
    counts = metrics.confusion_matrix(y, p.argmax(1), labels=range(40)).T
    lines = cli("evaluate", "model", "rows.parquet", "--label", "y").out.splitlines()
    assert len(lines) < 70
    assert max(map(len, lines)) < 80
    worst = lines[lines.index("Classes with the most errors (--json has all)") + 2].split()
    assert worst[:3] == ["0", str(counts[:, 0].sum()), str(counts[1:, 0].sum())]
    true, said, rows = map(int, lines[lines.index("Commonest confusions") + 2].split())
    assert counts[said, true] == rows == (counts * (1 - np.eye(40))).max()
    assert cli("evaluate", "model", "rows.parquet", "--label", "y", "--json").json["counts"] == counts.tolist()
    monkeypatch.setattr("jbayes.cli.evaluate._MOST_JSON_CELLS", 100)
    cells = cli("evaluate", "model", "rows.parquet", "--label", "y", "--json").json["cells"]
    assert_array_equal(list(cells.values()), [*counts.nonzero(), counts[counts > 0]])


@pytest.mark.slow
def test_the_confusion_of_a_cross_validation_has_its_wider_intervals():
    x, y = draw(random_model("qda"), 200)
    report = pickle.loads(pickle.dumps(jb.cross_validate(x, y, "lda")))
    hits, n = (own * report.n_effective / 200 for own in (report.counts[0, 0], report.counts[:, 0].sum()))
    assert report.n_effective < 200
    assert report.confusion.low[0, 0] == pytest.approx(stats.beta.ppf(0.025, hits, n - hits + 1))
