"""Priors and losses that depend on columns."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jbayes as jb
from tests.conftest import ROOT
from tests.oracles import answers, draw, random_model

pytestmark = pytest.mark.usefixtures("small_batches")

POLICY = ROOT / "configs/credit_policy.toml"
MODEL = random_model("lda", 2, 2, features=["a", "b"], classes=["bad", "good"])
X, Y = draw(MODEL, 2000)
AMOUNT = np.random.default_rng(0).lognormal(7, 1, len(X)).round()
ROWS = pd.DataFrame(X, columns=["a", "b"]).assign(
    amount=AMOUNT, region=np.repeat(["north", "south"], 1000), outcome=np.array(MODEL.classes)[Y], times=1 + Y
)
LOSS = np.array([[[0.6 * amount + 50, 0], [120, 120], [0, 0.1 * amount]] for amount in AMOUNT])
EXPECTED = answers(MODEL, X, np.repeat([[0.1, 0.9], [0.25, 0.75]], 1000, axis=0), LOSS)


@pytest.mark.parametrize("data", ["in.csv", "in"])
def test_scoring_and_evaluating_files(cli, data):
    ROWS.to_csv(data) if data == "in.csv" else ROWS.to_parquet(data, partition_cols=["region"])
    jb.save(MODEL, "model")
    cli("score", "model", data, "-o", "out.parquet", "--policy", POLICY, "--outputs", "action,risk")
    written = pd.read_parquet("out.parquet")
    assert_allclose(written[["risk_approve", "risk_review", "risk_decline"]], EXPECTED["risk"], rtol=1e-10)
    assert_array_equal(written.action, np.array(["approve", "review", "decline"])[EXPECTED["decide"]])
    options = "--label", "outcome", "--weights", "times", "--policy", POLICY, "--json"
    risk = cli("evaluate", "model", data, *options).json["risk"]
    losses = np.repeat(LOSS[np.arange(len(Y)), EXPECTED["decide"], Y], ROWS.times)
    assert_allclose([risk["value"], risk["stderr"]], [losses.mean(), stats.sem(losses, ddof=0)])
    assert 1.8 < (losses.mean() - risk["low"]) / risk["stderr"] < 2
    assert 2 < (risk["high"] - losses.mean()) / risk["stderr"] < 10
    assert "a model cannot hold" in cli("show", "model", "--policy", POLICY, status=2).err


@pytest.mark.parametrize("priors", [None, [0.1, 0.9]])
def test_a_constant_column_is_a_fixed_loss(priors):
    ROWS.assign(amount=3).to_parquet("in.parquet")
    policy = {"loss": [[0, 1], [{"column": "amount", "plus": 2}, 0]], "reject_cost": 0.6}
    report = jb.evaluate_files(MODEL, "in.parquet", "outcome", policy=policy, priors=priors)
    fixed = jb.evaluate(MODEL.replace(loss=[[0, 1], [5, 0]], reject_cost=0.6), ROWS, "outcome", priors=priors)
    assert_allclose(report.risk[:2], fixed.risk[:2])


def test_frames_and_arrow_batches():
    policy = jb.load_policy(POLICY)
    assert_allclose(jb.score(MODEL, ROWS, ["risk"], policy=policy).risk, EXPECTED["risk"], rtol=1e-10)
    scorer = pickle.loads(pickle.dumps(jb.BatchScorer(MODEL, ["decision"], keep=["region"], policy=policy)))
    table = pa.table(ROWS)
    batches = list(scorer(iter(table.to_batches(700))))
    assert [type(batch) for batch in batches] == [pa.RecordBatch] * 3
    assert pa.Table.from_batches(batches, scorer.schema(table.schema)).equals(scorer(table))
    assert scorer(table).to_pydict() == {"region": ROWS.region.tolist(), "decision": EXPECTED["decide"].tolist()}


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("region", "east", "'east' in row 1500"), ("region", None, "missing in row 1500"), ("amount", None, "row 1500")],
)
def test_a_row_that_the_policy_does_not_cover_is_an_error(column, value, message):
    rows = ROWS.copy()
    rows.loc[1500, column] = value
    rows.to_parquet("in.parquet")
    with pytest.raises(ValueError, match=f"in.parquet: column '{column}' is .*{message}"):
        jb.score_files(MODEL, "in.parquet", "out.csv", policy=jb.load_policy(POLICY))
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("times = 0.1", "time = 0.1", "optionally finite 'times'"),
        ("times = 0.1", "times = nan", "optionally finite 'times'"),
        ("good = 0.75", "good = 0.5", "priors.values.south: the sum"),
        ("values.", "", "need 'column', and 'values'"),
        ('"region"', '"county"', "missing column 'county'"),
    ],
)
def test_mistakes_in_a_policy(old, new, message):
    Path("policy.toml").write_text(POLICY.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        jb.score(MODEL, ROWS, policy=jb.load_policy("policy.toml"))


def test_a_model_that_an_optimiser_has_spoilt_says_so():
    with pytest.raises(ValueError, match=r"prior of -.*jb\.unconstrain"):
        jb.score(jax.tree.map(lambda leaf: leaf - 1 if leaf is MODEL.priors else leaf, MODEL), X)
    with pytest.raises(ValueError, match=r"2000 are invalid.*jb\.unconstrain"):
        jb.evaluate(
            jax.tree.map(lambda leaf: leaf * np.nan if leaf is MODEL.density.means else leaf, MODEL), ROWS, "outcome"
        )
