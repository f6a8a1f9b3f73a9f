"""Rates and priors that hold although the densities are wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from scipy import stats

import jbayes as jb
from tests.persistence.runtime import session_of


def skewed(n, seed, rate=0.3):
    rng = np.random.default_rng(seed)
    y = (rng.random(n) < rate).astype(int)
    return np.c_[np.exp(rng.normal(size=n) + y), rng.standard_t(2, n) + y], y


MODEL = jb.fit(*skewed(500, 0), "qda", features=["a", "b"])
X, Y = skewed(1000, 1)


def allowed(n, rate):
    return max(m for m in range(n) if stats.binom.cdf(m, n, rate) <= 0.05)


def test_thresholds_are_the_order_statistics(cli):
    rates = {"false_alarm": 0.02, "reject_rate": 0.2, "outlier_rate": 0.05}
    alarms = jb.operating_point(MODEL, X, Y, false_alarm=0.02).decide(X[Y == 0])
    assert alarms.sum() == allowed(len(alarms), 0.02)
    assert (jb.operating_point(MODEL, X, outlier_rate=0.05).decide(X) == 2).sum() == allowed(1000, 0.05)
    pd.DataFrame(X, columns=MODEL.features).assign(y=Y).to_csv("rows.csv")
    jb.save(MODEL, "model")
    flags = [text for name, rate in rates.items() for text in (f"--{name.replace('_', '-')}", rate)]
    cli("operating-point", "model", "rows.csv", "--label", "y", *flags, "-o", "capped")
    decisions = jb.score(jb.load("capped"), X, ["decision"]).decision
    assert_array_equal(decisions, jb.operating_point(MODEL, X, Y, **rates).decide(X))
    assert (decisions == 2).sum() == allowed(1000, 0.2)
    assert (decisions[Y == 0] == 1).sum() <= alarms.sum()


def test_ties_do_not_break_a_rate_and_actions_need_not_be_classes():
    loss = {"decline": {"good": 1, "bad": -2}, "approve": {"good": 0, "bad": 5}}
    model, x = MODEL.replace(classes=["good", "bad"]).replace(loss=loss), X[Y == 0].round()
    for rate in 0.01, 0.1, 0.5:
        declined = jb.score(jb.operating_point(model, x, false_alarm=rate), x.astype(np.float32)).action == "decline"
        assert 0 < declined.sum() <= allowed(len(x), rate)


def test_a_simulation_rejects_outliers_too():
    model = jb.Classifier(jb.Gaussian([[0.0], [50.0]], [[1.0]]), outlier_level=0.1)
    for method in "count", "auto":
        assert jb.simulate(jax.random.key(0), model, 50_000, method=method).action_rates.value[2] == pytest.approx(
            0.1, abs=0.005
        )
    with pytest.raises(jb.NoExactFormError):
        jb.analyze(model)


@pytest.mark.slow
def test_an_outlier_level_near_one_is_applied_in_float64_or_not_at_all():
    x = np.random.default_rng(0).normal(size=(1000, 20)).astype(np.float32)
    model = jb.operating_point(jb.Classifier(jb.Gaussian(np.zeros((2, 20)), 16 * np.eye(20))), x, outlier_rate=0.05)
    distances = (x.astype(float) ** 2).sum(1)
    expected = 2 * (distances >= np.sort(distances)[-allowed(1000, 0.05)])
    assert 1 - model.outlier_level < 1e-6
    for rows in x, scipy.sparse.csr_array(x):
        assert_array_equal(model.decide(rows), expected)
        assert_array_equal(jb.score(model, rows, "decision").decision, expected)
    assert jb.score(model, x, ["decision", "typicality"]).typicality.dtype == np.float32
    assert_array_equal(session_of(jb.to_onnx(model)).run(["decision"], {"x": x})[0], expected)
    with jax.enable_x64(True):
        assert_array_equal(jax.jit(model.decide)(x.astype(float)), expected)
    key = jax.random.key(0)
    assert jb.simulate(key, model, 1000).action_rates.value[2] == 1
    for call in lambda: model.decide(jnp.asarray(x)), lambda: jax.jit(lambda key: jb.simulate(key, model, 1000))(key):
        with pytest.raises(ValueError, match="float32 cannot apply"):
            call()
    assert jax.jit(jb.Classifier.decide)(model, np.stack([x[0], 10 * x[0]])).tolist() == [jb.INVALID, 2]


def test_reference_rows_make_the_priors_of_any_model_right(cli):
    model, reference = jb.fit(*skewed(500, 0), "naive", features=["a", "b"]), skewed(40_000, 2)
    new = skewed(40_000, 3, rate=0.05)[0]
    adapted = jb.adapt_priors(model, new, reference=reference)
    assert adapted.priors[1] == pytest.approx(0.05, abs=0.015)
    assert abs(jb.adapt_priors(model, new).priors[1] - 0.05) > 0.015
    pd.DataFrame(new, columns=model.features).to_parquet("new.parquet")
    pd.DataFrame(reference[0], columns=model.features).assign(y=reference[1]).to_parquet("known.parquet")
    jb.save(model, "model")
    report = cli(
        "adapt-priors", "model", "new.parquet", "--reference", "known.parquet", "--label", "y", "-o", "out", "--json"
    )
    assert report.json["priors"] == pytest.approx(adapted.priors)


@pytest.mark.parametrize(
    ("rows", "rates", "message"),
    [
        (298, {"reject_rate": 0.01}, "298 valid rows, and a rate of 0.01 needs 299 or more"),
        (1000, {}, "give a rate"),
        (1000, {"false_alarm": 5}, "false_alarm is 5"),
        (1000, {"outlier_rate": 0.2, "reject_rate": 0.1}, "use up"),
    ],
)
def test_bad_input(rows, rates, message):
    with pytest.raises(ValueError, match=message):
        jb.operating_point(MODEL, X[:rows], **rates)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rate"), [("false_alarm", 0.01), ("reject_rate", 0.1), ("outlier_rate", 0.05)])
def test_rates_hold_on_new_rows(name, rate):
    x, y = skewed(300_000, 9999)
    x, counted = (x[y == 0], 1) if name == "false_alarm" else (x, 2)
    scores = jb.score(MODEL, x, ["posterior", "log_posterior", "typicality"])
    odds, held = np.diff(scores.log_posterior)[:, 0], []
    for seed in range(1000):
        point = jb.operating_point(MODEL, *skewed(1500, 100 + seed), **{name: rate})
        if name == "false_alarm":
            events = odds > np.log(point.loss[1, 0] / point.loss[0, 1])
        else:
            events = (
                scores.typicality < point.outlier_level
                if name == "outlier_rate"
                else scores.posterior.min(1) > point.reject_cost
            )
        if not seed:
            assert_array_equal(events, point.decide(x) == counted)
        held.append(events.mean())
    print(f"{name} held in {np.mean(np.array(held) <= rate):.1%} of runs, at a mean of {np.mean(held):.4f}")
    assert np.mean(np.array(held) <= rate) >= 0.93
    assert np.mean(held) > rate / 3
