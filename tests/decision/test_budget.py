"""Budgets: a cap on one action, which stays with the loss that it was set for."""

import pickle
import re

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import jbayes as jb
from tests.conftest import ROOT
from tests.oracles import answers, draw, random_model

POLICY = ROOT / "configs/credit_policy.toml"
MODEL = random_model("lda", 2, 2, features=["a", "b"], classes=["bad", "good"])
X, Y = draw(MODEL, 1000)
AMOUNT = np.random.default_rng(0).lognormal(8, 1, len(X)).round()
ROWS = pd.DataFrame(X, columns=["a", "b"]).assign(
    amount=AMOUNT, region=np.repeat(["north", "south"], 500), outcome=np.array(MODEL.classes)[Y]
)
ALLOWED = max(m for m in range(100) if stats.binom.cdf(m, 1000, 0.05) <= 0.05)
FIXED = {"approve": {"bad": 5, "good": 0}, "decline": {"bad": 0, "good": 1}}
REVIEWING = MODEL.replace(loss=FIXED | {"review": {"bad": 0.05, "good": 0.02}})
DOLLARS = {"loss": FIXED | {"approve": {"bad": {"column": "amount", "times": 0.6}, "good": 0}}}


def within_budget(risks, action):
    """The decisions if only the rows where an action saves most may take it."""
    others = np.where(np.arange(risks.shape[1]) == action, np.inf, risks)
    decisions = others.argmin(1)
    decisions[np.argsort(risks[:, action] - others.min(1))[:ALLOWED]] = action
    return decisions


@pytest.mark.usefixtures("small_batches")
def test_a_budget_under_a_policy_by_row_from_end_to_end(cli):
    loss = np.array([[[0.6 * amount + 50, 0], [120, 120], [0, 0.1 * amount]] for amount in AMOUNT])
    expected = within_budget(answers(MODEL, X, np.repeat([[0.1, 0.9], [0.25, 0.75]], 500, axis=0), loss)["risk"], 1)
    ROWS.to_csv("in.csv")
    jb.save(MODEL, "model")
    options = "--policy", POLICY, "--reject-rate", 0.05
    shown = cli("operating-point", "model", "in.csv", *options, "--action", "review", "-o", "capped").out
    assert "adds 0.6 times amount" in shown
    real, raised = (float(cost) for cost in re.findall(r"^  review +(\S+)", cli("show", "capped").out, re.M))
    assert real == 120 < raised == pytest.approx(jb.load("capped").loss[1, 0], rel=1e-4)
    for policy in (), ("--policy", POLICY):
        cli("score", "capped", "in.csv", "-o", "out.csv", "--outputs", "decision", "--overwrite", *policy)
        assert_array_equal(pd.read_csv("out.csv").decision, expected)
    risk = cli("evaluate", "capped", "in.csv", "--label", "outcome", "--json").json["risk"]["value"]
    assert risk == pytest.approx(loss[np.arange(1000), expected, Y].mean())
    cli("calibrate", "capped", "in.csv", "--label", "outcome", "-o", "calibrated")

    model = jb.operating_point(MODEL, ROWS, reject_rate=0.02, action="review", policy=jb.load_policy(POLICY))
    again = jb.operating_point(pickle.loads(pickle.dumps(model)), ROWS, reject_rate=0.05)
    assert_array_equal(jb.score(jax.tree.map(lambda leaf: leaf, again), ROWS, ["decision"]).decision, expected)


def test_a_named_action_is_capped_and_counted_at_its_real_cost():
    model = jb.operating_point(REVIEWING, X, reject_rate=0.05, action="review")
    expected = within_budget(REVIEWING.risk(X), 2)
    assert model.actions == REVIEWING.actions
    assert_array_equal(model.decide(X), expected)
    risk = pytest.approx(REVIEWING.loss[expected, Y].mean())
    assert jb.evaluate(model, ROWS, "outcome").risk.value == risk
    assert jax.jit(lambda own: jb.evaluate(own, X, ROWS.outcome, probabilities=False).risk.value)(model) == risk
    assert_array_equal(model.replace(budget=None).loss, REVIEWING.loss)


def test_a_reject_cost_is_raised_but_never_lowered():
    model = jb.operating_point(cheap := MODEL.replace(loss=FIXED, reject_cost=0.02), X, reject_rate=0.05)
    assert_array_equal(model.decide(X), expected := within_budget(cheap.risk(X), 2))
    assert jb.evaluate(model, ROWS, "outcome").risk.value == pytest.approx(cheap.loss_matrix[expected, Y].mean())
    with pytest.warns(jb.FitWarning, match="within the budget at its own cost"):
        assert jb.operating_point(cheap.replace(reject_cost=3), X, reject_rate=0.05).reject_cost == 3
    with pytest.warns(jb.FitWarning, match="no row takes 'reject'"):
        jb.operating_point(cheap, X[[0] * 100] * 0, reject_rate=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("n_classes", "action"), [(2, "review"), (2, "reject"), (3, "reject"), (40, "reject")])
def test_exact_simulated_and_measured_risks_agree(n_classes, action):
    base = REVIEWING if action == "review" else random_model("lda", n_classes, 2).replace(reject_cost=0.01)
    x, y = draw(base, 200_000)
    model = jb.operating_point(base, x[:5000], reject_rate=0.2, action=action)
    measured = jb.evaluate(model, x, np.array(model.classes)[y], probabilities=False)
    risk, added = measured.risk, (model.loss_matrix - base.loss_matrix).max() * measured.action_rates.value[-1]
    assert added > 20 * risk.stderr
    if n_classes < 40:
        assert jb.analyze(model).risk == pytest.approx(risk.value, abs=4 * risk.stderr)
    for method in "count", "conditional", "importance":
        found = jb.simulate(jax.random.key(0), model, 200_000, method=method).risk
        assert found.value == pytest.approx(risk.value, abs=4 * np.hypot(risk.stderr, found.stderr))
        assert found.low < found.value < found.high < found.low + added / 2
    traced = jax.jit(lambda own: jb.simulate(jax.random.key(0), own, 200_000, method="importance").risk.value)(model)
    assert traced == pytest.approx(found.value, abs=4 * found.stderr)


def test_a_threshold_is_never_applied_to_another_loss():
    model = jb.operating_point(MODEL.replace(loss=FIXED), X, reject_rate=0.05)
    for use in (
        lambda: jb.evaluate(model, ROWS, "outcome", policy=DOLLARS),
        lambda: jb.score(model, X, policy={"loss": [[500, 0], [0, 100]]}),
        lambda: jb.score(model, X, policy={"reject_cost": None}),
        lambda: model.replace(loss=None),
        lambda: model.decide(X, loss=100 * model.loss),
    ):
        with pytest.raises(ValueError, match="set for its own loss"):
            use()
    assert model.minimum_error().actions == model.classes
    assert model.replace(reject_cost=0.3).replace(loss=None).reject_cost == 0.3
    assert model.replace(budget=None).reject_cost is None

    model = jb.operating_point(model, ROWS, reject_rate=0.05, policy=DOLLARS)
    assert (jb.score(model, ROWS).action == "reject").sum() == ALLOWED
    for use in model.thresholds, lambda: model.decide(X), lambda: jb.analyze(model), lambda: jb.to_onnx(model):
        with pytest.raises(ValueError, match="decides only for the rows of a table"):
            use()
    with pytest.raises(ValueError, match="give a `loss=` too"):
        model.replace(budget=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reject_rate": 0.1}, "say which action .* 'review'"),
        ({"reject_rate": 0.1, "action": "refer"}, "but the actions are"),
        ({"outlier_rate": 0.1, "action": "review"}, "give that too"),
        ({"outlier_rate": 0.1, "policy": DOLLARS}, "only with a budget"),
        ({"false_alarm": 0.1, "policy": DOLLARS}, "cannot depend on a column"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        jb.operating_point(REVIEWING, ROWS, **arguments)


def test_only_a_policy_may_depend_on_a_column():
    for changes in DOLLARS, {"priors": jb.load_policy(POLICY)["priors"]}:
        with pytest.raises(ValueError, match="give them as the policy"):
            MODEL.replace(**changes)
        with pytest.raises(ValueError, match="give them as the policy"):
            jb.fit(ROWS, "outcome", **changes)
