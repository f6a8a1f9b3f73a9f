"""Simulation with many classes, where a row counts for one cell."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jbayes as jb
from bench.signals import orthogonal, orthogonal_error, qam, qam_error
from jbayes.cli import error as error_command
from jbayes.engine import plan
from jbayes.evaluation.simulation import tail_laws, tallies
from tests.error_oracles import constellation, psk, psk_error, quick_jit
from tests.evaluation.test_simulation import METHODS, Shifted, assert_agree
from tests.memory import peak_bytes

KEY = jax.random.key(0)


def is_near(estimate, value, share):
    return abs(estimate.value - value) < 4 * estimate.stderr < share * value


def test_rare_errors_of_64_qam():
    report = jb.simulate(KEY, qam(8, 8, 1 / 7), 10**5)
    assert report.method == "importance"
    assert is_near(report.error, qam_error(8, 8, 1 / 7), 0.005)
    # Each axis is decided alone, and a step along it is 14 deviations.
    steps = abs(np.arange(8) - np.arange(8)[:, None])
    axis = np.where(steps, stats.norm.sf(14 * steps - 7), 1)
    exact, cells = np.kron(axis, axis), report.confusion
    assert_allclose(cells.value, exact, rtol=0.25, atol=1e-20)
    assert (cells.high >= exact)[cells.value == 0].all()
    assert_allclose(cells.value.sum(0), 1, rtol=1e-14)


@pytest.mark.slow
def test_gradients_of_64_qam():
    def log_error(noise):
        model = jb.Classifier(jb.Gaussian(qam(8, 8, 1).density.means, noise**2 * jnp.eye(2)))
        return jb.simulate(KEY, model, 20_000).log_error.value

    expected = np.log(qam_error(8, 8, 0.15001) / qam_error(8, 8, 0.14999)) / 2e-5
    assert quick_jit(jax.grad(log_error))(0.15) == pytest.approx(expected, rel=0.01)


def repeated(model, n, method="auto", count=400):
    """The errors of many runs."""
    return quick_jit(lambda keys: jax.lax.map(lambda key: jb.simulate(key, model, n, method=method).error, keys))(
        jax.random.split(KEY, count)
    )


def assert_honest(errors, exact):
    assert np.mean((errors.low <= exact) & (exact <= errors.high)) >= 0.93
    values = np.asarray(errors.value, float) / exact
    assert abs(values.mean() - 1) < 4 * stats.sem(values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "exact", "method", "widest"),
    [
        (constellation(psk(3, 8)), psk_error(3, 8), "auto", 0.03),
        (qam(5, 8, 0.4), qam_error(5, 8, 0.4), "auto", 0.04),
        (orthogonal(40, 0.2), orthogonal_error(40, 0.2), "auto", 0.1),
        (qam(5, 8, 0.5), qam_error(5, 8, 0.5), "conditional", 0.2),
        (constellation(psk(300, 700)), psk_error(300, 700), "auto", 0.03),
    ],
    ids=["3 psk", "40 qam", "40 orthogonal", "40 conditional", "300 psk"],
)
def test_intervals_cover(model, exact, method, widest):
    errors = repeated(model, 2000, method)
    assert_honest(errors, exact)
    assert (errors.high - errors.low).max() < widest * exact


@pytest.mark.slow
def test_rivals_that_are_not_drawn_toward(monkeypatch):
    # One of a class's four neighbours gets a law. At first their errors are common, and then far too rare to meet.
    monkeypatch.setattr(tail_laws.HalfSpaces, "most_pairs", lambda *_: 1)
    assert_honest(repeated(qam(5, 8, 0.33), 2000), qam_error(5, 8, 0.33))
    error, exact = jb.simulate(KEY, qam(5, 8, 1 / 7), 2000).error, qam_error(5, 8, 1 / 7)
    assert error.value < 0.4 * exact < exact <= error.high < 1.1 * exact


@pytest.mark.slow
def test_orthogonal_signals_whose_rivals_all_matter():
    report = jb.simulate(KEY, orthogonal(200, 1 / 11), 10**4)
    assert is_near(report.error, orthogonal_error(200, 1 / 11), 0.02)


def on_a_line(kind, d=1, seed=0):
    """A model and a truth that differ in every way, on a line and as the first of d features."""
    rng, count = np.random.default_rng(seed), 10
    means, priors = 10.0 * np.arange(count) + rng.normal(0, 0.3, count), rng.dirichlet(np.full(count, 3))
    variances, loss = rng.uniform(0.7, 1.3, count), rng.uniform(0.5, 3, (count, count))
    loss[3] *= 1e4
    options = {"loss": loss * (1 - np.eye(count)), "calibration": jb.Calibration(1.2, rng.normal(size=count))}
    turn = stats.ortho_group.rvs(d, random_state=0) if d > 1 else np.eye(1)

    def density(means, variances, d):
        means, variances = np.pad(means[:, None], ((0, 0), (0, d - 1))), variances[:, None] ** (np.arange(d) == 0)
        if kind == "naive" or d == 1:
            return jb.DiagonalGaussian(means, variances)
        return jb.Gaussian(means @ turn, turn.T @ (variances[:, None] * np.eye(d)) @ turn)

    rule = np.ones(count) if kind == "lda" else variances
    return [
        (
            jb.Classifier(density(means, rule, each), priors=priors, reject_cost=0.05, **options),
            jb.Classifier(density(means + 0.2, 0.8 * variances[::-1], each), priors=priors[::-1]),
        )
        for each in (1, d)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "d"), [("lda", 3), ("qda", 3), ("qda", 13), ("naive", 3)])
def test_any_loss_and_truth(kind, d):
    line, (model, truth) = on_a_line(kind, d)
    report, exact = jb.simulate(KEY, model, 10**5, truth=truth), jb.analyze(*line)
    assert_agree(report, exact)
    assert exact.error < 1e-6
    for estimate in (report.error, report.risk):
        assert estimate.high < 1.15 * estimate.low


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "d"), [("qda", 3), ("qda", 13), ("naive", 3)])
def test_the_bound_that_ranks_rivals_is_bhattacharyyas(x64, kind, d):
    rng = np.random.default_rng(0)
    means, roots = rng.normal(size=(4, d)), rng.normal(size=(4, d, 2 * d))
    cov = roots @ roots.mT * (1 if kind == "qda" else np.eye(d))
    classes = tail_laws.Classes.of(jb.Classifier(jb.Gaussian(means, cov)))
    chances = quick_jit(lambda each: each.rival_bounds(0)(0))(tail_laws.boundaries_of(classes, classes))
    gaps, middle, volumes = means - means[0], (cov + cov[0]) / 2, np.linalg.slogdet(cov)[1]
    squared = (gaps * np.linalg.solve(middle, gaps[..., None])[..., 0]).sum(1)
    assert_allclose(-chances, squared / 8 + np.linalg.slogdet(middle)[1] / 2 - (volumes + volumes[0]) / 4, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_costly_class_that_was_never_drawn(method):
    loss, priors = 1 - np.eye(33), np.r_[np.full(32, (1 - 1e-7) / 32), 1e-7]
    loss[:-1, -1] = 1e6
    means = np.r_[np.arange(32) * 5.0, -20][:, None]
    model = jb.Classifier(jb.Gaussian(means, [[1.0]]), priors=priors, loss=loss)
    # The rule expects the class far from where it is, so its 1e-7 of the rows all cost 1e6.
    truth = jb.Classifier(jb.Gaussian(means + 200 * (means < 0), [[1.0]]), priors=priors)
    risk, exact = jb.simulate(KEY, model, 10**4, truth=truth, method=method).risk, 0.1 + 62 / 32 * stats.norm.sf(2.5)
    assert risk.low <= exact <= risk.high
    assert is_near(risk, exact, 0.1) == (method == "importance")
    loss[:-1, -1] = np.inf
    blind = model.replace(priors=np.r_[np.full(32, 1 / 32), 0], loss=loss)
    assert jb.simulate(KEY, blind, 10**4, truth=truth, method=method).risk.high == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("method", ["conditional", "importance"])
def test_gradients_with_respect_to_a_truth(method):
    # The rule's boundaries stay 2 from the means, and the truth moves by `shift` or favours its first class.
    means, tails = 4.0 * np.arange(20)[:, None], stats.norm.sf(2)

    def figures(shift, favour):
        priors = jnp.ones(20).at[0].add(favour) / (20 + favour)
        truth = jb.Classifier(jb.Gaussian(means + shift, [[1.0]]), priors=priors)
        report = jb.simulate(KEY, jb.Classifier(jb.Gaussian(means, [[1.0]])), 10**6, truth=truth, method=method)
        return jnp.stack([report.error.value, report.confusion.value[6, 5], report.action_rates.value[0]])

    shifted, favoured = quick_jit(jax.jacfwd(figures, (0, 1)))(0.0, 0.0)
    assert_allclose(shifted[1], stats.norm.pdf(2), rtol=0.1)
    assert_allclose([favoured[0], favoured[2]], np.array([tails - 1.9 * tails, 0.95 - tails]) / 20, rtol=0.1)


@pytest.mark.slow
def test_the_gradient_of_a_whole_model():
    # Neighbours are 12 deviations apart, and each errs toward the other with a chance of Q(6).
    model = jb.Classifier(jb.Gaussian(12.0 * np.arange(40)[:, None], [[1.0]]))
    slopes = quick_jit(jax.grad(lambda model: jb.simulate(KEY, model, 10**5).risk.value))(model)
    tail, edge = stats.norm.sf(6) / 40, stats.norm.pdf(6) / 40
    assert_allclose(slopes.loss.diagonal(1), tail, rtol=0.15)
    assert_allclose(slopes.density.means[::39, 0], [edge, -edge], rtol=0.15)
    assert_allclose(slopes.density.cov, 78 * 3 * edge, rtol=0.01)


@pytest.mark.slow
def test_a_gradient_is_right_or_nan_when_the_supports_move():
    def error(density):
        return jb.simulate(KEY, jb.Classifier(density), 10**5).error.value

    # Each class but the last is taken for the next from 1 past its start on, with a chance of exp(-rate).
    slopes = quick_jit(jax.grad(error))(Shifted(np.arange(40.0)[:, None], np.ones((40, 1))))
    assert np.isnan(slopes.starts).all()
    assert slopes.rates.sum() == pytest.approx(-39 / 40 / np.e, rel=0.03)


@pytest.mark.slow
def test_derivatives_that_no_row_shows_are_nan():
    def error(gap, method="conditional"):
        return jb.simulate(KEY, jb.Classifier(jb.Gaussian([[0], [gap]], [[1.0]])), 1000, method=method).error.value

    slopes = quick_jit(lambda gaps: jax.vmap(jax.value_and_grad(jax.grad(error)))(gaps))(np.array([2.0, 100.0]))
    assert slopes[0][0] == pytest.approx(-stats.norm.pdf(1) / 2, rel=0.15)
    # The second derivative needs the rows on the boundary, and far apart no row has any error.
    assert np.isnan([slopes[1][0], slopes[0][1]]).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_lists_of_rows_and_the_gpu_plan_give_the_same_tables(monkeypatch, method):
    model = qam(5, 8, 0.5, reject_cost=0.3)
    expected = jb.simulate(KEY, model, 140_000, method=method)
    monkeypatch.setattr(tallies, "is_large", lambda shape: True)
    with plan.forced(method == "importance"):
        report = pickle.loads(pickle.dumps(jb.simulate(KEY, model, 140_000, method=method)))
    assert "confusion=<shape (41, 40)>" in repr(report)
    assert "confusion" not in vars(report)
    jax.tree.map(lambda *both: assert_allclose(*both, rtol=1e-8), report, expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["count", "importance"])
def test_thousands_of_classes_hold_less_than_a_table(method):
    model = jb.Classifier(jb.Gaussian(9 * np.random.default_rng(0).normal(size=(3000, 4)), np.eye(4)))
    assert peak_bytes(lambda: jb.simulate(KEY, model, 100, method=method)) < 8 * 3000**2


@pytest.mark.slow
def test_the_command_lists_the_worst_of_many_classes(cli, monkeypatch):
    monkeypatch.setattr(error_command, "_MOST_BOUND_STEPS", 0)
    priors = np.r_[np.ones(199), 51] / 250
    jb.save(orthogonal(200, 1 / 11).replace(priors=priors), "signals.jbayes")
    lines = cli("error", "signals.jbayes", "-n", 10**4, "--seed", 0).out.splitlines()
    assert len(lines) < 60
    assert max(map(len, lines)) < 120
    assert lines[lines.index("Commonest actions") + 2].split() == ["199", "0.204"]
    whole = cli("error", "signals.jbayes", "-n", 10**4, "--seed", 0, "--json").json["simulated"]["confusion"]["value"]
    monkeypatch.setattr(error_command, "_MOST_JSON_CELLS", 0)
    cells = cli("error", "signals.jbayes", "-n", 10**4, "--seed", 0, "--json").json["simulated"]["cells"]
    assert_array_equal([cells["action"], cells["class"]], np.nonzero(whole))
    assert_array_equal(cells["value"], np.array(whole)[np.nonzero(whole)])
