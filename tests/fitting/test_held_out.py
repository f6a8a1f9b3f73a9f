"""Cross-validation against refitting by hand, and its intervals against the true error."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import metrics

import jbayes as jb
from jbayes.data.batch import read_batch
from jbayes.data.schema import Schema
from jbayes.fitting import folds, held_out
from tests.oracles import answers, draw, random_model

X, Y = draw(random_model("qda"), 90)
FRAME = pd.DataFrame(X).add_prefix("x").assign(y=Y)


def refitted(x, y, density, weights, **options):
    """Each row's posterior from the fit without one copy of it."""
    taken = np.diag(weights if (weights % 1).any() else np.minimum(weights, 1))
    models = (jb.fit(x, y, density, weights=weights - own, details=True, **options)[0] for own in taken)
    return np.concatenate([jb.score(model, x[[row]]).posterior for row, model in enumerate(models)])


@pytest.mark.parametrize(
    ("density", "rows", "options", "refits"),
    [
        ("naive", 90, {"pooling": 0.5, "shrinkage": 0}, 0),
        ("naive", 24, {"shrinkage": 0.2}, 0),
        ("lda", 24, {"shrinkage": 0.2, "priors": [0.6, 0.3, 0.1]}, 0),
        ("qda", 24, {"shrinkage": 0.3, "pooling": 0.4}, 0),
        ("qda", 24, {}, 24),
        ("lda", 24, {"shrinkage": "ledoit-wolf"}, 24),
    ],
)
def test_leave_one_out_is_exact_and_refits_only_if_it_must(density, rows, options, refits, monkeypatch):
    x, y, weights, fits = X[:rows], np.arange(rows) % 3, np.ones(rows), []
    weights[:3] = 2
    fit_summary = held_out.fit_summary
    monkeypatch.setattr(held_out, "fit_summary", lambda *given: fits.append(1) or fit_summary(*given))
    report = jb.cross_validate(x, y, density, folds="loo", weights=weights, **options)
    assert_allclose(report.posterior, refitted(x, y, density, weights, **options), rtol=1e-8)
    assert (len(fits), report.n) == (refits, rows + 3)


@pytest.mark.parametrize("case", ["lone value", "holes", "fractions"])
def test_leave_one_out_on_awkward_rows(case):
    x, y, weights = X[:24].copy(), np.arange(24) % 3, np.ones(24)
    if case == "lone value":
        x[:, 3] = np.arange(24) == 5
    elif case == "holes":
        x[2, 0], weights[7] = np.nan, 0
    else:
        weights = np.linspace(0.01, 0.05, 24)
    report = jb.cross_validate(x, y, "lda", folds="loo", weights=weights, shrinkage=0.1)
    assert_allclose(report.posterior, refitted(x, y, "lda", weights, shrinkage=0.1), rtol=1e-7)


def test_summaries_too_large_to_keep_give_the_same(monkeypatch):
    expected = jb.cross_validate(X, Y, "qda", folds=7).posterior
    monkeypatch.setattr(folds, "_MOST_KEPT_NUMBERS", 0)
    assert_allclose(jb.cross_validate(X, Y, "qda", folds=7).posterior, expected, rtol=1e-9)


def test_figures_of_held_out_posteriors_and_their_intervals():
    report = jb.cross_validate(X, Y, "lda")
    assert report.log_loss.value == pytest.approx(metrics.log_loss(Y, report.posterior))
    assert report.auc.value == pytest.approx(metrics.roc_auc_score(Y, report.posterior, multi_class="ovr"))
    assert (report.n_errors, report.n_effective) == ((report.posterior.argmax(1) != Y).sum(), 45)
    errors = report.n_errors / 2
    expected = stats.beta.ppf([0.025, 0.975], [errors, errors + 1], [46 - errors, 45 - errors])
    assert_allclose([report.error.low, report.error.high], expected)


def test_an_estimate_that_is_worse_than_chance_says_so_in_its_interval():
    # The classes are the same, so each held-out row moves its own class away from it.
    error = jb.cross_validate(np.repeat(X[:40, :1], 2, 0), np.arange(80) % 2, "lda", folds="loo").error
    assert error.low < 0.5 < 0.9 < error.value


def test_repeats_are_averaged_and_count_no_more_rows():
    batch = read_batch(X, Schema(), Y)
    drawn = [folds.stratified_folds(batch.codes, 3, seed) for seed in (4, [4, 1])]
    single = [jb.cross_validate(X, Y, "lda", folds=each) for each in drawn]
    report = jb.cross_validate(X, Y, "lda", folds=3, repeats=2, fold_seed=4)
    assert_allclose(report.posterior, (single[0].posterior + single[1].posterior) / 2)
    assert_allclose(report.counts, (single[0].counts + single[1].counts) / 2)
    assert_allclose([report.n, report.n_effective], [90, 45])


def test_groups_stay_together_and_widen_the_interval():
    rng, patient = np.random.default_rng(0), np.arange(240) // 8
    frame = pd.DataFrame(rng.normal(size=(30, 25))[patient] + 0.05 * rng.normal(size=(240, 25)))
    frame = frame.assign(y=patient % 2, patient=[f"p{each}" for each in patient])
    assert jb.cross_validate(frame.drop(columns="patient"), "y", "lda").error.value < 0.1
    report = jb.cross_validate(frame, "y", "lda", groups="patient")
    assert report.error.low < 0.5 < report.error.high
    assert report.n_effective < 20
    assigned = folds.group_folds(patient % 2, patient, 5, 0)
    assert_array_equal(assigned.reshape(30, 8).std(1), 0)
    assert_array_equal(pd.crosstab(assigned, patient % 2), 24)
    by_hand = jb.cross_validate(frame.drop(columns="patient"), "y", "lda", folds=patient)
    assert_allclose(jb.cross_validate(frame, "y", "lda", folds="loo", groups="patient").posterior, by_hand.posterior)
    assert jb.tune(frame, "y", "lda", grid={"shrinkage": [0.5]}, groups="patient").model.n_features == 25


def test_many_groups_give_even_folds():
    rng = np.random.default_rng(0)
    groups = np.arange(3000).repeat(rng.geometric(0.2, 3000))
    y = np.where(rng.random(len(groups)) < 0.05, 2, groups % 2)
    assigned = folds.group_folds(y, groups, 5, 0)
    assert len(set(zip(groups, assigned, strict=True))) == 3000
    assert_allclose(pd.crosstab(assigned, y, normalize="columns"), 0.2, atol=0.005)


def test_the_bootstrap_is_efron_and_tibshirani_s():
    x, y, batch = X[:60], Y[:60], read_batch(X[:60], Schema(), Y[:60])
    wrong = np.full((8, 60), np.nan)
    for repeat in range(8):
        times = folds.resample(batch, [0, repeat] if repeat else 0)._in_every_fit.astype(int)
        assert_array_equal(np.bincount(y, times), np.bincount(y))
        model = jb.fit(np.repeat(x, times, 0), np.repeat(y, times), "qda", details=True)[0]
        wrong[repeat, times == 0] = (answers(model, x)["decide"] != y)[times == 0]
    missed = np.nanmean(wrong[:, ~np.isnan(wrong).all(0)], 0).mean()
    decisions = answers(jb.fit(x, y, "qda"), x)["decide"]
    training, chance = (decisions != y).mean(), (decisions[:, None] != y).mean()
    weight = 0.632 / (1 - 0.368 * (missed - training) / (chance - training))
    error = jb.cross_validate(x, y, "qda", folds="bootstrap", repeats=8).error
    assert error.value == pytest.approx((1 - weight) * training + weight * missed)
    assert error.low < error.value < missed < error.high


def test_a_policy_that_depends_on_columns():
    rng, fold_of, names = np.random.default_rng(0), np.arange(90) % 3, list(FRAME.columns[:-1])
    frame = FRAME.assign(amount=rng.exponential(3, 90), region=rng.choice(["north", "south"], 90))
    policy = {
        "loss": [[0, {"column": "amount"}, 1], [1, 0, 1], [1, 1, 0]],
        "priors": {"column": "region", "values": {"north": [0.8, 0.1, 0.1], "south": [0.1, 0.2, 0.7]}},
    }
    models = [jb.fit(FRAME[fold_of != fold], "y", "lda") for fold in range(3)]
    by_hand = [jb.evaluate(model, frame[fold_of == fold], "y", policy=policy) for fold, model in enumerate(models)]
    report = jb.cross_validate(frame, "y", "lda", folds=fold_of, features=names, policy=policy)
    assert_array_equal(report.counts, sum(each.counts for each in by_hand))
    assert report.risk.value == pytest.approx(np.mean([each.risk.value for each in by_hand]))


def test_tuning_compares_densities_under_a_policy():
    policy, grid = {"reject_cost": 0.2}, {"shrinkage": [0, 1.0], "smoothing": [2]}
    tuned = jb.tune(FRAME, "y", ["lda", "naive", "qda"], grid=grid, policy=policy, criterion="log_loss")
    choices = [choice for choice, _ in tuned.trials]
    assert choices[1:3] == [{"density": "lda", "shrinkage": 1}, {"density": "naive", "shrinkage": 0, "smoothing": 2}]
    alone = [jb.cross_validate(FRAME, "y", **choice, policy=policy) for choice in choices]
    assert [report.risk.value for _, report in tuned.trials] == [report.risk.value for report in alone]
    assert tuned.best == choices[np.argmin([report.log_loss.value for report in alone])]
    assert tuned.model.reject_cost == 0.2
    assert len(jb.tune(X, Y, ["lda", "naive"], folds=2).trials) == 14


def test_the_command(cli, small_batches):
    frame = FRAME.assign(site=np.arange(90) // 6, y=FRAME.y.astype("Int64").where(np.arange(90) != 4))
    frame[:50].to_csv("a.csv", index=False)
    frame[50:].to_csv("b.csv", index=False)
    with open("policy.toml", "w") as file:
        file.write('loss = [[0, { column = "x0", times = 0.01, plus = 1 }, 1], [1, 0, 1], [1, 1, 0]]')
    common = "cross-validate", "a.csv", "b.csv", "--label", "y", "--density", "lda", "--groups", "site"
    report = cli(*common, "--repeats", 2, "--policy", "policy.toml", "-o", "out.parquet", "--json").json
    expected = jb.cross_validate(frame, "y", "lda", groups="site", repeats=2, policy=jb.load_policy("policy.toml"))
    assert_allclose(list(report["risk"].values()), expected.risk)
    assert (report["classes"], report["n_unlabelled"]) == ([0, 1, 2], 1)
    assert_allclose(pd.read_parquet("out.parquet").iloc[:, 1:], expected.posterior)
    assert "by leave-one-out" in cli(*common, "--folds", "loo").out
    assert "--folds is '1'" in cli(*common, "--folds", 1, status=2).err
    assert "so --repeats would" in cli(*common, "--folds", "loo", "--repeats", 2, status=2).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeats": 0}, "`repeats=` is 0"),
        ({"folds": "jackknife"}, "folds is 'jackknife'"),
        ({"folds": Y}, "one fold holds every row of class 0"),
        ({"groups": Y}, "class 0, 1, 2 has fewer than 2 groups"),
        ({"groups": np.where(np.arange(90) == 7, np.nan, np.arange(90))}, "group is missing in row 7"),
        ({"groups": np.arange(90) // 2, "folds": np.arange(90) % 2}, "several of the given folds"),
        ({"x": np.where(np.arange(90)[:, None] == 77, np.inf, X)}, "inf in row 77"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jb.cross_validate(**{"x": X, "y": Y, "density": "lda"} | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("density", "each", "d", "how"), [("qda", 21, 20, "loo"), ("qda", 12, 10, 10), ("lda", 10, 100, "loo")]
)
def test_nothing_is_found_in_noise(density, each, d, how):
    draws = np.random.default_rng(0).normal(size=(40, 2 * each, d))
    assert (
        np.mean([jb.cross_validate(x, np.arange(2 * each) % 2, density, folds=how).error.value for x in draws]) > 0.46
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("density", "gap", "options"),
    [("lda", 0.5, {}), ("qda", 0.2, {}), ("lda", 0, {"folds": "loo"}), ("lda", 0.5, {"groups": np.arange(200) // 5})],
)
def test_intervals_cover_the_true_error(density, gap, options):
    rng = np.random.default_rng(0)

    def rows(n):
        y, shared = rng.integers(2, size=n // 5).repeat(5), rng.normal(size=(n // 5, 8)).repeat(5, 0)
        y, shared = (y, shared) if "groups" in options else (rng.integers(2, size=n), 0)
        return np.exp(0.7 * (shared + rng.normal(size=(n, 8))) + gap * y[:, None]), y

    (new, truth), covered = rows(20_000), []
    for x, y in (rows(200) for _ in range(200)):
        error = jb.cross_validate(x, y, density, **options).error
        covered.append(error.low <= (jb.fit(x, y, density).decide(new) != truth).mean() <= error.high)
    assert np.mean(covered) >= 0.93
