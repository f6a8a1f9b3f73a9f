"""A feature is lost if it is missing far more often than it was in training, and labels can be mapped."""

import pickle

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jbayes as jb
from jbayes.sklearn import SNRSelector

rng = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "a": rng.normal(size=2000),
        "rare": np.where(np.arange(2000) < 20, rng.normal(size=2000), np.nan),
        "port": np.tile(["oslo", "bergen", "oslo", None], 500),
        "y": rng.choice(["yes", "no"], 2000),
    }
)
MODEL = jb.fit(ROWS, "y", "naive")


@pytest.mark.filterwarnings("ignore::jbayes.FitWarning")
@pytest.mark.parametrize("density", ["naive", "lda", "student", "auto"])
def test_a_fit_keeps_the_share_of_rows_that_lacked_each_feature(density):
    rows = ROWS[:100]
    np.testing.assert_allclose(jb.fit(rows, "y", density).missing_shares, rows.drop(columns="y").isna().mean())


def test_levels_that_were_seen_once_predict_unseen_ones():
    towns = ["oslo"] * 30 + [f"town {index}" for index in range(10)]
    assert jb.fit({"town": towns}, [0, 1] * 20, "naive").missing_shares.tolist() == [0.25]


def test_the_shares_last_and_stay_out_of_the_pytree(tmp_path):
    jb.save(MODEL, tmp_path / "model")
    for copy in jb.load(tmp_path / "model"), pickle.loads(pickle.dumps(MODEL)), MODEL.replace(reject_cost=0.1):
        np.testing.assert_allclose(copy.missing_shares, [0, 0.99, 0.25])
    np.testing.assert_allclose(MODEL.subset(["port", "a"]).missing_shares, [0.25, 0])
    assert jax.tree.structure(MODEL) == jax.tree.structure(MODEL.replace(missing_shares=None))
    with pytest.raises(ValueError, match="from 0 to 1 for each of the 3"):
        MODEL.replace(missing_shares=[0, 2, 0])


def test_a_small_table_file_or_stream_that_lost_a_feature_is_refused(cli):
    # The first row still has it.
    lost = ROWS[:40].assign(a=ROWS.a[:1])
    lost.to_csv("lost.csv", index=False)
    for call in (
        lambda: jb.score(MODEL, lost),
        lambda: jb.evaluate_files(MODEL, "lost.csv", "y"),
        lambda: list(jb.BatchScorer(MODEL)(pa.table(lost).to_batches(10))),
    ):
        with pytest.raises(ValueError, match=r"feature 'a' is missing .* 39 of 40 rows .* against 0% in training"):
            call()
    assert len(jb.score(MODEL, lost, max_missing=1).label) == 40
    assert len(jb.score(MODEL, lost[:19]).label) == 19


def test_a_feature_that_was_always_rare_is_not_lost():
    assert jb.score(MODEL, ROWS[20:], ["n_missing"]).n_missing.min() == 1
    with pytest.raises(ValueError, match="feature 'rare'"):
        jb.score(MODEL, pd.concat([ROWS[20:]] * 2))


def test_labels_can_be_mapped(cli):
    jb.save(MODEL, "model")
    ROWS.assign(y=ROWS.y.map({"yes": "Y", "no": "no"})).to_csv("rows.csv", index=False)
    ROWS.assign(y=(ROWS.y == "yes").astype(int)).to_parquet("rows.parquet")
    expected = jb.evaluate(MODEL, ROWS, "y").counts
    assert (jb.evaluate(MODEL, ROWS.assign(y=ROWS.y + "."), "y").counts == expected).all()
    with pytest.raises(ValueError, match=r"label 'Y' is not among .*relabel"):
        jb.evaluate_files(MODEL, "rows.csv", "y")
    done = cli("evaluate", "model", "rows.csv", "--label", "y", "--relabel", "Y=yes", "--json")
    assert done.json["counts"] == expected.tolist()
    assert (jb.evaluate_files(MODEL, "rows.parquet", "y", relabel={1: "yes", 0: "no"}).counts == expected).all()
    for nothing in None, "":
        assert jb.summarize_files("rows.csv", "y", "naive", relabel={"Y": nothing}).moments.classes == ("no",)
    model = jb.fit_files(["rows.csv", "rows.parquet"], "y", "naive", relabel={"Y": 1, "no": 0})
    assert model.classes == (0, 1)
    np.testing.assert_allclose(model.priors, MODEL.priors)


def test_an_almost_empty_column_does_not_cost_a_search_its_rows(cli):
    rows = ROWS[["rare", "a", "y"]].assign(b=rng.normal(size=2000) + (ROWS.y == "yes"))
    expected = jb.select_features(jb.moments(rows[["a", "b"]], rows.y), 1).scores
    rows.to_csv("rows.csv", index=False)
    done = cli("select", "rows.csv", "--label", "y", "-k", 1, "--json")
    assert done.json["names"] == [["b"]]
    np.testing.assert_allclose(done.json["scores"], expected)
    assert "left out feature 'rare'" in done.err
    assert cli("select", "rows.csv", "--label", "y", "-k", 1, "--include", "rare", "--json").json["names"] == [["rare"]]
    for x in rows.drop(columns="y"), rows.drop(columns="y").to_numpy():
        with pytest.warns(jb.FitWarning, match="which most rows lack"):
            selector = SNRSelector(1).fit(x, rows.y)
        assert selector.get_support().tolist() == [False, False, True]
        np.testing.assert_allclose(selector.selection_.scores, expected)
