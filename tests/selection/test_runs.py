"""Stopping and resuming a search, tracing it, bad input, the command line and the study."""

import itertools
import math
import tracemalloc
from collections import defaultdict

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from jbayes.fitting.folds import stratified_folds
from jbayes.selection import kernels
from jbayes.selection.pruning import Pruning
from tests.error_oracles import quick_jit
from tests.job_answers import weak
from tests.selection_oracle import allowed, random_classes, ranked


def interrupt_after(steps):
    calls = itertools.count(1)

    def progress(share):
        if next(calls) >= steps and 0 < share < 1:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize(("method", "steps"), [("enumerate", 2), ("prune", 8)])
def test_an_interrupted_search_resumes_to_the_same_answer(method, steps, tmp_path):
    options = {"source": weak(40), "k": [2, 6], "top": 20, "method": method}
    whole, runs = jb.select_features(**options), []
    while not runs or not runs[-1].optimal:
        runs.append(jb.select_features(**options, checkpoint=tmp_path / "c", progress=interrupt_after(steps))[1])
    assert len(runs) > 1
    assert all(a.evaluated < b.evaluated for a, b in itertools.pairwise(runs))
    assert_array_equal(runs[-1].subsets, whole[1].subsets)
    assert_array_equal(runs[-1].scores, whole[1].scores)
    assert method == "prune" or runs[-1].evaluated == math.comb(40, 6)
    assert jb.select_features(**options, checkpoint=tmp_path / "c", time_limit=0)[1].optimal


def test_auto_gives_up_on_pruning_that_costs_more_than_it_judged(monkeypatch):
    monkeypatch.setattr(Pruning, "is_cheaper", lambda *_: True)
    found = jb.select_features(weak(40), 6, top=200)
    assert (found.method, found.optimal) == ("enumerate", True)
    assert_array_equal(found.subsets, jb.select_features(weak(40), 6, top=200, method="prune").subsets)


def test_a_checkpoint_of_something_else_is_refused_and_kept(tmp_path):
    path = tmp_path / "c"
    jb.select_features(weak(8), 3, checkpoint=path)
    saved = path.read_text()
    for model, options in ((weak(8, 1), {}), (weak(8), {"top": 2}), (weak(8), {"exclude": [0]})):
        with pytest.raises(ValueError, match="other data or options"):
            jb.select_features(model, 3, checkpoint=path, **options)
    for text, message in (
        (saved.replace('"evaluated": 56', '"evaluated": 57'), "damaged"),
        ("a,b", "not a checkpoint"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            jb.select_features(weak(8), 3, checkpoint=path)
        assert path.read_text() == text


def test_a_search_too_large_to_finish_stops_in_time_and_in_little_memory():
    model = weak(120)
    tracemalloc.start()
    found = jb.select_features(model, 25, method="enumerate", time_limit=0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not found.optimal
    assert found.total == math.comb(120, 25) > 2**63
    assert found.scores[0] >= jb.select_features(model, 25, method="greedy").scores[0]
    assert peak < 100e6


def test_progress_rises_to_one():
    for method in ("enumerate", "prune"):
        shares = []
        jb.select_features(weak(40), [3, 6], method=method, progress=shares.append)
        assert shares == sorted(shares)
        assert shares[-1] == pytest.approx(1)


def test_a_small_search_compiles_only_when_it_is_repeated(compilations, monkeypatch):
    monkeypatch.setattr(kernels, "_asked", defaultdict(float))
    for k, criterion in itertools.product([1, 3, 9], ["snr", "bhattacharyya"]):
        jb.select_features(random_classes(np.random.default_rng(0), 19, shared=False), k, criterion=criterion)
    jb.select_features(weak(41), 6, method="enumerate")
    assert not compilations
    assert any(kernels.worth_compiling("shape", kernels.COMPILE_COST / 3) for _ in range(4))


@pytest.mark.slow
def test_other_data_of_the_same_shape_compile_nothing(compilations, monkeypatch):
    monkeypatch.setattr(kernels, "COMPILE_COST", 0)
    for seed in range(2):
        compilations.clear()
        for method in ("enumerate", "prune"):
            jb.select_features(weak(40, seed), 6, top=seed + 1, method=method)
    assert not compilations
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(("criterion", "n_classes"), [("snr", 2), ("jeffries_matusita", 3)])
def test_replicates_in_one_vmap(x64, criterion, n_classes):
    x, y = np.random.default_rng(0).normal(size=(4, 30, 12)), np.arange(30) % n_classes
    x[:, :, 5], x[:, :, 6] = 3.0, x[:, :, 0]

    def select(rows):
        return jb.select_features(jb.moments(rows, y), 3, top=4, criterion=criterion, exclude=[1])

    found = quick_jit(jax.vmap(select))(x)
    assert_array_equal(found.subsets, [select(rows).subsets for rows in x])
    assert_allclose(found.scores, [select(rows).scores for rows in x])


def test_a_traced_search_in_float32_and_its_gradient():
    model = random_classes(np.random.default_rng(0), 6)
    (subset,), (best,) = ranked(model, allowed(6, 2))
    value, gradient = quick_jit(jax.value_and_grad(lambda m: jb.select_features(m, 2).scores[0]))(model)
    means, cov = model.density.means[:, subset], model.density.cov[np.ix_(subset, subset)]
    expected = np.zeros(6)
    expected[subset] = np.linalg.solve(cov, means[1] - means[0]) / (4 * best)
    assert_allclose(value, best, rtol=1e-5)
    assert_allclose(gradient.density.means[1], expected, rtol=1e-4)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda m: jb.select_features(m, 10))(weak(40))


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (0, {}, "k is 0, but there are 5 features"),
        (6, {}, "k is 6, but there are 5 features"),
        (2.5, {}, "k is 2.5, but must be a whole number"),
        ([], {}, "k is empty"),
        (2, {"top": 0}, "top is 0"),
        (2, {"method": "best"}, "method is 'best'"),
        (2, {"criterion": "f"}, "criterion is 'f'"),
        (2, {"criterion": "error"}, "needs two classes"),
        (2, {"time_limit": -1}, "time_limit is -1"),
        (2, {"include": ["z"]}, "include: there is no feature 'z'"),
        (2, {"include": "a"}, "must be a list"),
        (2, {"include": ["a"], "exclude": [0]}, "feature 'a' is both included and excluded"),
        (2, {"include": ["a"], "exclude": ["b"], "groups": [["a", "b"]]}, "form a group, which is both"),
        (1, {"include": ["a", "b"]}, "2 features are included"),
        (4, {"exclude": ["a", "b"]}, "only 3 features are left"),
        (2, {"groups": [[0, 1], [1, 2]]}, "'b' is in two groups"),
        (2, {"groups": [0, 1]}, "each of groups"),
        (4, {"groups": [[0, 1], [2, 3, 4]]}, "no whole groups add up"),
    ],
)
def test_bad_options(k, options, message):
    model = random_classes(np.random.default_rng(0), 5, 3).replace(features=list("abcde"))
    with pytest.raises(ValueError, match=message):
        jb.select_features(model, k, **options)


def test_bad_sources():
    x = np.random.default_rng(0).normal(size=(5, 3))
    for source, criterion, message in [
        (x, "snr", "pass jb.moments"),
        (jb.moments(x, [0] * 5), "snr", "needs two classes"),
        (jb.moments(x, [0, 0, 1, 1, 1], diagonal=True), "snr", "needs full moments"),
        (jb.moments(x, [0, 0, 0, 0, 1]), "bhattacharyya", "class 1 has 1 complete row"),
        (jb.moments(x, [0, 0, 1, 1, 1], classes=[0, 1, 2]), "snr", "class 2 has 0 complete row"),
    ]:
        with pytest.raises(ValueError, match=message):
            jb.select_features(source, 1, criterion=criterion)


@pytest.fixture
def table(cli):
    """A file of 90 usable rows, and one with no label and one with a missing cell."""
    y = np.arange(92) // 46
    x = np.random.default_rng(0).normal(size=(92, 6)) + y[:, None] * np.array([0, 0.5, 0, 0.8, 0.2, 0])
    frame = pd.DataFrame(x, columns=["a", "[b]", "c", "d", "e", "f"]).assign(kind=np.array(["no", "yes"])[y])
    frame.loc[3, "kind"] = frame.loc[50, "c"] = None
    frame[["kind", *frame.columns[:-1]]].to_csv("rows.csv", index=False)
    return frame.dropna()


def test_command_line_cross_validates_the_whole_selection(cli, table):
    run = cli("select", "rows.csv", "--label", "kind", "-k", 2, "--top", 3, "--folds", 5, "--json")
    x, y = table.iloc[:, :6].to_numpy(), table.kind.to_numpy()
    best, scores = ranked(jb.fit(x, y, "lda"), allowed(6, 2), top=3)
    assert run.json["subsets"] == best
    assert_allclose(run.json["scores"], scores)
    assert "left out 1 row(s) with a missing feature and 1 with no label" in run.err
    wrong = 0
    for held in stratified_folds((y == "yes").astype(int), 5, 0) == np.arange(5)[:, None]:
        (subset,), _ = ranked(jb.fit(x[~held], y[~held], "lda"), allowed(6, 2))
        wrong += jb.evaluate(jb.fit(x[~held][:, subset], y[~held], "lda"), x[held][:, subset], y[held]).n_errors
    assert run.json["cross_validation"]["error"]["value"] == pytest.approx(wrong / 90)


def test_command_line_constraints_and_ranges(cli, table):
    arguments = "select", "rows.csv", "--label", 0, "-k", "3-4", "--include", 1, "--exclude", "d", "--group", "[b],c"
    three, four = cli(*arguments, "--json").json
    model = jb.fit(table, "kind", "lda", features=table.columns[:6])
    assert [three["subsets"], four["subsets"]] == [ranked(model, allowed(6, k, [0], [3], [[1, 2]]))[0] for k in (3, 4)]
    assert (three["total"], four["total"], four["cross_validation"]["folds"]) == (2, 2, 10)
    out = cli(*arguments).out
    assert "Choosing 3-4 of 6 features: 4 subset(s)" in out
    assert "a, [b], c" in out
    assert "10-fold cross-validation" in out


def test_command_line_points_out_a_row_of_totals(cli, table):
    with open("rows.csv", "a") as file:
        file.write("Total,9,9,9,9,9,9\n")
    assert "class 'Total' has one row" in cli("select", "rows.csv", "--label", "kind", "-k", 2).err


def test_command_line_on_a_model_stops_and_resumes(cli):
    jb.save(weak(12), "model")
    arguments = "select", "model", "-k", 4, "--include", -1, "--checkpoint", "c", "--json"
    stopped = cli(*arguments, "--time-limit", 0)
    assert not stopped.json["optimal"]
    assert "run the same command" in stopped.err
    assert cli(*arguments).json["subsets"] == ranked(weak(12), allowed(12, 4, include=[11]))[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", 2], "name the class column with --label"),
        (["-k", "3-2", "--label", "kind"], "-k is '3-2'"),
        (["-k", 7, "--label", "kind"], "k is 7, but there are 6 features"),
        (["-k", 2, "--label", "kind", "--folds", 1], "--folds is 1"),
        (["-k", 2, "--label", "kind", "--include", "kind"], "there is no feature 'kind'"),
        (["-k", 2, "--label", "kind", "--checkpoint", "rows.csv"], "not a checkpoint"),
    ],
)
def test_command_line_errors(cli, table, arguments, message):
    assert message in cli("select", "rows.csv", *arguments, status=2).err


def test_cross_validation_matches_labels_across_files(cli):
    y = np.arange(120) % 2
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 2)) + 2 * y[:, None], columns=["a", "b"])
    rows = rows.assign(y=y, w=1)
    rows.to_csv("all.csv")
    rows[:40].to_csv("1.csv")
    pd.concat([rows[40:80], rows[:1].assign(y=7, w=0)]).astype({"y": float}).to_csv("2.csv")
    rows[80:].to_parquet("3.parquet")
    options = "--label", "y", "--weights", "w", "-k", 1, "--folds", 5, "--json"
    reports = [cli("select", *files, *options).json for files in (["all.csv"], ["1.csv", "2.csv", "3.parquet"])]
    assert reports[0]["cross_validation"] == reports[1]["cross_validation"]
    assert reports[0]["cross_validation"]["error"]["value"] < 0.25


def test_the_time_limit_holds_while_a_method_is_chosen(monkeypatch):
    expand, clock = Pruning.expand, [0]

    def slow(*arguments):
        clock[0] += 1
        return expand(*arguments)

    monkeypatch.setattr(Pruning, "expand", slow)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    assert not jb.select_features(weak(60), 20, time_limit=2).optimal
    assert clock == [2]


def test_holes_in_an_excluded_feature_cost_no_rows(cli):
    y = np.arange(300) % 2
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 4)) + np.outer(y, [0, 0, 1, 0])).add_prefix("f")
    frame.assign(y=y).to_csv("whole.csv", index=False)
    frame.assign(y=y, f0=frame.f0[:8]).to_csv("holed.csv", index=False)
    whole, holed = (
        cli("select", name, "--label", "y", "-k", 1, "--exclude", "f0", "--folds", 2, "--json").json
        for name in ("whole.csv", "holed.csv")
    )
    assert (holed["names"], holed["subsets"]) == ([["f2"]], [[2]])
    assert holed["scores"] == pytest.approx(whole["scores"])
    assert holed["cross_validation"] == whole["cross_validation"]
