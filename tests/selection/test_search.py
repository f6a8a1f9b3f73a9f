"""Every method, criterion and constraint against brute force."""

import itertools
import math

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jbayes as jb
from jbayes.engine import plan
from jbayes.selection import enumeration, kernels, search
from jbayes.selection.counting import Combinations
from jbayes.selection.exact_errors import one_feature_errors
from jbayes.selection.tails import least_pair_error
from tests.selection_oracle import allowed, chain, random_classes, ranked, score

# The criterion, the number of classes, and whether they share a covariance.
CASES = [
    ("snr", 2, True),
    ("snr", 11, True),
    ("pairwise_error", 7, True),
    ("bhattacharyya", 2, False),
    ("jeffries_matusita", 3, False),
]
MORE_CASES = [
    ("snr", 3, False),
    ("pairwise_error", 2, True),
    ("bhattacharyya", 3, True),
    ("bhattacharyya", 3, False),
    ("jeffries_matusita", 2, False),
    ("jeffries_matusita", 3, True),
    ("error", 2, True),
]


@pytest.fixture(
    params=["listed", "numpy", "kernel", "gpu", "prune", pytest.param("compiled prune", marks=pytest.mark.slow)]
)
def method(request, monkeypatch):
    """Each exact way to search. Problems this small would otherwise all be listed and scored."""
    monkeypatch.setattr(enumeration, "LEAST_COMPILED_COST", 0 if request.param in ("kernel", "gpu") else math.inf)
    monkeypatch.setattr(kernels, "COMPILE_COST", math.inf if request.param == "prune" else 0)
    monkeypatch.setattr(search, "_STEP_COST", math.inf if request.param == "listed" else 0)
    # They would need no second unit of work, either.
    monkeypatch.setattr(enumeration, "_UNIT_COST", 2e4)
    with plan.forced(request.param == "gpu"):
        yield "prune" if "prune" in request.param else "enumerate"


def assert_best(found, model, subsets, top, rtol=1e-9):
    subsets = list(subsets)
    best, scores = ranked(model, subsets, found.criterion, top)
    assert found.subsets.tolist() == best
    assert_allclose(found.scores, scores, rtol=rtol)
    assert found.optimal
    assert found.total == len(subsets)
    assert found.method == "prune" or found.evaluated == len(subsets)


@pytest.mark.parametrize(("criterion", "n_classes", "shared"), CASES)
@pytest.mark.slow
def test_criteria_with_wild_units_and_near_singular_covariances(method, criterion, n_classes, shared):
    for seed, least in enumerate([0.05, 1e-9]):
        model = random_classes(np.random.default_rng(seed), 10, n_classes, shared, least, decades=100)
        found = jb.select_features(model, 4, top=7, criterion=criterion, method=method)
        assert_best(found, model, allowed(10, 4), 7, rtol=1e-15 / least + 1e-11)


@pytest.mark.parametrize(("criterion", "n_classes", "shared"), MORE_CASES)
def test_other_pairings_of_criterion_and_classes(monkeypatch, criterion, n_classes, shared):
    monkeypatch.setattr(search, "_STEP_COST", 0)
    model = random_classes(np.random.default_rng(3), 8, n_classes, shared)
    for method in ("enumerate", "prune"):
        found = jb.select_features(model, 4, top=4, criterion=criterion, method=method)
        assert_best(found, model, allowed(8, 4), 4)


@pytest.mark.parametrize(("criterion", "shared"), [("snr", True), ("bhattacharyya", False)])
def test_random_constraints(method, criterion, shared):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        model, order = random_classes(rng, 13, shared=shared), rng.permutation(13).tolist()
        # Always 10 positions and 4 to choose, so that the kernels compile once.
        cuts = [0, *np.sort(rng.choice(np.arange(1, 10), rng.integers(4, 9), replace=False)), 10]
        groups = [order[start:stop] for start, stop in itertools.pairwise(cuts)] + [order[10:12]]
        constraints = {"include": order[10:11], "exclude": order[12:], "groups": groups}
        found = jb.select_features(model, 6, top=5, criterion=criterion, method=method, **constraints)
        assert_best(found, model, allowed(13, 6, **constraints), 5)


@pytest.mark.parametrize("method", ["auto", "enumerate", "prune"])
def test_every_k_at_once(monkeypatch, method):
    monkeypatch.setattr(search, "_STEP_COST", search._STEP_COST * (method == "auto"))
    model = random_classes(np.random.default_rng(0), 10)
    for k, found in enumerate(jb.select_features(model, range(1, 11), top=12, method=method), 1):
        assert found.k == k
        assert_best(found, model, allowed(10, k), 12)


def test_ties_go_to_the_first_subset_in_dictionary_order(method):
    for model in (chain(10, 1.0), chain(10, 1.0, 0.0), chain(10, np.arange(10) == 7, 0.0), chain(10, 0.0)):
        assert_best(jb.select_features(model, 4, top=9, method=method), model, allowed(10, 4), 9)


def test_interchangeable_features_do_not_all_get_scored():
    found = jb.select_features(chain(40, 1.0, 0.0), 20, top=3, time_limit=20)
    assert found.optimal
    assert found.subsets.tolist() == [[*range(19), last] for last in (19, 20, 21)]


def test_methods_agree_exactly_where_pruning_matters():
    for seed in range(4):
        model = chain(40, np.random.default_rng(seed).normal(size=40))
        every, pruned = (jb.select_features(model, 6, top=25, method=method) for method in ("enumerate", "prune"))
        assert_array_equal(every.subsets, pruned.subsets)
        assert_array_equal(every.scores, pruned.scores)
        assert pruned.evaluated < every.evaluated / 5


@pytest.mark.slow
def test_pruning_many_covariances_on_all_cores():
    model = random_classes(np.random.default_rng(0), 33, shared=False)
    every, pruned = (jb.select_features(model, 4, criterion="bhattacharyya", method=m) for m in ("enumerate", "prune"))
    assert_array_equal(every.subsets, pruned.subsets)


def test_auto_prunes_a_middle_k_and_enumerates_a_small_one():
    model = chain(40, np.random.default_rng(0).normal(size=40))
    assert [found.method for found in jb.select_features(model, [3, 20])] == ["enumerate", "prune"]


def rows_with_dead_features(rng):
    """Features 1, 4, 6 and 9 are a constant, a copy of 0 in other units, the sum of 2 and 3, and a copy of 8."""
    y = np.arange(120) % 2
    x = rng.normal(size=(120, 11)) + y[:, None] * np.array([2, 0, 1.5, 1, 0, 0.1, 0, 0.3, 0.7, 0, 0.2]) + 100
    x[:, 1], x[:, 4], x[:, 6], x[:, 9] = 0.1, x[:, 0] * 1e-7 / 3, x[:, 2] + x[:, 3], x[:, 8]
    return x, y


@pytest.mark.parametrize(("criterion", "density"), [("snr", "lda"), ("bhattacharyya", "qda")])
def test_constant_repeated_and_collinear_features_never_win(method, criterion, density):
    x, y = rows_with_dead_features(np.random.default_rng(0))
    found = jb.select_features(jb.moments(x, y), 4, top=30, criterion=criterion, method=method)
    regular = [s for s in allowed(11, 4, exclude=[1]) if not any(set(s) >= d for d in ({0, 4}, {2, 3, 6}, {8, 9}))]
    scores = {tuple(s): score(jb.fit(x[:, s], y, density), range(4), criterion) for s in regular}
    assert_allclose(found.scores, sorted(scores.values(), reverse=True)[:30], rtol=1e-9)
    assert_allclose(found.scores, [scores[tuple(subset)] for subset in found.subsets], rtol=1e-9)
    assert found.subsets[0].tolist() == [0, 2, 3, 8]
    assert found.unusable == (1,)
    with pytest.raises(ValueError, match="k is 8, but a covariance has rank 7"):
        jb.select_features(jb.moments(x, y), 8, criterion=criterion, method=method)


def test_a_group_may_hold_a_full_set_of_dummies():
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    x = np.column_stack([rng.normal(size=(200, 3)), np.eye(3)[rng.integers(2, size=200) + y]])
    found = jb.select_features(jb.moments(x, y), 4, groups={"level": [3, 4, 5]})
    best, scores = ranked(jb.fit(x[:, :5], y, "lda"), ([i, 3, 4] for i in range(3)))
    assert found.subsets.tolist() == [[*best[0], 5]]
    assert_allclose(found.scores, scores)


def test_a_feature_that_separates_perfectly_wins():
    x, y = np.random.default_rng(0).normal(size=(40, 4)), np.arange(40) % 2
    x[:, 2] = y
    found = jb.select_features(jb.moments(x, y), 1)
    assert found.subsets.tolist() == [[2]]
    assert_allclose(found.scores, jb.snr(jb.fit(x[:, [2]], y, "lda", details=True)[0]))


def test_smooth_spectra_against_high_precision(method):
    channels, rng = np.arange(10), np.random.default_rng(0)
    cov = np.exp(-((np.subtract.outer(channels, channels) / 150) ** 2)) + 1e-9 * np.eye(10)
    gap = np.linalg.cholesky(cov) @ rng.normal(size=10)
    assert cov[0, 1] > 0.9999
    with mpmath.workdps(40):
        exact = {
            tuple(s): float(mpmath.fdot(gap[s], mpmath.lu_solve(cov[np.ix_(s, s)].tolist(), gap[s].tolist())))
            for s in allowed(10, 4)
        }
    best = sorted(exact, key=exact.get, reverse=True)[:5]
    found = jb.select_features(jb.Classifier(jb.Gaussian([0 * gap, gap], cov)), 4, top=5, method=method)
    assert list(map(tuple, found.subsets)) == best
    assert_allclose((2 * found.scores) ** 2, [exact[subset] for subset in best], rtol=1e-6)


def test_errors_that_underflow_keep_their_order():
    means = np.outer(np.arange(3), [100, 130, 90, 120.0])
    model = jb.Classifier(jb.Gaussian(means, np.eye(4)))
    for criterion in ("pairwise_error", "jeffries_matusita"):
        assert jb.select_features(model, 2, top=2, criterion=criterion).subsets.tolist() == [[1, 3], [0, 1]]


def test_the_kernels_pair_error_is_a_close_lower_bound():
    distance = np.geomspace(1e-12, 5000, 3000)
    for first, second in ((0.5, 0.5), (0.1, 0.3), (0.999, 1e-9)):
        cut = np.log(first / second) / np.sqrt(distance)
        exact = np.array([first, second]) @ stats.norm.sf(np.sqrt(distance) / 2 + [cut, -cut])
        ratio = least_pair_error(np, distance[None], np.array([[first], [second]])) / exact
        assert 1 - 1e-5 < ratio.min() <= ratio.max() < 1


def test_exact_error_criterion(monkeypatch):
    monkeypatch.setattr(search, "_STEP_COST", 0)
    model = random_classes(np.random.default_rng(1), 8, shared=False)
    for method in ("enumerate", "prune"):
        found = jb.select_features(model, 4, top=3, criterion="error", method=method)
        assert_best(found, model, allowed(8, 4), 3)
        assert_array_equal(found.plugin_errors, found.scores)


def test_fukunaga_i_lambda():
    means = [[0] * 8, [3.86, 3.1, 0.84, 0.84, 1.64, 1.08, 0.26, 0.01]]
    model = jb.Classifier(jb.DiagonalGaussian(means, [[1] * 8, [8.41, 12.06, 0.12, 0.22, 1.49, 1.77, 0.35, 2.73]]))
    errors = [jb.select_features(model, 2, criterion=name).plugin_errors[0] for name in ("snr", "error")]
    assert_allclose(errors, [0.090, 0.060], atol=5e-4)


def test_plugin_errors_are_given_only_where_exact():
    two, three = (random_classes(np.random.default_rng(0), 5, n_classes) for n_classes in (2, 3))
    unequal = random_classes(np.random.default_rng(0), 5, shared=False)
    for model, k in ((two, 3), (unequal, 3), (three, 1)):
        found = jb.select_features(model, k, top=2)
        assert_allclose(found.plugin_errors, [jb.bayes_error(model.subset(subset)) for subset in found.subsets])
    assert jb.select_features(three, 2).plugin_errors is None


def test_plugin_errors_of_one_feature_against_a_fine_sum():
    x, rng = np.linspace(-60, 60, 240_001), np.random.default_rng(0)
    for count in 2, 3, 5, 9:
        # Some classes are identical, some share only a mean or a variance, and one may never occur.
        means, variances = rng.integers(-3, 4, (count, 6)) / 2, rng.choice([0.25, 1, 1, 9], (count, 6))
        priors = rng.choice([1, 1, 4], count) * (np.arange(count) != 3)
        model = jb.Classifier(jb.DiagonalGaussian(means, variances), priors=priors / priors.sum())
        found = jb.select_features(model, 1, top=6)
        for (i,), error in zip(found.subsets, found.plugin_errors, strict=True):
            joint = model.priors * stats.norm.pdf(x[:, None], means[:, i], variances[:, i] ** 0.5)
            assert_allclose(error, 1 - np.trapezoid(joint.max(1), x), atol=1e-7)
    far = jb.Classifier(jb.Gaussian([[0.0], [40], [80]], [[1.0]]))
    assert_allclose(jb.select_features(far, 1).plugin_errors, 4 / 3 * stats.norm.sf(20), rtol=1e-12)


@pytest.mark.parametrize(("criterion", "n_classes", "shared"), CASES)
def test_forward_selection(criterion, n_classes, shared):
    model, chosen = random_classes(np.random.default_rng(5), 9, n_classes, shared), [4]
    for k in range(2, 6):
        best, scores = ranked(model, allowed(9, k, include=chosen, exclude=[0]), criterion, 3)
        chosen = best[0]
    found = jb.select_features(model, 5, top=3, criterion=criterion, method="greedy", include=[4], exclude=[0])
    assert found.subsets.tolist() == best
    assert_allclose(found.scores, scores)
    assert not found.optimal


def test_forward_selection_takes_no_step_that_groups_cannot_finish():
    found = jb.select_features(chain(5, [9, 1, 1, 2, 2], 0.0), 4, groups=[[1, 2], [3, 4]], method="greedy")
    assert found.subsets.tolist() == [[1, 2, 3, 4]]


def test_sonar(data):
    frame = pd.read_csv(data / "sonar/sonar.csv", header=None)
    summary = jb.moments(frame, "60")
    for method in ("enumerate", "prune"):
        found = jb.select_features(summary, 3, method=method)
        assert found.names == [["10", "35", "44"]]
        assert_allclose(found.scores, 0.711608, atol=5e-7)
    assert_allclose(jb.select_features(summary, 3, method="greedy").scores, 0.685938, atol=5e-7)


def test_more_features_than_rows(data):
    x, y = pd.read_csv(data / "islr/Khan_xtrain.csv").to_numpy(), pd.read_csv(data / "islr/Khan_ytrain.csv").iloc[:, 0]
    means = np.array([x[y == label].mean(0) for label in range(1, 5)])
    within = x - means[y - 1]
    deviations = np.sqrt((within**2).sum(0) / (len(x) - 4))
    correlation = (within / deviations).T @ (within / deviations) / (len(x) - 4) - np.eye(x.shape[1])
    worst = np.inf
    for i, j in itertools.combinations(range(4), 2):
        z = (means[j] - means[i]) / deviations
        worst = np.minimum(worst, (z**2 + z[:, None] * (z[:, None] - 2 * correlation * z)) / (1 - correlation**2))
    worst = np.triu(worst, 1)
    found = jb.select_features(jb.moments(x, y), 2, criterion="snr")
    assert tuple(found.subsets[0]) == np.unravel_index(worst.argmax(), worst.shape)
    assert_allclose(found.scores, np.sqrt(worst.max()) / 2)


def test_any_stretch_of_the_combinations():
    rng = np.random.default_rng(0)
    for _ in range(60):
        starts, length = np.append(True, rng.random(8) < 0.7), rng.integers(1, 6)
        expected = list(allowed(9, length, groups=np.split(np.arange(9), np.flatnonzero(starts)[1:])))
        combinations = Combinations(starts, length, starts)
        assert combinations.count == len(expected)
        if expected:
            start, stop = sorted(rng.choice(len(expected) + 1, 2, replace=False))
            assert combinations.rows(range(start, stop)).tolist() == expected[start:stop]


@pytest.mark.parametrize(("n", "k"), [(34, 17), (300, 12), (200, 100)])
def test_counts_past_32_and_64_bits(n, k):
    starts = np.full(n, True)
    combinations, without_zero = Combinations(starts, k, starts), math.comb(n - 1, k - 1)
    assert combinations.count == math.comb(n, k) > 2**31
    assert combinations.rows(range(without_zero - 1, without_zero + 1)).tolist() == [
        [0, *range(n - k + 1, n)],
        [*range(1, k + 1)],
    ]
    assert combinations.rows(range(combinations.count - 1, combinations.count)).tolist() == [[*range(n - k, n)]]


def test_the_error_on_one_feature_keeps_its_digits_beside_a_narrow_class():
    means, deviations, priors = np.array([0.0, 0.7]), np.array([1.0, 1e-13]), np.array([0.4, 0.6])
    found = one_feature_errors(means[1:, None], deviations[:, None, None] ** 2, priors, np.array([0]))
    # The wide class is flat across the narrow one, which wins within `reach` of its own deviations.
    height = priors[0] * stats.norm.pdf(means[1])
    reach = np.sqrt(2 * np.log(priors[1] * stats.norm.pdf(0) / (deviations[1] * height)))
    expected = 2 * reach * deviations[1] * height + 2 * priors[1] * stats.norm.sf(reach)
    assert found[0] == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("excess", [2e-16, 1e-15, 1e-13, 1e-10])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_one_feature_cannot_tell_apart_classes_that_differ_by_rounding(excess, n_classes):
    for variance in (0.3, 0.7, 2.0):
        cov = variance * (1 + excess * np.arange(n_classes))[:, None, None]
        found = jb.select_features(
            jb.Classifier(jb.Gaussian(np.zeros((n_classes, 1)), cov)), 1, criterion="bhattacharyya"
        )
        assert found.plugin_errors[0] == pytest.approx(1 - 1 / n_classes, abs=1e-14 + excess)
