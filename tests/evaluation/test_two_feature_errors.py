"""Normal rules in a plane, with unequal covariances or any loss."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import jbayes as jb
from tests.error_oracles import (
    along,
    assert_simulated,
    constellation,
    diagonal,
    line_confusion,
    linear_confusion,
    qam,
    quick_jit,
    ray_confusion,
)
from tests.evaluation.test_polygon_errors import embedded
from tests.oracles import random_model

slow = pytest.mark.slow
LOSS = np.array([[0, 1, 3], [1.2, 0.1, 0.6], [2, 0.8, -0.1]])


def test_rings_have_chi_square_masses():
    variances = np.array([1, 4, 30.0])
    model = diagonal(np.ones((3, 2)), variances[:, None] * [1e-6, 1e8], reject_cost=np.inf)
    squares = 2 * np.diff(np.log(variances)) / -np.diff(1 / variances)
    expected = np.diff(stats.chi2.cdf(np.array([0, *squares, np.inf, np.inf])[:, None] / variances, 2), axis=0)
    assert_allclose(jb.analyze(model).confusion, expected, atol=1e-9)


def test_classes_that_differ_in_one_feature_match_the_line():
    for seed, apart in enumerate([1, 3, 3, 10, 30]):
        line = random_model("qda", 3, 1, seed, apart=apart, reject_cost=[0.5, 0.3, 1e-3, 0.1, 0.2][seed])
        change = np.random.default_rng(seed).normal(size=(2, 2))
        cov = line.density.cov * np.diag([1, 0]) + np.diag([0, 1])
        model = line.replace(density=jb.Gaussian(line.density.means * change[0], change.T @ cov @ change))
        assert_allclose(jb.analyze(model).confusion, line_confusion(line), atol=1e-9)


def test_rare_errors_keep_their_digits():
    for apart in (20, 60, 120):
        model = random_model("lda", 3, 2, 1, apart=apart)
        nudged = jb.Gaussian(model.density.means, model.density.cov * (1 + 1e-14 * np.arange(3)[:, None, None]))
        expected = (linear_confusion(model) * (1 - np.eye(3))).sum(0) @ model.priors
        assert 0 < expected < 1e-4
        assert_allclose(jb.analyze(model.replace(density=nudged, reject_cost=1)).error, expected, rtol=1e-7)


@pytest.mark.parametrize("radius", [0.3, 0.03, 0.003])
def test_a_small_island_is_found(radius):
    odds = np.exp(1.5 * radius**2) / 4
    priors = np.array([1, odds, 1]) / (2 + odds)
    model = diagonal([[0, 0], [0, 0], [30, 7]], [[1, 1], [0.25, 0.25], [1, 1]], priors=priors, reject_cost=1)
    assert_allclose(jb.analyze(model).confusion[1, :2], -np.expm1(-(radius**2) / np.array([2, 0.5])), rtol=1e-6)


def test_a_small_island_of_doubt_or_of_trust_is_found():
    model = diagonal([[0, 0], [1.5, 0.3], [-0.2, 1.7]], [[1, 1], [1, 1.1], [0.9, 1]], reject_cost=2 / 3 - 0.003)
    corner = optimize.fsolve(lambda x: np.diff(model.log_likelihood(x)), [0.7, 0.7])
    hidden = diagonal([[0, 0], [0.1, 0], [0, 0.2]], [[1, 1], [2, 2], [3, 2.5]])
    best = optimize.minimize(lambda x: -hidden.posterior(x)[0], [0, 0])
    for rule, centre, action in ((model, corner, 3), (hidden.replace(reject_cost=1 + best.fun + 2e-5), best.x, 0)):
        grid = centre + np.stack(np.meshgrid(*2 * [np.linspace(-0.03, 0.03, 601)]), -1).reshape(-1, 2)
        expected = np.exp(rule.log_likelihood(grid[rule.decide(grid) == action])).sum(0) * 1e-8
        assert expected.min() > 1e-6
        assert_allclose(jb.analyze(rule).confusion[action], expected, rtol=3e-3)


@slow
@pytest.mark.parametrize("seed", range(2))
def test_any_loss_against_rays(seed):
    calibration = jb.Calibration(0.7 + seed, np.array([0, 0.3, -0.2]))
    model = random_model("qda", 3, 2, seed, loss=LOSS, reject_cost=0.5, calibration=calibration)
    truth = random_model("qda", 3, 2, seed + 50)
    assert_allclose(jb.analyze(model, truth).confusion, ray_confusion(model, truth, 30_000, 300), atol=1e-6)


@slow
def test_a_planar_model_with_any_loss_against_simulation():
    for seed in range(3):
        model = embedded(random_model("lda", 3, 2, seed, loss=LOSS, reject_cost=0.5), 4)
        assert_simulated(model, random_model("qda", 3, 4, seed, offset=3), 50_000)


@slow
def test_qam_with_a_reject_cost():
    # The posterior of a symbol is the product of those of its two bits.
    def accepted(x):
        needed = 0.7 * (1 + np.exp(-2 * x))
        return stats.norm.pdf(x, 1) * stats.norm.sf(np.log(needed / (1 - needed)) / 2, 1)

    expected = integrate.quad(accepted, np.log(7 / 3) / 2, 12, epsabs=1e-12)[0]
    assert_allclose(jb.analyze(constellation(qam(4, 1), reject_cost=0.3)).confusion.diagonal(), expected, rtol=1e-8)


def test_degenerate_rules():
    means, variances = [[0, 0], [0, 0], [1, 2]], [[1, 2], [1, 2], [3, 1]]
    pair = jb.analyze(diagonal(means[1:], variances[1:])).confusion
    assert_allclose(jb.analyze(diagonal(means, variances, reject_cost=1)).confusion[::2, 1:], pair, rtol=1e-8)
    absent = diagonal(means, variances, priors=[0, 0.5, 0.5], reject_cost=0.5)
    assert_allclose(jb.analyze(absent).confusion[1:3, 1:], pair, rtol=1e-8)
    assert_allclose(jb.analyze(diagonal(means, variances, reject_cost=0)).action_rates, [0, 0, 0, 1], atol=1e-10)


@slow
def test_the_error_reject_curve_against_simulation():
    model = random_model("qda", 3, 2)
    exact, counted = jb.error_reject(model), jb.error_reject(model, key=jax.random.key(0), n=200_000)
    for own, estimate in zip(exact[1:], counted[1:], strict=True):
        assert (abs(own - estimate.value) <= 5 * estimate.stderr + 2e-5).all()


@slow
def test_gradients_by_every_parameter(x64):
    options = {"loss": LOSS, "reject_cost": 0.5, "calibration": jb.Calibration(1.3, np.zeros(3))}
    model, truth = random_model("lda", 3, 3, **options), random_model("qda", 3, 3, 1)
    cells = np.random.default_rng(0).normal(size=(4, 3))
    assert_allclose(
        *along(lambda *both: (jb.analyze(*both).confusion * cells).sum(), model, truth, step=1e-5), rtol=1e-5
    )


@slow
def test_gradients_beside_thin_classes_and_narrow_bands(x64):
    def total(t, means, cov, priors, cost, shifts, bends, cells):
        model = jb.Classifier(jb.Gaussian(means + t * shifts, cov + t * bends), priors=priors, reject_cost=cost)
        return (jb.analyze(model).confusion * cells).sum()

    both = quick_jit(jax.value_and_grad(total))
    for seed in (10, 33, 45, 52, 58, 61, 65, 67, 77, 157, 235):
        rng = np.random.default_rng(seed)
        roots, bends = rng.normal(size=(3, 2, 2)) * 10 ** rng.uniform(-1, 1, (3, 1, 1)), rng.normal(size=(3, 2, 2))
        given = rng.normal(size=(3, 2)) * 10 ** rng.uniform(-1, 1), roots @ roots.mT, rng.dirichlet([1] * 3)
        given += rng.choice([0.5, rng.uniform(0, 0.7)]), (roots @ rng.normal(size=(3, 2, 1)))[..., 0]
        given += roots @ (bends + bends.mT) @ roots.mT, rng.normal(size=(4, 3))
        expected = (both(1e-5, *given)[0] - both(-1e-5, *given)[0]) / 2e-5
        assert_allclose(both(0.0, *given)[1], expected, 1e-5, 1e-5)


@slow
def test_a_traced_loss_is_right_whatever_it_holds(x64):
    model = random_model("lda", 3, 2)
    losses = np.stack([1 - np.eye(3), LOSS])
    errors = quick_jit(jax.vmap(lambda loss: jb.analyze(model.replace(loss=loss)).error))(losses)
    assert_allclose(errors, [jb.analyze(model.replace(loss=loss)).error for loss in losses], rtol=1e-9)
    # 0-1 loss is linear, but its neighbours are not.
    assert_allclose(*along(lambda rule: jb.analyze(rule).confusion[0, 1], model, step=1e-5), rtol=1e-5)


@slow
def test_float32_under_vmap():
    models = [random_model("qda", 3, 2, seed, apart=1 + seed, reject_cost=0.3) for seed in range(8)]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    found = quick_jit(jax.vmap(lambda model: jb.analyze(model.replace(loss=None)).confusion))(stack)
    assert_allclose(found, [jb.analyze(model).confusion for model in models], atol=2e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (constellation(qam(256, 1), reject_cost=0.1), "over 64 classes"),
        (constellation(qam(64, 1), loss=abs(np.arange(64) - np.arange(64)[:, None])), "loss matrix"),
    ],
)
def test_sizes_past_the_limits_are_refused(model, message):
    with pytest.raises(jb.NoExactFormError, match=message):
        jb.analyze(model)


def speck(width):
    """A narrow class within a wide one, and the chance that each is taken for the other, but for O(width²)."""
    means, cov = np.array([[0.0, 0.0], [0.6, -0.8], [90.0, 0.0]]), np.array([1, width**2, 1])[:, None, None] * np.eye(2)
    level = np.exp(-0.5) * width**2
    return jb.Classifier(jb.Gaussian(means, cov)), [-level * np.log(level), level]


@slow
@pytest.mark.parametrize("width", [1e-5, 1e-6, 1e-7, 1e-8])
def test_a_very_narrow_class_within_a_wide_one(width):
    model, expected = speck(width)
    assert_allclose(jb.analyze(model).confusion[[1, 0], [0, 1]], expected, rtol=1e-6)


@slow
def test_a_narrow_class_in_float32():
    for model, expected in map(speck, [1e-2, 1e-3]):
        assert_allclose(quick_jit(jb.bayes_error)(model), sum(expected) / 3, rtol=5e-3)


@pytest.mark.parametrize("width", [1e-6, 1e-8])
def test_thin_classes_that_cross_within_a_wide_one(width):
    # The pairs' errors add, but for a share of about `width`. A pair's comes from the contour integral.
    means, variances = np.array([[0, 0.3], [0.4, 0], [0, 0]]), np.array([[1, width**2], [width**2, 1], [4, 4]])
    pairs = sum(jb.bayes_error(diagonal(means[pair], variances[pair])) for pair in ([0, 1], [0, 2], [1, 2]))
    assert_allclose(jb.analyze(diagonal(means, variances, reject_cost=1)).error, 2 / 3 * pairs, rtol=10 * width)


@pytest.mark.parametrize("width", [1e-11, 1e-14])
def test_a_class_too_narrow_for_float64_is_refused(width):
    line = diagonal([[0], [0.6], [90]], [[1], [width**2], [width**2 / 4]])
    for model in (line, speck(width)[0].replace(reject_cost=1)):
        with pytest.raises(jb.NoExactFormError, match="cannot resolve"):
            jb.analyze(model)


def test_the_logarithm_of_an_error_that_underflows_is_unknown():
    report = jb.analyze(diagonal([[0, 0], [200, 0], [0, 200]], [[1, 1], [1, 2], [2, 1]], reject_cost=1))
    assert_allclose([report.error, report.log_error, *report.confusion.diagonal()], [0, np.nan, 1, 1, 1])


@slow
@pytest.mark.parametrize(("kind", "n_classes"), [("qda", 2), ("lda", 3), ("qda", 3)])
def test_float32_is_right_or_nan_however_ill_conditioned(kind, n_classes):
    plain, error = random_model(kind, n_classes, 2), quick_jit(jb.bayes_error)
    for condition in np.logspace(2, 8, 13):
        change = np.array([[0.8, -0.6], [0.6, 0.8]]) * [1, condition**-0.5]
        density = jb.Gaussian(plain.density.means @ change.T, change @ plain.density.cov @ change.T)
        found = error(plain.replace(density=density))
        assert (condition > 1e4 and np.isnan(found)) or found == pytest.approx(jb.bayes_error(plain), rel=2e-3)
