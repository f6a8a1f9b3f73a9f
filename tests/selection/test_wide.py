"""Searches of very many features, of many classes, and with tiny classes."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from jbayes.fitting.folds import stratified_folds
from jbayes.selection import criteria, enumeration, kernels, problem, scorer, search
from jbayes.sklearn import SNRSelector
from tests.memory import peak_bytes
from tests.selection_oracle import allowed, random_classes, ranked, score


@pytest.fixture(autouse=True)
def never_listed(monkeypatch):
    """Searches this small would score every subset, and try none of the bounds."""
    monkeypatch.setattr(search, "_STEP_COST", 0)


def rows(n, d, n_classes=2, seed=0):
    rng, y = np.random.default_rng(seed), np.arange(n) % n_classes
    x = rng.normal(size=(n, 3)) @ rng.normal(size=(3, d)) + rng.normal(size=(n, d)) + rng.normal(size=(n_classes, d))[y]
    return x * np.logspace(-4, 4, d), y


@pytest.mark.parametrize(
    ("criterion", "n_classes", "k", "compiled"),
    [
        *itertools.product(["snr", "jeffries_matusita"], [3], [1, 2, 3], [False]),
        ("pairwise_error", 3, 2, True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("snr", 2, 3, True),
                ("bhattacharyya", 2, 2, True),
                ("snr", 2, 4, True),
                ("bhattacharyya", 2, 3, True),
                ("error", 2, 2, False),
            ]
        ),
    ],
)
def test_covariances_formed_in_blocks_give_the_same_subsets(monkeypatch, criterion, n_classes, k, compiled):
    x, y = rows(33, 37, n_classes)
    x[:, 5], x[:, 9] = 1.0, x[:, 8] * 3
    constraints = [{"k": k}, {"k": k + 2, "include": [3, 20], "exclude": [0], "groups": [[8, 9], [30, 31]]}]
    options = {"source": jb.moments(x, y), "top": 6, "criterion": criterion}
    monkeypatch.setattr(enumeration, "LEAST_COMPILED_COST", np.inf)
    expected = [jb.select_features(**options, **own, method="enumerate") for own in constraints]
    monkeypatch.setattr(problem, "_MOST_WRITTEN_OUT", 0)
    monkeypatch.setattr(enumeration, "LEAST_COMPILED_COST", 0 if compiled else np.inf)
    monkeypatch.setattr(kernels, "COMPILE_COST", 0)
    monkeypatch.setattr(enumeration, "_UNIT_COST", 1e4)
    for own, other in zip(constraints, expected, strict=True):
        found = jb.select_features(**options, **own)
        assert_allclose(found.scores, other.scores, rtol=1e-9)
        assert_array_equal(found.subsets, other.subsets)
        assert (found.optimal, found.evaluated, found.unusable) == (True, other.total, (5,))


@pytest.mark.parametrize(
    ("density", "criterion"), [("lda", "snr"), ("qda", "pairwise_error"), ("qda", "bhattacharyya")]
)
def test_a_low_rank_classifier_against_brute_force(monkeypatch, density, criterion):
    monkeypatch.setattr(problem, "_MOST_WRITTEN_OUT", 0)
    model = jb.fit(*rows(12, 34, 3), density, shrinkage=0.3)
    best, scores = ranked(model, allowed(34, 2, exclude=range(9, 34)), criterion, 3)
    found = jb.select_features(model, 2, top=3, criterion=criterion, exclude=range(9, 34))
    assert found.subsets.tolist() == best
    assert_allclose(found.scores, scores)


@pytest.mark.parametrize("trouble", ["none", "strong feature", "near copies", "ties"])
def test_the_float32_sieve_loses_no_pair(monkeypatch, trouble):
    x, y = rows(24, 300, seed=1)
    if trouble == "strong feature":
        x[:, 70] += 1e3 * y
    elif trouble == "near copies":
        # Their correlations differ from 1 by less than float32 can tell.
        x[:, 100:120] = x[:, :20] * (1 + 1e-4 * np.random.default_rng(0).normal(size=(24, 20)) + 3e-4 * y[:, None])
    elif trouble == "ties":
        x[:, 200:] = x[:, :100]
    source, constraints = jb.moments(x, y), [{"k": 2}, {"k": 4, "include": [5, 9], "groups": [[1, 2]]}]
    expected = [jb.select_features(source, top=12, **own) for own in constraints]
    monkeypatch.setattr(problem, "_MOST_WRITTEN_OUT", 0)
    monkeypatch.setattr(enumeration, "LEAST_COMPILED_COST", 0)
    monkeypatch.setattr(enumeration, "_UNIT_COST", 1e4)
    for own, other in zip(constraints, expected, strict=True):
        assert_array_equal(jb.select_features(source, top=12, **own).subsets, other.subsets)


def test_the_best_pair_of_many_features_takes_no_matrix_of_them(tmp_path):
    x, y = rows(20, 4000)
    x[:, 3000] = (x[:, 11] / x[:, 11].std() + y) + 1e-3 * np.random.default_rng(1).normal(size=20)
    tracemalloc.start()
    found = jb.select_features(jb.moments(x, y), 2, checkpoint=tmp_path / "search")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.subsets.tolist(), found.optimal) == ([[11, 3000]], True)
    assert peak < 8 * 4000**2
    with pytest.raises(ValueError, match="a covariance has rank 18"):
        jb.select_features(jb.moments(x, y), 19, method="greedy")
    with pytest.raises(ValueError, match="these outnumber the rows"):
        jb.select_features(jb.moments(x, y), 3, method="prune")


def test_the_default_criterion_depends_on_the_classes():
    two, three = (random_classes(np.random.default_rng(0), 6, n_classes) for n_classes in (2, 3))
    assert [jb.select_features(model, 2).criterion for model in (two, three)] == ["snr", "pairwise_error"]


@pytest.mark.parametrize("criterion", ["pairwise_error", "jeffries_matusita"])
def test_floating_search_is_no_worse_than_the_textbooks(criterion):
    gains = 0
    for seed in range(3):
        model = random_classes(np.random.default_rng(seed), 10, 3, shared=False, least_eigenvalue=0.003)

        def merit(subset, model=model):
            return score(model, sorted(subset), criterion) * (-1 if criterion == "pairwise_error" else 1)

        chosen, records = frozenset(), {}
        while len(chosen) < 5:
            chosen = max((chosen | {at} for at in range(10) if at not in chosen), key=merit)
            chosen = records[len(chosen)] = max(chosen, records.get(len(chosen), chosen), key=merit)
            while len(chosen) > 2:
                smaller = max((chosen - {at} for at in chosen), key=merit)
                if merit(smaller) <= merit(records[len(smaller)]):
                    break
                chosen = records[len(smaller)] = smaller
        found, greedy = (jb.select_features(model, 5, criterion=criterion, method=m) for m in ("floating", "greedy"))
        assert (found.method, found.optimal) == ("floating", False)
        assert merit(found.subsets[0]) >= merit(chosen) - 1e-12
        gains += merit(chosen) > merit(greedy.subsets[0])
    assert gains


@pytest.mark.parametrize("d", [6, 70])
@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_tiny_class_takes_the_pooled_covariance(d, size):
    x, y = rows(50 + size, d)
    y[:size] = 2
    own = [np.cov(x[y == label].T, ddof=1 if size > 1 or label < 2 else 0) for label in range(3)]
    pooled = np.average(own, 0, np.bincount(y) - 1)
    means = [x[y == label].mean(0) for label in range(3)]
    options = {"criterion": "jeffries_matusita", "exclude": range(6, d)}
    for found in jb.select_features(jb.moments(x, y), [2, 3], **options):
        small = size < 2 * (found.k + 1)
        cov = np.array([*own[:2], pooled if small else own[2]])[:, :6, :6]
        best, scores = ranked(
            jb.Classifier(jb.Gaussian(np.array(means)[:, :6], cov)), allowed(6, found.k), found.criterion
        )
        assert (found.subsets.tolist(), found.small_classes) == (best, (2,) * small)
        assert_allclose(found.scores, scores)


def test_a_class_whose_rows_all_have_holes_is_left_out():
    x, y = rows(41, 5)
    x[0, 1], y[0] = np.nan, 2
    found, expected = (jb.select_features(jb.moments(x[start:], y[start:]), 2) for start in (0, 1))
    assert (found.small_classes, found.criterion) == ((2,), "snr")
    assert_allclose(found.scores, expected.scores)


def test_cross_validation_repeats_the_search_and_counts_a_lone_row_as_an_error(cli):
    x, y = rows(46, 5, 3)
    y[7], wrong = 3, 0
    for held in stratified_folds(y, 3, 0) == np.arange(3)[:, None]:
        (subset,), _ = ranked(jb.fit(x[~held], y[~held], "lda"), allowed(5, 2), "pairwise_error")
        model = jb.fit(x[~held][:, subset], y[~held], "lda")
        wrong += (np.array(model.classes)[model.decide(x[held][:, subset])] != y[held]).sum()
    frame = pd.DataFrame(x, columns=list("abcde")).assign(y=y)
    (found,) = jb.cross_validate_selection(frame, "y", [2], folds=3)
    assert found.low < found.value == pytest.approx(wrong / 46)
    frame.to_csv("rows.csv", index=False)
    report = cli("select", "rows.csv", "--label", "y", "-k", 2, "--folds", 3, "--json").json
    assert report["cross_validation"]["error"]["value"] == pytest.approx(found.value)
    with pytest.raises(ValueError, match="folds is 1"):
        jb.cross_validate_selection(x, y, 2, folds=1)


def test_a_search_of_too_many_pairs_of_classes_is_refused_at_once():
    model = jb.Classifier(jb.Gaussian(np.zeros((3000, 100)), np.eye(100)))
    with pytest.raises(ValueError, match="100 features for 3,000 classes would hold"):
        jb.select_features(model, 2)


def test_a_pickled_selector_holds_no_row():
    x, y = rows(10, 40)
    pickled = pickle.dumps(SNRSelector().fit(x, y))
    assert x[0].tobytes() not in pickled
    assert pickle.loads(pickled).transform(x).shape == (10, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("k", "options"), [(2, {}), (range(2, 5), {"method": "floating", "include": [3]})])
def test_memory_is_near_the_numbers_that_the_limit_counts(k, options):
    moments, counted = jb.moments(*rows(2800, 16, 700)), 8 * 16 * 700 * 699 // 2
    assert peak_bytes(lambda: jb.select_features(moments, k, **options)) < 4 * counted


@pytest.mark.parametrize("criterion", ["snr", "pairwise_error", "jeffries_matusita"])
@pytest.mark.parametrize(("k", "method"), [(1, "auto"), (2, "auto"), (3, "enumerate"), (4, "floating")])
def test_blocks_of_pairs_give_the_answer_of_all_at_once(monkeypatch, criterion, k, method):
    model = jb.fit(*rows(60, 7, 6), "lda").replace(priors=np.arange(1, 7) / 21)
    expected = jb.select_features(model, k, criterion=criterion, method=method, top=3)
    for module in criteria, scorer:
        monkeypatch.setattr(module, "BLOCK_NUMBERS", 8)
    found = jb.select_features(model, k, criterion=criterion, method=method, top=3)
    assert_array_equal(found.subsets, expected.subsets)
    assert_allclose(found.scores, expected.scores, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [0, 1, 5])
def test_the_kernel_takes_as_many_lanes_as_fit(monkeypatch, lanes):
    model = jb.fit(*rows(60, 9, 3), "lda")
    expected = jb.select_features(model, 4, top=3)
    monkeypatch.setattr(enumeration, "LEAST_COMPILED_COST", 0)
    monkeypatch.setattr(kernels, "COMPILE_COST", 0)
    monkeypatch.setattr(enumeration, "_MOST_EXTENSIONS", 3 * 9 * lanes)
    assert_array_equal(jb.select_features(model, 4, top=3, method="enumerate").subsets, expected.subsets)


@pytest.mark.parametrize("complete", [0, 1, 2])
def test_validation_says_that_holes_took_the_rows(complete):
    x, y = rows(30, 40, 3)
    x[np.arange(complete, 30), np.arange(complete, 30)] = np.nan
    with pytest.raises(ValueError, match=f"only complete rows, and {30 - complete} of the 30 lack"):
        jb.cross_validate_selection(x, y, 1)
