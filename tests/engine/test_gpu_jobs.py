"""Simulation and search on a real card, against the CPU and against exact answers."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jbayes as jb
from tests.job_answers import KEY, SAMPLES, figures, search_answers, simulation_answers, weak
from tests.oracles import random_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")]


def on_both(job):
    with jb.use_device("gpu"):
        ours = job()
    with jb.use_device("cpu"):
        return ours, job()


def test_counts_stops_and_subsets_are_the_cpus():
    assert_array_equal(*on_both(simulation_answers))
    assert_array_equal(*on_both(search_answers))


@pytest.mark.parametrize(("kind", "d", "method"), [("qda", 3, "importance"), ("lda", 70, "conditional")])
def test_weighed_samples_are_the_cpus(kind, d, method):
    model = random_model(kind, 3, d, reject_cost=0.3)
    assert_allclose(*on_both(lambda: figures(jb.simulate(KEY, model, SAMPLES, method=method))), rtol=1e-9)


def test_a_densitys_own_sampler_draws_the_cpus_rows():
    model = jb.Classifier(jb.Bernoulli([[0.2, 0.5, 0.7], [0.6, 0.4, 0.1]]))
    assert_array_equal(*on_both(lambda: figures(jb.simulate(KEY, model, SAMPLES, method="count"))))


@pytest.mark.parametrize(("kind", "n_classes", "d"), [("lda", 5, 3), ("qda", 3, 11), ("naive", 2, 20), ("qda", 2, 60)])
def test_fused_counts_are_the_cpus(kind, n_classes, d):
    model = random_model(kind, n_classes, d, reject_cost=0.3)
    assert_array_equal(*on_both(lambda: figures(jb.simulate(KEY, model, SAMPLES, method="count"))))


def test_a_counted_curve_is_the_cpus():
    model, cuts = random_model("qda", 2, 2), np.linspace(-6, 6, 241)
    assert_array_equal(*on_both(lambda: jb.roc(model, cuts, key=KEY, n=SAMPLES).detection.value))


def test_counts_past_2_to_the_32():
    model = random_model("qda", 2, 2)
    report = jb.simulate(KEY, model, 2**32 + 1001, method="count")
    assert report.n == 2**32 + 1001
    assert abs(report.error.value - jb.bayes_error(model)) < 4 * report.error.stderr < 1e-4


def test_a_traced_simulation_in_float32_and_its_gradient():
    def risk(snr):
        model = jb.Classifier(jb.Gaussian([[-snr], [snr]], [[1.0]]))
        return jb.simulate(KEY, model, 10**6, method="conditional").risk.value

    assert_allclose(jax.jit(jax.value_and_grad(risk))(1.0), [stats.norm.sf(1), -stats.norm.pdf(1)], rtol=0.01)


def test_sixteen_billion_subsets_of_independent_features():
    gaps = np.random.default_rng(0).uniform(0.1, 1, 100)
    model = jb.Classifier(jb.Gaussian([0 * gaps, gaps], np.eye(100)))
    found = jb.select_features(model, 7, top=10, method="enumerate")
    # A subset with any other feature is beaten by ten that have one of these in its place.
    candidates = itertools.combinations(np.sort(np.argsort(-gaps)[:16]).tolist(), 7)
    best = sorted(map(list, candidates), key=lambda subset: -(gaps[subset] ** 2).sum())[:10]
    assert found.subsets.tolist() == best
    assert found.evaluated == found.total == 16_007_560_800


def test_a_long_list_of_the_best_is_the_cpus():
    assert_array_equal(*on_both(lambda: jb.select_features(weak(60), 6, top=2000, method="enumerate").subsets))


@pytest.mark.parametrize(("criterion", "kind"), [("pairwise_error", "lda"), ("jeffries_matusita", "qda")])
def test_other_criteria_and_constraints_are_the_cpus(criterion, kind):
    model = random_model(kind, 3, 40)
    options = {
        "top": 20,
        "criterion": criterion,
        "method": "enumerate",
        "include": [7],
        "groups": [[1, 2], [9, 30, 31]],
    }
    assert_array_equal(*on_both(lambda: jb.select_features(model, 7, **options).subsets))
