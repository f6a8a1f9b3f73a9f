"""Exact errors that come from those of normal classes: true mixtures, transformed and ignored features."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jbayes as jb
from tests.error_oracles import quick_jit
from tests.oracles import random_model

slow = pytest.mark.slow
LINE = jb.Classifier(jb.Gaussian([[0.0], [2.0]], [[1.0]]))
BENT = jb.PiecewiseLinear([[0, 1, 5]] * 2, [[0, 2, 3]] * 2)


def assert_counted(model, truth):
    counted = jb.simulate(jax.random.key(0), model, 100_000, truth=truth, method="count").confusion
    assert (abs(jb.analyze(model, truth).confusion - counted.value) < 5 * counted.stderr + 2e-4).all()


def test_a_threshold_under_each_kind_of_mixture():
    means, deviations, weights = np.array([[-1, 0.5], [3, 40]]), np.array([[1], [2.0]]), np.array([[0.3, 0.7], [1, 0]])
    parts = jb.DiagonalGaussian(means.reshape(4, 1), np.repeat(deviations**2, 2, 0))
    for density in (
        jb.Mixture(weights, parts),
        jb.GaussianMixture(weights, means[..., None], parts.variances.reshape(2, 2, 1, 1)),
        jb.KernelDensity(means[..., None], deviations, weights),
    ):
        report = jb.analyze(LINE, jb.Classifier(density, priors=[0.2, 0.8]))
        named = (weights * stats.norm.sf(1, means, deviations)).sum(1)
        assert_allclose(report.confusion, [1 - named, named], rtol=1e-12)
        assert_allclose(report.error, 0.2 * named[0] + 0.8 * (1 - named[1]), rtol=1e-12)


@slow
def test_curves_and_the_influence_of_contamination(x64):
    def truth(share):
        return jb.Classifier(jb.Mixture([jnp.stack([1 - share, share]), [1]], jb.Gaussian([[0], [3], [2]], [[1]])))

    slope = quick_jit(jax.grad(lambda share: jb.analyze(LINE, truth(share)).error))(0.0)
    assert_allclose(slope, (stats.norm.sf(-2) - stats.norm.sf(1)) / 2, rtol=1e-12)
    point = jb.neyman_pearson(LINE, 0.01, truth=truth(0.1))
    x = 1 - point.log_cut / 2
    assert_allclose([0.9 * stats.norm.sf(x) + 0.1 * stats.norm.sf(x, 3), point.miss], [0.01, stats.norm.cdf(x, 2)])


@slow
@pytest.mark.parametrize(("kind", "n_classes", "d"), [("qda", 2, 3), ("lda", 3, 4), ("qda", 3, 2)])
def test_mixture_truths_against_simulation(kind, n_classes, d):
    parts = random_model("qda", 2 * n_classes + 1, d, 1).density
    truth = jb.Classifier(jb.Mixture([[0.2, 0.3, 0.5], *[[0.9, 0.1]] * (n_classes - 1)], parts))
    assert_counted(random_model(kind, n_classes, d), truth)


def test_a_shared_transform_changes_no_error():
    model, truth = random_model("qda", 2, 2), random_model("qda", 2, 2, 1)
    bent = [
        each.replace(density=jb.Transformed(each.density, jb.PiecewiseLinear(BENT.knots, BENT.values)))
        for each in (model, truth)
    ]
    assert jb.analyze(*bent).error == jb.analyze(model, truth).error
    assert jb.bayes_error(bent[0]) == jb.bayes_error(model)
    assert_allclose(jb.roc(bent[0].replace(reject_cost=1, outlier_level=0.1), [0.0]), jb.roc(model, [0.0]))
    for pair in ((bent[0], truth), (model, bent[1])):
        with pytest.raises(jb.NoExactFormError):
            jb.analyze(*pair)


@slow
def test_transformed_rules_against_simulation():
    flat, truth = random_model("qda", 3, 2), random_model("qda", 3, 5, apart=3)
    assert_counted(flat.replace(density=jb.Transformed(flat.density, BENT)), None)
    assert_counted(flat.replace(density=jb.Transformed(flat.density, jb.Projection(np.tri(5, 2)))), truth)
    for judge in (None, truth):
        assert_counted(jb.project(truth, 2), judge)


def test_ignored_features_are_not_seen():
    model = jb.Classifier(jb.Gaussian([[0, 0], [2, 9.0]], np.eye(2)), ignored=[1])
    truth = jb.Classifier(jb.Gaussian([[-1, 0], [3, 1.0]], np.eye(2)))
    assert_allclose(
        [jb.analyze(model).error, jb.bayes_error(model), jb.analyze(model, truth).error], stats.norm.sf([1, 1, 2])
    )
