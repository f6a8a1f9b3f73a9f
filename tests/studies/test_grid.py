import itertools
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import jbayes as jb
from jbayes.engine.workers import in_float64
from jbayes.studies import cells
from jbayes.studies.axes import read_axes
from jbayes.studies.draws import Draws
from jbayes.studies.problems import Friedman, Pair
from jbayes.studies.summary import estimator_figures, true_figures
from tests.conftest import ROOT
from tests.oracles import random_model
from tests.test_docs import blocks

CONFIGS = ROOT / "configs"
PAIR = {"problem": "pair", "dimension": 2, "distance": 2}
LDA = {"truth": PAIR, "fit": {"density": "lda", "shrinkage": 0}, "replicates": 100}
TEXT = """kind = "grid"
replicates = 130
estimators = ["loo", "bootstrap"]
truth = { problem = "pair", dimension = 2, distance = 2 }
fit = { density = "lda", shrinkage = 0 }
grid.rows_per_class = [8, 12]
"""


def run(*tables, **keys):
    study = {"kind": "grid"} | dict(itertools.chain(*(table.items() for table in tables))) | keys
    return jb.run_study(study).table.to_pandas()


def test_a_grid_over_a_files_parameters(tmp_path, fish):
    jb.save(fish, tmp_path / "fish.jbayes")
    grid = {"truth.density.means.1.0": {"start": 5, "stop": 7, "points": 3}, "truth": {"priors": [[0.5, 0.5]]}}
    for path in CONFIGS / "fish.toml", tmp_path / "fish.jbayes":
        table = run(truth={"model": path}, grid=grid, measure="error")
        assert list(table)[:5] == ["density.means.1.0", "priors", "error", "stderr", "method"]
        assert_allclose(table.error, stats.norm.sf([0.5, 1, 1.5]), rtol=1e-12)
    risks = run(truth={"model": path}, grid={"truth.reject_cost": [0.2, 0.1]}).risk
    assert_allclose(risks, [jb.analyze(fish.replace(reject_cost=cost)).risk for cost in (0.2, 0.1)])


def test_a_key_is_set_after_its_table():
    densities = [{"family": "gaussian", "means": [[0], [9]], "cov": [[1]]}]
    table = run(truth=PAIR, grid={"truth.density.means.1.0": [2, 4], "truth.density": densities})
    assert_allclose(table.error, stats.norm.sf([1, 2]))


def test_ranges_of_counts_are_whole():
    reach = {"start": 2, "stop": 5, "points": 3}
    for axis in read_axes({"fit.components": reach, "rows_per_class.0": reach}):
        assert repr(axis.values) == "[2, 4, 5]"


def test_a_truth_lacks_its_ignored_features(tmp_path):
    jb.save(jb.Classifier(jb.Gaussian([[0, 0], [5, 2]], np.eye(2)), ignored=[0]), tmp_path / "model.jbayes")
    assert_allclose(run(truth={"model": tmp_path / "model.jbayes"}).error, stats.norm.sf(1))
    assert_allclose(run(truth=PAIR | {"ignored": [1]}).error, stats.norm.sf(0.5**0.5))


@pytest.mark.slow
def test_the_noise_of_test_rows_does_not_raise_the_rows_needed():
    keys = LDA | {"target": 0.168, "assurance": 0.9, "replicates": 400, "rows_per_class": 10, "most_rows": 400}
    keys |= {"n": 1e4, "method": "count"}
    (exact,), (counted,) = (run(keys, exact=flag).itertuples() for flag in (True, False))
    assert counted.rows_low <= exact.rows_needed <= counted.rows_high < 3 * exact.rows_needed
    assert counted.rows_needed == pytest.approx(exact.rows_needed, rel=0.3)


def test_cases_set_keys_together():
    cases = [{"name": "near", "truth": {"distance": 1}}, {"truth": {"separation": 2}}]
    table = run(truth=PAIR, grid={"case": cases})
    assert table.case.tolist() == ["near", "truth = separation = 2"]
    assert_allclose(table.error, stats.norm.sf([0.5, 2]))


@pytest.mark.slow
def test_heavy_tails_and_contamination():
    grid = {"truth.df": [3, np.inf], "truth.contamination": [0, 0.2]}
    table = run(truth=PAIR | {"dimension": 1, "contamination_scale": 4}, grid=grid, n=1e5)
    expected = [
        (1 - share) * stats.t.sf(1, df) + share * stats.t.sf(1 / 4, df)
        for df, share in itertools.product(*grid.values())
    ]
    assert (abs(table.error - expected) <= 4 * table.stderr.fillna(1e-9)).all()
    assert table.method[[0, 2]].tolist() == ["simulated", "exact"]


@pytest.mark.slow
def test_a_simulated_true_error_against_students_tail():
    keys = LDA | {"truth": PAIR | {"df": 4, "priors": [0.5, 0.5]}, "rows_per_class": 30, "test_rows": 300, "n": 1e4}
    keys |= {"estimators": "resubstitution", "replicates": 600}
    each, (summary,) = run(keys, each_replicate=True), run(keys).itertuples()
    truth = jb.Classifier(jb.StudentT([[0, 0], [2**0.5] * 2], np.eye(2), 4))
    rows, exact = in_float64(lambda: Draws(0, range(600)).rows(truth, (30, 30))), []
    for x, y in zip(rows.x, rows.y, strict=True):
        rule = jb.fit(x, y, "lda").density
        slopes = np.linalg.solve(rule.cov, rule.means[1] - rule.means[0])
        margins = (truth.density.means - rule.means.mean(0)) @ slopes / np.linalg.norm(slopes)
        exact.append(stats.t.sf(margins * [-1, 1], 4).mean())
    assert summary.method == "simulated"
    assert abs((each.error - exact).mean()) < 4 * stats.sem(each.error - exact)
    # The test rows' noise is most of the spread, and is taken out.
    assert each.error.std() > 1.5 * np.std(exact)
    assert_allclose(summary.sd, np.std(exact), rtol=0.3)
    assert abs(summary.rmse - np.sqrt(np.mean((each.resubstitution - exact) ** 2))) < 2 * summary.rmse_stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["contaminated", "catch"])
def test_exact_risks_under_a_mixture_and_with_rejection(name):
    if name == "catch":
        table, truth, density = {"model": CONFIGS / "catch.toml"}, jb.load(CONFIGS / "catch.toml"), "qda"
    else:
        table, density = PAIR | {"contamination": 0.1}, "lda"
        parts = jb.Gaussian(np.repeat([[0, 0], [2**0.5] * 2], 2, 0), [np.eye(2), 9 * np.eye(2)] * 2)
        truth = jb.Classifier(jb.Mixture([[0.9, 0.1]] * 2, parts))
    keys = {"rows_per_class": 10, "replicates": 2, "each_replicate": True, "n": 100, "method": "count"}
    found = run(keys, truth=table, fit={"density": density})
    rows = in_float64(lambda: Draws(0, range(2)).rows(truth, (10,) * truth.n_classes))
    rules = [truth.replace(density=jb.fit(x, y, density).density) for x, y in zip(rows.x, rows.y, strict=True)]
    assert set(found.method) == {"exact"}
    assert_allclose(found.iloc[:, -1], [jb.analyze(rule, truth).risk for rule in rules], rtol=1e-6)


@pytest.mark.slow
def test_simulating_what_has_an_exact_form():
    keys = LDA | {"truth": PAIR | {"priors": [0.8, 0.2]}, "rows": 30, "estimators": "plug-in", "replicates": 60}
    exact, counted = (run(keys, exact=flag, each_replicate=True, method="count", n=1e3) for flag in (True, False))
    assert (set(exact.method), set(counted.method)) == ({"exact"}, {"simulated"})
    for name in "error", "plug-in":
        assert 0 < abs((gaps := exact[name] - counted[name]).mean()) < 4 * stats.sem(gaps) < 0.005


def test_standard_errors_match_the_spread_over_studies():
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        true = rng.normal(0.2, 0.03, 400)
        seen, noise = true + rng.normal(0, 0.03, 400), np.full(400, 0.03**2)
        found.append(
            estimator_figures(true + rng.normal(-0.03, 0.04, 400), seen, noise) | true_figures(seen, noise, "error")
        )
    table = pd.DataFrame(found).rename(columns={"stderr": "error_stderr"})
    assert_allclose(table[["bias", "rmse", "sd"]].mean(), [-0.03, 0.05, 0.03], rtol=0.02)
    assert_allclose(table[["q05", "q95"]].mean(), stats.norm.ppf([0.05, 0.95], 0.2, 0.03), atol=0.001)
    for name in "error", "estimate", "bias", "rmse":
        assert_allclose(table[f"{name}_stderr"].mean(), table[name].std(), rtol=0.12)


def test_a_replicate_does_not_depend_on_the_rest_of_the_study():
    few = run(LDA, rows=20, estimators=["3-fold"], each_replicate=True, replicates=70)
    many = run(LDA, grid={"rows": [30, 20]}, estimators=["bootstrap", "3-fold"], each_replicate=True, replicates=140)
    pd.testing.assert_frame_equal(many[many.rows == 20][list(few)][:70].reset_index(drop=True), few)
    assert few.error.nunique() == 70


def test_drawn_moments_of_fewer_rows_than_features():
    truth = random_model("qda", 2, 4)
    drawn = Draws(0, range(3000)).moments(truth, (3, 9))
    assert_allclose(drawn.scatter.mean(0) / [[[2]], [[8]]], truth.density.cov, atol=0.08)
    assert_allclose(np.cov(drawn.means[:, 1].T) * 9, truth.density.cov[1], atol=0.12)
    assert np.linalg.matrix_rank(drawn.scatter[0]).tolist() == [2, 4]


def test_how_many_rows():
    """With one feature and equal priors, LDA cuts midway between the means, so its mean error is an integral."""

    def mean_error(n):
        right_way = stats.norm.cdf(2 / np.sqrt(2 / n))
        error = stats.norm.sf(1 / np.sqrt(1 + 1 / (2 * n)))
        return right_way * error + (1 - right_way) * (1 - error)

    keys = LDA | {"truth": PAIR | {"dimension": 1}, "rows_per_class": 6, "replicates": 400}
    table = run(keys, grid={"target": [0.3, 0.16, 0.1587, 0.15]}, most_rows=200)
    expected = optimize.brentq(lambda n: mean_error(n) - 0.16, 6, 200)
    assert table.rows_needed[0] == 6
    assert table.rows_low[1] < expected < table.rows_high[1] < 1.6 * table.rows_low[1]
    assert table.error[1] <= 0.16
    assert table.rows_needed[2:].isna().all()

    # Nine fits in ten cut within 1.645 deviations of the middle.
    shift = optimize.brentq(lambda cut: stats.norm.sf([1 - cut, 1 + cut]).mean() - 0.16, 0, 1)
    (assured,) = run(keys, target=0.16, assurance=0.9).itertuples()
    assert assured.rows_low < (stats.norm.ppf(0.95) / shift) ** 2 / 2 < assured.rows_high


@pytest.mark.slow
def test_fits_that_fail_are_counted():
    keys = LDA | {"truth": PAIR | {"dimension": 4}, "estimators": ["resubstitution", "loo"]}
    with pytest.warns(jb.FitWarning, match="rows_per_class = 2, the covariance .* is singular"):
        table = run(keys, grid={"rows_per_class": [2, 3, 4]})
    assert table.failed.tolist() == [100, 100, 0, 100, 0, 0]
    assert table.rmse.isna().tolist() == (table.failed == 100).tolist()


@pytest.mark.slow
def test_categories_and_densities_that_do_not_trace():
    tables = [[[0.7, 0.28, 0.02], [0.2, 0.78, 0.02]]] * 2
    truth = {"density": {"family": "categorical", "tables": tables, "levels": [["z", "y", "x"]] * 2}}
    keys = {"truth": truth, "replicates": 6, "rows_per_class": 20, "estimators": ["plug-in", "2-fold"]}
    table = run(keys, fit={"smoothing": 0.5}, grid={"fit.density": ["naive", "lda"]})
    assert not table.failed.any()
    assert (abs(table.error - table.bayes_error) < 0.04).all()
    assert (abs(table.bias) < 0.12).all()
    table = run(keys, truth=PAIR, grid={"fit.density": ["auto", "kernel"]}, replicates=3)
    assert not table.failed.any()
    assert (abs(table.error - table.bayes_error) < 0.08).all()


class KilledError(Exception):
    pass


def test_a_study_resumes_with_the_same_table(tmp_path, monkeypatch):
    study, path, ran = tomllib.loads(TEXT), tmp_path / "checkpoint", []
    whole, work = jb.run_study(study).table, cells.Experiment.__call__

    def stop(share):
        if share > 0.6:
            raise KilledError

    with pytest.raises(KilledError):
        jb.run_study(study, on_progress=stop, checkpoint=path)
    # The last of four units is cut short, and the first damaged.
    lines = path.read_bytes()[:-9].split(b"\n")
    lines[2] = lines[2][:-20] + lines[2][-20:].swapcase()
    path.write_bytes(b"\n".join(lines))
    monkeypatch.setattr(cells.Experiment, "__call__", lambda self, unit: ran.append(unit) or work(self, unit))
    for count in 4, 4:
        assert jb.run_study(study, checkpoint=path).table == whole
        assert len(ran) == count
    assert jb.run_study(study | {"seed": 1}, checkpoint=path).table == jb.run_study(study | {"seed": 1}).table != whole


def test_a_checkpoint_sees_a_changed_model_and_spares_other_files(tmp_path):
    study, path = {"kind": "grid", "truth": {"model": tmp_path / "model.toml"}}, tmp_path / "checkpoint"
    for gap in 2, 4:
        (tmp_path / "model.toml").write_text(
            text := f'density = {{family = "gaussian", means = [[0], [{gap}]], cov = [[1]]}}'
        )
        assert_allclose(jb.run_study(study, checkpoint=path).table["error"], stats.norm.sf(gap / 2))
    with pytest.raises(ValueError, match="is not a study's checkpoint"):
        jb.run_study(study, checkpoint=tmp_path / "model.toml")
    assert (tmp_path / "model.toml").read_text() == text


@pytest.mark.slow
def test_the_command_goes_on_after_a_kill(cli):
    Path("study.toml").write_text(TEXT.replace("130", "6000"))
    path, command = Path("out/study.csv.checkpoint"), ["study", "study.toml", "-o", "out"]
    with subprocess.Popen([sys.executable, "-m", "jbayes", *command]) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size > 20_000):
            time.sleep(0.01)
        process.kill()
    assert "going on" in cli(*command).err
    assert not path.exists()
    cli("study", "study.toml", "-o", "whole.csv")
    assert Path("out/study.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize(
    "study",
    [
        tomllib.loads(TEXT),
        {"kind": "peaking", "dimensions": [1, 5], "rows": [3]},
        {"kind": "selection_bias", "noise": 3, "k": 1, "rows": [5]},
    ],
)
def test_an_executor_that_pickles_gives_the_same_table(study):
    with ThreadPoolExecutor(3) as pool:
        assert jb.run_study(study, executor=pool).table == jb.run_study(study).table


def test_the_chart_has_a_panel_for_each_figure():
    results = jb.run_study(tomllib.loads(TEXT))
    axes, table = jb.plot.draw(results.chart, "$title").axes, results.table.to_pandas()
    for ax, name in zip(axes, ("bias", "rmse"), strict=True):
        assert_allclose(ax.lines[1].get_xydata(), table[table.estimator == "bootstrap"][["rows_per_class", name]])
    assert [text.get_text() for text in axes[1].get_legend().get_texts()] == ["loo", "bootstrap"]


@pytest.mark.slow
def test_symbol_errors_equal_their_closed_forms():
    study = tomllib.loads((CONFIGS / "symbol_error.toml").read_text())
    study["grid"]["truth.snr_db"] = [0, 15, 25]
    table = run(study)
    for name, snr_db, error in table[["truth", "snr_db", "error"]].to_numpy():
        m, snr = int(name.split("-")[0]), 10 ** (snr_db / 10)
        if name.endswith("QAM"):
            one = 2 * (1 - m**-0.5) * stats.norm.sf(np.sqrt(3 * snr / (m - 1)))
            expected = one * (2 - one)
        else:
            exponent = snr * np.sin(np.pi / m) ** 2
            craig = integrate.quad(lambda t, e=exponent: np.exp(-e / np.sin(t) ** 2), 0, np.pi - np.pi / m, epsabs=0)
            expected = craig[0] / np.pi
        assert_allclose(error, expected, rtol=1e-8)
    assert set(table.method) == {"exact"}


@pytest.mark.slow
def test_the_manuals_studies():
    first, needed = (run(tomllib.loads(block)) for block in blocks(ROOT / "docs/studies.md", "toml"))
    assert len(first) == 18
    assert needed.q95[0] > 0.18 > needed.error[0]


def test_named_problems():
    pair = Pair(dimension=5, distance=3, correlation=-0.6).density()
    assert_allclose(pair["means"][1] @ np.linalg.solve(pair["cov"], pair["means"][1]), 9)
    settings = [Friedman(setting=setting, dimension=6).density() for setting in range(1, 7)]
    assert settings[1]["means"][:, :3].tolist() == [[0, 0, 0], [3, 0, 0], [0, 4, 0]]
    assert_allclose(settings[2]["means"][2, [0, 5]], [-2.5 * 2.5 / 6**0.5, 0])
    assert_allclose(settings[3]["means"][2, [0, 5]], [0, 25 * 2.5 / 6**0.5])
    assert_allclose(settings[4]["variances"].max(1) / settings[4]["variances"].min(1), [100, 100, 7**2])
    assert_allclose(np.linalg.norm(settings[5]["means"], axis=1), [0, 14, 14])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["friedman", "estimators"])
def test_the_shipped_comparisons(name):
    study = tomllib.loads((CONFIGS / f"{name}.toml").read_text())
    if name == "friedman":
        study["grid"]["truth"] = {"setting": [1, 3, 5], "dimension": [10]}
        errors = run(study, replicates=16).pivot(index="setting", columns="fit", values="error")
        assert errors.idxmin(axis=1).tolist() == ["RDA", "LDA", "RDA"]
    else:
        table = run(study, replicates=500, grid={"rows_per_class": [15]}).set_index("estimator")
        assert (table.bias[["resubstitution", "plug-in"]] < -0.05).all()
        assert abs(table.bias["loo"]) < 0.015
        assert table.rmse["bootstrap-632+"] < table.rmse["loo"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"truth": {}}, "truth needs a model, a problem or a density"),
        ({"truth": {"model": "absent.toml"}}, "truth.model is 'absent.toml'"),
        ({"truth": {"problem": "qam", "points": 8, "snr_db": 1}}, "must be a square"),
        ({"truth": {"problem": "qam", "points": 4}}, "the key truth.snr_db is missing"),
        ({"grid": {"truth.distanse": [1]}}, "the key truth.distanse is unknown"),
        ({"grid": {"truth.density.covariance": [1]}}, "covariance"),
        ({"grid": {"truth.distance": [1], "truth": [{"distance": 3}]}}, "both set truth.distance"),
        (LDA | {"grid": {"case": [{"rows": 9}], "rows": [20]}}, "grid.case and grid.rows both set rows"),
        ({"grid": {"seed": [1]}}, "the key seed is unknown"),
        ({"grid": {"truth.distance": 1}}, "grid.truth.distance is 1, but must be a list"),
        ({"grid": {"truth.distance": ["__import__('os')"]}}, "truth.distance is"),
        ({"grid": {"truth.distance": {"start": 0, "stop": 1, "points": 2, "log": True}}}, "must be above 0"),
        ({"grid": {"truth.density.means.2.0": [1]}}, "there is no truth.density.means.2"),
        ({"grid": dict.fromkeys(("truth.df", "truth.distance"), range(1, 1001))}, "1,000,000 cells"),
        ({"estimators": ["loo"]}, "the key estimators needs a \\[fit\\]"),
        ({"plot": {"x": "snr"}}, "plot.x has 'snr'"),
        (LDA, "a fit needs either rows_per_class, or rows"),
        (LDA | {"rows_per_class": [10, 20, 30]}, "Sizes to try in turn go under"),
        (LDA | {"rows": 3}, "each of 2 classes needs 2"),
        (LDA | {"rows": 9, "estimators": ["1-fold"]}, "estimators has '1-fold'"),
        (LDA | {"rows": 9, "assurance": 0.9}, "the key assurance needs a target"),
        (LDA | {"rows": 1e12, "estimators": ["loo"]}, "the limit is"),
        (LDA | {"rows": 9, "replicates": 1e12}, "the limit is"),
        (LDA | {"rows": 9, "truth": PAIR | {"priors": [1, 0]}}, "hardly ever gives every class"),
        (LDA | {"rows": 9, "fit": {"density": "ld"}}, "fit.density is 'ld'.*'rda'"),
        (LDA | {"rows": 9, "fit": {"density": "lda", "shrinkage": 2}}, "fit: shrinkage is 2"),
        (LDA | {"rows": 9, "fit": {"density": "lda", "priors": "equal"}}, "fit.priors is 'equal'"),
        (LDA | {"rows": 9, "fit": {"density": "poisson"}}, "no training set could be fitted"),
        (LDA | {"target": 0.3, "most_rows": 5, "fit": {"density": "poisson"}}, "no training set could be fitted"),
    ],
)
def test_a_mistake_is_reported_with_its_key(keys, message):
    with pytest.raises(ValueError, match=message):
        run({"truth": PAIR}, keys)
