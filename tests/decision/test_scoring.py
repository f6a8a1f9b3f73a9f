from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jbayes as jb
from jbayes.decision.scoring import TABULAR
from tests.families import PRIORS, log_likelihood, model_of
from tests.oracles import answers, draw, random_model

MODEL = random_model("qda", 3, 3, features=list("abc"), classes=[10, 20, 30])
X, Y = draw(MODEL, 5000)


def in_chunks(columns):
    table = pa.table(columns)
    return pa.concat_tables([table[:7], table[7:]])


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, in_chunks, dict])
def test_columns_are_matched_by_name(table):
    scores = jb.score(MODEL, table({"c": X[:, 2], "id": list(map(str, Y)), " A": X[:, 0], "b": X[:, 1]}), TABULAR)
    for output, expected in answers(MODEL, X).items():
        assert_allclose(getattr(scores, output.replace("decide", "decision")), expected, atol=1e-9)
    assert scores.label.dtype == np.int64
    assert_array_equal(scores.label, 10 + 10 * scores.decision)


def test_only_what_is_asked_is_computed():
    scores = jb.score(MODEL, pd.DataFrame(X.astype(np.float32), columns=list("abc")), ["risk"])
    assert scores.risk.dtype == np.float32
    assert scores.posterior is None
    assert scores.label is None
    assert scores.to_arrow().column_names == ["risk_10", "risk_20", "risk_30"]


def test_a_frame_of_one_row_that_is_computed_again():
    """Its results lie both by rows and by columns."""
    row = np.array([[0.5, np.nan, -1, 2]])
    expected = special.softmax(log_likelihood("naive", row, row == row) + np.log(PRIORS), 1)
    assert_allclose(jb.score(model_of("naive"), dict(zip("abcd", row.T, strict=True))).posterior, expected)


def test_rejected_and_invalid_rows_have_no_label(fish):
    scores = jb.score(fish, {"lightness": [3, 5.3, np.inf, 9]})
    table = scores.to_arrow()
    assert table.column_names == ["label", "action", "posterior_salmon", "posterior_sea bass"]
    assert scores.label.tolist() == table["label"].to_pylist() == ["salmon", None, None, "sea bass"]
    assert scores.action.tolist() == table["action"].to_pylist() == ["salmon", "reject", None, "sea bass"]
    assert jb.score(fish.replace(classes=[False, True]), [[3], [5.3]]).to_arrow()["label"].type == pa.bool_()


@pytest.mark.parametrize(
    ("data", "outputs", "message"),
    [
        ({"a": [1], "c": [1]}, None, "missing column 'b'"),
        (pd.DataFrame([[1, 2, 3, 4]], columns=list("abcb")), None, "'b' is ambiguous"),
        ({"a": [1], "b": [1], "c": [1, 2]}, None, "different lengths"),
        (X[:, :2], None, "3 feature"),
        (X, ["probability"], "'probability'"),
        (X, 5, "outputs are"),
    ],
)
def test_bad_input(data, outputs, message):
    with pytest.raises(ValueError, match=message):
        jb.score(MODEL, data, outputs)


def test_evaluate_counts_and_intervals(fish):
    x, y = draw(fish, 2000)
    decisions = answers(fish, x)["decide"]
    report = jb.evaluate(fish, x, np.array(fish.classes)[y])
    errors, losses = (decisions == 1 - y).sum(), fish.loss_matrix[decisions, y]
    assert report.n_errors == errors
    assert_allclose(report.error[2:], stats.binomtest(errors, 2000).proportion_ci())
    assert_allclose(report.risk[:2], [losses.mean(), stats.sem(losses, ddof=0)])
    assert_allclose(report.action_rates.value, np.bincount(decisions) / 2000)
    assert_allclose(report.confusion.value[:, 1], np.bincount(decisions[y == 1]) / (y == 1).sum())


def test_evaluate_reweights_to_priors():
    labels = 10 + 10 * Y
    class_errors = 1 - np.diag(jb.evaluate(MODEL, X, labels).confusion.value)
    assert jb.evaluate(MODEL, X, labels, priors=[0.8, 0.2, 0]).error.value == pytest.approx(
        class_errors @ [0.8, 0.2, 0]
    )
    assert jb.evaluate(MODEL, X, labels, weights=Y == 2).error.value == pytest.approx(class_errors[2])


def test_evaluate_reports_what_it_left_out_and_did_not_see(fish):
    report = jb.evaluate(fish, [[0.0], [np.inf], [9.0], [9.0]], ["salmon", "salmon", None, "sea bass"])
    assert (report.n, report.n_invalid, report.n_unlabelled) == (3, 1, 1)
    # The invalid salmon counts as an error, at that class's greatest loss.
    assert (report.error.value, report.risk.value) == pytest.approx((1 / 3, 1 / 3))
    assert report.risk.high > 1
    with pytest.raises(ValueError, match="label 'cod' is not among"):
        jb.evaluate(fish, [[1.0]], ["cod"])


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_top_lists_the_likeliest_classes(backend):
    # Two classes are the same, one is impossible, and far ones have posteriors that round to 0.
    means, priors = np.array([[0.0], [1], [1], [90], [60], [0.5], [3]]), np.array([1, 1, 1, 1, 1, 0, 1]) / 6
    model = jb.Classifier(jb.Gaussian(means, [[1.0]]), priors=priors, classes=list("abcdefg"))
    x = np.array([[0.9], [-1], [2.5], [np.inf], [np.nan]], np.float32)
    with jb.use_backend(backend):
        scores = jb.score(model, x, ["top", "posterior"], top=9)
    assert ["".join(row) for row in scores.top[[0, 1, 2, 4]]] == ["bcagedf", "abcgedf", "gbcaedf", "abcdegf"]
    assert scores.top[3].tolist() == [None] * 7
    assert_allclose(scores.top_posterior, -np.sort(-scores.posterior), rtol=1e-6)


def test_top_takes_the_place_of_all_posteriors(cli):
    model = jb.Classifier(jb.Gaussian(np.arange(8.0)[:, None], [[1.0]]), classes=range(10, 18), features=["x"])
    assert jb.score(model, [[2.2]], "top").top.tolist() == [[12, 13, 11, 14, 10]]
    jb.save(model, "model.jbayes")
    Path("rows.csv").write_text("x\n2.2\ninf\n")
    cli("score", "model.jbayes", "rows.csv", "-o", "out.parquet", "--top", 2)
    first, second = pq.read_table("out.parquet").to_pylist()
    assert list(first) == ["label", "top_1", "top_2", "top_posterior_1", "top_posterior_2"]
    chances = special.softmax(-((2.2 - np.arange(8)) ** 2) / 2)
    assert_allclose(list(first.values()), [12, 12, 13, *chances[2:4]])
    assert second["top_1"] is None
    assert "--top is 0" in cli("score", "model.jbayes", "rows.csv", "-o", "no.csv", "--top", 0, status=2).err
