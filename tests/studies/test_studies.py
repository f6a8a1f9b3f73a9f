import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jbayes as jb
from jbayes.studies import selection_bias
from jbayes.studies.draws import Draws
from tests.conftest import ROOT
from tests.oracles import random_model
from tests.selection_oracle import allowed, ranked, score

CONFIGS = ROOT / "configs"
SNR = 'kind = "snr"\nsnr = { start = 1, stop = 2, points = 2 }\nn = 1e3\n'


def test_error_command(cli, fish):
    report = cli("error", CONFIGS / "fish.toml", "-n", "1e5", "--seed", 1, "--json").json
    assert report["analytic"]["risk"] == jb.analyze(fish).risk
    assert report["simulated"]["risk"]["value"] == jb.simulate(jax.random.key(1), fish, 1e5).risk.value
    assert (report["agree"], report["snr"]) == ({"error": True, "risk": True}, 1.5)
    assert "0.018913" in cli("error", CONFIGS / "fish.toml", "--rtol", 0.01).out
    rare = cli("error", CONFIGS / "fish.toml", "-n", 10, "--method", "count", "--rtol", 0.1, "--seed", 1)
    assert (rare.out.count("untested"), rare.err.count("note: stopped at 10 samples")) == (3, 1)
    assert "n is 0" in cli("error", CONFIGS / "fish.toml", "-n", 0, status=2).err


def test_error_command_prints_what_underflows(cli):
    Path("far.toml").write_text('[density]\nfamily = "gaussian"\nmeans = [[0], [200]]\ncov = [[1]]\n')
    row = next(line for line in cli("error", "far.toml", "--seed", 1).out.splitlines() if line.startswith("  error"))
    assert row.split()[1] == "1.3442e-2174"
    assert "yes" in row


def test_snr_study_writes_a_table_and_a_plot(cli):
    cli("study", CONFIGS / "snr.toml", "-o", "out")
    table = pd.read_csv("out/snr.csv")
    assert_allclose(table.error, stats.norm.sf(np.linspace(0, 10, 21)), rtol=1e-12)
    assert table.agree.all()
    assert Path("out/snr.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in cli("study", CONFIGS / "snr.toml", "-o", "out", status=2).err


@pytest.mark.slow
def test_fukunaga_and_reject_cost_studies():
    problems, costs = (jb.run_study(CONFIGS / f"{name}.toml").table.to_pandas() for name in ("fukunaga", "reject_cost"))
    assert_allclose(problems.error, [0.10027256795444209, 0.09001327148975377, 0.018006300657038683], rtol=1e-11)
    assert_allclose(costs.risk[4], 0.009325550560771098, rtol=1e-11)
    assert_allclose(costs.risk, costs.error + costs.reject_cost * costs.reject_rate)
    assert problems.agree.all()
    assert costs.agree.all()


@pytest.mark.slow
def test_learning_curve_against_fits_to_rows(tmp_path):
    truth = random_model("qda", 2, 2)
    jb.save(truth, tmp_path / "truth")
    (tmp_path / "study.toml").write_text(
        'kind = "learning_curve"\nmodel = "truth"\ndensities = ["qda"]\nrows_per_class = [6, 1e5]\n'
    )
    few, many = jb.run_study(tmp_path / "study.toml").table.to_pylist()
    rng, y = np.random.default_rng(0), np.arange(12) // 6

    def error():
        x = np.vstack(
            [rng.multivariate_normal(*each, 6) for each in zip(truth.density.means, truth.density.cov, strict=True)]
        )
        return jb.analyze(jb.fit(x, y, "qda", priors=truth.priors), truth).error

    errors = [error() for _ in range(300)]
    assert abs(few["error"] - np.mean(errors)) < 4 * np.hypot(few["stderr"], stats.sem(errors))
    assert 0 < many["error"] - many["bayes_error"] < 1e-4


@pytest.mark.slow
def test_studies_on_a_cluster(cli, cluster):
    peaking = 'kind = "peaking"\ndimensions = [1, 5]\nrows = [3]\nreplicates = 600\n'
    grid = 'kind = "grid"\nreplicates = 150\nestimators = ["loo", "bootstrap"]\nrows = 20\nfit.density = "lda"\n'
    grid += 'truth = { problem = "pair", dimension = 2, distance = 2 }\ngrid.truth.distance = [1, 2]\n'
    for text in (peaking, SNR + 'method = "count"', grid):
        Path("study.toml").write_text(text)
        arguments = "study", "study.toml", "-o", "table.csv", "--overwrite", "--json"
        assert cli(*arguments, "--scheduler", cluster.scheduler.address).json == cli(*arguments).json


def test_trunk_study():
    table = jb.run_study(CONFIGS / "trunk.toml").table.to_pandas().set_index(["rows", "dimension"]).loc[10]
    best = [0.15865525393145705, 0.1103356809599234, 0.06538527535027606, 0.04350153878055215, 0.011375761696637779]
    assert_allclose(table.bayes_error[[1, 2, 5, 10, 100]], best, rtol=1e-11)
    mean = np.arange(1, 101) ** -0.5
    estimates = np.random.default_rng(0).normal(mean, size=(2000, 10, 100)).mean(1)
    errors = stats.norm.sf(estimates @ mean / np.linalg.norm(estimates, axis=1))
    assert abs(table.error[100] - errors.mean()) < 6 * stats.sem(errors)
    assert table.error.idxmin() == 20


@pytest.mark.parametrize("listed", [0, 10**6])
def test_the_bias_study_against_a_loop_of_fits(monkeypatch, tmp_path, listed):
    monkeypatch.setattr(selection_bias, "_MOST_LISTED_NUMBERS", listed)
    jb.save(model := random_model("qda", 2, 5), tmp_path / "model")
    study = {"kind": "selection_bias", "model": tmp_path / "model", "k": 2, "rows": [6], "replicates": 4}
    truth, expected = jb.Classifier(model.density), []
    for x, y in zip(*Draws(0, range(4)).rows(truth, (6, 6))[:2], strict=True):
        (subset,), (snr,) = ranked(jb.fit(x, y, "lda", shrinkage=0), allowed(5, 2))
        rule, real = jb.fit(x[:, subset], y, "lda", shrinkage=0), truth.subset(subset)
        expected.append([snr, score(truth, subset, "snr"), stats.norm.sf(snr), jb.analyze(rule, real).error])
    (found,) = jb.run_study(study).table.to_pandas().to_numpy()
    assert_allclose(found[1:], np.column_stack([np.mean(expected, 0), stats.sem(expected)]).ravel(), rtol=1e-9)


def test_features_of_pure_noise_flatter_themselves():
    study = tomllib.loads((CONFIGS / "selection_bias.toml").read_text()) | {"rows": [20], "replicates": 400}
    (row,) = jb.run_study(study).table.to_pylist()
    assert (row["plugin_error"], row["true_error"]) == (pytest.approx(0.26, abs=0.01), pytest.approx(0.5))


def test_drawn_rows_have_the_truths_moments():
    for truth in random_model("lda", 3, 2), random_model("qda", 3, 2):
        x, y, _ = Draws(0, range(2)).rows(truth, 60_000)
        found = jb.fit(x[1], y[1], "qda")
        assert_allclose(found.priors, truth.priors, atol=0.01)
        assert_allclose(found.density.means, truth.density.means, atol=0.05)
        assert_allclose(found.density.cov, np.broadcast_to(truth.density.cov, (3, 2, 2)), atol=0.08)


def test_a_title_is_only_text(cli):
    Path("study.toml").write_text(SNR + 'title = "$\\\\bad{ [red] $ \\u001b[2J"\n')
    assert "\x1b" not in cli("study", "study.toml", "-o", "plot.svg").out
    assert "$\\bad{ [red] $" in Path("plot.svg").read_text()


def test_without_matplotlib_the_table_is_still_written(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "jbayes.plot", raising=False)
    monkeypatch.delitem(vars(jb), "plot", raising=False)
    Path("study.toml").write_text(SNR)
    assert "jbayes[plot]" in cli("study", "study.toml", "-o", "table.parquet").err
    assert len(pd.read_parquet("table.parquet")) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n = 5", "the key kind is missing"),
        ('kind = "sweep"', "kind is 'sweep'"),
        (SNR + "samples = 3", "the key samples is unknown"),
        (SNR.replace("points = 2", "points = 0"), "snr.points is 0"),
        (SNR.replace("points = 2", "points = 1e12"), "snr.points is 1000000000000"),
        ('kind = "peaking"\ndimensions = [1e12]\nrows = [1]', "dimensions has 1,000,000,000,000 features"),
        ('kind = "peaking"\ndimensions = [1]\nrows = [1]\nreplicates = 1e12', "the limit is"),
        ('kind = "selection_bias"\nnoise = 1000000\nk = 1\nrows = [5]', "the limit is"),
        ('kind = "selection_bias"\nnoise = 2\nk = 1\nrows = [1e12]', "the limit is"),
        ('kind = "selection_bias"\nnoise = 2\nk = 3\nrows = [5]', "k is 3, but there are 2 features"),
        (SNR + "priors = [0.9, 0.9]", "priors"),
        ('kind = "models"\nmodels = ["absent.toml"]', "models.0 is 'absent.toml'"),
        ('kind = "learning_curve"\nmodel = "m"\nrows_per_class = [1]', "rows_per_class.0 is 1"),
    ],
)
def test_a_mistake_is_reported_with_its_key(cli, text, message):
    Path("study.toml").write_text(text)
    assert message in cli("study", "study.toml", "-o", "out", status=2).err
    assert not Path("out").exists()
