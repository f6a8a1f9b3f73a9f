"""Profiles and drift, from arrays, frames and files."""

import errno
import gc
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jbayes as jb
from jbayes.data.batch import read_batch
from jbayes.data.histograms import Binning, Histograms
from jbayes.jobs import parts


def loans(n, seed):
    rng = np.random.default_rng(seed)
    bad = rng.random(n) < 0.2
    columns = {
        "income": rng.lognormal(8 - 0.5 * bad, 0.5),
        "gain": np.where(rng.random(n) < 0.08, rng.lognormal(7, 1, n), 0),
        "rate": rng.normal(bad, 1).round() / 10,
        "home": rng.choice(["own", "rent", "other"], n, p=[0.6, 0.3, 0.1]),
    }
    return pd.DataFrame(columns | {"bad": bad})


OLD, NEW = loans(6000, 0), loans(2000, 1)
SCALED = NEW.assign(income=NEW.income * 60)


@pytest.fixture(scope="module")
def model():
    return jb.fit(OLD, "bad", "naive")


def shares_of(model, rows):
    return np.bincount(jb.score(model, rows, "decision").decision, minlength=len(model.actions)) / len(rows)


def test_the_figures_follow_their_formulas(model):
    report, edges = jb.drift(model, new := NEW.assign(income=NEW.income * 1.1)), model.profile.histograms.marks[0]
    counts = np.array([np.bincount(np.searchsorted(edges, own.income).clip(1, 12)) for own in (OLD, new)])
    p, q = (counts := counts[:, counts.all(0)]) / [[len(OLD)], [len(new)]]
    assert_allclose(report.psi[0], ((q - p) * np.log(q / p)).sum(), 1e-9)
    assert_allclose(report.p_value[0], stats.chi2_contingency(counts, lambda_="log-likelihood").pvalue, 1e-6)
    assert_allclose(
        [report.training_action_shares, report.action_shares], [shares_of(model, own) for own in (OLD, new)]
    )
    # It is surely there, and too small to matter.
    assert report.p_value[0] < 1e-6
    assert not report.notes()


@pytest.mark.parametrize(
    ("name", "values", "told"),
    [
        ("income", SCALED.income, "100.0% of the rows are above"),
        ("gain", NEW.gain * 60, "are above"),
        ("gain", NEW.gain.replace(0, -99999), "are at most"),
        ("rate", NEW.rate.where(NEW.index % 2 > 0), "50.0% of the rows lack it, against 0.0%"),
        ("rate", np.nan, "100.0% of the rows lack it"),
        ("home", NEW.home.replace("rent", "Rented"), "unseen level"),
        ("home", "other", "100.0% of the rows hold 'other'"),
    ],
)
def test_the_feature_that_moved_is_named(model, name, values, told):
    report = jb.drift(model, NEW.assign(**{name: values}))
    assert report.moved == (name,)
    assert told in report.notes()[0]


@pytest.mark.parametrize(("n", "rate", "value"), [(300, 0.6, 1), (6000, 0.6, 1), (6000, 0.01, 60)])
def test_a_rare_flag_that_changes_its_rate_or_its_value(n, rate, value):
    def rows(n, rate, value):
        return np.c_[np.random.default_rng(n).normal(size=n), value * (np.arange(n) < rate * n)]

    fitted = jb.fit(rows(n, 0.01, 1), np.arange(n) % 2, "lda")
    assert jb.drift(fitted, rows(5000, rate, value)).moved == ("x1",)
    assert jb.drift(fitted, rows(100_000, 0.02, 1)).moved == ()


def test_other_forms_of_the_same_rows_have_not_moved(model):
    assert_allclose(jb.drift(model, OLD.astype({"rate": np.float32})).psi, 0, atol=1e-12)
    weights = np.arange(len(NEW)) % 3
    assert_allclose(
        jb.drift(model, NEW, weights=weights).psi, jb.drift(model, NEW.loc[NEW.index.repeat(weights)]).psi, 0.1
    )
    assert not any(
        jb.drift(model, NEW[start : start + size]).notes() for size in (1, 2, 9, 40) for start in (0, 50, 99)
    )


def test_the_scale_of_the_weights_changes_no_verdict(model):
    rows = NEW.assign(rate=NEW.rate + 0.3)
    for weight in 1e-100, 2 / len(rows), 1e100:
        report = jb.drift(model, rows, weights=np.full(len(rows), weight))
        assert (report.moved, report.actions_moved) == (("rate",), True)
    for weight in 1e-200, 1e200:
        with pytest.raises(ValueError, match="rescale the weights"):
            jb.drift(model, rows, weights=np.full(len(rows), weight))


def test_score_warns(model):
    assert jb.score(model, NEW).moved == ()
    with pytest.warns(jb.DriftWarning, match="feature 'income' has moved"):
        assert jb.score(model, SCALED).moved == ("income",)


@pytest.mark.parametrize("n", [1500, 30_000])
def test_score_warns_of_a_rare_value_that_has_moved(n):
    rng = np.random.default_rng(0)

    def rows(n):
        rare = rng.random((2, n)) < 0.03
        return pd.DataFrame({"a": rng.normal(size=n), "insured": np.where(rare[0], "yes", "no"), "fee": 5.0 * rare[1]})

    fitted, new = jb.fit(rows(2000), np.arange(2000) % 2, "naive"), rows(n)
    assert jb.score(fitted, new).moved == ()
    for name, changed in ("insured", new.insured.replace("yes", "Y")), ("fee", new.fee * 60):
        with pytest.warns(jb.DriftWarning, match=f"feature '{name}' has moved"):
            jb.score(fitted, new.assign(**{name: changed}))


def test_a_small_fit_sees_its_actions_move():
    rng, y = np.random.default_rng(0), np.arange(100) % 2
    for _ in range(10):
        fitted = jb.fit(rng.normal(3 * y[:, None], 1, (100, 2)), y, "lda")
        assert jb.drift(fitted, rng.normal(3 * (rng.random((5000, 1)) < 0.2), 1, (5000, 2))).actions_moved


def many_classes(n_classes):
    """A model, new rows, and reports on those under three policies."""
    rng = np.random.default_rng(3)
    y = rng.integers(n_classes, size=50_000)
    x = rng.normal(rng.normal(0, 1.6, (n_classes, 5))[y])
    fitted, new = jb.fit(x[:30_000], y[:30_000], "lda"), x[30_000:]
    policies = {}, {"reject_cost": 0.6}, {"priors": rng.dirichlet(np.ones(n_classes))}
    return fitted, new, [jb.drift(fitted.replace(**policy), new) for policy in policies]


@pytest.mark.parametrize("n_classes", [10, 30, 60])
def test_the_shares_of_many_actions_follow_the_policy(n_classes):
    for report in many_classes(n_classes)[2]:
        assert_allclose(report.training_action_shares, report.action_shares, atol=0.04)


def test_another_policy_raises_no_alarm_among_many_classes():
    fitted, new, reports = many_classes(150)
    assert not any(report.actions_moved for report in reports)
    assert jb.drift(fitted, new + np.array([3, 0, 0, 0, 0])).actions_moved


def test_no_row_is_in_a_profile():
    rows = OLD[:300].assign(home=np.where(OLD.index[:300] < 4, "castle", OLD.home[:300]))
    rows.loc[7, "income"] = 123456.789
    fitted = jb.fit(rows, "bad", "naive")
    pickled, (marks, shares, n) = pickle.dumps(fitted), fitted.profile.histograms
    assert not any(value.tobytes() in pickled for value in rows.income.to_numpy())
    assert marks[0][np.isfinite(marks[0])].max() < 1e5
    assert fitted.family.levels[3].index("castle") not in marks[3]
    counts = np.r_[shares[:3].ravel(), fitted.profile.scores.shares] * n
    assert counts[counts > 1e-9].min() > 4.99


@pytest.mark.parametrize("n", [21, 33, 400])
def test_no_bin_or_edge_belongs_to_a_few_rows(n):
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(n, 500))
    tied = np.where(plain < rng.normal(size=500), 0.0123456, plain)
    x = np.hstack([1e9 + rng.random(plain.shape), 1 / plain, tied, np.where(plain < plain[0], np.nan, plain)])
    marks, shares, _ = found = Histograms.of(x, None, levels := (None,) * 2000, None)
    counts = (shares * n).round()
    assert_allclose(found.folded(Binning(marks, levels).count(x) / n, levels), shares, atol=1e-12)
    assert_allclose(Histograms.of(x, np.ones(n), levels, None).shares, shares, atol=1e-12)
    assert not np.isin(counts[marks[:, 0] < np.inf, :-1], [1, 2, 3, 4]).any()
    assert not np.isin(marks[500:], x[:, 500:]).any()
    assert (counts[:1000] > 0).sum(1).min() >= 2


@pytest.mark.parametrize("d", [3, 300])
@pytest.mark.parametrize("weighted", [False, True])
def test_rows_are_counted_in_their_cells(d, weighted):
    rng, levels = np.random.default_rng(0), ((0, 1, 2), *[None] * (d - 1))
    x, weights = np.c_[rng.integers(3, size=600), rng.normal(size=(600, d - 1))], rng.random(600) if weighted else None
    x[rng.random(x.shape) < 0.1], marks = np.nan, np.tile(np.arange(-6, 7) / 4, (d, 1))
    marks[0] = 2, 0, *[np.inf] * 11
    cells = np.c_[np.select([x[:, 0] == 2, x[:, 0] == 0], [0, 1], 13), np.searchsorted(marks[1], x[:, 1:])]
    expected = [np.bincount(own, weights, 15) for own in np.where(np.isnan(x), 14, cells).T]
    assert_allclose(Binning(marks, levels).count(x, weights), expected, atol=1e-9)


def test_a_fitted_model_holds_no_rows():
    x = np.random.default_rng(0).normal(size=(997, 3))
    held, seen = [jb.fit(x, np.arange(997) % 2, "qda").profile], set()
    while held:
        if id(each := held.pop()) not in seen and not isinstance(each, type):
            seen.add(id(each))
            assert not callable(each)
            assert not isinstance(each, np.ndarray) or max(each.shape) < 997 / 4
            held += [each.base] if isinstance(each, np.ndarray) else gc.get_referents(each)
    assert jb.fit(x, np.arange(997) % 2, "qda", profile=False).profile is None


def test_no_far_or_heavy_row_can_be_read_from_the_actions():
    # The log odds are x, so a mean that one row ruled would give its value.
    model, x = jb.Classifier(jb.Gaussian([[-0.5], [0.5]], [[1.0]])), np.random.default_rng(0).normal(size=(300, 1))
    x[0], weights = 12345.678, np.where(np.arange(300) == 1, 1e9, 1)
    odds = np.diff(jb.add_profile(model, x, weights=weights).profile.scores.logs)
    assert odds.max() < x[1:].max()
    assert abs(odds - x[1]).min() > 1e-6


@pytest.mark.parametrize("density", ["lda", "qda", "naive"])
def test_a_plain_fit_compiles_nothing(density, monkeypatch):
    rows = OLD[:500].drop(columns=[] if density == "naive" else "home")
    rows = rows if density == "lda" else rows.assign(rate=rows.rate.where(rows.index % 7 > 0))
    with monkeypatch.context() as patch:
        patch.delattr("jbayes.decision.profiling.compute_on_host")
        fitted = jb.fit(rows, "bad", density, reject_cost=0.2)
    x = read_batch(rows, fitted.schema).rows[:]
    assert_allclose(fitted.family.log_prob_on_host(x).T, fitted.log_likelihood(x, observed=x == x), 1e-10)
    assert_allclose(jb.drift(fitted, rows).training_action_shares, shares_of(fitted, rows), atol=0.01)


def test_reference_rows_that_are_more_complete_than_the_training_rows():
    rng = np.random.default_rng(0)
    rows = OLD.assign(home=[f"town {each}" for each in rng.integers(60, size=len(OLD))])
    fitted = jb.fit(rows.assign(home=rows.home.where(rows.index % 3 > 0)), "bad", "naive")
    assert jb.drift(jb.add_profile(fitted, rows), rows).psi[3] < 1e-9


def test_it_survives_changes_of_the_model(model, tmp_path):
    jb.save(model, tmp_path / "model")
    loaded, psi = jb.load(tmp_path / "model"), jb.drift(model, SCALED).psi
    changed = loaded.replace(priors=[0.5, 0.5], reject_cost=0.3, calibration=jb.Calibration(2.0, np.array([0.2, 0])))
    report = jb.drift(changed, SCALED)
    assert_array_equal(report.psi, psi)
    assert_allclose(report.training_action_shares, shares_of(changed, OLD), atol=0.01)
    assert report.actions_moved
    report = jb.drift(loaded.subset(["rate", "income"]), SCALED)
    assert_array_equal(report.psi, psi[[2, 0]])
    assert report.training_action_shares is None
    assert jb.drift(loaded.replace(ignored=["income"]), SCALED).moved == ()


def test_a_model_with_no_profile(model, cli):
    for bare in (jax.tree.map(lambda leaf: leaf, model), jb.fit(jb.summarize(OLD, "bad", "naive"))):
        with pytest.raises(ValueError, match=r"no profile.*add_profile"):
            jb.drift(bare, NEW)
    assert jb.drift(jb.add_profile(bare, SCALED), NEW).moved == ("income",)
    with pytest.raises(ValueError, match="20 or more"):
        jb.add_profile(bare, NEW[:5])
    with pytest.raises(ValueError, match="no rows"):
        jb.drift(model, NEW[:0])
    with pytest.raises(ValueError, match="not that of a model with 2 classes and 1 features"):
        jb.drift(model.subset([0]).replace(profile=model.profile), NEW)
    jb.save(bare, "model")
    NEW.to_csv("new.csv", index=False)
    assert "jbayes add-profile" in cli("drift", "model", "new.csv", status=2).err
    assert cli("score", "model", "new.csv", "-o", "out.csv", "--json").json["drift"] is None


def test_files_and_a_resumed_job(cli, small_batches, monkeypatch):
    # Sorted rows show whether every batch is sampled alike.
    monkeypatch.setattr("jbayes.data.uniform._MOST_ROWS", 1500)
    OLD.sort_values("income").to_csv("old.csv", index=False)
    SCALED.to_parquet("new.parquet")
    cli("fit", "old.csv", "--label", "bad", "--density", "naive", "-o", "model")
    assert max(cli("drift", "model", "old.csv", "--check", "--json").json["psi"]) < 0.03
    assert "Feature 'income' has moved" in cli("drift", "model", "new.parquet", "--check", status=3).out
    assert_allclose(jb.drift(jb.load("model"), Path("new.parquet")).psi, jb.drift(jb.load("model"), SCALED).psi)
    whole, write = cli("score", "model", "new.parquet", "-o", "out.csv", "--json"), parts.write_encoded
    assert "note: feature 'income' has moved" in whole.err
    assert "note: the actions have moved" in whole.err

    def write_or_fail(pieces, path, metadata):
        if not path.stem.endswith("-00000"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(pieces, path, metadata)

    command = "score", "model", "new.parquet", "-o", "out/", "--json"
    with monkeypatch.context() as patch:
        patch.setattr(parts, "write_encoded", write_or_fail)
        cli(*command, status=75)
    resumed = cli(*command).json
    assert 0 < resumed["n_resumed"] < len(SCALED)
    assert resumed["drift"] == cli(*command).json["drift"] == whole.json["drift"]


@pytest.mark.slow
def test_a_cluster_gives_the_same_profile_and_report(small_batches, cluster):
    loans(20_000, 2).to_parquet("old.parquet", row_group_size=500)
    local, remote = (jb.fit_files("old.parquet", "bad", "lda", executor=each) for each in (None, cluster))
    assert_array_equal(local.profile.histograms.shares, remote.profile.histograms.shares)
    assert_allclose(jb.drift(local, "old.parquet", executor=cluster).psi, jb.drift(local, "old.parquet").psi)


@pytest.mark.parametrize("unlabelled", [False, True])
def test_a_sample_stands_for_weighted_and_labelled_rows(unlabelled):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40_000, 1)), np.arange(40_000) % 2
    weights, y = (None, np.where(x[:, 0] > 0, y, np.nan)) if unlabelled else (np.exp(x[:, 0]), y)
    fitted = jb.fit(x, y, "naive", weights=weights, details=True)[0]
    assert jb.drift(fitted, abs(x) if unlabelled else x + 1).psi[0] < 0.01
    assert jb.drift(fitted, x).moved == ("x0",)


@pytest.mark.slow
def test_the_actions_of_several_classes_under_other_policies():
    rng = np.random.default_rng(0)
    y = rng.integers(6, size=8000)
    x = rng.normal(size=(6, 3))[y] + rng.normal(size=(8000, 3))
    x[::5, 0] = np.nan
    fitted = jb.fit(x, y, "qda")
    sharp = {"reject_cost": 0.1, "calibration": jb.Calibration(0.1, np.zeros(6))}
    for policy in ({"reject_cost": 0.4}, {"priors": np.arange(1, 7) / 21}, {"loss": rng.random((6, 6))}, sharp):
        changed = fitted.replace(**policy)
        assert_allclose(jb.drift(changed, x).training_action_shares, shares_of(changed, x), atol=0.04)


@pytest.mark.slow
def test_sparse_rows_are_judged_by_their_actions(monkeypatch):
    rng = np.random.default_rng(0)
    y = np.arange(2000) % 2
    x = scipy.sparse.csr_array(rng.poisson(rng.random((2, 50))[y]))
    monkeypatch.delattr("jbayes.decision.profiling.compute_on_host")
    fitted = jb.fit(x, y, "multinomial")
    # The second class cannot produce the first feature, and no class the last.
    strict = jb.Classifier(jb.Multinomial([[0.5, 0.5, 0], [0, 1, 0]]), priors=[0.9, 0.1])
    rows = scipy.sparse.csr_array(np.repeat([[1, 9, 0], [0, 9, 0], [0, 1, 1], [np.nan, 1, 0]], [30, 10, 20, 5], 0))
    assert_allclose(jb.drift(jb.add_profile(strict, rows), rows[:40]).training_action_shares, [0.75, 0.25])
    assert not jb.drift(fitted, x[:500]).notes()
    assert "the actions have moved" in jb.drift(fitted, x[::2]).notes()[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_old", "n_new", "d"), [(24, 5000, 300), (60, 30, 1000), (5000, 5, 300), (3000, 1_000_000, 3)]
)
def test_unshifted_rows_raise_no_alarm(n_old, n_new, d):
    rng = np.random.default_rng(0)

    def rows(n):
        x = rng.standard_t(2, (n, d))
        x[:, ::3], x[:, 1::3] = x[:, ::3].round() + 0.5, x[:, 1::3].clip(1)
        return x

    fitted = jb.fit(rows(n_old), np.arange(n_old) % 2, "naive", reject_cost=0.2, details=True)[0]
    assert jb.drift(fitted, rows(n_new)).notes() == []
